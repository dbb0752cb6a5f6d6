//! A fenced network. The broker makes every TCP connection itself, on the agent's own socket and to
//! the address that was judged. The agent can make no other kind of socket that leads to TCP.

use std::mem::offset_of;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::path::Path;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::socket::{self, SockFlag, SockType, SockaddrStorage, sockopt};
use nix::sys::stat::fstat;

use super::{Judge, refuse};
use crate::broker::action::{Action, Decision, InetSocket, Rejection, TcpAction};
use crate::broker::call::{Addressed, Call};
use crate::broker::caller::UNINSPECTABLE;
use crate::record::entry::Operation;
use crate::rules::hosts::{self, Fence, Reach};
use crate::sys::held::FileId;
use crate::sys::lock;
use crate::sys::net::{self, Shape, field};

/// Where both kinds of address have their port.
const PORT: usize = offset_of!(libc::sockaddr_in, sin_port);
/// Connections this close together share one look at the listeners, whose cost grows with the
/// host's memory. A handshake can come later than its look in any case.
const BURST: Duration = Duration::from_millis(2);

/// `None` for a call that is about files or unix sockets.
pub fn decide(judge: &Judge, fence: &Fence, call: &Call) -> Result<Option<Action>, Rejection> {
    match *call {
        Call::Socket { domain, kind, protocol } => socket(judge, fence, domain, kind, protocol),
        Call::Bind(call) if !judge.inventory.copies_sockets && is_made(judge, call.fd) => {
            let port = field(&judge.caller.bytes(call.address, PORT + 2)?, PORT);
            Ok(Some(Action::Tcp(TcpAction::FreePort(port.map_or(0, u16::from_be_bytes)))))
        }
        Call::Listen(fd) => match find(judge, fd) {
            Ok(Some(socket)) => Ok(Some(Action::Tcp(TcpAction::Listen(socket)))),
            _ => Ok(None),
        },
        Call::Connect(call) => match find(judge, call.fd) {
            Ok(Some(socket)) if is_brokered(fence, socket.shape.kind) => {
                connect(judge, fence, socket, &call).map(Some)
            }
            Err(Errno::EPERM) => refuse(Operation::Unknown, Path::new(UNINSPECTABLE)),
            found => found.map(|_| None).map_err(Into::into),
        },
        _ => Ok(None),
    }
}

/// A datagram socket may lead anywhere, but another thread could put a TCP socket in its place.
fn is_brokered(fence: &Fence, kind: SockType) -> bool {
    kind == SockType::Stream || !fence.landlock_refuses_tcp
}

fn socket(
    judge: &Judge,
    fence: &Fence,
    domain: i32,
    kind: i32,
    protocol: i32,
) -> Result<Option<Action>, Rejection> {
    let flags = SockFlag::from_bits_truncate(kind);
    let is_inet = matches!(domain, libc::AF_INET | libc::AF_INET6);
    let is_external = fence.external.is_some();
    let kind = match (domain, kind & !flags.bits(), protocol) {
        (libc::AF_UNIX, libc::SOCK_STREAM | libc::SOCK_SEQPACKET, _) => return Ok(None),
        // Programs list the host's interfaces through the second.
        (libc::AF_UNIX, ..) | (libc::AF_NETLINK, _, libc::NETLINK_ROUTE) => None,
        (libc::AF_NETLINK | libc::AF_ALG | libc::AF_CAN, ..) if is_external => None,
        (_, libc::SOCK_STREAM, 0 | libc::IPPROTO_TCP) if is_inet => Some(SockType::Stream),
        (_, libc::SOCK_DGRAM, _) if is_inet && is_external => Some(SockType::Datagram),
        // This errno makes programs fall back to plain TCP.
        (.., libc::IPPROTO_MPTCP) => return Err(Errno::EPROTONOSUPPORT.into()),
        _ => return Err(Errno::EACCES.into()),
    };
    let needs_duplicate = |kind| !judge.inventory.copies_sockets && is_brokered(fence, kind);
    Ok(Some(match kind {
        Some(kind) if !is_external || needs_duplicate(kind) => {
            let shape = Shape { domain, kind, protocol, is_tied: !is_external };
            Action::Tcp(TcpAction::Make { shape, flags })
        }
        _ => Action::PROCEED,
    }))
}

fn is_made(judge: &Judge, fd: RawFd) -> bool {
    judge.caller.socket(fd).is_some_and(|id| lock(&judge.inventory.tcp).find(id).is_some())
}

/// The caller's IP socket. This uses up the broker's duplicate of it, which would otherwise keep
/// a port or a connection open after the agent has closed its socket.
fn find(judge: &Judge, fd: RawFd) -> nix::Result<Option<InetSocket>> {
    if judge.inventory.copies_sockets {
        let copy = judge.caller.copy_descriptor(fd)?;
        let Some(local) = net::local_address(&copy) else { return Ok(None) };
        let domain = if local.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
        let kind = socket::getsockopt(&copy, sockopt::SockType)?;
        let shape = Shape { domain, kind, protocol: 0, is_tied: false };
        return Ok(Some(InetSocket {
            fd,
            id: FileId::of(&fstat(&copy)?),
            shape,
            handle: Some(copy),
        }));
    }
    let Some(id) = judge.caller.socket(fd) else { return Ok(None) };
    let mut sockets = lock(&judge.inventory.tcp);
    let Some(made) = sockets.find(id) else { return Ok(None) };
    Ok(Some(InetSocket { fd, id, shape: made.shape, handle: made.duplicate.take() }))
}

fn connect(judge: &Judge, fence: &Fence, mut socket: InetSocket, call: &Addressed) -> Decision {
    if call.length > size_of::<libc::sockaddr_storage>() {
        return Err(Errno::EINVAL.into());
    }
    let mut address = judge.caller.bytes(call.address, call.length)?;
    judge.caller.check()?;
    if socket.shape.kind == SockType::Stream
        && let Some(to) = make_canonical(&mut address, socket.handle.as_ref())?
    {
        match is_in_reach(judge, fence, to) {
            Ok(true) => {}
            // Programs connect again to learn how it went. By then the listener may be gone.
            _ if socket.handle.as_ref().is_some_and(is_connected) => {
                return Err(Errno::EISCONN.into());
            }
            Ok(false) => return refuse(Operation::Network, Path::new(&to.to_string())),
            Err(errno) => return Err(errno.into()),
        }
        // A socket that is tied to the loopback device cannot go there, so another takes its place.
        if fence.external.is_none() && !to.ip().is_loopback() {
            socket.handle.take_if(|handle| is_tied(handle));
            socket.shape.is_tied = false;
        }
    }
    Ok(Action::Tcp(TcpAction::Connect { socket, address }))
}

fn is_connected(socket: &OwnedFd) -> bool {
    socket::getpeername::<SockaddrStorage>(socket.as_raw_fd()).is_ok()
}

fn is_tied(socket: &OwnedFd) -> bool {
    socket::getsockopt(socket, sockopt::BindToDevice).is_ok_and(|device| !device.is_empty())
}

/// Fails as a connection would if it leads to this host and nobody listens there.
fn is_in_reach(judge: &Judge, fence: &Fence, to: SocketAddr) -> nix::Result<bool> {
    match fence.reach(to, net::is_own_address(to.ip())?) {
        Reach::Allowed => return Ok(true),
        Reach::Refused => return Ok(false),
        Reach::IfOwn => {}
    }
    let (now, last_own) = (Instant::now(), lock(&judge.inventory.tcp).last_own);
    if last_own.is_some_and(|(at, when)| at == to && now < when + BURST) {
        return Ok(true);
    }
    let mut listeners = net::tcp_sockets(Some(to.port()))?;
    listeners.retain(|listener| listener.takes(to));
    if listeners.is_empty() {
        return Err(Errno::ECONNREFUSED);
    }
    let mut sockets = lock(&judge.inventory.tcp);
    let is_own = listeners.iter().all(|listener| sockets.listeners.contains(&listener.inode));
    sockets.last_own = is_own.then_some((to, now));
    Ok(is_own)
}

/// Where `address` leads, or `None` if it asks to disconnect. The kernel takes the unspecified
/// address for the socket's own, which the agent can change, so that is overwritten.
fn make_canonical(address: &mut [u8], socket: Option<&OwnedFd>) -> nix::Result<Option<SocketAddr>> {
    const V4: usize = offset_of!(libc::sockaddr_in, sin_addr);
    const V6: usize = offset_of!(libc::sockaddr_in6, sin6_addr);
    let family = u16::from_ne_bytes(field(address, 0).ok_or(Errno::EINVAL)?).into();
    let (offset, given) = match family {
        libc::AF_UNSPEC => return Ok(None),
        libc::AF_INET => (V4, field::<4>(address, V4).map(IpAddr::from)),
        libc::AF_INET6 => (V6, field::<16>(address, V6).map(IpAddr::from)),
        _ => return Err(Errno::EAFNOSUPPORT),
    };
    let mut ip = given.ok_or(Errno::EINVAL)?.to_canonical();
    if ip.is_unspecified()
        && let Some(own) = socket.and_then(net::local_address)
        && let IpAddr::V4(own) = own.ip().to_canonical()
    {
        // From a socket with an IPv4 address, `0.0.0.0` means that address and `::` the loopback.
        ip = if ip.is_ipv4() { own } else { Ipv4Addr::LOCALHOST }.into();
    }
    let ip = hosts::canonical(ip);
    let octets = match ip {
        IpAddr::V4(ip) if family == libc::AF_INET => ip.octets().to_vec(),
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    address[offset..][..octets.len()].copy_from_slice(&octets);
    Ok(Some(SocketAddr::new(ip, u16::from_be_bytes([address[PORT], address[PORT + 1]]))))
}
