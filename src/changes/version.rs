//! What one path holds at one time, and whether two such versions are the same.

use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{OFlag, readlinkat};
use serde::{Deserialize, Serialize};

use crate::files::dir::open_exactly;
use crate::files::ranges::digest;
use stockade_keeper::record::entry::Span;
use stockade_keeper::sys::fd::proc_path;

#[derive(Clone, Serialize, Deserialize)]
pub struct Version {
    /// With the bits that give its type.
    pub mode: u32,
    pub length: u64,
    pub modified: (i64, i64),
    pub inode: u64,
    pub names: u64,
    pub owner: (u32, u32),
    /// Of a file's content or a link's target.
    pub sha256: Option<String>,
    pub content: Option<Span>,
}

impl Version {
    pub fn of(found: &Metadata) -> Self {
        Self {
            mode: found.mode(),
            length: found.len(),
            modified: (found.mtime(), found.mtime_nsec()),
            inode: found.ino(),
            names: found.nlink(),
            owner: (found.uid(), found.gid()),
            sha256: None,
            content: None,
        }
    }

    pub fn is(&self, kind: u32) -> bool {
        self.mode & libc::S_IFMT == kind
    }

    pub fn has_content(&self) -> bool {
        self.is(libc::S_IFREG) || self.is(libc::S_IFLNK)
    }

    /// Whether it is a directory in which its owner may not do everything.
    pub fn is_closed(&self) -> bool {
        self.is(libc::S_IFDIR) && self.mode & libc::S_IRWXU != libc::S_IRWXU
    }

    /// By digest, or by length and time where one is missing.
    pub fn has_content_of(&self, other: &Self) -> bool {
        match (&self.sha256, &other.sha256) {
            _ if !self.has_content() => !other.has_content(),
            (Some(own), Some(others)) => own == others,
            _ => (self.length, self.modified) == (other.length, other.modified),
        }
    }

    pub fn matches(&self, other: &Self) -> bool {
        self.mode == other.mode && self.has_content_of(other)
    }
}

pub fn same(one: Option<&Version>, other: Option<&Version>) -> bool {
    one.zip(other).map_or(one.is_none() && other.is_none(), |(one, other)| one.matches(other))
}

pub fn is_dir(version: Option<&Version>) -> bool {
    version.is_some_and(|version| version.is(libc::S_IFDIR))
}

/// Whatever is at a path now, reached through no link and held.
pub struct Found {
    pub handle: File,
    pub metadata: Metadata,
}

impl Found {
    pub fn at(path: &Path) -> io::Result<Option<Self>> {
        match open_exactly(path, OFlag::O_NOFOLLOW) {
            Err(Errno::ENOENT | Errno::ENOTDIR | Errno::ELOOP) => Ok(None),
            fd => Self::of(fd?).map(Some),
        }
    }

    pub fn of(fd: OwnedFd) -> io::Result<Self> {
        let handle = File::from(fd);
        Ok(Self { metadata: handle.metadata()?, handle })
    }

    pub fn directory_at(path: &Path) -> Option<Self> {
        Self::at(path).ok()?.filter(|found| found.metadata.is_dir())
    }

    /// What is at `path`, if it is `wanted`.
    pub fn matching(path: &Path, wanted: &Version) -> Option<Self> {
        Self::at(path).ok()?.filter(|found| found.version_beside(&[Some(wanted)]).matches(wanted))
    }

    pub fn set_mode(&self, mode: u32) -> io::Result<()> {
        std::fs::set_permissions(proc_path(&self.handle), PermissionsExt::from_mode(mode & 0o7777))
    }

    /// Fails, rather than waits, if someone has a lease on it.
    pub fn open(&self) -> io::Result<File> {
        File::options().read(true).custom_flags(libc::O_NONBLOCK).open(proc_path(&self.handle))
    }

    /// Without a digest.
    pub fn version(&self) -> Version {
        Version::of(&self.metadata)
    }

    /// A file's content, or a link's target.
    pub fn content(&self) -> io::Result<Box<dyn Read>> {
        if self.metadata.is_symlink() {
            Ok(Box::new(io::Cursor::new(readlinkat(&self.handle, "")?.into_vec())))
        } else if self.metadata.is_file() {
            Ok(Box::new(self.open()?.take(self.metadata.len())))
        } else {
            Err(io::ErrorKind::InvalidInput.into())
        }
    }

    /// With a digest if it can be read, and could be one of `candidates`.
    pub fn version_beside(&self, candidates: &[Option<&Version>]) -> Version {
        let version = self.version();
        let could_be = |it: &&Version| it.sha256.is_some() && it.length == version.length;
        let is_needed = candidates.iter().flatten().any(could_be);
        let sha256 = is_needed.then(|| self.content().and_then(digest).ok()).flatten();
        Version { sha256, ..version }
    }
}
