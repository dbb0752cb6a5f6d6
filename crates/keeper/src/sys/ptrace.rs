//! The few `ptrace` requests that the tracer makes. Only the thread that attached may make them.

use libc::{c_long, c_uint};
use nix::errno::Errno;
use nix::unistd::Pid;

/// The kernel's own results for an interrupted call, which no program ever sees.
/// This one restarts the call, unless a handler without `SA_RESTART` runs.
pub const ERESTARTSYS: i32 = 512;
/// Always restarts the call.
pub const ERESTARTNOINTR: i32 = 513;

/// The signal that a thread traps with when a system call begins or ends.
pub const CALL_TRAP: i32 = libc::SIGTRAP | 0x80;

/// Elsewhere the kernel chooses between a restart and `EINTR` from a value that no tracer can change.
pub const CAN_RESTART_CALLS: bool = cfg!(target_arch = "x86_64");

/// A system call as a program made it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct SystemCall {
    pub number: c_long,
    pub arguments: [u64; 6],
}

/// For the requests whose argument is a plain number.
fn request(request: c_uint, thread: Pid, value: c_long) -> nix::Result<()> {
    // SAFETY: this file passes only requests that take no pointer into this process.
    let done = unsafe { libc::syscall(libc::SYS_ptrace, request, thread.as_raw(), 0usize, value) };
    Errno::result(done).map(drop)
}

/// Traces `thread` without stopping it, and with it every thread and process that it starts.
pub fn seize(thread: Pid) -> nix::Result<()> {
    let options = libc::PTRACE_O_TRACEFORK
        | libc::PTRACE_O_TRACEVFORK
        | libc::PTRACE_O_TRACECLONE
        | libc::PTRACE_O_TRACEEXEC
        | libc::PTRACE_O_TRACESYSGOOD;
    request(libc::PTRACE_SEIZE as _, thread, options.into())
}

/// Lets a trapped thread go on, with `signal` unless that is 0.
pub fn resume(thread: Pid, signal: i32) -> nix::Result<()> {
    request(libc::PTRACE_CONT as _, thread, signal.into())
}

/// As [`resume`], and the thread traps again when a system call next begins or ends.
pub fn resume_until_call(thread: Pid, signal: i32) -> nix::Result<()> {
    request(libc::PTRACE_SYSCALL as _, thread, signal.into())
}

/// As [`resume`], and the thread is no longer traced.
pub fn detach(thread: Pid, signal: i32) -> nix::Result<()> {
    request(libc::PTRACE_DETACH as _, thread, signal.into())
}

/// Leaves a thread stopped until `SIGCONT`, as job control expects.
pub fn leave_stopped(thread: Pid) -> nix::Result<()> {
    request(libc::PTRACE_LISTEN as _, thread, 0)
}

/// Makes a thread trap soon. Fails if it is not traced by this one.
pub fn interrupt(thread: Pid) -> nix::Result<()> {
    request(libc::PTRACE_INTERRUPT as _, thread, 0)
}

/// A trapped thread's registers on x86-64, in the order of `user_regs_struct`.
#[derive(Clone, Copy)]
pub struct Registers([u64; 27]);

impl Registers {
    const GET: c_uint = 12;
    const SET: c_uint = 13;
    /// `rax`, which takes a call's number in and its result out.
    const RESULT: usize = 10;
    /// `orig_rax`: the call that the thread is in, or -1.
    const CALL: usize = 15;
    /// `rdi`, `rsi`, `rdx`, `r10`, `r8` and `r9`.
    const ARGUMENTS: [usize; 6] = [14, 13, 12, 7, 9, 8];
    const INSTRUCTION_POINTER: usize = 16;
    const CALL_INSTRUCTION_LENGTH: u64 = 2;

    /// `None` on another architecture, and for a thread that has been killed.
    pub fn of(thread: Pid) -> Option<Self> {
        let mut registers = Self([0; 27]);
        (CAN_RESTART_CALLS && registers.transfer(Self::GET, thread)).then_some(registers)
    }

    pub fn store(mut self, thread: Pid) {
        self.transfer(Self::SET, thread);
    }

    fn transfer(&mut self, request: c_uint, thread: Pid) -> bool {
        let words = self.0.as_mut_ptr();
        // SAFETY: this is x86-64, where both requests take the 27 words of a `user_regs_struct`.
        unsafe { libc::syscall(libc::SYS_ptrace, request, thread.as_raw(), 0usize, words) == 0 }
    }

    pub fn call(&self) -> SystemCall {
        let arguments = Self::ARGUMENTS.map(|index| self.0[index]);
        SystemCall { number: self.0[Self::CALL] as c_long, arguments }
    }

    pub fn result(&self) -> i64 {
        self.0[Self::RESULT] as i64
    }

    pub fn with_result(mut self, result: i64) -> Self {
        self.0[Self::RESULT] = result as u64;
        self
    }

    /// Set to make the call that has just returned again, with these second and third arguments.
    pub fn repeating_call(mut self, second: u64, third: u64) -> Self {
        self.0[Self::INSTRUCTION_POINTER] -= Self::CALL_INSTRUCTION_LENGTH;
        self.0[Self::RESULT] = self.0[Self::CALL];
        self.0[Self::ARGUMENTS[1]] = second;
        self.0[Self::ARGUMENTS[2]] = third;
        self
    }
}
