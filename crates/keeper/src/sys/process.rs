//! Forking, waiting and resource limits.

use std::ffi::CStr;
use std::io;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use nix::errno::Errno;
use nix::sys::resource::Resource;
use nix::sys::wait::WaitPidFlag;
use nix::unistd::{ForkResult, Pid};

/// Runs `child` in a new process. The calling process must have no other thread.
pub(crate) fn fork(child: impl FnOnce()) -> io::Result<Pid> {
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

/// Runs `child` in a new process that has the standard streams and the other end of the returned
/// socket, and no other descriptor. It has `name` in place of this process's arguments and
/// environment, which may hold keys.
pub(crate) fn fork_clean(
    name: &CStr,
    child: impl FnOnce(UnixStream),
) -> io::Result<(Pid, UnixStream)> {
    let (ours, theirs) = UnixStream::pair()?;
    let pid = fork(|| {
        // SAFETY: the child ends in `_exit`, so it never returns to a descriptor's owner.
        let socket = unsafe { super::fd::close_all_but(theirs.as_raw_fd()) };
        if let Ok(socket) = socket
            && forget_arguments(name).is_ok()
        {
            child(socket.into());
        }
    })?;
    Ok((pid, ours))
}

/// Where in memory the kernel put this process's arguments and its environment.
pub struct ArgumentArea {
    pub arguments: Range<usize>,
    /// The environment starts where the arguments end.
    environment_end: usize,
}

impl ArgumentArea {
    pub fn find() -> io::Result<Self> {
        /// The number that proc(5) gives to the first of the four addresses.
        const ARG_START: usize = 48;
        let stat = std::fs::read_to_string("/proc/self/stat")?;
        // The second field is a name, which may hold spaces.
        let (_, rest) = stat.rsplit_once(')').ok_or(Errno::EINVAL)?;
        let fields = rest.split(' ').skip(ARG_START - 2).take(4);
        match fields.map_while(|field| field.parse().ok()).collect::<Vec<usize>>()[..] {
            [start, end, _, environment_end]
                if 0 < start && start < end && end <= environment_end =>
            {
                Ok(Self { arguments: start..end, environment_end })
            }
            _ => Err(Errno::EINVAL.into()),
        }
    }
}

/// Erases this process's arguments and environment, and leaves as much of `name` as fits.
fn forget_arguments(name: &CStr) -> io::Result<()> {
    let ArgumentArea { arguments, environment_end } = ArgumentArea::find()?;
    let start = std::ptr::with_exposed_provenance_mut(arguments.start);
    // SAFETY: the kernel put these strings on the stack, where they stay mapped and writable.
    // Only a new child calls this, so there is no other thread and nothing has borrowed them.
    let area = unsafe { std::slice::from_raw_parts_mut(start, environment_end - arguments.start) };
    area.fill(0);
    let length = name.count_bytes().min(arguments.len() - 1);
    area[..length].copy_from_slice(&name.to_bytes()[..length]);
    Ok(())
}

/// What became of a child or a traced thread. Signals are numbers, since real-time ones have no names.
#[derive(Clone, Copy, Debug)]
pub enum Status {
    Exited(i32),
    Killed(i32),
    /// A child that is not traced was stopped by this signal.
    Stopped(i32),
    /// A traced thread waits for its tracer. `event` is 0 if `signal` is about to be delivered.
    Trapped {
        signal: i32,
        event: i32,
    },
}

impl Status {
    pub fn is_end(self) -> bool {
        matches!(self, Self::Exited(_) | Self::Killed(_))
    }
}

/// Waits for `pid`, or for any child or traced thread. `None` means that nothing has changed yet.
pub fn wait(pid: Option<Pid>, flags: WaitPidFlag) -> nix::Result<Option<(Pid, Status)>> {
    let (kind, id) = pid.map_or((libc::P_ALL, 0), |pid| (libc::P_PID, pid.as_raw() as libc::id_t));
    let flags = (flags | WaitPidFlag::WEXITED | WaitPidFlag::__WALL).bits();
    let mut info = MaybeUninit::<libc::siginfo_t>::zeroed();
    // SAFETY: `info` is valid for the write.
    super::retry(|| Errno::result(unsafe { libc::waitid(kind, id, info.as_mut_ptr(), flags) }))?;
    // SAFETY: `info` is still zero, or the kernel has filled in the fields of a SIGCHLD.
    let (pid, code, number) = unsafe {
        let info = info.assume_init();
        (info.si_pid(), info.si_code, info.si_status())
    };
    let status = match code {
        _ if pid == 0 => return Ok(None),
        libc::CLD_EXITED => Status::Exited(number),
        libc::CLD_KILLED | libc::CLD_DUMPED => Status::Killed(number),
        libc::CLD_TRAPPED => Status::Trapped { signal: number & 0xff, event: number >> 8 },
        _ => Status::Stopped(number),
    };
    Ok(Some((Pid::from_raw(pid), status)))
}

/// The limit that is in force for another process.
pub(crate) fn soft_limit(pid: Pid, resource: Resource) -> nix::Result<u64> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: a null new limit only queries, and `limit` is valid for the write.
    let read = unsafe { libc::prlimit(pid.as_raw(), resource as _, std::ptr::null(), &mut limit) };
    Errno::result(read).map(|_| limit.rlim_cur)
}
