//! Removes sessions by age and by size, and what is left of their workspaces' caches.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

use super::sessions::remove;
use crate::error::{Code, Context, Result};
use crate::files::dir::{Dir, remove_tree};
use crate::session::Session;
use crate::session::id::SessionId;
use crate::session::state::State;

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

/// Removes the sessions that have been idle for longer than `age`, and then the idlest until the
/// rest fit in `size`. A live session stays.
pub fn collect(
    state: &State,
    age: Option<Duration>,
    size: Option<u64>,
    dry_run: bool,
) -> Result<Collected> {
    let idle_time = |it: &Session| {
        idle_for(it.latest_run().map(|run| run.path).into_iter().chain([it.dir.clone()]))
    };
    let measure = |it: Session| (idle_time(&it), space(&it.dir), it);
    let mut sessions: Vec<_> = state.session_dirs()?.into_iter().map(measure).collect();
    sessions.sort_by_key(|(idle, ..)| std::cmp::Reverse(*idle));
    let mut total = Collected {
        kept: sessions.len() as u64,
        kept_bytes: sessions.iter().map(|it| it.1).sum(),
        ..Collected::default()
    };
    for (idle, bytes, session) in sessions {
        let is_due = match session.is_stored() {
            true => {
                age.is_some_and(|age| idle > age)
                    || size.is_some_and(|size| total.kept_bytes > size)
            }
            false => idle > ABANDONED_AFTER,
        };
        let removed = match (is_due, dry_run) {
            (false, true) => continue,
            (false, false) => {
                // Tidying is no use of the session, so its time stays.
                let used = session.dir.metadata().and_then(|it| it.modified());
                if let (Ok(used), Ok(true)) =
                    (used, session.purge_binding(SignedDuration::MAX, Timestamp::now()))
                {
                    let _ =
                        std::fs::File::open(&session.dir).and_then(|dir| dir.set_modified(used));
                }
                continue;
            }
            // It was used, or removed, while the others were measured.
            _ if idle_time(&session) < idle => continue,
            (true, true) => session.lock().map(drop),
            (true, false) => remove(&session, state),
        };
        if !removed.as_ref().is_err_and(|error| error.code == Code::SessionBusy) {
            removed?;
            (total.kept, total.kept_bytes, total.freed_bytes) =
                (total.kept - 1, total.kept_bytes - bytes, total.freed_bytes + bytes);
            total.removed.push(session.id);
        }
    }
    for dir in state.unused_workspaces().into_iter().filter(|_| !dry_run) {
        if idle_for([dir.clone(), dir.join("history.jsonl")]) > ABANDONED_AFTER {
            total.freed_bytes += space(&dir);
            remove_tree(&dir).store("remove", &dir)?;
        }
    }
    Ok(total)
}
