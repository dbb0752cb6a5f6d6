//! The broker's threads. One always waits for the next call, so a slow call delays no other.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::{io, thread};

use crate::sys::lock;
use crate::sys::notify::{Listener, Notification};

const MAX_THREADS: usize = 256;
/// The kernel wakes every thread that listens, for each call. With fewer than two, the thread that
/// takes a call would always have to wake another.
const MAX_LISTENING: usize = 2;
/// A thread that finishes a call while this many are spare exits.
const MAX_SPARE: usize = 8;
const STACK_SIZE: usize = 512 << 10;

struct Pool<F> {
    listener: Arc<Listener>,
    answer: F,
    counts: Mutex<Counts>,
    needed: Condvar,
}

#[derive(Default)]
struct Counts {
    all: usize,
    listening: usize,
    spare: usize,
}

/// Runs `answer` for each trapped call, until no process has the filter. Just before it replies,
/// `answer` must call its second argument, which counts the thread as listening again.
pub fn start(
    listener: Arc<Listener>,
    answer: impl Fn(&Notification, &mut dyn FnMut()) + Send + Sync + 'static,
) -> io::Result<()> {
    let pool =
        Arc::new(Pool { listener, answer, counts: Mutex::default(), needed: Condvar::new() });
    pool.add_thread(&mut lock(&pool.counts))
}

impl<F: Fn(&Notification, &mut dyn FnMut()) + Send + Sync + 'static> Pool<F> {
    fn add_thread(self: &Arc<Self>, counts: &mut Counts) -> io::Result<()> {
        let pool = Arc::clone(self);
        thread::Builder::new().stack_size(STACK_SIZE).spawn(move || pool.serve())?;
        counts.all += 1;
        counts.listening += 1;
        Ok(())
    }

    fn serve(self: Arc<Self>) {
        while let Some(notification) = self.listener.receive() {
            self.stop_listening();
            let mut listens = false;
            (self.answer)(&notification, &mut || listens = self.listen_again());
            if !listens && !self.wait_as_spare() {
                break;
            }
        }
    }

    fn stop_listening(self: &Arc<Self>) {
        let mut counts = lock(&self.counts);
        counts.listening -= 1;
        if counts.listening == 0 && counts.spare > 0 {
            self.needed.notify_one();
        } else if counts.listening == 0 && counts.all < MAX_THREADS {
            // Without another thread, calls only queue for longer.
            let _ = self.add_thread(&mut counts);
        }
    }

    fn listen_again(&self) -> bool {
        let mut counts = lock(&self.counts);
        let has_room = counts.listening < MAX_LISTENING;
        counts.listening += usize::from(has_room);
        has_room
    }

    /// Returns whether this thread is to listen again, rather than exit.
    fn wait_as_spare(&self) -> bool {
        let mut counts = lock(&self.counts);
        if counts.spare >= MAX_SPARE {
            counts.all -= 1;
            return false;
        }
        counts.spare += 1;
        let woken = self.needed.wait_while(counts, |counts| counts.listening > 0);
        counts = woken.unwrap_or_else(PoisonError::into_inner);
        counts.spare -= 1;
        counts.listening += 1;
        true
    }
}
