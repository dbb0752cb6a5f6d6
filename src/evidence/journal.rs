//! Reads the keeper's journal into the run's effects: what it changed and what it was refused.
//! Only the paths that the journal names are looked at; the workspace is never scanned.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::AtFlags;
use nix::sys::stat::{FileStat, SFlag, fstatat};
use nix::unistd::{UnlinkatFlags, unlinkat};
use serde::{Deserialize, Serialize};

use super::lines;
use super::receipt::{Change, ChangeKind, Denial, Effects};
use super::seen::Seen;
use super::undo::index::Index;
use super::undo::{self, Saved};
use crate::os_text;
use crate::session::stored::Stamped;
use crate::sys::dir::{Dir, file_type};

const MAX_CHANGES: usize = 10_000;
const MAX_REPOSITORIES: usize = 100;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    Touched {
        #[serde(with = "os_text")]
        path: PathBuf,
        before: Option<Stamp>,
        #[serde(default)]
        saved: Saved,
    },
    /// How many bytes may be saved for `undo`.
    UndoLimit(u64),
    /// An inode that was open to being written.
    Soiled(u64),
    Denied(Denial),
    DenialsOmitted(u64),
    Scratch(#[serde(with = "os_text")] PathBuf),
    ScratchGone(#[serde(with = "os_text")] PathBuf),
    Swept(#[serde(with = "os_text")] PathBuf),
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub inode: u64,
    length: i64,
    pub mode: u32,
    modified: (i64, i64),
    changed: (i64, i64),
}

impl Stamp {
    pub fn is_dir(&self) -> bool {
        self.mode & libc::S_IFMT == libc::S_IFDIR
    }

    pub fn of(stat: &FileStat) -> Self {
        let (modified, changed) =
            ((stat.st_mtime, stat.st_mtime_nsec), (stat.st_ctime, stat.st_ctime_nsec));
        Self { inode: stat.st_ino, length: stat.st_size, mode: stat.st_mode, modified, changed }
    }
}

/// The directory that holds `path`, reached through no link. `None` if there is no longer one.
fn parent_of(path: &Path) -> io::Result<Option<(Dir, &std::ffi::OsStr)>> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(ErrorKind::InvalidInput)?;
    match Dir::open_exactly(parent) {
        Ok(dir) => Ok(Some((dir, name))),
        Err(Errno::ENOENT | Errno::ENOTDIR | Errno::ELOOP) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}

/// Returns whether there was a file to remove.
pub fn remove_scratch(path: &Path) -> io::Result<bool> {
    let Some((dir, name)) = parent_of(path)? else { return Ok(false) };
    match unlinkat(&dir, name, UnlinkatFlags::NoRemoveDir) {
        Ok(()) => Ok(true),
        Err(Errno::ENOENT | Errno::EISDIR) => Ok(false),
        Err(errno) => Err(errno.into()),
    }
}

fn stamp_now(path: &Path) -> io::Result<Option<Stamp>> {
    let Some((dir, name)) = parent_of(path)? else { return Ok(None) };
    match fstatat(&dir, name, AtFlags::AT_SYMLINK_NOFOLLOW) {
        Ok(stat) => Ok((file_type(&stat) != SFlag::S_IFDIR).then(|| Stamp::of(&stat))),
        Err(Errno::ENOENT) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}

fn each_entry(journal: &Path, mut visit: impl FnMut(Entry) -> io::Result<()>) -> io::Result<()> {
    let mut result = Ok(());
    let file = match File::open(journal) {
        // The keeper died before it began, so nothing was done.
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        file => file?,
    };
    lines::each(file, |_, line| {
        // A torn line describes an act that was then not performed.
        if let Some(line) =
            line.and_then(|line| serde_json::from_slice::<Stamped<Entry>>(line).ok())
        {
            result = visit(line.body);
        }
        result.is_ok()
    })?;
    result
}

/// The refusals of a run that may still be going on, in which case each count is a lower bound.
pub fn denials_so_far(journal: &Path) -> io::Result<Vec<Denial>> {
    let mut denials = BTreeMap::new();
    each_entry(journal, |entry| {
        if let Entry::Denied(denial) = entry {
            denials.insert((denial.target.clone(), denial.operation), denial);
        }
        Ok(())
    })?;
    Ok(denials.into_values().collect())
}

/// Removes any scratch file that the keeper did not, and accounts for the run.
pub fn effects(
    journal: &Path,
    workspace: &Path,
    warnings: &mut Vec<String>,
) -> io::Result<Effects> {
    let relative = |path: &Path| undo::relative(path, workspace);
    let (mut undo_limit, mut has_changes) = (None, false);
    let (mut seen, mut denials, mut denials_omitted) = (Seen::default(), BTreeMap::new(), 0);
    let (mut scratch, mut swept) = (BTreeSet::new(), BTreeSet::new());
    each_entry(journal, |entry| {
        match entry {
            Entry::Touched { .. } => has_changes = true,
            Entry::UndoLimit(limit) => undo_limit = Some(limit),
            Entry::Soiled(inode) => _ = seen.insert(seen.key(inode))?,
            Entry::Denied(denial) => {
                _ = denials.insert((denial.target.clone(), denial.operation), denial)
            }
            Entry::DenialsOmitted(count) => denials_omitted = count,
            Entry::Scratch(path) => _ = scratch.insert(path),
            Entry::ScratchGone(path) => _ = scratch.remove(&path),
            Entry::Swept(path) => swept.extend(scratch.take(&path)),
        }
        Ok(())
    })?;
    // After a crash, the user may have put a file of their own under a scratch name.
    let last_entry = journal.metadata().and_then(|found| found.modified()).ok();
    let born = |path: &Path| path.symlink_metadata().and_then(|found| found.created()).ok();
    scratch.retain(|path| {
        born(path).zip(last_entry).is_none_or(|(born, last)| born <= last + Duration::from_secs(1))
    });
    for path in scratch {
        match remove_scratch(&path) {
            Ok(removed) => swept.extend(removed.then_some(path)),
            Err(error) => {
                warnings.push(format!("cannot remove the scratch file {}: {error}", path.display()))
            }
        }
    }

    // Git's own files sort last, so that they are the first to be left out.
    let mut changes = BTreeMap::new();
    let (mut changes_omitted, mut repositories) = (0, BTreeSet::new());
    let mut index =
        undo_limit.filter(|_| has_changes).map(|limit| Index::new(journal, workspace, limit));
    each_entry(journal, |entry| {
        let Entry::Touched { path, before, saved } = entry else { return Ok(()) };
        if !seen.insert(seen.key(path.as_os_str()))? {
            return Ok(());
        }
        let file = before.filter(|it| !it.is_dir());
        let kind = match (file, stamp_now(&path)) {
            (None, Ok(None)) => None,
            // What the agent has hidden behind a closed directory is taken to have changed.
            (None, _) => Some(ChangeKind::Created),
            (Some(_), Ok(None)) => Some(ChangeKind::Deleted),
            (Some(before), Ok(Some(now))) if is_unchanged(before, now, &seen)? => None,
            (Some(_), _) => Some(ChangeKind::Modified),
        };
        if let Some(Ok(Err(error))) = index
            .as_mut()
            .map(|index| index.as_mut().map(|it| it.add(&path, before, saved, kind.is_some())))
        {
            index = Some(Err(error));
        }
        let Some(kind) = kind else { return Ok(()) };
        if kind == ChangeKind::Created && repositories.len() < MAX_REPOSITORIES {
            repositories.extend(repository_of(&path).map(relative));
        }
        let path = relative(&path);
        changes.insert((path.iter().any(|name| name == ".git"), path), kind);
        if changes.len() > MAX_CHANGES {
            changes.pop_last();
            changes_omitted += 1;
        }
        Ok(())
    })?;
    // Where the set cannot be read, the answer is the one that saves less.
    let has = |key| seen.contains(key).unwrap_or(true);
    let finish = |index: Index| {
        index.finish(|path| has(seen.key(path.as_os_str())), |inode| has(seen.key(inode)))
    };
    let undo_left_out = match index.map(|index| index.and_then(finish)).transpose() {
        Ok(left_out) => left_out.or((!has_changes).then(Vec::new)),
        Err(error) => {
            warnings.push(format!("`diff` and `undo` cannot be used for this run: {error}"));
            None
        }
    };
    Ok(Effects {
        denials: Some(denials.into_values().collect()),
        denials_omitted: Some(denials_omitted),
        changes: Some(changes.into_iter().map(|((_, path), kind)| Change { path, kind }).collect()),
        changes_omitted: Some(changes_omitted),
        scratch_removed: Some(swept.iter().map(|path| relative(path)).collect()),
        undo_left_out,
        new_repositories: Some(repositories.into_iter().collect()),
    })
}

/// A file that was only renamed or linked has a new change time, and is the same file still.
fn is_unchanged(before: Stamp, now: Stamp, seen: &Seen) -> io::Result<bool> {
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
