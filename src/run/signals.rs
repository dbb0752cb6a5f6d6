//! The signals that the supervisor handles, read from a descriptor so that their sender is known.

use std::os::fd::AsFd;

use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use tokio::net::unix::pipe;

use crate::error::{Context, Result};
use stockade_keeper::sys::signals::is_ignored;

const HANDLED: [Signal; 10] = [
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
    Signal::SIGTSTP,
    Signal::SIGTTIN,
    Signal::SIGTTOU,
    // Past a file size limit, a write should fail rather than kill.
    Signal::SIGXFSZ,
];

pub struct Signals {
    source: SignalFd,
    /// A duplicate of `source`. tokio waits on it as on a pipe, and nothing reads from it.
    readiness: pipe::Receiver,
}

pub struct Received {
    pub signal: Signal,
    /// The terminal sent it, to the whole process group and so to the agent too.
    pub from_terminal: bool,
}

impl Signals {
    pub fn take_over() -> Result<Self> {
        // What the caller ignores, as `nohup` does, stays ignored here and in the agent.
        let set: SigSet = HANDLED.into_iter().filter(|&signal| !is_ignored(signal)).collect();
        set.thread_block().step("block signals")?;
        let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
        let source = SignalFd::with_flags(&set, flags).step("create a signalfd")?;
        let duplicate = source.as_fd().try_clone_to_owned();
        let readiness = duplicate.and_then(pipe::Receiver::from_owned_fd_unchecked);
        Ok(Self { source, readiness: readiness.step("watch for signals")? })
    }

    /// A signal that has already arrived.
    pub fn pending(&self) -> Option<Received> {
        let info = self.source.read_signal().ok()??;
        let signal = Signal::try_from(info.ssi_signo as i32).ok()?;
        Some(Received { signal, from_terminal: info.ssi_code == libc::SI_KERNEL })
    }

    pub async fn next(&self) -> Received {
        loop {
            if self.readiness.readable().await.is_err() {
                return std::future::pending().await;
            }
            let read = || self.pending().ok_or(std::io::ErrorKind::WouldBlock.into());
            if let Ok(received) = self.readiness.try_io(read) {
                return received;
            }
        }
    }
}
