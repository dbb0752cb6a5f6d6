//! Carries an operation out. All that is to go is kept, and all that is to come is made ready beside
//! its place. Only then is anything removed or replaced. It can be interrupted and begun again anywhere.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::history::{Move, Opened, Operation, system_time};
use super::overtaken::{self, Progress, progress};
use super::renames::Renames;
use super::stage::{self, Origin};
use crate::changes::git::{self, needed};
use crate::changes::version::{Found, MAX_SMALL, Version, is_dir};
use crate::error::{Code, Context, Error, Result};
use crate::files::dir::remove_tree;

const OPEN: u32 = libc::S_IRWXU;

pub struct Applying<'a> {
    operation: &'a mut Operation,
    run: PathBuf,
    /// The moves that are still to be made, with what was found at their paths.
    pending: BTreeMap<usize, Option<Version>>,
    /// The paths whose moves are to be given up, unless they have been made.
    barred: HashSet<PathBuf>,
    renames: Renames,
}

impl<'a> Applying<'a> {
    pub fn new(operation: &'a mut Operation, run: PathBuf) -> Self {
        let (pending, barred, renames) = Default::default();
        Self { operation, run, pending, barred, renames }
    }

    pub fn without(self, barred: HashSet<PathBuf>) -> Self {
        Self { barred, ..self }
    }

    pub fn apply(&mut self) -> Result<()> {
        let result =
            self.open_directories().and_then(|()| self.prepare()).and_then(|()| self.swap());
        let closed = self.close_directories(result.is_ok());
        result.and(closed)
    }

    /// Takes away every trace of an operation that has not begun.
    pub fn cancel(self) -> Result<()> {
        let moves = self.operation.moves.iter().enumerate();
        self.reopen();
        for (at, _) in moves.filter(|(_, it)| it.needs_staging()) {
            stage::discard(&self.operation.staged(at));
        }
        self.close_directories(false)?;
        remove_tree(&self.operation.dir).store("remove", &self.operation.dir)
    }

    /// Removes what waits to be put in place, for an operation that will not be finished.
    pub fn abandon(&mut self) -> Result<()> {
        self.reopen();
        let released = (0..self.operation.moves.len()).try_for_each(|at| self.release(at));
        released.and(self.close_directories(false))
    }

    /// Removes a staged file. If that is a renamed file which has lost its other name, it is the
    /// only copy: it gets that name back, or else is kept.
    fn release(&mut self, at: usize) -> Result<()> {
        let (planned, staged) = (&self.operation.moves[at], self.operation.staged(at));
        let Some(target) = planned.target.as_ref().filter(|_| planned.needs_staging()) else {
            return Ok(());
        };
        let file = Found::at(&staged).map_err(|error| failed(&planned.path, &error))?;
        if let (Some(file), Some(twin)) = (file, planned.twin.clone())
            && Found::matching(&twin, target).is_none()
        {
            let is_removal = |it: &Move| it.path == twin && it.target.is_none();
            let removal = self.operation.moves.iter().position(is_removal);
            if let Some(removal) = removal.filter(|_| stage::link_at(&file, &twin).is_ok()) {
                self.pending.remove(&removal);
                self.operation.moves[removal].is_left = true;
                self.operation.save()?;
            } else {
                let kept = self.operation.kept(&twin);
                stage::keep(&file, &self.operation.dir, &kept, false)
                    .map_err(|error| failed_to("keep a copy of", &twin, &error))?;
            }
        }
        stage::discard(&staged);
        Ok(())
    }

    fn reopen(&self) {
        for Opened { path, .. } in &self.operation.opened {
            // If this fails, so does what needs it, which says why.
            let _ = Found::directory_at(path).map(|dir| dir.set_mode(dir.version().mode | OPEN));
        }
    }

    /// Opens each directory in which something changes, and each that bars the way to one.
    fn open_directories(&mut self) -> Result<()> {
        let moves = &self.operation.moves;
        let places =
            moves.iter().flat_map(|it| it.path.ancestors().take(2).chain([&*it.staged_in]));
        let places: BTreeSet<_> = places.map(Path::to_owned).collect();
        let ways: BTreeSet<_> = places.iter().flat_map(|place| place.ancestors()).collect();
        loop {
            self.reopen();
            let known: HashSet<_> =
                self.operation.opened.iter().map(|it| it.path.as_path()).collect();
            let closed = ways.iter().filter(|path| !known.contains(*path)).filter_map(|&path| {
                let Version { mode, .. } =
                    Some(Found::directory_at(path)?.version()).filter(Version::is_closed)?;
                (places.contains(path) || mode & libc::S_IXUSR == 0)
                    .then(|| Opened { path: path.to_owned(), mode })
            });
            let closed: Vec<_> = closed.collect();
            if closed.is_empty() {
                return Ok(());
            }
            self.operation.opened.extend(closed);
            self.operation.save()?;
        }
    }

    fn close_directories(&self, is_complete: bool) -> Result<()> {
        let mut modes: BTreeMap<_, _> =
            self.operation.opened.iter().map(|it| (&it.path, it.mode)).collect();
        for it in self.pending.keys().map(|&at| &self.operation.moves[at]).filter(|_| is_complete) {
            match &it.target {
                Some(target) if target.is_closed() => _ = modes.insert(&it.path, target.mode),
                Some(_) => _ = modes.remove(&it.path),
                None => {}
            }
        }
        for (path, mode) in modes.into_iter().rev() {
            if let Some(dir) = Found::directory_at(path).filter(|dir| dir.version().mode != mode) {
                dir.set_mode(mode).map_err(|error| failed(path, &error))?;
            }
        }
        Ok(())
    }

    fn prepare(&mut self) -> Result<()> {
        self.read_the_unread()?;
        let mut changed = Vec::new();
        for at in 0..self.operation.moves.len() {
            let planned = &self.operation.moves[at];
            let found = Found::at(&planned.path).map_err(|error| failed(&planned.path, &error))?;
            match progress(planned, found.as_ref()) {
                Progress::Pending if self.barred.contains(&planned.path) => {
                    self.operation.overtaken.push(planned.path.clone());
                    changed.push(at);
                }
                Progress::Pending => _ = self.pending.insert(at, found.map(|it| it.version())),
                Progress::Done if planned.is_left => changed.push(at),
                Progress::Done if planned.needs_staging() => {
                    stage::discard(&self.operation.staged(at))
                }
                Progress::Done => {}
                Progress::Overtaken => {
                    self.note_overtaken(at);
                    changed.push(at);
                }
            }
        }
        for (at, path) in overtaken::additions(self.operation, &self.pending_moves()) {
            let moves = &self.operation.moves;
            let group = self.pending.keys().filter(|&&it| moves[it].group() == moves[at].group());
            if !changed.contains(&at) {
                changed.extend(group);
            }
            self.operation.overtaken.push(path);
        }
        self.leave_alone(changed)?;
        self.renames = Renames::of(self.operation, &self.pending_moves(), &self.run);
        let moves = self.operation.moves.iter().filter(|it| !it.is_left);
        let twins: HashSet<_> = moves.filter_map(|it| it.twin.as_ref()).collect();
        let idle = self.operation.moves.iter().filter(|it| it.is_idle);
        for planned in self.pending.keys().map(|&at| &self.operation.moves[at]).chain(idle) {
            let kept = self.keep(planned, twins.contains(&planned.path));
            kept.map_err(|error| failed_to("keep a copy of", &planned.path, &error))?;
        }
        let mut names = HashMap::new();
        for &at in self.pending.keys() {
            self.stage(at, &mut names)
                .map_err(|error| failed(&self.operation.moves[at].path, &error))?;
        }
        Ok(())
    }

    fn read_the_unread(&mut self) -> Result<()> {
        let Operation { moves, opened, .. } = &mut *self.operation;
        let mut has_read = false;
        for planned in moves.iter_mut().filter(|it| it.is_unread) {
            let found = Found::at(&planned.path).map_err(|error| failed(&planned.path, &error))?;
            planned.now = found.map(|it| it.version_beside(&[planned.target.as_ref()]));
            if let Some((now, opened)) =
                planned.now.as_mut().zip(opened.iter().find(|it| it.path == planned.path))
            {
                now.mode = opened.mode;
            }
            (planned.is_unread, has_read) = (false, true);
        }
        if has_read { self.operation.save() } else { Ok(()) }
    }

    fn pending_moves(&self) -> BTreeSet<usize> {
        self.pending.keys().copied().collect()
    }

    fn note_overtaken(&mut self, at: usize) {
        if !self.operation.moves[at].is_incidental() {
            self.operation.overtaken.push(self.operation.moves[at].path.clone());
        }
    }

    /// Gives up these moves, and all that depend on them.
    fn leave_alone(&mut self, moves: Vec<usize>) -> Result<()> {
        if moves.is_empty() {
            return Ok(());
        }
        let left = overtaken::with_dependents(self.operation, moves, &self.pending_moves());
        for &at in &left {
            self.pending.remove(&at);
            self.operation.moves[at].is_left = true;
        }
        self.operation.save()?;
        left.into_iter().try_for_each(|at| self.release(at))
    }

    fn keep(&self, planned: &Move, is_moved_back: bool) -> io::Result<()> {
        for (number, theirs) in (1..).zip(&planned.overwritten).filter(|_| planned.is_conflict) {
            let Some(content) =
                theirs.content.as_ref().filter(|_| !theirs.has_damaged_copy(&self.run))
            else {
                continue;
            };
            let kept = self.operation.kept_overwritten(&planned.path, number);
            stage::keep_saved(theirs, &content.open(&self.run)?, &self.operation.dir, &kept)?;
        }
        let file = Found::at(&planned.path)?.filter(|it| it.version().has_content());
        let (Some(file), Some(now)) = (file, &planned.now) else { return Ok(()) };
        // A large file that is only moved is not copied for that.
        let needs_no_copy =
            is_moved_back && now.length > MAX_SMALL && !self.renames.early.contains(&planned.path);
        if planned.is_idle || planned.is_in_place() || needs_no_copy {
            return Ok(());
        }
        let kept = self.operation.kept(&planned.path);
        stage::keep(&file, &self.operation.dir, &kept, is_moved_back || now.names > 1)
    }

    /// `names` has where each file with several names waits, by the inode that it had.
    fn stage(&self, at: usize, names: &mut HashMap<u64, PathBuf>) -> io::Result<()> {
        let (planned, staged) = (&self.operation.moves[at], self.operation.staged(at));
        let Some(target) = planned.target.as_ref().filter(|_| planned.needs_staging()) else {
            return Ok(());
        };
        if Found::matching(&staged, target).is_none_or(|it| it.version().owner != target.owner) {
            // A renamed file that has changed while it waited may have no other name.
            if let (Some(twin), Some(file)) = (&planned.twin, Found::at(&staged)?)
                && self.operation.has_begun
            {
                stage::keep(&file, &self.operation.dir, &self.operation.kept(twin), false)?;
            }
            let mut twins = names
                .get(&target.inode)
                .filter(|_| target.names > 1)
                .into_iter()
                .chain(&planned.twin);
            let origin =
                match (twins.find_map(|path| Found::matching(path, target)), &target.content) {
                    _ if !target.has_content() => Origin::Node,
                    (Some(twin), _) => Origin::Twin(twin),
                    (None, Some(content)) => Origin::Saved(content.open(&self.run)?),
                    (None, None) => {
                        // Someone may have removed a renamed file while it waited.
                        let kept = planned.twin.as_ref().map(|twin| self.operation.kept(twin));
                        let copy = planned.copy_of.as_ref().or(kept.as_ref());
                        let file = copy.map(|it| Found::at(it)).transpose()?.flatten();
                        Origin::CopyOf(
                            file.ok_or_else(|| io::Error::other("its only copy is gone"))?,
                        )
                    }
                };
            stage::stage(&staged, target, origin)?;
        }
        if target.names > 1 {
            names.insert(target.inode, staged);
        }
        Ok(())
    }

    /// One path's failure does not hold the others back.
    fn swap(&mut self) -> Result<()> {
        self.operation.has_begun = true;
        self.operation.save()?;
        let late = std::mem::take(&mut self.renames.late);
        let order: Vec<_> =
            self.pending_moves().difference(&late.iter().copied().collect()).copied().collect();
        let (objects, rest): (Vec<_>, Vec<_>) =
            order.iter().partition(|&&at| self.objects_dir(at).is_some());
        let mut result = Ok(());
        for &at in rest.iter().rev() {
            result = result.and(self.change(at, stage::clear));
        }
        // `HEAD` can make a directory a repository, so the rest of that has to be in place first.
        let (heads, others): (Vec<_>, Vec<_>) = rest.iter().partition(|&&at| {
            let Move { path, target, .. } = &self.operation.moves[at];
            path.ends_with("HEAD") && !is_dir(target.as_ref())
        });
        for at in others {
            result = result.and(self.place(at));
        }
        for &at in &late {
            result =
                result.and_then(|()| self.change(at, stage::clear)).and_then(|()| self.place(at));
        }
        for at in heads {
            result = result.and(self.place(at));
        }
        result?;
        for at in self.unneeded(&objects) {
            self.change(at, stage::clear)?;
        }
        // Some directories are empty only now.
        for &at in rest.iter().rev().filter(|_| !objects.is_empty() || !late.is_empty()) {
            self.change(at, stage::clear)?;
        }
        Ok(())
    }

    fn place(&mut self, at: usize) -> Result<()> {
        let staged = self.operation.staged(at);
        self.change(at, |planned| stage::place(planned, &staged))
    }

    /// Takes a step on a path, unless someone has just put something there that is not kept.
    fn change(&mut self, at: usize, step: impl Fn(&Move) -> io::Result<()>) -> Result<()> {
        let planned = &self.operation.moves[at];
        let Some(seen) = self.pending.get_mut(&at) else { return Ok(()) };
        let look = || Found::at(&planned.path).map(|found| found.map(|it| it.version()));
        let now = look().map_err(|error| failed(&planned.path, &error))?;
        let is_kept = |now: &Version| {
            // A file with another name is not lost, whatever is written to it.
            let is_it = |seen: &Version| {
                seen.inode == now.inode
                    && (now.names > 1 || (seen.length, seen.modified) == (now.length, now.modified))
            };
            now.is(libc::S_IFDIR) || seen.as_ref().is_some_and(is_it)
        };
        if !now.as_ref().is_none_or(is_kept) {
            self.note_overtaken(at);
            return self.leave_alone(vec![at]);
        }
        match step(planned) {
            Err(error)
                if error.kind() == ErrorKind::DirectoryNotEmpty && planned.target.is_none() => {}
            done => done.map_err(|error| failed(&planned.path, &error))?,
        }
        *seen = look().ok().flatten();
        Ok(())
    }

    /// For a move that removes an object from a repository that stays, its directory of objects.
    fn objects_dir(&self, at: usize) -> Option<&Path> {
        let Move { path, target: None, git_dir: Some(_), .. } = &self.operation.moves[at] else {
            return None;
        };
        let stays =
            |dir: &&Path| self.operation.move_at(dir).is_none_or(|it| is_dir(it.target.as_ref()));
        git::objects_dir_of(path).filter(stays)
    }

    /// Those of these moves whose objects nothing needs.
    fn unneeded(&self, objects: &[usize]) -> Vec<usize> {
        let holder = |at: &usize| needed::holder_of(&self.operation.moves[*at].path);
        let started = system_time(&self.operation.run_started_at);
        let mut by_repository = BTreeMap::<_, Vec<usize>>::new();
        for &at in objects {
            by_repository.entry(self.objects_dir(at)).or_default().push(at);
        }
        let mut unneeded = Vec::new();
        for (dir, moves) in by_repository {
            let candidates = moves.iter().map(holder).collect();
            if let Some(needed) = dir.and_then(|dir| needed::among(&candidates, dir, started)) {
                unneeded.extend(moves.iter().filter(|at| !needed.contains(&holder(at))));
            }
        }
        unneeded
    }
}

pub fn failed(path: &Path, why: &dyn std::fmt::Display) -> Error {
    failed_to("restore", path, why)
}

fn failed_to(action: &str, path: &Path, why: &dyn std::fmt::Display) -> Error {
    let what = format!("cannot {action} {}: {why}", path.display());
    Code::UndoIncomplete.error(what, "Remove the cause, and run the command again.")
}
