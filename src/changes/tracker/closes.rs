//! Learns from inotify when a file that was open for writing is closed. The broker does not see that.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};
use stockade_keeper::sys::fd::proc_path;

use crate::changes::version::Found;
use crate::files::deferred_close::DeferredClose;

pub type Watch = WatchDescriptor;

#[derive(Default)]
pub struct Closes {
    /// Made when it is first needed, since a user may have only so many.
    inotify: Option<(Inotify, Option<DeferredClose>)>,
    /// The paths that each watched file has, by their numbers.
    watchers: HashMap<Watch, Vec<usize>>,
}

impl Closes {
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.inotify.as_ref().map(|(inotify, _)| inotify.as_fd())
    }

    /// `None` if the kernel has no room. The file is then looked at when its interval ends.
    pub fn watch(&mut self, file: &Found, path: usize) -> Option<Watch> {
        if self.inotify.is_none() {
            let inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK).ok()?;
            self.inotify = Some((inotify, DeferredClose::of_inotify().ok()));
        }
        // The kernel folds equal events that follow each other. An open keeps two closes apart.
        let events = AddWatchFlags::IN_CLOSE_WRITE | AddWatchFlags::IN_OPEN;
        let watch = self.inotify.as_ref()?.0.add_watch(&proc_path(&file.handle), events).ok()?;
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
