//! What the broker knows of particular files and sockets: mostly, which ones the agent made.
//! `judge` reads it, and `act` adds to it.

use std::collections::{HashMap, HashSet, VecDeque};
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Mutex;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::socket::{AddressFamily, SockType};
use nix::sys::stat::fstat;

use crate::sys::held::{FileId, HeldFile};
use crate::sys::{errno_of, ipc};

#[derive(Default)]
pub struct Inventory {
    /// The files that the caller's output goes to, which the agent may open again.
    pub outputs: Vec<FileId>,
    /// The caller's streams that are open for reading.
    pub inputs: Vec<FileId>,
    /// The hidden files that have other names, held so that their numbers pass to no other file.
    pub hidden: HashMap<FileId, HeldFile>,
    /// The directories made in Markdown-only regions, which unlike the others there may be altered.
    pub directories: Mutex<HashSet<FileId>>,
    /// The files that got every name but their first from the broker.
    pub linked: Mutex<HashSet<FileId>>,
    /// The new files that are not in their maker's hands yet, and that no other call has opened.
    pub undelivered: Mutex<HashSet<PathBuf>>,
    /// The copy that has taken the place of a hard-linked file at a path.
    pub copies: Mutex<HashMap<(FileId, PathBuf), FileId>>,
    pub ipc: Mutex<HashSet<ipc::Object>>,
    pub terminals: Mutex<HeldSet>,
    pub unix: Mutex<UnixSockets>,
    pub tcp: Mutex<TcpSockets>,
}

/// Files that are each held, so that an inode number cannot pass to another.
#[derive(Default)]
pub struct HeldSet(Vec<HeldFile>);

#[derive(Default)]
pub struct UnixSockets {
    /// The latest placeholders, by inode.
    pub placeholders: VecDeque<(u64, SockType)>,
    /// The addresses that the agent has listened on.
    pub files: HeldSet,
    pub abstract_names: HashSet<Vec<u8>>,
}

#[derive(Default)]
pub struct TcpSockets {
    /// The sockets that the agent has not connected, by inode. Its listeners are among them.
    pub unconnected: HashMap<u64, AddressFamily>,
    /// Duplicates of the latest, through which they are connected with their options intact.
    pub duplicates: VecDeque<(u64, OwnedFd)>,
}

impl Inventory {
    /// Call this while the keeper still has the caller's standard streams.
    pub fn new(hidden_links: &[PathBuf]) -> nix::Result<Self> {
        let mut inventory = Self::default();
        for stream in [io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()] {
            if let (Ok(flags), Ok(stat)) = (fcntl(stream, FcntlArg::F_GETFL), fstat(stream)) {
                if flags & libc::O_ACCMODE != libc::O_RDONLY {
                    inventory.outputs.push(FileId::of(&stat));
                }
                if flags & libc::O_ACCMODE != libc::O_WRONLY {
                    inventory.inputs.push(FileId::of(&stat));
                }
            }
        }
        for path in hidden_links {
            let file = HeldFile::at(path)?.ok_or(Errno::ENOENT)?;
            inventory.hidden.insert(file.id(), file);
        }
        Ok(inventory)
    }
}

impl HeldSet {
    pub fn add(&mut self, file: HeldFile) {
        self.0.retain(HeldFile::is_linked);
        self.0.push(file);
    }

    pub fn contains(&self, file: &HeldFile) -> bool {
        self.0.iter().any(|held| held.id() == file.id() && held.is_linked())
    }

    /// How many have not been removed.
    pub fn count(&self) -> usize {
        self.0.iter().filter(|held| held.is_linked()).count()
    }
}

impl TcpSockets {
    pub fn take_duplicate(&mut self, inode: u64) -> Option<OwnedFd> {
        let index = self.duplicates.iter().position(|(known, _)| *known == inode)?;
        self.duplicates.remove(index).map(|(_, duplicate)| duplicate)
    }
}

pub struct TcpListener {
    pub address: SocketAddr,
    pub inode: u64,
}

/// Every TCP listener on this host, the agent's and the others.
pub fn tcp_listeners() -> nix::Result<Vec<TcpListener>> {
    let mut found = Vec::new();
    for table in ["/proc/self/net/tcp", "/proc/self/net/tcp6"] {
        let file = match File::open(table).map_err(errno_of) {
            // The kernel has no IPv6.
            Err(Errno::ENOENT) => continue,
            opened => opened?,
        };
        // After the heading, the kernel lists the listeners before the other sockets.
        for line in BufReader::new(file).lines().skip(1) {
            let Some(listener) = parse_listener(&line.map_err(errno_of)?) else { break };
            found.push(listener);
        }
    }
    Ok(found)
}

fn parse_listener(line: &str) -> Option<TcpListener> {
    const LISTENING: &str = "0A";
    const DIGITS_IN_WORD: usize = 8;
    let fields: Vec<_> = line.split_whitespace().collect();
    let [_, local, _, LISTENING, _, _, _, _, _, inode, ..] = fields[..] else { return None };
    let (address, port) = local.split_once(':')?;
    // An address is printed as 32-bit words in this machine's byte order.
    let mut bytes = Vec::new();
    for word in address.as_bytes().chunks(DIGITS_IN_WORD) {
        bytes.extend(u32::from_str_radix(str::from_utf8(word).ok()?, 16).ok()?.to_ne_bytes());
    }
    let ip = match <[u8; 4]>::try_from(&*bytes) {
        Ok(four) => IpAddr::from(four),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(&*bytes).ok()?).to_canonical(),
    };
    let address = SocketAddr::new(ip, u16::from_str_radix(port, 16).ok()?);
    Some(TcpListener { address, inode: inode.parse().ok()? })
}
