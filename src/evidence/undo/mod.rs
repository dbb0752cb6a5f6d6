//! What a run changed, with the content from before and after: the ground of `diff` and `undo`.
//! The keeper saves each original as it is first changed, and the index is made when the run ends.

pub mod diff;
pub mod index;
pub mod pack;
mod patch;
pub mod restore;
mod version;

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::receipt::Receipt;
use crate::error::{Context, Result};
use crate::os_text;
use crate::session::{RunDir, stored};
use pack::Span;
use version::Version;

/// Changes that cannot be shown or taken back.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LeftOut {
    /// A file, or the directory that holds them.
    #[serde(with = "os_text")]
    pub path: PathBuf,
    pub reason: Reason,
    pub files: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Git,
    Ignored,
    OverLimit,
    Unreadable,
    /// It was moved here from a place that is left out, so removing it would lose it.
    OnlyCopy,
    /// It was changed in place, and has names outside the workspace too.
    LinkedElsewhere,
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
        };
        let count = if self.files > 1 { format!("{} files, ", self.files) } else { String::new() };
        format!("{} ({count}{why})", self.path.display())
    }
}

/// What the keeper did about a path when it was first changed.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Saved {
    /// Nothing was there.
    #[default]
    Nothing,
    Original(Original),
    /// It is out of scope, with all else under the first `depth` components of its path.
    Skipped {
        reason: Reason,
        depth: usize,
    },
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Original {
    /// `None` for what has no content, and for what could not be saved.
    pub content: Option<Span>,
    pub failure: Option<Reason>,
    pub names: u64,
    pub owner: (u32, u32),
    /// Such a file is often private, so its lines are not shown.
    pub ignored: bool,
}

/// One line of the index.
#[derive(Clone, Serialize, Deserialize)]
struct Change {
    #[serde(with = "os_text")]
    path: PathBuf,
    before: Option<Version>,
    after: Option<Version>,
    /// False if `after` could not be read, or may hold what someone did after the run.
    is_certain: bool,
    ignored: bool,
    /// Where the original itself, unaltered, was when the run ended.
    #[serde(with = "os_text")]
    found_at: Option<PathBuf>,
}

fn index_path(run: &Path) -> PathBuf {
    run.join("undo/index.jsonl")
}

/// A run's index, in the order of its paths.
struct Record {
    workspace: PathBuf,
    changes: Vec<Change>,
    left_out: Vec<LeftOut>,
}

impl Record {
    /// `None` if the run's changes were not observed.
    fn of(run: &RunDir) -> Result<Option<Self>> {
        let receipt = stored::read_history::<Receipt>(&run.receipt())?;
        let found = receipt.and_then(|it| Some((it.workspace, it.effects.undo_left_out?)));
        let Some((workspace, left_out)) = found else { return Ok(None) };
        let path = index_path(&run.path);
        let parse =
            |line: io::Result<String>| stored::parse(&path, line.store("read", &path)?.as_bytes());
        let changes = match File::open(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            file => {
                let lines = BufReader::new(file.store("read", &path)?).lines();
                lines.map(parse).collect::<Result<_>>()?
            }
        };
        Ok(Some(Self { workspace, changes, left_out }))
    }

    fn change_at(&self, path: &Path) -> Option<&Change> {
        let found = self.changes.binary_search_by(|change| change.path.as_path().cmp(path));
        found.ok().map(|at| &self.changes[at])
    }
}

/// `path` as receipts give it: relative to the workspace, or absolute outside it.
pub fn relative(path: &Path, workspace: &Path) -> PathBuf {
    let inside = path.strip_prefix(workspace).unwrap_or(path);
    if inside.as_os_str().is_empty() { ".".into() } else { inside.into() }
}
