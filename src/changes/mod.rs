//! What a run changed, with the content from before and after: the ground of `diff` and `undo`.
//! The keeper saves each original as it is first changed, and the index is made when the run ends.

pub mod diff;
pub mod ignored;
pub mod index;
pub mod journal;
pub mod pack;
mod patch;
pub mod restore;
mod stage;
pub mod version;

use std::fs::File;
use std::io::{self, BufReader, ErrorKind};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::error::{Code, Context, Result};
use crate::os_text;
use crate::receipt::Receipt;
use crate::receipt::left_out::{LeftOut, Reason};
use crate::receipt::seal::{self, Seal, files};
use crate::session::{RunDir, stored};
use crate::text;
use version::Version;

/// What was kept of a path when it was first changed.
#[derive(Default, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Saved {
    /// Nothing was there.
    #[default]
    Nothing,
    Original(Box<Original>),
    /// The keeper was told not to save it. The ignore rules say why.
    Unwanted,
    /// It is out of scope, with all else under the first `depth` components of its path.
    Skipped {
        reason: Reason,
        depth: usize,
    },
}

#[derive(Clone, Deserialize)]
pub struct Original {
    pub version: Version,
    /// Why its content was not saved.
    pub failure: Option<Reason>,
    /// Such a file is often private, so its lines are not shown.
    #[serde(default)]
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

impl Change {
    fn sides(&self) -> Option<(&Version, &Version)> {
        self.before.as_ref().zip(self.after.as_ref())
    }

    fn has_new_owner(&self) -> bool {
        self.sides().is_some_and(|(before, after)| before.owner != after.owner)
    }

    /// Whether the path is no longer a name of the file that its hard links name.
    fn is_split(&self) -> bool {
        self.sides()
            .is_some_and(|(old, new)| old.has_content() && old.names > 1 && old.inode != new.inode)
    }
}

const INDEX: &str = "undo/index.jsonl";

/// A run's index, in the order of its paths.
struct Record {
    workspace: PathBuf,
    changes: Vec<Change>,
    digest: String,
    left_out: Vec<LeftOut>,
}

impl Record {
    /// `None` if the run's changes were not observed.
    fn of(run: &RunDir) -> Result<Option<Self>> {
        let Some(receipt) = stored::read_history::<Receipt>(&run.receipt())? else {
            return Ok(None);
        };
        let Some(left_out) = receipt.effects.undo_left_out else { return Ok(None) };
        let path = run.path.join(INDEX);
        let index = match std::fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            index => Some(index.store("read", &path)?),
        };
        let sealed = receipt.seal.map(|seal| sealed_digest(seal, run)).transpose();
        let digest = index.as_ref().map(text::sha256);
        // Acting on half of a rename would lose the file.
        if sealed.store("read", &run.path)?.is_some_and(|sealed| sealed != digest) {
            let what = format!("{} is not as the run left it", path.display());
            return Err(Code::StoreFailure.error(what, "Restore it; `stockade verify` says more."));
        }
        let lines = index.iter().flat_map(|index| index.split_inclusive(|&byte| byte == b'\n'));
        let changes = lines.map(|line| stored::parse(&path, line)).collect::<Result<_>>()?;
        let digest = digest.unwrap_or_default();
        Ok(Some(Self { workspace: receipt.workspace, changes, digest, left_out }))
    }

    fn change_at(&self, path: &Path) -> Option<&Change> {
        let found = self.changes.binary_search_by(|change| change.path.as_path().cmp(path));
        found.ok().map(|at| &self.changes[at])
    }
}

fn sealed_digest(seal: Seal, run: &RunDir) -> io::Result<Option<String>> {
    let mut listed = seal.files;
    if seal.files_omitted > 0 {
        let mut rest = BufReader::new(File::open(run.path.join(seal::OVERFLOW))?);
        while let Some(file) = files::next_line(&mut rest)? {
            listed.push(file);
        }
    }
    Ok(listed.into_iter().find(|file| file.path == Path::new(INDEX)).map(|file| file.sha256))
}

/// `path` as receipts give it: relative to the workspace, or absolute outside it.
pub fn relative(path: &Path, workspace: &Path) -> PathBuf {
    let inside = path.strip_prefix(workspace).unwrap_or(path);
    if inside.as_os_str().is_empty() { ".".into() } else { inside.into() }
}
