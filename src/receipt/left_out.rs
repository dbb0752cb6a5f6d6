//! The changes that `diff` cannot show and `undo` cannot take back, as a receipt lists them.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::os_text;

/// Changes that cannot be shown or taken back.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct LeftOut {
    /// A file, or the directory that holds them.
    #[serde(with = "os_text")]
    #[schemars(with = "os_text::Text")]
    pub path: PathBuf,
    pub reason: Reason,
    pub files: u64,
    /// How many of them were there before the run, in a form that is now lost.
    pub originals: u64,
}

/// Why a change is left out of `diff` and `undo`.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    /// Git's own files, in a job's worktree or in a run from before undo covered them.
    Git,
    Ignored,
    OverLimit,
    Unreadable,
    /// It was moved here from a place that is left out, so removing it would lose it.
    OnlyCopy,
    /// It was changed in place, and has names outside the workspace too.
    LinkedElsewhere,
    /// Someone else wrote it too, and the two cannot be told apart. `undo --force` takes back both.
    OtherWriter,
    /// Its saved copy is damaged. Only undo's report has this.
    Damaged,
}

impl LeftOut {
    pub fn describe(&self) -> String {
        let why = match self.reason {
            Reason::Git => "git's own",
            Reason::Ignored => "ignored by git",
            Reason::OverLimit => "past --undo-limit",
            Reason::Unreadable => "could not be read",
            Reason::OnlyCopy => "moved here, and the only copy",
            Reason::LinkedElsewhere => "its hard links outside the workspace",
            Reason::OtherWriter => "someone else wrote it too",
            Reason::Damaged => "its saved copy is damaged",
        };
        let count = if self.files > 1 { format!("{} files, ", self.files) } else { String::new() };
        format!("{} ({count}{why})", self.path.display())
    }
}
