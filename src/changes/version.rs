//! What one path holds at one time, and whether two such versions are the same.

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::time::{Duration, SystemTime};

use nix::errno::Errno;
use nix::fcntl::{OFlag, readlinkat};
use serde::{Deserialize, Serialize};
use stockade_keeper::sys::fd::proc_path;
use stockade_keeper::sys::files::try_lease;

use super::attributes::{self, Attributes};
use super::git::index::{self, Index};
use super::pack::Content;
use super::source::Source;
use crate::files::dir::open_exactly;

/// A file up to this size is read whole, and its lines can be shown and merged.
pub const MAX_SMALL: u64 = stockade_keeper::protocol::MAX_SMALL;
/// Past this many bytes, content that is not saved is known by its length and time, not by a digest.
pub const MAX_DIGESTED: u64 = 2 << 30;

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
    pub content: Option<Content>,
    /// The time of its last change of any kind, which no program can set.
    #[serde(default)]
    pub changed: (i64, i64),
    /// `None` if they are not known.
    #[serde(default)]
    pub attributes: Option<Attributes>,
    /// For git's index, a digest of what is staged.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub staged: Option<String>,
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
            changed: (found.ctime(), found.ctime_nsec()),
            attributes: None,
            staged: None,
        }
    }

    pub fn is(&self, kind: u32) -> bool {
        self.mode & libc::S_IFMT == kind
    }

    pub fn changed_at(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::new(self.changed.0.max(0) as u64, self.changed.1 as u32)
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
            _ if self.staged.is_some() && self.staged == other.staged => true,
            (Some(own), Some(others)) => own == others,
            _ => (self.length, self.modified) == (other.length, other.modified),
        }
    }

    pub fn matches(&self, other: &Self) -> bool {
        let attributes = self.attributes.as_ref().zip(other.attributes.as_ref());
        self.mode == other.mode
            && self.has_content_of(other)
            && attributes.is_none_or(|(own, others)| own == others)
    }

    /// Whether both are one file, which nobody has touched in between.
    pub fn is_untouched(&self, other: &Self) -> bool {
        (self.inode, self.length, self.modified, self.changed)
            == (other.inode, other.length, other.modified, other.changed)
    }

    /// Whether it was saved, and the copy is gone or no longer has that content.
    pub fn has_damaged_copy(&self, run: &Path) -> bool {
        self.content.as_ref().is_some_and(|it| !it.is_intact(run, self.sha256.as_deref()))
    }

    /// Whether there is content that cannot be had from the run's pack.
    pub fn lacks_copy(&self, run: &Path) -> bool {
        self.has_content() && !self.content.as_ref().is_some_and(|content| content.exists(run))
    }
}

pub fn same(one: Option<&Version>, other: Option<&Version>) -> bool {
    one.zip(other).map_or(one.is_none() && other.is_none(), |(one, other)| one.matches(other))
}

pub fn has_new_owner(before: Option<&Version>, after: Option<&Version>) -> bool {
    before.zip(after).is_some_and(|(old, new)| old.owner != new.owner)
}

/// Whether the path has a new owner, or is no longer a name of the file that its hard links name.
pub fn differs_otherwise(before: Option<&Version>, after: Option<&Version>) -> bool {
    let is_split = |(old, new): (&Version, &Version)| {
        old.has_content() && old.names > 1 && old.inode != new.inode
    };
    has_new_owner(before, after) || before.zip(after).is_some_and(is_split)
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
        let found = Self::at(path).ok()?.filter(|found| found.metadata.mode() == wanted.mode)?;
        found.version_beside(&[Some(wanted)]).matches(wanted).then_some(found)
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

    pub fn has_changed_since(&self, time: SystemTime) -> bool {
        self.version().changed_at() >= time
    }

    /// Whether any process has the file open or mapped for writing. `None` if the kernel does not say.
    pub fn has_writer(&self) -> Option<bool> {
        if !self.metadata.is_file() {
            return Some(false);
        }
        match try_lease(&self.open().ok()?, libc::F_RDLCK) {
            Ok(()) => Some(false),
            Err(Errno::EAGAIN) => Some(true),
            Err(_) => None,
        }
    }

    /// A file's content, or a link's target.
    pub fn source(&self) -> io::Result<Source> {
        if self.metadata.is_symlink() {
            Ok(Source::of_bytes(readlinkat(&self.handle, "")?.into_vec()))
        } else if self.metadata.is_file() {
            Source::of_file(self.open()?, self.metadata.len())
        } else {
            Err(io::ErrorKind::InvalidInput.into())
        }
    }

    /// With its attributes, and its content if that can be read. A small file's is digested.
    pub fn read(&self, is_git_index: bool) -> (Version, Option<Source>) {
        let mut version = self.version();
        if self.metadata.is_file() || self.metadata.is_dir() {
            version.attributes = attributes::read(&self.handle).ok();
        }
        let mut source = self.source().ok();
        if version.length <= if is_git_index { index::MAX_SIZE } else { MAX_SMALL } {
            source = source.and_then(|source| source.load().ok());
            version.sha256 = source.as_ref().and_then(|source| source.digest(None).ok());
        }
        if is_git_index && let Some(bytes) = source.as_ref().and_then(Source::loaded) {
            version.staged = Index::parse(bytes).and_then(|index| index.digest());
        }
        (version, source)
    }

    /// With the digests that it takes to compare it with any of `candidates`.
    pub fn version_beside(&self, candidates: &[Option<&Version>]) -> Version {
        let mut candidates = candidates.iter().flatten();
        let (mut version, source) = self.read(candidates.clone().any(|it| it.staged.is_some()));
        let like =
            candidates.find_map(|it| it.sha256.as_deref().filter(|_| it.length == version.length));
        if version.sha256.is_none()
            && let Some(source) = source.filter(|it| like.is_some() || it.size() <= MAX_DIGESTED)
        {
            version.sha256 = source.digest(like).ok();
        }
        version
    }
}
