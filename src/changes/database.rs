//! A database and its side files, which make sense only together: SQLite's, and DuckDB's log.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::files::ranges::beside;

const SUFFIXES: [&str; 4] = ["-wal", "-journal", SHARED_MEMORY, ".wal"];
const SHARED_MEMORY: &str = "-shm";

/// The database that a file of this name would be a side file of.
pub fn main_file_of(side: &Path) -> Option<&Path> {
    let name = side.as_os_str().as_bytes();
    let main = SUFFIXES.iter().find_map(|suffix| name.strip_suffix(suffix.as_bytes()))?;
    (!main.ends_with(b"/")).then(|| Path::new(OsStr::from_bytes(main)))
}

/// The main file and then every side file that it could have.
pub fn files_of(main: &Path) -> impl Iterator<Item = PathBuf> {
    [""].into_iter().chain(SUFFIXES).map(move |suffix| beside(main, suffix))
}

/// The main file of the database that `path` is part of, going by which files there `are`.
pub fn around(path: &Path, are: impl Fn(&Path) -> bool) -> Option<&Path> {
    match main_file_of(path) {
        Some(main) => are(main).then_some(main),
        None => files_of(path).skip(1).any(|side| are(&side)).then_some(path),
    }
}

pub fn is_on_disk(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|found| found.is_file())
}

/// SQLite makes this side file again from the others, and every reader writes it.
pub fn is_derived(path: &Path) -> bool {
    path.as_os_str().as_bytes().ends_with(SHARED_MEMORY.as_bytes())
}
