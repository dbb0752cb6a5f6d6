//! The supervisor's hold on the keeper: starting it, talking to it, and standing in for it
//! if it dies.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use nix::errno::Errno;
use nix::sys::wait::WaitPidFlag;
use nix::unistd::Pid;
use stockade_keeper::protocol::{self, Cause, ExitStatus, Go, Outcome, Report, Stocked};
use stockade_keeper::sys::{fd, lock, process};
use stockade_keeper::tree;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};

use super::assignment;
use super::questions::Answers;
use super::shared_tmp::Claims;
use crate::changes::ignored::Ignored;
use crate::changes::tracker::{Channel, Settings, Tracker};
use crate::checked::Checker;
use crate::error::{Context, Result};
use crate::plan::Launch;
use crate::plan::enforcement::Mode;
use crate::plan::host::Host;
use crate::session::RunDir;
use crate::text;

pub struct Link {
    pub keeper: Pid,
    socket: Lines<BufReader<tokio::net::UnixStream>>,
    /// Until the keeper has its assignment, and so something to ask about.
    questions: Option<(UnixStream, Channel)>,
    /// From then on, if the run has a broker.
    pub tracker: Option<Tracker>,
    pub checker: Option<Arc<Mutex<Checker>>>,
    /// Children that came with the process, from a shell that replaced itself with stockade.
    inherited: BTreeSet<Pid>,
}

/// A keeper that has no assignment yet.
struct IdleKeeper {
    pid: Pid,
    socket: UnixStream,
    inherited: BTreeSet<Pid>,
}

/// A process supervises at most one run. A failure to fork matters only if it comes to that.
static IDLE_KEEPER: Mutex<Option<io::Result<IdleKeeper>>> = Mutex::new(None);

/// Starts this process's keeper. Call it before the process has read its arguments or its
/// environment, so that the keeper has no copy of a secret.
pub fn fork_keeper() {
    let inherited = tree::children().collect();
    let forked = stockade_keeper::fork().map(|(pid, socket)| IdleKeeper { pid, socket, inherited });
    *lock(&IDLE_KEEPER) = Some(forked);
}

/// Ends the keeper, unless a run has taken it.
pub fn dismiss_keeper() {
    if let Some(Ok(IdleKeeper { pid, socket, .. })) = lock(&IDLE_KEEPER).take() {
        drop(socket);
        let _ = process::wait(Some(pid), WaitPidFlag::empty());
    }
}

fn registered(socket: UnixStream) -> io::Result<tokio::net::UnixStream> {
    socket.set_nonblocking(true)?;
    tokio::net::UnixStream::from_std(socket)
}

impl Link {
    /// Takes this process's keeper. The agent gets this process's standard streams as they are
    /// now, but for a `stdin` or a `stdout` that is given, and the `named` descriptors.
    pub fn open(
        stdin: Option<BorrowedFd>,
        stdout: Option<BorrowedFd>,
        named: &[RawFd],
    ) -> Result<Self> {
        nix::sys::prctl::set_child_subreaper(true).step("become a subreaper")?;
        let open = || -> io::Result<Self> {
            let idle = lock(&IDLE_KEEPER).take().ok_or(Errno::ECHILD)??;
            let (questions, keepers_end) = UnixStream::pair()?;
            let stdin = stdin.map_or(libc::STDIN_FILENO, |stdin| stdin.as_raw_fd());
            let stdout = stdout.map_or(libc::STDOUT_FILENO, |stdout| stdout.as_raw_fd());
            let notices = Channel::new()?;
            let sockets = [keepers_end.as_raw_fd(), notices.sender.as_raw_fd()];
            let passed = [&[stdin, stdout, libc::STDERR_FILENO][..], &sockets, named].concat();
            match fd::send(&idle.socket, &passed) {
                // A keeper that has failed already has left its reason on the socket.
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
                sent => sent?,
            }
            Ok(Self {
                keeper: idle.pid,
                socket: BufReader::new(registered(idle.socket)?).lines(),
                questions: Some((questions, notices)),
                tracker: None,
                checker: None,
                inherited: idle.inherited,
            })
        };
        open().step("start the keeper")
    }

    /// Hands over the plan, and makes the spares while the keeper builds the sandbox.
    pub async fn assign(
        &mut self,
        launch: &Launch,
        run: &RunDir,
        mut claims: Claims,
        host: &Host,
    ) -> Result<()> {
        let mut assignment = assignment::assignment(launch, run)?;
        assignment.rules.spares = claims.shelves();
        self.send(&assignment).await;
        claims.stock(async || self.send(&Stocked {}).await).await;
        if let Some((socket, notices)) = self.questions.take()
            && launch.enforcement.mode == Mode::Full
        {
            let Launch { workspace, contract, .. } = launch;
            let ignored = (!launch.undo_all).then(|| Ignored::reading(&run.path, workspace));
            let ignored = ignored.map(|ignored| Arc::new(Mutex::new(ignored)));
            let settings = Settings {
                run: run.path.clone(),
                workspace: workspace.clone(),
                limit: launch.undo_limit,
                ignored: ignored.clone(),
            };
            self.tracker = Some(Tracker::start(notices, settings).step("start a thread")?);
            let checker = Checker::new(contract, workspace, host, run).step("read the clock")?;
            let checker = self.checker.insert(Arc::new(Mutex::new(checker))).clone();
            let answers = Answers { socket, claims, ignored, checker };
            std::thread::Builder::new().spawn(|| answers.serve()).step("start a thread")?;
        }
        Ok(())
    }

    /// Lets the command run, and returns once it does. `before_exec` gets the agent's pid first.
    pub async fn start(
        &mut self,
        launch: &Launch,
        run: &RunDir,
        mut before_exec: Option<impl FnOnce(Pid)>,
        mut warn: impl FnMut(String),
    ) -> Result<()> {
        if before_exec.is_none() {
            self.send(&Go).await;
        }
        loop {
            match self.receive().await {
                Some(Report::Forked(agent)) => {
                    if let Some(before_exec) = before_exec.take() {
                        before_exec(Pid::from_raw(agent));
                        self.send(&Go).await;
                    }
                }
                Some(Report::Unwritable { path, errno }) => {
                    if let Some(warning) =
                        assignment::unwritable_warning(launch, &path, Errno::from_raw(errno))
                    {
                        warn(warning);
                    }
                }
                Some(Report::Untraced { errno }) => {
                    warn(assignment::untraced_warning(Errno::from_raw(errno)))
                }
                Some(Report::Started) => return Ok(()),
                Some(Report::Failed(failure)) => {
                    tracing::warn!(?failure, "the keeper could not launch the agent");
                    return Err(assignment::launch_error(launch, failure));
                }
                // The agent may have run, so it is owed a receipt. The watch finds the keeper gone.
                None if run.journal().exists() => return Ok(()),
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
        const KEEPER_AND_AGENT: u64 = 2;
        let mut killed = 0u64;
        tree::kill_all(&self.inherited, |_, _| killed += 1);
        tracing::warn!(killed, "the keeper is gone or overdue, so the supervisor ended the tree");
        Outcome {
            exit: ExitStatus { code: None, signal: Some(libc::SIGKILL) },
            cause: Some(Cause::KeeperLost),
            processes_ended: Some(killed.saturating_sub(KEEPER_AND_AGENT)),
            cpu_us: None,
            max_rss_kib: None,
            at: text::now(),
        }
    }
}

impl Drop for Link {
    /// The keeper exits when the socket closes. Waiting for it means that nothing outlives stockade.
    fn drop(&mut self) {
        let socket = self.socket.get_ref().get_ref().as_raw_fd();
        let _ = nix::sys::socket::shutdown(socket, nix::sys::socket::Shutdown::Both);
        let _ = process::wait(Some(self.keeper), WaitPidFlag::empty());
    }
}
