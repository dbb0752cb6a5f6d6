//! Runs a capture while the CLI does: woken by inotify, or polling when watches run out.
//! Notifications are only hints; what is read is decided by the capture.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use notify::{Config, EventKindMask, INotifyWatcher, RecursiveMode, Watcher};
use tracing::{debug, warn};

use super::capture::Capture;
use crate::files::deferred_close::DeferredClose;

const POLL: Duration = Duration::from_millis(100);
const MAX_HINTS: usize = 4096;

#[derive(Default)]
struct Inbox {
    hints: BTreeSet<PathBuf>,
    rescan: bool,
    polling: bool,
    stop: bool,
    last_growth: Option<Instant>,
}

#[derive(Default)]
struct Shared {
    inbox: Mutex<Inbox>,
    wake: Condvar,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Inbox> {
        stockade_keeper::sys::lock(&self.inbox)
    }

    fn post(&self, change: impl FnOnce(&mut Inbox)) {
        change(&mut self.lock());
        self.wake.notify_one();
    }
}

pub struct Live {
    shared: Arc<Shared>,
    thread: JoinHandle<Capture>,
    watcher: Option<(INotifyWatcher, Option<DeferredClose>)>,
}

impl Live {
    pub fn start(capture: Capture, home: &Path) -> io::Result<Self> {
        let shared = Arc::new(Shared::default());
        let watcher = match watch(&capture, home, &shared) {
            Ok(watcher) => Some((watcher, DeferredClose::of_inotify().ok())),
            Err(error) => {
                warn!(parent: &capture.span, %error, "polling, since the stores cannot be watched");
                shared.lock().polling = true;
                None
            }
        };
        let inbox = Arc::clone(&shared);
        let thread =
            thread::Builder::new().name("capture".into()).spawn(move || follow(capture, &inbox))?;
        Ok(Self { shared, thread, watcher })
    }

    /// When the stores last grew, if they have.
    pub fn last_growth(&self) -> Option<Instant> {
        self.shared.lock().last_growth
    }

    pub fn stop(self) -> io::Result<Capture> {
        self.shared.post(|inbox| inbox.stop = true);
        // Both are left for the process's exit to close, so that the deferred reference is the last.
        std::mem::forget(self.watcher);
        self.thread.join().map_err(|_| io::Error::other("the capture thread panicked"))
    }
}

fn watch(capture: &Capture, home: &Path, shared: &Arc<Shared>) -> notify::Result<INotifyWatcher> {
    let (shared, prefix) = (Arc::clone(shared), home.to_owned());
    let handler = move |event: notify::Result<notify::Event>| {
        shared.post(|inbox| match event {
            Err(_) => inbox.polling = true,
            Ok(event) if event.need_rescan() || inbox.hints.len() >= MAX_HINTS => {
                inbox.rescan = true
            }
            Ok(event) => {
                let paths = event.paths.iter().filter_map(|path| path.strip_prefix(&prefix).ok());
                inbox.hints.extend(paths.map(Path::to_owned));
            }
        });
    };
    let kinds = EventKindMask::CREATE
        | EventKindMask::REMOVE
        | EventKindMask::MODIFY_DATA
        | EventKindMask::MODIFY_NAME;
    let config = Config::default().with_follow_symlinks(false).with_event_kinds(kinds);
    let mut watcher = INotifyWatcher::new(handler, config)?;
    for root in capture.roots() {
        watcher.watch(&home.join(root), RecursiveMode::Recursive)?;
    }
    Ok(watcher)
}

fn follow(mut capture: Capture, shared: &Shared) -> Capture {
    let _entered = capture.span.clone().entered();
    let roots: Vec<PathBuf> = capture.roots().into_iter().map(Path::to_owned).collect();
    debug!(?roots, "following the stores");
    let mut scan_at: Option<Instant> = None;
    loop {
        let idle = |inbox: &mut Inbox| {
            inbox.hints.is_empty()
                && !inbox.rescan
                && !inbox.stop
                && (scan_at.is_some() || !inbox.polling)
        };
        let mut inbox = match scan_at.map(|at| at.saturating_duration_since(Instant::now())) {
            Some(wait) => {
                shared
                    .wake
                    .wait_timeout_while(shared.lock(), wait, idle)
                    .unwrap_or_else(PoisonError::into_inner)
                    .0
            }
            None => {
                shared.wake.wait_while(shared.lock(), idle).unwrap_or_else(PoisonError::into_inner)
            }
        };
        let hints = std::mem::take(&mut inbox.hints);
        let due = scan_at.take_if(|at| *at <= Instant::now()).is_some();
        let (rescan, stop) = (std::mem::take(&mut inbox.rescan) || due, inbox.stop);
        drop(inbox);

        let before = capture.growth;
        let (mut watches_lost, mut look_again) = (false, false);
        for path in hints {
            if capture.is_file(&path) {
                // A store that was moved away takes its watches with it.
                watches_lost |= !capture.sync_file(&path, false);
            } else {
                watches_lost |= roots.contains(&path);
                // Files can appear in a new directory before its watch is in place.
                look_again = true;
                capture.sync_dir(&path, false);
            }
        }
        if stop {
            return capture;
        } else if rescan {
            for root in &roots {
                capture.sync_dir(root, false);
            }
        }
        capture.flush();
        look_again |= std::mem::take(&mut capture.postponed);

        let mut inbox = shared.lock();
        if watches_lost && !inbox.polling {
            debug!("polling, since a store may have been moved with its watches");
            inbox.polling = true;
        }
        if capture.growth > before {
            inbox.last_growth = Some(Instant::now());
        }
        if inbox.polling || look_again {
            scan_at.get_or_insert(Instant::now() + POLL);
        }
    }
}
