//! A run's changes as a patch.

use std::collections::{HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::pack::{self, Pack};
use super::version::{self, Version};
use super::{Change, LeftOut, Record, relative};
use crate::error::{Context, Result};
use crate::os_text;
use crate::session::{RunDir, stored};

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

impl Diff {
    /// In bounded memory. `None` if the run's changes were not observed.
    pub fn of(run: &RunDir) -> Result<Option<Self>> {
        let (mut files, mut omitted, mut size) = (Vec::new(), 0, 0);
        let rest = Self::each(run, |mut file| {
            if files.len() >= MAX_FILES {
                omitted += 1;
                return Ok(());
            } else if size + file.patch.len() > MAX_PATCHES {
                file.patch = String::new();
                file.note = Some("too much to show here: see `stockade diff`".into());
            }
            size += file.patch.len();
            files.push(file);
            Ok(())
        })?;
        Ok(rest.map(|rest| Self { files, files_omitted: rest.files_omitted + omitted, ..rest }))
    }

    /// Hands `visit` every file in turn, and returns the rest of the diff.
    pub fn each(
        run: &RunDir,
        mut visit: impl FnMut(FileDiff) -> Result<()>,
    ) -> Result<Option<Self>> {
        if let Some(mut rendered) = stored::read_history::<Self>(&run.path.join(RENDERED))? {
            for file in rendered.files.drain(..) {
                visit(file)?;
            }
            return Ok(Some(rendered));
        }
        let Some(record) = Record::of(run)? else { return Ok(None) };
        if !record.changes.is_empty() {
            let path = pack::path(&run.path);
            let pack = Pack::open(&run.path).store("open", &path)?;
            let renames = renames(&record);
            let sources: HashSet<_> = renames.values().map(|from| &from.path).collect();
            for (at, change) in record.changes.iter().enumerate() {
                // A directory that came or went is shown by what it holds.
                let holds_more = record
                    .changes
                    .get(at + 1)
                    .is_some_and(|next| next.path.starts_with(&change.path));
                let sides = [&change.before, &change.after];
                let is_implied = holds_more
                    && sides.iter().any(|it| it.is_none())
                    && sides.iter().any(|it| version::is_dir(it.as_ref()));
                let is_same = change.is_certain
                    && version::same(change.before.as_ref(), change.after.as_ref())
                    && !change.has_new_owner();
                if !is_implied && !is_same && !sources.contains(&change.path) {
                    let from = renames.get(change.path.as_path()).copied();
                    visit(describe(change, from, &record.workspace, &pack).store("read", &path)?)?;
                }
            }
        }
        Ok(Some(Self { left_out: record.left_out, ..Self::default() }))
    }
}

/// For each new path that holds what a deleted one held, that deletion.
fn renames(record: &Record) -> HashMap<&Path, &Change> {
    let is_new = |change: &&Change| change.before.is_none() && change.is_certain;
    // All empty files are alike, which says nothing of a rename.
    let key = |version: &Version| match &version.sha256 {
        Some(sum) if version.length > 0 => Some((version.mode, sum.clone())),
        _ => None,
    };
    let created = record.changes.iter().filter(is_new);
    let by_content: HashMap<_, _> =
        created.filter_map(|change| Some((key(change.after.as_ref()?)?, change))).collect();
    let mut renames = HashMap::new();
    for from in record.changes.iter().filter(|change| change.after.is_none() && change.is_certain) {
        let moved = from.found_at.as_ref().and_then(|path| record.change_at(path)).filter(is_new);
        let copied = || by_content.get(&key(from.before.as_ref()?)?).copied();
        if let Some(to) = moved.or_else(copied) {
            renames.entry(to.path.as_path()).or_insert(from);
        }
    }
    renames
}

fn describe(
    change: &Change,
    from: Option<&Change>,
    workspace: &Path,
    pack: &Pack,
) -> io::Result<FileDiff> {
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
        && !file.add_patch(old, new, (!change.ignored).then_some(pack))?
    {
        let sizes: Vec<_> = old.iter().chain(&new).map(|it| it.length.to_string()).collect();
        let why =
            if change.ignored { "ignored by git" } else { "binary, large or past --undo-limit" };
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
    if change.has_new_owner() {
        notes.push("its owner or group changed".into());
    }
    if !change.is_certain && !is_unknown {
        notes.push("it changed again after the run".into());
    }
    file.note = (!notes.is_empty()).then(|| notes.join("; "));
    Ok(file)
}
