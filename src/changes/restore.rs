//! Takes a run's changes back. Every file is first made ready beside its place, and only then is
//! anything removed or replaced. Each step can be repeated, so an interrupted undo is just run again.

use std::collections::{HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::pack::{self, Pack};
use super::version::{self, Found, Version, is_dir};
use super::{Change, LeftOut, Reason, Record, relative, stage};
use crate::error::{Code, Context, Error, Result};
use crate::os_text;
use crate::session::RunDir;

const OPEN: u32 = libc::S_IRWXU;

/// What an undo does, by path.
#[derive(Default, Serialize)]
pub struct Report {
    #[serde(with = "os_text")]
    pub restored: Vec<PathBuf>,
    #[serde(with = "os_text")]
    pub removed: Vec<PathBuf>,
    /// Of those, the ones that changed after the run.
    #[serde(with = "os_text")]
    pub conflicts: Vec<PathBuf>,
    /// Directories that the run made, and that hold other files too.
    #[serde(with = "os_text")]
    pub not_empty: Vec<PathBuf>,
    pub left_out: Vec<LeftOut>,
    /// The directory that keeps what was removed or replaced, if that may be all that is left of something.
    #[serde(with = "os_text")]
    pub set_aside: Option<PathBuf>,
}

pub struct Undo {
    record: Record,
    run: PathBuf,
    /// The changes that are not yet taken back, by their place in the record.
    pending: Vec<usize>,
    pub report: Report,
}

impl Undo {
    /// Changes nothing. `None` if the run's changes were not observed.
    pub fn plan(run: &RunDir) -> Result<Option<Self>> {
        let Some(record) = Record::of(run)? else { return Ok(None) };
        if Found::directory_at(&record.workspace).is_none() {
            let what = format!("the workspace {} is gone", record.workspace.display());
            return Err(Code::UndoUnavailable.error(what, "Put it back at that path."));
        }
        let mut report = Report { left_out: record.left_out.clone(), ..Report::default() };
        let mut pending = Vec::new();
        for (at, change) in record.changes.iter().enumerate() {
            let sides = [change.before.as_ref(), change.after.as_ref()];
            let now =
                Found::at(&change.path).map(|found| found.map(|it| it.version_beside(&sides)));
            let path = relative(&change.path, &record.workspace);
            if now.as_ref().is_ok_and(|now| is_done(change, now.as_ref())) {
                continue;
            } else if record.has_no_source(at) {
                report.left_out.push(LeftOut {
                    path,
                    reason: Reason::OverLimit,
                    files: 1,
                    originals: 1,
                });
                continue;
            } else if !now.is_ok_and(|now| record.is_expected(at, now.as_ref())) {
                report.conflicts.push(path.clone());
            }
            let list =
                if change.before.is_some() { &mut report.restored } else { &mut report.removed };
            list.push(path);
            pending.push(at);
        }
        Ok(Some(Self { record, run: run.path.clone(), pending, report }))
    }

    /// Overwrites the conflicts too. `aside` is a directory that it may make.
    pub fn apply(mut self, aside: &Path) -> Result<Report> {
        let mut opened = Vec::new();
        for change in &self.record.changes {
            if let Some(dir) = Found::directory_at(&change.path)
                && dir.version().is_closed()
                && dir.set_mode(dir.version().mode | OPEN).is_ok()
            {
                opened.push((change.path.clone(), dir.version().mode));
            }
        }
        let result = self.set_aside(aside).and_then(|()| self.stage()).and_then(|()| self.swap());
        for (path, mode) in opened.iter().rev() {
            let is_new = self.record.change_at(path).is_some_and(|it| it.before.is_none());
            if (is_new || result.is_err())
                && let Some(dir) = Found::directory_at(path)
            {
                let _ = dir.set_mode(*mode);
            }
        }
        result?;
        for Change { path, before, .. } in self.record.changes.iter().rev() {
            if let Some(before) = before.as_ref().filter(|it| it.is_closed()) {
                stage::set_owner_and_mode(path, before, 0).map_err(|error| failed(path, &error))?;
            }
        }
        Ok(self.report)
    }

    /// What is about to go may be someone's later work, or a copy of an original that was not saved.
    fn set_aside(&mut self, aside: &Path) -> Result<()> {
        let has_loss = self.report.left_out.iter().any(LeftOut::is_loss);
        let conflicts: HashSet<_> = self.report.conflicts.iter().collect();
        for &at in &self.pending {
            let path = &self.record.changes[at].path;
            let name = relative(path, &self.record.workspace);
            if has_loss || conflicts.contains(&name) {
                let kept = aside.join(name.strip_prefix("/").unwrap_or(&name));
                if stage::set_aside(path, &kept).map_err(|error| failed(path, &error))? {
                    self.report.set_aside = Some(aside.to_owned());
                }
            }
        }
        Ok(())
    }

    fn stage(&self) -> Result<()> {
        // A run that was killed during its launch has no pack.
        if self.pending.is_empty() {
            return Ok(());
        }
        let (mut made, mut twins) = (Vec::new(), HashMap::new());
        let pack = Pack::open(&self.run).store("open", &pack::path(&self.run))?;
        for &at in &self.pending {
            let change = &self.record.changes[at];
            let Some(before) = change.before.as_ref().filter(|it| !it.is(libc::S_IFDIR)) else {
                continue;
            };
            let staged = self.record.staged(at);
            if Found::matching(&staged, before).is_none() {
                made.push(staged.clone());
                let twin = twins.get(&before.inode).or(change.found_at.as_ref());
                let twin = twin.and_then(|path| Found::matching(path, before));
                if let Err(error) = stage::stage(&staged, before, twin, &pack) {
                    for path in &made {
                        stage::discard(path);
                    }
                    return Err(failed(&change.path, &error));
                }
            }
            if before.names > 1 {
                twins.insert(before.inode, staged);
            }
        }
        Ok(())
    }

    /// Removes what is in the way, deepest first, and then puts the originals in place.
    /// One path's failure does not hold the others back.
    fn swap(&mut self) -> Result<()> {
        // Where a file is staged depends on what is there now.
        let staged: Vec<_> = self.pending.iter().map(|&at| self.record.staged(at)).collect();
        let pending = self.pending.iter().map(|&at| &self.record.changes[at]);
        let mut result = Ok(());
        for change in pending.clone().rev() {
            match stage::clear(change) {
                Err(error)
                    if error.kind() == io::ErrorKind::DirectoryNotEmpty
                        && change.before.is_none() =>
                {
                    self.report.not_empty.push(relative(&change.path, &self.record.workspace));
                }
                cleared => {
                    result = result.and(cleared.map_err(|error| failed(&change.path, &error)))
                }
            }
        }
        let not_empty: HashSet<_> = self.report.not_empty.iter().collect();
        self.report.removed.retain(|path| !not_empty.contains(path));
        for (change, staged) in pending.zip(staged) {
            let placed = stage::place(change, &staged);
            result = result.and(placed.map_err(|error| failed(&change.path, &error)));
        }
        result
    }
}

fn is_done(change: &Change, now: Option<&Version>) -> bool {
    let is_as_left = now.zip(change.after.as_ref()).is_some_and(|(now, after)| {
        (now.inode, now.owner) == (after.inode, after.owner)
            && (now.modified == after.modified || now.is(libc::S_IFDIR))
    });
    let differs_otherwise = change.is_split() || change.has_new_owner();
    version::same(change.before.as_ref(), now) && !(is_as_left && differs_otherwise)
}

impl Record {
    /// Whether the path is as the run left it, or as an interrupted undo did.
    fn is_expected(&self, at: usize, now: Option<&Version>) -> bool {
        let change = &self.changes[at];
        let (before, after) = (change.before.as_ref(), change.after.as_ref());
        match now {
            _ if before.is_some()
                && Found::directory_at(self.surviving_parent(&change.path)).is_none() =>
            {
                false
            }
            None if is_dir(before) => !is_dir(after),
            None if after.is_none() => change.is_certain,
            None => {
                before.is_some_and(|before| Found::matching(&self.staged(at), before).is_some())
            }
            Some(now) if now.is(libc::S_IFDIR) && is_dir(before) => {
                let is_opened = |side: &Version| side.mode | OPEN == now.mode | OPEN;
                let is_just_made = !is_dir(after) && now.mode & 0o777 == OPEN;
                before.into_iter().chain(after).any(is_opened) || is_just_made
            }
            Some(now) if now.is(libc::S_IFDIR) => is_dir(after),
            now => change.is_certain && version::same(after, now),
        }
    }

    /// Whether the original was not saved, and is no longer where the run moved it.
    fn has_no_source(&self, at: usize) -> bool {
        let Change { before, found_at, .. } = &self.changes[at];
        let Some(before) = before else { return false };
        if !before.has_content() || before.content.is_some() {
            return false;
        }
        let holds_it = |path: &Path| Found::matching(path, before).is_some();
        !found_at.as_deref().is_some_and(holds_it) && !holds_it(&self.staged(at))
    }

    /// The nearest directory above `path` that is there both before and after the run.
    fn surviving_parent<'a>(&self, path: &'a Path) -> &'a Path {
        let survives = |it: &Change| {
            let is_there = !it.is_certain && Found::directory_at(&it.path).is_some();
            is_dir(it.before.as_ref()) && (is_dir(it.after.as_ref()) || is_there)
        };
        let mut above = path.ancestors().skip(1);
        above.find(|dir| self.change_at(dir).is_none_or(survives)).unwrap_or(path)
    }

    /// Where an original waits, under a name that the run could not have guessed.
    fn staged(&self, at: usize) -> PathBuf {
        let name = format!(".stockade-undo-{:.12}-{at}", self.digest);
        self.surviving_parent(&self.changes[at].path).join(name)
    }
}

fn failed(path: &Path, error: &io::Error) -> Error {
    let what = format!("cannot restore {}: {error}", path.display());
    Code::UndoIncomplete.error(what, "Remove the cause, and run `stockade undo` again.")
}
