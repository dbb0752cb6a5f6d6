//! The signals that the supervisor handles, read from a descriptor so that their sender is known.

use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use tokio::io::unix::AsyncFd;

use crate::error::{Context, Result};
use crate::sys::{fd, process};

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

pub struct Signals(AsyncFd<SignalFd>);

pub struct Received {
    pub signal: Signal,
    /// The terminal sent it, to the whole process group and so to the agent too.
    pub from_terminal: bool,
}

impl Signals {
    pub fn take_over() -> Result<Self> {
        // What the caller ignores, as `nohup` does, stays ignored here and in the agent.
        let set: SigSet =
            HANDLED.into_iter().filter(|&signal| !process::is_ignored(signal)).collect();
        set.thread_block().step("block signals")?;
        process::restore_default(Signal::SIGCHLD).step("restore SIGCHLD")?;
        let fd = SignalFd::with_flags(&set, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK);
        Ok(Self(fd::watch_signals(fd.step("create a signalfd")?).step("watch for signals")?))
    }

    /// A signal that has already arrived.
    pub fn pending(&self) -> Option<Received> {
        let info = self.0.get_ref().read_signal().ok()??;
        let signal = Signal::try_from(info.ssi_signo as i32).ok()?;
        Some(Received { signal, from_terminal: info.ssi_code == libc::SI_KERNEL })
    }

    pub async fn next(&self) -> Received {
        loop {
            let Ok(mut ready) = self.0.readable().await else {
                return std::future::pending().await;
            };
            match self.pending() {
                Some(received) => return received,
                None => ready.clear_ready(),
            }
        }
    }
}
