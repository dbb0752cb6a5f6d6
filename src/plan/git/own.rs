//! The repository that a job has to itself while it works in a worktree. It has a copy of the
//! user's refs and config and borrows their objects, so the user's repository need not be writable.
//!
//! ```text
//! .git/worktrees/NAME/                 the worktree's git directory, before and after the job
//!   stockade/                          what git and the CLIs take for the main checkout
//!     start.json                       which the job can only read
//!     .git/worktrees/NAME/             the worktree's git directory meanwhile
//! ```

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::store::name_from_hex;
use crate::files::dir::Dir;
use crate::plan::base::DEFAULTS;

pub const STAND_IN: &str = "stockade";
const MAX_START: u64 = 256 << 20;

#[derive(Clone)]
pub struct OwnRepository {
    /// The worktree's git directory in the user's repository.
    pub registered: PathBuf,
}

/// How things stood when the job got its repository.
#[derive(Serialize, Deserialize)]
pub struct Start {
    /// The job's branch, with `refs/heads/`.
    pub branch: String,
    /// The commit from which that branch began.
    pub base: String,
    /// The user's refs, the job's branch among them.
    pub refs: BTreeMap<String, String>,
}

impl OwnRepository {
    /// If the git directory `common` is one.
    pub fn at(common: &Path) -> Option<Self> {
        let registered = common.ancestors().nth(2)?;
        let is_own = common.ends_with(Path::new(STAND_IN).join(".git"))
            && registered.parent()?.ends_with(".git/worktrees");
        is_own.then(|| Self { registered: registered.to_owned() })
    }

    pub fn around(path: &Path) -> Option<Self> {
        path.ancestors().filter(|dir| dir.ends_with(".git")).find_map(Self::at)
    }

    pub fn of_workspace(workspace: &Path) -> Option<Self> {
        Self::at(&workspace.ancestors().find_map(super::repository_of)?)
    }

    /// The user's git directory.
    pub fn shared(&self) -> &Path {
        self.registered.ancestors().nth(2).unwrap_or(&self.registered)
    }

    pub fn stand_in(&self) -> PathBuf {
        self.registered.join(STAND_IN)
    }

    pub fn common(&self) -> PathBuf {
        self.stand_in().join(".git")
    }

    /// Has the worktree's `HEAD` and index.
    pub fn git_dir(&self) -> PathBuf {
        self.common().join("worktrees").join(self.registered.file_name().unwrap_or_default())
    }

    /// Submodules keep their git directories here, where they outlast the job.
    pub fn modules(&self) -> PathBuf {
        self.registered.join("modules")
    }

    /// It is there from before the job until its work is in the user's repository.
    pub fn start_file(&self) -> PathBuf {
        self.stand_in().join("start.json")
    }

    pub fn start(&self) -> Option<Start> {
        let file = Dir::open_file_exactly(&self.start_file()).ok()?;
        let start: Start = serde_json::from_reader(BufReader::new(file.take(MAX_START))).ok()?;
        let is_name = |text: &String| name_from_hex(text.as_bytes()).is_some();
        (is_name(&start.base) && start.refs.values().all(is_name)).then_some(start)
    }
}

/// The user's git directory, if `repository` is a job's, and otherwise `repository` itself.
pub fn users(repository: PathBuf) -> PathBuf {
    OwnRepository::at(&repository).map_or(repository, |own| own.shared().to_owned())
}

/// The names in a main checkout under which a CLI may look for settings that hold in every worktree.
pub fn settings_names() -> BTreeSet<&'static str> {
    DEFAULTS.harness_protect.iter().filter_map(|path| path.split('/').next()).collect()
}
