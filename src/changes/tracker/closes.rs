//! Learns from inotify when a file that was open for writing is closed. The broker does not see that.

use std::collections::{HashMap, HashSet};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};
use stockade_keeper::sys::fd::proc_path;

use crate::changes::version::Found;
use crate::files::deferred_close::DeferredClose;

/// Past this many, the directories are all let go of.
const MAX_DIRECTORIES: usize = 1024;

pub type Watch = WatchDescriptor;

#[derive(Default)]
pub struct Closes {
    /// Made when it is first needed, since a user may have only so many.
    inotify: Option<(Inotify, Option<DeferredClose>)>,
    /// The paths that each watched file has, by their numbers.
    watchers: HashMap<Watch, Vec<usize>>,
    directories: HashSet<Watch>,
}

impl Closes {
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.inotify.as_ref().map(|(inotify, _)| inotify.as_fd())
    }

    /// `None` if the kernel has no room. The file is then looked at when its interval ends.
    pub fn watch(&mut self, file: &Found, dir: &Path, path: usize) -> Option<Watch> {
        if self.inotify.is_none() {
            let inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK).ok()?;
            self.inotify = Some((inotify, DeferredClose::of_inotify().ok()));
        }
        let ((inotify, _), closes) = (self.inotify.as_ref()?, AddWatchFlags::IN_CLOSE_WRITE);
        // The kernel folds equal events that follow each other. The directory's own event for each
        // close keeps two of them apart. A new watch on a large directory is slow, so it stays.
        if self.directories.len() >= MAX_DIRECTORIES {
            self.directories.drain().for_each(|watch| _ = inotify.rm_watch(watch));
        }
        self.directories.extend(inotify.add_watch(dir, closes | AddWatchFlags::IN_ONLYDIR));
        let watch = inotify.add_watch(&proc_path(&file.handle), closes).ok()?;
        self.watchers.entry(watch).or_default().push(path);
        Some(watch)
    }

    pub fn unwatch(&mut self, watch: Watch, path: usize) {
        let (Some((inotify, _)), Some(paths)) = (&self.inotify, self.watchers.get_mut(&watch))
        else {
            return;
        };
        paths.retain(|&other| other != path);
        if paths.is_empty() {
            self.watchers.remove(&watch);
            // The watch has ended by itself if the file is gone.
            let _ = inotify.rm_watch(watch);
        }
    }

    /// A path's number for each close since the last call. Those that were lost only delay a look.
    pub fn take(&mut self) -> Vec<usize> {
        let mut closed = Vec::new();
        while let Some(Ok(events)) = self.inotify.as_ref().map(|(inotify, _)| inotify.read_events())
        {
            for event in events.iter().filter(|it| it.mask.contains(AddWatchFlags::IN_CLOSE_WRITE))
            {
                closed.extend(self.watchers.get(&event.wd).into_iter().flatten());
            }
        }
        closed
    }
}
