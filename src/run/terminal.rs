//! Job control. The agent uses the caller's terminal directly, but the shell watches only
//! the supervisor, which therefore stops when the agent does.

use std::fs::File;

use nix::sys::signal::{SigSet, Signal, killpg, raise};
use nix::sys::termios::{self, SetArg, Termios};
use nix::unistd::{getpgrp, getsid, tcgetpgrp, tcsetpgrp};

pub struct Terminal {
    tty: File,
    /// The modes at launch, if the run began in the foreground.
    modes: Option<Termios>,
}

impl Terminal {
    /// The controlling terminal, if there is one.
    pub fn current() -> Option<Self> {
        let tty = File::open("/dev/tty").ok()?;
        let is_foreground = tcgetpgrp(&tty) == Ok(getpgrp());
        let modes = if is_foreground { termios::tcgetattr(&tty).ok() } else { None };
        Some(Self { tty, modes })
    }

    /// Stops the job as the agent's stop would have without stockade, and returns when it is continued.
    pub fn suspend(&self, signal: Signal) {
        // The session leader's group has no shell above it to continue it.
        if getsid(None) == Ok(getpgrp()) {
            return;
        }
        // A raw-mode program stops its whole group itself, but its signal stays inside the sandbox.
        let signal = if signal == Signal::SIGSTOP { Signal::SIGTSTP } else { signal };
        let foreground = tcgetpgrp(&self.tty) == Ok(getpgrp());
        let _ = if foreground { killpg(getpgrp(), signal) } else { raise(signal) };
        let blocked = SigSet::from(signal);
        let _ = blocked.thread_unblock().and(blocked.thread_block());
    }

    /// Undoes what a killed program could not: raw mode, and a foreground group that is now dead.
    pub fn restore(&self) {
        let (Some(modes), Ok(foreground)) = (&self.modes, tcgetpgrp(&self.tty)) else { return };
        if foreground == getpgrp() || killpg(foreground, None).is_err() {
            let _ = tcsetpgrp(&self.tty, getpgrp());
            let _ = termios::tcsetattr(&self.tty, SetArg::TCSANOW, modes);
        }
    }
}
