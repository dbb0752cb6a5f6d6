//! What the judge hands on: all that an allowed call needs, or why the call fails.

use std::os::fd::{OwnedFd, RawFd};
use std::path::PathBuf;

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::socket::{SockFlag, SockType};
use nix::sys::stat::{Mode, SFlag};
use nix::unistd::Pid;

use super::call::Change;
use super::resolve::ResolvedPath;
use crate::record::entry::Operation;
use crate::sys::held::FileId;
use crate::sys::ipc;
use crate::sys::net::Shape;
use crate::tracer::Task;

pub type Decision = Result<Action, Rejection>;

pub enum Rejection {
    /// The call would fail so anywhere, or the broker itself has failed.
    Fails(Errno),
    /// The rules forbid it. The call fails, and the receipt gets a denial.
    Refused(Operation, PathBuf),
}

impl From<Errno> for Rejection {
    fn from(errno: Errno) -> Self {
        Self::Fails(errno)
    }
}

/// An answer to the caller, other than a failure.
pub enum Reply {
    Return(i32),
    /// Let the kernel perform the call. Another thread may change its arguments first, so this is
    /// only for a call of which Landlock or the filter would refuse the worst that could be made.
    Proceed,
    /// As `Proceed`, for a call that may then block, and so may rightly fail with `EINTR`.
    ProceedAndBlock {
        socket: Option<FileId>,
    },
    /// As `Proceed`, once the tracer has done this.
    ProceedAfter(Task),
    /// The broker has given up waiting, so that the caller can take a signal.
    Interrupted,
    /// None yet: this socket waits for its host.
    Connecting(OwnedFd),
}

pub enum Action {
    /// There is nothing for the broker to do.
    Reply(Reply),
    /// Open an existing file. If `changes`, it can be written or is emptied.
    Open {
        target: ResolvedPath,
        flags: OFlag,
        changes: bool,
    },
    /// Open a checked file for reading, in place of writing. With a `mode`, make it first.
    Stage {
        target: ResolvedPath,
        flags: OFlag,
        mode: Option<Mode>,
    },
    /// Open a file that is nowhere, and holds this.
    OpenInMemory {
        content: String,
        flags: OFlag,
    },
    /// `O_TMPFILE`, in this directory.
    OpenUnnamed {
        dir: ResolvedPath,
        flags: OFlag,
        mode: Mode,
    },
    /// Allocate a terminal, through this master device.
    OpenTerminal {
        master: PathBuf,
        flags: OFlag,
    },
    /// Give `node` a name that is free.
    Create {
        target: ResolvedPath,
        node: Box<Node>,
        is_scratch: bool,
    },
    Remove {
        target: ResolvedPath,
        directory: bool,
        /// The file has other names, which the run did not give it, or a neighbour may take this one.
        is_shared: bool,
    },
    Rename(Box<Rename>),
    /// Make a name at the top of a shared directory, by `Create` or `Rename`.
    Claim(Box<Action>),
    Change {
        target: ResolvedPath,
        change: Change,
    },
    /// Give a name a copy of its file, and then judge the call again. If that cannot be done, this
    /// `operation` is refused.
    Unshare {
        target: ResolvedPath,
        operation: Operation,
    },
    Signal {
        to: Vec<Pid>,
        signal: i32,
    },
    GetIpc(ipc::Request),
    Unix(UnixAction),
    Tcp(TcpAction),
}

pub enum Node {
    File {
        flags: OFlag,
        mode: Mode,
    },
    /// If `is_tracked`, the inventory has to know that the run made it.
    Directory {
        mode: Mode,
        is_tracked: bool,
    },
    /// An empty file, a FIFO or a socket's name, by `mknod`.
    Special {
        kind: SFlag,
        mode: Mode,
    },
    Symlink(Vec<u8>),
    HardLink(ResolvedPath),
    /// A listening socket, bound by this `spelling` of its path.
    Socket {
        placeholder: Placeholder,
        spelling: PathBuf,
        mode: Mode,
    },
}

pub struct Rename {
    pub from: ResolvedPath,
    pub to: ResolvedPath,
    pub flags: u32,
    pub is_scratch: bool,
}

/// A unix socket of the caller's, which a real one is about to replace.
#[derive(Clone, Copy)]
pub struct Placeholder {
    pub fd: RawFd,
    pub kind: SockType,
    pub flags: OFlag,
    pub is_bound: bool,
}

pub enum UnixAction {
    MakePlaceholder {
        kind: SockType,
        flags: SockFlag,
    },
    /// With no name, the kernel picks one.
    BindAbstract {
        placeholder: Placeholder,
        name: Option<Vec<u8>>,
    },
    ConnectAbstract {
        placeholder: Placeholder,
        name: Vec<u8>,
    },
    ConnectFile {
        placeholder: Placeholder,
        target: ResolvedPath,
    },
}

/// An IP socket of the caller's.
pub struct InetSocket {
    pub fd: RawFd,
    pub id: FileId,
    pub shape: Shape,
    /// The broker's own descriptor for it, if there is one to be had.
    pub handle: Option<OwnedFd>,
}

pub enum TcpAction {
    Make {
        shape: Shape,
        flags: SockFlag,
    },
    /// The caller is about to bind this port, which one of the broker's duplicates may hold.
    FreePort(u16),
    Listen(InetSocket),
    Connect {
        socket: InetSocket,
        address: Vec<u8>,
    },
}

impl Action {
    pub const DONE: Self = Self::Reply(Reply::Return(0));
    pub const PROCEED: Self = Self::Reply(Reply::Proceed);

    /// Whether it must run alone, though its call need not always. A call that had just found the file
    /// by this name could otherwise count its names afterwards, and take one of the others for this.
    pub fn must_run_alone(&self) -> bool {
        matches!(self, Self::Remove { is_shared: true, .. } | Self::Claim(_))
    }

    /// Where a rename leads from and to.
    pub fn moved_paths(&self) -> Option<[PathBuf; 2]> {
        let Self::Rename(rename) = self else { return None };
        Some([rename.from.path.clone(), rename.to.path.clone()])
    }
}
