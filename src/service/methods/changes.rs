//! The methods on what a run changed. Only the operator has them.

use super::Call;
use crate::changes::diff::{Diff, Part, steps_of};
use crate::changes::undo::{Manner, OnConflict, Report, Start};
use crate::changes::unobserved;
use crate::error::Result;
use crate::redact::Redactor;
use crate::service::history::{self, redacted, redacted_diff};
use crate::service::undo::{conflict, hold, undoing};
use crate::service::{Json, invalid, json};
use crate::session::Session;

fn is_set(call: &Call, name: &str) -> Result<bool> {
    Ok(call.params.optional(name)?.unwrap_or(false))
}

fn redactor(call: &Call, session: &Session) -> Result<Redactor> {
    if is_set(call, "unredacted")? { Ok(Redactor::none()) } else { Redactor::of(session) }
}

pub fn steps(call: &Call) -> Result<Json> {
    call.check_names(&["run", "unredacted"])?;
    let (session, run) = call.run()?;
    json(&redacted(&steps_of(&run)?, &redactor(call, &session)?)?)
}

pub fn diff(call: &Call) -> Result<Json> {
    call.check_names(&["run", "step", "paths", "unredacted"])?;
    let (session, run) = call.run()?;
    let paths = call.params.optional("paths")?.unwrap_or_default();
    let diff = Diff::of_part(&run, &Part { step: call.params.optional("step")?, paths })?;
    json(&redacted_diff(&diff.ok_or_else(|| unobserved(&run))?, &redactor(call, &session)?)?)
}

fn manner(call: &Call) -> Result<Manner> {
    let (force, skip) = (is_set(call, "force")?, is_set(call, "skip_conflicts")?);
    if force && skip {
        return Err(invalid("give `force` or `skip_conflicts`, and not both"));
    }
    Ok(Manner { on_conflict: OnConflict::of(force, skip), is_dry_run: is_set(call, "dry_run")? })
}

fn answer(report: &Report) -> Result<Json> {
    if report.is_stopped { Err(conflict(report, &Redactor::none())) } else { json(report) }
}

pub fn undo(call: &Call) -> Result<Json> {
    call.check_names(&[
        "run",
        "from_step",
        "last_turn",
        "paths",
        "force",
        "skip_conflicts",
        "dry_run",
    ])?;
    let (step, last_turn) = (call.params.optional("from_step")?, is_set(call, "last_turn")?);
    let paths: Option<Vec<_>> = call.params.optional("paths")?;
    if step.is_some() && last_turn {
        return Err(invalid("give `from_step` or `last_turn`, and not both"));
    } else if paths.as_ref().is_some_and(Vec::is_empty) {
        return Err(invalid("`paths` is empty; leave it out to take back everything"));
    }
    let (session, state) = (call.session()?, &call.service.state);
    let lock = hold(&session, state)?;
    let run = history::choose_run(&session, state, call.params.optional("run")?)?;
    let undoing = undoing(&session, &lock, manner(call)?, &call.service.host);
    answer(&undoing.undo(&run, Start::of(step, last_turn), &paths.unwrap_or_default())?)
}

pub fn redo(call: &Call) -> Result<Json> {
    call.check_names(&["force", "skip_conflicts", "dry_run"])?;
    let session = call.session()?;
    let lock = hold(&session, &call.service.state)?;
    answer(&undoing(&session, &lock, manner(call)?, &call.service.host).redo()?)
}
