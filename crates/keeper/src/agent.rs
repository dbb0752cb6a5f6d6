//! The agent before it is the command: a fork of the keeper that confines itself further, waits
//! for the word, and executes.

use std::convert::Infallible;
use std::io::{BufReader, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{self, Pid};

use crate::confine::landlock::Layer;
use crate::failure::{During, Failure, Result, Step};
use crate::protocol::{self, Assignment, Command};
use crate::sys::notify::Listener;
use crate::sys::{fd, process, security, signals};

/// The keeper's hold on an agent that has not executed its command yet.
///
/// The agent sends one message of descriptors, with its seccomp listener if it has one. If any step
/// fails it sends a [`Failure`]. The socket closes when the command is executed.
pub struct Starting {
    pub pid: Pid,
    socket: UnixStream,
}

impl Starting {
    /// `layer` is `None` for an unconfined run.
    pub fn fork(assignment: &Assignment, layer: Option<Layer>, fds: Vec<OwnedFd>) -> Result<Self> {
        let (ours, mut theirs) = UnixStream::pair().during("create a socket pair")?;
        let child = move || {
            let Err(failure) = become_command(assignment, layer, &fds, &mut theirs);
            let _ = protocol::send(&theirs, &failure);
        };
        Ok(Self { pid: process::fork(child).during("fork the agent")?, socket: ours })
    }

    /// Waits until the agent is confined. Fails with the agent's reason if it could not be.
    pub fn take_listener(&self) -> Result<Listener> {
        let received = fd::receive(&self.socket).during("receive the seccomp listener")?;
        match received.into_iter().next() {
            Some(listener) => Ok(Listener::adopt(listener)),
            None => self.outcome().and(Err(Errno::EPIPE).during("receive the seccomp listener")),
        }
    }

    /// For a run with no broker, where the agent has no listener to send.
    pub fn skip_listener(&self) -> Result<()> {
        fd::receive(&self.socket).map(drop).during("wait for the agent")
    }

    /// Lets the agent execute its command, and returns its pid once it has.
    pub fn execute(self) -> Result<Pid> {
        // If the agent has failed already, its outcome says why.
        let _ = (&self.socket).write_all(&[0]);
        self.outcome().map(|()| self.pid)
    }

    fn outcome(&self) -> Result<()> {
        match protocol::receive::<Failure>(&mut BufReader::new(&self.socket)) {
            Ok(failure) => Err(failure),
            Err(_) => Ok(()),
        }
    }
}

fn become_command(
    assignment: &Assignment,
    layer: Option<Layer>,
    named: &[OwnedFd],
    keeper: &mut UnixStream,
) -> Result<Infallible> {
    let confined = confine(assignment, layer);
    let listener = confined.iter().flatten().map(|listener| listener.as_fd().as_raw_fd());
    fd::send(keeper, &listener.collect::<Vec<_>>()).during("hand over the seccomp listener")?;
    // Whoever holds the listener can approve calls, so the command must not inherit it.
    drop(confined?);

    keeper.read_exact(&mut [0]).during("wait for the keeper")?;
    // Rust's runtime ignores this signal, and the keeper blocks them all.
    signals::restore_default(Signal::SIGPIPE).during("restore SIGPIPE")?;
    SigSet::empty().thread_set_mask().during("unblock signals")?;
    fd::renumber(named, &assignment.command.descriptors, keeper).during("pass descriptors on")?;
    execute(&assignment.command)
}

/// Returns the filter's listener, if the run has a broker.
fn confine(assignment: &Assignment, layer: Option<Layer>) -> Result<Option<Listener>> {
    prctl::set_pdeathsig(Signal::SIGKILL).during("tie the agent to the keeper")?;
    let Some(layer) = layer else { return Ok(None) };
    // The filter disables Landlock, so it comes second.
    layer.enforce("enforce the agent's Landlock rules")?;
    if assignment.brokering.is_some() {
        return Listener::install(&assignment.filter).map(Some).during(Step::InstallListener);
    }
    security::install_filter(&assignment.filter, 0).during("install the seccomp filter")?;
    Ok(None)
}

fn execute(Command { program, argv, env, .. }: &Command) -> Result<Infallible> {
    let Err(mut errno) = unistd::execve(program, argv, env);
    if errno == Errno::ENOEXEC {
        // As shells do, take a file with no `#!` line for a script.
        let shell = [&[c"sh".to_owned(), program.clone()], &argv[1..]].concat();
        Err(errno) = unistd::execve(c"/bin/sh", &shell, env);
    }
    Err(errno).during(Step::Execute)
}
