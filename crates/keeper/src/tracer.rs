//! Keeps a signal from failing a brokered call.
//!
//! A signal can interrupt a trapped call before the broker has received it. If its handler lacks
//! `SA_RESTART`, the kernel then fails the call with `EINTR`. An `open` or a `mkdir` never fails that
//! way on a local disk, so programs do not retry, and lose what they meant to write. So the keeper
//! traces the agent's threads, sees each signal before it is delivered, and has such a call restarted.
//!
//! Confinement does not rest on this: a thread that is not traced is held to the same rules.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use libc::c_long;
use nix::sys::stat::stat;
use nix::unistd::Pid;

use crate::confine::trapped;
use crate::sys::held::FileId;
use crate::sys::lock;
use crate::sys::notify::Listener;
use crate::sys::ptrace::{self, ERESTARTNOHAND, ERESTARTNOINTR, ERESTARTSYS, SystemCall};
use crate::tree;

/// A signal that is ignored still reaches a traced thread, and fails these with `EINTR` if they
/// have a time limit. Restarting one loses nothing.
const WAITS_WITH_TIMEOUT: &[c_long] = &[
    libc::SYS_read,
    libc::SYS_readv,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_recvmmsg,
    libc::SYS_write,
    libc::SYS_writev,
    libc::SYS_sendto,
    libc::SYS_sendmsg,
    libc::SYS_sendmmsg,
    libc::SYS_accept,
    libc::SYS_accept4,
    libc::SYS_connect,
    libc::SYS_semop,
    libc::SYS_semtimedop,
    libc::SYS_rt_sigtimedwait,
];

/// It fails these too. Each has its time limit in milliseconds as its fourth argument.
const EVENT_WAITS: &[c_long] = &[
    libc::SYS_epoll_pwait,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_epoll_wait,
];

/// The broker's threads tell it what they know. Only the keeper's first thread acts on that, since
/// the kernel takes `ptrace` requests only from the thread that attached.
pub struct Tracer {
    listener: Arc<Listener>,
    traps_reads: bool,
    /// The threads whose latest call may really have blocked, so that `EINTR` is the right answer.
    blocked: Mutex<HashMap<Pid, BlockedCall>>,
    requests: Mutex<Vec<DebugRequest>>,
    /// The threads to let go when they next trap, each with the debuggers' calls that wait for that.
    leaving: Mutex<HashMap<Pid, Vec<u64>>>,
}

pub struct BlockedCall {
    pub call: SystemCall,
    /// For `connect`. The next connection often has the very same arguments.
    pub socket: Option<FileId>,
}

/// A `ptrace` call that would attach to `target`.
pub struct DebugRequest {
    pub id: u64,
    pub caller: Pid,
    pub target: Pid,
}

impl Tracer {
    pub fn new(listener: Arc<Listener>, traps_reads: bool) -> Self {
        Self {
            listener,
            traps_reads,
            blocked: Mutex::default(),
            requests: Mutex::default(),
            leaving: Mutex::default(),
        }
    }

    /// Traces the agent, and so all that it starts.
    pub fn attach(agent: Pid) -> nix::Result<()> {
        if ptrace::CAN_RESTART_CALLS { ptrace::seize(agent) } else { Ok(()) }
    }

    pub fn note_new_call(&self, thread: Pid) {
        lock(&self.blocked).remove(&thread);
    }

    pub fn note_blocked(&self, thread: Pid, call: BlockedCall) {
        lock(&self.blocked).insert(thread, call);
    }

    /// The call is answered later, once its target is no longer traced here.
    pub fn make_way(&self, request: DebugRequest) {
        lock(&self.requests).push(request);
        tree::wake_reaper();
    }

    pub fn serve_debuggers(&self) {
        let requests = std::mem::take(&mut *lock(&self.requests));
        for DebugRequest { id, caller, target } in requests {
            // A thread that has exited would never trap, and one that is not traced need not.
            if tree::state_of(target) == Some(tree::ZOMBIE) || ptrace::interrupt(target).is_err() {
                self.listener.proceed(id);
                continue;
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
    }

    /// Lets a trapped thread go on as it would have untraced. Returns whether a signal has stopped it.
    ///
    /// A request fails only if the thread has been killed meanwhile, so failures need no handling.
    pub fn on_trap(&self, thread: Pid, signal: i32, event: i32) -> bool {
        let is_delivery = event == 0;
        let is_stopped = event == libc::PTRACE_EVENT_STOP && signal != libc::SIGTRAP;
        if is_delivery
            && let Some((call, errno)) = ptrace::failing_call(thread)
            && let Some(restart) = self.restart_for(thread, &call, errno)
        {
            let _ = ptrace::set_errno(thread, restart);
        }
        let delivered = if is_delivery { signal } else { 0 };
        if lock(&self.leaving).contains_key(&thread) {
            let _ = ptrace::detach(thread, delivered);
            self.forget(thread);
        } else if is_stopped {
            let _ = ptrace::leave_stopped(thread);
        } else {
            let _ = ptrace::resume(thread, delivered);
        }
        is_stopped
    }

    /// For a thread that has ended, or is no longer traced.
    pub fn forget(&self, thread: Pid) {
        lock(&self.blocked).remove(&thread);
        for id in lock(&self.leaving).remove(&thread).unwrap_or_default() {
            self.listener.proceed(id);
        }
    }

    /// The result to put in place of `errno`, if the call would not have failed so outside stockade.
    fn restart_for(&self, thread: Pid, call: &SystemCall, errno: i32) -> Option<i32> {
        // A restart begins the time limit anew, which would make an event loop's timers late.
        let is_endless_wait = EVENT_WAITS.contains(&call.number) && (call.arguments[3] as i32) < 0;
        match errno {
            ERESTARTSYS
                if trapped::is_trapped(call, self.traps_reads)
                    && !self.has_blocked(thread, call) =>
            {
                Some(ERESTARTNOINTR)
            }
            libc::EINTR if is_endless_wait || WAITS_WITH_TIMEOUT.contains(&call.number) => {
                Some(ERESTARTNOHAND)
            }
            _ => None,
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
