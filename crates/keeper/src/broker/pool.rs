//! The broker's threads. One always waits for the next call, so a slow call delays no other.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::{io, thread};

use crate::sys::notify::{Listener, Notification};

const MAX_THREADS: usize = 256;
/// A thread that finishes a call while this many are waiting for one exits.
const MAX_IDLE_THREADS: usize = 4;
const STACK_SIZE: usize = 512 << 10;

struct Pool<F> {
    listener: Arc<Listener>,
    answer: F,
    threads: AtomicUsize,
    idle: AtomicUsize,
}

/// Has `answer` called for each trapped call, until no process has the filter.
pub fn start(
    listener: Arc<Listener>,
    answer: impl Fn(&Notification) + Send + Sync + 'static,
) -> io::Result<()> {
    Arc::new(Pool { listener, answer, threads: AtomicUsize::new(0), idle: AtomicUsize::new(0) })
        .add_thread()
}

impl<F: Fn(&Notification) + Send + Sync + 'static> Pool<F> {
    fn add_thread(self: &Arc<Self>) -> io::Result<()> {
        self.threads.fetch_add(1, SeqCst);
        self.idle.fetch_add(1, SeqCst);
        let pool = Arc::clone(self);
        let started = thread::Builder::new().stack_size(STACK_SIZE).spawn(move || pool.serve());
        if started.is_err() {
            self.threads.fetch_sub(1, SeqCst);
            self.idle.fetch_sub(1, SeqCst);
        }
        started.map(drop)
    }

    fn serve(self: Arc<Self>) {
        while let Some(notification) = self.listener.receive() {
            let was_last_idle = self.idle.fetch_sub(1, SeqCst) == 1;
            if was_last_idle && self.threads.load(SeqCst) < MAX_THREADS {
                // Without another thread, calls only queue for longer.
                let _ = self.add_thread();
            }
            (self.answer)(&notification);
            let rejoin = |idle| (idle < MAX_IDLE_THREADS).then_some(idle + 1);
            if self.idle.fetch_update(SeqCst, SeqCst, rejoin).is_err() {
                break;
            }
        }
        self.threads.fetch_sub(1, SeqCst);
    }
}
