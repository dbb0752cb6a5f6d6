//! A supervisor that another process drives. It reads one [`Order`] from the socket that is its
//! standard input and answers there. A further byte stops the run, and the socket's end kills it.
//! The Rust API may drive a later binary, so these messages only ever gain fields.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use nix::sys::signal::{Signal, kill};
use nix::unistd;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tempfile::NamedTempFile;

use super::output_file::{self, OutputFile, write_refusal};
use super::rpc;
use super::spec::Spec;
use crate::error::{Context, Error, Result};
use crate::os_text;
use crate::plan::host::Host;
use crate::run::{Finished, Seat, Started, recover};
use crate::sandbox::protocol::{receive, send};
use crate::session::id::SessionId;
use crate::session::state::State;
use crate::session::stored;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Order {
    pub spec: Map<String, Value>,
    /// Without one, the run gets a new session.
    pub session: Option<SessionId>,
    /// The session's bound contract, which stands in for one in the spec.
    pub binding: Option<String>,
    /// The same, and a limit on one in the spec.
    pub ceiling: Option<String>,
    /// Files that configure other runs.
    #[serde(with = "os_text")]
    pub protect: Vec<PathBuf>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ticket {
    pub session: SessionId,
    pub run: u32,
    #[serde(with = "os_text")]
    pub stdout: PathBuf,
    #[serde(with = "os_text")]
    pub stderr: PathBuf,
    #[serde(with = "os_text")]
    pub events: PathBuf,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum News {
    Started(Ticket),
    Ended { exit_code: u8, receipt: Value },
    Failed(Error),
}

/// The order is refused unless the diagnostic log started, or was not asked for.
pub fn main(host: &Host, log_started: Result<()>) -> Result<()> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned().step("take the order")?);
    // The run is no part of the caller's terminal, whose signals reach it through the caller.
    let _ = (unistd::setsid(), nix::sys::prctl::set_name(c"stockade"));
    // This is how the run is stopped, so it must work although the caller ignores it.
    stockade_keeper::sys::process::restore_default(Signal::SIGTERM).step("restore SIGTERM")?;
    let mut orders = BufReader::new(socket.try_clone().step("take the order")?);
    let news = receive(&mut orders).step("take the order").and_then(|order| {
        log_started
            .and_then(|()| carry_out(&order, orders, &socket, host))
            .map_err(|error| refuse(error, &order, host))
    });
    let news = news.unwrap_or_else(News::Failed);
    send(&socket, &news).step("report the run")
}

/// An order that is held to a ceiling may name no file.
fn refuse(error: Error, order: &Order, host: &Host) -> Error {
    let path =
        order.spec.get("receipt").and_then(Value::as_str).filter(|_| order.ceiling.is_none());
    let claim = |path: &str| OutputFile::claim("receipt", path.as_ref(), &host.cwd, host).ok();
    write_refusal(error, path.and_then(claim))
}

/// An error means that the agent did not start.
fn carry_out(
    order: &Order,
    mut orders: BufReader<UnixStream>,
    socket: &UnixStream,
    host: &Host,
) -> Result<News> {
    let (spec, state) = (Spec::parse(order, host)?, State::new(&host.state_dir));
    let seat = match order.session.clone().map(|id| state.session(id)) {
        Some(session) => recover::lock(&session, &state).map(|lock| Seat::Within(session, lock))?,
        None => Seat::New,
    };
    let job = spec.plan(seat, host)?;
    let workspace = job.plan.launch.workspace.clone();
    let claim = |flag, at: usize| {
        spec.files[at]
            .as_ref()
            .map(|path| OutputFile::claim(flag, path, &workspace, host))
            .transpose()
    };
    let (events, receipt_file) =
        (claim("events", 2)?.map(|it| it.write("")).transpose()?, claim("receipt", 3)?);
    let signature_file = match receipt_file.as_ref().filter(|_| job.signs()) {
        Some(file) => file.claim_signature(&workspace, host)?,
        None => None,
    };
    // A stream that has no file of its own is kept with the run, whose directory comes later.
    stored::make_dirs(&host.state_dir)?;
    let stream = |flag, at| match claim(flag, at)? {
        Some(named) => Ok((named.write("")?, None)),
        None => NamedTempFile::new_in(&host.state_dir)
            .map(|it| it.into_parts())
            .map(|(file, path)| (file, Some(path)))
            .store("write in", &host.state_dir),
    };
    let (stdout, kept_stdout) = stream("stdout", 0)?;
    let real = |at: usize| host.cwd.join(spec.files[at].as_ref()?).canonicalize().ok();
    let is_shared = spec.files[0].is_some()
        && (spec.files[0] == spec.files[1] || real(0).is_some() && real(0) == real(1));
    let (stderr, kept_stderr) = if is_shared {
        (stdout.try_clone().step("share the output")?, None)
    } else {
        stream("stderr", 1)?
    };
    redirect(&spec.stdin, &stdout, &stderr).step("set up the standard streams")?;

    let on_start = |started: Started| {
        let place = |kept: Option<tempfile::TempPath>, name, at: usize| match kept {
            Some(kept) => kept
                .persist(started.run.path.join(name))
                .map(|()| started.run.path.join(name))
                .unwrap_or_default(),
            None => host.cwd.join(spec.files[at].clone().unwrap_or_default()),
        };
        let (stdout, stderr) = (place(kept_stdout, "stdout", 0), place(kept_stderr, "stderr", 1));
        let ticket = Ticket {
            session: started.session.id.clone(),
            run: started.run.number,
            stdout,
            stderr,
            events: started.run.events(),
        };
        let _ = send(socket, &News::Started(ticket));
        rpc::serve_run(started, host);
        std::thread::spawn(move || {
            while let Ok(1) = orders.read(&mut [0]) {
                let _ = kill(unistd::getpid(), Signal::SIGTERM);
            }
            kill(unistd::getpid(), Signal::SIGKILL)
        });
    };
    let Finished { receipt, exit_code, sealed } = job.run(host, events, &|_| (), on_start)?;
    // The streams are sealed, so this process may add nothing to them.
    let _ = File::create("/dev/null").map(unistd::dup2_stderr);
    let receipt = serde_json::to_value(stored::stamp(&receipt)).step("write the receipt")?;
    let handed = output_file::hand_over(sealed, receipt_file, signature_file);
    Ok(handed.map_or_else(News::Failed, |()| News::Ended { exit_code, receipt }))
}

fn redirect(input: &str, stdout: &File, stderr: &File) -> io::Result<()> {
    let mut stdin = if input.is_empty() { File::open("/dev/null")? } else { tempfile::tempfile()? };
    stdin.write_all(input.as_bytes()).and_then(|()| stdin.rewind())?;
    Ok(unistd::dup2_stdin(stdin)
        .and(unistd::dup2_stdout(stdout))
        .and(unistd::dup2_stderr(stderr))?)
}
