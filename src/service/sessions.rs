//! The life of sessions: creating, forking and removing them.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use jiff::{SignedDuration, Timestamp};
use nix::unistd::{Gid, Uid};
use serde::Serialize;

use super::Service;
use crate::error::{Code, Context, Result};
use crate::evidence::receipt::Receipt;
use crate::plan::options::Options;
use crate::session::copy::copy_home;
use crate::session::id::SessionId;
use crate::session::state::State;
use crate::session::{Parent, Record, Session, stored};
use crate::supervisor::recover;
use crate::sys::dir::{Dir, remove_tree};

/// How long what a launch has half made is left alone.
const SETTLING: Duration = Duration::from_secs(3600);

/// `fill` runs before the session exists, and nothing is left if it fails.
fn make(
    state: &State,
    options: Options,
    forked_from: Option<Parent>,
    fill: impl FnOnce(&Session) -> Result<()>,
) -> Result<Session> {
    let session = state.session(SessionId::mint()?);
    stored::make_dirs(&session.home())?;
    let lock = session.lock()?;
    let record =
        Record { session: session.id.clone(), created_at: Timestamp::now(), options, forked_from };
    fill(&session)
        .and_then(|()| session.establish(&record))
        .inspect_err(|_| drop(session.remove(&lock)))?;
    Ok(session)
}

pub fn create(state: &State) -> Result<Session> {
    make(state, Options::default(), None, |_| Ok(()))
}

impl Service {
    /// A new session with a copy of this one's HOME, native session, options, context and binding.
    pub fn fork(&self, parent: &Session) -> Result<Session> {
        let _lock = recover::lock(parent, &self.state)?;
        let options = parent.record()?.options;
        let left_out =
            options.load_harness(&self.host)?.map(|it| it.resume.not_forked).unwrap_or_default();
        let owner = options.user.map(|user| (Uid::from_raw(user.uid), Gid::from_raw(user.gid)));
        let origin =
            Parent { session: parent.id.clone(), native_session_id: recover::left_off_in(parent) };
        make(&self.state, options, Some(origin), |child| {
            copy_home(&parent.home(), &child.home(), owner, &left_out)
                .store("copy", &parent.home())?;
            if let Ok(it) = parent.binding(Timestamp::now()) {
                child.bind(it.contract, it.expires_at.duration_since(it.bound_at), it.bound_at)?;
            }
            self.contexts.fork(parent, child)
        })
    }
}

pub fn remove(session: &Session, state: &State) -> Result<()> {
    // Recovery clears up after a killed run. A session too damaged for it can still go.
    let lock = match recover::lock(session, state) {
        Err(error) if error.code != Code::SessionBusy => session.lock()?,
        other => other?,
    };
    let receipts = session
        .runs()
        .into_iter()
        .filter_map(|run| stored::read::<Receipt>(&run.receipt()).ok()?);
    receipts
        .flat_map(|receipt| receipt.native_session_ids)
        .for_each(|id| state.forget_holder(&id, session));
    session.remove(&lock)
}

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
        idle_for(it.runs().pop().map(|run| run.path).into_iter().chain([it.dir.clone()]))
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
        let is_due = match session.exists() {
            true => {
                age.is_some_and(|age| idle > age)
                    || size.is_some_and(|size| total.kept_bytes > size)
            }
            false => idle > SETTLING,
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
        if idle_for([dir.clone(), dir.join("history.jsonl")]) > SETTLING {
            total.freed_bytes += space(&dir);
            remove_tree(&dir).store("remove", &dir)?;
        }
    }
    Ok(total)
}
