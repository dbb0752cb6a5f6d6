//! Chooses the edits that an undo or a redo takes back.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use super::history::Operation;
use crate::changes::edit::Edit;
use crate::changes::record::{Only, Record, change_at};
use crate::changes::version::{Found, is_dir};
use crate::changes::{Change, database};

/// A path, and its edits that are to be taken back. There is at least one.
#[derive(Default)]
pub struct Item {
    pub edits: Vec<Edit>,
    /// The interval from which they were chosen. `None` for a redo.
    pub from: Option<u32>,
    /// The edits hold more than was asked for, or than the run is known to have done.
    pub is_doubtful: bool,
    pub git_dir: Option<PathBuf>,
    pub database: Option<PathBuf>,
    /// Other files that may have the content of its versions.
    pub places: Vec<PathBuf>,
}

pub type Items = BTreeMap<PathBuf, Item>;

pub struct Selection<'a> {
    pub record: &'a Record,
    pub from: u32,
    pub only: &'a Only,
    pub undone: HashMap<&'a Path, u32>,
}

impl<'a> Selection<'a> {
    pub fn items(&self) -> Items {
        let changes = &self.record.changes;
        let is_there =
            |path: &Path| change_at(changes, path).is_some() || database::is_on_disk(path);
        let mut groups = BTreeMap::<&Path, (bool, Vec<&Change>)>::new();
        for change in changes {
            let git_dir = change.traits.git_dir.as_deref();
            let main =
                git_dir.is_none().then(|| database::around(&change.path, is_there)).flatten();
            let (is_database, members) =
                groups.entry(git_dir.or(main).unwrap_or(&change.path)).or_default();
            *is_database |= main.is_some();
            members.push(change);
        }
        let mut items = Items::new();
        for (root, (is_database, members)) in groups {
            if !members.iter().any(|change| self.only.includes(&change.path)) {
                continue;
            } else if is_database {
                items.extend(self.database(root, &members));
            } else {
                items.extend(members.iter().filter_map(|change| self.item(change, self.from)));
            }
        }
        // A file needs the directories that it was in.
        let above: BTreeSet<_> = items.keys().flat_map(|path| path.ancestors().skip(1)).collect();
        let gone = above
            .into_iter()
            .filter(|dir| !items.contains_key(*dir) && Found::directory_at(dir).is_none());
        let gone = gone.filter_map(|dir| self.item(change_at(changes, dir)?, self.from));
        let gone: Vec<_> = gone.filter(|(_, item)| is_dir(item.edits[0].before.as_ref())).collect();
        items.extend(gone);
        items
    }

    /// The path's edits that have not been taken back yet.
    fn pending(&self, change: &Change) -> Vec<Edit> {
        let mut edits = change.edits().into_owned();
        if let Some(&undone) = self.undone.get(change.path.as_path()) {
            edits.retain(|edit| edit.last_interval < undone);
        }
        edits
    }

    fn item(&self, change: &Change, from: u32) -> Option<(PathBuf, Item)> {
        let mut edits = self.pending(change);
        edits.retain(|edit| edit.last_interval >= from);
        let is_cut = edits.first()?.interval < self.from && edits.iter().any(|it| !it.is_void());
        let item = Item {
            edits,
            from: Some(from),
            is_doubtful: is_cut || !change.is_certain,
            git_dir: change.traits.git_dir.clone(),
            database: None,
            places: change.found_at.iter().cloned().collect(),
        };
        Some((change.path.clone(), item))
    }

    /// All of a database's files, from a moment at which the run had none of them open.
    fn database(&self, main: &Path, members: &[&Change]) -> Items {
        let edits: Vec<_> = members.iter().flat_map(|change| self.pending(change)).collect();
        let changing =
            edits.iter().filter(|edit| edit.last_interval >= self.from && !edit.is_void());
        let Some(mut from) = changing.map(|edit| edit.interval).min() else { return Items::new() };
        while let Some(edit) =
            edits.iter().find(|it| it.interval < from && from <= it.last_interval)
        {
            from = edit.interval;
        }
        let item = |change: &&Change| {
            let (path, item) = self.item(change, from).unwrap_or_else(|| {
                let last = self.pending(change).pop().map(|edit| edit.after);
                let state = last.unwrap_or_else(|| change.edits()[0].before.clone());
                let edits = vec![Edit::between(state.clone(), state)];
                (change.path.clone(), Item { edits, ..Item::default() })
            });
            (path, Item { database: Some(main.to_owned()), ..item })
        };
        members.iter().map(item).collect()
    }
}

/// What an undo did, as edits to take back.
pub fn items_of(undo: &Operation) -> Items {
    let items = undo.moves.iter().enumerate().filter(|(_, it)| !it.is_left).map(|(at, it)| {
        // The rest of the undo's versions were to be had from the run's pack.
        let places = [undo.kept(&it.path), undo.merged(at)].into_iter().chain(it.copy_of.clone());
        let item = Item {
            edits: vec![Edit::between(it.now.clone(), it.target.clone())],
            git_dir: it.git_dir.clone(),
            database: it.database.clone(),
            places: places.collect(),
            ..Item::default()
        };
        (it.path.clone(), item)
    });
    items.collect()
}
