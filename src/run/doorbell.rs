//! The FIFO on which `stockade allow` tells a live run's supervisor to look at the session's list.
//! It lies in the state directory, which no run can open, and it carries no rule itself.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::sys::stat::Mode;
use nix::unistd::mkfifo;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;

/// The supervisor's end.
pub struct Doorbell {
    rings: pipe::Receiver,
    /// Locked while the supervisor is suspended, so that nobody waits for an answer.
    file: File,
}

impl Doorbell {
    pub fn create(path: &Path) -> io::Result<Self> {
        mkfifo(path, Mode::S_IRUSR | Mode::S_IWUSR)?;
        let file = File::options().read(true).write(true).open(path)?;
        Ok(Self { rings: pipe::Receiver::from_file(file.try_clone()?)?, file })
    }

    pub async fn rung(&mut self) -> io::Result<()> {
        self.rings.read(&mut [0; 64]).await.map(drop)
    }

    pub fn while_away(&self, suspend: impl FnOnce()) {
        // Without the lock, `allow` only waits longer.
        let _ = self.file.try_lock();
        suspend();
        let _ = self.file.unlock();
    }
}

#[derive(PartialEq)]
pub enum Supervisor {
    Listening,
    /// It hears the ring when it is continued.
    Suspended,
    Gone,
}

pub fn ring(path: &Path) -> Supervisor {
    let opened = File::options().write(true).custom_flags(libc::O_NONBLOCK).open(path);
    let Ok(mut file) = opened else { return Supervisor::Gone };
    // This fails if the FIFO is full of earlier rings, one of which will do.
    let _ = file.write(&[0]);
    if file.try_lock_shared().is_ok() { Supervisor::Listening } else { Supervisor::Suspended }
}
