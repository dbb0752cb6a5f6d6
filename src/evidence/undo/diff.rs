//! A run's changes as a patch.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::LeftOut;
use crate::error::Result;
use crate::os_text;
use crate::session::{RunDir, stored};

/// Where an imported run has its diff, in place of the content that it was made from.
pub const RENDERED: &str = "diff.json";

#[derive(Default, Serialize, Deserialize)]
pub struct Diff {
    pub files: Vec<FileDiff>,
    /// How many more files changed than are listed.
    pub files_omitted: u64,
    pub left_out: Vec<LeftOut>,
}

#[derive(Serialize, Deserialize)]
pub struct FileDiff {
    /// Relative to the workspace, or absolute outside it.
    #[serde(with = "os_text")]
    pub path: PathBuf,
    pub kind: Kind,
    #[serde(with = "os_text")]
    pub renamed_from: Option<PathBuf>,
    pub lines_added: u64,
    pub lines_removed: u64,
    /// What the lines do not show: a new mode, or why there are none.
    pub note: Option<String>,
    /// In git's format, headers included.
    pub patch: String,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Created,
    Modified,
    Deleted,
    Renamed,
}

impl Diff {
    /// In bounded memory. `None` if the run's changes were not observed.
    pub fn of(run: &RunDir) -> Result<Option<Self>> {
        stored::read(&run.path.join(RENDERED))
    }
}
