//! Reads the refs of a repository that keeps them as git's `technical/reftable` describes.
//! An agent may have written the tables, so the work is bounded.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read};
use std::path::Path;

use super::store::varint;
use crate::files::dir::Dir;
use crate::text::hex;

/// Names the tables, the oldest first.
const LIST: &str = "reftable/tables.list";
/// Of all tables together, and of the names in them when those are spelt out.
const MAX_BYTES: u64 = 256 << 20;
const MAX_NAME: usize = 4096;
/// Git may merge the tables between the reading of their list and of themselves.
const ATTEMPTS: usize = 3;

/// What a ref holds.
#[derive(Clone, PartialEq)]
pub enum Target {
    /// An object's name in hex.
    Object(String),
    Ref(String),
}

pub fn is_used(git_dir: &Dir) -> bool {
    git_dir.contains(LIST.as_ref())
}

pub fn read(git_dir: &Dir, wanted: impl Fn(&str) -> bool) -> io::Result<BTreeMap<String, Target>> {
    for _ in 1..ATTEMPTS {
        match read_once(git_dir, &wanted) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            read => return read,
        }
    }
    read_once(git_dir, &wanted)
}

fn read_once(git_dir: &Dir, wanted: impl Fn(&str) -> bool) -> io::Result<BTreeMap<String, Target>> {
    let list = io::read_to_string(git_dir.open_file(LIST.as_ref())?.take(1 << 20))?;
    let (mut refs, mut room) = (BTreeMap::new(), MAX_BYTES);
    for name in list.lines() {
        let mut table = Vec::new();
        let file = git_dir.open_file(&Path::new("reftable").join(name))?;
        room -= file.take(room).read_to_end(&mut table)? as u64;
        let visit = |name: &str, target| {
            room = room.checked_sub(name.len() as u64)?;
            match target {
                Some(target) if wanted(name) => refs.insert(name.to_owned(), target),
                _ => refs.remove(name),
            };
            Some(())
        };
        each_ref(&table, visit).ok_or(ErrorKind::InvalidData)?;
    }
    Ok(refs)
}

/// A table has a header and then blocks, those of refs first. A target of `None` is a deletion.
fn each_ref(table: &[u8], mut visit: impl FnMut(&str, Option<Target>) -> Option<()>) -> Option<()> {
    let (header, hash_length) = match (table.get(..5)?, table.get(24..28)?) {
        (b"REFT\x01", _) => (24, 20),
        (b"REFT\x02", b"sha1") => (28, 20),
        (b"REFT\x02", b"s256") => (28, 32),
        _ => return None,
    };
    // The first block's length counts the table's header too.
    let (mut start, mut position) = (0, header);
    while let [b'r', high, middle, low] = *table.get(position..position + 4)? {
        let end = start + u32::from_be_bytes([0, high, middle, low]) as usize;
        // A block ends with offsets of three bytes each, and their number.
        let (block, count) = table.get(position + 4..end)?.split_last_chunk()?;
        let offsets = 3 * usize::from(u16::from_be_bytes(*count));
        let (mut records, mut name) = (&block[..block.len().checked_sub(offsets)?], Vec::new());
        while !records.is_empty() {
            let target = next_record(&mut records, &mut name, hash_length)?;
            if let Ok(name) = str::from_utf8(&name) {
                visit(name, target)?;
            }
        }
        start = end + table[end..].iter().take_while(|&&padding| padding == 0).count();
        position = start;
    }
    Some(())
}

/// A record keeps a start of the previous `name`, and gives the rest.
fn next_record(rest: &mut &[u8], name: &mut Vec<u8>, hash_length: usize) -> Option<Option<Target>> {
    let number = |rest: &mut &[u8]| usize::try_from(varint(rest).ok()?).ok();
    name.truncate(number(rest)?);
    let length_and_kind = number(rest)?;
    name.extend(rest.split_off(..length_and_kind >> 3)?);
    let _update_index = number(rest)?;
    match length_and_kind & 7 {
        _ if name.len() > MAX_NAME => None,
        0 => Some(None),
        // An annotated tag is followed by what it is for.
        hashes @ (1 | 2) => {
            let object = &rest.split_off(..hashes * hash_length)?[..hash_length];
            Some(Some(Target::Object(hex(object))))
        }
        3 => {
            let length = number(rest)?;
            Some(Some(Target::Ref(String::from_utf8_lossy(rest.split_off(..length)?).into())))
        }
        _ => None,
    }
}
