//! Keeps the slow close of inotify descriptors off a run's last moments.

use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::{fs, io};

use stockade_keeper::sys::fd::{open_descriptors, send};

/// Makes the kernel, rather than this process, do the last close of each inotify descriptor.
///
/// That close waits out a grace period of about 7 ms, also at exit. So a reference is queued on a
/// socket together with the socket itself: an unreachable cycle, which the kernel collects in
/// the background once this value is dropped.
pub struct DeferredClose {
    _cycle: (UnixStream, UnixStream),
}

impl DeferredClose {
    pub fn of_inotify() -> io::Result<Self> {
        let mut fds = open_descriptors()?;
        fds.retain(|fd| {
            let target = fs::read_link(format!("/proc/self/fd/{fd}"));
            target.is_ok_and(|target| target == Path::new("anon_inode:inotify"))
        });
        let (sender, receiver) = UnixStream::pair()?;
        fds.push(receiver.as_raw_fd());
        send(&sender, &fds)?;
        Ok(Self { _cycle: (sender, receiver) })
    }
}
