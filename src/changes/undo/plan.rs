//! Compares the chosen edits with what is there now, and decides what each path is to hold.
//! It changes nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::history::{Move, Orphaned};
use super::select::{Item, Items};
use crate::changes::edit::Edit;
use crate::changes::revert::{Reverted, Texts, revert, stretches};
use crate::changes::version::{self, Found, Version, is_dir};
use crate::changes::{database, git};
use crate::files::dir::Dir;
use crate::plan::git::rebase;

pub type Moves = BTreeMap<PathBuf, Move>;

pub struct Planner<'a> {
    pub texts: Texts<'a>,
    /// A file that has changed since then, and has no edits, was changed by someone else.
    pub since: SystemTime,
    pub moves: Moves,
    pub orphaned: Vec<Orphaned>,
    /// The refs that cannot be removed, since they no longer have a file of their own.
    pub packed_refs: Vec<PathBuf>,
    /// The conflicts that would bring back the name of something that git has pruned.
    pub pruned: Vec<PathBuf>,
}

impl Planner<'_> {
    pub fn add(&mut self, items: &Items) -> io::Result<()> {
        let mut databases = BTreeMap::<&Path, Vec<Move>>::new();
        for (path, item) in items {
            match &item.database {
                Some(main) => databases.entry(main).or_default().push(database_move(path, item)),
                None => {
                    let planned = self.plain_move(path, item);
                    self.moves.extend(planned.map(|it| (path.clone(), it)));
                }
            }
        }
        for (main, members) in databases {
            self.add_database(main, members);
        }
        let homeless = self.moves.values().filter(|it| it.target.is_some() && it.git_dir.is_none());
        let homeless = homeless.filter(|it| lacks_directory(&self.moves, &it.path));
        for path in homeless.map(|it| it.path.clone()).collect::<Vec<_>>() {
            self.moves.entry(path).and_modify(|it| it.is_conflict = true);
        }
        self.check_repositories(items)
    }

    fn plain_move(&mut self, path: &Path, item: &Item) -> Option<Move> {
        let (mut planned, has_writer) = look(path, item);
        let name = git::name_in(item.git_dir.as_deref(), path);
        let mut places = vec![path];
        places.extend(item.places.iter().map(PathBuf::as_path));
        let reverted = match name.as_deref().is_none_or(git::is_mergeable) {
            _ if planned.is_unread || item.is_doubtful => Reverted::Conflict,
            true => revert(&item.edits, planned.now.clone(), &mut self.texts, &places),
            false => revert(&item.edits, planned.now.clone(), &mut self.texts, &[]),
        };
        match reverted {
            Reverted::To(target) => {
                planned.is_merged = !version::same(planned.target.as_ref(), (*target).as_ref());
                planned.target = *target;
            }
            Reverted::Conflict
                if name.as_deref().is_some_and(git::is_incidental) && !planned.is_unread =>
            {
                return None;
            }
            Reverted::Conflict => planned.is_conflict = true,
        }
        if rebase::may_hold_commands(path) && item.from.is_some_and(|from| from > 0) {
            planned.target = self.disarmed(path, planned.target.take());
        }
        if is_done(&planned, item) && !hides_work(&planned) {
            let was_left = item.edits.last().is_some_and(|last| last.after.is_some());
            let inner = item.git_dir.as_ref().and_then(|dir| path.strip_prefix(dir).ok());
            if was_left && inner.is_some_and(|inner| is_packed_ref(&planned, inner)) {
                self.packed_refs.push(planned.path);
            }
            return None;
        }
        planned.is_conflict |= has_writer;
        Some(planned)
    }

    /// A version from the middle of a run was never checked, as the one that it left was.
    fn disarmed(&mut self, path: &Path, version: Option<Version>) -> Option<Version> {
        let Some(file) = version.as_ref().filter(|it| it.has_content()) else { return version };
        let text = self.texts.of(file, &[path]);
        if text.is_none() && self.texts.is_damaged(file) {
            // It is left out for that later.
            return version;
        }
        let disarmed = text.and_then(|text| rebase::disarmed(path, text.as_bytes()));
        disarmed.map(|bytes| self.texts.make(file, bytes))
    }

    fn add_database(&mut self, main: &Path, mut members: Vec<Move>) {
        if members.iter().all(|it| it.is_idle && !hides_work(it) || it.is_incidental()) {
            return;
        }
        for path in database::files_of(main) {
            let is_new = |found: &Found| found.has_changed_since(self.since);
            let found =
                Found::at(&path).ok().flatten().filter(|it| it.metadata.is_file() && is_new(it));
            if let Some(found) = found.filter(|_| members.iter().all(|it| it.path != path)) {
                // A side file goes, and what the main file held before is not known.
                let unknown = Version { sha256: Some(String::new()), ..found.version() };
                let before = (path == main).then_some(unknown);
                let edits = vec![Edit::between(before.clone(), before)];
                let item = Item { edits, database: Some(main.to_owned()), ..Item::default() };
                members.push(database_move(&path, &item));
            }
        }
        self.moves.extend(members.into_iter().map(|it| (it.path.clone(), it)));
    }
}

/// A move to the state before all of the edits, and whether some program has the file open to write it.
fn look(path: &Path, item: &Item) -> (Move, bool) {
    let versions =
        item.edits.iter().rev().flat_map(|edit| [edit.after.as_ref(), edit.before.as_ref()]);
    let found = Found::at(path);
    let file = found.as_ref().ok().and_then(Option::as_ref);
    let others = stretches(&item.edits).skip(1).filter_map(|stretch| stretch[0].before.clone());
    let planned = Move {
        path: path.to_owned(),
        overwritten: others.filter(Version::has_content).collect(),
        now: file.map(|file| file.version_beside(&versions.collect::<Vec<_>>())),
        target: item.edits.first().and_then(|first| first.before.clone()),
        is_unread: found.is_err(),
        git_dir: item.git_dir.clone(),
        database: item.database.clone(),
        undoes_from: item.from,
        ..Move::default()
    };
    (planned, file.is_some_and(|file| file.has_writer() == Some(true)))
}

/// Nothing is merged in a database, and a change to any of its files is a conflict.
fn database_move(path: &Path, item: &Item) -> Move {
    let (mut planned, has_writer) = look(path, item);
    let after = item.edits.last().and_then(|last| last.after.as_ref());
    // A reader may leave an empty side file behind, or take one away.
    let [after, now] = [after, planned.now.as_ref()].map(|it| it.filter(|it| it.length > 0));
    let is_shared =
        item.edits.iter().any(|edit| edit.is_mixed) || stretches(&item.edits).nth(1).is_some();
    let is_as_left =
        version::same(after, now) && !is_shared && !item.is_doubtful && !planned.is_unread;
    planned.is_conflict = has_writer || !is_as_left && !database::is_derived(path);
    planned.is_idle = is_done(&planned, item);
    if planned.is_idle {
        planned.now.clone_from(&planned.target);
    }
    planned
}

/// Whether someone else's version is gone, though the path may be as it was before the run.
fn hides_work(planned: &Move) -> bool {
    let is_gone = |theirs| !version::same(Some(theirs), planned.now.as_ref());
    planned.is_conflict && planned.overwritten.iter().any(is_gone)
}

fn is_done(planned: &Move, item: &Item) -> bool {
    let (now, target) = (planned.now.as_ref(), planned.target.as_ref());
    let after = item.edits.last().and_then(|last| last.after.as_ref());
    let is_as_left = now.zip(after).is_some_and(|(now, after)| {
        (now.inode, now.owner) == (after.inode, after.owner)
            && (now.modified == after.modified || now.is(libc::S_IFDIR))
    });
    !planned.is_unread
        && version::same(target, now)
        && !(is_as_left && version::differs_otherwise(target, after))
}

/// Whether a ref that the run made has only moved into `packed-refs`, as `git gc` moves it.
fn is_packed_ref(planned: &Move, inner: &Path) -> bool {
    let listed = || {
        let file = Dir::open_file_exactly(&planned.git_dir.as_ref()?.join("packed-refs")).ok()?;
        let ending = format!(" {}", inner.to_str()?);
        let mut lines =
            io::BufRead::lines(io::BufReader::new(io::Read::take(file, git::index::MAX_SIZE)));
        Some(lines.any(|line| line.is_ok_and(|line| line.ends_with(&ending))))
    };
    planned.now.is_none() && inner.starts_with("refs") && listed() == Some(true)
}

/// Whether the directory that `path` is in will not be there, unless it is made for it.
pub fn lacks_directory(moves: &Moves, path: &Path) -> bool {
    let Some(dir) = path.parent() else { return false };
    match moves.get(dir) {
        // One that is to be removed stays if it holds something.
        Some(it) => !(is_dir(it.target.as_ref()) || it.target.is_none() && is_dir(it.now.as_ref())),
        None => Found::at(dir).is_ok_and(|found| found.is_none_or(|it| !it.metadata.is_dir())),
    }
}

/// Takes out each conflict and all that goes together with it, and returns the conflicts.
pub fn skip_conflicts(moves: &mut Moves) -> Vec<PathBuf> {
    let conflicts = || moves.values().filter(|it| it.is_conflict);
    let skipped: Vec<_> = conflicts().map(|it| it.path.clone()).collect();
    let groups: BTreeSet<_> = conflicts().map(|it| it.group().to_owned()).collect();
    // What lies in a directory that does not come back cannot come back either.
    let barred: BTreeSet<_> =
        conflicts().filter(|it| !is_dir(it.now.as_ref())).map(|it| it.path.clone()).collect();
    moves.retain(|path, it| {
        !groups.contains(it.group()) && !path.ancestors().any(|dir| barred.contains(dir))
    });
    skipped
}

/// Takes out all in a directory, with the rest of its groups and the other halves of its renames.
pub fn skip_directory(moves: &mut Moves, dir: &Path) {
    let inside = || moves.values().filter(|it| it.path.starts_with(dir));
    let groups: BTreeSet<_> = inside().map(|it| it.group().to_owned()).collect();
    let twins: BTreeSet<_> = inside().filter_map(|it| it.twin.clone()).collect();
    moves.retain(|path, it| !groups.contains(it.group()) && !twins.contains(path));
}
