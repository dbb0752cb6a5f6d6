//! Processes and signals.

use std::ffi::CStr;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use nix::errno::Errno;
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::unistd::{ForkResult, Pid};

use super::fd::INHERITED;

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

/// Where this process's arguments lie, and after them its environment.
pub fn argument_area() -> io::Result<[u64; 4]> {
    const ARG_START: usize = 48;
    let stat = std::fs::read_to_string("/proc/self/stat")?;
    // The second field is a name, which may hold spaces.
    let (_, rest) = stat.rsplit_once(')').ok_or(Errno::EINVAL)?;
    let fields = rest.split(' ').skip(ARG_START - 2).take(4).map_while(|it| it.parse().ok());
    fields.collect::<Vec<_>>().try_into().map_err(|_| Errno::EINVAL.into())
}

/// Leaves no copy of the other arguments in memory.
pub fn first_argument_is(words: &[&str]) -> bool {
    let mut is_one = false;
    for (at, argument) in std::env::args_os().enumerate() {
        is_one |= at == 1 && words.iter().any(|word| argument == *word);
        let mut bytes = argument.into_encoded_bytes();
        bytes.fill(0);
        std::hint::black_box(&bytes);
    }
    is_one
}

/// Erases this process's arguments and environment, and leaves as much of `name` as fits.
fn forget_arguments(name: &CStr) -> io::Result<()> {
    let [start, arguments_end, _, end] = argument_area()?.map(|address| address as usize);
    if start == 0 || start >= arguments_end || arguments_end > end {
        return Err(Errno::EINVAL.into());
    }
    // SAFETY: the kernel put these strings on the stack, where they stay mapped and writable.
    // Only a new child calls this, so there is no other thread and nothing has borrowed them.
    let area = unsafe {
        std::slice::from_raw_parts_mut(std::ptr::with_exposed_provenance_mut(start), end - start)
    };
    area.fill(0);
    let length = name.count_bytes().min(arguments_end - start - 1);
    area[..length].copy_from_slice(&name.to_bytes()[..length]);
    Ok(())
}

/// Runs `helper` in a new process, with the other end of the returned socket as [`INHERITED`].
/// It has `name` in place of this process's arguments and environment, which may hold keys.
pub fn fork_helper(name: &CStr, helper: impl FnOnce()) -> io::Result<(Pid, UnixStream)> {
    let (ours, theirs) = UnixStream::pair()?;
    let child = || {
        // SAFETY: the child never returns to the owner of any descriptor that this replaces.
        let moved = unsafe { libc::dup2(theirs.as_raw_fd(), INHERITED) };
        if moved == INHERITED && forget_arguments(name).is_ok() {
            helper();
        }
    };
    Ok((fork(child)?, ours))
}
