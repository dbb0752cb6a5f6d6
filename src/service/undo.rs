//! `undo` and `redo` on a session, for the command line and the service alike.

use std::path::PathBuf;

use crate::changes::undo::{Manner, Report, Surroundings, Undoing};
use crate::error::{Code, Error, Result};
use crate::plan::host::Host;
use crate::redact::Redactor;
use crate::run::{Job, SessionChoice, recover};
use crate::session::state::State;
use crate::session::{Lock, Session};
use crate::text::printable;

const MAX_LISTED: usize = 20;

/// Takes a session whose workspace is to be changed.
pub fn hold(session: &Session, state: &State) -> Result<Lock> {
    if session.is_imported() {
        let what = format!("{} was imported, so its workspace is elsewhere", session.id);
        return Err(Code::UndoUnavailable.error(what, "Undo it where it ran."));
    }
    recover::lock(session, state)
}

pub fn undoing<'a>(
    session: &'a Session,
    lock: &'a Lock,
    manner: Manner,
    host: &'a Host,
) -> Undoing<'a> {
    // What would keep the session's next run from starting does not stop undo.
    let plan = move || {
        let job = Job::plan(session.record().ok()?.options, SessionChoice::New, host).ok()?;
        Some(job.plan.launch.contract)
    };
    Undoing::new(session, lock, manner, Surroundings { host, plan: Box::new(plan) })
}

/// The error for a report whose conflicts kept anything from being done.
pub fn conflict(report: &Report, redactor: &Redactor) -> Error {
    let outcome = match report.has_resumed {
        true => "the interrupted command was finished only in part",
        false => "nothing was done",
    };
    let what = format!("someone else changed {} too, so {outcome}", count(report.conflicts.len()));
    let lines = listed("changed", &report.conflicts)
        .chain(orphans(report, "would orphan"))
        .chain(pruned(report));
    let mut remedy: Vec<_> = lines.map(|line| printable(&redactor.text(&line))).collect();
    remedy.push(
        "Undo any later run first. --skip-conflicts leaves these as they are; --force overwrites them, and keeps a copy.".into(),
    );
    Code::UndoConflict.error(what, remedy.join("\n"))
}

pub fn count(paths: usize) -> String {
    format!("{paths} path{}", if paths == 1 { "" } else { "s" })
}

pub fn listed<'a>(label: &'a str, paths: &'a [PathBuf]) -> impl Iterator<Item = String> + 'a {
    let more = paths.len().checked_sub(MAX_LISTED + 1).map(|more| format!("and {} more", more + 1));
    let names = paths.iter().take(MAX_LISTED).map(|path| path.display().to_string());
    names.chain(more).map(move |name| format!("  {label:<14}{name}"))
}

pub fn orphans<'a>(report: &'a Report, label: &'a str) -> impl Iterator<Item = String> + 'a {
    let orphaned = report.orphaned.iter();
    orphaned.map(move |it| format!("  {label:<14}commit {}, of {}", it.commit, it.path.display()))
}

pub fn pruned(report: &Report) -> impl Iterator<Item = String> + '_ {
    let why = " (git has pruned objects that it needs; with it back, `git fsck` reports them)";
    listed("incomplete", &report.pruned).map(move |line| line + why)
}
