//! A supervisor that another process drives. It reads one [`Order`] from the socket that is its
//! standard input and answers there. Further bytes stop or pause the run, and the socket's end
//! kills it.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Sender};

use nix::sys::signal::{Signal, kill};
use nix::unistd;
use serde_json::Value;
use tempfile::{NamedTempFile, TempPath};

use super::order::{JobEvent, Order, Ticket, request};
use super::output_file::{self, OutputFile, write_refusal};
use super::receipt_dir::ReceiptSlot;
use super::rpc;
use super::spec::{Files, Spec};
use crate::error::{Context, Error, Result};
use crate::plan::host::Host;
use crate::run::{Finished, Pause, SessionChoice, Started, recover};
use crate::session::state::State;
use crate::session::{RunDir, stored};
use stockade_keeper::protocol::{receive, send};

/// Call this before the keeper is forked, which passes the session and the signals on to the agent.
pub fn leave_caller() -> Result<()> {
    // The run is no part of the caller's terminal, whose signals reach it through the caller.
    let _ = (unistd::setsid(), nix::sys::prctl::set_name(c"stockade"));
    // This is how the run is stopped, so it must work although the caller ignores it.
    stockade_keeper::sys::signals::restore_default(Signal::SIGTERM).step("restore SIGTERM")
}

/// The order is refused unless the diagnostic log started, or was not asked for.
pub fn main(host: &Host, log_started: Result<()>) -> Result<()> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned().step("take the order")?);
    let mut orders = BufReader::new(socket.try_clone().step("take the order")?);
    let event = receive(&mut orders).step("take the order").and_then(|order| {
        log_started
            .and_then(|()| carry_out(&order, orders, &socket, host))
            .map_err(|error| refuse(error, &order, host))
    });
    let event = event.unwrap_or_else(JobEvent::Failed);
    send(&socket, &event).step("report the run")
}

/// An order that is held to a ceiling may name no file.
fn refuse(error: Error, order: &Order, host: &Host) -> Error {
    let file = match order.spec.get("receipt").and_then(Value::as_str) {
        Some(path) if order.ceiling.is_none() => {
            OutputFile::claim("receipt", path.as_ref(), &host.cwd, host).ok()
        }
        _ => None,
    };
    write_refusal(output_file::without_secrets(error, &order.spec.clone().into()), file)
}

/// The agent's standard output or standard error.
struct Stream {
    name: &'static str,
    file: File,
    location: Location,
}

enum Location {
    Named(PathBuf),
    /// It is kept with the run, whose directory is not there yet.
    Temporary(TempPath),
}

impl Stream {
    fn open(
        name: &'static str,
        named: Option<&Path>,
        workspace: &Path,
        host: &Host,
    ) -> Result<Self> {
        if let Some(path) = named {
            let file = OutputFile::claim(name, path, workspace, host)?.write("")?;
            return Ok(Self { name, file, location: Location::Named(host.cwd.join(path)) });
        }
        stored::make_dirs(&host.state_dir)?;
        let temporary =
            NamedTempFile::new_in(&host.state_dir).store("write in", &host.state_dir)?;
        let (file, path) = temporary.into_parts();
        Ok(Self { name, file, location: Location::Temporary(path) })
    }

    /// Returns where the stream stays, which is empty if it could not be kept.
    fn place_in(self, run: &RunDir) -> PathBuf {
        match self.location {
            Location::Named(path) => path,
            Location::Temporary(temporary) => {
                let path = run.path.join(self.name);
                if temporary.persist(&path).is_ok() { path } else { PathBuf::new() }
            }
        }
    }
}

/// Opens standard output and standard error, which share one descriptor if they name one file.
fn open_streams(files: &Files, workspace: &Path, host: &Host) -> Result<(Stream, Stream)> {
    let stdout = Stream::open("stdout", files.stdout.as_deref(), workspace, host)?;
    let real = |path: &PathBuf| host.cwd.join(path).canonicalize().ok();
    let stderr = match (&files.stdout, &files.stderr) {
        (Some(out), Some(err)) if out == err || (real(out).is_some() && real(out) == real(err)) => {
            let file = stdout.file.try_clone().step("share the output")?;
            Stream { name: "stderr", file, location: Location::Named(host.cwd.join(err)) }
        }
        _ => Stream::open("stderr", files.stderr.as_deref(), workspace, host)?,
    };
    Ok((stdout, stderr))
}

/// When the caller is gone, this process follows it.
fn obey(mut orders: BufReader<UnixStream>, pause: &Pause, may_seal: &Sender<()>) {
    let mut byte = [0];
    while let Ok(1) = orders.read(&mut byte) {
        match byte[0] {
            request::PAUSE => pause.begin(),
            request::CONTINUE => pause.end(),
            request::SEAL => _ = may_seal.send(()),
            _ => {
                pause.end();
                let _ = kill(unistd::getpid(), Signal::SIGTERM);
            }
        }
    }
    let _ = kill(unistd::getpid(), Signal::SIGKILL);
}

/// An error means that the agent did not start.
fn carry_out(
    order: &Order,
    orders: BufReader<UnixStream>,
    socket: &UnixStream,
    host: &Host,
) -> Result<JobEvent> {
    let (spec, state) = (Spec::parse(order, host)?, State::new(&host.state_dir));
    let choice = match order.session.clone().map(|id| state.session(id)) {
        Some(session) => {
            recover::lock(&session, &state).map(|lock| SessionChoice::Within(session, lock))?
        }
        None => SessionChoice::New,
    };
    let mut job = spec.prepare(choice, host)?;
    let workspace = job.plan.launch.workspace.clone();
    let events = match &spec.files.events {
        Some(path) => Some(OutputFile::claim("events", path, &workspace, host)?.write("")?),
        None => None,
    };
    let receipt_file = match &spec.files.receipt {
        Some(path) => Some(OutputFile::claim("receipt", path, &workspace, host)?),
        None => None,
    };
    let signature_file = match &receipt_file {
        Some(file) if job.signs() => file.claim_signature(&workspace, host)?,
        _ => None,
    };
    let slot = ReceiptSlot::claim(&job, host)?;
    let (stdout, stderr) = open_streams(&spec.files, &workspace, host)?;
    redirect(&spec.stdin, &stdout.file, &stderr.file).step("set up the standard streams")?;

    let (may_seal, told_to_seal) = mpsc::channel();
    if order.waits_before_receipt {
        let socket = socket.try_clone().step("take the order")?;
        job.before_receipt = Some(Box::new(move || {
            if send(&socket, &JobEvent::Over).is_ok() {
                let _ = told_to_seal.recv();
            }
        }));
    }
    let warnings = job.plan.warnings.clone();
    let on_start = |started: Started| {
        let ticket = Ticket {
            session: started.session.id.clone(),
            run: started.run.number,
            stdout: stdout.place_in(&started.run),
            stderr: stderr.place_in(&started.run),
            events: started.run.events(),
            warnings,
        };
        let _ = send(socket, &JobEvent::Started(ticket));
        let pause = started.pause.clone();
        rpc::serve_run(started, host);
        std::thread::spawn(move || obey(orders, &pause, &may_seal));
    };
    let Finished { receipt, exit_code, sealed, .. } = job.run(host, events, &|_| (), on_start)?;
    // The streams are sealed, so this process may add nothing to them.
    let _ = File::create("/dev/null").map(unistd::dup2_stderr);
    let receipt = serde_json::to_value(stored::stamp(&receipt)).step("write the receipt")?;
    let in_dir = slot.map_or(Ok(()), |slot| slot.hand_over(&sealed));
    let handed = output_file::hand_over(sealed, receipt_file, signature_file).and(in_dir);
    Ok(handed.map_or_else(JobEvent::Failed, |()| JobEvent::Ended { exit_code, receipt }))
}

fn redirect(input: &str, stdout: &File, stderr: &File) -> io::Result<()> {
    let mut stdin = if input.is_empty() { File::open("/dev/null")? } else { tempfile::tempfile()? };
    stdin.write_all(input.as_bytes()).and_then(|()| stdin.rewind())?;
    Ok(unistd::dup2_stdin(stdin)
        .and(unistd::dup2_stdout(stdout))
        .and(unistd::dup2_stderr(stderr))?)
}
