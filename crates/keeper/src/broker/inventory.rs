//! What the broker knows of particular files and sockets: mostly, which ones the agent made.
//! `judge` reads it, and `act` adds to it.

use std::collections::{HashMap, HashSet, VecDeque};
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Instant;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::socket::SockType;
use nix::sys::stat::fstat;
use nix::unistd::getpid;

use crate::sys::held::{FileId, HeldFile};
use crate::sys::ipc;
use crate::sys::net::{self, Shape};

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
    /// Whether this host lets the broker copy a descriptor of the agent's.
    pub copies_sockets: bool,
}

/// Files that are each held, so that an inode number cannot pass to another.
#[derive(Default)]
pub struct HeldSet(Vec<HeldFile>);

#[derive(Default)]
pub struct UnixSockets {
    /// The latest placeholders by inode, and whether each is bound. A bound socket stands in for
    /// the one that a `connect` would make of it.
    pub placeholders: VecDeque<(u64, SockType, bool)>,
    /// The addresses that the agent has listened on.
    pub files: HeldSet,
    pub abstract_names: HashSet<Vec<u8>>,
}

#[derive(Default)]
pub struct TcpSockets {
    /// The inodes of those that the agent has listened on.
    pub listeners: HashSet<u64>,
    /// Where only those were last found to listen, and when.
    pub last_own: Option<(SocketAddr, Instant)>,
    /// The latest that the broker made. This is kept only where it cannot copy the agent's.
    pub made: VecDeque<MadeSocket>,
}

pub struct MadeSocket {
    pub id: FileId,
    pub shape: Shape,
    /// Through this it is connected with its options intact.
    pub duplicate: Option<OwnedFd>,
    /// Whether a non-blocking attempt to connect it has begun.
    pub is_pending: bool,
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
        inventory.copies_sockets = net::copy_descriptor(getpid(), 0, libc::STDIN_FILENO).is_ok();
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
    pub fn find(&mut self, id: FileId) -> Option<&mut MadeSocket> {
        self.made.iter_mut().find(|made| made.id == id)
    }

    /// Takes back the duplicate of a socket that the agent may be about to connect again.
    pub fn keep(&mut self, socket: OwnedFd) {
        if let Ok(stat) = fstat(&socket)
            && let Some(made) = self.find(FileId::of(&stat))
        {
            made.duplicate = Some(socket);
        }
    }
}
