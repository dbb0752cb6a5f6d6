//! Starts runs from a process that has threads. Each run's supervisor is a process of its own,
//! since it takes over signals and children, and it dies with the process that started it.

use std::collections::BTreeMap;
use std::io::{BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::panic::AssertUnwindSafe;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Condvar, Mutex, PoisonError, RwLock};
use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;

use super::lock;
use super::order::{JobEvent, Order, Ticket, request};
use crate::error::{Code, Context, Result};
use crate::session::id::SessionId;
use stockade_keeper::protocol::{receive, send};

/// The hidden command that takes an order.
pub const COMMAND: &str = "job";

pub struct Runner {
    child: Child,
    events: BufReader<UnixStream>,
}

pub struct Ended {
    pub exit_code: u8,
    pub receipt: Value,
}

impl Runner {
    /// Returns once the agent is running. `stockade` is the program, with no arguments yet.
    pub fn start(mut stockade: Command, order: &Order) -> Result<(Self, Ticket)> {
        let (ours, theirs) = UnixStream::pair().step("create a socket pair")?;
        // If this program has closed a standard descriptor, the socket may have its number, and
        // whatever is printed there would stop the run. A duplicate never has one. The original
        // stays open until the child exists, so that nothing of the child's gets the number either.
        let socket = ours.try_clone().step("create a socket pair")?;
        stockade.arg(COMMAND).stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
        let child = spawn(stockade).step("start stockade")?;
        drop(ours);
        let _ = send(&socket, order);
        let mut runner = Self { child, events: BufReader::new(socket) };
        match runner.next()? {
            JobEvent::Started(ticket) => Ok((runner, ticket)),
            _ => Err(std::io::Error::other("it answered out of turn")).step("start stockade"),
        }
    }

    fn next(&mut self) -> Result<JobEvent> {
        let died = |_| {
            let remedy = "`stockade show` has the receipt, if the run began.";
            Code::LaunchFailed.error("the run's supervisor died", remedy)
        };
        let mut message: Value = receive(&mut self.events).map_err(died)?;
        // A later binary may give a code that this one lacks.
        if let Some(code) = message.pointer_mut("/failed/code")
            && Code::deserialize(&*code).is_err()
        {
            *code = Code::LaunchFailed.to_string().into();
        }
        match serde_json::from_value(message).step("read the supervisor's answer")? {
            JobEvent::Failed(error) => Err(error),
            event => Ok(event),
        }
    }

    pub fn socket(&self) -> &UnixStream {
        self.events.get_ref()
    }

    pub fn has_unread_event(&self) -> bool {
        !self.events.buffer().is_empty()
    }

    pub fn wait(self) -> Result<Ended> {
        self.wait_in_steps(|| ())
    }

    fn wait_in_steps(mut self, before_receipt: impl FnOnce()) -> Result<Ended> {
        let mut event = self.next()?;
        if let JobEvent::Over = event {
            before_receipt();
            ask(self.socket(), request::SEAL);
            event = self.next()?;
        }
        match event {
            JobEvent::Ended { exit_code, receipt } => Ok(Ended { exit_code, receipt }),
            _ => Err(std::io::Error::other("it answered out of turn")).step("wait for stockade"),
        }
    }
}

/// Takes `command`, to close this process's copies of what the child was given.
fn spawn(mut command: Command) -> std::io::Result<Child> {
    // Where SIGCHLD is ignored, the standard library may panic at a child that could not execute,
    // since it finds none to wait for.
    let spawned = std::panic::catch_unwind(AssertUnwindSafe(|| command.spawn()));
    spawned.unwrap_or_else(|_| Err(std::io::Error::other("it could not be executed")))
}

/// Asks a run to end. One that has ended needs no telling.
pub fn stop(socket: &UnixStream) {
    ask(socket, request::STOP);
}

fn ask(mut socket: &UnixStream, request: u8) {
    let _ = socket.write_all(&[request]);
}

impl Drop for Runner {
    fn drop(&mut self) {
        let _ = self.socket().shutdown(std::net::Shutdown::Both);
        let _ = self.child.wait();
    }
}

/// The runs that this process has going.
#[derive(Clone, Default)]
pub struct Runs {
    table: Arc<Mutex<Table>>,
    run_ended: Arc<Condvar>,
    /// Shared by the runs that are starting, which a pause would miss.
    starting: Arc<RwLock<()>>,
}

#[derive(Default)]
struct Table {
    sockets: BTreeMap<u32, UnixStream>,
    /// The session and the number of each, by the same key.
    names: BTreeMap<u32, (SessionId, u32)>,
    stopping: bool,
}

impl Runs {
    /// Runs an order to its end.
    pub fn run(&self, order: &Order, on_start: impl FnOnce(Ticket)) -> Result<Ended> {
        self.run_in_steps(order, on_start, || ())
    }

    /// As [`Self::run`], for an order that waits before its receipt.
    pub fn run_in_steps(
        &self,
        order: &Order,
        on_start: impl FnOnce(Ticket),
        before_receipt: impl FnOnce(),
    ) -> Result<Ended> {
        let starting = self.starting.read();
        let (runner, ticket) = Runner::start(Command::new("/proc/self/exe"), order)?;
        let (id, socket) = (runner.child.id(), runner.socket().try_clone().step("keep the run")?);
        {
            let mut table = lock(&self.table);
            if table.stopping {
                stop(&socket);
            }
            table.sockets.insert(id, socket);
            table.names.insert(id, (ticket.session.clone(), ticket.run));
        }
        on_start(ticket);
        drop(starting);
        let ended = runner.wait_in_steps(before_receipt);
        let mut table = lock(&self.table);
        table.sockets.remove(&id);
        table.names.remove(&id);
        self.run_ended.notify_all();
        ended
    }

    /// Starts an order, and leaves it to a thread.
    pub fn start(&self, order: Order) -> Result<Ticket> {
        let ((started, ticket), runs) = (std::sync::mpsc::channel(), self.clone());
        let run = move || {
            if let Err(error) = runs.run(&order, |ticket| _ = started.send(Ok(ticket))) {
                // Nobody listens if the run had started.
                let _ = started.send(Err(error));
            }
        };
        std::thread::Builder::new().spawn(run).step("start a thread")?;
        ticket.recv().map_err(std::io::Error::other).step("start the run")?
    }

    /// Returns once this process no longer has that run going, or after `limit`.
    pub fn await_end(&self, session: &SessionId, run: u32, limit: Duration) {
        let name = (session.clone(), run);
        let is_going = |table: &mut Table| table.names.values().any(|it| *it == name);
        drop(self.run_ended.wait_timeout_while(lock(&self.table), limit, is_going));
    }

    /// Pauses every run, and starts no other, for as long as `wait` takes.
    pub fn pause_during(&self, wait: impl FnOnce()) {
        let _none_starts = self.starting.write();
        let ask_all = |request| lock(&self.table).sockets.values().for_each(|it| ask(it, request));
        ask_all(request::PAUSE);
        wait();
        ask_all(request::CONTINUE);
    }

    pub fn is_stopping(&self) -> bool {
        lock(&self.table).stopping
    }

    /// Ends every run, and waits for their receipts.
    pub fn stop_all(&self) {
        let mut table = lock(&self.table);
        table.stopping = true;
        table.sockets.values().for_each(stop);
        drop(
            self.run_ended
                .wait_while(table, |table| !table.sockets.is_empty())
                .unwrap_or_else(PoisonError::into_inner),
        );
    }
}
