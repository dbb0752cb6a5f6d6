//! Verifies a session, its own or imported. A bundle is verified as the session that it unpacks to.

use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde_json::json;
use tempfile::TempDir;

use super::manifest::{self, Manifest, in_run};
use super::{archive, invalid};
use crate::error::{Context, Result};
use crate::files::dir::Dir;
use crate::receipt::Receipt;
use crate::receipt::seal::check::{Check, Originals};
use crate::receipt::seal::report::{Fault, Form, RunReport, Status};
use crate::receipt::seal::{self, files};
use crate::session::id::SessionId;
use crate::session::{RunDir, Session, stored};
use crate::text;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Checked {
    Originals,
    Redacted,
}

#[derive(Serialize)]
pub struct Report {
    pub session: SessionId,
    pub status: Status,
    pub checked: Checked,
    pub runs: Vec<RunReport>,
    /// The run that has not ended, and so was not checked.
    pub running: Option<u32>,
}

/// What is asked beyond being intact.
#[derive(Default)]
pub struct Demand {
    /// The text of an allowed-signers file, one of whose keys must have signed each run.
    pub signers: Option<String>,
    /// Whether that may hold for a redacted run, not all of whose files are the signed ones.
    pub accepts_redacted: bool,
}

pub(super) struct Digests {
    dir: Dir,
    pub originals: Originals,
    pub is_redacted: bool,
}

/// The streams that a run's receipt says it could not digest.
fn not_sealed_in(run: &Dir) -> Vec<String> {
    let Ok(file) = run.open_file(seal::RECEIPT.as_ref()) else { return Vec::new() };
    match serde_json::from_reader(BufReader::new(file)) {
        Ok(Receipt { seal: Some(seal), .. }) => seal.not_sealed,
        _ => Vec::new(),
    }
}

/// Digests a run's files. An imported run's stand for the originals that its manifest gives, as
/// far as they agree with it.
pub(super) fn digest_run(session: &Session, report: &mut RunReport) -> io::Result<Digests> {
    let (number, mut originals) = (report.run, Originals::new());
    let dir = Dir::open(&session.dir)?.subdir(&in_run(number, ""))?;
    // A bundle has no file that is not sealed, and its receipt is not to be believed.
    let not_sealed = if session.is_imported() { Vec::new() } else { not_sealed_in(&dir) };
    let is_sealed = |path: &PathBuf| !not_sealed.iter().any(|name| path == Path::new(name));
    for path in files::list(&dir)?.into_iter().filter(is_sealed) {
        match dir.open_file(&path).and_then(|file| files::digest(&file)) {
            Ok(sha256) => drop(originals.insert(path, (sha256, Form::Original))),
            Err(error) if error.raw_os_error() == Some(libc::ELOOP) => {
                report.fault(Fault::Replaced, path, "is a link")
            }
            Err(error) => report.fault(Fault::Unreadable, path, format!("is unreadable: {error}")),
        }
    }
    if !session.is_imported() {
        return Ok(Digests { dir, originals, is_redacted: false });
    }
    let list = BufReader::new(dir.open_file(manifest::NAME.as_ref())?);
    let list = Manifest::read(list).map_err(|error| io::Error::other(error.message))?;
    let mut found = std::mem::take(&mut originals);
    found.remove(Path::new(manifest::NAME));
    let has_derived = list.entries.values().any(|entry| entry.original_sha256.is_none());
    for (path, entry) in list.entries {
        let path = path.strip_prefix(in_run(number, "")).unwrap_or(&path);
        let form = match (found.remove(path).map(|it| it.0), entry.sha256) {
            (None, None) => Form::LeftOut,
            (found, listed) if found != listed => {
                let fault = if found.is_some() { Fault::Changed } else { Fault::Missing };
                report.fault(fault, path, "is not as it was imported");
                continue;
            }
            (found, _) if found == entry.original_sha256 => Form::Original,
            _ => Form::Redacted,
        };
        originals.extend(entry.original_sha256.map(|sha256| (path.to_owned(), (sha256, form))));
    }
    found.into_keys().for_each(|path| report.fault(Fault::Added, path, "was not imported"));
    // The header is only a claim.
    let is_redacted =
        list.header.redacted || has_derived || originals.values().any(|it| it.1 != Form::Original);
    Ok(Digests { dir, originals, is_redacted })
}

/// Whether the session's latest run has no receipt only because it has not ended.
fn is_running(session: &Session, run: &RunDir) -> Result<bool> {
    let is_unfinished = !session.is_imported() && !run.receipt().exists() && !run.is_lost();
    Ok(is_unfinished && session.try_lock()?.is_none())
}

pub fn session(session: &Session, demand: &Demand) -> Result<Report> {
    let (mut dirs, mut running) = (session.runs(), None);
    if let Some(latest) = dirs.last()
        && is_running(session, latest)?
    {
        running = Some(latest.number);
        dirs.pop();
    }
    let (mut runs, mut checked, mut previous) = (Vec::new(), Checked::Originals, None);
    for run in dirs {
        let mut report = RunReport { run: run.number, ..RunReport::default() };
        match digest_run(session, &mut report) {
            Ok(Digests { dir, originals, is_redacted }) => {
                for (path, (_, form)) in &originals {
                    report.count(path, *form);
                }
                let mut check = Check { dir: &dir, originals: &originals, report: &mut report };
                check.run(&session.id, previous.as_deref(), demand.signers.as_deref())?;
                if is_redacted
                    && demand.signers.is_some()
                    && !demand.accepts_redacted
                    && report.status == Status::Intact
                {
                    let what = "is not signed, and redacted files rest on it; add --accept-redacted, or export with --unredacted";
                    report.fault(Fault::Unsigned, manifest::NAME, what);
                }
                previous = originals.get(Path::new(seal::RECEIPT)).map(|it| it.0.clone());
                if is_redacted {
                    checked = Checked::Redacted;
                }
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {
                report = gone(run.number);
                previous = None;
            }
            Err(error) => report.fault(Fault::Unreadable, ".", format!("is unreadable: {error}")),
        }
        runs.push(report);
    }
    if runs.is_empty() && running.is_none() {
        runs.push(gone(1));
    }
    let status = runs.iter().map(|run| run.status).max().unwrap_or(Status::Unsealed);
    Ok(Report { session: session.id.clone(), status, checked, runs, running })
}

fn gone(run: u32) -> RunReport {
    let mut report = RunReport { run, ..RunReport::default() };
    report.fault(Fault::Missing, seal::RECEIPT, "is not there, nor is the run");
    report
}

/// A bundle as an imported session, in a directory that goes when this is dropped.
pub struct Unpacked {
    pub session: Session,
    _scratch: TempDir,
}

impl Unpacked {
    /// Reads a bundle of at most `limit` bytes into a private directory under `parent`.
    pub fn read(input: impl Read, parent: &Path, limit: u64) -> Result<Self> {
        let scratch = tempfile::Builder::new().prefix(".bundle-").tempdir_in(parent);
        let scratch = scratch.store("write in", parent)?;
        let dir = scratch.path().join("session");
        stored::make_dirs(&dir)?;
        let list = archive::unpack(input, &dir, limit)?;
        let session = Session { id: list.header.session.clone(), dir };
        let note = |number| {
            let file = in_run(number, manifest::NAME);
            let mut file = Dir::open(&session.dir)?.create_file(&file, 0o600)?;
            file.write_all(list.text(&in_run(number, ""))?.as_bytes())
        };
        (1..=list.header.runs).try_for_each(note).store("write in", parent)?;
        session.count_run(list.header.runs)?;
        stored::write(&session.import_mark(), &json!({"imported_at": text::now()}))?;
        match stored::read_history::<Named>(&session.dir.join(manifest::SESSION)) {
            Ok(Some(named)) if named.session == session.id => {
                Ok(Self { session, _scratch: scratch })
            }
            _ => Err(invalid("its session.json is not that of its session")),
        }
    }
}

#[derive(serde::Deserialize)]
struct Named {
    session: SessionId,
}
