//! Unix sockets. The agent never holds one that the kernel would let it connect: `socket` gives it
//! a placeholder that is connected already, and `bind` and `connect` swap in the real thing.
//! No race on another `bind` or `connect` can therefore reach a unix socket.

use std::collections::{HashSet, VecDeque};
use std::ffi::OsStr;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{self, FcntlArg, OFlag};
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr};
use nix::sys::stat::{SFlag, fchmod, fstat};
use nix::unistd::fchdir;

use super::call::At;
use super::caller::Caller;
use super::judge::new_mode;
use super::locate::{self, Held, Object, Place};
use super::{Broker, Outcome, Reply, lock};
use crate::receipt::Operation;
use stockade_keeper::sys::fd::proc_path;

const MAX_PLACEHOLDERS: usize = 4096;
const MAX_FILES: usize = 512;
const MAX_NAMES: usize = 65_536;

#[derive(Default)]
pub struct Sockets {
    /// The latest placeholders, by inode.
    placeholders: VecDeque<(u64, SockType)>,
    /// The addresses that the agent has listened on.
    files: Held,
    names: HashSet<Vec<u8>>,
}

enum Bound {
    File(Object),
    Abstract(Vec<u8>),
}

enum Address {
    Path(Vec<u8>),
    Abstract(Vec<u8>),
    Unnamed,
}

/// The socket that will replace a placeholder.
struct Replacement {
    socket: OwnedFd,
    fd: RawFd,
    flags: OFlag,
    address: Address,
}

impl Replacement {
    fn hand_over(self) -> Outcome {
        fcntl::fcntl(&self.socket, FcntlArg::F_SETFL(self.flags & OFlag::O_NONBLOCK))?;
        Ok(Reply::Give {
            fd: self.socket,
            replaced: Some(self.fd),
            cloexec: self.flags.contains(OFlag::O_CLOEXEC),
        })
    }
}

fn read_address(caller: &Caller, address: u64, length: u32) -> nix::Result<Address> {
    if !(2..=size_of::<libc::sockaddr_un>()).contains(&(length as usize)) {
        return Err(Errno::EINVAL);
    }
    let bytes = caller.bytes(address, length as usize)?;
    match bytes.split_at(2) {
        (family, _) if family != (libc::AF_UNIX as u16).to_ne_bytes() => Err(Errno::EINVAL),
        (_, []) => Ok(Address::Unnamed),
        (_, [0, name @ ..]) => Ok(Address::Abstract(name.to_vec())),
        (_, path) => {
            Ok(Address::Path(path.iter().copied().take_while(|&byte| byte != 0).collect()))
        }
    }
}

impl Broker {
    pub(super) fn socket(&self, kind: i32, protocol: i32) -> Outcome {
        let flags = SockFlag::from_bits_truncate(kind);
        let kind = SockType::try_from(kind & !flags.bits())?;
        if protocol != 0 && protocol != libc::PF_UNIX {
            return Err(Errno::EPROTONOSUPPORT);
        }
        let (fd, _) =
            socket::socketpair(AddressFamily::Unix, kind, None, flags | SockFlag::SOCK_CLOEXEC)?;
        let placeholders = &mut lock(&self.sockets).placeholders;
        placeholders.truncate(MAX_PLACEHOLDERS);
        placeholders.push_front((fstat(&fd)?.st_ino, kind));
        Ok(Reply::Give { fd, replaced: None, cloexec: flags.contains(SockFlag::SOCK_CLOEXEC) })
    }

    /// `None` unless `fd` is a placeholder.
    fn replacement(
        &self,
        caller: &Caller,
        fd: RawFd,
        address: u64,
        length: u32,
    ) -> nix::Result<Option<Replacement>> {
        let Ok(held) = caller.open(fd).and_then(Object::new) else { return Ok(None) };
        let known = lock(&self.sockets)
            .placeholders
            .iter()
            .copied()
            .find(|(inode, _)| *inode == held.stat.st_ino);
        let Some((_, kind)) = known.filter(|_| held.is(SFlag::S_IFSOCK)) else { return Ok(None) };
        let socket = socket::socket(
            AddressFamily::Unix,
            kind,
            SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK,
            None,
        )?;
        let (flags, address) = (caller.flags_of(fd)?, read_address(caller, address, length)?);
        caller.check().map(|()| Some(Replacement { socket, fd, flags, address }))
    }

    pub(super) fn bind(&self, caller: &Caller, fd: RawFd, address: u64, length: u32) -> Outcome {
        let Some(new) = self.replacement(caller, fd, address, length)? else {
            return Ok(Reply::Proceed);
        };
        let raw = new.socket.as_raw_fd();
        let bound = match &new.address {
            Address::Path(path) => {
                let place = self.locate(caller, &At::Path(libc::AT_FDCWD, path.clone()), false)?;
                let made = self.create(&place, SFlag::S_IFSOCK, false, |dir, name| {
                    bind_file(caller, &new.socket, path, &place, dir, name)
                });
                made.map_err(
                    |errno| if errno == Errno::EEXIST { Errno::EADDRINUSE } else { errno },
                )?
            }
            Address::Abstract(name) => socket::bind(raw, &UnixAddr::new_abstract(name)?)
                .map(|()| Bound::Abstract(name.clone()))?,
            Address::Unnamed => {
                socket::bind(raw, &UnixAddr::new_unnamed())?;
                Bound::Abstract(
                    socket::getsockname::<UnixAddr>(raw)?
                        .as_abstract()
                        .unwrap_or_default()
                        .to_vec(),
                )
            }
        };
        // A socket that is bound and not listening could still be connected.
        socket::listen(&new.socket, Backlog::MAXCONN)?;
        let mut sockets = lock(&self.sockets);
        match bound {
            Bound::File(file) if sockets.files.live().len() < MAX_FILES => {
                sockets.files.live().push(file)
            }
            Bound::Abstract(name) if sockets.names.len() < MAX_NAMES => {
                _ = sockets.names.insert(name)
            }
            _ => return Err(Errno::ENOBUFS),
        }
        new.hand_over()
    }

    pub(super) fn connect(&self, caller: &Caller, fd: RawFd, address: u64, length: u32) -> Outcome {
        let Some(new) = self.replacement(caller, fd, address, length)? else {
            // In a restricted network, a race could put a TCP socket under this descriptor.
            return if self.fence.is_some() { Err(Errno::EISCONN) } else { Ok(Reply::Proceed) };
        };
        let connect = |address: UnixAddr| socket::connect(new.socket.as_raw_fd(), &address);
        let connected = match &new.address {
            Address::Unnamed => Err(Errno::EINVAL),
            Address::Abstract(name) if lock(&self.sockets).names.contains(name) => {
                connect(UnixAddr::new_abstract(name)?)
            }
            Address::Abstract(name) => {
                self.refuse(Operation::Connect, &PathBuf::from(format!("@{}", name.escape_ascii())))
            }
            Address::Path(path) => {
                let place = self.locate(caller, &At::Path(libc::AT_FDCWD, path.clone()), true)?;
                let object = place.existing()?;
                let is_granted =
                    self.contract.sockets.iter().any(|granted| place.path.starts_with(granted));
                if is_granted || lock(&self.sockets).files.contains(object) {
                    connect(UnixAddr::new(&proc_path(&object.fd))?)
                } else if !object.is(SFlag::S_IFSOCK) || self.is_own(&place) {
                    // What an earlier run left in the session's own directories has no listener.
                    Err(Errno::ECONNREFUSED)
                } else {
                    self.refuse(Operation::Connect, &place.path)
                }
            }
        };
        match connected {
            Err(Errno::EAGAIN) if !new.flags.contains(OFlag::O_NONBLOCK) => Ok(Reply::Wait),
            connected => connected.and_then(|()| new.hand_over()),
        }
    }
}

/// Binds under the caller's own spelling of the path where it can, since programs read it back.
/// No other brokered call is running, so that spelling still leads to `place`.
fn bind_file(
    caller: &Caller,
    socket: &OwnedFd,
    given: &[u8],
    place: &Place,
    dir: &OwnedFd,
    name: &Path,
) -> nix::Result<Bound> {
    let given = Path::new(OsStr::from_bytes(given));
    // The caller's working directory can change meanwhile, so a relative path is cut to its last name.
    let spelling = if given.is_absolute() && !place.through_proc { given } else { name };
    fchdir(dir)?;
    fchmod(socket, new_mode(caller, dir, 0o777)?)?;
    socket::bind(socket.as_raw_fd(), &UnixAddr::new(spelling)?)?;
    Ok(Bound::File(locate::look_up(dir, name)?.ok_or(Errno::ENOENT)?))
}
