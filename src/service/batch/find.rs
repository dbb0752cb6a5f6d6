//! Finds a session by the id of the job that it ran, which is one of its labels.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::jobs::LABEL;
use crate::error::{Code, Result};
use crate::plan::git::accepted::repository_at;
use crate::service::history::{self, Row};
use crate::session::Session;
use crate::session::state::State;

/// A shorter name could be a job's id, and by chance the start of a session's too.
const MIN_PREFIX: usize = 4;

/// The session whose id starts with `name`, or the latest of the job with that id. A job of the
/// project at `here` comes before other projects', and one that is running before those that are not.
pub fn session(name: &str, state: &State, here: &Path) -> Result<Session> {
    let by_id = state.find(name);
    if name.starts_with("ses_") || by_id.is_ok() && name.len() >= MIN_PREFIX {
        return by_id;
    }
    let mut rows = history::list(state)?;
    rows.retain(|row| row.latest.labels.get(LABEL).is_some_and(|id| id == name));
    let project = |row: &Row| project_of(row.latest.workspace.as_deref().unwrap_or("/").as_ref());
    let (projects, own): (BTreeSet<_>, _) = (rows.iter().map(project).collect(), project_of(here));
    if projects.contains(&own) {
        rows.retain(|row| project(row) == own);
    } else if projects.len() > 1 {
        return Err(Code::InvalidArguments.error(
            format!("{} projects have a job `{name}`", projects.len()),
            format!(
                "Choose one with -C, or a session from `stockade list --label {LABEL}={name}`."
            ),
        ));
    }
    match rows.iter().find(|row| row.latest.running).or(rows.first()) {
        Some(row) => Ok(state.session(row.session.clone())),
        None => by_id,
    }
}

fn project_of(workspace: &Path) -> PathBuf {
    repository_at(workspace).unwrap_or(workspace.to_owned())
}
