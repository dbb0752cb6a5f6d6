//! The broker's threads. The kernel wakes every thread that waits for a call, so one waits at a time.
//! A lookout starts another when that one is held up, or when calls queue behind it.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::thread::{self, Thread};
use std::time::Duration;

use super::Broker;

pub const MAX_THREADS: usize = 256;
/// How often the lookout looks, while there are calls.
const GLANCE: Duration = Duration::from_millis(2);

#[derive(Default)]
pub struct Threads {
    serving: AtomicUsize,
    /// Those that have no call in hand.
    free: AtomicUsize,
    calls: AtomicUsize,
    lookout: OnceLock<Thread>,
}

impl Broker {
    fn spawn(self: &Arc<Self>, work: fn(Arc<Self>)) -> std::io::Result<Thread> {
        let broker = Arc::clone(self);
        let started = thread::Builder::new().stack_size(512 << 10).spawn(move || work(broker));
        started.map(|handle| handle.thread().clone())
    }

    pub(super) fn add_thread(self: &Arc<Self>) -> std::io::Result<()> {
        let counts = [&self.threads.serving, &self.threads.free];
        counts.iter().for_each(|count| _ = count.fetch_add(1, SeqCst));
        let started = self.spawn(Self::serve).map(drop);
        started.inspect_err(|_| counts.iter().for_each(|count| _ = count.fetch_sub(1, SeqCst)))
    }

    fn serve(self: Arc<Self>) {
        let Threads { serving, free, calls, lookout } = &self.threads;
        while let Some(notification) = self.listener.receive() {
            free.fetch_sub(1, SeqCst);
            calls.fetch_add(1, SeqCst);
            match lookout.get() {
                Some(lookout) => lookout.unpark(),
                // Until it can be started, this is the only thread, and calls queue for longer.
                None => _ = self.spawn(Self::look_out).map(|started| lookout.set(started)),
            }
            self.answer(&notification);
            if free.load(SeqCst) > 0 && !self.listener.has_queue() {
                break;
            }
            free.fetch_add(1, SeqCst);
        }
        serving.fetch_sub(1, SeqCst);
    }

    fn look_out(self: Arc<Self>) {
        let Threads { serving, free, calls, .. } = &self.threads;
        loop {
            let earlier = calls.load(SeqCst);
            thread::sleep(GLANCE);
            if free.load(SeqCst) > 0 {
                // Whichever thread takes the next call ends this.
                thread::park();
            } else if serving.load(SeqCst) < MAX_THREADS
                && (calls.load(SeqCst) == earlier || self.listener.has_queue())
            {
                let _ = self.add_thread();
            }
        }
    }
}
