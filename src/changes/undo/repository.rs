//! Judges the moves in a git directory together. Each may be right by itself, and still leave a
//! repository that is broken, or that has lost someone's commits.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::history::{Move, Orphaned};
use super::plan::Planner;
use super::select::Items;
use crate::changes::git::{self, layout::Place};
use crate::changes::revert::stretches;
use crate::changes::version::{Found, Version, is_dir};
use crate::contract::checked::View;
use crate::files::dir::Dir;
use crate::plan::git::store::{loose_path, name_from_hex};

/// If `planned` removes a git directory, what lies in that and has no move.
pub fn others_files<'a>(
    planned: &Move,
    move_at: impl Fn(&Path) -> Option<&'a Move>,
) -> Vec<PathBuf> {
    let (dir, mut others) = (&planned.path, Vec::new());
    if is_dir(planned.now.as_ref())
        && !is_dir(planned.target.as_ref())
        && View::default().is_git_dir(dir)
        && let Ok(held) = Dir::open_exactly(dir)
    {
        held.walk_all(Path::new(""), &mut |inner, _| {
            others.extend(Some(dir.join(inner)).filter(|path| move_at(path).is_none()));
        });
    }
    others
}

pub fn place_of(planned: &Move) -> Option<Place> {
    Place::of(planned.git_dir.as_ref()?, &planned.path)
}

/// The commit that each line of a reflog leads to.
pub fn logged(log: &str) -> impl DoubleEndedIterator<Item = &str> {
    log.lines().filter_map(|line| line.split(' ').nth(1))
}

/// The planned moves, and the edits that they take back.
pub struct Outlook<'a> {
    pub planner: &'a Planner<'a>,
    items: &'a Items,
}

impl Planner<'_> {
    pub fn check_repositories(&mut self, items: &Items) -> io::Result<()> {
        self.add_others_files()?;
        let outlook = Outlook { planner: self, items };
        let (pruned, mut orphaned) = (outlook.lacking_objects(), Vec::new());
        let mut conflicts = pruned.clone();
        for planned in self.moves.values() {
            let Some(place) = place_of(planned) else { continue };
            if planned.is_conflict {
                orphaned.extend(outlook.orphans(planned, &place));
            } else if place.name == Path::new("index") && outlook.has_head_moved(planned, &place) {
                conflicts.push(planned.path.clone());
            }
        }
        orphaned.sort();
        orphaned.dedup();
        (self.orphaned, self.pruned) = (orphaned, pruned);
        for path in conflicts {
            self.moves.entry(path).and_modify(|it| it.is_conflict = true);
        }
        Ok(())
    }

    /// A repository goes whole, so whatever someone else has put in it is a conflict.
    fn add_others_files(&mut self) -> io::Result<()> {
        let dirs = self.moves.values().filter(|it| is_dir(it.now.as_ref()));
        for dir in dirs.map(|it| it.path.clone()).collect::<Vec<_>>() {
            let others = others_files(&self.moves[&dir], |path| self.moves.get(path));
            if others.is_empty() {
                continue;
            }
            for path in others {
                let Some(found) = Found::at(&path)? else { continue };
                let now = Some(found.version_beside(&[]));
                let removal =
                    Move { path: path.clone(), now, is_conflict: true, ..Move::default() };
                self.moves.insert(path, removal);
            }
            // A bare repository is a group only from here on.
            let git_dir = self.moves[&dir].git_dir.clone().unwrap_or_else(|| dir.clone());
            for planned in self.moves.values_mut().filter(|it| it.path.starts_with(&dir)) {
                planned.git_dir = Some(git_dir.clone());
            }
        }
        Ok(())
    }
}

impl Outlook<'_> {
    pub fn bytes(&self, path: &Path, version: Option<&Version>) -> Option<Vec<u8>> {
        let version = version.filter(|it| it.is(libc::S_IFREG))?;
        let places = self.items.get(path).into_iter().flat_map(|item| &item.places);
        self.planner.texts.bytes(version, places.map(PathBuf::as_path).chain([path]))
    }

    fn text(&self, path: &Path, version: Option<&Version>) -> String {
        String::from_utf8_lossy(&self.bytes(path, version).unwrap_or_default()).into_owned()
    }

    pub fn text_now(&self, path: &Path) -> String {
        self.text(path, Found::at(path).ok().flatten().map(|it| it.version()).as_ref())
    }

    fn text_afterwards(&self, path: &Path) -> String {
        match self.planner.moves.get(path) {
            Some(planned) => self.text(path, planned.target.as_ref()),
            None => self.text_now(path),
        }
    }

    /// Each commit that someone else pointed a ref at, and that this move takes the ref from.
    fn orphans(&self, planned: &Move, place: &Place) -> Vec<Orphaned> {
        let (path, packed) = (&planned.path, place.repository.join("packed-refs"));
        if !git::holds_refs(&place.name) {
            return Vec::new();
        }
        let edits = self.items.get(path).map_or(&[][..], |item| &item.edits);
        // What the run left each time, with what was there when it came back.
        let mut pairs = Vec::new();
        let mut left = None;
        for stretch in stretches(edits) {
            pairs.extend(left.map(|left| (left, self.text(path, stretch[0].before.as_ref()))));
            let last = &stretch[stretch.len() - 1];
            left = Some(self.text(path, last.after.as_ref().filter(|_| !last.is_mixed)));
        }
        let now = match planned.now {
            None => git::packed_ref(&self.text_now(&packed), &place.name).unwrap_or_default(),
            Some(_) => self.text_now(path),
        };
        pairs.push((left.unwrap_or_default(), now));

        let packed = self.text_afterwards(&packed);
        let packed: BTreeMap<_, _> =
            git::refs_in("packed-refs".as_ref(), &packed).into_iter().collect();
        let mut orphaned = Vec::new();
        for (left, theirs) in &pairs {
            let left: HashSet<_> = git::refs_in(&place.name, left).into_iter().collect();
            for (name, commit) in git::refs_in(&place.name, theirs) {
                let path = place.own_dir.join(name);
                let stays = match self.text_afterwards(&path).trim_end() {
                    "" => packed.get(name) == Some(&commit),
                    loose => loose == commit,
                };
                if !stays && !left.contains(&(name, commit)) {
                    orphaned.push(Orphaned { path, commit: commit.into() });
                }
            }
        }
        orphaned
    }

    /// The commit that `HEAD` will name, and the files that say so.
    fn head_afterwards(&self, place: &Place) -> (String, Vec<PathBuf>) {
        let mut files = vec![place.own_dir.join("HEAD")];
        let head = self.text_afterwards(&files[0]);
        let Some(branch) = head.trim_end().strip_prefix("ref: ") else {
            return (head.trim_end().into(), files);
        };
        files.push(place.repository.join(branch));
        let mut commit = self.text_afterwards(&files[1]);
        if commit.is_empty() {
            files.push(place.repository.join("packed-refs"));
            let packed = self.text_afterwards(&files[2]);
            commit = git::packed_ref(&packed, branch.as_ref()).unwrap_or_default();
        }
        (commit.trim_end().into(), files)
    }

    /// Whether the index would go back while `HEAD` names another commit than it did then.
    fn has_head_moved(&self, index: &Move, place: &Place) -> bool {
        let (commit, files) = self.head_afterwards(place);
        let is_others = |path: &PathBuf| {
            let found = Found::at(path).ok().flatten();
            !self.planner.moves.contains_key(path)
                && found.is_some_and(|it| it.has_changed_since(self.planner.since))
        };
        if commit.is_empty() || !files.iter().any(is_others) {
            return false;
        }
        let log = place.own_dir.join("logs/HEAD");
        let Some(item) = self.items.get(&log) else {
            return self.is_runs_commit(&commit) || self.has_logged_a_move(&log, index);
        };
        match logged(&self.text(&log, item.edits[0].before.as_ref())).next_back() {
            Some(earlier) => earlier != commit,
            None => self.is_runs_commit(&commit),
        }
    }

    /// Whether the edits brought this commit into a repository.
    fn is_runs_commit(&self, commit: &str) -> bool {
        let Some(name) = name_from_hex(commit.as_bytes()) else { return false };
        let file = loose_path(Path::new("objects"), &name);
        self.items.iter().any(|(path, it)| path.ends_with(&file) && it.edits[0].before.is_none())
    }

    /// Whether someone moved `HEAD` after the index was changed, going by a log that is not undone.
    fn has_logged_a_move(&self, log: &Path, index: &Move) -> bool {
        let written = self.items.get(&index.path).and_then(|it| it.edits[0].after.as_ref());
        let written =
            written.map_or(self.planner.since, |it| it.changed_at().max(self.planner.since));
        let modified = Found::at(log).ok().flatten().and_then(|it| it.metadata.modified().ok());
        let seconds = written.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs();
        // A line has two commits, a person, a time and a zone, and after a tab the reason.
        let is_later_move = |line: &str| {
            let words: Vec<_> = line.split('\t').next().unwrap_or(line).split(' ').collect();
            matches!(words[..], [old, new, .., time, _]
                if old != new && time.parse().is_ok_and(|time: u64| time >= seconds))
        };
        modified.is_some_and(|at| at > written) && self.text_now(log).lines().any(is_later_move)
    }
}
