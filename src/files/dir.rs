//! A held directory whose contents may be hostile.
//! Every path is resolved beneath it without following links, and only regular files are opened.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{self, AtFlags, OFlag, OpenHow, ResolveFlag};
use nix::sys::stat::{self, FchmodatFlags, Mode};
use nix::unistd::{self, Gid, Uid, UnlinkatFlags};

use stockade_keeper::sys::dir::children;
pub use stockade_keeper::sys::dir::{entries, open_exactly, walk};
use stockade_keeper::sys::fd::proc_path;

/// How deep a walk recurses, which bounds its stack and its open descriptors.
pub const MAX_DEPTH: usize = 64;

pub struct Dir {
    fd: OwnedFd,
    /// Whom new entries are given to.
    owner: Option<(Uid, Gid)>,
}

impl AsFd for Dir {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl From<Dir> for OwnedFd {
    fn from(dir: Dir) -> Self {
        dir.fd
    }
}

impl Dir {
    pub fn open_exactly(path: &Path) -> nix::Result<Self> {
        Ok(Self { fd: open_exactly(path, OFlag::O_DIRECTORY)?, owner: None })
    }

    /// Opens a path that is itself trusted.
    pub fn open(path: &Path) -> io::Result<Self> {
        let flags = OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC;
        Ok(Self { fd: fcntl::open(path, flags, Mode::empty())?, owner: None })
    }

    /// The regular file at an absolute path that has no links.
    pub fn open_file_exactly(path: &Path) -> io::Result<File> {
        let (parent, name) = split(path)?;
        Self::open_exactly(parent)?.open_file(name.as_ref())
    }

    pub fn owned_by(self, owner: Option<(Uid, Gid)>) -> Self {
        Self { owner, ..self }
    }

    fn beneath(&self, path: &Path, flags: OFlag, mode: Mode) -> nix::Result<OwnedFd> {
        let how = OpenHow::new()
            .flags(flags | OFlag::O_CLOEXEC)
            .mode(mode)
            .resolve(ResolveFlag::RESOLVE_BENEATH | ResolveFlag::RESOLVE_NO_SYMLINKS);
        let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
        fcntl::openat2(&self.fd, path, how)
    }

    pub fn subdir(&self, path: &Path) -> io::Result<Self> {
        let fd = self.beneath(path, OFlag::O_PATH | OFlag::O_DIRECTORY, Mode::empty())?;
        Ok(Self { fd, owner: self.owner })
    }

    /// Opens a regular file for reading.
    pub fn open_file(&self, path: &Path) -> io::Result<File> {
        let flags = OFlag::O_RDONLY | OFlag::O_NONBLOCK | OFlag::O_NOCTTY;
        let file = File::from(self.beneath(path, flags, Mode::empty())?);
        if file.metadata()?.is_file() {
            Ok(file)
        } else {
            Err(io::Error::other("not a regular file"))
        }
    }

    /// Opens a regular file for appending, and creates it as a private one if it is missing.
    pub fn open_to_append(&self, path: &Path) -> io::Result<File> {
        // Without O_NONBLOCK, a FIFO in the file's place would wait for a reader.
        let flags = OFlag::O_WRONLY | OFlag::O_APPEND | OFlag::O_CREAT | OFlag::O_NONBLOCK;
        let private = Mode::S_IRUSR | Mode::S_IWUSR;
        let file = File::from(self.beneath(path, flags | OFlag::O_NOCTTY, private)?);
        let found = file.metadata()?;
        if !found.is_file() {
            return Err(io::Error::other("not a regular file"));
        }
        if found.nlink() > 1 {
            return Err(io::Error::other("it is a hard link to another file"));
        }
        Ok(file)
    }

    pub fn read_link(&self, path: &Path) -> io::Result<PathBuf> {
        let link = self.beneath(path, OFlag::O_PATH | OFlag::O_NOFOLLOW, Mode::empty())?;
        Ok(fcntl::readlinkat(&link, "")?.into())
    }

    /// The status of the entry itself, even if it is a link.
    pub fn status_of(&self, path: &Path) -> io::Result<stat::FileStat> {
        let entry = self.beneath(path, OFlag::O_PATH | OFlag::O_NOFOLLOW, Mode::empty())?;
        Ok(stat::fstat(&entry)?)
    }

    /// Whether anything, a dangling link included, has this name.
    pub fn contains(&self, path: &Path) -> bool {
        self.beneath(path, OFlag::O_PATH | OFlag::O_NOFOLLOW, Mode::empty()).is_ok()
    }

    /// Opens `path` as a directory, creating it and replacing whatever else is in the way.
    pub fn make_dirs(&self, path: &Path) -> io::Result<Self> {
        let mut dir = self.subdir(Path::new(""))?;
        for name in path {
            dir = match dir.subdir(Path::new(name)) {
                Ok(next) => next,
                Err(_) => {
                    dir.remove(name)?;
                    stat::mkdirat(&dir, name, Mode::S_IRWXU)?;
                    dir.give_away(name)?;
                    dir.subdir(Path::new(name))?
                }
            };
        }
        Ok(dir)
    }

    /// Creates an empty file, in place of whatever had the name.
    pub fn create_file(&self, path: &Path, mode: u32) -> io::Result<File> {
        let (dir, name) = self.vacate(path)?;
        let flags = OFlag::O_RDWR | OFlag::O_CREAT | OFlag::O_EXCL;
        let fd = dir.beneath(Path::new(name), flags, Mode::from_bits_truncate(mode))?;
        dir.give_away(name)?;
        Ok(fd.into())
    }

    /// Gives a private file new content in one step.
    pub fn replace_file(&self, path: &Path, content: &[u8]) -> io::Result<()> {
        let (parent, name) = split(path)?;
        let (dir, scratch) = (self.make_dirs(parent)?, Path::new(".stockade-new"));
        io::Write::write_all(&mut dir.create_file(scratch, 0o600)?, content)?;
        Ok(fcntl::renameat(&dir, scratch, &dir, name)?)
    }

    /// Removes whatever has this path, if anything does and no link is on the way.
    pub fn remove_path(&self, path: &Path) -> io::Result<()> {
        let (parent, name) = split(path)?;
        match self.subdir(parent) {
            Ok(dir) => dir.remove(name),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => Err(error),
            Err(_) => Ok(()),
        }
    }

    /// Creates a symbolic link, in place of whatever had the name.
    pub fn create_link(&self, path: &Path, target: &Path) -> io::Result<()> {
        let (dir, name) = self.vacate(path)?;
        unistd::symlinkat(target, &dir, name)?;
        dir.give_away(name)
    }

    fn vacate<'a>(&self, path: &'a Path) -> io::Result<(Self, &'a OsStr)> {
        let (parent, name) = split(path)?;
        let dir = self.make_dirs(parent)?;
        dir.remove(name)?;
        Ok((dir, name))
    }

    fn give_away(&self, name: &OsStr) -> io::Result<()> {
        if let Some((uid, gid)) = self.owner {
            unistd::fchownat(self, name, Some(uid), Some(gid), AtFlags::AT_SYMLINK_NOFOLLOW)?;
        }
        Ok(())
    }

    /// Calls `visit` with each entry's name and whether it is a directory.
    pub fn each_entry(
        &self,
        mut visit: impl FnMut(&OsStr, bool) -> io::Result<()>,
    ) -> io::Result<()> {
        for child in children(self)? {
            let child = child?;
            visit(child.name.as_os_str(), child.is_dir)?;
        }
        Ok(())
    }

    /// Calls `visit` with the path of everything under `path` but directories, and with the
    /// error of each directory that exists and cannot be listed.
    pub fn walk(&self, path: &Path, visit: &mut impl FnMut(PathBuf, io::Result<()>)) {
        self.descend(path, false, visit);
    }

    /// As [`Self::walk`], with each directory under `path` before what it holds.
    pub fn walk_all(&self, path: &Path, visit: &mut impl FnMut(PathBuf, io::Result<()>)) {
        self.descend(path, true, visit);
    }

    fn descend(
        &self,
        path: &Path,
        dirs_too: bool,
        visit: &mut impl FnMut(PathBuf, io::Result<()>),
    ) {
        let listed = self.subdir(path).and_then(|dir| {
            if path.iter().count() > MAX_DEPTH {
                return Err(io::Error::other("nested too deeply"));
            }
            dir.each_entry(|name, is_dir| {
                if dirs_too || !is_dir {
                    visit(path.join(name), Ok(()));
                }
                if is_dir {
                    self.descend(&path.join(name), dirs_too, visit);
                }
                Ok(())
            })
        });
        if listed.as_ref().is_err_and(|error| error.kind() != ErrorKind::NotFound) {
            visit(path.to_owned(), listed);
        }
    }

    /// Removes the entry `name` and all beneath it, whatever its depth and permissions.
    pub fn remove(&self, name: &OsStr) -> io::Result<()> {
        match unistd::unlinkat(self, name, UnlinkatFlags::NoRemoveDir) {
            Ok(()) | Err(Errno::ENOENT) => return Ok(()),
            Err(Errno::EISDIR) => {}
            Err(error) => return Err(error.into()),
        }
        loop {
            match unistd::unlinkat(self, name, UnlinkatFlags::RemoveDir) {
                Ok(()) | Err(Errno::ENOENT) => return Ok(()),
                Err(Errno::ENOTEMPTY) => {}
                Err(error) => return Err(error.into()),
            }
            let top = self.unlocked(name)?;
            top.empty(&top, 0)?;
        }
    }

    fn unlocked(&self, name: &OsStr) -> io::Result<Self> {
        let dir = self.subdir(Path::new(name))?;
        // This fails for someone else's directory, where the removal that follows says so.
        let (cwd, follow) = (fcntl::AT_FDCWD, FchmodatFlags::FollowSymlink);
        let _ = stat::fchmodat(cwd, &proc_path(&dir), Mode::S_IRWXU, follow);
        Ok(dir)
    }

    /// Removes this directory's contents. What lies too deep moves up to `top` for another pass.
    fn empty(&self, top: &Self, depth: usize) -> io::Result<()> {
        self.each_entry(|name, is_dir| {
            if !is_dir {
                return Ok(unistd::unlinkat(self, name, UnlinkatFlags::NoRemoveDir)?);
            }
            let dir = self.unlocked(name)?;
            if depth == MAX_DEPTH {
                let moved = OsString::from(crate::text::hex(&crate::random::bytes::<8>()?));
                return Ok(fcntl::renameat(self, name, top, moved.as_os_str())?);
            }
            dir.empty(top, depth + 1)?;
            Ok(unistd::unlinkat(self, name, UnlinkatFlags::RemoveDir)?)
        })
    }
}

/// Removes a tree whose parent directory is trusted.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    let (parent, name) = split(path)?;
    match Dir::open(parent) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        parent => parent?.remove(name),
    }
}

/// A path's directory and its last name.
pub fn split(path: &Path) -> io::Result<(&Path, &OsStr)> {
    Ok(path.parent().zip(path.file_name()).ok_or(Errno::EINVAL)?)
}
