//! Reads a run's index, or makes one in memory for a run that is still going on.

use std::fs::File;
use std::io::{self, BufReader, ErrorKind};
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;

use super::{Change, INDEX, journal};
use crate::error::{Code, Context, Result};
use crate::os_text;
use crate::plan::enforcement::{Enforcement, Mode};
use crate::receipt::left_out::{LeftOut, Reason};
use crate::receipt::seal::{self, Seal, files};
use crate::receipt::{Denial, Receipt};
use crate::session::{RunDir, stored};
use crate::text;

/// A run's changes, in the order of their paths.
pub struct Record {
    pub run: RunDir,
    pub workspace: PathBuf,
    pub started_at: String,
    pub(super) changes: Vec<Change>,
    pub left_out: Vec<LeftOut>,
    pub denials: Vec<Denial>,
    /// The whole paths at which the checks accepted a write. Empty while the run lasts.
    pub checked_writes: Vec<PathBuf>,
}

/// What is needed of `run.json`.
#[derive(Deserialize)]
struct Launch {
    #[serde(with = "os_text")]
    workspace: PathBuf,
    started_at: String,
    enforcement: Enforcement,
    #[serde(default)]
    applies_ignore_rules: bool,
}

impl Record {
    /// `None` if the run's changes were not observed.
    pub fn of(run: &RunDir) -> Result<Option<Self>> {
        let Some(receipt) = stored::read_history::<Receipt>(&run.receipt())? else {
            return Self::so_far(run);
        };
        let Some(mut left_out) = receipt.effects.undo_left_out else { return Ok(None) };
        // These are in the index, and come up as conflicts.
        left_out.retain(|it| it.reason != Reason::OtherWriter);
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
        let checked_writes = receipt.effects.checked_writes.iter().flatten();
        Ok(Some(Self {
            run: run.clone(),
            checked_writes: checked_writes.map(|it| receipt.workspace.join(&it.path)).collect(),
            workspace: receipt.workspace,
            started_at: receipt.started_at,
            changes: lines.map(|line| stored::parse(&path, line)).collect::<Result<_>>()?,
            left_out,
            denials: receipt.effects.denials.unwrap_or_default(),
        }))
    }

    fn so_far(run: &RunDir) -> Result<Option<Self>> {
        let launch = stored::read::<Launch>(&run.record())?;
        let Some(launch) = launch.filter(|it| it.enforcement.mode == Mode::Full) else {
            return Ok(None);
        };
        let Launch { workspace, started_at, applies_ignore_rules, .. } = launch;
        let read = || -> io::Result<_> {
            let mut denials = journal::denials_so_far(&run.journal())?;
            denials.extend(journal::denials_so_far(&run.egress())?);
            Ok((
                journal::changes_so_far(&run.journal(), &workspace, applies_ignore_rules)?,
                denials,
            ))
        };
        let ((changes, left_out), denials) = read().store("read", &run.journal())?;
        let (run, checked_writes) = (run.clone(), Vec::new());
        Ok(Some(Self { run, workspace, started_at, changes, left_out, denials, checked_writes }))
    }
}

pub(super) fn change_at<'a>(changes: &'a [Change], path: &Path) -> Option<&'a Change> {
    let found = changes.binary_search_by(|change| change.path.as_path().cmp(path));
    found.ok().map(|at| &changes[at])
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

/// The paths that a command is limited to, with all beneath them. With none, it is not limited.
pub struct Only(Vec<PathBuf>);

impl Only {
    /// A relative path starts at the workspace. The files may be gone, so no link is followed.
    pub fn new(paths: &[PathBuf], workspace: &Path) -> Self {
        let plain = |path: &PathBuf| {
            let mut plain = PathBuf::new();
            for part in workspace.join(path).components() {
                if part == Component::ParentDir { _ = plain.pop() } else { plain.push(part) }
            }
            plain
        };
        Self(paths.iter().map(plain).collect())
    }

    pub fn includes(&self, path: &Path) -> bool {
        self.0.is_empty() || self.0.iter().any(|given| path.starts_with(given))
    }

    /// Whether it includes this directory, or anything in it.
    pub fn meets(&self, dir: &Path) -> bool {
        self.includes(dir) || self.0.iter().any(|given| given.starts_with(dir))
    }

    /// The first of them that has none of `paths` at or beneath it.
    pub fn without_match<'a>(
        &self,
        paths: impl Iterator<Item = &'a Path> + Clone,
    ) -> Option<&Path> {
        let has_none = |given: &&PathBuf| !paths.clone().any(|path| path.starts_with(given));
        self.0.iter().find(has_none).map(PathBuf::as_path)
    }
}
