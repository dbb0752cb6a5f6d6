//! Calls that wait for another process: for a FIFO's reader, a lease, or room at a listener.
//!
//! A broker thread makes the blocking call itself, with no lock held, so the wait ends the moment
//! that it would have for the caller. The kernel does not tell a broker that its caller has a signal
//! or has died. So while any call waits, the keeper's first thread looks, and interrupts the wait.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{Pid, getpid, gettid};

use super::act::{Progress, Wait};
use super::action::Reply;
use super::caller::{Caller, Callers, Pending};
use crate::sys::{lock, signals};
use crate::tracer::Tracer;
use crate::tree;

/// Fewer than there can be threads, so that some are left for the calls that would end the waits.
const MAX_BLOCKED: usize = 192;
pub const CHECK_INTERVAL: Duration = Duration::from_millis(50);
const INTERRUPT: Signal = Signal::SIGURG;

/// The calls that wait, by the id of their notification.
pub struct Blocked(Mutex<HashMap<u64, Waiter>>);

struct Waiter {
    caller: Pid,
    broker_thread: Pid,
    must_yield: bool,
}

impl Blocked {
    pub fn new() -> nix::Result<Self> {
        signals::interrupt_on(INTERRUPT)?;
        Ok(Self(Mutex::default()))
    }

    pub fn wait(&self, caller: &Caller, mut wait: Wait) -> nix::Result<Progress> {
        self.add(caller)?;
        let interrupt = SigSet::from(INTERRUPT);
        // Changing the mask fails only for a bad argument.
        let _ = interrupt.thread_unblock();
        let progress = loop {
            match wait(caller) {
                Err(Errno::EINTR)
                    if lock(&self.0).get(&caller.id).is_some_and(|it| it.must_yield) =>
                {
                    break Ok(Progress::Done(Reply::Interrupted));
                }
                Err(Errno::EINTR) => {}
                ended => break ended,
            }
        };
        let _ = interrupt.thread_block();
        lock(&self.0).remove(&caller.id);
        progress
    }

    fn add(&self, caller: &Caller) -> nix::Result<()> {
        let mut waiters = lock(&self.0);
        if waiters.len() >= MAX_BLOCKED {
            return Err(Errno::EAGAIN);
        }
        waiters.insert(
            caller.id,
            Waiter { caller: caller.thread, broker_thread: gettid(), must_yield: false },
        );
        if waiters.len() == 1 {
            tree::wake_reaper();
        }
        Ok(())
    }

    /// Returns when to check again, if any call is waiting.
    pub fn check(&self, callers: &Callers, tracer: &Tracer) -> Option<Instant> {
        let mut waiters = lock(&self.0);
        for (&id, waiter) in waiters.iter_mut() {
            waiter.must_yield |= must_yield(&callers.get(id, waiter.caller), tracer);
            if waiter.must_yield {
                // If the thread has not begun its call yet, the next check interrupts it.
                let _ = signals::send_to_thread(getpid(), waiter.broker_thread, Some(INTERRUPT));
            }
        }
        (!waiters.is_empty()).then(|| Instant::now() + CHECK_INTERVAL)
    }
}

/// Whether a waiting call has to end, for its caller's sake. Only the first thread may ask.
pub fn must_yield(caller: &Caller, tracer: &Tracer) -> bool {
    let pending = caller.pending_signals();
    caller.check().is_err()
        || tracer.is_wanted_by_debugger(caller.thread)
        || pending != Pending::None && tracer.prod(caller.thread)
        || pending == Pending::Likely
}
