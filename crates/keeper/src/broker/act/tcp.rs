//! Makes and connects the agent's TCP sockets, in a restricted network.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrStorage, sockopt};
use nix::sys::stat::fstat;

use super::{Actor, DONE, Progress};
use crate::broker::action::{Reply, TcpAction, TcpSocket};
use crate::broker::caller::Caller;
use crate::broker::inventory::{TcpSockets, tcp_listeners};
use crate::sys::{errno_of, lock};

const MAX_DUPLICATES: usize = 128;
const MAX_UNCONNECTED: usize = 65_536;

pub fn perform(actor: &Actor, action: TcpAction) -> nix::Result<Progress> {
    match action {
        TcpAction::Make { family, flags } => make(actor, family, flags),
        TcpAction::TakePort(socket) => {
            // A duplicate would keep the port taken after the agent has closed its socket.
            drop(lock(&actor.inventory.tcp).take_duplicate(socket.inode));
            Ok(Progress::Done(Reply::Proceed))
        }
        TcpAction::Connect { socket, flags, to } => connect(actor, socket, flags, to),
    }
}

fn make(actor: &Actor, family: AddressFamily, flags: SockFlag) -> nix::Result<Progress> {
    let socket = loopback_socket(family, flags)?;
    let (inode, duplicate) = (fstat(&socket)?.st_ino, socket.try_clone().map_err(errno_of)?);
    let mut sockets = lock(&actor.inventory.tcp);
    if sockets.unconnected.len() >= MAX_UNCONNECTED {
        forget_all_but_listeners(&mut sockets)?;
    }
    sockets.unconnected.insert(inode, family);
    sockets.duplicates.truncate(MAX_DUPLICATES);
    sockets.duplicates.push_front((inode, duplicate));
    drop(sockets);
    let number = actor.caller.give(&socket, flags.contains(SockFlag::SOCK_CLOEXEC))?;
    Ok(Progress::Done(Reply::Return(number)))
}

/// The broker does not see a socket close. It keeps those that listen, and the latest.
fn forget_all_but_listeners(sockets: &mut TcpSockets) -> nix::Result<()> {
    let mut kept: HashSet<_> = tcp_listeners()?.iter().map(|listener| listener.inode).collect();
    kept.extend(sockets.duplicates.iter().map(|(inode, _)| inode));
    sockets.unconnected.retain(|inode, _| kept.contains(inode));
    Ok(())
}

/// Without capabilities, the tie to the device cannot be undone.
fn loopback_socket(family: AddressFamily, flags: SockFlag) -> nix::Result<OwnedFd> {
    let socket = socket::socket(family, SockType::Stream, flags | SockFlag::SOCK_CLOEXEC, None)?;
    socket::setsockopt(&socket, sockopt::BindToDevice, &"lo".into())?;
    Ok(socket)
}

fn connect(
    actor: &Actor,
    agents: TcpSocket,
    flags: OFlag,
    to: SocketAddr,
) -> nix::Result<Progress> {
    let address = SockaddrStorage::from(match to {
        SocketAddr::V4(to) if agents.family == AddressFamily::Inet6 => {
            SocketAddr::new(to.ip().to_ipv6_mapped().into(), to.port())
        }
        to => to,
    });
    let duplicate = lock(&actor.inventory.tcp).take_duplicate(agents.inode);
    let Some(duplicate) = duplicate else {
        return connect_anew(actor.caller, agents, flags, address);
    };
    let connected = socket::connect(duplicate.as_raw_fd(), &address);
    if matches!(connected, Ok(()) | Err(Errno::EINPROGRESS)) {
        lock(&actor.inventory.tcp).unconnected.remove(&agents.inode);
    }
    connected.map(|()| DONE)
}

/// The agent's socket is bound, or too old to have a duplicate, so a new one takes its place.
fn connect_anew(
    caller: &Caller,
    agents: TcpSocket,
    flags: OFlag,
    address: SockaddrStorage,
) -> nix::Result<Progress> {
    let mut socket_flags = SockFlag::empty();
    socket_flags.set(SockFlag::SOCK_NONBLOCK, flags.contains(OFlag::O_NONBLOCK));
    let socket = loopback_socket(agents.family, socket_flags)?;
    match socket::connect(socket.as_raw_fd(), &address) {
        Ok(()) | Err(Errno::EINPROGRESS) => {}
        Err(errno) => return Err(errno),
    }
    caller.replace(agents.fd, &socket, flags.contains(OFlag::O_CLOEXEC))?;
    Ok(DONE)
}
