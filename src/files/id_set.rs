//! The set of ids already counted, as keyed 64-bit hashes.
//! Past a fixed size it moves on to temporary files, so memory stays bounded for any transcript.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::hash::{BuildHasher, BuildHasherDefault, Hash, Hasher, RandomState};
use std::io;
use std::os::unix::fs::FileExt;

/// Fills a table of 2^20 buckets, which takes 9 MiB.
const IN_MEMORY: usize = 900_000;
const BUCKET: usize = 512;
/// Half of the 64 keys that a bucket holds, so that one rarely fills.
const KEYS_PER_BUCKET: u64 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key(u64);

pub type KeyMap<V> = HashMap<Key, V, BuildHasherDefault<KeyHasher>>;

/// A key is a keyed hash already, so a table takes it as it is.
#[derive(Default)]
pub struct KeyHasher(u64);

impl Hasher for KeyHasher {
    fn write(&mut self, bytes: &[u8]) {
        self.0 = bytes.first_chunk().copied().map_or(0, u64::from_ne_bytes);
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

pub struct IdSet {
    hasher: RandomState,
    memory: HashSet<Key, BuildHasherDefault<KeyHasher>>,
    memory_limit: usize,
    tables: Vec<Table>,
}

struct Table {
    file: File,
    buckets: u64,
    keys: u64,
}

enum OnDisk {
    Found,
    /// With the offset of a slot for the key in the newest table, if that has one.
    Missing {
        free: Option<u64>,
    },
}

impl Default for IdSet {
    fn default() -> Self {
        let hasher = RandomState::new();
        Self { hasher, memory: HashSet::default(), memory_limit: IN_MEMORY, tables: Vec::new() }
    }
}

impl IdSet {
    /// An empty set that gives each id the same key as this one does.
    pub fn sibling(&self) -> Self {
        Self { hasher: self.hasher.clone(), ..Self::default() }
    }

    /// Adds a sibling's keys, if all of them are new and memory has room. Returns whether it did.
    pub fn merge(&mut self, other: Self) -> bool {
        let has_room = self.memory.len() + other.memory.len() < self.memory_limit;
        let merges = has_room && other.memory.iter().all(|key| !self.memory.contains(key));
        if merges {
            self.memory.extend(other.memory);
        }
        merges
    }

    pub fn key(&self, id: impl Hash) -> Key {
        // Zero marks an empty slot.
        Key(self.hasher.hash_one(id).max(1))
    }

    pub fn contains(&self, key: Key) -> io::Result<bool> {
        Ok(self.memory.contains(&key) || matches!(self.search(key)?, OnDisk::Found))
    }

    fn search(&self, key: Key) -> io::Result<OnDisk> {
        let mut free = None;
        for table in &self.tables {
            let (start, mut bucket) = (key.0 % table.buckets * BUCKET as u64, [0; BUCKET]);
            table.file.read_exact_at(&mut bucket, start)?;
            let (slots, _) = bucket.as_chunks();
            if slots.contains(&key.0.to_ne_bytes()) {
                return Ok(OnDisk::Found);
            }
            let empty = slots.iter().position(|slot| *slot == [0; 8]);
            let has_room = table.keys < table.buckets * KEYS_PER_BUCKET;
            free = if has_room { empty.map(|slot| start + 8 * slot as u64) } else { None };
        }
        Ok(OnDisk::Missing { free })
    }

    /// Returns whether the key is new.
    pub fn insert(&mut self, key: Key) -> io::Result<bool> {
        if self.memory.len() < self.memory_limit {
            return Ok(self.memory.insert(key));
        } else if self.memory.contains(&key) {
            return Ok(false);
        }
        match (self.search(key)?, self.tables.last_mut()) {
            (OnDisk::Found, _) => Ok(false),
            (OnDisk::Missing { free: Some(slot) }, Some(table)) => {
                table.keys += 1;
                table.file.write_all_at(&key.0.to_ne_bytes(), slot).map(|()| true)
            }
            (_, last) => {
                let first = self.memory_limit as u64 / KEYS_PER_BUCKET + 1;
                let buckets = 4 * last.map_or(first, |table| table.buckets);
                let file = tempfile::tempfile()?;
                file.set_len(buckets * BUCKET as u64)?;
                self.tables.push(Table { file, buckets, keys: 0 });
                self.insert(key)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_remembered_across_memory_and_several_tables() {
        let mut ids = IdSet { memory_limit: 100, ..IdSet::default() };
        assert!((0..20_000).all(|n| ids.insert(ids.key(n)).unwrap()));
        assert!(ids.tables.len() > 1 && ids.memory.len() == 100);
        assert!((0..20_000).all(|n| !ids.insert(ids.key(n)).unwrap()));
        assert!(ids.contains(ids.key(19_999)).unwrap() && !ids.contains(ids.key(-1)).unwrap());
    }
}
