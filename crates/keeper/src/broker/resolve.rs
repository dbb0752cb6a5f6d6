//! Resolves a path as the caller's kernel would, to held descriptors and a real location.
//! The decision is made on that location and the act on those descriptors, so the two agree.

use std::ffi::OsStr;
use std::os::fd::{OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{self, AT_FDCWD, OFlag, OpenHow, ResolveFlag};
use nix::sys::stat::{Mode, SFlag, fstat};
use nix::sys::statfs::{PROC_SUPER_MAGIC, fstatfs};

use super::call::At;
use super::caller::Caller;
use super::inspection::may_inspect;
use crate::sys::dir::open_from;
use crate::sys::held::{HeldFile, real_path};

/// The kernel's own limit on the links in one path.
const MAX_LINKS: usize = 40;
const PROC_ROOT_INODE: u64 = 1;

/// Whether a link at the very end of a path is followed.
#[derive(Clone, Copy, PartialEq)]
pub enum Follow {
    Never,
    Always,
    /// As `O_CREAT` does, which stops at a slash at the end.
    UnlessSlash,
}

/// How a path ends.
pub enum End {
    Name(Name),
    Dot,
    DotDot,
    /// It is the root, or a descriptor led straight to the file.
    Unnamed,
}

/// A name in a held directory.
pub struct Name {
    pub dir: OwnedFd,
    pub name: PathBuf,
}

pub struct ResolvedPath {
    /// The real location. For a pipe or a socket it is not absolute.
    pub path: PathBuf,
    pub end: End,
    /// What is there. If nothing is, the errno of a call that needs something to be.
    pub file: nix::Result<HeldFile>,
    pub ends_in_slash: bool,
    /// The path means something else to the broker than to the caller, as `/proc/self` does.
    pub is_translated: bool,
    /// The file was opened under a name that is gone, and lives on under another that is not known.
    pub is_stale: bool,
}

impl ResolvedPath {
    /// Whatever has this name in `dir`.
    pub fn named(dir: OwnedFd, name: PathBuf) -> nix::Result<Self> {
        let file = look_up(&dir, &name)?;
        Self::found(Name { dir, name }, file)
    }

    /// Whatever is at an absolute path that has no links.
    pub fn at(path: &Path) -> nix::Result<Self> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::EINVAL)?;
        Self::named(open_from(AT_FDCWD, parent, OFlag::O_DIRECTORY)?, name.into())
    }

    fn found(name: Name, file: nix::Result<HeldFile>) -> nix::Result<Self> {
        Ok(Self::new(real_path(&name.dir)?.join(&name.name), End::Name(name), file))
    }

    pub fn of_descriptor(fd: OwnedFd) -> nix::Result<Self> {
        Self::of(fd, End::Unnamed)
    }

    /// The file that a descriptor refers to.
    fn of(fd: OwnedFd, end: End) -> nix::Result<Self> {
        // The names are counted first, so that one that is removed meanwhile shows in the path.
        let file = HeldFile::new(fd)?;
        let mut path = real_path(&file.fd)?;
        let mut is_stale = false;
        // The kernel marks a name that is gone in this way, and a real name can end so too.
        if let Some(former) = path.as_os_str().as_bytes().strip_suffix(b" (deleted)")
            && !file.is_at(&path)
        {
            is_stale = file.is_linked();
            path = OsStr::from_bytes(former).into();
        }
        Ok(Self { is_stale, ..Self::new(path, end, Ok(file)) })
    }

    fn new(path: PathBuf, end: End, file: nix::Result<HeldFile>) -> Self {
        Self { path, end, file, ends_in_slash: false, is_translated: false, is_stale: false }
    }

    pub fn existing(&self) -> nix::Result<&HeldFile> {
        self.file.as_ref().map_err(|errno| *errno)
    }

    /// What is there, for a call that can also do with nothing.
    pub fn occupant(&self) -> nix::Result<Option<&HeldFile>> {
        match self.existing() {
            Err(Errno::ENOENT) => Ok(None),
            existing => existing.map(Some),
        }
    }

    pub fn name(&self) -> Option<&Name> {
        match &self.end {
            End::Name(name) => Some(name),
            End::Dot | End::DotDot | End::Unnamed => None,
        }
    }

    /// The name of something that is about to be made.
    pub fn vacancy(&self) -> nix::Result<&Name> {
        match (self.occupant()?, self.name()) {
            (None, Some(name)) => Ok(name),
            _ => Err(Errno::EEXIST),
        }
    }

    /// Whether it is a pipe, a socket or an unlinked file, which is nowhere in the file system.
    pub fn is_nameless(&self) -> bool {
        let is_unlinked = self.existing().is_ok_and(|file| file.stat.st_nlink == 0);
        !self.path.is_absolute() || self.name().is_none() && is_unlinked
    }
}

/// A last name that is too long is no error yet: the kernel may find another fault first.
fn look_up(dir: &OwnedFd, name: &Path) -> nix::Result<nix::Result<HeldFile>> {
    match HeldFile::named(dir, name) {
        Ok(found) => Ok(found.ok_or(Errno::ENOENT)),
        Err(Errno::ENAMETOOLONG) => Ok(Err(Errno::ENAMETOOLONG)),
        Err(errno) => Err(errno),
    }
}

pub fn resolve(
    caller: &Caller,
    at: &At,
    follow: Follow,
    restrictions: ResolveFlag,
) -> nix::Result<ResolvedPath> {
    let resolved = match at {
        At::Descriptor(fd) => ResolvedPath::of(caller.file(*fd)?, End::Unnamed)?,
        At::Unreadable(errno) => return Err(*errno),
        At::Path(_, path) if path.is_empty() => return Err(Errno::ENOENT),
        At::Path(fd, path) if restrictions.is_empty() => {
            Walk::new(caller, follow).run(*fd, path)?
        }
        At::Path(fd, path) => {
            let is_from_root =
                path.starts_with(b"/") && !restrictions.contains(ResolveFlag::RESOLVE_IN_ROOT);
            let start = if is_from_root { open_root()? } else { caller.file(*fd)? };
            resolve_restricted(start, path, follow, restrictions)?
        }
    };
    caller.check()?;
    let is_other_than_dir = resolved.existing().is_ok_and(|file| !file.is_dir());
    if follow == Follow::Always && resolved.ends_in_slash && is_other_than_dir {
        return Err(Errno::ENOTDIR);
    }
    Ok(resolved)
}

/// The broker walks a path itself, since `/proc/self` would lead the kernel to the broker's files.
struct Walk<'a> {
    caller: &'a Caller<'a>,
    follow: Follow,
    /// The names still to be walked, last first.
    pending: Vec<PathBuf>,
    links: usize,
    ends_in_slash: bool,
    is_translated: bool,
}

impl<'a> Walk<'a> {
    fn new(caller: &'a Caller, follow: Follow) -> Self {
        Self {
            caller,
            follow,
            pending: Vec::new(),
            links: 0,
            ends_in_slash: false,
            is_translated: false,
        }
    }

    fn run(mut self, start: RawFd, path: &[u8]) -> nix::Result<ResolvedPath> {
        self.push(path);
        let first_dir = if path.starts_with(b"/") {
            self.skip_to_last(None)?
        } else {
            self.skip_to_last(Some(self.caller.file(start)?))?
        };
        let resolved = self.walk(first_dir)?;
        Ok(ResolvedPath {
            ends_in_slash: self.ends_in_slash,
            is_translated: self.is_translated,
            ..resolved
        })
    }

    fn push(&mut self, path: &[u8]) {
        self.ends_in_slash |= self.pending.is_empty() && path.ends_with(b"/");
        let names = path.rsplit(|&byte| byte == b'/').filter(|name| !name.is_empty());
        self.pending.extend(names.map(|name| PathBuf::from(OsStr::from_bytes(name))));
    }

    /// Most paths have no link on the way, and the kernel walks those in one call.
    /// Returns the directory to go on from. `start` is `None` for the root.
    fn skip_to_last(&mut self, start: Option<OwnedFd>) -> nix::Result<OwnedFd> {
        if self.pending.len() > 1 {
            let way: PathBuf = self.pending[1..].iter().rev().collect();
            let parent = match &start {
                Some(start) => open_from(start, &way, OFlag::O_DIRECTORY),
                None => open_from(AT_FDCWD, &Path::new("/").join(way), OFlag::O_DIRECTORY),
            };
            if !matches!(parent, Err(Errno::ELOOP)) {
                self.pending.truncate(1);
                return parent;
            }
        }
        start.map_or_else(open_root, Ok)
    }

    fn walk(&mut self, mut dir: OwnedFd) -> nix::Result<ResolvedPath> {
        let mut end = End::Unnamed;
        while let Some(name) = self.pending.pop() {
            let is_last = self.pending.is_empty();
            let follows = match self.follow {
                Follow::Never => !is_last,
                Follow::Always => true,
                Follow::UnlessSlash => !is_last || !self.ends_in_slash,
            };
            end = match name.as_os_str().as_bytes() {
                b"." => End::Dot,
                b".." => End::DotDot,
                _ => End::Unnamed,
            };
            match look_up(&dir, &name)? {
                Ok(link) if follows && link.is(SFlag::S_IFLNK) => {
                    dir = self.follow(dir, &name, &link)?
                }
                file if is_last && matches!(end, End::Unnamed) => {
                    return ResolvedPath::found(Name { dir, name }, file);
                }
                file => dir = file?.fd,
            }
        }
        ResolvedPath::of(dir, end)
    }

    /// Queues a link's target, and returns the directory to go on from.
    fn follow(&mut self, dir: OwnedFd, name: &Path, link: &HeldFile) -> nix::Result<OwnedFd> {
        self.links += 1;
        if self.links > MAX_LINKS {
            return Err(Errno::ELOOP);
        }
        if fstatfs(&dir)?.filesystem_type() == PROC_SUPER_MAGIC {
            self.is_translated = true;
            if fstat(&dir)?.st_ino != PROC_ROOT_INODE {
                if !may_inspect(self.caller, &dir)? {
                    return Err(Errno::EACCES);
                }
                // A descriptor's link leads to the open file itself, whatever its text says.
                return fcntl::openat(&dir, name, OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty());
            }
            if name == Path::new("self") || name == Path::new("thread-self") {
                if name == Path::new("thread-self") {
                    self.pending.extend([self.caller.thread.to_string().into(), "task".into()]);
                }
                self.pending.push(self.caller.process()?.to_string().into());
                return Ok(dir);
            }
        }
        let target = fcntl::readlinkat(&link.fd, "")?;
        self.push(target.as_bytes());
        if target.as_bytes().starts_with(b"/") { open_root() } else { Ok(dir) }
    }
}

fn open_root() -> nix::Result<OwnedFd> {
    open_from(AT_FDCWD, Path::new("/"), OFlag::empty())
}

/// For `openat2`. The kernel does this walk, so that the restrictions mean just what they do there.
/// It follows no link of a descriptor's, which would be one of the broker's.
fn resolve_restricted(
    start: OwnedFd,
    path: &[u8],
    follow: Follow,
    restrictions: ResolveFlag,
) -> nix::Result<ResolvedPath> {
    let open = |path: &[u8], flags| {
        let how = OpenHow::new().flags(flags | OFlag::O_PATH | OFlag::O_CLOEXEC);
        fcntl::openat2(&start, path, how.resolve(restrictions | ResolveFlag::RESOLVE_NO_MAGICLINKS))
    };
    let at_end = if follow == Follow::Never { OFlag::O_NOFOLLOW } else { OFlag::empty() };
    let mut path = path.to_vec();
    for _ in 0..=MAX_LINKS {
        let (parent, name) = split_last(&path);
        let stops_at_slash = follow != Follow::Always && path.ends_with(b"/");
        if !stops_at_slash || matches!(name, b"" | b"." | b"..") {
            match open(&path, at_end) {
                Err(Errno::ENOENT) => {}
                found => return ResolvedPath::of(found?, End::Unnamed),
            }
        }
        // Nothing is there, or a link that leads to nothing, whose target may be about to be made.
        let dir = open(&[parent, b"."].concat(), OFlag::O_DIRECTORY)?;
        let resolved = ResolvedPath::named(dir, OsStr::from_bytes(name).into())?;
        let target = match resolved.existing() {
            Ok(link) if link.is(SFlag::S_IFLNK) && follow != Follow::Never && !stops_at_slash => {
                fcntl::readlinkat(&link.fd, "")?
            }
            _ => return Ok(ResolvedPath { ends_in_slash: path.ends_with(b"/"), ..resolved }),
        };
        // Without its needless slashes and dots, the parent leaves more room for the target.
        let parent: PathBuf = Path::new(OsStr::from_bytes(parent)).components().collect();
        path = parent.join(target).into_os_string().into_encoded_bytes();
    }
    Err(Errno::ELOOP)
}

/// All that comes before a path's last name, and that name without the slashes after it.
fn split_last(path: &[u8]) -> (&[u8], &[u8]) {
    let name_end = path.iter().rposition(|&byte| byte != b'/').map_or(0, |last| last + 1);
    let name_start = path[..name_end].iter().rposition(|&byte| byte == b'/').map_or(0, |it| it + 1);
    (&path[..name_start], &path[name_start..name_end])
}
