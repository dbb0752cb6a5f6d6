//! The keeper: one process per run, between the supervisor and the agent.
//! It is the subreaper of the agent's tree, and ends that tree whatever becomes of the supervisor.

use std::collections::BTreeSet;
use std::fs::{File, OpenOptions};
use std::io::{BufReader, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{self, AccessFlags, Pid};

use super::broker::Broker;
use super::journal::Journal;
use super::landlock::Layers;
use super::originals::Originals;
use super::protocol::{self, Assignment, Cause, GRACE, Go, Order, Outcome, Report};
use super::{agent, privileges, tree};
use crate::contract::Source;
use crate::error::{Code, Context, Result};
use crate::plan::Launch;
use crate::plan::enforcement::Mode;
use crate::receipt::Exit;
use crate::text;
use stockade_keeper::sys::process::{self, Change};
use stockade_keeper::sys::{self, fd};

/// How long the processes that outlive the agent get. They hold the caller's pipes meanwhile.
const LEFTOVER_GRACE: Duration = Duration::from_millis(250);

struct Keeper {
    supervisor: BufReader<UnixStream>,
    signals: SignalFd,
    stop_fifo: File,
    journal: Arc<Journal>,
    broker: Option<Arc<Broker>>,
    parent: Pid,
    agent: Pid,
    exit: Option<Exit>,
    timeout_at: Option<Instant>,
    /// Set once the tree is being ended.
    kill_at: Option<Instant>,
    cause: Option<Cause>,
    signalled: BTreeSet<Pid>,
}

pub fn main() -> std::io::Result<()> {
    let socket = UnixStream::from(fd::take_inherited()?);
    SigSet::all().thread_block()?;
    prctl::set_name(protocol::KEEPER)?;
    process::restore_default(Signal::SIGCHLD)?;
    match Keeper::start(BufReader::new(socket.try_clone()?)) {
        Ok(keeper) => keeper.keep(),
        Err(error) => {
            tree::kill_all(&BTreeSet::new(), |_, _| ());
            protocol::send(&socket, &Report::Failed(error))
        }
    }
}

impl Keeper {
    /// The launch. Each step gives something up, so their order matters.
    fn start(mut supervisor: BufReader<UnixStream>) -> Result<Self> {
        // The terminal's signals reach the keeper only until it has forked the agent, who would miss them.
        let typed = [Signal::SIGINT, Signal::SIGQUIT].into_iter();
        let typed = typed.filter(|&signal| !process::is_ignored(signal));
        let watched = typed.chain([Signal::SIGCHLD, Signal::SIGTERM]).collect();
        let signals =
            SignalFd::with_flags(&watched, SfdFlags::SFD_CLOEXEC).step("create a signalfd")?;
        prctl::set_child_subreaper(true).step("become a subreaper")?;
        privileges::drop_bounding_set()?;

        let parent = unistd::getppid();
        let Assignment { launch, stop_fifo, journal } =
            protocol::receive(&mut supervisor).step("receive the plan")?;
        let open =
            |path, options: &mut OpenOptions| options.mode(0o600).open(path).store("open", path);
        let stop_fifo = open(&stop_fifo, OpenOptions::new().read(true).write(true))?;
        let run = journal.parent().unwrap_or(&journal);
        let originals =
            (launch.enforcement.mode == Mode::Full).then(|| Originals::new(run, &launch));
        let originals = originals.transpose().store("write in", run)?;
        let journal = open(&journal, OpenOptions::new().create(true).append(true))?;
        let journal = Arc::new(Journal::new(journal, originals));

        // The grants are opened while root can still reach them all.
        let layers =
            launch.enforcement.landlock_abi.map(|abi| Layers::build(&launch, abi)).transpose()?;
        launch.user.map(privileges::switch_to).transpose()?;
        privileges::drop_capabilities()?;
        for warning in check_access(&launch)? {
            let _ = protocol::send(supervisor.get_ref(), &Report::Warning(warning));
        }
        // The keeper's layer comes before the fork. That makes the agent's a child of it, without
        // which the broker could not read the agent's memory.
        let (own_layer, agent_layer) = layers.map(|layers| (layers.keeper, layers.agent)).unzip();
        own_layer
            .map(|layer| layer.enforce())
            .transpose()
            .step("enforce the keeper's Landlock rules")?;
        let go =
            || protocol::receive::<Go>(&mut supervisor).step("wait for the supervisor").map(drop);
        let (agent, broker) = agent::start(&launch, agent_layer, &journal, go)?;
        let timeout_at = launch.timeout_ms.map(|ms| Instant::now() + Duration::from_millis(ms));

        // The caller's pipes must close when the agent's tree and the supervisor are gone.
        let null =
            File::options().read(true).write(true).open("/dev/null").step("open /dev/null")?;
        let released = unistd::dup2_stdin(&null)
            .and(unistd::dup2_stdout(&null))
            .and(unistd::dup2_stderr(&null));
        released.step("release the standard streams")?;
        let _ = protocol::send(supervisor.get_ref(), &Report::Started(agent.as_raw()));
        let signalled = BTreeSet::new();
        Ok(Self {
            supervisor,
            signals,
            stop_fifo,
            journal,
            broker,
            parent,
            agent,
            exit: None,
            timeout_at,
            kill_at: None,
            cause: None,
            signalled,
        })
    }

    fn keep(mut self) -> std::io::Result<()> {
        while tree::has_children() && self.kill_at.is_none_or(|at| Instant::now() < at) {
            if self.step().is_err() {
                self.cause = Some(Cause::SupervisorLost);
                break;
            }
        }
        tree::kill_all(&BTreeSet::new(), |pid, change| {
            self.signalled.insert(pid);
            self.exit = self.exit.or(exit_of(change).filter(|_| pid == self.agent));
        });
        // A dying supervisor's gateway can close, and so fail the agent, before its socket here does.
        let has_failed = self.cause.is_none() && self.exit.is_some_and(|exit| exit.code != Some(0));
        if has_failed && (unistd::getppid() != self.parent || tree::is_exiting(self.parent)) {
            self.cause = Some(Cause::SupervisorLost);
        }
        self.signalled.remove(&self.agent);
        let processes_ended = Some(self.signalled.len() as u64);
        let outcome = Outcome {
            exit: self.exit.unwrap_or_default(),
            cause: self.cause,
            processes_ended,
            at: text::now(),
        };
        self.broker.inspect(|broker| broker.halt());
        // The outcome is journalled too, for when the supervisor does not live to write the receipt.
        self.journal.close(&outcome);
        protocol::send(self.supervisor.get_ref(), &Report::Ended(outcome))?;
        // A supervisor that is suspended has a receipt to write.
        Ok(kill(unistd::getppid(), Signal::SIGCONT)?)
    }

    /// Waits for one thing to happen. An error means that the supervisor is gone.
    fn step(&mut self) -> std::io::Result<()> {
        let deadline = self.kill_at.or(self.timeout_at);
        let wait = deadline
            .map(|at| at.saturating_duration_since(Instant::now()) + Duration::from_millis(1));
        let wait =
            wait.map_or(PollTimeout::NONE, |wait| wait.try_into().unwrap_or(PollTimeout::MAX));
        let sources =
            [self.supervisor.get_ref().as_fd(), self.signals.as_fd(), self.stop_fifo.as_fd()];
        let mut fds = sources.map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let buffered = !self.supervisor.buffer().is_empty();
        sys::retry(|| poll(&mut fds, if buffered { PollTimeout::ZERO } else { wait }))?;
        let [ordered, signalled, stopped] = fds.map(|fd| fd.any().unwrap_or(true));

        if ordered || buffered {
            match protocol::receive(&mut self.supervisor)? {
                Order::End(cause) => self.end(Some(cause), GRACE),
                Order::Signal(number) if self.exit.is_none() => {
                    let _ = kill(self.agent, Signal::try_from(number).ok());
                }
                Order::Signal(_) => {}
            }
        }
        if signalled
            && let Some(info) = self.signals.read_signal()?
            && info.ssi_signo != libc::SIGCHLD as u32
        {
            self.end(Some(Cause::Signal(info.ssi_signo as i32)), GRACE);
        }
        if stopped && self.stop_fifo.read(&mut [0; 64]).is_ok() {
            self.end(Some(Cause::Stop), GRACE);
        }
        self.reap()?;
        if self.exit.is_some() {
            self.end(None, LEFTOVER_GRACE);
        } else if self.timeout_at.is_some_and(|at| at <= Instant::now()) {
            self.end(Some(Cause::Timeout), GRACE);
        }
        if self.kill_at.is_some() {
            self.ask_to_exit();
        }
        Ok(())
    }

    fn reap(&mut self) -> std::io::Result<()> {
        // Bounded, so that a storm of exits cannot keep the keeper from its deadlines.
        for _ in 0..1024 {
            let Ok(Some((pid, change))) = process::wait(None, libc::WNOHANG | libc::WUNTRACED)
            else {
                return Ok(());
            };
            match change {
                _ if pid != self.agent || self.exit.is_some() => {}
                Change::Stopped(_) if self.kill_at.is_some() => {}
                Change::Stopped(signal) => {
                    protocol::send(self.supervisor.get_ref(), &Report::Stopped(signal))?
                }
                _ => self.exit = exit_of(change),
            }
        }
        Ok(kill(unistd::getpid(), Signal::SIGCHLD)?)
    }

    /// Starts ending the tree. The first cause stands.
    fn end(&mut self, cause: Option<Cause>, grace: Duration) {
        if self.kill_at.is_none() {
            (self.cause, self.kill_at) = (cause, Some(Instant::now() + grace));
        }
    }

    fn ask_to_exit(&mut self) {
        for pid in tree::children().filter(|&pid| self.signalled.insert(pid)) {
            let signal = match self.cause {
                Some(Cause::Signal(number)) if pid == self.agent => Signal::try_from(number).ok(),
                _ => Some(Signal::SIGTERM),
            };
            // A stopped process acts on nothing until it is continued.
            let _ = kill(pid, signal).and(kill(pid, Signal::SIGCONT));
        }
    }
}

fn exit_of(change: Change) -> Option<Exit> {
    match change {
        Change::Exited(code) => Some(Exit { code: Some(code), signal: None }),
        Change::Signalled(signal) => Some(Exit { code: None, signal: Some(signal) }),
        Change::Stopped(_) => None,
    }
}

/// Enters the workspace, and checks what file permissions leave of the grants now that
/// the capabilities are gone. Returns warnings.
fn check_access(launch: &Launch) -> Result<Vec<String>> {
    let uid = unistd::geteuid();
    let as_owner = "As root, add --user with its owner's id: the agent has no capabilities.";
    unistd::chdir(&launch.workspace).map_err(|errno| {
        let what =
            format!("uid {uid} cannot enter the workspace {}: {errno}", launch.workspace.display());
        Code::InvalidArguments.error(what, format!("Check its permissions. {as_owner}"))
    })?;
    let mut warnings = Vec::new();
    for grant in launch.contract.grants.iter().filter(|grant| grant.writes()) {
        let Err(errno) = unistd::access(&grant.path, AccessFlags::W_OK) else { continue };
        let what = format!("uid {uid} cannot write {}: {errno}", grant.path.display());
        if grant.source == Source::Session {
            return Err(Code::StoreFailure
                .error(what, "Set STOCKADE_HOME to a directory that this user can reach."));
        } else if grant.source.is_explicit() && errno != nix::errno::Errno::ENOENT {
            warnings.push(format!("{what}. {as_owner}"));
        }
    }
    Ok(warnings)
}
