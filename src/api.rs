//! Confined runs from a Rust program.

use std::os::fd::AsFd;
use std::path::Path;
use std::process::Command;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde_json::Value;

use crate::error::Context;
use crate::service::order::{Order, Ticket};
use crate::service::runner::{self, Runner};
use crate::service::tail::{Lines, POLL};

/// A run that has not started.
///
/// Its supervisor is a `stockade` process of its own, so any thread may start any number of runs.
/// They end when this process does.
///
/// ```no_run
/// let running = stockade::Run::new(["claude", "-p", "fix the failing test"])
///     .option("workspace", "/srv/app")
///     .option("max_tokens", 2_000_000)
///     .start()?;
/// for event in running.events() {
///     println!("{}", event?["type"]);
/// }
/// let ended = running.wait()?;
/// println!("{}, exit {}", ended.receipt["ending"]["kind"], ended.exit_code);
/// # Ok::<(), stockade::Error>(())
/// ```
pub struct Run {
    order: Order,
    stockade: Command,
    fault: Option<&'static str>,
}

/// A run whose agent has started. Dropping it kills the run.
pub struct Running {
    runner: Runner,
    ticket: Ticket,
}

/// A run that is over.
#[derive(Debug)]
#[non_exhaustive]
pub struct Ended {
    /// What the `stockade` command would have exited with.
    pub exit_code: u8,
    /// The receipt, as `--receipt` writes it.
    pub receipt: Value,
}

/// Why stockade refused or failed.
#[derive(Debug, thiserror::Error)]
#[error("{code}: {message}")]
#[non_exhaustive]
pub struct Error {
    /// One of the documented codes, such as `invalid_write_contract`.
    pub code: String,
    /// What happened.
    pub message: String,
    /// What to do about it.
    pub remedy: String,
}

fn public(crate::error::Error { code, message, remedy }: crate::error::Error) -> Error {
    Error { code: code.to_string(), message, remedy }
}

impl Run {
    /// A run of this program and its arguments, under the default policy in the current directory.
    pub fn new(command: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let run = Self { order: Order::default(), stockade: Command::new("stockade"), fault: None };
        run.option("command", command.into_iter().map(Into::into).collect::<Vec<String>>())
    }

    /// Sets an option, by the name and in the form that a batch job has it.
    #[must_use]
    pub fn option(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.order.spec.insert(name.into(), value.into());
        self
    }

    /// Makes this the next run of a session, which continues its native session.
    #[must_use]
    pub fn in_session(mut self, id: &str) -> Self {
        match id.to_owned().try_into() {
            Ok(id) => self.order.session = Some(id),
            Err(why) => self.fault = Some(why),
        }
        self
    }

    /// Chooses the `stockade` program, and its environment and directory. The default is the one
    /// on `PATH`. It should be of this crate's version or a later one.
    #[must_use]
    pub fn through(mut self, stockade: Command) -> Self {
        self.stockade = stockade;
        self
    }

    /// Returns once the agent is running.
    pub fn start(self) -> Result<Running, Error> {
        if let Some(why) = self.fault {
            return Err(public(
                crate::error::Code::InvalidArguments.error(why, "Give the whole id."),
            ));
        }
        let (runner, ticket) = Runner::start(self.stockade, &self.order).map_err(public)?;
        Ok(Running { runner, ticket })
    }
}

impl Running {
    /// The session's id.
    pub fn session(&self) -> &str {
        self.ticket.session.as_str()
    }

    /// The file that the agent's standard output goes to.
    pub fn stdout(&self) -> &Path {
        &self.ticket.stdout
    }

    /// The file that the agent's standard error goes to.
    pub fn stderr(&self) -> &Path {
        &self.ticket.stderr
    }

    /// The run's events from its first, as `stockade logs --json --unredacted` prints them. This waits for each,
    /// and ends with the run. Reading slowly, or not at all, does not hold the run up.
    pub fn events(&self) -> impl Iterator<Item = Result<Value, Error>> + '_ {
        let mut events =
            Events { running: self, log: None, is_over: self.runner.has_unread_event() };
        std::iter::from_fn(move || events.read().map_err(public).transpose())
    }

    /// Asks the run to end, as SIGTERM would. It still gets its receipt.
    pub fn cancel(&self) {
        runner::stop(self.runner.socket());
    }

    /// Waits for the run to end.
    pub fn wait(self) -> Result<Ended, Error> {
        let runner::Ended { exit_code, receipt } = self.runner.wait().map_err(public)?;
        Ok(Ended { exit_code, receipt })
    }
}

/// Follows a run's event log.
struct Events<'a> {
    running: &'a Running,
    /// Opened at the first read, where a failure can be returned.
    log: Option<Lines>,
    /// The supervisor has given its last word, so the log is whole.
    is_over: bool,
}

impl Events<'_> {
    fn read(&mut self) -> crate::error::Result<Option<Value>> {
        let Running { runner, ticket } = self.running;
        let log = match &mut self.log {
            Some(log) => log,
            None => self.log.insert(Lines::open(&ticket.events)?),
        };
        loop {
            if let Some(line) = log.next()? {
                return serde_json::from_str(line.get()).step("read an event");
            } else if self.is_over {
                return Ok(None);
            }
            let mut socket = [PollFd::new(runner.socket().as_fd(), PollFlags::POLLIN)];
            let pause = PollTimeout::try_from(POLL).unwrap_or(PollTimeout::ZERO);
            self.is_over = poll(&mut socket, pause) == Ok(1);
        }
    }
}
