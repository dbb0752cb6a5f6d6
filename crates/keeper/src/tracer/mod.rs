//! Keeps a signal from failing a brokered call.
//!
//! A signal can interrupt a trapped call before the broker has received it. If its handler lacks
//! `SA_RESTART`, the kernel then fails the call with `EINTR`. An `open` or a `mkdir` never fails that
//! way on a local disk, so programs do not retry, and lose what they meant to write.
//!
//! So the keeper traces a process from when it installs such a handler until it executes another
//! program. It sees each signal before that is delivered, and has such a call restarted. No other
//! process is traced, since even a signal that it ignores interrupts a traced thread's calls.
//!
//! Confinement does not rest on this: a thread that is not traced is held to the same rules.

mod writes;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use nix::errno::Errno;
use nix::sys::stat::stat;
use nix::unistd::Pid;

use crate::protocol::Trap;
use crate::sys::held::FileId;
use crate::sys::lock;
use crate::sys::notify::Listener;
use crate::sys::ptrace::{
    self, ERESTARTNOHAND, ERESTARTNOINTR, ERESTARTSYS, Registers, SystemCall,
};
use crate::tree;
use writes::CutWrites;

/// The broker's threads tell it what they know. Only the keeper's first thread acts on that, since
/// the kernel takes `ptrace` requests only from the thread that attached.
pub struct Tracer {
    listener: Arc<Listener>,
    traps: Vec<Trap>,
    /// The threads whose latest call may really have blocked, so that `EINTR` is the right answer.
    blocked: Mutex<HashMap<Pid, BlockedCall>>,
    requests: Mutex<Vec<Request>>,
    /// The threads to let go when they next trap, each with the debuggers' calls that wait for that.
    leaving: Mutex<HashMap<Pid, Vec<u64>>>,
    cut_writes: Mutex<CutWrites>,
}

pub struct BlockedCall {
    pub call: SystemCall,
    /// For `connect`. The next connection often has the very same arguments.
    pub socket: Option<FileId>,
}

/// A trapped call that may proceed once the tracer has done something.
pub struct Request {
    pub id: u64,
    pub caller: Pid,
    pub task: Task,
}

#[derive(Clone, Copy)]
pub enum Task {
    /// Trace the caller's process, which is installing a handler that lacks `SA_RESTART`.
    Follow,
    /// Stop tracing this thread, for a debugger: a thread can have only one tracer.
    Release(Pid),
}

pub fn is_among(traps: &[Trap], call: &SystemCall) -> bool {
    let mut traps = traps.iter().filter(|trap| trap.call == call.number);
    traps.any(|trap| call.arguments[trap.argument] as i32 & trap.mask == trap.value)
}

impl Tracer {
    pub fn new(listener: Arc<Listener>, traps: Vec<Trap>) -> Self {
        Self {
            listener,
            traps,
            blocked: Mutex::default(),
            requests: Mutex::default(),
            leaving: Mutex::default(),
            cut_writes: Mutex::default(),
        }
    }

    /// Fails if this host refuses `ptrace` altogether.
    pub fn check_host(agent: Pid) -> nix::Result<()> {
        match ptrace::interrupt(agent) {
            // The call got as far as finding that the agent is not traced.
            Err(Errno::ESRCH) => Ok(()),
            other => other,
        }
    }

    pub fn note_new_call(&self, thread: Pid) {
        lock(&self.blocked).remove(&thread);
    }

    pub fn note_blocked(&self, thread: Pid, call: BlockedCall) {
        lock(&self.blocked).insert(thread, call);
    }

    pub fn request(&self, request: Request) {
        lock(&self.requests).push(request);
        tree::wake_reaper();
    }

    pub fn serve_requests(&self) {
        let requests = std::mem::take(&mut *lock(&self.requests));
        for Request { id, caller, task } in requests {
            match task {
                Task::Follow => {
                    // An untraced thread may start another meanwhile, so this goes on until none is new.
                    let seize_all =
                        || tree::threads_of(caller).filter(|&it| ptrace::seize(it).is_ok());
                    while self.listener.check(id).is_ok() && seize_all().count() > 0 {}
                    self.listener.proceed(id);
                }
                Task::Release(target) => self.release(id, caller, target),
            }
        }
    }

    fn release(&self, id: u64, caller: Pid, target: Pid) {
        // A thread that has exited would never trap, and one that is not traced need not.
        if tree::state_of(target) == Some(tree::ZOMBIE) || ptrace::interrupt(target).is_err() {
            return self.listener.proceed(id);
        }
        let mut leaving = lock(&self.leaving);
        let waiting = leaving.entry(target).or_default();
        if target == caller {
            // It cannot trap while it waits for this answer. It makes the call again, untraced.
            self.listener.fail(id, ERESTARTNOINTR);
        } else {
            waiting.push(id);
        }
    }

    pub fn is_wanted_by_debugger(&self, thread: Pid) -> bool {
        lock(&self.leaving).contains_key(&thread)
    }

    /// Makes sure that a thread looks for signals when its present call returns, which is when the
    /// kernel turns `ERESTARTSYS` into a restart or `EINTR`. Returns whether that could be done.
    pub fn prod(&self, thread: Pid) -> bool {
        if ptrace::seize(thread).is_ok() {
            lock(&self.leaving).entry(thread).or_default();
        }
        ptrace::interrupt(thread).is_ok()
    }

    /// Lets a trapped thread go on. Returns whether a signal has stopped it.
    ///
    /// A request fails only if the thread has been killed meanwhile, so failures need no handling.
    pub fn on_trap(&self, thread: Pid, signal: i32, event: i32) -> bool {
        let mut cut_writes = lock(&self.cut_writes);
        if event == libc::PTRACE_EVENT_EXEC {
            // The thread that executes takes the first thread's id, and must not get its registers.
            cut_writes.forget(thread);
        }
        if cut_writes.on_trap(thread, signal) {
            let _ = ptrace::resume_until_call(thread, 0);
            return false;
        }
        let delivered = if event == 0 && signal != ptrace::CALL_TRAP { signal } else { 0 };
        let is_stopped = event == libc::PTRACE_EVENT_STOP && signal != libc::SIGTRAP;
        if delivered != 0 {
            self.restart_if_only_interrupted_here(thread);
        }
        // Executing a program resets the handlers.
        if event == libc::PTRACE_EVENT_EXEC || self.is_wanted_by_debugger(thread) {
            let _ = ptrace::detach(thread, delivered);
            self.answer_debuggers(thread);
        } else if is_stopped {
            let _ = ptrace::leave_stopped(thread);
        } else if cut_writes.continue_if_cut(thread, delivered) {
            let _ = ptrace::resume_until_call(thread, delivered);
        } else {
            let _ = ptrace::resume(thread, delivered);
        }
        is_stopped
    }

    pub fn on_end(&self, thread: Pid) {
        lock(&self.blocked).remove(&thread);
        lock(&self.cut_writes).forget(thread);
        self.answer_debuggers(thread);
    }

    fn answer_debuggers(&self, thread: Pid) {
        for id in lock(&self.leaving).remove(&thread).unwrap_or_default() {
            self.listener.proceed(id);
        }
    }

    /// Restarts a call that the signal would not have failed outside stockade.
    fn restart_if_only_interrupted_here(&self, thread: Pid) {
        let Some(registers) = Registers::of(thread) else { return };
        let (call, errno) = (registers.call(), -registers.result());
        if errno == i64::from(ERESTARTSYS)
            && is_among(&self.traps, &call)
            && !self.has_blocked(thread, &call)
        {
            registers.with_result((-ERESTARTNOINTR).into()).store(thread);
        } else if errno == i64::from(libc::EINTR) && is_endless_wait(&call) {
            registers.with_result((-ERESTARTNOHAND).into()).store(thread);
        }
    }

    fn has_blocked(&self, thread: Pid, call: &SystemCall) -> bool {
        let is_same_socket = |socket| {
            let link = format!("/proc/{thread}/fd/{}", call.arguments[0] as i32);
            stat(link.as_str()).is_ok_and(|now| FileId::of(&now) == socket)
        };
        let blocked = lock(&self.blocked);
        blocked
            .get(&thread)
            .is_some_and(|it| it.call == *call && it.socket.is_none_or(is_same_socket))
    }
}

/// The kernel fails these for an ignored signal too, if the thread is traced. One that has a time
/// limit is left to fail, since a restart would begin that limit anew.
fn is_endless_wait(call: &SystemCall) -> bool {
    let [_, _, third, fourth, ..] = call.arguments;
    match call.number {
        #[cfg(target_arch = "x86_64")]
        libc::SYS_epoll_wait => (fourth as i32) < 0,
        libc::SYS_epoll_pwait => (fourth as i32) < 0,
        libc::SYS_semtimedop | libc::SYS_epoll_pwait2 => fourth == 0,
        libc::SYS_rt_sigtimedwait => third == 0,
        number => number == libc::SYS_semop,
    }
}
