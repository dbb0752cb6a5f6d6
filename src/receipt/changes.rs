//! The changed files, as a receipt and a step list them.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::os_text;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Change {
    /// Relative to the workspace, or absolute outside it.
    #[serde(with = "os_text")]
    #[schemars(with = "os_text::Text")]
    pub path: PathBuf,
    pub kind: ChangeKind,
    /// Present if `path` is a git directory: how many of git's own files changed in it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub git_files: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ChangeKind {
    Created,
    Modified,
    Deleted,
}

impl Change {
    pub fn of_file(path: PathBuf, kind: ChangeKind) -> Self {
        Self { path, kind, git_files: None }
    }

    /// A receipt of release 0.1.0 lists git's files one by one.
    pub fn is_gits_own(&self) -> bool {
        self.git_files.is_some() || self.path.iter().any(|name| name == ".git")
    }
}

/// Counts one of git's own files in the entry for `git_dir`, which is added if there is none.
pub fn count_git_file(changes: &mut Vec<Change>, git_dir: PathBuf, file: Change) {
    // A repository comes and goes with its HEAD, or with the file that points to it.
    let marks_repository = file.path == git_dir || file.path == git_dir.join("HEAD");
    let found = changes.iter().rposition(|it| it.git_files.is_some() && it.path == git_dir);
    let at = found.unwrap_or_else(|| {
        changes.push(Change { path: git_dir, kind: ChangeKind::Modified, git_files: None });
        changes.len() - 1
    });
    *changes[at].git_files.get_or_insert(0) += 1;
    if marks_repository {
        changes[at].kind = file.kind;
    }
}
