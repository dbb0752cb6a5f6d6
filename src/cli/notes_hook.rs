//! The hook that a CLI runs after each tool call, inside the run. It asks the supervisor for a note
//! and hands that to the CLI. It runs thousands of times a day, so it starts nothing else.

use std::io::Read;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::run::notes::MAX_PATHS;
use crate::service::Params;
use crate::service::client::remote;

pub const COMMAND: &str = "notes-hook";

/// How programs report `EACCES`.
const COMPLAINTS: [&str; 3] = ["Permission denied", "permission denied", "EACCES"];
const PATCH_HEADS: [&str; 4] =
    ["*** Add File: ", "*** Update File: ", "*** Delete File: ", "*** Move to: "];

/// What Claude Code, Codex, Droid and Gemini each give such a hook, and the contracts' plugins too.
#[derive(Deserialize)]
struct Event<'a> {
    hook_event_name: String,
    #[serde(default)]
    cwd: PathBuf,
    #[serde(borrow)]
    tool_input: Option<&'a RawValue>,
    #[serde(borrow, alias = "error")]
    tool_response: Option<&'a RawValue>,
}

/// A note is a courtesy, so no failure here may disturb the CLI.
pub fn execute() -> u8 {
    if let Some(reply) = reply() {
        let _ = super::output::print(&format!("{reply}\n"));
    }
    0
}

fn reply() -> Option<Value> {
    let mut input = Vec::new();
    std::io::stdin().read_to_end(&mut input).ok()?;
    let event: Event = serde_json::from_slice(&input).ok()?;
    let params = Params::default().with("token", &std::env::var("STOCKADE_TOKEN").ok()?).ok()?;
    let params = if event.hook_event_name == "PreToolUse" {
        params.with("will_write", &patched_files(event.tool_input?, &event.cwd)?).ok()?
    } else {
        let mut denied = Vec::new();
        if let Some(response) = event.tool_response.map(RawValue::get).filter(|it| complains(it)) {
            find_denied(&serde_json::from_str(response).ok()?, &event.cwd, &mut denied);
        }
        params.with("denied", &denied).ok()?
    };
    let answer =
        remote(std::env::var_os("STOCKADE_SOCKET")?.as_ref(), "run.notes", &params).ok()?;
    let answer: Value = serde_json::from_str(answer.get()).ok()?;
    let (name, note) = (event.hook_event_name, answer["note"].as_str()?);
    Some(json!({"hookSpecificOutput": {"hookEventName": name, "additionalContext": note}}))
}

/// The files that one of Codex's patches names.
fn patched_files(input: &RawValue, cwd: &Path) -> Option<Vec<PathBuf>> {
    let input: Value = serde_json::from_str(input.get()).ok()?;
    let patch = input["command"].as_str()?;
    let file =
        |line: &str| Some(cwd.join(PATCH_HEADS.iter().find_map(|it| line.strip_prefix(it))?));
    Some(patch.lines().filter_map(file).collect())
}

fn complains(text: &str) -> bool {
    COMPLAINTS.iter().any(|complaint| text.contains(complaint))
}

/// Collects the existing paths on the lines that complain. The supervisor knows which were refused.
fn find_denied(output: &Value, cwd: &Path, found: &mut Vec<PathBuf>) {
    match output {
        Value::Array(list) => list.iter().for_each(|it| find_denied(it, cwd, found)),
        Value::Object(fields) => fields.values().for_each(|it| find_denied(it, cwd, found)),
        Value::String(text) => {
            for line in text.lines().filter(|line| complains(line)).take(MAX_PATHS) {
                // A path with a space in it stands between quotes or colons.
                let parts = line.split(['\'', '"', '‘', '’', '`', ':']).map(str::trim);
                for part in parts.flat_map(|part| [part].into_iter().chain(part.split(' '))) {
                    let path = cwd.join(part);
                    let is_new = found.len() < MAX_PATHS && !found.contains(&path);
                    if part.contains('/') && is_new && path.exists() {
                        found.push(path);
                    }
                }
            }
        }
        _ => {}
    }
}
