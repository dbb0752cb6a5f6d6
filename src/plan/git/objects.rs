//! Whether a repository holds a file's content, found by its hash among the objects' names.
//! An agent may have written the repository, so no object is unpacked and git is not run.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use super::{pointee, real};
use crate::contract::Contract;
use crate::files::dir::{self, Dir};
use crate::input::read_regular;

/// How much content one launch hashes.
const MAX_HASHED: u64 = 256 << 20;
const MAX_STORES: usize = 64;
const MAX_PACKS: usize = 10_000;
/// How a pack's index starts in version 2, which git has written since 2008.
const INDEX_HEADER: [u8; 8] = *b"\xfftOc\0\0\0\x02";
/// After the header, an index counts the names that start with each byte or a lower one.
const FAN_OUT_LENGTH: u64 = 256 * 4;

pub enum Holds {
    No,
    Yes { objects: PathBuf },
    Unknown,
}

#[derive(Default)]
pub struct History {
    /// Each directory of objects, with the indexes of its packs.
    stores: BTreeMap<PathBuf, Vec<PathBuf>>,
    hashed: u64,
}

impl History {
    /// Adds the repositories that hold these paths, if the agent can read them.
    pub fn open_around(&mut self, paths: [&Path; 2], contract: &Contract) {
        let mut pending = Vec::new();
        for dot_git in paths.iter().flat_map(|path| path.ancestors()).map(|dir| dir.join(".git")) {
            let own = pointee(&dot_git, "gitdir:").unwrap_or(dot_git);
            pending.push(pointee(&own.join("commondir"), "").unwrap_or(own).join("objects"));
        }
        while let Some(named) = pending.pop() {
            let Some(objects) = real(&named).filter(|dir| dir.is_dir()) else { continue };
            let is_readable =
                contract.grant_for(&objects).is_some() && contract.hiding_of(&objects).is_none();
            if !is_readable || self.stores.contains_key(&objects) || self.stores.len() == MAX_STORES
            {
                continue;
            }
            let alternates = read_regular(&objects.join("info/alternates")).unwrap_or_default();
            pending.extend(alternates.lines().take(MAX_STORES).map(|line| objects.join(line)));
            let packs = dir::entries(&objects.join("pack")).map(|entry| entry.path());
            let indexes = packs.filter(|file| file.extension().is_some_and(|it| it == "idx"));
            self.stores.insert(objects, indexes.take(MAX_PACKS).collect());
        }
    }

    pub fn is_empty(&self) -> bool {
        self.stores.is_empty()
    }

    pub fn holds(&mut self, file: &Path) -> Holds {
        // What this user cannot read, they have not committed.
        let Ok(file) = Dir::open_file_exactly(file) else { return Holds::No };
        let length = file.metadata().map_or(0, |found| found.len());
        if length > MAX_HASHED - self.hashed {
            return Holds::Unknown;
        }
        self.hashed += length;
        let Ok(names) = blob_names(file, length) else { return Holds::No };
        for (objects, indexes) in &self.stores {
            let is_packed = |name| indexes.iter().any(|it| is_in_index(it, name).unwrap_or(false));
            if names.iter().any(|name| is_loose(objects, name) || is_packed(name)) {
                return Holds::Yes { objects: objects.clone() };
            }
        }
        Holds::No
    }
}

/// The content's name in each of git's two object formats.
fn blob_names(file: File, length: u64) -> io::Result<[Vec<u8>; 2]> {
    let mut hashes = [&SHA1_FOR_LEGACY_USE_ONLY, &SHA256].map(Context::new);
    let mut blob = io::Cursor::new(format!("blob {length}\0")).chain(file.take(length));
    let mut buffer = vec![0; 1 << 16];
    loop {
        let count = blob.read(&mut buffer)?;
        if count == 0 {
            return Ok(hashes.map(|hash| hash.finish().as_ref().to_vec()));
        }
        for hash in &mut hashes {
            hash.update(&buffer[..count]);
        }
    }
}

fn is_loose(objects: &Path, name: &[u8]) -> bool {
    let hex: String = name.iter().map(|byte| format!("{byte:02x}")).collect();
    objects.join(&hex[..2]).join(&hex[2..]).symlink_metadata().is_ok()
}

/// A binary search of the sorted names, as `gitformat-pack(5)` lays them out.
fn is_in_index(index: &Path, name: &[u8]) -> io::Result<bool> {
    let index = Dir::open_file_exactly(index)?;
    let (mut header, mut count) = ([0; INDEX_HEADER.len()], [0; 4]);
    let first_name = header.len() as u64 + FAN_OUT_LENGTH;
    index.read_exact_at(&mut header, 0)?;
    index.read_exact_at(&mut count, first_name - 4)?;
    let (mut low, mut high) = (0, u64::from(u32::from_be_bytes(count)));
    let mut found = vec![0; name.len()];
    while header == INDEX_HEADER && low < high {
        let middle = low.midpoint(high);
        // Searched with the other format's longer names, an index ends early.
        index.read_exact_at(&mut found, first_name + middle * name.len() as u64)?;
        match found.as_slice().cmp(name) {
            std::cmp::Ordering::Less => low = middle + 1,
            std::cmp::Ordering::Greater => high = middle,
            std::cmp::Ordering::Equal => return Ok(true),
        }
    }
    Ok(false)
}
