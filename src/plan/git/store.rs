//! Reads a repository's objects, as `gitformat-pack(5)` lays them out, without running git.
//! An agent may have written the repository, so work is bounded and each object's hash is checked.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use flate2::bufread::ZlibDecoder;
use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use super::real;
use crate::files::dir::{self, Dir};
use crate::input::read_regular;
use crate::text::hex;

const MAX_DIRECTORIES: usize = 64;
const MAX_PACKS: usize = 10_000;
const MAX_OBJECT: u64 = 16 << 20;
/// Git's own limit on a chain of deltas.
const MAX_CHAIN: usize = 4095;
/// How many bytes one store unpacks in all, and how many of them it keeps.
const MAX_UNPACKED: usize = 1 << 30;
const MAX_CACHED: usize = 32 << 20;
/// How a pack's index starts in version 2, which git has written since 2008.
const INDEX_HEADER: [u8; 8] = *b"\xfftOc\0\0\0\x02";
/// After the header, an index counts the names that start with each byte or a lower one.
const FIRST_NAME: u64 = INDEX_HEADER.len() as u64 + 256 * 4;
/// In an index's offset, this bit says that the rest numbers an entry in the table of large ones.
const LARGE_OFFSET: u32 = 1 << 31;
/// The kinds of object, in the order that a pack numbers them from 1.
const KINDS: [&str; 4] = ["commit", "tree", "blob", "tag"];
const DELTA_BY_OFFSET: u8 = 6;
const DELTA_BY_NAME: u8 = 7;
/// In a pack's numbers, this bit of a byte says that another follows.
const MORE: u8 = 0x80;

pub struct Object {
    pub kind: &'static str,
    pub content: Vec<u8>,
}

#[derive(Default)]
pub struct Store {
    /// Each directory of objects, with the indexes of its packs.
    dirs: Vec<(PathBuf, Vec<PathBuf>)>,
    /// By pack and offset. Most objects are deltas against the same few.
    cache: HashMap<(PathBuf, u64), Rc<Object>>,
    cached: usize,
    unpacked: usize,
}

impl Store {
    /// Adds a directory of objects and those that it borrows from, as far as they are `wanted`.
    pub fn add(&mut self, objects: PathBuf, wanted: impl Fn(&Path) -> bool) {
        let mut pending = vec![objects];
        while let Some(named) = pending.pop() {
            let Some(objects) = real(&named).filter(|dir| dir.is_dir()) else { continue };
            let is_known = self.dirs.iter().any(|(known, _)| *known == objects);
            if is_known || !wanted(&objects) || self.dirs.len() == MAX_DIRECTORIES {
                continue;
            }
            let alternates = read_regular(&objects.join("info/alternates")).unwrap_or_default();
            pending.extend(alternates.lines().take(MAX_DIRECTORIES).map(|line| objects.join(line)));
            let packs = dir::entries(&objects.join("pack")).map(|entry| entry.path());
            let indexes = packs.filter(|file| file.extension().is_some_and(|it| it == "idx"));
            let indexes = indexes.take(MAX_PACKS).collect();
            self.dirs.push((objects, indexes));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.dirs.is_empty()
    }

    /// The directory that has an object of this name. Nothing is unpacked.
    pub fn dir_with(&self, name: &[u8]) -> Option<&Path> {
        let has = |(objects, indexes): &&(PathBuf, Vec<PathBuf>)| {
            loose_path(objects, name).symlink_metadata().is_ok()
                || indexes.iter().any(|index| offset_in_pack(index, name).is_ok())
        };
        self.dirs.iter().find(has).map(|(objects, _)| objects.as_path())
    }

    /// The loose file, and the indexes of the packs, that have an object of this name.
    pub fn files_with(&self, name: &[u8]) -> Vec<PathBuf> {
        let mut files = Vec::new();
        for (objects, indexes) in &self.dirs {
            files.extend(Some(loose_path(objects, name)).filter(|file| file.exists()));
            files.extend(indexes.iter().filter(|it| offset_in_pack(it, name).is_ok()).cloned());
        }
        files
    }

    pub fn read(&mut self, name: &[u8]) -> Option<Rc<Object>> {
        let object = self.read_packed(name).or_else(|| self.read_loose(name))?;
        let mut hash =
            Context::new(if name.len() == 20 { &SHA1_FOR_LEGACY_USE_ONLY } else { &SHA256 });
        hash.update(format!("{} {}\0", object.kind, object.content.len()).as_bytes());
        hash.update(&object.content);
        if hash.finish().as_ref() == name { Some(object) } else { None }
    }

    /// Whether `wanted` is the commit `tip` or one of its nearer first parents.
    pub fn leads_to(&mut self, tip: Vec<u8>, wanted: &[u8]) -> bool {
        const MAX_COMMITS: usize = 1000;
        let parent = |commit: &Vec<u8>| {
            let commit = self.read(commit)?;
            let second_line = commit.content.split(|&byte| byte == b'\n').nth(1)?;
            name_from_hex(second_line.strip_prefix(b"parent ")?)
        };
        std::iter::successors(Some(tip), parent).take(MAX_COMMITS).any(|commit| commit == wanted)
    }

    fn read_loose(&mut self, name: &[u8]) -> Option<Rc<Object>> {
        let open = |(objects, _): &(PathBuf, _)| Dir::open_file_exactly(&loose_path(objects, name));
        let file = self.dirs.iter().flat_map(open).next()?;
        let bytes = self.inflate(BufReader::new(file)).ok()?;
        let kind = KINDS.into_iter().find(|kind| bytes.starts_with(kind.as_bytes()))?;
        let header_end = memchr::memchr(0, &bytes)?;
        Some(Rc::new(Object { kind, content: bytes[header_end + 1..].to_vec() }))
    }

    fn read_packed(&mut self, name: &[u8]) -> Option<Rc<Object>> {
        let mut indexes = self.dirs.iter().flat_map(|(_, indexes)| indexes);
        let (index, offset) =
            indexes.find_map(|index| Some((index.clone(), offset_in_pack(index, name).ok()?)))?;
        self.unpack(&index, offset, name.len()).ok()
    }

    /// Follows the deltas down to a whole object, and applies them on the way back.
    fn unpack(&mut self, index: &Path, start: u64, name_length: usize) -> io::Result<Rc<Object>> {
        let mut pack = BufReader::new(Dir::open_file_exactly(&index.with_extension("pack"))?);
        let (mut offset, mut deltas) = (start, Vec::new());
        let mut object = loop {
            if let Some(cached) = self.cache.get(&(index.to_owned(), offset)) {
                break cached.clone();
            }
            pack.seek(SeekFrom::Start(offset))?;
            let first = next_byte(&mut pack)?;
            // The rest of the number is the length, which inflating gives too.
            let mut byte = first;
            while byte & MORE != 0 {
                byte = next_byte(&mut pack)?;
            }
            let base = match (first >> 4) & 7 {
                _ if deltas.len() > MAX_CHAIN => return Err(malformed()),
                DELTA_BY_OFFSET => offset.checked_sub(varint(&mut pack)?).ok_or_else(malformed)?,
                DELTA_BY_NAME => {
                    let mut name = vec![0; name_length];
                    pack.read_exact(&mut name)?;
                    offset_in_pack(index, &name)?
                }
                number => {
                    let kind =
                        KINDS.get(usize::from(number).wrapping_sub(1)).ok_or_else(malformed)?;
                    let content = self.inflate(&mut pack)?;
                    break self.keep(index, offset, Object { kind, content });
                }
            };
            deltas.push((offset, pack.stream_position()?));
            offset = base;
        };
        for (offset, data) in deltas.into_iter().rev() {
            pack.seek(SeekFrom::Start(data))?;
            let content = apply(&self.inflate(&mut pack)?, &object.content)?;
            self.unpacked += content.len();
            object = self.keep(index, offset, Object { kind: object.kind, content });
        }
        Ok(object)
    }

    fn inflate(&mut self, input: impl io::BufRead) -> io::Result<Vec<u8>> {
        if self.unpacked > MAX_UNPACKED {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let mut bytes = Vec::new();
        // An object that this cuts short fails the check of its hash.
        self.unpacked += ZlibDecoder::new(input).take(MAX_OBJECT).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    fn keep(&mut self, index: &Path, offset: u64, object: Object) -> Rc<Object> {
        self.cached += object.content.len();
        if self.cached > MAX_CACHED {
            self.cache.clear();
            self.cached = object.content.len();
        }
        let object = Rc::new(object);
        self.cache.insert((index.to_owned(), offset), object.clone());
        object
    }
}

/// An object's name, from its 40 or 64 hex digits.
pub fn name_from_hex(text: &[u8]) -> Option<Vec<u8>> {
    if ![40, 64].contains(&text.len()) || !text.iter().all(u8::is_ascii_hexdigit) {
        return None;
    }
    text.chunks(2).map(|pair| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok()).collect()
}

fn malformed() -> io::Error {
    io::ErrorKind::InvalidData.into()
}

pub fn loose_path(objects: &Path, name: &[u8]) -> PathBuf {
    let hex = hex(name);
    objects.join(&hex[..2]).join(&hex[2..])
}

fn next_byte(input: &mut impl Read) -> io::Result<u8> {
    let mut byte = [0];
    input.read_exact(&mut byte)?;
    Ok(byte[0])
}

/// A number in the form that says how far before a delta its base lies. Reftables use it too.
pub(super) fn varint(input: &mut impl Read) -> io::Result<u64> {
    let mut byte = next_byte(input)?;
    let mut number = u64::from(byte & !MORE);
    while byte & MORE != 0 {
        byte = next_byte(input)?;
        number = number.saturating_add(1).saturating_mul(128) | u64::from(byte & !MORE);
    }
    Ok(number)
}

/// The mode, the name and the hash of each entry. A tree has a space and a NUL between them.
pub fn tree_entries(
    mut tree: &[u8],
    hash_length: usize,
) -> impl Iterator<Item = (u32, &[u8], &[u8])> {
    std::iter::from_fn(move || {
        let mode = tree.split_off(..=memchr::memchr(b' ', tree)?)?;
        let mode = u32::from_str_radix(str::from_utf8(mode).ok()?.trim_end(), 8).ok()?;
        let name = tree.split_off(..=memchr::memchr(0, tree)?)?.strip_suffix(b"\0")?;
        Some((mode, name, tree.split_off(..hash_length)?))
    })
}

/// A delta is two lengths, and then instructions that each copy from the base or insert new bytes.
fn apply(mut delta: &[u8], base: &[u8]) -> io::Result<Vec<u8>> {
    const COPY: u8 = 0x80;
    const LONGEST_COPY: usize = 0x10000;
    for _length in 0..2 {
        while next_byte(&mut delta)? & MORE != 0 {}
    }
    let mut result = Vec::new();
    while let Ok(instruction) = next_byte(&mut delta) {
        let part = if instruction & COPY == 0 {
            delta.split_off(..usize::from(instruction))
        } else {
            // Each of the other bits says whether one byte of the offset or the length follows.
            let mut fields = [0; 8];
            for bit in (0..7).filter(|bit| instruction & (1 << bit) != 0) {
                fields[bit] = next_byte(&mut delta)?;
            }
            let fields = u64::from_le_bytes(fields);
            let (offset, length) = (fields as u32 as usize, (fields >> 32) as usize);
            base.get(offset..offset + if length == 0 { LONGEST_COPY } else { length })
        };
        result.extend(part.ok_or_else(malformed)?);
        if result.len() as u64 > MAX_OBJECT {
            return Err(malformed());
        }
    }
    Ok(result)
}

/// Whether the index of a pack, read whole, lists this name.
pub fn is_in_pack_index(index: &[u8], name: &[u8]) -> bool {
    let Some((header, names)) = index.split_at_checked(FIRST_NAME as usize) else { return false };
    let count = header.last_chunk().map_or(0, |count| u32::from_be_bytes(*count)) as usize;
    let Some(names) = names.get(..count * name.len()) else { return false };
    match name.len() {
        20 => names.as_chunks::<20>().0.binary_search_by(|it| it[..].cmp(name)).is_ok(),
        _ => names.as_chunks::<32>().0.binary_search_by(|it| it[..].cmp(name)).is_ok(),
    }
}

/// An index holds the sorted names, then a checksum for each, and then an offset for each.
fn offset_in_pack(index: &Path, name: &[u8]) -> io::Result<u64> {
    let index = Dir::open_file_exactly(index)?;
    if bytes_at(&index, 0)? != INDEX_HEADER {
        return Err(malformed());
    }
    let count = u64::from(u32::from_be_bytes(bytes_at(&index, FIRST_NAME - 4)?));
    let (mut low, mut high, mut found) = (0, count, vec![0; name.len()]);
    let position = loop {
        if low == high {
            return Err(io::ErrorKind::NotFound.into());
        }
        let middle = low.midpoint(high);
        // Searched with the other format's longer names, an index ends early.
        index.read_exact_at(&mut found, FIRST_NAME + middle * name.len() as u64)?;
        match found.as_slice().cmp(name) {
            std::cmp::Ordering::Less => low = middle + 1,
            std::cmp::Ordering::Greater => high = middle,
            std::cmp::Ordering::Equal => break middle,
        }
    };
    let offsets = FIRST_NAME + count * (name.len() as u64 + 4);
    let offset = u32::from_be_bytes(bytes_at(&index, offsets + 4 * position)?);
    if offset & LARGE_OFFSET == 0 {
        return Ok(offset.into());
    }
    let entry = offsets + 4 * count + 8 * u64::from(offset & !LARGE_OFFSET);
    Ok(u64::from_be_bytes(bytes_at(&index, entry)?))
}

fn bytes_at<const N: usize>(file: &File, offset: u64) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    file.read_exact_at(&mut bytes, offset)?;
    Ok(bytes)
}
