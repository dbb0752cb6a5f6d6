//! A file that is held by a descriptor, so that what was judged is what is acted on.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use nix::errno::Errno;
use nix::fcntl::{self, AtFlags, OFlag};
use nix::sys::stat::{FileStat, Mode, SFlag, fstat, fstatat};

use super::dir::{self, PATH_MAX, file_type};

/// How far a directory's path may go past what the kernel can name.
const MAX_EXCESS_PATH: usize = 3 * PATH_MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileId {
    pub device: u64,
    pub inode: u64,
}

impl FileId {
    pub(crate) fn of(stat: &FileStat) -> Self {
        Self { device: stat.st_dev, inode: stat.st_ino }
    }
}

pub(crate) struct HeldFile {
    pub fd: OwnedFd,
    /// As it was when the file was found.
    pub stat: FileStat,
}

impl HeldFile {
    pub fn new(fd: OwnedFd) -> nix::Result<Self> {
        Ok(Self { stat: fstat(&fd)?, fd })
    }

    /// Whatever has this name in `dir`. A link is held itself, and not followed.
    pub fn named(dir: impl AsFd, name: &Path) -> nix::Result<Option<Self>> {
        match dir::open_from(dir, name, OFlag::O_NOFOLLOW) {
            Err(Errno::ENOENT) => Ok(None),
            found => Self::new(found?).map(Some),
        }
    }

    /// Whatever is at an absolute path. Nothing is, if a link or a file is on the way.
    pub fn at(path: &Path) -> nix::Result<Option<Self>> {
        match Self::named(fcntl::AT_FDCWD, path) {
            Err(Errno::ENOTDIR | Errno::ELOOP) => Ok(None),
            found => found,
        }
    }

    pub fn id(&self) -> FileId {
        FileId::of(&self.stat)
    }

    pub fn is(&self, kind: SFlag) -> bool {
        file_type(&self.stat) == kind
    }

    pub fn is_dir(&self) -> bool {
        self.is(SFlag::S_IFDIR)
    }

    /// A directory's link count means something else.
    pub fn has_other_names(&self) -> bool {
        !self.is_dir() && self.stat.st_nlink > 1
    }

    pub fn is_at(&self, path: &Path) -> bool {
        Self::at(path).is_ok_and(|now| now.is_some_and(|now| now.id() == self.id()))
    }

    /// Whether it has a name at this moment.
    pub fn is_linked(&self) -> bool {
        fstat(&self.fd).is_ok_and(|now| now.st_nlink > 0)
    }

    /// Opens this very file, whatever has become of its name.
    pub fn open(&self, flags: OFlag) -> nix::Result<OwnedFd> {
        let (dir, link) = magic_link(&self.fd)?;
        fcntl::openat(dir, &link, flags | OFlag::O_NOCTTY | OFlag::O_CLOEXEC, Mode::empty())
    }
}

/// The directory and name of the link that leads to a held file and no further, even if that file
/// is a link itself. Only the keeper may call this: a child would inherit the keeper's directory.
pub(crate) fn magic_link(fd: &impl AsFd) -> nix::Result<(&'static OwnedFd, PathBuf)> {
    static DESCRIPTORS: OnceLock<OwnedFd> = OnceLock::new();
    let dir = match DESCRIPTORS.get() {
        Some(dir) => dir,
        None => {
            let flags = OFlag::O_PATH | OFlag::O_CLOEXEC;
            let dir = fcntl::open("/proc/self/fd", flags, Mode::empty())?;
            DESCRIPTORS.get_or_init(|| dir)
        }
    };
    Ok((dir, fd.as_fd().as_raw_fd().to_string().into()))
}

/// Where a held file is now.
pub(crate) fn real_path(fd: &OwnedFd) -> nix::Result<PathBuf> {
    match path_by_kernel(fd) {
        Err(Errno::ENAMETOOLONG) => path_by_climbing(fd).ok_or(Errno::ENAMETOOLONG),
        path => path,
    }
}

fn path_by_kernel(fd: &OwnedFd) -> nix::Result<PathBuf> {
    let (dir, link) = magic_link(fd)?;
    fcntl::readlinkat(dir, &link).map(PathBuf::from)
}

/// Finds a deep directory's path as `getcwd` does: each parent is searched for the child's name.
fn path_by_climbing(start: &OwnedFd) -> Option<PathBuf> {
    let mut current = start.try_clone().ok()?;
    let (mut names, mut length) = (Vec::new(), 0);
    while length < MAX_EXCESS_PATH {
        let id = FileId::of(&fstat(&current).ok()?);
        let parent = dir::open_from(&current, Path::new(".."), OFlag::O_DIRECTORY).ok()?;
        let is_current = |child: &dir::Child| {
            child.is_dir
                && fstatat(&parent, &child.name, AtFlags::AT_SYMLINK_NOFOLLOW)
                    .is_ok_and(|found| FileId::of(&found) == id)
        };
        let name = dir::children(&parent).ok()?.flatten().find(is_current)?.name;
        length += name.as_os_str().len() + 1;
        names.push(name);
        if let Ok(mut path) = path_by_kernel(&parent) {
            path.extend(names.iter().rev());
            return Some(path);
        }
        current = parent;
    }
    None
}
