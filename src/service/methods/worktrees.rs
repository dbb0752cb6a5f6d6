//! The methods that give a script the worktrees of a batch.

use std::path::PathBuf;

use serde::Serialize;

use super::Call;
use crate::error::{Code, Result};
use crate::service::worktree::{Report, Worktree};
use crate::service::{Caller, Json, invalid, json, unauthorized};

const PARAMS: [&str; 4] = ["token", "workspace", "id", "dir"];
/// No batch has this name, so none goes on in a script's worktree.
const OWNER: &str = "service";

#[derive(Serialize)]
struct Answer {
    path: String,
    #[serde(flatten)]
    report: Report,
}

fn named<'a>(call: &Call<'a>) -> Result<Worktree<'a>> {
    // A caller that is held to a contract may write nowhere else.
    let Caller::Operator(None) = call.caller else { return Err(unauthorized()) };
    if let Some(name) = call.params.0.keys().find(|name| !PARAMS.contains(&name.as_str())) {
        return Err(invalid(format!("`{}` is not a parameter", crate::text::clip(name, 80))));
    }
    let workspace: Option<PathBuf> = call.params.optional("workspace")?;
    let dir: Option<PathBuf> = call.params.optional("dir")?;
    let id: String = call.params.required("id")?;
    Worktree::new(call.service, workspace.as_deref(), dir.as_deref(), &id)
}

pub fn open(call: &Call) -> Result<Json> {
    let (worktree, mut report) = (named(call)?, Report::default());
    worktree.open(OWNER, &worktree.base()?, false, &mut report)?;
    json(&Answer { path: worktree.path.display().to_string(), report })
}

pub fn close(call: &Call) -> Result<Json> {
    let (worktree, mut report) = (named(call)?, Report::default());
    let _held = worktree.claim_idle()?;
    worktree.close(&mut report)?;
    let path = worktree.path.display().to_string();
    if report.git.is_none() {
        let what = format!("no worktree is open at {path}");
        return Err(Code::InvalidArguments.error(what, "Give the parameters of `worktree.open`."));
    }
    json(&Answer { path, report })
}
