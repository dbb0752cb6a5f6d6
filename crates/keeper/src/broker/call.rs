//! A trapped call, with its arguments copied out of the caller, where no other thread can change them.

use std::ffi::CString;
use std::os::fd::RawFd;

use nix::errno::Errno;
use nix::fcntl::{OFlag, ResolveFlag};
use nix::sys::time::TimeSpec;
use nix::unistd::Pid;

use crate::tracer::Task;

use crate::sys::ipc;

pub enum Call {
    Open(Open),
    MakeDirectory {
        at: At,
        mode: u32,
    },
    MakeNode {
        at: At,
        mode: u32,
    },
    Symlink {
        at: At,
        target: Vec<u8>,
    },
    Remove {
        at: At,
        directory: bool,
    },
    Rename {
        from: At,
        to: At,
        flags: u32,
    },
    Link {
        from: At,
        to: At,
        follow: bool,
    },
    Change {
        at: At,
        follow: bool,
        change: Change,
    },
    /// To the descriptor that a checked file is opened under.
    Write {
        address: u64,
        length: usize,
    },
    Socket {
        domain: i32,
        kind: i32,
        protocol: i32,
    },
    Listen(RawFd),
    Bind(Addressed),
    Connect(Addressed),
    /// A call that the kernel lets succeed without a look at its other arguments.
    Nothing,
    /// A call that is left to the kernel, once the tracer has done this if there is anything to do.
    Trace(Option<Task>),
    Process(ProcessCall),
}

pub enum ProcessCall {
    /// Set a priority, an affinity, a scheduler or a limit.
    Adjust(Processes),
    Signal {
        to: Processes,
        signal: i32,
    },
    GetIpc(ipc::Request),
    UseIpc(ipc::Object),
    /// Ask for the host's limits on System V objects.
    AskLimits,
}

/// An id of 0 means the caller, or its group.
#[derive(Clone, Copy)]
pub enum Processes {
    One(Pid),
    Group(Pid),
    All,
}

/// A file as a call names it.
pub enum At {
    Descriptor(RawFd),
    /// A directory's descriptor, and a path from there.
    Path(RawFd, Vec<u8>),
    /// The path could not be copied. The kernel says so only when it comes to use it.
    Unreadable(Errno),
}

pub struct Open {
    pub at: At,
    pub flags: OFlag,
    pub mode: u32,
    /// The limits that `openat2` can put on following the path.
    pub restrictions: ResolveFlag,
}

#[derive(Clone)]
pub enum Change {
    Length(i64),
    Mode(u32),
    Owner(u32, u32),
    Times([TimeSpec; 2]),
    SetAttribute { name: CString, value: Vec<u8>, flags: i32 },
    RemoveAttribute(CString),
}

/// A socket and an address. The address is copied later, and only for a socket of the broker's.
#[derive(Clone, Copy)]
pub struct Addressed {
    pub fd: RawFd,
    pub address: u64,
    pub length: usize,
}

impl Call {
    /// Whether it can change what other calls' paths mean. Binding counts, since it goes by a path
    /// and by the keeper's one working directory.
    pub fn moves_names(&self) -> bool {
        matches!(self, Self::Rename { .. } | Self::Bind(_))
    }
}

impl Change {
    /// In `chown`, this id means "as it is".
    pub const SAME_ID: u32 = u32::MAX;
}

impl At {
    /// Such a path means the directory that a link leads to, and not the link.
    pub fn ends_in_slash(&self) -> bool {
        matches!(self, Self::Path(_, path) if path.ends_with(b"/"))
    }
}
