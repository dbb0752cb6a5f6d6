//! Tells whether a version of a file is a run's work, and whether that run's write was checked.

use std::collections::HashSet;
use std::path::Path;
use std::time::SystemTime;

use serde::Deserialize;

use super::history::{Move, system_time};
use crate::changes::record::{Record, change_at};
use crate::changes::revert::Texts;
use crate::changes::version::{self, Version};
use crate::contract::Contract;
use crate::contract::checked::{Roles, View, is_named};
use crate::session::state::State;
use crate::session::{RunDir, stored};

/// What a run changed, and what it was held to.
pub struct Author {
    pub record: Record,
    /// `None` if the run's `run.json` is damaged.
    pub contract: Option<Contract>,
}

impl Author {
    pub fn of(run: &RunDir) -> Option<Self> {
        Record::of(run).ok().flatten().map(Self::with)
    }

    fn with(record: Record) -> Self {
        #[derive(Deserialize)]
        struct Launch {
            contract: Contract,
        }
        let launch = stored::read_history::<Launch>(&record.run.record()).ok().flatten();
        Self { record, contract: launch.map(|it| it.contract) }
    }

    /// The runs of every session that changed one of `paths`, oldest first.
    pub fn all_of(paths: &[&Path], state: &State) -> Vec<Self> {
        let sessions = state.session_dirs().unwrap_or_default();
        let runs = sessions.iter().filter(|it| !it.is_imported()).flat_map(|it| it.runs());
        let records = runs.filter_map(|run| Record::of(&run).ok()?);
        let concerned =
            |record: &Record| paths.iter().any(|path| change_at(&record.changes, path).is_some());
        let mut all: Vec<_> = records.filter(concerned).map(Self::with).collect();
        all.sort_by_key(Self::started);
        all
    }

    pub fn started(&self) -> SystemTime {
        system_time(&self.record.started_at)
    }

    /// Whether the run made this content, or found it there. `None` if it did neither.
    pub fn has_made(&self, path: &Path, version: &Version) -> Option<bool> {
        let edits = change_at(&self.record.changes, path)?.edits();
        let is_it = |it: &Option<Version>| it.as_ref().is_some_and(|it| it.has_content_of(version));
        if is_it(&edits[0].before) {
            return Some(false);
        }
        edits.iter().any(|edit| is_it(&edit.after)).then_some(true)
    }

    /// Whether any of the run's work is in the target of a move. A removal can be its work too.
    pub fn has_work_in(&self, planned: &Move) -> bool {
        let Some(change) = change_at(&self.record.changes, &planned.path) else { return false };
        let (mut edits, target) = (change.edits().into_owned(), planned.target.as_ref());
        let original = edits[0].before.clone();
        if let Some(from) = planned.undoes_from {
            edits.retain(|edit| edit.last_interval < from);
        }
        edits.retain(|edit| !edit.is_void());
        if edits.is_empty() || version::same(original.as_ref(), target) {
            return false;
        }
        let Some(target) = target.filter(|_| !planned.is_merged) else { return true };
        // Someone may have replaced the file since, with one that has none of the run's lines.
        let texts = Texts::new(&self.record.run.path);
        let places: Vec<_> = planned.copy_of.iter().map(|it| it.as_path()).collect();
        let text = |version: &Version| texts.of(version, &places);
        let Some(wanted) = text(target) else { return true };
        let old = original.as_ref().and_then(text).unwrap_or_default();
        let old: HashSet<_> = old.lines().collect();
        let new: HashSet<_> =
            wanted.lines().filter(|line| !line.is_empty() && !old.contains(line)).collect();
        edits.iter().filter_map(|edit| edit.after.as_ref()).any(|made| {
            made.has_content_of(target)
                || text(made).is_none_or(|made| made.lines().any(|line| new.contains(line)))
        })
    }

    /// Whether the path was among those that the run's plan had checked.
    pub fn had_listed(&self, path: &Path, fallback: &Contract, view: &View) -> bool {
        let contract = self.contract.as_ref().unwrap_or(fallback);
        Roles { contract, workspace: &self.record.workspace }.of(path, view).is_some()
    }

    /// Whether the run could leave this at `path` only because the checks accepted it.
    pub fn was_checked(
        &self,
        path: &Path,
        version: Option<&Version>,
        fallback: &Contract,
        view: &View,
    ) -> bool {
        // A path can become checked while a run lasts, and then stays so.
        let last = change_at(&self.record.changes, path).map(|change| change.after.as_ref());
        let is_last = last.is_some_and(|last| version::same(last, version));
        is_last && self.record.checked_writes.iter().any(|it| it == path)
            || self.had_listed(path, fallback, view) && !self.is_in_later_git_dir(path, view)
    }

    /// Whether someone else has made a git directory around `path` since the run began.
    fn is_in_later_git_dir(&self, path: &Path, view: &View) -> bool {
        let mut dirs = path.ancestors().skip(1).take_while(|dir| !is_named(dir, ".git"));
        let Some(dir) = dirs.find(|dir| view.is_git_dir(dir)) else { return false };
        let is_later = |name: &&str| {
            let marker = dir.join(name);
            let born = marker.symlink_metadata().and_then(|it| it.created());
            born.is_ok_and(|at| at > self.started())
                && change_at(&self.record.changes, &marker).is_none()
        };
        !dir.iter().any(|name| name == ".git") && ["objects", "refs"].iter().any(is_later)
    }
}
