//! Processes and signals.

use std::io;
use std::mem::MaybeUninit;

use nix::errno::Errno;
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::unistd::{ForkResult, Pid};

/// Runs `child` in a new process. The calling process must have no other thread.
pub fn fork(child: impl FnOnce()) -> io::Result<Pid> {
    // /proc/self/task has two links of its own and one for each thread.
    if nix::sys::stat::stat("/proc/self/task")?.st_nlink > 3 {
        return Err(io::Error::other("the process has threads"));
    }
    // SAFETY: there is no other thread, so no lock is held and the child may run any code.
    match unsafe { nix::unistd::fork() }? {
        ForkResult::Parent { child } => Ok(child),
        ForkResult::Child => {
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(child));
            // SAFETY: `_exit` has no precondition. It skips the parent's destructors.
            unsafe { libc::_exit(127) }
        }
    }
}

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

/// A change in a child's state. Signals are numbers, since real-time ones have no names.
#[derive(Clone, Copy, Debug)]
pub enum Change {
    Exited(i32),
    Signalled(i32),
    Stopped(i32),
}

/// `waitpid` for `pid`, or for any child. `None` means that nothing has changed yet.
pub fn wait(pid: Option<Pid>, flags: i32) -> nix::Result<Option<(Pid, Change)>> {
    let (mut status, pid) = (0, pid.map_or(-1, Pid::as_raw));
    // SAFETY: `status` is valid for the write.
    let call = || Errno::result(unsafe { libc::waitpid(pid, &mut status, flags | libc::__WALL) });
    let pid = super::retry(call)?;
    let change = if libc::WIFEXITED(status) {
        Change::Exited(libc::WEXITSTATUS(status))
    } else if libc::WIFSIGNALED(status) {
        Change::Signalled(libc::WTERMSIG(status))
    } else {
        Change::Stopped(libc::WSTOPSIG(status))
    };
    Ok((pid != 0).then_some((Pid::from_raw(pid), change)))
}

/// Overwrites these byte strings in this process's arguments, which every process can read.
pub fn blank_arguments<'a>(secrets: impl Iterator<Item = &'a [u8]>) -> std::io::Result<()> {
    use std::os::unix::fs::FileExt;
    const ARG_START: usize = 48;
    let arguments = std::fs::read("/proc/self/cmdline")?;
    for secret in secrets.filter(|secret| !secret.is_empty()) {
        for offset in memchr::memmem::find_iter(&arguments, secret) {
            let stat = std::fs::read_to_string("/proc/self/stat")?;
            // The second field is a name, which may hold spaces.
            let field =
                stat.rsplit_once(')').and_then(|(_, rest)| rest.split(' ').nth(ARG_START - 2));
            let start: u64 = field.and_then(|it| it.parse().ok()).ok_or(Errno::EINVAL)?;
            let memory = std::fs::OpenOptions::new().write(true).open("/proc/self/mem")?;
            memory.write_all_at(&vec![b'*'; secret.len()], start + offset as u64)?;
        }
    }
    Ok(())
}
