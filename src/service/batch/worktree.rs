//! Gives a job a git worktree of its own.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::{Batch, Job};
use crate::error::{Code, Context, Result};
use crate::service::order::Order;
use crate::service::{Service, lock, sessions};

impl Batch<'_> {
    /// The job's worktree, on a branch of its own. Git runs the repository's hooks and filters,
    /// so it runs confined; the broker's protections would keep it from making the pointers.
    pub(super) fn worktree(&self, job: &Job) -> Result<String> {
        let Service { host, state, runs, .. } = self.service;
        let repository =
            host.workspace(job.spec.get("workspace").and_then(Value::as_str).map(Path::new))?;
        let beside = PathBuf::from(format!("{}.worktrees", repository.display()));
        let tree = host.cwd.join(self.worktree_dir.as_ref().unwrap_or(&beside)).join(&job.id);
        let _turn = lock(&self.git);
        let name = tree.to_string_lossy().into_owned();
        if let Some(pointer) = crate::input::read_regular(&tree.join(".git")) {
            let leads_to = pointer
                .strip_prefix("gitdir:")
                .and_then(|it| tree.join(it.trim()).canonicalize().ok());
            let is_ours = leads_to.is_some_and(|it| it.starts_with(repository.join(".git")));
            let taken = Code::InvalidArguments.error(
                format!("{name} belongs to another repository"),
                "Change the id or --worktree-dir.",
            );
            return if is_ours { Ok(name) } else { Err(taken) };
        }
        std::fs::create_dir_all(&tree).store("create", &tree)?;
        let add = r#"git worktree add -q -b "$2" "$1" 2>/dev/null || { git worktree prune && git worktree add -q "$1" "$2"; }"#;
        let spec = json!({
            "command": ["sh", "-c", add, "sh", name, format!("stockade/{}", job.id)], "workspace": repository.to_string_lossy(),
            "policy": "read-only", "write": [name, ".git"], "enforcement": "landlock",
        });
        let mut ticket = None;
        let ended = runs.run(
            &Order {
                spec: serde_json::from_value(spec).step("order a worktree")?,
                ..Order::default()
            },
            |it| ticket = Some(it),
        )?;
        let stderr = ticket
            .as_ref()
            .and_then(|it| crate::input::read_regular(&it.stderr))
            .unwrap_or_default();
        if let Some(ticket) = ticket {
            sessions::remove(&state.session(ticket.session), state)?;
        }
        if ended.exit_code != 0 {
            let _ = std::fs::remove_dir(&tree);
            return Err(Code::LaunchFailed.error(
                format!("git cannot add the worktree: {}", stderr.trim()),
                "Check the repository.",
            ));
        }
        Ok(name)
    }
}
