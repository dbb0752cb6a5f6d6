//! What a run changed, with the content from before and after.

pub mod diff;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::os_text;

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
}

impl LeftOut {
    pub fn describe(&self) -> String {
        format!("{} ({} files)", self.path.display(), self.files)
    }
}
