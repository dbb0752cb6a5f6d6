//! Sockets that are another process's too, and what the kernel knows of this host's network.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, sockopt};
use nix::unistd::Pid;

use super::errno_of;

/// TCP's states, as the kernel numbers them.
pub const SYN_SENT: u8 = 2;
pub const CLOSED: u8 = 7;
const LISTENING: u8 = 10;
const HEADER_SIZE: usize = size_of::<libc::nlmsghdr>();
const SO_PASSPIDFD: i32 = 76;
/// Those that change what a unix stream does.
const UNIX_OPTIONS: [i32; 9] = [
    libc::SO_PASSCRED,
    libc::SO_PASSSEC,
    SO_PASSPIDFD,
    libc::SO_PEEK_OFF,
    libc::SO_RCVBUF,
    libc::SO_RCVLOWAT,
    libc::SO_RCVTIMEO,
    libc::SO_SNDBUF,
    libc::SO_SNDTIMEO,
];

pub struct TcpEntry {
    pub address: SocketAddr,
    pub inode: u64,
    pub state: u8,
    /// False too where that is not known.
    pub is_v6_only: bool,
}

impl TcpEntry {
    /// A listener on `::` takes IPv4 too, unless it has asked not to.
    pub fn takes(&self, to: SocketAddr) -> bool {
        let at = self.address;
        let takes_family = if to.is_ipv4() { !self.is_v6_only } else { at.is_ipv6() };
        at.port() == to.port() && (at.ip().is_unspecified() && takes_family || at.ip() == to.ip())
    }
}

/// What it takes to make an IP socket.
#[derive(Clone, Copy)]
pub struct Shape {
    pub domain: i32,
    pub kind: SockType,
    pub protocol: i32,
    /// To the loopback device. Without capabilities, that cannot be undone.
    pub is_tied: bool,
}

impl Shape {
    pub fn open(self, flags: SockFlag) -> nix::Result<OwnedFd> {
        let kind = self.kind as i32 | flags.bits() | libc::SOCK_CLOEXEC;
        // SAFETY: the call takes integers, and returns a new descriptor that nothing else owns.
        let socket = unsafe {
            OwnedFd::from_raw_fd(Errno::result(libc::socket(self.domain, kind, self.protocol))?)
        };
        if self.is_tied {
            socket::setsockopt(&socket, sockopt::BindToDevice, &"lo".into())?;
        }
        Ok(socket)
    }
}

/// `None` for anything but an IP socket.
pub fn local_address(socket: &OwnedFd) -> Option<SocketAddr> {
    let address: socket::SockaddrStorage = socket::getsockname(socket.as_raw_fd()).ok()?;
    let v4 = address.as_sockaddr_in().map(|it| (*it).into());
    v4.or(address.as_sockaddr_in6().map(|it| (*it).into()))
}

/// Another process's open file. Docker's default profile refuses this.
pub fn copy_descriptor(owner: Pid, flags: u32, fd: RawFd) -> nix::Result<OwnedFd> {
    // SAFETY: both calls take integers, and return a new descriptor that nothing else owns.
    unsafe {
        let owner = Errno::result(libc::syscall(libc::SYS_pidfd_open, owner.as_raw(), flags))?;
        let owner = OwnedFd::from_raw_fd(owner as RawFd);
        let copy = Errno::result(libc::syscall(libc::SYS_pidfd_getfd, owner.as_raw_fd(), fd, 0))?;
        Ok(OwnedFd::from_raw_fd(copy as RawFd))
    }
}

/// Gives a new unix socket the options of another. One that this kernel lacks is left out.
pub fn copy_options(from: &OwnedFd, to: &OwnedFd) {
    for name in UNIX_OPTIONS {
        let (Some(mut value), Some(default)) = (option(from, name), option(to, name)) else {
            continue;
        };
        if value == default {
            continue;
        }
        // The kernel doubles these when they are set.
        if matches!(name, libc::SO_SNDBUF | libc::SO_RCVBUF) {
            value[0] /= 2;
        }
        let (fd, size) = (to.as_raw_fd(), size_of_val(&value) as libc::socklen_t);
        // SAFETY: the kernel reads at most `size` bytes of `value`.
        unsafe { libc::setsockopt(fd, libc::SOL_SOCKET, name, value.as_ptr().cast(), size) };
    }
}

/// There is room for the largest, a `timeval`.
fn option(socket: &OwnedFd, name: i32) -> Option<[i32; 4]> {
    let mut value = [0; 4];
    let (fd, mut size) = (socket.as_raw_fd(), size_of_val(&value) as libc::socklen_t);
    // SAFETY: the kernel writes at most `size` bytes to `value`.
    let got = unsafe {
        libc::getsockopt(fd, libc::SOL_SOCKET, name, value.as_mut_ptr().cast(), &mut size)
    };
    (got == 0).then_some(value)
}

/// Connects without waiting. A socket that would have waited fails with `EWOULDBLOCK`.
pub fn connect_at_once(socket: &OwnedFd, address: &[u8]) -> nix::Result<()> {
    let (fd, length) = (socket.as_raw_fd(), address.len() as libc::socklen_t);
    // SAFETY: the kernel reads `length` bytes of the address, which may have any alignment.
    let connect = || Errno::result(unsafe { libc::connect(fd, address.as_ptr().cast(), length) });
    let flags = OFlag::from_bits_retain(fcntl(socket, FcntlArg::F_GETFL)?);
    if flags.contains(OFlag::O_NONBLOCK) {
        return connect().map(drop);
    }
    fcntl(socket, FcntlArg::F_SETFL(flags | OFlag::O_NONBLOCK))?;
    let mut result = connect();
    // On loopback, the handshake is over by now.
    if result == Err(Errno::EINPROGRESS) {
        result = connect();
    }
    fcntl(socket, FcntlArg::F_SETFL(flags))?;
    if result == Err(Errno::EALREADY) { Err(Errno::EWOULDBLOCK) } else { result.map(drop) }
}

/// Whether the kernel delivers what is sent to `address` to this host.
pub fn is_own_address(address: IpAddr) -> nix::Result<bool> {
    const TYPE_IN_RTMSG: usize = 7;
    let (family, octets) = match address {
        _ if address.is_loopback() => return Ok(true),
        IpAddr::V4(v4) => (libc::AF_INET, v4.octets().to_vec()),
        IpAddr::V6(v6) => (libc::AF_INET6, v6.octets().to_vec()),
    };
    // A `struct rtmsg`, and one attribute: its length, its type and the destination.
    let mut request = vec![family as u8, 8 * octets.len() as u8, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    request.extend([4 + octets.len() as u16, libc::RTA_DST].map(u16::to_ne_bytes).concat());
    request.extend(octets);
    match ask_kernel(SockProtocol::NetlinkRoute, libc::RTM_GETROUTE, 0, &request) {
        Ok(routes) => Ok(routes.iter().any(|route| route[TYPE_IN_RTMSG] == libc::RTN_LOCAL)),
        // Another socket may have a route there, by its device or its source, but not a local one.
        Err(Errno::ENETUNREACH | Errno::EHOSTUNREACH) => Ok(false),
        Err(errno) => Err(errno),
    }
}

/// This host's TCP listeners on a port or, with no port, all of its TCP sockets.
pub fn tcp_sockets(listening_on: Option<u16>) -> nix::Result<Vec<TcpEntry>> {
    const TCPDIAG_GETSOCK: u16 = 18;
    let states: u32 = if listening_on.is_some() { 1 << LISTENING } else { u32::MAX };
    // A `struct inet_diag_req`, which unlike its successor asks for both families at once.
    let mut request = [0; 60];
    request[4..6].copy_from_slice(&listening_on.unwrap_or(0).to_be_bytes());
    request[52..56].copy_from_slice(&states.to_ne_bytes());
    match ask_kernel(SockProtocol::NetlinkSockDiag, TCPDIAG_GETSOCK, libc::NLM_F_DUMP, &request) {
        Ok(found) => found.iter().map(|it| parse_diagnosis(it).ok_or(Errno::EBADMSG)).collect(),
        // The kernel lacks that module. Its tables in /proc take a hundred times as long.
        Err(_) => read_tcp_tables(listening_on),
    }
}

/// One netlink request, and the payloads of its answers.
fn ask_kernel(to: SockProtocol, kind: u16, flags: i32, body: &[u8]) -> nix::Result<Vec<Vec<u8>>> {
    let link = socket::socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC, to)?;
    let length = ((HEADER_SIZE + body.len()) as u32).to_ne_bytes();
    let kind_and_flags = [kind, (flags | libc::NLM_F_REQUEST) as u16].map(u16::to_ne_bytes);
    let request = [&length, kind_and_flags.as_flattened(), &[0; 8], body].concat();
    socket::send(link.as_raw_fd(), &request, MsgFlags::empty())?;
    let (mut answers, mut buffer) = (Vec::new(), [0; 8192]);
    loop {
        let received = socket::recv(link.as_raw_fd(), &mut buffer, MsgFlags::empty())?;
        let mut rest = &buffer[..received];
        while let Some(length) = field(rest, 0).map(|it| u32::from_ne_bytes(it) as usize) {
            let payload = rest.get(HEADER_SIZE..length).ok_or(Errno::EBADMSG)?;
            let kind = u16::from_ne_bytes([rest[4], rest[5]]);
            if [libc::NLMSG_ERROR, libc::NLMSG_DONE].contains(&kind.into()) {
                let status = field(payload, 0).map_or(0, i32::from_ne_bytes);
                return if status == 0 { Ok(answers) } else { Err(Errno::from_raw(-status)) };
            }
            answers.push(payload.to_vec());
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
        if flags & libc::NLM_F_DUMP == 0 {
            return Ok(answers);
        }
    }
}

pub(crate) fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

/// Reads a `struct inet_diag_msg`.
fn parse_diagnosis(message: &[u8]) -> Option<TcpEntry> {
    const INET_DIAG_SKV6ONLY: u16 = 11;
    let [family, state] = field(message, 0)?;
    let ip = match family.into() {
        libc::AF_INET => IpAddr::from(field::<4>(message, 8)?),
        _ => IpAddr::from(field::<16>(message, 8)?).to_canonical(),
    };
    let address = SocketAddr::new(ip, u16::from_be_bytes(field(message, 4)?));
    let inode = u32::from_ne_bytes(field(message, 68)?).into();
    let is_v6_only = attribute(message.get(72..)?, INET_DIAG_SKV6ONLY) == Some(&[1]);
    Some(TcpEntry { address, inode, state, is_v6_only })
}

/// The value of one netlink attribute. Each has its length, its type and its value.
fn attribute(mut attributes: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let length = usize::from(u16::from_ne_bytes(field(attributes, 0)?));
        let value = attributes.get(4..length)?;
        if u16::from_ne_bytes(field(attributes, 2)?) == wanted {
            return Some(value);
        }
        attributes = attributes.get(length.next_multiple_of(4)..)?;
    }
}

fn read_tcp_tables(listening_on: Option<u16>) -> nix::Result<Vec<TcpEntry>> {
    let mut found = Vec::new();
    for table in ["/proc/self/net/tcp", "/proc/self/net/tcp6"] {
        let file = match File::open(table).map_err(errno_of) {
            // The kernel has no IPv6.
            Err(Errno::ENOENT) => continue,
            opened => opened?,
        };
        for line in BufReader::new(file).lines().skip(1) {
            let entry = parse_table_line(&line.map_err(errno_of)?).ok_or(Errno::EBADMSG)?;
            match listening_on {
                // The kernel lists the listeners before the other sockets.
                Some(_) if entry.state != LISTENING => break,
                Some(port) if port != entry.address.port() => {}
                _ => found.push(entry),
            }
        }
    }
    Ok(found)
}

fn parse_table_line(line: &str) -> Option<TcpEntry> {
    const DIGITS_IN_WORD: usize = 8;
    let fields: Vec<_> = line.split_whitespace().collect();
    let [_, local, _, state, _, _, _, _, _, inode, ..] = fields[..] else { return None };
    let (address, port) = local.split_once(':')?;
    // An address is printed as 32-bit words in this machine's byte order.
    let mut bytes = Vec::new();
    for word in address.as_bytes().chunks(DIGITS_IN_WORD) {
        bytes.extend(u32::from_str_radix(str::from_utf8(word).ok()?, 16).ok()?.to_ne_bytes());
    }
    let ip = match field::<16>(&bytes, 0) {
        Some(v6) => IpAddr::from(v6).to_canonical(),
        None => IpAddr::from(field::<4>(&bytes, 0)?),
    };
    let address = SocketAddr::new(ip, u16::from_str_radix(port, 16).ok()?);
    Some(TcpEntry {
        address,
        inode: inode.parse().ok()?,
        state: u8::from_str_radix(state, 16).ok()?,
        is_v6_only: false,
    })
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn netlink_and_the_tables_in_proc_find_the_same_listener() {
        for address in ["127.0.0.1:0", "[::1]:0", "[::ffff:127.0.0.1]:0"] {
            let listener = TcpListener::bind(address).unwrap();
            let at = listener.local_addr().unwrap();
            let inode = nix::sys::stat::fstat(&listener).unwrap().st_ino;
            for found in [tcp_sockets(Some(at.port())), read_tcp_tables(Some(at.port()))] {
                let entry = found.unwrap().into_iter().find(|it| it.inode == inode).unwrap();
                assert_eq!(entry.address, SocketAddr::new(at.ip().to_canonical(), at.port()));
            }
        }
    }
}
