//! What the supervisor and the keeper say to each other: JSON Lines on a socket pair.
//!
//! The supervisor first passes five descriptors: the agent's standard streams, a socket for
//! [`Question`]s and one for [`Notice`]s. An [`Assignment`], any [`Stocked`]s and a [`Go`] follow,
//! and then [`Order`]s. The keeper answers with [`Report`]s.

use std::ffi::CString;
use std::io::{self, BufRead, Write};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use nix::errno::Errno;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::failure::Failure;
use crate::os_text;
use crate::rules::Rules;
use crate::rules::hosts::Fence;
use crate::sys::security::Instruction;

/// How long a tree that is told to end has before it is killed.
pub const GRACE: Duration = Duration::from_secs(3);

/// How git names a file that it is still writing.
pub const PASSING: &[u8] = b"tmp_";
/// The supervisor knows a file up to this size by its content, so new times are no news of it.
pub const MAX_SMALL: u64 = 4 << 20;

/// Everything that the keeper knows of a run.
#[derive(Serialize, Deserialize)]
pub struct Assignment {
    pub command: Command,
    /// Whom to become, if not the caller.
    pub user: Option<User>,
    pub rules: Rules,
    /// `None` for an unconfined run.
    pub landlock: Option<Landlock>,
    /// The agent's seccomp filter. A confined run does not start with an empty one.
    pub filter: Vec<Instruction>,
    /// `None` unless the enforcement is `full`.
    pub brokering: Option<Brokering>,
    pub timeout_ms: Option<u64>,
    /// A byte written here ends the run.
    #[serde(with = "os_text")]
    pub stop_fifo: PathBuf,
    #[serde(with = "os_text")]
    pub journal: PathBuf,
    pub journal_limit: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Command {
    #[serde(with = "os_text")]
    pub workspace: PathBuf,
    pub program: CString,
    pub argv: Vec<CString>,
    /// Each is `NAME=value`.
    pub env: Vec<CString>,
    /// The numbers of the caller's descriptors that the arguments name, in the order they are sent.
    pub descriptors: Vec<i32>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
}

/// What the kernel's Landlock was found to offer. All of it is then required.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Landlock {
    pub abi: u32,
    /// Whether signals and abstract sockets can be scoped.
    pub has_scopes: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Brokering {
    /// `None` if the network is open.
    pub fence: Option<Fence>,
    /// For the tracer: the calls that the filter may send to the broker.
    pub traps: Vec<Trap>,
    /// If refused reads are traced: the calls that would be sent anyway. The rest are only watched.
    pub judged: Option<Vec<Trap>>,
}

/// The calls with this number in which one argument, under a mask, has this value.
#[derive(Serialize, Deserialize)]
pub struct Trap {
    pub call: libc::c_long,
    pub argument: usize,
    pub mask: i32,
    pub value: i32,
}

/// The next of the rules' directories of spares has been filled.
#[derive(Serialize, Deserialize)]
pub struct Stocked {}

/// Follows the assignment once the run is on record. Until then the command is not executed.
#[derive(Serialize, Deserialize)]
pub struct Go;

#[derive(Serialize, Deserialize)]
pub enum Order {
    End(Cause),
    /// Pass this signal to the agent.
    Signal(i32),
    /// Answer with [`Report::StillStopped`] if the agent is.
    ConfirmStop,
    /// Continue the agent if it is stopped.
    Continue,
    /// Judge by these from now on, and answer with [`Report::Widened`].
    Widen(Box<Terms>),
    /// Answer with [`Report::Refused`].
    TellRefusals,
}

/// All that the broker judges by.
#[derive(Serialize, Deserialize)]
pub struct Terms {
    pub rules: Rules,
    /// `None` if the network is open.
    pub fence: Option<Fence>,
}

#[derive(Serialize, Deserialize)]
pub enum Report {
    /// File permissions keep the agent's user from writing a grant.
    Unwritable {
        #[serde(with = "os_text")]
        path: PathBuf,
        errno: i32,
    },
    /// This host refuses `ptrace`, so a signal can make a brokered call fail with `EINTR`.
    Untraced {
        errno: i32,
    },
    /// The agent has this pid, and waits for the [`Go`].
    Forked(i32),
    Started,
    Failed(Failure),
    /// The agent was stopped. By the time that this is read, it may have been continued.
    Stopped,
    /// The agent is stopped, by this signal.
    StillStopped(i32),
    Widened,
    /// Those since this was last sent.
    Refused(Vec<Refusal>),
    Ended(Outcome),
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Refusal(pub Operation, #[serde(with = "os_text")] pub PathBuf);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    Read,
    Write,
    Delete,
    Rename,
    Metadata,
    Connect,
    Network,
    Process,
    Ipc,
    Credential,
    Unknown,
}

#[derive(Serialize, Deserialize)]
pub enum Question {
    /// Something in this directory is about to change for the first time. The reply is a [`Wanted`].
    Directory(#[serde(with = "os_text")] PathBuf),
    /// The rules let this thread do this. The reply is a [`Verdict`], and until it comes the run
    /// changes no other name.
    Check {
        caller: Caller,
        #[serde(with = "os_text")]
        path: PathBuf,
        act: Act,
    },
    /// The run wants this name in /tmp. The reply is the number of its inode, or `None` to refuse.
    Claim(#[serde(with = "os_text")] PathBuf, Claim),
}

/// What the supervisor needs in order to save the versions of a file.
#[derive(Serialize, Deserialize)]
pub enum Notice {
    /// A call is about to change this path.
    Before {
        call: u64,
        #[serde(with = "os_text")]
        path: PathBuf,
        intent: Intent,
        /// Whether a directory is there, or else is about to be.
        is_dir: bool,
        standing: Standing,
    },
    /// The call has been performed, or has failed.
    Done { call: u64 },
}

/// Whether a change could destroy something that is not saved.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Standing {
    /// It could, so the call waits for a `Result<(), i32>` on the pipe that comes with the notice.
    Waits,
    /// Nothing is there, and the run has not touched the path.
    New,
    /// It sets the attributes of a new file that is still open for writing, so its edit is open too.
    BeingMade,
}

/// What is about to be done at a path.
#[derive(Clone, Copy, Debug, PartialEq, Hash, Serialize, Deserialize)]
pub enum Intent {
    /// The file is opened for writing, and may be made for that.
    Write,
    /// Its mode, owner, times or extended attributes change.
    Attributes,
    /// The name is made, removed or given to another file.
    Replace,
    /// The name is given to a directory.
    NameDirectory,
    /// The file lives on under another name.
    Move,
    /// This is either name of a new hard link.
    Link,
}

/// What a name is wanted for. The supervisor itself puts a file, a directory or a FIFO there.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Claim {
    /// With the flags of its `open`.
    File(i32),
    /// Anything else that has no content yet, by the bits that give its type.
    Node(u32),
    /// The keeper has bound the socket that it asked for, and wants its number.
    Bound,
    /// The keeper will link or move what has this name, which is the run's.
    Existing(#[serde(with = "os_text")] PathBuf),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Caller {
    pub thread: i32,
    /// Whether one of its recent calls was.
    pub was_refused: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Act {
    /// Make a regular file, and open it.
    Create,
    /// Open an existing file for writing, or change its length.
    Open {
        empties: bool,
    },
    /// Add this to what has been written since the verdict [`Verdict::Stage`].
    Write(Vec<u8>),
    ChangeAttributes,
    MakeDirectory,
    /// Make a FIFO, a socket or an empty file.
    MakeNode,
    Symlink(Vec<u8>),
    /// Give the file this name too.
    Link(#[serde(with = "os_text")] PathBuf),
    Move(#[serde(with = "os_text")] PathBuf),
    Remove,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Verdict {
    Allow,
    /// Open the file for reading alone, and pass each write on.
    Stage,
    /// Let the call succeed and change nothing. An open gets a file that has no name.
    Drop,
    /// Because of this path.
    Refuse(#[serde(with = "os_text")] PathBuf),
}

#[derive(Serialize, Deserialize)]
pub struct Answer<T> {
    /// Or the errno with which the change is to fail.
    pub reply: Result<T, i32>,
    /// These paths are watched from now on.
    #[serde(with = "os_text")]
    pub watch: Vec<PathBuf>,
}

/// Which of a directory's files have their originals saved. `Nothing` also holds for
/// the directories beneath, unless one of them is the workspace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Wanted {
    All,
    /// All whose names do not start with [`PASSING`].
    Lasting,
    Nothing,
}

/// Why a tree was ended, other than by the agent's exit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Timeout,
    IdleTimeout,
    NoSession,
    Budget,
    JournalFull,
    Memory,
    Processes,
    Signal(i32),
    Stop,
    SupervisorLost,
    KeeperLost,
}

/// The agent's exit code, or the signal that ended it. It has neither if its end was not seen.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct ExitStatus {
    pub code: Option<i32>,
    pub signal: Option<i32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outcome {
    pub exit: ExitStatus,
    pub cause: Option<Cause>,
    pub processes_ended: Option<u64>,
    /// Of the processes that were waited for: their time in all, and the most that one had resident.
    pub cpu_us: Option<i64>,
    pub max_rss_kib: Option<i64>,
    pub at: String,
}

/// The current time as messages give it: RFC 3339, in UTC, with milliseconds.
pub(crate) fn now() -> String {
    humantime::format_rfc3339_millis(SystemTime::now()).to_string()
}

pub fn send(mut to: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    to.write_all(&line)
}

/// Fails with `EPIPE` if the other end is gone.
pub fn receive<T: DeserializeOwned>(from: &mut impl BufRead) -> io::Result<T> {
    let mut line = Vec::new();
    if from.read_until(b'\n', &mut line)? == 0 {
        return Err(Errno::EPIPE.into());
    }
    Ok(serde_json::from_slice(&line)?)
}
