//! Finds what someone else has changed since an operation was planned, and what must stay with it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use super::history::{Move, Operation, system_time};
use super::repository::others_files;
use crate::changes::database;
use crate::changes::version::{self, Found, Version, is_dir};

pub enum Progress {
    Pending,
    Done,
    Overtaken,
}

pub fn progress(planned: &Move, found: Option<&Found>) -> Progress {
    let (before, target) = (planned.now.as_ref(), planned.target.as_ref());
    let status = |it: &Version| (it.inode, it.mode, it.length, it.modified);
    if planned.is_idle || planned.is_left {
        return Progress::Done;
    } else if found.map(|it| status(&it.version())) == before.map(status) {
        return Progress::Pending;
    }
    let now = found.map(|found| found.version_beside(&[target, before]));
    let is_halfway = match &now {
        None => target.is_some() && is_dir(before) != is_dir(target),
        Some(now) if now.is(libc::S_IFDIR) => is_dir(before) || is_dir(target),
        Some(now) => planned.is_in_place() && target.is_some_and(|it| it.has_content_of(now)),
    };
    match now.as_ref() {
        _ if is_halfway => Progress::Pending,
        now if version::same(target, now) => Progress::Done,
        now if version::same(before, now) => Progress::Pending,
        _ => Progress::Overtaken,
    }
}

/// The files that someone has added to a database, or to a repository that is to be removed.
/// Each comes with one of the `pending` moves of its group.
pub fn additions(operation: &Operation, pending: &BTreeSet<usize>) -> Vec<(usize, PathBuf)> {
    let (mut added, mut databases) = (Vec::new(), BTreeMap::new());
    for &at in pending {
        let planned = &operation.moves[at];
        databases.extend(planned.database.as_ref().map(|main| (main, at)));
        let others = others_files(planned, |path| operation.move_at(path));
        added.extend(others.into_iter().map(|path| (at, path)));
    }
    let planned_at = system_time(&operation.at);
    for (main, at) in databases {
        let is_added = |path: &PathBuf| {
            let found = Found::at(path).ok().flatten().filter(|it| it.metadata.len() > 0);
            found.is_some_and(|found| match operation.move_at(path) {
                Some(planned) if !planned.is_idle => false,
                Some(idle) => {
                    idle.now.as_ref().is_none_or(|it| Found::matching(path, it).is_none())
                }
                None => found.has_changed_since(planned_at),
            })
        };
        let files = database::files_of(main).filter(|path| !database::is_derived(path));
        added.extend(files.filter(is_added).map(|path| (at, path)));
    }
    added
}

/// The moves in `first`, and the `pending` ones that cannot be made without them: the rest of a
/// group, the other half of a rename, and the removal of a directory around one.
pub fn with_dependents(
    operation: &Operation,
    first: Vec<usize>,
    pending: &BTreeSet<usize>,
) -> BTreeSet<usize> {
    let mut tied_to = HashMap::<&Path, Vec<usize>>::new();
    for &at in pending {
        let planned = &operation.moves[at];
        for path in [planned.group(), &planned.path].into_iter().chain(planned.twin.as_deref()) {
            tied_to.entry(path).or_default().push(at);
        }
    }
    let pending_at: HashMap<_, _> =
        pending.iter().map(|&at| (operation.moves[at].path.as_path(), at)).collect();
    let (mut left, mut next) = (BTreeSet::new(), first);
    while let Some(at) = next.pop() {
        let planned = &operation.moves[at];
        if !left.insert(at) {
            continue;
        }
        next.extend(planned.twin.as_deref().and_then(|twin| pending_at.get(twin)));
        if planned.is_incidental() {
            continue;
        }
        let is_removed =
            |dir: &&Path| operation.move_at(dir).is_some_and(|it| !is_dir(it.target.as_ref()));
        let around = planned.path.ancestors().skip(1).take_while(is_removed);
        let tied = [planned.group(), &planned.path].into_iter();
        next.extend(tied.chain(around).filter_map(|path| tied_to.remove(path)).flatten());
    }
    left
}
