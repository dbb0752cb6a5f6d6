//! Takes a run's changes back, and takes that back in turn. Neither destroys anything.

mod apply;
mod authors;
mod complete;
mod history;
mod overtaken;
mod plan;
mod protected;
mod pruned;
mod renames;
mod repository;
mod select;
mod stage;
mod unchecked;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::record::{Only, Record};
use super::revert::Texts;
use super::steps::Steps;
use super::version::Found;
use super::{relative, unobserved};
use crate::error::{Code, Context, Result};
use crate::receipt::left_out::{LeftOut, Reason};
use crate::session::{Lock, RunDir, Session, stored};
use crate::{os_text, random, text};
use apply::Applying;
pub use history::may_hold_only_copy;
use history::{History, Move, Operation, Orphaned};
use plan::{Moves, Planner};
use protected::Barred;
pub use protected::Surroundings;
use select::Selection;
use unchecked::Past;

/// Where an undo begins.
#[derive(Clone, Copy)]
pub enum Start {
    Run,
    Step(usize),
    LastTurn,
}

impl Start {
    pub fn of(step: Option<usize>, last_turn: bool) -> Self {
        step.map_or(if last_turn { Self::LastTurn } else { Self::Run }, Self::Step)
    }
}

/// What becomes of a path in which the run's changes cannot be told from someone else's.
#[derive(Clone, Copy, PartialEq)]
pub enum OnConflict {
    /// Nothing is changed anywhere.
    Stop,
    Skip,
    Overwrite,
}

impl OnConflict {
    pub fn of(force: bool, skip: bool) -> Self {
        match (force, skip) {
            (true, _) => Self::Overwrite,
            (_, true) => Self::Skip,
            _ => Self::Stop,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Manner {
    pub on_conflict: OnConflict,
    pub is_dry_run: bool,
}

/// What an undo or a redo does, by path. A git directory stands for the files in it.
#[derive(Default, Serialize)]
pub struct Report {
    #[serde(with = "os_text")]
    pub restored: Vec<PathBuf>,
    #[serde(with = "os_text")]
    pub removed: Vec<PathBuf>,
    /// Of the restored, those that keep someone else's changes.
    #[serde(with = "os_text")]
    pub merged: Vec<PathBuf>,
    /// The paths with someone else's changes that cannot be kept in them.
    #[serde(with = "os_text")]
    pub conflicts: Vec<PathBuf>,
    /// Someone else's commits that lose their ref if the conflicts are overwritten.
    pub orphaned: Vec<Orphaned>,
    /// Of the conflicts, git's files that name a commit or a file which git has pruned since.
    #[serde(with = "os_text")]
    pub pruned: Vec<PathBuf>,
    /// Directories that were to be removed, and that hold other files too.
    #[serde(with = "os_text")]
    pub not_empty: Vec<PathBuf>,
    pub left_out: Vec<LeftOut>,
    /// The directory that keeps what was removed or replaced.
    #[serde(with = "os_text")]
    pub set_aside: Option<PathBuf>,
    /// The conflicts kept anything from being done.
    #[serde(skip)]
    pub is_stopped: bool,
    /// An interrupted operation was carried on first, so something may have been done all the same.
    #[serde(skip)]
    pub has_resumed: bool,
}

impl Report {
    pub fn is_empty(&self) -> bool {
        self.restored.is_empty() && self.removed.is_empty()
    }

    fn add(&mut self, operation: &Operation) {
        let name = |path: &Path| relative(path, &operation.workspace);
        for it in operation.moves.iter().filter(|it| !it.is_idle && !it.is_left) {
            let git_dir = it.git_dir.as_ref();
            let whole = git_dir.map_or(Some(it), |dir| operation.move_at(dir));
            let is_removed = whole.is_some_and(|it| it.target.is_none());
            let list = if is_removed { &mut self.removed } else { &mut self.restored };
            list.push(name(git_dir.unwrap_or(&it.path)));
            self.merged.extend((it.is_merged && git_dir.is_none()).then(|| name(&it.path)));
        }
        let conflicts = operation.moves.iter().filter(|it| it.is_conflict && !it.is_left);
        self.conflicts
            .extend(conflicts.map(|it| &it.path).chain(&operation.overtaken).map(|it| name(it)));
        let orphaned =
            operation.orphaned.iter().map(|it| Orphaned { path: name(&it.path), ..it.clone() });
        self.orphaned.extend(orphaned);
        for list in [&mut self.restored, &mut self.removed, &mut self.conflicts] {
            list.sort();
            list.dedup();
        }
    }

    fn add_kept(&mut self, operation: &Operation) {
        self.set_aside =
            Some(operation.kept_dir()).filter(|dir| dir.exists()).or(self.set_aside.take());
    }
}

/// A session that is held, so that no run and no other undo can begin in it.
pub struct Undoing<'a> {
    session: &'a Session,
    history: History,
    manner: Manner,
    surroundings: Surroundings<'a>,
    report: Report,
}

impl<'a> Undoing<'a> {
    pub fn new(
        session: &'a Session,
        _lock: &'a Lock,
        manner: Manner,
        surroundings: Surroundings<'a>,
    ) -> Self {
        Self {
            session,
            history: History::of(session),
            manner,
            surroundings,
            report: Report::default(),
        }
    }

    /// `paths` are relative to the workspace, or absolute.
    pub fn undo(mut self, run: &RunDir, start: Start, paths: &[PathBuf]) -> Result<Report> {
        let mut record = Record::of(run)?.ok_or_else(|| unobserved(run))?;
        let mut from = 0;
        if !matches!(start, Start::Run) {
            let steps = Steps::of_record(record)?;
            let step =
                if let Start::Step(step) = start { step } else { steps.start_of_last_turn() };
            (from, record) = (steps.intervals_of(step)?.start, steps.record);
        }
        let only = Only::new(paths, &record.workspace);
        let left_out: Vec<_> =
            record.left_out.iter().map(|it| record.workspace.join(&it.path)).collect();
        let changed = record.changes.iter().map(|change| change.path.as_path());
        if let Some(path) = only.without_match(changed.chain(left_out.iter().map(PathBuf::as_path)))
            && !left_out.iter().any(|dir| path.starts_with(dir))
        {
            let what = format!("run {} did not change {}", run.number, path.display());
            return Err(
                Code::InvalidArguments.error(what, "`stockade diff --stat` lists what it changed.")
            );
        }
        let is_meant = |it: &&LeftOut| only.meets(&record.workspace.join(&it.path));
        self.report.left_out = record.left_out.iter().filter(is_meant).cloned().collect();

        self.cancel_unbegun()?;
        let interrupted = self.finish_interrupted(false)?;
        if self.report.is_stopped || interrupted.is_some() && self.manner.is_dry_run {
            return Ok(self.report);
        }
        let undone = self.history.undone_in(run.number);
        let items = Selection { record: &record, from, only: &only, undone }.items();
        let mut operation = self.operation(run.number, &record.started_at, &record.workspace)?;
        operation.is_expendable = record.left_out.iter().all(|it| it.originals == 0);
        let (changes, since) = (&record.changes, history::system_time(&record.started_at));
        self.perform(operation, &Past { changes, items: &items, from, since, incomplete: left_out })
    }

    pub fn redo(mut self) -> Result<Report> {
        if self.cancel_unbegun()? == Some(Kind::Undo) {
            return Ok(self.report);
        }
        if self.finish_interrupted(true)? == Some(Kind::Redo) {
            let is_whole = self.history.operations.last().is_some_and(|it| it.overtaken.is_empty());
            if is_whole || self.report.is_stopped {
                return Ok(self.report);
            }
        }
        let Some(undo) = self.history.in_force().last() else { return Ok(self.report) };
        let mut operation = self.operation(undo.run, &undo.run_started_at, &undo.workspace)?;
        operation.redoes = Some(undo.number);
        let (items, since) = (&select::items_of(undo), history::system_time(&undo.at));
        self.perform(
            operation,
            &Past { changes: &[], items, from: 0, since, incomplete: Vec::new() },
        )
    }

    /// Drops the last operation if it was interrupted before it changed anything. Its plan is stale.
    fn cancel_unbegun(&mut self) -> Result<Option<Kind>> {
        let Some(mut last) = self.history.operations.pop_if(|last| !last.has_begun) else {
            return Ok(None);
        };
        if !self.manner.is_dry_run {
            let run = self.session.run(last.run).path;
            Applying::new(&mut last, run).cancel()?;
        }
        Ok(Some(Kind::of(&last)))
    }

    /// Finishes the last operation, if it is unfinished. What keeps an undo from being finished does
    /// not keep it from being taken back.
    fn finish_interrupted(&mut self, is_for_redo: bool) -> Result<Option<Kind>> {
        let Some(last) = self.history.operations.last_mut().filter(|last| !last.is_done()) else {
            return Ok(None);
        };
        let kind = Kind::of(last);
        if !self.manner.is_dry_run {
            let run = self.session.run(last.run);
            // More may be protected by now than when it was planned.
            let barred = self.surroundings.barred(last.moves.iter(), &run, &last.workspace);
            let barred = barred.into_iter().map(|it| it.path).collect();
            let mut applying = Applying::new(last, run.path).without(barred);
            match applying.apply() {
                Err(_) if is_for_redo != (kind == Kind::Redo) => applying.abandon()?,
                applied => applied?,
            }
            last.mark_done()?;
            self.report.has_resumed = true;
        }
        if is_for_redo == (kind == Kind::Redo) {
            self.report.add(last);
            self.report.add_kept(last);
            self.report.is_stopped = !last.overtaken.is_empty()
                && self.manner.on_conflict == OnConflict::Stop
                && !self.manner.is_dry_run;
        }
        Ok(Some(kind))
    }

    fn operation(&self, run: u32, started_at: &str, workspace: &Path) -> Result<Operation> {
        if Found::directory_at(workspace).is_none() {
            let what = format!("the workspace {} is gone", workspace.display());
            return Err(Code::UndoUnavailable.error(what, "Put it back at that path."));
        }
        let (number, dir) = self.history.next();
        Ok(Operation {
            dir,
            number,
            redoes: None,
            run,
            run_started_at: started_at.into(),
            at: text::now(),
            workspace: workspace.into(),
            token: text::hex(&random::bytes::<6>().step("make a name")?),
            moves: Vec::new(),
            opened: Vec::new(),
            orphaned: Vec::new(),
            has_begun: false,
            overtaken: Vec::new(),
            is_expendable: true,
        })
    }

    fn perform(mut self, mut operation: Operation, past: &Past) -> Result<Report> {
        let run = self.session.run(operation.run).path;
        let mut planner = Planner {
            texts: Texts::new(&run),
            since: past.since,
            moves: Default::default(),
            orphaned: Vec::new(),
            packed_refs: Vec::new(),
            pruned: Vec::new(),
        };
        planner.add(past.items).store("read", &run)?;
        let obstacle = self.complete(&mut operation, &mut planner, past)?;
        self.report.add(&operation);
        let has_conflicts = operation.moves.iter().any(|it| it.is_conflict);
        operation.is_expendable &= !has_conflicts;
        if self.manner.is_dry_run || has_conflicts && self.manner.on_conflict == OnConflict::Stop {
            return Ok(Report { is_stopped: !self.manner.is_dry_run, ..self.report });
        } else if let Some(path) = obstacle {
            return Err(apply::failed(&path, &"something else is in the place of its directory"));
        } else if operation.moves.iter().all(|it| it.is_idle)
            && !has_conflicts
            && operation.redoes.is_none()
        {
            return Ok(self.report);
        }

        for at in 0..operation.moves.len() {
            let Move { target: Some(target), .. } = &operation.moves[at] else { continue };
            if let Some(bytes) = planner.texts.merged(target).filter(|_| target.content.is_none()) {
                stored::make_dirs(&operation.dir)?;
                stored::write_bytes(&operation.merged(at), bytes)?;
                operation.moves[at].copy_of = Some(operation.merged(at));
            }
        }
        operation.save()?;
        if let Err(error) = Applying::new(&mut operation, run.clone()).apply() {
            if !operation.has_begun {
                Applying::new(&mut operation, run).cancel()?;
            }
            return Err(error);
        }
        operation.mark_done()?;
        if let Some(path) = operation.overtaken.pop() {
            return Err(apply::failed(&path, &"it was changed at the same moment"));
        }
        self.report.add_kept(&operation);
        Ok(self.report)
    }

    /// Gives the operation its moves. Returns a path that cannot be restored, if there is one.
    fn complete(
        &mut self,
        operation: &mut Operation,
        planner: &mut Planner,
        past: &Past,
    ) -> Result<Option<PathBuf>> {
        let (mut moves, workspace) = (std::mem::take(&mut planner.moves), &operation.workspace);
        let name = |path: &Path| relative(path, workspace);
        if self.manner.on_conflict == OnConflict::Skip {
            self.report
                .conflicts
                .extend(plan::skip_conflicts(&mut moves).iter().map(|it| name(it)));
        } else {
            operation.orphaned = std::mem::take(&mut planner.orphaned);
        }
        self.report.pruned.extend(planner.pruned.iter().map(|it| name(it)));
        let run = self.session.run(operation.run);
        let lacking =
            complete::find_sources(&mut moves, past.items, &planner.texts, &run.path, workspace);
        operation.is_expendable &= lacking.is_empty();
        self.report.left_out.extend(describe_lacking(&lacking, workspace));
        let left_out =
            |path: &Path, reason| LeftOut { path: name(path), reason, files: 1, originals: 1 };
        let packed = planner.packed_refs.iter().map(|it| left_out(it, Reason::OtherWriter));
        self.report.left_out.extend(packed);
        let incomplete: BTreeSet<_> = lacking
            .iter()
            .map(|(it, _)| it.group())
            .chain(past.incomplete.iter().map(PathBuf::as_path))
            .collect();
        complete::keep_objects(&mut moves, |git_dir| {
            git_dir.ancestors().any(|dir| incomplete.contains(dir))
        });
        let obstacle = complete::add_directories(&mut moves).err();
        self.spare_protected(&mut moves, past, &run, workspace)?;
        let occupied =
            complete::keep_occupied(&mut moves).into_iter().rev().filter(|it| it.git_dir.is_none());
        self.report.not_empty.extend(occupied.map(|it| name(&it.path)));
        operation.moves = complete::choose_staging(moves);
        Ok(obstacle)
    }

    /// Refuses, or skips, the moves that would leave a run's unchecked work where it can do harm.
    /// To skip one can uncover another.
    fn spare_protected(
        &mut self,
        moves: &mut Moves,
        past: &Past,
        run: &RunDir,
        workspace: &Path,
    ) -> Result<()> {
        let shown = |path: &Path| text::printable(&relative(path, workspace).to_string_lossy());
        let skips = self.manner.on_conflict == OnConflict::Skip;
        loop {
            let mut paths = Vec::from_iter(past.unchecked_git_dir(moves));
            if let Some(dir) = paths.first().filter(|_| !skips) {
                let what = format!(
                    "{} would be a git directory whose config and hooks were never checked, so nothing was done",
                    shown(dir)
                );
                let remedy =
                    "Take back all of that directory, or leave it as it is with --skip-conflicts.";
                return Err(Code::UndoConflict.error(what, remedy));
            }
            let barred = self.surroundings.barred(moves.values(), run, workspace);
            if let Some(Barred { protected, .. }) = barred.first().filter(|_| !skips) {
                let what = format!(
                    "{} would have a run's unchecked work under a name that is protected, so nothing was done",
                    shown(protected)
                );
                let remedy = "--skip-conflicts does the rest. If you want that work, read it in \
                              `stockade diff` and put it there yourself.";
                return Err(Code::UndoConflict.error(what, remedy));
            }
            paths.extend(barred.into_iter().map(|it| it.path));
            if paths.is_empty() {
                return Ok(());
            }
            for path in paths {
                plan::skip_directory(moves, &path);
                self.report.conflicts.push(relative(&path, workspace));
            }
        }
    }
}

/// A git directory stands for its damaged files.
fn describe_lacking(lacking: &[(Move, Reason)], workspace: &Path) -> Vec<LeftOut> {
    let mut counts = BTreeMap::<_, u64>::new();
    for (it, reason) in lacking {
        let key = match reason {
            Reason::Damaged => (it.git_dir.as_ref().unwrap_or(&it.path), *reason),
            _ if it.database.is_some() && it.is_conflict => (&it.path, Reason::OtherWriter),
            _ => (&it.path, *reason),
        };
        *counts.entry(key).or_default() += 1;
    }
    let describe = |((path, reason), files): ((&PathBuf, _), _)| LeftOut {
        path: relative(path, workspace),
        reason,
        files,
        originals: files,
    };
    counts.into_iter().map(describe).collect()
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Undo,
    Redo,
}

impl Kind {
    fn of(operation: &Operation) -> Self {
        if operation.redoes.is_some() { Self::Redo } else { Self::Undo }
    }
}
