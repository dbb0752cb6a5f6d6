//! Signal dispositions, and signals to one thread.

use std::mem::MaybeUninit;
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::errno::Errno;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction, signal};
use nix::unistd::Pid;

pub fn is_ignored(signal: Signal) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: a null new action only queries, and `action` is valid for the write.
    unsafe { libc::sigaction(signal as i32, std::ptr::null(), action.as_mut_ptr()) };
    // SAFETY: all-zero bytes are a valid `sigaction`, and so is what the kernel wrote.
    unsafe { action.assume_init() }.sa_sigaction == libc::SIG_IGN
}

pub fn restore_default(which: Signal) -> nix::Result<()> {
    // SAFETY: the default disposition runs no code of ours.
    unsafe { signal(which, SigHandler::SigDfl) }.map(drop)
}

/// Makes `which` do nothing but end a blocking call with `EINTR`.
pub(crate) fn interrupt_on(which: Signal) -> nix::Result<()> {
    extern "C" fn nothing(_: libc::c_int) {}
    let action = SigAction::new(SigHandler::Handler(nothing), SaFlags::empty(), SigSet::empty());
    // SAFETY: the handler does nothing, so it can run at any moment.
    unsafe { sigaction(which, &action) }.map(drop)
}

/// `kill`, for a signal that may have no name.
pub(crate) fn send_by_number(process: Pid, signal: i32) -> nix::Result<()> {
    // SAFETY: `kill` takes two integers and touches no memory.
    Errno::result(unsafe { libc::kill(process.as_raw(), signal) }).map(drop)
}

/// With no signal, this only checks that `process` has such a thread.
pub(crate) fn send_to_thread(process: Pid, thread: Pid, which: Option<Signal>) -> nix::Result<()> {
    let number = which.map_or(0, |signal| signal as i32);
    // SAFETY: `tgkill` takes three integers and touches no memory.
    let sent =
        unsafe { libc::syscall(libc::SYS_tgkill, process.as_raw(), thread.as_raw(), number) };
    Errno::result(sent).map(drop)
}

/// Makes `command` start with no signal blocked. It would inherit this thread's mask, and few
/// programs expect one. Only the supervisor calls this; it is here because it is `unsafe`.
pub fn unblock_for(command: &mut Command) {
    // SAFETY: between fork and exec this only calls `sigemptyset` and `pthread_sigmask`, which are
    // async-signal-safe.
    unsafe { command.pre_exec(|| Ok(SigSet::empty().thread_set_mask()?)) };
}

/// Also gives `command` a session with no terminal, and ends it with the thread that starts it.
pub fn detach(command: &mut Command) {
    unblock_for(command);
    let leave = || nix::unistd::setsid().and(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL));
    // SAFETY: between fork and exec this only makes two system calls.
    unsafe { command.pre_exec(move || Ok(leave()?)) };
}
