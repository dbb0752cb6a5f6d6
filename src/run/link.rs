//! The supervisor's hold on the keeper: starting it, talking to it, and standing in for it
//! if it dies.

use std::collections::BTreeSet;
use std::ffi::CStr;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;

use nix::spawn::{PosixSpawnAttr, PosixSpawnFileActions, posix_spawn};
use nix::unistd::Pid;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};

use crate::error::{Context, Result};
use crate::plan::Launch;
use crate::receipt::Exit;
use crate::sandbox::protocol::{self, Assignment, Cause, Go, Outcome, Report};
use crate::sandbox::{keeper, tree};
use crate::session::RunDir;
use crate::text;
use stockade_keeper::sys::{fd, lock, process};

pub struct Link {
    pub keeper: Pid,
    socket: Lines<BufReader<tokio::net::UnixStream>>,
    /// Children that came with the process, from a shell that replaced itself with stockade.
    inherited: BTreeSet<Pid>,
}

/// A keeper that has no plan yet.
struct Idle {
    keeper: Pid,
    socket: UnixStream,
    inherited: BTreeSet<Pid>,
}

static SPARE: Mutex<Option<Idle>> = Mutex::new(None);

/// Holds a keeper ready for the first run, and ends it if there was none.
pub struct Spare(());

impl Spare {
    /// Forking saves loading the program again. Call this before the process has read its
    /// arguments or its environment, so that the keeper has no copy of a secret.
    pub fn fork() -> Self {
        let inherited = tree::children().collect();
        let forked = process::fork_helper(protocol::KEEPER, || drop(keeper::main()));
        *lock(&SPARE) = forked.ok().map(|(keeper, socket)| Idle { keeper, socket, inherited });
        Self(())
    }
}

impl Drop for Spare {
    fn drop(&mut self) {
        lock(&SPARE).take().into_iter().for_each(Idle::dismiss);
    }
}

impl Idle {
    /// Starts the keeper as a new program, which shares no thread, lock or secret with this one.
    fn execute(stdin: Option<BorrowedFd>) -> io::Result<Self> {
        let inherited = tree::children().collect();
        let (socket, theirs) = UnixStream::pair()?;
        let mut actions = PosixSpawnFileActions::init()?;
        stdin.map(|stdin| actions.add_dup2(stdin.as_raw_fd(), 0)).transpose()?;
        actions.add_dup2(theirs.as_raw_fd(), fd::INHERITED)?;
        let (argv, env): (_, [&CStr; 0]) = ([protocol::KEEPER], []);
        let keeper =
            posix_spawn("/proc/self/exe", &actions, &PosixSpawnAttr::init()?, &argv, &env)?;
        Ok(Self { keeper, socket, inherited })
    }

    fn dismiss(self) {
        drop(self.socket);
        let _ = process::wait(Some(self.keeper), 0);
    }
}

impl Link {
    /// `stdin` is what the agent gets in place of this process's.
    pub fn spawn(stdin: Option<BorrowedFd>) -> Result<Self> {
        nix::sys::prctl::set_child_subreaper(true).step("become a subreaper")?;
        let spawn = || -> io::Result<Self> {
            let Idle { keeper, socket, inherited } = match (lock(&SPARE).take(), stdin) {
                (Some(spare), None) => spare,
                (spare, _) => {
                    spare.into_iter().for_each(Idle::dismiss);
                    Idle::execute(stdin)?
                }
            };
            socket.set_nonblocking(true)?;
            let socket = BufReader::new(tokio::net::UnixStream::from_std(socket)?).lines();
            Ok(Self { keeper, socket, inherited })
        };
        spawn().step("start the keeper")
    }

    /// Hands over the plan, for the keeper to build the sandbox.
    pub async fn assign(&mut self, launch: &Launch, run: &RunDir) {
        let (launch, stop_fifo, journal) = (launch.clone(), run.keeper(), run.journal());
        self.send(&Assignment { launch, stop_fifo, journal }).await;
    }

    /// Lets the command run, and returns its pid once it does, or 0 if that is not known.
    pub async fn start(&mut self, run: &RunDir, mut warn: impl FnMut(String)) -> Result<i32> {
        self.send(&Go).await;
        loop {
            match self.receive().await {
                Some(Report::Warning(warning)) => warn(warning),
                Some(Report::Started(agent)) => return Ok(agent),
                Some(Report::Failed(error)) => return Err(error),
                // The agent may have run, so it is owed a receipt. The watch finds the keeper gone.
                None if run.journal().exists() => return Ok(0),
                _ => {
                    self.take_over();
                    return Err(io::Error::other("the keeper died")).step("start the agent");
                }
            }
        }
    }

    /// A keeper that is gone shows as the end of [`Self::receive`], so a failure here needs no handling.
    pub async fn send(&mut self, message: &impl serde::Serialize) {
        let mut line = Vec::new();
        if protocol::send(&mut line, message).is_ok() {
            let _ = self.socket.get_mut().write_all(&line).await;
        }
    }

    pub async fn receive(&mut self) -> Option<Report> {
        serde_json::from_str(&self.socket.next_line().await.ok()??).ok()
    }

    /// Kills the keeper, if need be, and the tree that this process then inherits.
    pub fn take_over(&self) -> Outcome {
        let mut killed = 0u64;
        tree::kill_all(&self.inherited, |_, _| killed += 1);
        Outcome {
            exit: Exit { code: None, signal: Some(libc::SIGKILL) },
            cause: Some(Cause::KeeperLost),
            processes_ended: Some(killed.saturating_sub(2)),
            at: text::now(),
        }
    }
}

impl Drop for Link {
    /// The keeper exits when the socket closes. Waiting for it means that nothing outlives stockade.
    fn drop(&mut self) {
        let socket = self.socket.get_ref().get_ref().as_raw_fd();
        let _ = nix::sys::socket::shutdown(socket, nix::sys::socket::Shutdown::Both);
        let _ = process::wait(Some(self.keeper), 0);
    }
}
