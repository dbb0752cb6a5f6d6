//! Whether a repository holds a file's content, found by its hash among the objects' names.
//! An agent may have written the repository, so no object is unpacked and git is not run.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use super::repository_of;
use super::store::Store;
use crate::contract::Contract;
use crate::files::dir::Dir;

/// How much content one launch hashes.
const MAX_HASHED: u64 = 256 << 20;

pub enum Holds {
    No,
    Yes { objects: PathBuf },
    Unknown,
}

#[derive(Default)]
pub struct History {
    store: Store,
    hashed: u64,
}

impl History {
    /// Adds the repositories that hold these paths, if the agent can read them.
    pub fn open_around(&mut self, paths: [&Path; 2], contract: &Contract) {
        let is_readable =
            |dir: &Path| contract.grant_for(dir).is_some() && contract.hiding_of(dir).is_none();
        for repository in paths.iter().flat_map(|path| path.ancestors()).filter_map(repository_of) {
            self.store.add(repository.join("objects"), is_readable);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.store.is_empty()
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
        match names.iter().find_map(|name| self.store.dir_with(name)) {
            Some(objects) => Holds::Yes { objects: objects.to_owned() },
            None => Holds::No,
        }
    }
}

/// The content's name in each of git's two object formats.
pub fn blob_names(file: impl Read, length: u64) -> io::Result<[Vec<u8>; 2]> {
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
