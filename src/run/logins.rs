//! Keeps a run's logins fresh while it lasts, and takes its credentials away afterwards.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, SyncSender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use notify::{Config, EventKindMask, INotifyWatcher, RecursiveMode, Watcher};
use tracing::debug;

use super::record::RunRecord;
use crate::error::{Context, Result};
use crate::files::dir::{Dir, remove_tree};
use crate::plan::shield_beside;
use crate::session::Session;
use crate::session::login::HeldLogin;

/// Between two looks at the clock. A timer set for the expiry would stand still while the host sleeps.
const LOOK_EVERY: Duration = Duration::from_secs(5);

enum Wake {
    Look,
    Stop,
}

pub struct Following {
    logins: Vec<Arc<HeldLogin>>,
    wake: SyncSender<Wake>,
    thread: JoinHandle<()>,
    watcher: Option<INotifyWatcher>,
}

impl Following {
    /// `None` if none of the logins can change.
    pub fn start(logins: &[Arc<HeldLogin>]) -> Result<Option<Self>> {
        let logins: Vec<_> = logins.iter().filter(|it| it.needs_watching()).cloned().collect();
        if logins.is_empty() {
            return Ok(None);
        }
        let (wake, woken) = mpsc::sync_channel(1);
        let mut files = BTreeSet::new();
        for login in &logins {
            files.insert(login.real.clone());
            files.extend(login.real.canonicalize());
        }
        let watcher = watch(files, wake.clone());
        if let Err(error) = &watcher {
            debug!(%error, "a changed login will be seen only at the next look");
        }
        let followed = logins.clone();
        let follow = move || {
            while let Ok(Wake::Look) | Err(RecvTimeoutError::Timeout) =
                woken.recv_timeout(LOOK_EVERY)
            {
                for login in &followed {
                    login.current_token();
                }
            }
        };
        let thread =
            thread::Builder::new().name("logins".into()).spawn(follow).step("follow the login")?;
        Ok(Some(Self { logins, wake, thread, watcher: watcher.ok() }))
    }

    /// Waits for a refresh that is under way: cutting it short could lose the only good token.
    pub fn stop(self, warnings: &mut Vec<String>) {
        // Closing it would wait on the kernel; the capture leaves every such descriptor to the exit.
        std::mem::forget(self.watcher);
        if self.wake.send(Wake::Stop).is_ok() {
            let _ = self.thread.join();
        }
        for login in &self.logins {
            login.release();
            if let Some(warning) = login.warning()
                && !warnings.contains(&warning)
            {
                warnings.push(warning);
            }
        }
    }
}

fn watch(files: BTreeSet<PathBuf>, wake: SyncSender<Wake>) -> notify::Result<INotifyWatcher> {
    let dirs: BTreeSet<_> =
        files.iter().filter_map(|file| file.parent().map(Path::to_owned)).collect();
    let handler = move |event: notify::Result<notify::Event>| {
        let may_concern_a_login = match event {
            Ok(event) => event.need_rescan() || event.paths.iter().any(|it| files.contains(it)),
            Err(_) => true,
        };
        if may_concern_a_login {
            // If the channel is full, a look is due anyway.
            let _ = wake.try_send(Wake::Look);
        }
    };
    let kinds = EventKindMask::MODIFY_DATA | EventKindMask::MODIFY_NAME | EventKindMask::REMOVE;
    let mut watcher = INotifyWatcher::new(handler, Config::default().with_event_kinds(kinds))?;
    for dir in dirs {
        watcher.watch(&dir, RecursiveMode::NonRecursive)?;
    }
    Ok(watcher)
}

/// Removes the files with credentials.
pub fn close(record: &mut RunRecord, session: &Session) {
    if record.credentials.is_empty() {
        return;
    }
    let shield = shield_beside(&session.home());
    if let Err(error) = remove_tree(&shield) {
        record.warnings.push(format!("cannot remove {}: {error}", shield.display()));
    }
    let Ok(home) = Dir::open(&session.home()) else { return };
    for file in &record.credentials {
        if let Err(error) = home.remove_path(file.as_ref()) {
            record.warnings.push(format!("cannot remove ~/{file}: {error}"));
        }
    }
}
