//! What a run changed, step by step and with the content: the ground of `steps`, `diff` and `undo`.
//! The tracker saves versions while the run lasts, and the index is made when it ends.

mod attributes;
pub mod committed;
mod database;
pub mod diff;
mod edit;
mod git;
pub mod ignored;
mod index;
pub mod journal;
mod log;
mod merge;
mod pack;
mod record;
mod revert;
mod source;
pub mod steps;
pub mod tracker;
pub mod undo;
mod version;

use std::borrow::Cow;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::error::{Code, Error};
use crate::os_text;
use crate::session::RunDir;
use edit::Edit;
use log::Traits;
use version::Version;

const INDEX: &str = "undo/index.jsonl";
/// How many paths a run's record holds.
const MAX_CHANGES: usize = 200_000;

/// One line of the index.
#[derive(Clone, Serialize, Deserialize)]
struct Change {
    #[serde(with = "os_text")]
    path: PathBuf,
    before: Option<Version>,
    after: Option<Version>,
    /// False if `after` could not be read, or may hold what someone did after the run.
    is_certain: bool,
    #[serde(flatten)]
    traits: Traits,
    /// Where the original itself, unaltered, was when the run ended.
    #[serde(with = "os_text")]
    found_at: Option<PathBuf>,
    /// The way from `before` to `after`. Empty if that is one plain edit in the first interval.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    edits: Vec<Edit>,
}

impl Change {
    fn edits(&self) -> Cow<'_, [Edit]> {
        if self.edits.is_empty() {
            return vec![Edit::between(self.before.clone(), self.after.clone())].into();
        }
        self.edits.as_slice().into()
    }

    /// Its path inside its git directory, if it is one of git's own files.
    fn in_git_dir(&self) -> Option<&Path> {
        self.path.strip_prefix(self.traits.git_dir.as_ref()?).ok()
    }
}

/// Whether `path` lies in the session of the run whose directory is `run`. That is not the user's work.
fn is_sessions_own(path: &Path, run: &Path) -> bool {
    run.ancestors().nth(2).is_some_and(|session| path.starts_with(session))
}

pub fn unobserved(run: &RunDir) -> Error {
    let what = format!("the changes of run {} were not recorded", run.number);
    Code::UndoUnavailable
        .error(what, "They are with `--enforcement full`; `stockade show` has the run's warnings.")
}

/// `path` as receipts give it: relative to the workspace, or absolute outside it.
pub fn relative(path: &Path, workspace: &Path) -> PathBuf {
    let inside = path.strip_prefix(workspace).unwrap_or(path);
    if inside.as_os_str().is_empty() { ".".into() } else { inside.into() }
}
