//! Removes sessions by age and by size, and the caches that no remaining session uses.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::sessions::remove;
use crate::error::{Code, Context, Result};
use crate::files::dir::{Dir, remove_tree};
use crate::plan::RunPaths;
use crate::session::id::SessionId;
use crate::session::state::State;
use crate::session::{Session, stored};

/// How long what a launch has half made is left alone.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

#[derive(Default, Serialize)]
pub struct Collected {
    pub removed: Vec<SessionId>,
    pub freed_bytes: u64,
    pub kept: u64,
    pub kept_bytes: u64,
}

fn space(path: &Path) -> u64 {
    let (Ok(dir), mut total) = (Dir::open(path), 0) else { return 0 };
    dir.walk(Path::new(""), &mut |path, _| total += dir.space_of(&path).unwrap_or(0));
    total
}

/// Each run, context write and binding changes one of these directories.
fn idle_for(dirs: impl IntoIterator<Item = PathBuf>) -> Duration {
    let changed =
        dirs.into_iter().filter_map(|dir| dir.metadata().and_then(|it| it.modified()).ok()).max();
    changed.and_then(|at| SystemTime::now().duration_since(at).ok()).unwrap_or_default()
}

fn idle_time(session: &Session) -> Duration {
    let latest_run = session.latest_run().map(|run| run.path);
    idle_for(latest_run.into_iter().chain([session.dir.clone()]))
}

struct Measured {
    idle: Duration,
    bytes: u64,
    session: Session,
}

impl Measured {
    fn of(session: Session) -> Self {
        Self { idle: idle_time(&session), bytes: space(&session.dir), session }
    }
}

/// Removes the sessions that have been idle for longer than `age`, and then the idlest until the
/// rest fit in `size`. A live session stays.
pub fn collect(
    state: &State,
    age: Option<Duration>,
    size: Option<u64>,
    dry_run: bool,
) -> Result<Collected> {
    let mut sessions: Vec<_> = state.session_dirs()?.into_iter().map(Measured::of).collect();
    sessions.sort_by_key(|measured| std::cmp::Reverse(measured.idle));
    let mut total = Collected {
        kept: sessions.len() as u64,
        kept_bytes: sessions.iter().map(|measured| measured.bytes).sum(),
        ..Collected::default()
    };
    for Measured { session, idle, bytes } in sessions {
        let is_due = if session.is_stored() {
            age.is_some_and(|age| idle > age) || size.is_some_and(|size| total.kept_bytes > size)
        } else {
            idle > ABANDONED_AFTER
        };
        if !is_due {
            if !dry_run {
                purge_expired_binding(&session);
            }
            continue;
        }
        // It was used, or removed, while the others were measured.
        if idle_time(&session) < idle {
            continue;
        }
        let removed = if dry_run { session.lock().map(drop) } else { remove(&session, state) };
        match removed {
            Err(error) if error.code == Code::SessionBusy => continue,
            other => other?,
        }
        total.kept -= 1;
        total.kept_bytes -= bytes;
        total.freed_bytes += bytes;
        total.removed.push(session.id);
    }
    if !dry_run {
        total.freed_bytes += remove_unused_workspaces(state)? + remove_unused_caches(state)?;
    }
    Ok(total)
}

/// Tidying is no use of the session, so its time is put back.
fn purge_expired_binding(session: &Session) {
    let used = session.dir.metadata().and_then(|found| found.modified());
    let purged = session.purge_binding(SignedDuration::MAX, Timestamp::now());
    if let (Ok(used), Ok(true)) = (used, purged) {
        let _ = std::fs::File::open(&session.dir).and_then(|dir| dir.set_modified(used));
    }
}

/// Returns the bytes that were freed.
fn remove_unused_workspaces(state: &State) -> Result<u64> {
    let mut freed = 0;
    for dir in state.unused_workspaces() {
        if idle_for([dir.clone(), dir.join("history.jsonl")]) > ABANDONED_AFTER {
            freed += space(&dir);
            remove_tree(&dir).store("remove", &dir)?;
        }
    }
    Ok(freed)
}

/// Each change of a run's grants or keys makes another cache, so a workspace in use gathers them.
/// Returns the bytes that were freed.
fn remove_unused_caches(state: &State) -> Result<u64> {
    let used: HashSet<_> = state.session_dirs()?.iter().filter_map(latest_cache).collect();
    let mut freed = 0;
    for cache in state.caches() {
        if !used.contains(&cache) && idle_for([cache.clone()]) > ABANDONED_AFTER {
            freed += space(&cache);
            remove_tree(&cache).store("remove", &cache)?;
        }
    }
    Ok(freed)
}

fn latest_cache(session: &Session) -> Option<PathBuf> {
    #[derive(Deserialize)]
    struct Record {
        place: RunPaths,
    }
    let record: Record = stored::read_history(&session.latest_run()?.record()).ok()??;
    Some(record.place.cache)
}
