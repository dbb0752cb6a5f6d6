//! What a batch remembers of its jobs, and whether an earlier result still stands.
//!
//! Jobs without a worktree change each other's files and move each other's `HEAD`, and that makes
//! no result stale. So those are compared with how the batch as a whole left them.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::jobs::Job;
use super::outcome::Outcome;
use crate::error::{Context, Result};
use crate::files::dir::{self, Dir};
use crate::files::{lines, ranges};
use crate::plan::git::refs::Refs;
use crate::receipt::left_out::Reason;
use crate::receipt::{EndingKind, Receipt};
use crate::session::state::digest;
use crate::session::stored;

const LEFT: &str = "left.jsonl";
const SALT: &str = "salt";
/// A larger file is known by its length and its time.
const MAX_HASHED: u64 = 16 << 20;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    #[serde(flatten)]
    pub outcome: Outcome,
    /// Of what the job's line and its options resolved to.
    pub fingerprint: String,
    /// The state, at the job's start, of each file that its command names.
    pub inputs: States,
    /// The files that it names and that were there at its end, those that it made among them.
    pub named_at_end: BTreeSet<String>,
    pub has_worktree: bool,
    /// It was ended for the batch's budget, which is no part of the job.
    pub is_cut_short: bool,
    /// Why the result no longer stands, once that has been seen.
    pub lost: Option<String>,
}

/// By path. A workspace's own path stands for its `HEAD`.
pub type States = BTreeMap<String, String>;

pub struct Records {
    pub dir: PathBuf,
}

impl Records {
    fn path(&self, job: &Job) -> PathBuf {
        self.dir.join(format!("{}.json", digest(&job.id)))
    }

    /// Random bytes that last as long as the records.
    pub fn salt(&self) -> Result<Vec<u8>> {
        let path = self.dir.join(SALT);
        let make = || -> io::Result<()> {
            let mut file = tempfile::NamedTempFile::new_in(&self.dir)?;
            file.write_all(&crate::random::bytes::<16>()?)?;
            file.as_file().sync_all()?;
            // Another shard may have been first.
            match file.persist_noclobber(&path) {
                Err(failure) if !path.exists() => Err(failure.error),
                _ => Ok(()),
            }
        };
        if !path.exists() {
            make().store("write", &path)?;
        }
        fs::read(&path).store("read", &path)
    }

    pub fn lock_file(&self, job: &Job) -> PathBuf {
        self.path(job).with_extension("lock")
    }

    pub fn read(&self, job: &Job) -> Result<Option<Record>> {
        stored::read(&self.path(job))
    }

    pub fn write(&self, job: &Job, record: &Record) -> Result<()> {
        stored::write(&self.path(job), record)
    }

    /// Whatever took the place of a line that is gone may have replaced its work, unless that is
    /// in a worktree of its own.
    pub fn forget_all_but(&self, jobs: &[Job]) -> Result<()> {
        let listed: HashSet<_> = jobs.iter().map(|job| self.path(job)).collect();
        for path in dir::entries(&self.dir).map(|entry| entry.path()) {
            if path.extension().is_some_and(|it| it == "json")
                && !listed.contains(&path)
                && let Ok(Some(mut record)) = stored::read::<Record>(&path)
                && !record.has_worktree
                && record.lost.is_none()
            {
                record.lost = Some("its line was changed or taken out meanwhile".into());
                stored::write(&path, &record)?;
            }
        }
        Ok(())
    }

    /// Notes how a job has left what it changed. The files in a worktree are no other job's.
    pub fn note_left(&self, record: &Record, receipt: &Receipt) -> Result<()> {
        let changed = receipt.effects.changes.iter().flatten();
        let changed = changed.map(|change| receipt.workspace.join(&change.path));
        let mut left = states_of(changed.filter(|path| record.inputs.contains_key(&key(path))));
        // Without a whole list of its changes, what changed while it ran has to count as its own.
        let effects = &receipt.effects;
        let is_listed = effects.changes.is_some() && effects.changes_omitted.unwrap_or(0) == 0;
        if !is_listed && receipt.ending.kind != EndingKind::Killed {
            let now = states_of(record.inputs.keys().map(Into::into));
            left.extend(now.into_iter().filter(|(path, now)| record.inputs[path] != *now));
        }
        if !record.has_worktree {
            left.extend(states_of(outputs(receipt)));
        }
        // A killed run's receipt was made later, when someone else may have moved `HEAD`.
        if !record.has_worktree && receipt.ending.kind != EndingKind::Killed {
            let head = receipt.git.as_ref().and_then(|git| git.head.clone());
            let head = head.or_else(|| head_of(&receipt.workspace));
            left.insert(key(&receipt.workspace), head.unwrap_or_default());
        }
        let path = self.dir.join(LEFT);
        let append = || {
            // It starts a line of its own, even after a write that failed halfway.
            let line = format!("\n{}\n", serde_json::to_string(&left)?);
            File::options().create(true).append(true).open(&path)?.write_all(line.as_bytes())
        };
        append().store("write", &path)
    }

    pub fn left(&self) -> Result<Left> {
        let (path, mut states) = (self.dir.join(LEFT), HashMap::new());
        let add = |_, line: Option<&[u8]>| {
            states.extend(
                line.and_then(|it| serde_json::from_slice::<States>(it).ok()).unwrap_or_default(),
            );
            true
        };
        match File::open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            file => file.and_then(|file| lines::each(file, add)).store("read", &path)?,
        }
        Ok(Left(states))
    }
}

/// The latest state in which a job left each path.
pub struct Left(HashMap<String, String>);

impl Left {
    /// What someone else has changed of that on which this result depends. `inputs` is of now.
    pub fn change(&self, record: &Record, receipt: &Receipt, inputs: &States) -> Option<String> {
        for (path, before) in &record.inputs {
            let now = inputs.get(path).cloned().unwrap_or_else(|| state_of(path.as_ref()));
            if now != *before && self.0.get(path) != Some(&now) {
                return Some(format!("{path} has changed"));
            }
        }
        for (path, now) in inputs {
            let was_there = record.inputs.contains_key(path) || record.named_at_end.contains(path);
            if !was_there && self.0.get(path) != Some(now) {
                return Some(format!("{path} is new"));
            }
        }
        if record.has_worktree {
            return None;
        }
        if self.0.get(&key(&receipt.workspace))
            != Some(&head_of(&receipt.workspace).unwrap_or_default())
        {
            return Some("HEAD has moved".into());
        }
        let changed =
            outputs(receipt).find(|path| self.0.get(&key(path)) != Some(&state_of(path)))?;
        Some(format!("{} is not as the batch left it", changed.display()))
    }
}

pub fn key(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}

fn head_of(workspace: &Path) -> Option<String> {
    Refs::around(workspace)?.1.resolve("HEAD")
}

/// The files that a run changed, but for git's own and those that git ignores.
fn outputs(receipt: &Receipt) -> impl Iterator<Item = PathBuf> {
    let left_out = receipt.effects.undo_left_out.iter().flatten();
    let ignored: Vec<_> = left_out.filter(|it| it.reason == Reason::Ignored).collect();
    let changed = receipt.effects.changes.iter().flatten().filter(|it| !it.is_gits_own());
    changed
        .map(|change| &change.path)
        .filter(move |path| !ignored.iter().any(|it| path.starts_with(&it.path)))
        .map(|path| receipt.workspace.join(path))
}

pub fn states_of(paths: impl IntoIterator<Item = PathBuf>) -> States {
    paths.into_iter().map(|path| (key(&path), state_of(&path))).collect()
}

/// Empty if nothing is there.
fn state_of(path: &Path) -> String {
    let Ok(found) = path.symlink_metadata() else { return String::new() };
    if let Ok(target) = fs::read_link(path) {
        return format!("link {}", digest(target.as_os_str().as_encoded_bytes()));
    }
    if found.len() <= MAX_HASHED
        && let Ok(digest) = Dir::open_file_exactly(path).and_then(ranges::digest)
    {
        return digest;
    }
    format!("{} {}.{}", found.len(), found.mtime(), found.mtime_nsec())
}
