//! Reads the keeper's journal, as this release or any earlier one wrote it.

mod effects;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use stockade_keeper::record::entry::Stamp;

use super::version::Version;
use crate::contract::checked::is_named;
use crate::files::lines;
use crate::os_text;
use crate::receipt::left_out::Reason;
use crate::receipt::{Denial, Operation};
use crate::session::stored::Stamped;
pub(super) use effects::changes_so_far;
pub use effects::effects;

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    Touched {
        #[serde(with = "os_text")]
        path: PathBuf,
        before: Option<Stamp>,
        saved: Option<Saved>,
        #[serde(default)]
        is_dir: bool,
    },
    /// How many bytes of originals an earlier release could save.
    UndoLimit(u64),
    /// An inode that was open to being written.
    #[serde(rename = "soiled")]
    Written(u64),
    Denied(Denial),
    DenialsOmitted(u64),
    Scratch(#[serde(with = "os_text")] PathBuf),
    ScratchGone(#[serde(with = "os_text")] PathBuf),
    Swept(#[serde(with = "os_text")] PathBuf),
}

/// What an earlier release's keeper kept of a path when it was first changed.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Saved {
    Nothing,
    Original {
        version: Box<Version>,
        failure: Option<Reason>,
    },
    /// The ignore rules say why.
    Unwanted,
    /// It is out of scope, with all else under the first `depth` components of its path.
    Skipped {
        reason: Reason,
        depth: usize,
    },
}

fn each_line(journal: &Path, mut visit: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
    let mut result = Ok(());
    let file = match File::open(journal) {
        // The keeper died before it began, so nothing was done.
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        file => file?,
    };
    lines::each(file, |_, line| {
        result = line.map_or(Ok(()), &mut visit);
        result.is_ok()
    })?;
    result
}

/// Calls `visit` with each changed path whose directory has one of these names.
pub fn each_touched_in(
    journal: &Path,
    dirs: &[&str],
    mut visit: impl FnMut(&Path),
) -> io::Result<()> {
    each_line(journal, |line| {
        // Few lines are worth parsing.
        let lower = line.to_ascii_lowercase();
        if dirs.iter().any(|dir| memchr::memmem::find(&lower, dir.as_bytes()).is_some())
            && let Some(Entry::Touched { path, .. }) = parse(line)
            && path.parent().is_some_and(|parent| dirs.iter().any(|dir| is_named(parent, dir)))
        {
            visit(&path);
        }
        Ok(())
    })
}

/// Calls `visit` with each path that the run was about to change.
pub(super) fn each_touched(
    journal: &Path,
    mut visit: impl FnMut(PathBuf) -> io::Result<()>,
) -> io::Result<()> {
    each_line(journal, |line| match parse(line) {
        Some(Entry::Touched { path, .. }) => visit(path),
        _ => Ok(()),
    })
}

/// A torn line describes an act that was then not performed.
fn parse(line: &[u8]) -> Option<Entry> {
    serde_json::from_slice::<Stamped<Entry>>(line).ok().map(|line| line.body)
}

/// What the journal says, other than which paths were touched.
#[derive(Default)]
struct Notes {
    denials: BTreeMap<(PathBuf, Operation), Denial>,
    denials_omitted: u64,
    scratch: BTreeSet<PathBuf>,
    swept: BTreeSet<PathBuf>,
    were_scratch: HashSet<PathBuf>,
    has_touched: bool,
    undo_limit: Option<u64>,
}

impl Notes {
    fn read(journal: &Path, mut on_written: impl FnMut(u64) -> io::Result<()>) -> io::Result<Self> {
        let mut notes = Self::default();
        each_line(journal, |line| {
            // Most lines are these, and they are parsed when their turn comes.
            if line.starts_with(br#"{"version":1,"touched""#) {
                notes.has_touched = true;
                return Ok(());
            }
            match parse(line) {
                None => {}
                Some(Entry::Touched { .. }) => notes.has_touched = true,
                Some(Entry::UndoLimit(limit)) => notes.undo_limit = Some(limit),
                Some(Entry::Written(inode)) => on_written(inode)?,
                Some(Entry::Denied(denial)) => {
                    notes.denials.insert((denial.target.clone(), denial.operation), denial);
                }
                Some(Entry::DenialsOmitted(count)) => notes.denials_omitted = count,
                Some(Entry::Scratch(path)) => {
                    if notes.were_scratch.len() < super::MAX_CHANGES {
                        notes.were_scratch.insert(path.clone());
                    }
                    notes.scratch.insert(path);
                }
                Some(Entry::ScratchGone(path)) => _ = notes.scratch.remove(&path),
                Some(Entry::Swept(path)) => notes.swept.extend(notes.scratch.take(&path)),
            }
            Ok(())
        })?;
        Ok(notes)
    }
}

/// The refusals of a run that may still be going on, in which case each count is a lower bound.
pub fn denials_so_far(journal: &Path) -> io::Result<Vec<Denial>> {
    Ok(Notes::read(journal, |_| Ok(()))?.denials.into_values().collect())
}
