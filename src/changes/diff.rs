//! A run's changes as a patch, without what anyone else did to the same files.

mod binary;
pub mod exact;
mod patch;

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::edit::Edit;
use super::record::{Only, Record, change_at};
use super::revert::{Reverted, Texts, revert, stretches};
use super::steps::{Step, Steps};
use super::version::{self, MAX_SMALL, Version};
use super::{Change, relative};
use crate::error::{Code, Result};
use crate::os_text;
use crate::receipt::Receipt;
use crate::receipt::left_out::LeftOut;
use crate::session::{RunDir, stored};
use patch::Lines;

const MAX_FILES: usize = 10_000;
const MAX_PATCHES: usize = 16 << 20;

/// Where an imported run has its diff, in place of the content that it was made from.
pub const RENDERED: &str = "diff.json";

#[derive(Default, Serialize, Deserialize)]
pub struct Diff {
    pub files: Vec<FileDiff>,
    /// How many more files changed than are listed.
    pub files_omitted: u64,
    pub left_out: Vec<LeftOut>,
}

#[derive(Serialize, Deserialize)]
pub struct FileDiff {
    /// Relative to the workspace, or absolute outside it.
    #[serde(with = "os_text")]
    pub path: PathBuf,
    pub kind: Kind,
    #[serde(with = "os_text")]
    pub renamed_from: Option<PathBuf>,
    pub lines_added: u64,
    pub lines_removed: u64,
    /// What the lines do not show: a new mode, or why there are none.
    pub note: Option<String>,
    /// In git's format, headers included.
    pub patch: String,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Created,
    Modified,
    Deleted,
    Renamed,
}

/// A part of a run's changes. The default is all of them.
#[derive(Default)]
pub struct Part {
    pub step: Option<usize>,
    /// Relative to the workspace, or absolute.
    pub paths: Vec<PathBuf>,
}

/// Holds a diff in bounded memory.
#[derive(Default)]
struct Gathered {
    files: usize,
    size: usize,
}

impl Gathered {
    fn add(&mut self, diff: &mut Diff, mut file: FileDiff) {
        if self.files >= MAX_FILES {
            diff.files_omitted += 1;
            return;
        } else if self.size + file.patch.len() > MAX_PATCHES {
            file.patch = String::new();
            file.note = Some("too much to show here: see `stockade diff`".into());
        }
        (self.files, self.size) = (self.files + 1, self.size + file.patch.len());
        diff.files.push(file);
    }
}

impl Diff {
    /// In bounded memory. `None` if the run's changes were not observed.
    pub fn of(run: &RunDir) -> Result<Option<Self>> {
        Self::of_part(run, &Part::default())
    }

    pub fn of_part(run: &RunDir, part: &Part) -> Result<Option<Self>> {
        let (mut diff, mut gathered) = (Self::default(), Gathered::default());
        let rest = Self::each(run, part, |file| {
            gathered.add(&mut diff, file);
            Ok(())
        })?;
        Ok(rest.map(|rest| Self {
            files: diff.files,
            files_omitted: diff.files_omitted + rest.files_omitted,
            ..rest
        }))
    }

    /// Hands `visit` every file in turn, and returns the rest of the diff.
    pub fn each(
        run: &RunDir,
        part: &Part,
        mut visit: impl FnMut(FileDiff) -> Result<()>,
    ) -> Result<Option<Self>> {
        if let Some(Rendered { whole, by_step }) = Rendered::stored(run)? {
            let mut rendered = match part.step {
                None => whole,
                Some(step) => by_step.of_step(step, run)?,
            };
            let receipt = stored::read_history::<Receipt>(&run.receipt())?;
            let workspace = receipt.map(|receipt| receipt.workspace).unwrap_or_default();
            let only = Only::new(&part.paths, &workspace);
            rendered.files.retain(|file| only.includes(&workspace.join(&file.path)));
            rendered.files.drain(..).try_for_each(visit)?;
            return Ok(Some(rendered));
        }
        let Some(mut record) = Record::of(run)? else { return Ok(None) };
        let mut intervals = 0..u32::MAX;
        if let Some(step) = part.step {
            let steps = Steps::of_record(record)?;
            (intervals, record) = (steps.intervals_of(step)?, steps.record);
        }
        let only = Only::new(&part.paths, &record.workspace);
        each_in(&record, intervals, &only, &mut visit)?;
        record.left_out.retain(|it| only.meets(&record.workspace.join(&it.path)));
        Ok(Some(Self { left_out: record.left_out, ..Self::default() }))
    }
}

#[derive(Serialize, Deserialize)]
pub struct StepDiff {
    pub step: Step,
    pub diff: Diff,
}

/// The diff of each step, all of them within the bounds of one.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ByStep {
    /// Empty in a bundle from before there were steps.
    pub steps: Vec<StepDiff>,
    /// False if no model request was seen, so that the whole run is one step.
    pub are_told_apart: bool,
}

impl ByStep {
    pub fn of(run: &RunDir) -> Result<Self> {
        if let Some(rendered) = Rendered::stored(run)? {
            return Ok(rendered.by_step);
        }
        let (steps, mut diffs, mut gathered) = (Steps::of(run)?, Vec::new(), Gathered::default());
        for number in 1..=steps.list.len() {
            let (mut diff, everything) = (Diff::default(), Only::new(&[], Path::new("")));
            each_in(&steps.record, steps.intervals_of(number)?, &everything, |file| {
                gathered.add(&mut diff, file);
                Ok(())
            })?;
            diffs.push(diff);
        }
        let Steps { list, are_told_apart, .. } = steps;
        let steps = list.into_iter().zip(diffs).map(|(step, diff)| StepDiff { step, diff });
        Ok(Self { steps: steps.collect(), are_told_apart })
    }

    fn of_step(self, number: usize, run: &RunDir) -> Result<Diff> {
        let found = self.steps.into_iter().find(|it| it.step.step == number);
        let what = format!("the bundle of run {} has no step {number}", run.number);
        found
            .map(|it| it.diff)
            .ok_or_else(|| Code::InvalidArguments.error(what, "`stockade steps` lists them."))
    }
}

/// What a redacted bundle has in place of the saved content.
#[derive(Serialize, Deserialize)]
pub struct Rendered {
    #[serde(flatten)]
    whole: Diff,
    #[serde(default)]
    by_step: ByStep,
}

impl Rendered {
    /// `None` if the run's changes were not observed.
    pub fn of(run: &RunDir) -> Result<Option<Self>> {
        Diff::of(run)?.map(|whole| Ok(Self { whole, by_step: ByStep::of(run)? })).transpose()
    }

    fn stored(run: &RunDir) -> Result<Option<Self>> {
        stored::read_history(&run.path.join(RENDERED))
    }
}

pub fn steps_of(run: &RunDir) -> Result<Vec<Step>> {
    let Some(Rendered { by_step, .. }) = Rendered::stored(run)? else {
        return Ok(Steps::of(run)?.list);
    };
    if by_step.steps.is_empty() {
        let what = format!("run {} came in a bundle that has no steps", run.number);
        return Err(Code::UndoUnavailable.error(what, "`stockade diff` shows it as a whole."));
    }
    Ok(by_step.steps.into_iter().map(|it| it.step).collect())
}

fn each_in(
    record: &Record,
    intervals: Range<u32>,
    only: &Only,
    mut visit: impl FnMut(FileDiff) -> Result<()>,
) -> Result<()> {
    let (mut texts, mut changes) = (Texts::new(&record.run.path), Vec::new());
    for change in &record.changes {
        if change.in_git_dir().is_none() && only.includes(&change.path) {
            changes.extend(runs_part(change, &intervals, &mut texts));
        }
    }
    let renames = renames(&changes);
    let sources: HashSet<_> = renames.values().map(|from| &from.path).collect();
    for (at, change) in changes.iter().enumerate() {
        // A directory that came or went is shown by what it holds.
        let holds_more =
            changes.get(at + 1).is_some_and(|next| next.path.starts_with(&change.path));
        let sides = [&change.before, &change.after];
        let is_implied = holds_more
            && sides.iter().any(|it| it.is_none())
            && sides.iter().any(|it| version::is_dir(it.as_ref()));
        let [before, after] = sides.map(Option::as_ref);
        let is_same = change.is_certain
            && version::same(before, after)
            && !version::has_new_owner(before, after);
        if !is_implied && !is_same && !sources.contains(&change.path) {
            let from = renames.get(change.path.as_path()).copied();
            let mut file = describe(change, from, &record.workspace, &texts);
            file.add_notes(&change.edits, &intervals);
            visit(file)?;
        }
    }
    Ok(())
}

/// What the run did to a path in these intervals: one change to the file as it left it, or else one
/// for each stretch between other writers' changes.
fn runs_part(change: &Change, intervals: &Range<u32>, texts: &mut Texts) -> Vec<Change> {
    let mut edits = change.edits().into_owned();
    edits.retain(|edit| intervals.contains(&edit.interval));
    let part = |edits: &[Edit], before| Change {
        path: change.path.clone(),
        before,
        after: edits[edits.len() - 1].after.clone(),
        is_certain: change.is_certain,
        traits: change.traits.clone(),
        found_at: change.found_at.clone(),
        edits: edits.to_vec(),
    };
    if stretches(&edits).nth(1).is_some()
        && let Some(last) = edits.last()
        && let Reverted::To(before) = revert(&edits, last.after.clone(), texts, &[&change.path])
    {
        return vec![part(&edits, *before)];
    }
    stretches(&edits).map(|stretch| part(stretch, stretch[0].before.clone())).collect()
}

impl FileDiff {
    fn add_notes(&mut self, edits: &[Edit], intervals: &Range<u32>) {
        let mut notes: Vec<_> = self.note.take().into_iter().collect();
        if edits.iter().any(|edit| edit.is_mixed) {
            notes.push(
                "someone else wrote it at the same time, so some of this may be theirs".into(),
            );
        }
        if edits.iter().any(|edit| edit.last_interval >= intervals.end) {
            notes.push("it stayed open, so some of this may be from later steps".into());
        }
        self.note = (!notes.is_empty()).then(|| notes.join("; "));
    }
}

/// For each new path that holds what a deleted one held, that deletion.
fn renames(changes: &[Change]) -> HashMap<&Path, &Change> {
    let is_new = |change: &&Change| change.before.is_none() && change.is_certain;
    // All empty files are alike, which says nothing of a rename.
    let key = |version: &Version| match &version.sha256 {
        Some(sum) if version.length > 0 => Some((version.mode, sum.clone())),
        _ => None,
    };
    let created = changes.iter().filter(is_new);
    let by_content: HashMap<_, _> =
        created.filter_map(|change| Some((key(change.after.as_ref()?)?, change))).collect();
    let mut renames = HashMap::new();
    for from in changes.iter().filter(|change| change.after.is_none() && change.is_certain) {
        let moved = from.found_at.as_ref().and_then(|path| change_at(changes, path));
        let moved = moved
            .filter(is_new)
            .filter(|to| version::same(from.before.as_ref(), to.after.as_ref()));
        let copied = || by_content.get(&key(from.before.as_ref()?)?).copied();
        if let Some(to) = moved.or_else(copied) {
            renames.entry(to.path.as_path()).or_insert(from);
        }
    }
    renames
}

fn describe(change: &Change, from: Option<&Change>, workspace: &Path, texts: &Texts) -> FileDiff {
    let (before, after) = (from.unwrap_or(change).before.as_ref(), change.after.as_ref());
    let is_unknown = after.is_none() && !change.is_certain;
    let kind = match (before, after) {
        _ if from.is_some() => Kind::Renamed,
        (None, _) => Kind::Created,
        (_, None) if !is_unknown => Kind::Deleted,
        _ => Kind::Modified,
    };
    let mut file = FileDiff {
        path: relative(&change.path, workspace),
        kind,
        renamed_from: from.map(|from| relative(&from.path, workspace)),
        lines_added: 0,
        lines_removed: 0,
        note: None,
        patch: String::new(),
    };
    let mut notes = Vec::new();
    let [old, new] = [before, after].map(|side| side.filter(|it| it.has_content()));
    if is_unknown {
        notes.push("it could not be read when the run ended".to_owned());
    } else if old.or(new).is_some()
        && !file.add_patch(old, new, (!change.traits.ignored).then_some(Lines(texts, &change.path)))
    {
        let sizes: Vec<_> = old.iter().chain(&new).map(|it| it.length.to_string()).collect();
        let why = if change.traits.ignored {
            "ignored by git"
        } else if old.iter().chain(&new).any(|it| it.length <= MAX_SMALL && texts.is_damaged(it)) {
            "its saved copy is damaged"
        } else {
            "binary, large or past --undo-limit"
        };
        notes.push(format!("{why}, so not shown: {} bytes", sizes.join(" to ")));
    }
    let other = |side: Option<&Version>, when: &str| {
        let what = if version::is_dir(side) { "directory" } else { "special file" };
        side.filter(|it| !it.has_content()).map(|_| format!("{when} a {what}"))
    };
    match before.zip(after).map(|(old, new)| (old.mode, new.mode)) {
        Some((old, new)) if old == new => {}
        Some((old, new)) if old & libc::S_IFMT == new & libc::S_IFMT => {
            notes.push(format!("mode {:o} to {:o}", old & 0o7777, new & 0o7777));
        }
        _ => notes.extend(other(before, "was").into_iter().chain(other(after, "is"))),
    }
    if version::has_new_owner(before, after) {
        notes.push("its owner or group changed".into());
    }
    if !change.is_certain && !is_unknown {
        notes.push("it changed again after the run".into());
    }
    file.note = (!notes.is_empty()).then(|| notes.join("; "));
    file
}
