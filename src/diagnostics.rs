//! The diagnostic log, which `STOCKADE_LOG` turns on. While it is off no subscriber is installed,
//! so each span and event costs one comparison.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};

use nix::errno::Errno;
use stockade_keeper::sys::lock;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;

use crate::error::{Code, Context, Result};
use crate::files::dir::{self, Dir};
use crate::plan::environment::holds_secret;
use crate::plan::host::Host;
use crate::redact::Redactor;
use crate::redact::known::Known;
use crate::text;

const FILTER_VARIABLE: &str = "STOCKADE_LOG";
const FILE_VARIABLE: &str = "STOCKADE_LOG_FILE";
/// The start of every target that is let through. Dependencies log through `tracing` too, and
/// some print whole requests.
const OWN_TARGET: &str = "stockade";
/// With its prefix, a line fits the 4096 bytes that a shared pipe takes in one piece.
const MAX_LINE: usize = 4000;

static OUTPUT: OnceLock<Arc<Output>> = OnceLock::new();

/// Turns the log on if the caller asked for it. Both variables are taken out of `host`, from which
/// the agent's environment is built, so that not even `--env '*'` passes them on.
///
/// The keeper must have been forked by now, or it would have a copy of the descriptor.
pub fn start(host: &mut Host) -> Result<()> {
    let filter = take_variable(host, FILTER_VARIABLE);
    let path = take_variable(host, FILE_VARIABLE);
    let Some(filter) = filter else { return Ok(()) };
    let targets = parse_filter(&filter)?;
    let file = match path {
        Some(path) => open_file(&host.cwd.join(path))?,
        // A copy, because a job later points its standard error at the agent's own file.
        None => io::stderr().as_fd().try_clone_to_owned().step("start the log")?.into(),
    };
    let redactor = Mutex::new(Redactor::knowing(secrets_in_environment(host)?));
    let output = OUTPUT.get_or_init(|| Arc::new(Output { file, redactor }));
    let lines = tracing_subscriber::fmt::layer().without_time().with_writer(Arc::clone(output));
    let subscriber = tracing_subscriber::registry().with(lines).with(targets);
    tracing::subscriber::set_global_default(subscriber)
        .map_err(io::Error::other)
        .step("start the log")?;
    tracing::info!(version = env!("CARGO_PKG_VERSION"), "stockade started");
    Ok(())
}

/// From now on, takes a run's secrets out of each line. No event is given a secret, but the agent
/// can put one in a name that it chooses, such as a host's or a file's.
pub fn hide(secrets: Known) {
    if let Some(output) = OUTPUT.get() {
        *lock(&output.redactor) = Redactor::knowing(secrets);
    }
}

/// An empty variable counts as unset.
fn take_variable(host: &mut Host, name: &str) -> Option<OsString> {
    host.env.remove(name).filter(|value| !value.is_empty())
}

fn secrets_in_environment(host: &Host) -> Result<Known> {
    let mut secrets = Known::default();
    for (name, value) in &host.env {
        if holds_secret(name, value) {
            secrets.add(value.as_encoded_bytes())?;
        }
    }
    Ok(secrets)
}

/// Reads a list such as `info,stockade::gateway=trace`. A bare level is for stockade's targets only.
fn parse_filter(filter: &OsStr) -> Result<Targets> {
    let invalid = |why: String| {
        Code::InvalidArguments.error(
            format!("{FILTER_VARIABLE}: {why}"),
            "Give a level (error, warn, info, debug or trace), or a list such as `info,stockade::gateway=trace`.",
        )
    };
    let filter = filter.to_string_lossy();
    // `Targets` would take an empty item for the level `error`.
    let items: Vec<_> = filter.split(',').map(str::trim).filter(|item| !item.is_empty()).collect();
    let asked = items.join(",").parse::<Targets>().map_err(|error| invalid(error.to_string()))?;

    let mut own = Targets::new();
    if let Some(level) = asked.default_level() {
        own = own.with_target(OWN_TARGET, level);
    }
    for (target, level) in &asked {
        // A mistyped level parses as a target, and would turn nothing on.
        if !is_own_target(target) {
            return Err(invalid(format!("`{target}` is neither a level nor a module of stockade")));
        }
        own = own.with_target(target, level);
    }
    Ok(own)
}

fn is_own_target(target: &str) -> bool {
    let is_name = |name: &str| {
        !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    };
    let mut names = target.split("::");
    names.next() == Some(OWN_TARGET) && names.all(is_name)
}

/// Follows no link at all. The log opens before any workspace or grant is known, so nothing tells
/// the user's links from those that an earlier run made.
fn open_file(path: &Path) -> Result<File> {
    let open = || {
        let (parent, name) = dir::split(path)?;
        Dir::open_exactly(parent)?.open_to_append(Path::new(name))
    };
    open().map_err(|error: io::Error| {
        let is_link = error.raw_os_error() == Some(Errno::ELOOP as i32);
        let why = if is_link { "its path has a symbolic link".into() } else { error.to_string() };
        Code::InvalidArguments.error(
            format!("{FILE_VARIABLE}: cannot write {}: {why}", path.display()),
            "Give the real path of a regular file, in a directory that exists and is writable.",
        )
    })
}

/// Takes each formatted event in one `write`, and puts it out as one line of plain text.
struct Output {
    file: File,
    redactor: Mutex<Redactor>,
}

impl Write for &Output {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let formatted = String::from_utf8_lossy(event);
        let redacted = lock(&self.redactor).text(formatted.trim_end());
        let safe = text::clip(&text::printable(&redacted), MAX_LINE);
        let line = format!("{} [{}] {safe}\n", text::now(), std::process::id());
        // One write keeps the lines of several processes apart. A full disk or a closed pipe must
        // not disturb the run, so a line that cannot be written is dropped.
        let _ = (&self.file).write_all(line.as_bytes());
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
