//! Unix sockets. The agent never holds one that the kernel would let it connect: `socket` gives it
//! a placeholder that is connected already, and `bind` and `connect` swap in the real thing.
//! No race on another `bind` or `connect` can therefore reach a unix socket.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::sys::socket::{SockFlag, SockType};
use nix::sys::stat::SFlag;

use super::{Judge, refuse};
use crate::broker::action::{Action, Decision, Node, Placeholder, Rejection, Reply, UnixAction};
use crate::broker::call::{Addressed, At};
use crate::record::entry::Operation;
use crate::sys::held::FileId;
use crate::sys::lock;

/// Each socket file takes one of the keeper's descriptors.
const MAX_SOCKET_FILES: usize = 512;
const MAX_ABSTRACT_NAMES: usize = 65_536;
const FAMILY_SIZE: usize = size_of::<libc::sa_family_t>();

enum Address {
    Path(Vec<u8>),
    Abstract(Vec<u8>),
    Unnamed,
}

pub fn socket(kind: i32, protocol: i32) -> Decision {
    let flags = SockFlag::from_bits_truncate(kind);
    let kind = SockType::try_from(kind & !flags.bits())?;
    if protocol != 0 && protocol != libc::PF_UNIX {
        return Err(Errno::EPROTONOSUPPORT.into());
    }
    Ok(Action::Unix(UnixAction::MakePlaceholder { kind, flags }))
}

pub fn bind(judge: &Judge, call: &Addressed) -> Decision {
    let Some((placeholder, address)) = read_call(judge, call, judge.caller.socket(call.fd))? else {
        return Ok(Action::PROCEED);
    };
    if placeholder.is_bound {
        return Err(Errno::EINVAL.into());
    }
    let name = match address {
        Address::Path(path) => return bind_file(judge, placeholder, path),
        Address::Abstract(name) => Some(name),
        Address::Unnamed => None,
    };
    if lock(&judge.inventory.unix).abstract_names.len() >= MAX_ABSTRACT_NAMES {
        return Err(Errno::ENOBUFS.into());
    }
    Ok(Action::Unix(UnixAction::BindAbstract { placeholder, name }))
}

fn bind_file(judge: &Judge, placeholder: Placeholder, path: Vec<u8>) -> Decision {
    let given = PathBuf::from(OsStr::from_bytes(&path));
    let target = judge.resolve_name(&At::Path(libc::AT_FDCWD, path))?;
    // Programs read the address back, so it keeps the caller's spelling where that is sure to lead
    // to the same place. The caller's working directory can change meanwhile.
    let spelling = match target.vacancy() {
        Ok(_) if given.is_absolute() && !target.is_translated => given,
        Ok(name) => name.name.clone(),
        Err(Errno::EEXIST) => return Err(Errno::EADDRINUSE.into()),
        Err(errno) => return Err(errno.into()),
    };
    judge.create(target, SFlag::S_IFSOCK, false, |dir| {
        if lock(&judge.inventory.unix).files.count() >= MAX_SOCKET_FILES {
            return Err(Errno::ENOBUFS);
        }
        Ok(Node::Socket { placeholder, spelling, mode: judge.new_mode(dir, 0o777)? })
    })
}

pub fn connect(judge: &Judge, call: &Addressed) -> Decision {
    let socket = judge.caller.socket(call.fd);
    let Some((placeholder, address)) = read_call(judge, call, socket)? else {
        if judge.fence.is_some_and(|fence| !fence.landlock_refuses_tcp) {
            // A race could put a TCP socket under this descriptor.
            return Err(Errno::EISCONN.into());
        }
        return Ok(Action::Reply(Reply::ProceedAndBlock { socket }));
    };
    match address {
        Address::Unnamed => Err(Errno::EINVAL.into()),
        Address::Abstract(name) if lock(&judge.inventory.unix).abstract_names.contains(&name) => {
            Ok(Action::Unix(UnixAction::ConnectAbstract { placeholder, name }))
        }
        Address::Abstract(name) => {
            refuse(Operation::Connect, Path::new(&format!("@{}", name.escape_ascii())))
        }
        Address::Path(path) => connect_file(judge, placeholder, path),
    }
}

fn connect_file(judge: &Judge, placeholder: Placeholder, path: Vec<u8>) -> Decision {
    let target = judge.resolve_file(&At::Path(libc::AT_FDCWD, path), true)?;
    let file = target.existing()?;
    let is_granted = judge.rules.sockets.iter().any(|granted| target.path.starts_with(granted));
    if is_granted || lock(&judge.inventory.unix).files.contains(file) {
        Ok(Action::Unix(UnixAction::ConnectFile { placeholder, target }))
    } else if !file.is(SFlag::S_IFSOCK) || judge.rules.is_own(&target.path) {
        // What an earlier run left in the session's own directories has no listener.
        Err(Errno::ECONNREFUSED.into())
    } else {
        refuse(Operation::Connect, &target.path)
    }
}

/// `None` unless `socket`, which the call is about, is a placeholder.
fn read_call(
    judge: &Judge,
    call: &Addressed,
    socket: Option<FileId>,
) -> Result<Option<(Placeholder, Address)>, Rejection> {
    let Some(socket) = socket else { return Ok(None) };
    let sockets = lock(&judge.inventory.unix);
    let known = sockets.placeholders.iter().find(|(inode, ..)| *inode == socket.inode);
    let Some(&(_, kind, is_bound)) = known else { return Ok(None) };
    drop(sockets);
    let placeholder =
        Placeholder { fd: call.fd, kind, flags: judge.caller.flags_of(call.fd)?, is_bound };
    let address = read_address(judge, call)?;
    judge.caller.check()?;
    Ok(Some((placeholder, address)))
}

fn read_address(judge: &Judge, call: &Addressed) -> nix::Result<Address> {
    if !(FAMILY_SIZE..=size_of::<libc::sockaddr_un>()).contains(&call.length) {
        return Err(Errno::EINVAL);
    }
    let bytes = judge.caller.bytes(call.address, call.length)?;
    match bytes.split_at(FAMILY_SIZE) {
        (family, _) if family != (libc::AF_UNIX as u16).to_ne_bytes() => Err(Errno::EINVAL),
        (_, []) => Ok(Address::Unnamed),
        (_, [0, name @ ..]) => Ok(Address::Abstract(name.to_vec())),
        (_, path) => {
            Ok(Address::Path(path.iter().copied().take_while(|&byte| byte != 0).collect()))
        }
    }
}
