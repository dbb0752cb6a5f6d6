//! A restricted network. The agent gets only TCP sockets that are tied to the loopback device, and
//! the broker makes every connection: to the proxy, to the agent's own listeners, and to the
//! loopback addresses that a rule names. No `connect` is left to the kernel.

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Mutex;

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrStorage, sockopt};
use nix::sys::stat::{SFlag, fstat};

use super::call::Call;
use super::caller::Caller;
use super::locate::Object;
use super::{Broker, Outcome, Reply, lock};
use crate::plan::hosts::{self, Rule};
use crate::receipt::Operation;

const MAX_SPARES: usize = 128;
const MAX_UNCONNECTED: usize = 65_536;

pub struct Fence {
    rules: Vec<Rule>,
    proxy: SocketAddr,
    made: Mutex<Made>,
}

#[derive(Default)]
struct Made {
    /// The sockets that the agent has not connected, by inode. Its listeners are among them.
    unconnected: HashMap<u64, AddressFamily>,
    /// Duplicates of the latest, through which they are connected with their options intact.
    /// One is dropped as soon as its socket takes a port, which it would otherwise keep taken.
    spares: VecDeque<(u64, OwnedFd)>,
}

impl Made {
    fn take_spare(&mut self, inode: u64) -> Option<OwnedFd> {
        let at = self.spares.iter().position(|(known, _)| *known == inode)?;
        self.spares.remove(at).map(|(_, spare)| spare)
    }
}

impl Fence {
    pub fn new(rules: Vec<Rule>, port: u16) -> Self {
        Self { rules, proxy: (Ipv4Addr::LOCALHOST, port).into(), made: Mutex::default() }
    }

    fn create(&self, family: AddressFamily, flags: SockFlag) -> Outcome {
        let fd = loopback_socket(family, flags)?;
        let (inode, spare) = (fstat(&fd)?.st_ino, fd.try_clone().map_err(|_| Errno::EMFILE)?);
        let made = &mut *lock(&self.made);
        if made.unconnected.len() >= MAX_UNCONNECTED {
            let listening = listeners()?.into_iter().map(|(_, inode)| inode);
            let kept: Vec<_> =
                listening.chain(made.spares.iter().map(|(inode, _)| *inode)).collect();
            made.unconnected =
                kept.iter().filter_map(|it| made.unconnected.remove_entry(it)).collect();
        }
        made.unconnected.insert(inode, family);
        made.spares.truncate(MAX_SPARES);
        made.spares.push_front((inode, spare));
        Ok(Reply::Give { fd, replaced: None, cloexec: flags.contains(SockFlag::SOCK_CLOEXEC) })
    }

    /// Fails with `EACCES` for a refusal.
    fn judge(&self, to: SocketAddr) -> nix::Result<()> {
        if !to.ip().is_loopback() {
            return Err(Errno::EACCES);
        } else if to == self.proxy || hosts::names_address(&self.rules, to) {
            return Ok(());
        } else if to.is_ipv4() && to.ip() != Ipv4Addr::LOCALHOST {
            // Container engines redirect other loopback addresses, whoever listens there.
            return Err(Errno::EACCES);
        }
        let mut found = listeners()?;
        found.retain(|(at, _)| {
            // A listener on `::` takes IPv4 too.
            let is_wide = at.ip().is_unspecified() && (at.is_ipv6() || to.is_ipv4());
            at.port() == to.port() && (is_wide || at.ip() == to.ip())
        });
        let made = lock(&self.made);
        match found.iter().all(|(_, inode)| made.unconnected.contains_key(inode)) {
            _ if found.is_empty() => Err(Errno::ECONNREFUSED),
            true => Ok(()),
            false => Err(Errno::EACCES),
        }
    }
}

/// Without capabilities, the tie to the device cannot be undone.
fn loopback_socket(family: AddressFamily, flags: SockFlag) -> nix::Result<OwnedFd> {
    let fd = socket::socket(family, SockType::Stream, flags | SockFlag::SOCK_CLOEXEC, None)?;
    socket::setsockopt(&fd, sockopt::BindToDevice, &"lo".into()).map(|()| fd)
}

/// Every TCP listener's address and inode. The kernel lists those before the other sockets.
fn listeners() -> nix::Result<Vec<(SocketAddr, u64)>> {
    let parse = |line: String| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let (address, port) =
            fields.get(1).filter(|_| fields.get(3) == Some(&"0A"))?.split_once(':')?;
        let words = address
            .as_bytes()
            .chunks(8)
            .map(|word| u32::from_str_radix(str::from_utf8(word).ok()?, 16).ok());
        let bytes: Vec<u8> = words.flatten().flat_map(u32::to_ne_bytes).collect();
        let address = <[u8; 4]>::try_from(&*bytes)
            .map(IpAddr::from)
            .or(<[u8; 16]>::try_from(&*bytes).map(IpAddr::from));
        let at = SocketAddr::new(address.ok()?.to_canonical(), u16::from_str_radix(port, 16).ok()?);
        Some((at, fields.get(9)?.parse().ok()?))
    };
    let mut found = Vec::new();
    for table in ["/proc/self/net/tcp", "/proc/self/net/tcp6"] {
        match File::open(table) {
            Ok(file) => found
                .extend(BufReader::new(file).lines().skip(1).map_while(|line| parse(line.ok()?))),
            // The kernel has no IPv6.
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
            Err(_) => return Err(Errno::EIO),
        }
    }
    Ok(found)
}

fn read_address(
    caller: &Caller,
    family: AddressFamily,
    address: u64,
    length: u32,
) -> nix::Result<SocketAddr> {
    let needed = if family == AddressFamily::Inet { 8 } else { 24 };
    if (length as usize) < needed {
        return Err(Errno::EINVAL);
    }
    let bytes = caller.bytes(address, needed)?;
    let ip = match (bytes[4..].first_chunk::<4>(), bytes.last_chunk::<16>()) {
        _ if bytes[..2] != (family as u16).to_ne_bytes() => return Err(Errno::EAFNOSUPPORT),
        (_, Some(six)) => IpAddr::from(*six),
        (four, None) => IpAddr::from(*four.ok_or(Errno::EINVAL)?),
    };
    Ok(SocketAddr::new(hosts::canonical(ip), u16::from_be_bytes([bytes[2], bytes[3]])))
}

impl Broker {
    /// The outcome of a call, unless it is for the rest of the broker to decide.
    pub(super) fn fenced(&self, caller: &Caller, call: &Call) -> Option<Outcome> {
        let fence = self.fence.as_ref()?;
        let known = |fd| {
            let held =
                caller.open(fd).and_then(Object::new).ok().filter(|it| it.is(SFlag::S_IFSOCK))?;
            lock(&fence.made)
                .unconnected
                .get_key_value(&held.stat.st_ino)
                .map(|(inode, family)| (*inode, *family))
        };
        match *call {
            Call::Socket { domain, kind, protocol } => {
                let flags = SockFlag::from_bits_truncate(kind);
                match (domain, kind & !flags.bits(), protocol) {
                    (libc::AF_UNIX, libc::SOCK_STREAM | libc::SOCK_SEQPACKET, _) => None,
                    // Programs list the host's interfaces through the second.
                    (libc::AF_UNIX, ..) | (libc::AF_NETLINK, _, libc::NETLINK_ROUTE) => {
                        Some(Ok(Reply::Proceed))
                    }
                    (libc::AF_INET | libc::AF_INET6, libc::SOCK_STREAM, 0 | libc::IPPROTO_TCP) => {
                        AddressFamily::from_i32(domain).map(|family| fence.create(family, flags))
                    }
                    (.., libc::IPPROTO_MPTCP) => Some(Err(Errno::EPROTONOSUPPORT)),
                    _ => Some(Err(Errno::EACCES)),
                }
            }
            Call::Bind { fd, .. } | Call::Listen(fd) => {
                let (inode, _) = known(fd)?;
                drop(lock(&fence.made).take_spare(inode));
                Some(Ok(Reply::Proceed))
            }
            Call::Connect { fd, address, length } => {
                let (inode, family) = known(fd)?;
                let to = read_address(caller, family, address, length);
                Some(to.and_then(|to| self.connect_tcp(fence, caller, (fd, inode, family), to)))
            }
            _ => None,
        }
    }

    fn connect_tcp(
        &self,
        fence: &Fence,
        caller: &Caller,
        (fd, inode, family): (RawFd, u64, AddressFamily),
        to: SocketAddr,
    ) -> Outcome {
        let flags = caller.flags_of(fd)?;
        caller.check()?;
        let spare = lock(&fence.made).take_spare(inode);
        fence.judge(to).inspect_err(|errno| {
            if *errno == Errno::EACCES {
                self.journal.deny(Operation::Network, to.to_string().as_ref());
            }
        })?;
        let target = SockaddrStorage::from(match to {
            SocketAddr::V4(to) if family == AddressFamily::Inet6 => {
                SocketAddr::new(Ipv6Addr::into(to.ip().to_ipv6_mapped()), to.port())
            }
            to => to,
        });
        if let Some(spare) = spare {
            let result = socket::connect(spare.as_raw_fd(), &target);
            if matches!(result, Ok(()) | Err(Errno::EINPROGRESS)) {
                lock(&fence.made).unconnected.remove(&inode);
            }
            return result.map(|()| Reply::Done);
        }
        // The agent's socket is bound, or too old, so a new one takes its place.
        let socket = loopback_socket(
            family,
            SockFlag::from_bits_truncate((flags & OFlag::O_NONBLOCK).bits()),
        )?;
        match socket::connect(socket.as_raw_fd(), &target) {
            Ok(()) | Err(Errno::EINPROGRESS) => {}
            Err(errno) => return Err(errno),
        }
        Ok(Reply::Give {
            fd: socket,
            replaced: Some(fd),
            cloexec: flags.contains(OFlag::O_CLOEXEC),
        })
    }
}
