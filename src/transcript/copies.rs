//! The evidence directory: append-only copies of the store's files, under their native names.
//! When a file stops matching its copy, the copy stays and a new version starts beside it.

use std::fs::{self, DirBuilder, File, Metadata, OpenOptions};
use std::io::{self, BufReader, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::files::ranges::{data_end, section};

/// Holds the later versions, as `<number>/<native name>`.
pub const VERSIONS: &str = ".rewritten";
/// Holds the documents that were left half-written, under their native names.
pub const DAMAGED: &str = ".damaged";
const MAX_DOCUMENT: u64 = 256 << 20;

/// Changes whenever the file does. The agent cannot set a change time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub inode: u64,
    length: u64,
    pub changed: (i64, i64),
}

impl Stamp {
    pub fn of(found: &Metadata) -> Self {
        Self {
            inode: found.ino(),
            length: found.len(),
            changed: (found.ctime(), found.ctime_nsec()),
        }
    }
}

pub struct Copies {
    pub root: PathBuf,
}

/// The name of a version of `path`, relative to the evidence directory.
pub fn name(path: &Path, version: u32) -> PathBuf {
    if version == 0 {
        path.to_owned()
    } else {
        Path::new(VERSIONS).join(version.to_string()).join(path)
    }
}

impl Copies {
    pub fn open(&self, name: &Path) -> io::Result<File> {
        let path = self.root.join(name);
        let open = || {
            OpenOptions::new()
                .read(true)
                .write(true)
                .create(true)
                .truncate(false)
                .mode(0o600)
                .open(&path)
        };
        open().or_else(|_| self.make_parent(&path).and_then(|()| open()))
    }

    fn make_parent(&self, path: &Path) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(&self.root))
    }

    pub fn length(&self, name: &Path) -> Option<u64> {
        Some(fs::metadata(self.root.join(name)).ok()?.len())
    }

    /// A directory for work in progress, as far out of the agent's reach as the copies are.
    pub fn scratch(&self) -> PathBuf {
        self.root.with_extension("scratch")
    }

    /// A file that becomes a copy only once it is whole.
    pub fn stage(&self) -> io::Result<NamedTempFile> {
        self.make_parent(&self.scratch().join("file"))?;
        NamedTempFile::new_in(self.scratch())
    }

    pub fn keep(&self, staged: NamedTempFile, name: &Path) -> io::Result<()> {
        let path = self.root.join(name);
        self.make_parent(&path)?;
        staged.persist(path).map(drop).map_err(|failure| failure.error)
    }
}

/// Copies a document, and fails with `InvalidData` if the copy is not complete JSON.
pub fn copy_json(source: &File, mut copy: &File) -> io::Result<()> {
    let length = data_end(source, source.metadata()?.len());
    if length > MAX_DOCUMENT {
        return Err(io::Error::other("the document is too large"));
    }
    io::copy(&mut section(source, 0..length), &mut copy)?;
    let parsed = serde_json::from_reader(BufReader::new(section(copy, 0..length)));
    let invalid = |error| io::Error::new(ErrorKind::InvalidData, error);
    parsed.map(|serde::de::IgnoredAny| ()).map_err(invalid)
}
