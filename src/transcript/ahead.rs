//! Has other threads work ahead on a list, and gives their results in the list's order.

use std::collections::VecDeque;
use std::sync::{Mutex, mpsc};
use std::thread;

const MAX_THREADS: usize = 4;
/// The largest item that another thread works on, in bytes of input. This bounds a result's memory.
pub const MAX_BYTES: u64 = 32 << 20;
/// The most items, and the most bytes, whose results are under way or waiting. Sizes differ a
/// hundredfold, so a thread must get far past a large item to stay busy.
const MAX_WAITING: usize = 128;
const MAX_WAITING_BYTES: u64 = 2 * MAX_BYTES;

/// Calls `take` with each position in `sizes`, in order, and with what `work` made of it on another
/// thread. That is `None` if the size is unknown or too large, or if there is no other thread.
pub fn in_order<T: Send>(
    sizes: &[Option<u64>],
    work: &(dyn Fn(usize) -> T + Sync),
    take: &mut dyn FnMut(usize, Option<T>),
) {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let (queue, jobs) = mpsc::channel::<(usize, mpsc::SyncSender<T>)>();
    let jobs = Mutex::new(jobs);
    let next_job = || jobs.lock().ok()?.recv().ok();
    let worker = || {
        while let Some((position, result)) = next_job() {
            let _ = result.send(work(position));
        }
    };
    thread::scope(|scope| {
        // Dropping the queue ends the threads, also when `take` panics.
        let queue = queue;
        let mut has_threads = false;
        let threads = cores.min(MAX_THREADS).min(sizes.len());
        if threads > 1 {
            for _ in 0..threads {
                has_threads |= thread::Builder::new().spawn_scoped(scope, worker).is_ok();
            }
        }
        let (mut waiting, mut bytes) = (VecDeque::new(), 0);
        for position in 0..sizes.len() {
            while let next = position + waiting.len()
                && next < sizes.len()
                && waiting.len() < MAX_WAITING
            {
                let (sender, result) = mpsc::sync_channel(1);
                match sizes[next] {
                    Some(size) if has_threads && size <= MAX_BYTES => {
                        if bytes + size > MAX_WAITING_BYTES {
                            break;
                        }
                        bytes += size;
                        let _ = queue.send((next, sender));
                        waiting.push_back((result, size));
                    }
                    // With its sender dropped, the result is `None`.
                    _ => waiting.push_back((result, 0)),
                }
            }
            let Some((result, size)) = waiting.pop_front() else { break };
            take(position, result.recv().ok());
            bytes -= size;
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_item_is_taken_once_and_in_order_whatever_its_size() {
        let kinds =
            [Some(1), None, Some(MAX_BYTES), Some(MAX_BYTES), Some(MAX_BYTES + 1), Some(MAX_BYTES)];
        let sizes = [kinds.repeat(10), vec![Some(0); 3 * MAX_WAITING]].concat();
        let mut taken = Vec::new();
        in_order(&sizes, &|position| position, &mut |position, result| {
            let may_be_ahead = sizes[position].is_some_and(|size| size <= MAX_BYTES);
            assert!(result.is_none_or(|result| may_be_ahead && result == position));
            taken.push(position);
        });
        assert_eq!(taken, Vec::from_iter(0..sizes.len()));
    }
}
