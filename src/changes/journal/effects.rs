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

use super::{Entry, Notes, Saved, each_line, parse};
use crate::changes::edit::Edit;
use crate::changes::ignored::{Coverage, Ignored};
use crate::changes::index::Index;
use crate::changes::log::{History, Log, Traits};
use crate::changes::version::{self, Found};
use crate::changes::{git, is_sessions_own, relative};
use crate::files::dir::open_exactly;
use crate::files::id_set::IdSet;
use crate::plan::git::own::OwnRepository;
use crate::receipt::left_out::{LeftOut, Reason};
use crate::receipt::{Change, ChangeKind, Effects, count_git_file};

const MAX_CHANGES: usize = 10_000;
const MAX_GIT_DIRS: usize = 1000;
const MAX_REPOSITORIES: usize = 100;
/// More than the comparison of a changed file holds open at once.
const SPARE_DESCRIPTORS: usize = 8;

/// Removes any scratch file that the keeper did not, and accounts for the run.
pub fn effects(
    journal: &Path,
    workspace: &Path,
    applies_ignore_rules: bool,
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
        let walk = Walk { journal, workspace, applies_ignore_rules, is_over: true };
        let indexed = walk.index(&notes, seen, |path, kind, git_dir| {
            changes.add(path, kind, git_dir, workspace)
        })?;
        let warn = |error| {
            warnings.push(format!("`diff` and `undo` cannot be used for this run: {error}"))
        };
        undo_left_out = indexed.map_err(warn).ok().map(|(_, left_out)| left_out);
    }
    let files = changes.listed.into_iter().map(|(path, kind)| Change::of_file(path, kind));
    Ok(Effects {
        denials: Some(notes.denials.into_values().collect()),
        denials_omitted: Some(notes.denials_omitted),
        changes: Some(files.chain(changes.git_dirs).collect()),
        changes_omitted: Some(changes.omitted),
        scratch_removed: Some(notes.swept.iter().map(|path| relative(path, workspace)).collect()),
        new_repositories: Some(changes.repositories.into_iter().collect()),
        checked_writes: None,
        undo_left_out,
    })
}

/// The index of a run that is still going on. It changes nothing.
pub(in crate::changes) fn changes_so_far(
    journal: &Path,
    workspace: &Path,
    applies_ignore_rules: bool,
) -> io::Result<Indexed> {
    let mut seen = IdSet::default();
    let notes = Notes::read(journal, |inode| seen.insert(seen.key(inode)).map(drop))?;
    if !notes.has_touched {
        return Ok(Indexed::default());
    }
    Walk { journal, workspace, applies_ignore_rules, is_over: false }.index(
        &notes,
        seen,
        |_, _, _| {},
    )?
}

type Indexed = (Vec<crate::changes::Change>, Vec<LeftOut>);

struct Walk<'a> {
    journal: &'a Path,
    workspace: &'a Path,
    applies_ignore_rules: bool,
    is_over: bool,
}

/// A path's first entry in the journal, and what the ignore rules say of it.
struct Touch {
    path: PathBuf,
    before: Option<Stamp>,
    saved: Option<Saved>,
    is_dir: bool,
    coverage: Coverage,
}

impl Walk<'_> {
    /// Calls `on_change` with each changed file, and its git directory if it is git's own.
    /// The inner error is one that only `diff` and `undo` feel.
    fn index(
        &self,
        notes: &Notes,
        mut seen: IdSet,
        mut on_change: impl FnMut(&Path, ChangeKind, Option<PathBuf>),
    ) -> io::Result<io::Result<Indexed>> {
        let run = self.journal.parent().unwrap_or(self.journal);
        let ignored = self.applies_ignore_rules.then(|| Ignored::stored(run, self.workspace));
        let (mut ignored, mut log) = (ignored.transpose()?, Log::read(run)?);
        // No undo may bring back a file that was not allowed to remain.
        log.paths
            .retain(|path, it| !notes.were_scratch.contains(path) || it.edits[0].before.is_some());
        let limit = log.limit.or(notes.undo_limit).unwrap_or(0);
        let mut index = Index::new(self.journal, self.workspace, self.is_over.then_some(limit));
        each_line(self.journal, |line| {
            let Some(Entry::Touched { path, before, saved, is_dir }) = parse(line) else {
                return Ok(());
            };
            if is_sessions_own(&path, run) || !seen.insert(seen.key(path.as_os_str()))? {
                return Ok(());
            }
            let history = log.paths.remove(&path);
            let mut kind = compare(&path, before, &seen)?;
            if let Some(history) = &history {
                kind = by_content(kind, &path, &history.edits);
            }
            if let Some(kind) = kind {
                let logged = history.as_ref().and_then(|it| it.traits.git_dir.clone());
                let git_dir = logged.or_else(|| git::dir_around(&path, true, self.workspace, None));
                on_change(&path, kind, git_dir);
            }
            let Ok(open) = &mut index else { return Ok(()) };
            let added = match (history, &mut ignored) {
                // It is removed once the job's work is on its branch.
                _ if OwnRepository::around(&path).is_some() => {
                    let git_dir = git::dir_around(&path, is_dir, self.workspace, None);
                    let why = (git_dir.unwrap_or_default(), Reason::Git);
                    open.skip(&path, None, kind.is_some(), why)
                }
                (Some(history), _) => open.add(&path, history, kind.is_some()),
                (None, ignored) => {
                    let coverage = ignored.as_mut().map(|it| it.coverage(&path, is_dir));
                    let coverage = coverage.transpose()?.unwrap_or(Coverage::Covered);
                    self.add_unlogged(
                        open,
                        Touch { path, before, saved, is_dir, coverage },
                        kind.is_some(),
                    )
                }
            };
            if let Err(error) = added {
                index = Err(error);
            }
            Ok(())
        })?;
        // Where the set cannot be read, a file is not taken to be intact.
        let has = |key| seen.contains(key).unwrap_or(true);
        let was_touched = |path: &Path| has(seen.key(path.as_os_str()));
        Ok(index.and_then(|index| index.finish(was_touched, |inode| has(seen.key(inode)))))
    }

    /// A path that is left out, or that an earlier release saved, or whose notice a crash cut off.
    fn add_unlogged(&self, index: &mut Index, touch: Touch, is_changed: bool) -> io::Result<()> {
        let Touch { path, before, saved, is_dir, coverage } = touch;
        let git_dir = git::dir_around(&path, is_dir, self.workspace, None);
        let traits = Traits { ignored: matches!(coverage, Coverage::IgnoredFile), git_dir };
        let under = |depth| path.iter().take(depth).collect();
        let why = match (saved, coverage, traits.git_dir.clone()) {
            (Some(Saved::Skipped { reason, depth }), ..) => (under(depth), reason),
            (_, Coverage::Skipped { depth }, _) => (under(depth), Reason::Ignored),
            (Some(_), _, Some(git_dir)) if self.applies_ignore_rules => (git_dir, Reason::Git),
            (None, _, Some(_)) if before.is_some() && git::is_passing(&path) => return Ok(()),
            (Some(Saved::Unwanted), ..) => (path.clone(), Reason::Ignored),
            _ if index.is_full() => (self.workspace.to_owned(), Reason::OverLimit),
            (Some(Saved::Original { version, failure }), ..) if is_changed || is_dir => {
                let edits = vec![Edit { failure, ..Edit::open(Some(*version), 0) }];
                return index.add(&path, History { traits, edits }, is_changed);
            }
            (_, Coverage::IgnoredFile, _) => (path.clone(), Reason::Ignored),
            _ if before.is_some() => (self.workspace.to_owned(), Reason::OverLimit),
            _ => {
                let edits = vec![Edit::open(None, index.last_interval())];
                return index.add(&path, History { traits, edits }, is_changed);
            }
        };
        index.skip(&path, before, is_changed, why)
    }
}

/// Corrects what a file's status suggests by what the run's edits did to it.
fn by_content(kind: Option<ChangeKind>, path: &Path, edits: &[Edit]) -> Option<ChangeKind> {
    let (Some(first), Some(last)) = (edits.first(), edits.last()) else { return kind };
    match (kind, &first.before, &last.after) {
        // A write through `mmap` need not change the file's times.
        (None, Some(before), Some(after))
            if before.has_content() && !before.has_content_of(after) =>
        {
            edits.windows(2).all(|pair| pair[0].leads_to(&pair[1])).then_some(ChangeKind::Modified)
        }
        (Some(_), _, after)
            if edits.iter().all(|edit| edit.is_void() && edit.failure.is_none()) =>
        {
            let Ok(now) = Found::at(path) else { return kind };
            let now = now.map(|now| now.version_beside(&[after.as_ref()]));
            let is_someone_elses = edits.len() > 1 || !version::same(after.as_ref(), now.as_ref());
            kind.filter(|_| !is_someone_elses)
        }
        _ => kind,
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

#[derive(Default)]
struct Changes {
    listed: BTreeMap<PathBuf, ChangeKind>,
    git_dirs: Vec<Change>,
    omitted: u64,
    repositories: BTreeSet<PathBuf>,
}

impl Changes {
    fn add(&mut self, path: &Path, kind: ChangeKind, git_dir: Option<PathBuf>, workspace: &Path) {
        if kind == ChangeKind::Created && self.repositories.len() < MAX_REPOSITORIES {
            self.repositories.extend(repository_of(path).map(|dir| relative(dir, workspace)));
        }
        let path = relative(path, workspace);
        if let Some(git_dir) = git_dir
            && self.git_dirs.len() < MAX_GIT_DIRS
        {
            let git_dir = relative(&git_dir, workspace);
            return count_git_file(&mut self.git_dirs, git_dir, Change::of_file(path, kind));
        }
        self.listed.insert(path, kind);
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
