//! Removes what the state directory holds, by age and by size. Everything there is counted, and
//! only what is known to be expendable is removed.

mod batches;
mod caches;
mod leftovers;
mod space;

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

use super::sessions::remove;
use crate::changes::undo::may_hold_only_copy;
use crate::error::{Code, Context, Result};
use crate::files::dir::remove_tree;
use crate::os_text;
use crate::session::Session;
use crate::session::id::SessionId;
use crate::session::state::State;
use space::Space;

/// How long what a launch has half made is left alone.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

pub struct Request {
    pub age: Option<Duration>,
    pub size: Option<u64>,
    /// Also remove the sessions that hold the only copy of the user's work.
    pub force: bool,
    pub dry_run: bool,
}

#[derive(Default, Serialize)]
pub struct Collected {
    pub removed: Vec<SessionId>,
    /// What was removed besides sessions.
    pub removed_paths: Vec<Removed>,
    /// What stays although it was due, or is left behind by something that was removed.
    pub spared: Vec<Spared>,
    pub freed_bytes: u64,
    /// The number of sessions that stay.
    pub kept: u64,
    /// All that stays in the state directory.
    pub kept_bytes: u64,
    /// The same, by the names at the top of that directory.
    pub kept_by_name: std::collections::BTreeMap<String, u64>,
}

#[derive(Serialize)]
pub struct Removed {
    #[serde(with = "os_text")]
    pub path: PathBuf,
    pub kind: Kind,
    pub bytes: u64,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Cache,
    Batch,
    Leftover,
}

#[derive(Serialize)]
pub struct Spared {
    #[serde(with = "os_text")]
    pub path: PathBuf,
    pub reason: Reason,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    InUse,
    /// A session has copies of someone else's work that `undo` overwrote.
    OnlyCopy,
    /// It lies outside the state directory, and may have work that is not committed.
    Worktree,
}

struct Collector<'a> {
    state: &'a State,
    request: &'a Request,
    space: Space,
    /// What live runs' caches take. No session goes to make room for those.
    passing_bytes: u64,
    collected: Collected,
}

/// What is the easiest to do without goes first.
pub fn collect(state: &State, request: &Request) -> Result<Collected> {
    let (space, collected) = (Space::measure(state.root()), Collected::default());
    let mut gc = Collector { state, request, space, passing_bytes: 0, collected };
    let mut sessions: Vec<_> =
        state.session_dirs()?.into_iter().map(|session| (idle_time(&session), session)).collect();
    sessions.sort_by_key(|(idle, _)| std::cmp::Reverse(*idle));
    let is_expired = |(idle, session): &(Duration, Session)| match session.is_stored() {
        true => gc.is_old(*idle),
        false => *idle > ABANDONED_AFTER,
    };
    let (expired, others): (Vec<_>, Vec<_>) = sessions.iter().cloned().partition(is_expired);
    for (idle, session) in expired {
        gc.remove_session(session, idle)?;
    }
    gc.leftovers()?;
    gc.caches()?;
    gc.batches()?;
    let removed_before = gc.collected.removed.len();
    for (idle, session) in others {
        if gc.is_over_size() && session.is_stored() {
            gc.remove_session(session, idle)?;
        } else if !request.dry_run {
            purge_expired_binding(&session);
        }
    }
    if gc.collected.removed.len() > removed_before {
        gc.batches()?;
    }
    gc.unused_workspaces()?;
    Ok(Collected {
        kept: (sessions.len() - gc.collected.removed.len()) as u64,
        kept_bytes: gc.space.total(),
        kept_by_name: gc.space.by_name(),
        ..gc.collected
    })
}

impl Collector<'_> {
    fn is_old(&self, idle: Duration) -> bool {
        self.request.age.is_some_and(|age| idle > age)
    }

    fn is_over_size(&self) -> bool {
        self.request.size.is_some_and(|size| self.space.total() - self.passing_bytes > size)
    }

    /// In a dry run, one that would have been removed does not.
    fn stays(&self, session: &Session) -> bool {
        session.dir.exists() && !self.space.is_released(&session.dir)
    }

    fn spare(&mut self, path: &Path, reason: Reason) {
        if self.collected.spared.iter().all(|known| known.path != path) {
            self.collected.spared.push(Spared { path: path.to_owned(), reason });
        }
    }

    fn remove_session(&mut self, session: Session, idle: Duration) -> Result<()> {
        // It was used, or removed, while the others were measured.
        if idle_time(&session) < idle {
            return Ok(());
        }
        if !self.request.force && may_hold_only_copy(&session) {
            self.spare(&session.dir, Reason::OnlyCopy);
            return Ok(());
        }
        let removed = match self.request.dry_run {
            true => session.lock().map(drop),
            false => remove(&session, self.state),
        };
        match removed {
            Err(error) if error.code == Code::SessionBusy => {
                self.spare(&session.dir, Reason::InUse)
            }
            removed => {
                removed?;
                self.collected.freed_bytes += self.space.release(&session.dir);
                self.collected.removed.push(session.id);
            }
        }
        Ok(())
    }

    fn remove_path(&mut self, path: &Path, kind: Kind) -> Result<()> {
        if !self.request.dry_run {
            remove_tree(path).store("remove", path)?;
        }
        self.count_removed(path, kind);
        Ok(())
    }

    fn count_removed(&mut self, path: &Path, kind: Kind) {
        let bytes = self.space.release(path);
        self.collected.freed_bytes += bytes;
        self.collected.removed_paths.push(Removed { path: path.to_owned(), kind, bytes });
    }
}

/// The time since the latest change to any of these. What is gone counts as just changed.
fn idle_for(paths: impl IntoIterator<Item = PathBuf>) -> Duration {
    let modified = |path: PathBuf| path.symlink_metadata().and_then(|it| it.modified()).ok();
    let changed = paths.into_iter().filter_map(modified).max();
    changed.and_then(|at| SystemTime::now().duration_since(at).ok()).unwrap_or_default()
}

/// Each run, context write and binding changes one of these directories.
fn idle_time(session: &Session) -> Duration {
    let latest_run = session.latest_run().map(|run| run.path);
    idle_for(latest_run.into_iter().chain([session.dir.clone()]))
}

/// Tidying is no use of the session, so its time is put back.
fn purge_expired_binding(session: &Session) {
    let used = session.dir.metadata().and_then(|found| found.modified());
    let purged = session.purge_binding(SignedDuration::MAX, Timestamp::now());
    if let (Ok(used), Ok(true)) = (used, purged) {
        let _ = std::fs::File::open(&session.dir).and_then(|dir| dir.set_modified(used));
    }
}

/// An exclusive lock on a directory, unless someone is using it.
fn try_lock(dir: &Path) -> Option<std::fs::File> {
    std::fs::File::open(dir).ok().filter(|held| held.try_lock().is_ok())
}
