//! What `std::process::Command` leaves to its caller.

use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sys::signal::SigSet;

/// Makes `command` start with no signal blocked. It would inherit this thread's mask, and few
/// programs expect one: a shell's `wait` or `kill` may never take effect.
pub fn unblock_signals(command: &mut Command) {
    // SAFETY: between fork and exec this only calls `sigemptyset` and `pthread_sigmask`, which are
    // async-signal-safe.
    unsafe { command.pre_exec(|| Ok(SigSet::empty().thread_set_mask()?)) };
}
