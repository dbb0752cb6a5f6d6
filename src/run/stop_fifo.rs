//! The FIFO in a live run's directory. A byte on it ends the run, and its readers show that the
//! run is alive. Only the supervisor and the keeper may open it for reading: anyone else who did
//! would wait for itself, and keep every other waiter waiting too.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::stat::Mode;
use nix::unistd::mkfifo;
use stockade_keeper::sys;

/// The supervisor's end, which it never reads. It keeps a byte for a keeper that is still starting.
pub struct StopFifo {
    _end: File,
}

impl StopFifo {
    pub fn create(path: &Path) -> io::Result<Self> {
        mkfifo(path, Mode::S_IRUSR | Mode::S_IWUSR)?;
        Ok(Self { _end: OpenOptions::new().read(true).write(true).open(path)? })
    }
}

/// The end that anyone else holds.
pub struct Writer(File);

impl Writer {
    /// `None` if the FIFO is gone, or has no reader.
    pub fn open(path: &Path) -> Option<Self> {
        OpenOptions::new().write(true).custom_flags(libc::O_NONBLOCK).open(path).ok().map(Self)
    }

    pub fn ask_to_stop(mut self) {
        // This fails if the run has just ended, or if the FIFO is full of earlier requests.
        let _ = self.0.write(&[0]);
    }

    /// Returns whether the last reader went in time. The kernel reports that as an error.
    pub fn await_readers(&self, timeout: Duration) -> bool {
        let timeout = PollTimeout::try_from(timeout).unwrap_or(PollTimeout::MAX);
        let mut fds = [PollFd::new(self.0.as_fd(), PollFlags::empty())];
        sys::retry(|| poll(&mut fds, timeout)) == Ok(1)
    }
}
