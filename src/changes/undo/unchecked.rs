//! A config or a hook is checked only while its directory is a git directory. An undo that takes
//! back some files and not others must not put one that was never checked where git would use it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::plan::Moves;
use super::select::Items;
use crate::changes::Change;
use crate::changes::edit::Edit;
use crate::changes::record::change_at;
use crate::changes::version::{Found, Version};
use crate::contract::checked::{View, has_git_markers, is_named};
use crate::files::dir::Dir;

const CHECKED: [&str; 5] = ["config", "config.worktree", "commondir", "gitdir", "hooks"];

/// The moment that an undo or a redo goes back to. All that was in a git directory then was checked.
pub struct Past<'a> {
    /// Empty for a redo, whose items say it all.
    pub changes: &'a [Change],
    pub items: &'a Items,
    pub from: u32,
    /// When the run, or the undo, began.
    pub since: SystemTime,
    /// The paths under which something was not saved.
    pub incomplete: Vec<PathBuf>,
}

impl Past<'_> {
    /// A directory that the moves would leave as a git directory with unchecked files.
    pub fn unchecked_git_dir(&self, moves: &Moves) -> Option<PathBuf> {
        let placed = || moves.values().filter_map(|it| Some((&it.path, it.target.as_ref()?)));
        let dirs: BTreeSet<_> = placed().flat_map(|(path, _)| path.ancestors().skip(1)).collect();
        let will_have = |path: &Path| match moves.get(path) {
            // A directory stays if it holds other files.
            Some(it) => it.target.is_some() || is_occupied(path, moves),
            None => !matches!(Found::at(path), Ok(None)),
        };
        let is_unchecked = |dir: &&Path| {
            if is_named(dir, ".git") || !has_git_markers(|name| will_have(&dir.join(name))) {
                return false;
            }
            let was_git_dir = has_git_markers(|name| self.had(&dir.join(name)));
            let mut returning = placed().filter(|(path, it)| is_checked(dir, path, it));
            if returning.any(|(path, _)| !was_git_dir || self.is_cut(path)) {
                return true;
            } else if View::default().is_git_dir(dir) {
                return false;
            }
            let mut staying = files_in(dir).into_iter().filter(|path| !moves.contains_key(path));
            staying.any(|path| match Found::at(&path) {
                Ok(Some(found)) if is_checked(dir, &path, &found.version()) => {
                    !(was_git_dir && self.is_as_it_was(&path, &found))
                }
                found => found.is_err(),
            })
        };
        dirs.into_iter().find(is_unchecked).map(Into::into)
    }

    fn edits(&self, path: &Path) -> Option<Vec<Edit>> {
        let recorded = change_at(self.changes, path).map(|it| it.edits().into_owned());
        recorded.or_else(|| Some(self.items.get(path)?.edits.clone()))
    }

    /// Whether the moment lies within an edit, so that what the path held then is not known.
    fn is_cut(&self, path: &Path) -> bool {
        let mut edits = self.edits(path).into_iter().flatten();
        edits.any(|it| it.interval < self.from && self.from <= it.last_interval)
    }

    /// What a path with these edits held.
    fn version<'e>(&self, edits: &'e [Edit]) -> Option<&'e Version> {
        match edits.iter().find(|it| it.last_interval >= self.from) {
            Some(next) => next.before.as_ref().filter(|_| next.interval >= self.from),
            None => edits.last()?.after.as_ref(),
        }
    }

    /// Whether something was surely there.
    fn had(&self, path: &Path) -> bool {
        if let Some(edits) = self.edits(path) {
            return self.version(&edits).is_some();
        }
        let Ok(Some(found)) = Found::at(path) else { return false };
        // A directory changes with each name in it.
        let is_old_dir = found.metadata.is_dir()
            && found.metadata.created().is_ok_and(|at| at < self.since)
            && !self.incomplete.iter().any(|dir| path.starts_with(dir));
        is_old_dir || !found.has_changed_since(self.since)
    }

    fn is_as_it_was(&self, path: &Path, found: &Found) -> bool {
        match self.edits(path) {
            Some(edits) => {
                self.version(&edits).is_some_and(|it| Found::matching(path, it).is_some())
            }
            None => !found.has_changed_since(self.since),
        }
    }
}

/// Whether a run could not have put just anything at `path`, had `dir` been a git directory.
fn is_checked(dir: &Path, path: &Path, version: &Version) -> bool {
    let Some(first) = path.strip_prefix(dir).ok().and_then(|inner| inner.iter().next()) else {
        return false;
    };
    version.is(libc::S_IFLNK) || CHECKED.iter().any(|name| first.eq_ignore_ascii_case(name))
}

fn files_in(dir: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    if let Ok(held) = Dir::open_exactly(dir) {
        held.walk_all(Path::new(""), &mut |inner, _| files.push(dir.join(inner)));
    }
    files
}

fn is_occupied(dir: &Path, moves: &Moves) -> bool {
    files_in(dir).iter().any(|path| moves.get(path).is_none_or(|it| it.target.is_some()))
}
