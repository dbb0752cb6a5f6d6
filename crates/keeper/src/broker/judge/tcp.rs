//! A restricted network. The agent gets only TCP sockets that are tied to the loopback device, and
//! the broker makes every connection: to the proxy, to the agent's own listeners, and to the
//! loopback addresses that a rule names. No `connect` is left to the kernel.

use std::mem::offset_of;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::RawFd;
use std::path::Path;

use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, SockFlag};

use super::{Judge, refuse};
use crate::broker::action::{Action, Decision, Rejection, TcpAction, TcpSocket};
use crate::broker::call::{Addressed, Call};
use crate::broker::inventory::tcp_listeners;
use crate::record::entry::Operation;
use crate::rules::hosts::{self, Fence, Reach};
use crate::sys::lock;

/// `None` for a call that is about files or unix sockets.
pub fn decide(judge: &Judge, fence: &Fence, call: &Call) -> Result<Option<Action>, Rejection> {
    match *call {
        Call::Socket { domain, kind, protocol } => socket(domain, kind, protocol),
        Call::Bind(Addressed { fd, .. }) | Call::Listen(fd) => {
            Ok(unconnected(judge, fd).map(|socket| Action::Tcp(TcpAction::TakePort(socket))))
        }
        Call::Connect(call) => match unconnected(judge, call.fd) {
            Some(socket) => connect(judge, fence, socket, &call).map(Some),
            None => Ok(None),
        },
        _ => Ok(None),
    }
}

fn socket(domain: i32, kind: i32, protocol: i32) -> Result<Option<Action>, Rejection> {
    let flags = SockFlag::from_bits_truncate(kind);
    let make = |family| Ok(Some(Action::Tcp(TcpAction::Make { family, flags })));
    match (domain, kind & !flags.bits(), protocol) {
        (libc::AF_UNIX, libc::SOCK_STREAM | libc::SOCK_SEQPACKET, _) => Ok(None),
        // Programs list the host's interfaces through the second.
        (libc::AF_UNIX, ..) | (libc::AF_NETLINK, _, libc::NETLINK_ROUTE) => {
            Ok(Some(Action::PROCEED))
        }
        (libc::AF_INET, libc::SOCK_STREAM, 0 | libc::IPPROTO_TCP) => make(AddressFamily::Inet),
        (libc::AF_INET6, libc::SOCK_STREAM, 0 | libc::IPPROTO_TCP) => make(AddressFamily::Inet6),
        // This errno makes programs fall back to plain TCP.
        (.., libc::IPPROTO_MPTCP) => Err(Errno::EPROTONOSUPPORT.into()),
        _ => Err(Errno::EACCES.into()),
    }
}

fn unconnected(judge: &Judge, fd: RawFd) -> Option<TcpSocket> {
    let inode = judge.caller.socket(fd)?.inode;
    let family = *lock(&judge.inventory.tcp).unconnected.get(&inode)?;
    Some(TcpSocket { fd, inode, family })
}

fn connect(judge: &Judge, fence: &Fence, socket: TcpSocket, call: &Addressed) -> Decision {
    let to = read_address(judge, socket.family, call)?;
    let flags = judge.caller.flags_of(socket.fd)?;
    judge.caller.check()?;
    let is_allowed = match fence.reach(to) {
        Reach::Allowed => true,
        Reach::IfOwn => has_only_own_listeners(judge, to)?,
        Reach::Refused => false,
    };
    if !is_allowed {
        return refuse(Operation::Network, Path::new(&to.to_string()));
    }
    Ok(Action::Tcp(TcpAction::Connect { socket, flags, to }))
}

/// Fails as a connection would if nobody listens there.
fn has_only_own_listeners(judge: &Judge, to: SocketAddr) -> nix::Result<bool> {
    let mut listeners = tcp_listeners()?;
    listeners.retain(|listener| {
        let at = listener.address;
        // A listener on `::` takes IPv4 too.
        let takes_any = at.ip().is_unspecified() && (at.is_ipv6() || to.is_ipv4());
        at.port() == to.port() && (takes_any || at.ip() == to.ip())
    });
    if listeners.is_empty() {
        return Err(Errno::ECONNREFUSED);
    }
    let sockets = lock(&judge.inventory.tcp);
    Ok(listeners.iter().all(|listener| sockets.unconnected.contains_key(&listener.inode)))
}

fn read_address(judge: &Judge, family: AddressFamily, call: &Addressed) -> nix::Result<SocketAddr> {
    // Both kinds of address start with the family and the port, and what follows the IP is unused.
    let needed = match family {
        AddressFamily::Inet => offset_of!(libc::sockaddr_in, sin_zero),
        _ => offset_of!(libc::sockaddr_in6, sin6_scope_id),
    };
    if call.length < needed {
        return Err(Errno::EINVAL);
    }
    let bytes = judge.caller.bytes(call.address, needed)?;
    if bytes[..2] != (family as u16).to_ne_bytes() {
        return Err(Errno::EAFNOSUPPORT);
    }
    let ip = match family {
        AddressFamily::Inet => bytes.last_chunk::<4>().copied().map(IpAddr::from),
        _ => bytes.last_chunk::<16>().copied().map(IpAddr::from),
    };
    let port = u16::from_be_bytes([bytes[2], bytes[3]]);
    Ok(SocketAddr::new(hosts::canonical(ip.ok_or(Errno::EINVAL)?), port))
}
