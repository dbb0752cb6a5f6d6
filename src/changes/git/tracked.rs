//! The files that git tracked before the run. Undo covers them even where a rule ignores them.

use std::collections::HashMap;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::index::{Index, MAX_SIZE};
use crate::files::dir::{Dir, entries};
use crate::plan::git::git_dir_of;

#[derive(Default)]
pub struct Tracked {
    /// Each checkout's paths, sorted.
    checkouts: HashMap<PathBuf, Vec<Vec<u8>>>,
    bytes_read: u64,
}

impl Tracked {
    /// Reads the index of the checkout at `dir`. Returns whether there is a checkout.
    pub fn read(&mut self, dir: &Path) -> bool {
        let Some(git_dir) = git_dir_of(dir) else { return false };
        let mut paths = Vec::new();
        for file in entries(&git_dir).map(|entry| entry.path()).filter(|it| super::is_index(it)) {
            let (Ok(file), mut bytes) = (Dir::open_file_exactly(&file), Vec::new()) else {
                continue;
            };
            let room = MAX_SIZE.saturating_sub(self.bytes_read);
            self.bytes_read += file.take(room).read_to_end(&mut bytes).unwrap_or(0) as u64;
            let listed = Index::parse(&bytes).into_iter().flat_map(|index| index.entries);
            paths.extend(listed.map(|entry| entry.path));
        }
        paths.sort_unstable();
        self.checkouts.insert(dir.to_owned(), paths);
        true
    }

    /// Whether `path` is tracked, or is a directory that holds something that is.
    pub fn includes(&self, path: &Path) -> bool {
        path.ancestors().skip(1).any(|checkout| {
            let Some(paths) = self.checkouts.get(checkout) else { return false };
            let inner = path.strip_prefix(checkout).unwrap_or(path).as_os_str().as_bytes();
            let as_dir = [inner, b"/"].concat();
            let first_beneath = paths.get(paths.partition_point(|it| *it < as_dir));
            paths.binary_search_by(|it| it.as_slice().cmp(inner)).is_ok()
                || first_beneath.is_some_and(|it| it.starts_with(&as_dir))
        })
    }
}
