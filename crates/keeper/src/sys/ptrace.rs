//! The few `ptrace` requests that the tracer makes. Only the thread that attached may make them.

use libc::{c_long, c_uint};
use nix::errno::Errno;
use nix::unistd::Pid;

/// The kernel's own results for an interrupted call, which no program ever sees.
/// This one restarts the call, unless a handler without `SA_RESTART` runs.
pub const ERESTARTSYS: i32 = 512;
/// Always restarts the call.
pub const ERESTARTNOINTR: i32 = 513;
/// Restarts the call, unless any handler runs.
pub const ERESTARTNOHAND: i32 = 514;

/// Elsewhere the kernel chooses between a restart and `EINTR` from a value that no tracer can change.
pub const CAN_RESTART_CALLS: bool = cfg!(target_arch = "x86_64");

/// A system call as a program made it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct SystemCall {
    pub number: c_long,
    pub arguments: [u64; 6],
}

/// For the requests whose last two arguments are plain numbers.
fn request(request: c_uint, thread: Pid, offset: usize, value: c_long) -> nix::Result<()> {
    // SAFETY: this file passes only requests that take no pointer into this process.
    let done = unsafe { libc::syscall(libc::SYS_ptrace, request, thread.as_raw(), offset, value) };
    Errno::result(done).map(drop)
}

/// Traces `thread` without stopping it, and with it every thread and process that it starts.
pub fn seize(thread: Pid) -> nix::Result<()> {
    let options = libc::PTRACE_O_TRACEFORK | libc::PTRACE_O_TRACEVFORK | libc::PTRACE_O_TRACECLONE;
    request(libc::PTRACE_SEIZE as _, thread, 0, options.into())
}

/// Lets a trapped thread go on, with `signal` unless that is 0.
pub fn resume(thread: Pid, signal: i32) -> nix::Result<()> {
    request(libc::PTRACE_CONT as _, thread, 0, signal.into())
}

/// As [`resume`], and the thread is no longer traced.
pub fn detach(thread: Pid, signal: i32) -> nix::Result<()> {
    request(libc::PTRACE_DETACH as _, thread, 0, signal.into())
}

/// Leaves a thread stopped until `SIGCONT`, as job control expects.
pub fn leave_stopped(thread: Pid) -> nix::Result<()> {
    request(libc::PTRACE_LISTEN as _, thread, 0, 0)
}

/// Makes a thread trap soon. Fails if it is not traced by this one.
pub fn interrupt(thread: Pid) -> nix::Result<()> {
    request(libc::PTRACE_INTERRUPT as _, thread, 0, 0)
}

/// The call that a trapped thread is returning from, and the errno that it has so far.
#[cfg(target_arch = "x86_64")]
pub fn failing_call(thread: Pid) -> Option<(SystemCall, i32)> {
    let mut registers = std::mem::MaybeUninit::<libc::user_regs_struct>::zeroed();
    // SAFETY: GETREGS writes one `user_regs_struct`, which is plain integers and was zeroed.
    let r = unsafe {
        let to = registers.as_mut_ptr();
        let read = libc::syscall(libc::SYS_ptrace, libc::PTRACE_GETREGS, thread.as_raw(), 0, to);
        Errno::result(read).ok()?;
        registers.assume_init()
    };
    let (number, errno) = (r.orig_rax as c_long, i32::try_from(r.rax.wrapping_neg()).ok()?);
    let call = SystemCall { number, arguments: [r.rdi, r.rsi, r.rdx, r.r10, r.r8, r.r9] };
    // The number is -1 if the thread was not in a call.
    (number >= 0 && errno > 0).then_some((call, errno))
}

#[cfg(target_arch = "x86_64")]
pub fn set_errno(thread: Pid, errno: i32) -> nix::Result<()> {
    let result = std::mem::offset_of!(libc::user_regs_struct, rax);
    request(libc::PTRACE_POKEUSER as _, thread, result, (-errno).into())
}

#[cfg(not(target_arch = "x86_64"))]
pub fn failing_call(_: Pid) -> Option<(SystemCall, i32)> {
    None
}

#[cfg(not(target_arch = "x86_64"))]
pub fn set_errno(_: Pid, _: i32) -> nix::Result<()> {
    Err(Errno::ENOSYS)
}
