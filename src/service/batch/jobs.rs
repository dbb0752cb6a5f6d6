//! A file of jobs: one run a line, all of which are checked before any starts.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use serde_json::{Map, Value};

use crate::contract::repeated_keys;
use crate::error::{Code, Error, Result};
use crate::input;
use crate::plan::host::Host;
use crate::service::spec::Spec;
use crate::service::worktree;
use crate::session::state::digest;

/// The label that holds a job's id.
pub const LABEL: &str = "job";
const MAX_FILE: u64 = 256 << 20;
const MAX_LINE: usize = 4 << 20;
const MAX_DEPTH: usize = 32;

pub struct Job {
    pub line: usize,
    pub id: String,
    /// Follows the job's content, and not its place or its spacing.
    pub content: String,
    pub worktree: bool,
    pub spec: Map<String, Value>,
}

fn invalid(what: impl std::fmt::Display) -> Error {
    Code::InvalidArguments.error(what, "docs/batches.md describes a job.")
}

pub fn read(path: &Path, worktrees: bool) -> Result<Vec<Job>> {
    let source = input::read_file_up_to(path, Code::InvalidArguments, MAX_FILE)?;
    let (mut jobs, mut ids, mut repeats) =
        (Vec::new(), HashSet::new(), HashMap::<String, u32>::new());
    for (line, text) in (1..).zip(source.split(['\n'])).filter(|(_, text)| !text.trim().is_empty())
    {
        let mut parse = || {
            if text.len() > MAX_LINE {
                return Err(Code::LimitExceeded
                    .error("it is longer than 4 MiB", "Put long input in a file."));
            }
            input::check_depth(text.as_bytes(), MAX_DEPTH, "it")?;
            let parsed = repeated_keys::check(text)
                .and_then(|()| serde_json::from_str::<Map<String, Value>>(text));
            let mut spec =
                parsed.map_err(|error| invalid(error.to_string().replace("line 1 ", "")))?;
            let content = digest(format!("{} {worktrees}", Value::from(spec.clone())));
            let key = digest(format!(
                "{content} {}",
                repeats.entry(content.clone()).and_modify(|it| *it += 1).or_default()
            ));
            let id = match spec.remove("id") {
                None | Some(Value::Null) => format!("job-{}", &key[..8]),
                Some(id) => id.as_str().map_or_else(|| id.to_string(), Into::into),
            };
            worktree::check_id(&id)?;
            if !ids.insert(id.clone()) {
                return Err(invalid(format!("an earlier job has the id `{id}`")));
            }
            label(&mut spec, &id);
            let worktree = match spec.remove("worktree") {
                None | Some(Value::Null) => worktrees,
                Some(Value::Bool(own)) => own,
                Some(_) => return Err(invalid("`worktree` must be true or false")),
            };
            if worktree && spec.contains_key("contract") {
                return Err(invalid("a contract names its own root, so it cannot have a worktree"));
            }
            Ok(Job { line, id, content, worktree, spec })
        };
        jobs.push(parse().map_err(|error| on_line(path, line, error))?);
    }
    if jobs.is_empty() {
        return Err(invalid(format!("{} holds no job", path.display())));
    }
    Ok(jobs)
}

/// A label of that name that the line gives stays. Labels of the wrong form are refused later.
fn label(spec: &mut Map<String, Value>, id: &str) {
    let name = if spec.contains_key("label") { "label" } else { "labels" };
    let labels = spec.entry(name).or_insert(Value::Null);
    if labels.is_null() {
        *labels = Map::new().into();
    }
    if let Value::Object(labels) = labels {
        labels.entry(LABEL).or_insert(id.into());
    }
}

pub fn on_line(path: &Path, line: usize, error: Error) -> Error {
    Error { message: format!("{}, line {line}: {}", path.display(), error.message), ..error }
}

/// Whether the job could start.
pub fn check(spec: &Spec, host: &Host) -> Result<()> {
    // An earlier job may bring these about.
    const PASSING: [Code; 4] = [
        Code::CommandNotFound,
        Code::CommandNotExecutable,
        Code::SessionNotFound,
        Code::SessionBusy,
    ];
    match spec.plan(host) {
        Err(error) if !PASSING.contains(&error.code) => Err(error),
        _ => Ok(()),
    }
}
