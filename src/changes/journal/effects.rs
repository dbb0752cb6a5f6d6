//! Turns the journal into the run's effects: what it changed and what it was refused.
//! Only the paths that the journal names are looked at.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::stat::fstat;

use stockade_keeper::record::entry::Stamp;
use stockade_keeper::record::scratch;

use super::{Entry, Notes, each_line, parse};
use crate::changes::ignored::{Coverage, Ignored, Skipped};
use crate::changes::index::Index;
use crate::changes::{Saved, relative};
use crate::files::dir::open_exactly;
use crate::files::id_set::IdSet;
use crate::receipt::left_out::{LeftOut, Reason};
use crate::receipt::{Change, ChangeKind, Effects};

const MAX_CHANGES: usize = 10_000;
const MAX_REPOSITORIES: usize = 100;
/// More than the comparison of a changed file holds open at once.
const SPARE_DESCRIPTORS: usize = 8;

/// Removes any scratch file that the keeper did not, and accounts for the run.
pub fn effects(
    journal: &Path,
    workspace: &Path,
    mut ignored: Option<Ignored>,
    warnings: &mut Vec<String>,
) -> io::Result<Effects> {
    // It holds the inodes that could be written, and then the paths that have been compared.
    let mut seen = IdSet::default();
    let mut notes = Notes::read(journal, |inode| seen.insert(seen.key(inode)).map(drop))?;
    sweep(journal, &mut notes, warnings);
    let (mut changes, mut undo_left_out) = (Changes::default(), Some(Vec::new()));
    if notes.has_touched {
        // A file that could not be opened for want of a descriptor would be taken to have changed.
        let spare = (0..SPARE_DESCRIPTORS).map(|_| std::fs::File::open(journal));
        drop(spare.collect::<io::Result<Vec<_>>>()?);
        let mut index = Index::new(journal, workspace, notes.undo_limit.unwrap_or(0));
        each_line(journal, |line| {
            let Some(Entry::Touched { path, before, mut saved, is_dir }) = parse(line) else {
                return Ok(());
            };
            if !seen.insert(seen.key(path.as_os_str()))? {
                return Ok(());
            }
            let kind = compare(&path, before, &seen)?;
            if let Some(ignored) = &mut ignored {
                saved = within_coverage(saved, ignored.coverage(&path, is_dir)?, &path);
            }
            if let Ok(open) = &mut index
                && let Err(error) = open.add(&path, before, saved, kind.is_some())
            {
                index = Err(error);
            }
            if let Some(kind) = kind {
                changes.add(&path, kind, workspace);
            }
            Ok(())
        })?;
        let warn = |error| {
            warnings.push(format!("`diff` and `undo` cannot be used for this run: {error}"))
        };
        undo_left_out = index.and_then(|index| finish(index, &seen)).map_err(warn).ok();
    }
    Ok(Effects {
        denials: Some(notes.denials.into_values().collect()),
        denials_omitted: Some(notes.denials_omitted),
        changes: Some(
            changes.listed.into_iter().map(|((_, path), kind)| Change { path, kind }).collect(),
        ),
        changes_omitted: Some(changes.omitted),
        scratch_removed: Some(notes.swept.iter().map(|path| relative(path, workspace)).collect()),
        new_repositories: Some(changes.repositories.into_iter().collect()),
        checked_writes: None,
        undo_left_out,
    })
}

/// The keeper knows only which directories are left out. This applies the rules to the path itself.
fn within_coverage(saved: Saved, coverage: Coverage, path: &Path) -> Saved {
    match (coverage, saved) {
        (Coverage::Covered, saved) => saved,
        (Coverage::IgnoredFile, Saved::Original(mut original)) => {
            original.ignored = true;
            Saved::Original(original)
        }
        (Coverage::IgnoredFile, _) => {
            Saved::Skipped { reason: Reason::Ignored, depth: path.iter().count() }
        }
        (Coverage::Skipped(Skipped { reason, depth }), _) => Saved::Skipped { reason, depth },
    }
}

fn sweep(journal: &Path, notes: &mut Notes, warnings: &mut Vec<String>) {
    // After a crash, the user may have put a file of their own under a scratch name.
    let is_the_runs = |path: &PathBuf| {
        let last_entry = journal.metadata().and_then(|found| found.modified()).ok();
        let born = path.symlink_metadata().and_then(|found| found.created()).ok();
        born.zip(last_entry).is_none_or(|(born, last)| born <= last + Duration::from_secs(1))
    };
    for path in std::mem::take(&mut notes.scratch).into_iter().filter(is_the_runs) {
        match scratch::remove_file(&path).map_err(io::Error::from) {
            Ok(true) => _ = notes.swept.insert(path),
            Ok(false) => {}
            Err(error) => {
                warnings.push(format!("cannot remove the scratch file {}: {error}", path.display()))
            }
        }
    }
}

fn finish(index: Index, seen: &IdSet) -> io::Result<Vec<LeftOut>> {
    // Where the set cannot be read, a file is not taken to be intact.
    let has = |key| seen.contains(key).unwrap_or(true);
    index.finish(|path| has(seen.key(path.as_os_str())), |inode| has(seen.key(inode)))
}

#[derive(Default)]
struct Changes {
    /// Git's own files sort last, so that they are the first to be left out.
    listed: BTreeMap<(bool, PathBuf), ChangeKind>,
    omitted: u64,
    repositories: BTreeSet<PathBuf>,
}

impl Changes {
    fn add(&mut self, path: &Path, kind: ChangeKind, workspace: &Path) {
        if kind == ChangeKind::Created && self.repositories.len() < MAX_REPOSITORIES {
            self.repositories.extend(repository_of(path).map(|dir| relative(dir, workspace)));
        }
        let path = relative(path, workspace);
        self.listed.insert((path.iter().any(|name| name == ".git"), path), kind);
        if self.listed.len() > MAX_CHANGES {
            self.listed.pop_last();
            self.omitted += 1;
        }
    }
}

/// A directory counts as nothing.
fn compare(path: &Path, before: Option<Stamp>, seen: &IdSet) -> io::Result<Option<ChangeKind>> {
    let now = match open_exactly(path, OFlag::O_NOFOLLOW).and_then(fstat) {
        Err(Errno::ENOENT | Errno::ENOTDIR | Errno::ELOOP) => Ok(None),
        now => now.map(|now| Some(Stamp::of(&now)).filter(|now| !now.is_dir())),
    };
    Ok(match (before.filter(|it| !it.is_dir()), now) {
        (None, Ok(None)) => None,
        // What the agent has hidden behind a closed directory is taken to have changed.
        (None, _) => Some(ChangeKind::Created),
        (Some(_), Ok(None)) => Some(ChangeKind::Deleted),
        (Some(before), Ok(Some(now))) if is_unchanged(before, now, seen)? => None,
        (Some(_), _) => Some(ChangeKind::Modified),
    })
}

/// A file that was only renamed or linked has a new change time, and is the same file still.
fn is_unchanged(before: Stamp, now: Stamp, seen: &IdSet) -> io::Result<bool> {
    Ok(before == now
        || before == Stamp { changed: before.changed, ..now }
            && !seen.contains(seen.key(now.inode))?)
}

/// The repository that a new file marks: a `.git` pointer, or the `HEAD` of a git directory.
fn repository_of(path: &Path) -> Option<&Path> {
    let dir = path.parent()?;
    if path.ends_with(".git") {
        return Some(dir);
    }
    let is_git_dir =
        path.ends_with("HEAD") && (dir.join("objects").exists() || dir.ends_with(".git"));
    is_git_dir.then(|| dir.parent().filter(|_| dir.ends_with(".git")).unwrap_or(dir))
}
