//! Reads git's index, as `gitformat-index(5)` lays it out. An agent may have written it.

use sha2::{Digest, Sha256};

use crate::text;

pub const MAX_SIZE: u64 = 256 << 20;
/// An entry starts with ten numbers from `stat`, of which the seventh is the mode.
const STAT: usize = 40;
const MODE: std::ops::Range<usize> = 24..28;
const NAME_LENGTH: u16 = 0xfff;
const EXTENDED: u16 = 0x4000;
/// The extension of an index that holds only its differences from another file.
const SPLIT: &[u8] = b"link";

pub struct Index<'a> {
    pub entries: Vec<Entry<'a>>,
    pub extensions: Vec<(&'a [u8], &'a [u8])>,
    pub hash_length: usize,
}

pub struct Entry<'a> {
    pub path: Vec<u8>,
    pub object: &'a [u8],
    stat: &'a [u8],
    mode: &'a [u8],
    flags: [u16; 2],
}

impl Entry<'_> {
    /// The file's change time and modification time, each in seconds and nanoseconds, and its length.
    pub fn times_and_size(&self) -> [u32; 5] {
        [0, 1, 2, 3, 9].map(|place| u32::from_be_bytes(self.stat.as_chunks().0[place]))
    }

    /// A submodule's commit lies in another repository, and `git add -N` stages no content.
    pub fn needs_object(&self) -> bool {
        const SUBMODULE: u32 = 0o160000;
        const INTENT_TO_ADD: u16 = 0x2000;
        self.mode != SUBMODULE.to_be_bytes() && self.flags[1] & INTENT_TO_ADD == 0
    }
}

impl<'a> Index<'a> {
    /// An index does not say which hash it uses, but it adds up with only one.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        [20, 32].into_iter().find_map(|hash_length| Self::parse_with(bytes, hash_length))
    }

    fn parse_with(bytes: &'a [u8], hash_length: usize) -> Option<Self> {
        let mut rest = bytes.get(..bytes.len().checked_sub(hash_length)?)?.strip_prefix(b"DIRC")?;
        let (version, count) = (number(&mut rest)?, number(&mut rest)?);
        let mut index = Self { entries: Vec::new(), extensions: Vec::new(), hash_length };
        let mut spelled_out = 0;
        for _ in 0..count {
            let length_before = rest.len();
            let stat = rest.split_off(..STAT)?;
            let mode = &stat[MODE];
            let object = rest.split_off(..hash_length)?;
            let flags = short(&mut rest)?;
            let more_flags = if flags & EXTENDED == 0 { 0 } else { short(&mut rest)? };
            let mut path = Vec::new();
            if version == 4 {
                let previous = index.entries.last().map_or(&[][..], |entry| &entry.path);
                path.extend(&previous[..previous.len().checked_sub(varint(&mut rest)?)?]);
            }
            path.extend(rest.split_off(..memchr::memchr(0, rest)?)?);
            let padding = if version == 4 { 1 } else { 8 - (length_before - rest.len()) % 8 };
            rest.split_off(..padding)?;
            spelled_out += path.len() as u64;
            let stated = usize::from(flags & NAME_LENGTH);
            if stated != path.len().min(NAME_LENGTH.into()) || spelled_out > MAX_SIZE {
                return None;
            }
            index.entries.push(Entry { path, object, stat, mode, flags: [flags, more_flags] });
        }
        while !rest.is_empty() {
            let (name, length) = (rest.split_off(..4)?, number(&mut rest)?);
            index.extensions.push((name, rest.split_off(..length as usize)?));
        }
        (2..=4).contains(&version).then_some(index)
    }

    /// A digest of what is staged. It leaves out the cached times, which `git status` rewrites.
    pub fn digest(&self) -> Option<String> {
        if self.extensions.iter().any(|(name, _)| *name == SPLIT) {
            return None;
        }
        let mut hasher = Sha256::new();
        for Entry { path, object, mode, flags, .. } in &self.entries {
            let flags = flags.map(u16::to_be_bytes);
            for part in [mode, object, flags.as_flattened(), path, b"\0"] {
                hasher.update(part);
            }
        }
        Some(text::hex(&hasher.finalize()))
    }
}

fn number(rest: &mut &[u8]) -> Option<u32> {
    Some(u32::from_be_bytes(rest.split_off(..4)?.try_into().ok()?))
}

fn short(rest: &mut &[u8]) -> Option<u16> {
    Some(u16::from_be_bytes(rest.split_off(..2)?.try_into().ok()?))
}

/// How many bytes to take off the end of the previous path.
fn varint(rest: &mut &[u8]) -> Option<usize> {
    const MORE: u8 = 0x80;
    let mut value = 0usize;
    loop {
        let byte = *rest.split_off_first()?;
        value |= usize::from(byte & !MORE);
        if byte & MORE == 0 {
            return Some(value);
        }
        value = value.checked_add(1)?.checked_mul(128)?;
    }
}
