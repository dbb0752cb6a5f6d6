//! Looking at files and directories without following links.

use std::ffi::OsStr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::dir::{Dir, Type};
use nix::errno::Errno;
use nix::fcntl::{self, AT_FDCWD, AtFlags, OFlag, OpenHow, ResolveFlag};
use nix::sys::stat::{self, Mode, SFlag};

/// The kernel takes paths that are shorter than this.
pub const PATH_MAX: usize = libc::PATH_MAX as usize;

/// Holds whatever is at an absolute path that has no links, failing if it has gained one.
pub fn open_exactly(path: &Path, flags: OFlag) -> nix::Result<OwnedFd> {
    open_from(AT_FDCWD, path, flags)
}

/// As [`open_exactly`], for a path that starts at `dir`.
pub fn open_from(dir: impl AsFd, path: &Path, flags: OFlag) -> nix::Result<OwnedFd> {
    let open = |path: &Path, flags| {
        let how = OpenHow::new().flags(flags | OFlag::O_PATH | OFlag::O_CLOEXEC);
        fcntl::openat2(&dir, path, how.resolve(ResolveFlag::RESOLVE_NO_SYMLINKS))
    };
    if path.as_os_str().len() < PATH_MAX {
        return open(path, flags);
    }
    // Relative paths can make a tree deeper than one path can name. It is entered in steps.
    let fits = |head: &&Path| head.as_os_str().len() < PATH_MAX && head.file_name().is_some();
    let head = path.ancestors().find(fits).ok_or(Errno::ENAMETOOLONG)?;
    let rest = path.strip_prefix(head).map_err(|_| Errno::ENAMETOOLONG)?;
    open_from(open(head, OFlag::O_DIRECTORY)?, rest, flags)
}

pub fn file_type(stat: &stat::FileStat) -> SFlag {
    SFlag::from_bits_truncate(stat.st_mode) & SFlag::S_IFMT
}

/// The entries of a trusted directory, and none if it cannot be listed.
pub fn entries(dir: &Path) -> impl Iterator<Item = std::fs::DirEntry> + use<> {
    std::fs::read_dir(dir).into_iter().flatten().flatten()
}

pub struct Child {
    pub name: PathBuf,
    pub is_dir: bool,
}

/// The entries of a held directory, without `.` and `..`.
pub fn children<D: AsFd>(dir: D) -> nix::Result<impl Iterator<Item = nix::Result<Child>>> {
    let flags = OFlag::O_RDONLY | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC;
    let listing = Dir::openat(&dir, ".", flags, Mode::empty())?.into_iter();
    let describe = move |entry: nix::dir::Entry| {
        let name = PathBuf::from(OsStr::from_bytes(entry.file_name().to_bytes()));
        let is_dir = match entry.file_type() {
            Some(kind) => kind == Type::Directory,
            // Some file systems leave the type out of a listing.
            None => stat::fstatat(&dir, &name, AtFlags::AT_SYMLINK_NOFOLLOW)
                .is_ok_and(|found| file_type(&found) == SFlag::S_IFDIR),
        };
        Child { name, is_dir }
    };
    let is_dots = |child: &Child| matches!(child.name.as_os_str().as_bytes(), b"." | b"..");
    Ok(listing
        .map(move |entry| entry.map(&describe))
        .filter(move |child| !child.as_ref().is_ok_and(is_dots)))
}

/// Everything beneath `root`, relative to it, with each directory before what it holds.
/// A directory that cannot be listed gives an error, and the walk goes on.
pub fn walk(root: &Path) -> impl Iterator<Item = nix::Result<PathBuf>> {
    let mut unlisted = vec![PathBuf::new()];
    let (mut dir, mut listing) = (PathBuf::new(), None);
    std::iter::from_fn(move || {
        loop {
            match listing.as_mut().and_then(Iterator::next) {
                Some(Ok(Child { name, is_dir })) => {
                    let path = dir.join(name);
                    if is_dir {
                        unlisted.push(path.clone());
                    }
                    return Some(Ok(path));
                }
                Some(Err(errno)) => {
                    listing = None;
                    return Some(Err(errno));
                }
                None => listing = None,
            }
            dir = unlisted.pop()?;
            match open_exactly(&root.join(&dir), OFlag::O_DIRECTORY).and_then(children) {
                Ok(opened) => listing = Some(opened),
                // It has gone since it was listed, or never was a directory.
                Err(Errno::ENOENT | Errno::ENOTDIR | Errno::ELOOP) => {}
                Err(errno) => return Some(Err(errno)),
            }
        }
    })
}
