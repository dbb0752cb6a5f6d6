//! Opens a store's files, which may be compressed.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::files::dir::Dir;
use crate::files::ranges;
use crate::files::ranges::beside;
use crate::harness::{Harness, Store};

/// A store's file. A compressed log goes by the name of the plain one that it stands for.
pub(super) struct Source {
    pub file: File,
    packed: bool,
}

impl Source {
    pub fn plain(self) -> io::Result<File> {
        if self.packed { ranges::unpack(&self.file) } else { Ok(self.file) }
    }
}

pub(super) fn plain_name(harness: &Harness, path: &Path) -> PathBuf {
    if ranges::is_packed(path) && harness.store_of(path).is_some() {
        let plain = path.with_extension("");
        if harness.store_of(&plain).is_some_and(Store::is_appended) {
            return plain;
        }
    }
    path.to_owned()
}

pub(super) fn open(home: &Dir, store: &Store, path: &Path) -> io::Result<Source> {
    let packed = beside(path, ".zst");
    match home.open_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound && store.holds(&packed, None) => {
            Ok(Source { file: home.open_file(&packed)?, packed: true })
        }
        file => Ok(Source { file: file?, packed: false }),
    }
}

/// The length of the first line, in a store whose CLI revises it.
pub(super) fn header_end(store: &Store, file: &impl FileExt) -> io::Result<u64> {
    if store.revises_header { ranges::first_line_end(file) } else { Ok(0) }
}
