//! The paths whose changes the supervisor has to check. It lists them generously, and decides.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::prefix::covers_in_any_case;
use crate::os_text;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Watched {
    /// Whatever has one of these names.
    pub names: Vec<String>,
    /// These relative paths and all beneath them, at any depth.
    pub trees: Vec<PathBuf>,
    /// These absolute paths and all beneath them.
    #[serde(with = "os_text")]
    pub paths: Vec<PathBuf>,
    /// The supervisor is told of every directory that holds this name, before anything in it changes.
    pub landmark: Option<PathBuf>,
}

impl Watched {
    /// The names that lead to `workspace` do not count.
    pub fn includes(&self, path: &Path, workspace: &Path) -> bool {
        let name = path.file_name().unwrap_or_default();
        let inner = path.strip_prefix(workspace).unwrap_or(path).as_os_str().as_bytes();
        let starts = (0..inner.len()).filter(|&at| at == 0 || inner[at - 1] == b'/');
        let mut tails = starts.map(|at| Path::new(OsStr::from_bytes(&inner[at..])));
        tails.any(|tail| self.trees.iter().any(|tree| covers_in_any_case(tree, tail)))
            || self.names.iter().any(|watched| name.eq_ignore_ascii_case(watched))
            || self.paths.iter().any(|watched| covers_in_any_case(watched, path))
    }
}
