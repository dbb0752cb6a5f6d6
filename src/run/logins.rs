//! Follows a run's logins while it lasts, and takes its credentials out of its HOME afterwards.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError, SyncSender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use notify::{Config, EventKindMask, INotifyWatcher, RecursiveMode, Watcher};

use super::record::RunRecord;
use crate::error::{Context, Result};
use crate::files::dir::Dir;
use crate::session::login::Held;
use crate::session::state::State;
use crate::session::{Session, stored};

/// Between two looks where inotify is unavailable. It doubles after each failure.
const POLL: Duration = Duration::from_millis(100);
const MAX_POLL: Duration = Duration::from_secs(30);

enum Wake {
    Look,
    Stop,
}

pub struct Following {
    wake: SyncSender<Wake>,
    thread: JoinHandle<Vec<Held>>,
    watcher: Option<INotifyWatcher>,
}

impl Following {
    pub fn start(
        mut logins: Vec<Held>,
        home: Dir,
        session: &Session,
        state: &State,
    ) -> Result<Self> {
        let mark = state.login_mark(session);
        stored::make_dirs(mark.parent().unwrap_or(&mark))?;
        fs::write(&mark, "").store("write", &mark)?;
        let (wake, woken) = mpsc::sync_channel(1);
        let files = logins.iter().flat_map(|held| {
            held.paths.iter().cloned().chain([session.home().join(&held.login.file)])
        });
        let watcher = watch(files.collect(), wake.clone()).ok();
        let watched = watcher.is_some();
        let follow = move || {
            let mut retry = POLL;
            loop {
                let failed =
                    logins.iter_mut().filter_map(|held| held.sync(&home).err()).count() > 0;
                retry = if failed { (2 * retry).min(MAX_POLL) } else { POLL };
                let wait = if watched && !failed { Duration::MAX } else { retry };
                if let Ok(Wake::Stop) | Err(RecvTimeoutError::Disconnected) =
                    woken.recv_timeout(wait)
                {
                    return logins;
                }
            }
        };
        let thread =
            thread::Builder::new().name("logins".into()).spawn(follow).step("follow the login")?;
        Ok(Self { wake, thread, watcher })
    }

    pub fn stop(self) -> Option<Vec<Held>> {
        // Closing it would wait on the kernel; the capture leaves every such descriptor to the exit.
        std::mem::forget(self.watcher);
        self.wake.send(Wake::Stop).ok()?;
        self.thread.join().ok()
    }
}

fn watch(files: BTreeSet<PathBuf>, wake: SyncSender<Wake>) -> notify::Result<INotifyWatcher> {
    let dirs: BTreeSet<_> =
        files.iter().filter_map(|file| file.parent().map(Path::to_owned)).collect();
    let handler = move |event: notify::Result<notify::Event>| {
        if !event
            .is_ok_and(|it| !it.need_rescan() && it.paths.iter().all(|path| !files.contains(path)))
        {
            let _ = wake.try_send(Wake::Look);
        }
    };
    let kinds = EventKindMask::MODIFY_DATA | EventKindMask::MODIFY_NAME;
    let mut watcher = INotifyWatcher::new(handler, Config::default().with_event_kinds(kinds))?;
    dirs.iter().try_for_each(|dir| watcher.watch(dir, RecursiveMode::NonRecursive))?;
    Ok(watcher)
}

/// Writes the logins back for the last time, and removes the files with credentials.
/// A login that could not go back is set aside, since it may be the only good one.
pub fn close(record: &mut RunRecord, session: &Session, state: &State) {
    if record.credentials.is_empty() {
        return;
    }
    let Ok(home) = Dir::open(&session.home()) else { return };
    let kept = session.run(record.run).path.join("unreturned-login.json");
    let RunRecord { logins, credentials, warnings, .. } = record;
    for held in logins.iter_mut() {
        if let Err(error) = held.sync(&home)
            && let Some(login) = held.unreturned(&home)
        {
            let saved = stored::write_bytes(&kept, login.to_string().as_bytes());
            let remedy =
                saved.map_or_else(|it| it.message, |()| format!("copy {} over it", kept.display()));
            warnings.push(format!(
                "a refreshed login could not go back to {} ({error}); {remedy}",
                held.paths[0].display()
            ));
        }
    }
    for file in credentials {
        if let Err(error) = home.remove_path(file.as_ref()) {
            warnings.push(format!("cannot remove ~/{file}: {error}"));
        }
    }
    if !logins.is_empty() {
        let _ = fs::remove_file(state.login_mark(session));
    }
}
