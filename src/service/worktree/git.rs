//! Runs git for a worktree. Git runs what a repository's config and files name, so it is always
//! confined, in a session that is removed afterwards.

use serde_json::{Value, json};

use super::Worktree;
use crate::error::{Code, Context, Result};
use crate::input::read_regular;
use crate::service::order::Order;
use crate::service::runner::Runs;
use crate::service::sessions;
use crate::text::clip;

/// For a script whose git only moves data, and must not fail or wait on the user's hooks.
pub const PLAIN_GIT: &str = r#"git() {
    command git -c core.hooksPath=/dev/null -c core.fsmonitor=false -c gc.auto=0 -c maintenance.auto=false "$@"
}
"#;

pub struct Script<'a> {
    /// What git is to do, for an error.
    pub purpose: &'a str,
    pub text: &'a str,
    pub args: Vec<String>,
    /// The other keys of its run.
    pub options: Value,
}

impl Worktree<'_> {
    /// The options of a run that may write the user's repository, and none of its files.
    pub(super) fn in_repository(&self) -> Value {
        json!({"workspace": self.checkout.to_string_lossy(), "policy": "read-only", "write": [".git"]})
    }

    /// Returns what the script printed.
    pub(super) fn run(&self, runs: &Runs, script: &Script) -> Result<String> {
        let mut spec = script.options.clone();
        let start = ["sh", "-euc", script.text, "sh"].map(String::from);
        spec["command"] = [&start[..], &script.args].concat().into();
        (spec["no_config"], spec["undo_limit"]) = (true.into(), 0.into());
        match self.run_spec(runs, spec.clone(), script.purpose) {
            // The host has no broker for the jobs either. Without one, writes to the repository's
            // config are unchecked, and later runs rely on less of it.
            Err(error) if error.code == Code::EnforcementUnavailable => {
                (spec["enforcement"], spec["network"]) = ("landlock".into(), "open".into());
                self.run_spec(runs, spec, script.purpose)
            }
            printed => printed,
        }
    }

    fn run_spec(&self, runs: &Runs, spec: Value, purpose: &str) -> Result<String> {
        let spec = serde_json::from_value(spec).step("order a run of git")?;
        let mut ticket = None;
        let ended = runs.run(&Order { spec, ..Order::default() }, |it| ticket = Some(it));
        let (mut stdout, mut stderr) = (String::new(), String::new());
        if let Some(ticket) = ticket {
            stdout = read_regular(&ticket.stdout).unwrap_or_default();
            stderr = read_regular(&ticket.stderr).unwrap_or_default();
            let state = &self.service.state;
            sessions::remove(&state.session(ticket.session), state)?;
        }
        if ended?.exit_code == 0 {
            return Ok(stdout);
        }
        let what = format!("git cannot {purpose}: {}", clip(stderr.trim(), 2000));
        Err(Code::LaunchFailed.error(what, "Check the repository, and try again."))
    }
}
