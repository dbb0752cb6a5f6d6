//! The disk space that the state directory takes, whatever is in it.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use crate::files::dir::Dir;

/// Nothing that is removed as one lies deeper than `workspaces/HASH/NAME`.
const DEPTH: usize = 3;
const BLOCK: u64 = 512;

pub struct Space {
    root: PathBuf,
    /// What each path takes, with all that lies beneath it and past [`DEPTH`].
    bytes: BTreeMap<PathBuf, u64>,
    total: u64,
    released: HashSet<PathBuf>,
}

impl Space {
    pub fn measure(root: &Path) -> Self {
        let (mut bytes, mut linked) = (BTreeMap::<PathBuf, u64>::new(), HashSet::new());
        if let Ok(dir) = Dir::open(root) {
            dir.walk_all(Path::new(""), &mut |path, listed| {
                let Ok(found) = listed.and_then(|()| dir.status_of(&path)) else { return };
                let has_more_names =
                    found.st_nlink > 1 && found.st_mode & libc::S_IFMT != libc::S_IFDIR;
                if !has_more_names || linked.insert((found.st_dev, found.st_ino)) {
                    let part = root.join(path.iter().take(DEPTH).collect::<PathBuf>());
                    *bytes.entry(part).or_default() += BLOCK * found.st_blocks as u64;
                }
            });
        }
        let total = bytes.values().sum();
        Self { root: root.to_owned(), bytes, total, released: HashSet::new() }
    }

    pub fn total(&self) -> u64 {
        self.total
    }

    pub fn of(&self, path: &Path) -> u64 {
        let from = self.bytes.range(path.to_owned()..);
        from.take_while(|(part, _)| part.starts_with(path)).map(|(_, bytes)| bytes).sum()
    }

    /// Counts `path` as removed, and returns what it took.
    pub fn release(&mut self, path: &Path) -> u64 {
        let from = self.bytes.range_mut(path.to_owned()..);
        let parts = from.take_while(|(part, _)| part.starts_with(path));
        let freed = parts.map(|(_, bytes)| std::mem::take(bytes)).sum();
        self.total -= freed;
        self.released.insert(path.to_owned());
        freed
    }

    pub fn is_released(&self, path: &Path) -> bool {
        self.released.contains(path)
    }

    pub fn by_name(&self) -> BTreeMap<String, u64> {
        let mut sums = BTreeMap::new();
        for (part, bytes) in self.bytes.iter().filter(|(_, bytes)| **bytes > 0) {
            let name = part.strip_prefix(&self.root).ok().and_then(|inner| inner.iter().next());
            *sums.entry(name.unwrap_or_default().to_string_lossy().into()).or_default() += bytes;
        }
        sums
    }
}
