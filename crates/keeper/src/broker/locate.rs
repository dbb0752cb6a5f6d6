//! Resolves a path as the caller's kernel would, to held descriptors and a real location.
//! The decision is made on that location and the act on those descriptors, so the two agree.

use std::ffi::OsStr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use nix::errno::Errno;
use nix::fcntl::{self, OFlag, OpenHow, ResolveFlag};
use nix::sys::stat::{FileStat, Mode, SFlag, fstat};
use nix::sys::statfs::{PROC_SUPER_MAGIC, fstatfs};

use super::call::At;
use super::caller::Caller;
use crate::files::dir::file_type;

const MAX_LINKS: usize = 40;
const PROC_ROOT_INODE: u64 = 1;

pub struct Object {
    pub fd: OwnedFd,
    pub stat: FileStat,
}

#[derive(Default)]
pub struct Place {
    /// The real location. For a pipe or a socket it is not absolute.
    pub path: PathBuf,
    /// The directory and the name in it, unless the file was reached by descriptor or as `.`.
    pub entry: Option<(OwnedFd, PathBuf)>,
    pub object: Option<Object>,
    /// The path ended in a slash.
    pub must_be_directory: bool,
    /// The path went through `/proc`, where it means something else to the broker.
    pub through_proc: bool,
    /// It was opened under a name that is gone, and lives on under another that is not known.
    pub is_stale: bool,
}

impl Object {
    pub fn new(fd: OwnedFd) -> nix::Result<Self> {
        Ok(Self { stat: fstat(&fd)?, fd })
    }

    pub fn is(&self, kind: SFlag) -> bool {
        file_type(&self.stat) == kind
    }

    pub fn id(&self) -> (u64, u64) {
        (self.stat.st_dev, self.stat.st_ino)
    }
}

/// Files that the agent made, each held so that its inode number cannot pass to another.
#[derive(Default)]
pub struct Held(Vec<Object>);

impl Held {
    /// Lets go of those that have been removed.
    pub fn live(&mut self) -> &mut Vec<Object> {
        self.0.retain(|held| fstat(&held.fd).is_ok_and(|now| now.st_nlink > 0));
        &mut self.0
    }

    pub fn contains(&mut self, object: &Object) -> bool {
        self.live().iter().any(|held| held.id() == object.id())
    }
}

impl Place {
    pub fn named(dir: OwnedFd, name: &Path, object: Option<Object>) -> nix::Result<Self> {
        let path = real_path(&dir)?.join(name);
        Ok(Self { path, entry: Some((dir, name.to_owned())), object, ..Self::default() })
    }

    fn of(fd: OwnedFd) -> nix::Result<Self> {
        let (mut path, object) = (real_path(&fd)?, Object::new(fd)?);
        let is_named = || {
            look_up(fcntl::AT_FDCWD, &path)
                .is_ok_and(|now| now.is_some_and(|now| now.id() == object.id()))
        };
        let former =
            path.as_os_str().as_bytes().strip_suffix(b" (deleted)").filter(|_| !is_named());
        let is_stale = former.is_some() && object.stat.st_nlink > 0;
        if let Some(former) = former {
            path = OsStr::from_bytes(former).into();
        }
        Ok(Self { path, object: Some(object), is_stale, ..Self::default() })
    }

    pub fn existing(&self) -> nix::Result<&Object> {
        self.object.as_ref().ok_or(Errno::ENOENT)
    }

    /// The directory and name of something that is about to be made.
    pub fn vacancy(&self) -> nix::Result<(&OwnedFd, &Path)> {
        let entry = self.entry.as_ref().filter(|_| self.object.is_none());
        entry.map(|(dir, name)| (dir, name.as_path())).ok_or(Errno::EEXIST)
    }

    /// Whether it is a pipe, a socket or an unlinked file, which is nowhere in the file system.
    pub fn is_nameless(&self) -> bool {
        !self.path.is_absolute()
            || self.entry.is_none()
                && self.object.as_ref().is_some_and(|object| object.stat.st_nlink == 0)
    }
}

/// The directory and name of the link that leads to a held file and no further.
pub fn own_link(fd: &impl AsFd) -> nix::Result<(&'static OwnedFd, PathBuf)> {
    static OWN: OnceLock<OwnedFd> = OnceLock::new();
    let own = match OWN.get() {
        Some(dir) => dir,
        None => open(fcntl::AT_FDCWD, Path::new("/proc/self/fd"), OFlag::empty())
            .map(|dir| OWN.get_or_init(|| dir))?,
    };
    Ok((own, fd.as_fd().as_raw_fd().to_string().into()))
}

fn real_path(fd: &impl AsFd) -> nix::Result<PathBuf> {
    let (own, link) = own_link(fd)?;
    fcntl::readlinkat(own, &link).map(PathBuf::from)
}

fn open(dir: impl AsFd, name: &Path, flags: OFlag) -> nix::Result<OwnedFd> {
    fcntl::openat(dir, name, OFlag::O_PATH | OFlag::O_CLOEXEC | flags, Mode::empty())
}

/// Follows no link, on the way or at the end.
pub fn look_up(dir: impl AsFd, name: &Path) -> nix::Result<Option<Object>> {
    let how = OpenHow::new().flags(OFlag::O_PATH | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC);
    match fcntl::openat2(dir, name, how.resolve(ResolveFlag::RESOLVE_NO_SYMLINKS)) {
        Err(Errno::ENOENT) => Ok(None),
        found => Object::new(found?).map(Some),
    }
}

/// `follow` says whether a link in the last place is followed.
pub fn locate(caller: &Caller, at: &At, follow: bool) -> nix::Result<Place> {
    let place = match at {
        At::Descriptor(fd) => Place::of(caller.open(*fd)?)?,
        At::Path(_, path) if path.is_empty() => return Err(Errno::ENOENT),
        At::Path(fd, path) => {
            let start = if path[0] == b'/' {
                open(fcntl::AT_FDCWD, Path::new("/"), OFlag::empty())?
            } else {
                caller.open(*fd)?
            };
            let mut walk = Walk {
                caller,
                pending: Vec::new(),
                links: 0,
                through_proc: false,
                must_be_directory: false,
            };
            let place = walk.resolve(start, path, follow)?;
            Place {
                through_proc: walk.through_proc,
                must_be_directory: walk.must_be_directory,
                ..place
            }
        }
    };
    caller.check()?;
    match &place.object {
        Some(object) if follow && place.must_be_directory && !object.is(SFlag::S_IFDIR) => {
            Err(Errno::ENOTDIR)
        }
        _ => Ok(place),
    }
}

struct Walk<'a> {
    caller: &'a Caller<'a>,
    /// The names still to be walked, last first.
    pending: Vec<PathBuf>,
    links: usize,
    through_proc: bool,
    must_be_directory: bool,
}

impl Walk<'_> {
    fn push(&mut self, path: &[u8]) {
        self.must_be_directory |= self.pending.is_empty() && path.ends_with(b"/");
        let names = path.rsplit(|&byte| byte == b'/').filter(|name| !name.is_empty());
        self.pending.extend(names.map(|name| PathBuf::from(OsStr::from_bytes(name))));
    }

    /// Most paths have no link on the way, and the kernel walks those in one call.
    fn skip_to_last(&mut self, dir: OwnedFd) -> nix::Result<OwnedFd> {
        if self.pending.len() < 2 {
            return Ok(dir);
        }
        let way: PathBuf = self.pending[1..].iter().rev().collect();
        let how = OpenHow::new().flags(OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC);
        match fcntl::openat2(&dir, &way, how.resolve(ResolveFlag::RESOLVE_NO_SYMLINKS)) {
            Err(Errno::ELOOP) => Ok(dir),
            parent => parent.inspect(|_| self.pending.truncate(1)),
        }
    }

    fn resolve(&mut self, start: OwnedFd, path: &[u8], follow: bool) -> nix::Result<Place> {
        self.push(path);
        let mut dir = self.skip_to_last(start)?;
        while let Some(name) = self.pending.pop() {
            let is_last = self.pending.is_empty();
            let is_dots = matches!(name.as_os_str().as_bytes(), b"." | b"..");
            match look_up(&dir, &name)? {
                Some(link) if link.is(SFlag::S_IFLNK) && (follow || !is_last) => {
                    dir = self.follow(dir, &name, &link)?
                }
                object if is_last && !is_dots => return Place::named(dir, &name, object),
                object => dir = object.ok_or(Errno::ENOENT)?.fd,
            }
        }
        Place::of(dir)
    }

    /// Queues a link's target, and returns the directory to go on from.
    fn follow(&mut self, dir: OwnedFd, name: &Path, link: &Object) -> nix::Result<OwnedFd> {
        self.links += 1;
        if self.links > MAX_LINKS {
            return Err(Errno::ELOOP);
        }
        if fstatfs(&dir)?.filesystem_type() == PROC_SUPER_MAGIC {
            self.through_proc = true;
            if fstat(&dir)?.st_ino != PROC_ROOT_INODE {
                // A descriptor's link leads to the open file itself, whatever its text says.
                return open(&dir, name, OFlag::empty());
            } else if name == Path::new("self") || name == Path::new("thread-self") {
                self.pending.push(self.caller.tid.to_string().into());
                return Ok(dir);
            }
        }
        let target = fcntl::readlinkat(&link.fd, "")?;
        self.push(target.as_bytes());
        if target.as_bytes().starts_with(b"/") {
            open(&dir, Path::new("/"), OFlag::empty())
        } else {
            Ok(dir)
        }
    }
}
