//! The evidence directory: append-only copies of the store's files, under their native names.
//! When a file stops matching its copy, the copy stays and a new version starts beside it.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File, Metadata, OpenOptions};
use std::io::{self, BufReader, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use super::continued::{self, Beginning, Log, NO_BEGINNING};
use crate::files::ranges::{data_end, section};
use crate::session::RunDir;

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
    pub run: RunDir,
    pub root: PathBuf,
    /// Of the logs that this run continues, by their native names.
    beginnings: HashMap<PathBuf, Beginning>,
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
    pub fn of(run: &RunDir) -> Self {
        Self { run: run.clone(), root: run.evidence(), beginnings: HashMap::new() }
    }

    /// Has the copy of `source` go on from earlier runs' copies, if those are its beginning and
    /// end by `limit`. Returns how much of it they hold.
    pub fn continue_log(&mut self, native: &Path, source: &File, limit: u64) -> u64 {
        self.beginnings.remove(native);
        let beginning = Beginning::before(&self.run, native);
        let length = beginning.length();
        // A copy under the native name is what a killed supervisor began.
        let is_begun = self.length(native).is_some();
        if is_begun || length > limit || !beginning.begins(source).unwrap_or(false) {
            return 0;
        }
        self.beginnings.insert(native.to_owned(), beginning);
        length
    }

    /// Takes up a log that a killed supervisor was continuing, if there is one.
    pub fn adopt_continued(&mut self, native: &Path) {
        if self.length(native).is_none() && self.length(&continued::name(native)).is_some() {
            self.beginnings.insert(native.to_owned(), Beginning::before(&self.run, native));
        }
    }

    /// A copy that only grows, with the part that earlier runs hold.
    pub fn open_log(&self, name: &Path) -> io::Result<Log<'_>> {
        Ok(match self.beginnings.get(name) {
            Some(beginning) => Log { beginning, own: self.open(&continued::name(name))? },
            None => Log { beginning: &NO_BEGINNING, own: self.open(name)? },
        })
    }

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

    /// With the part that earlier runs hold.
    pub fn length(&self, name: &Path) -> Option<u64> {
        let own = |name: &Path| Some(fs::metadata(self.root.join(name)).ok()?.len());
        match self.beginnings.get(name) {
            Some(beginning) => Some(beginning.length() + own(&continued::name(name))?),
            None => own(name),
        }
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
