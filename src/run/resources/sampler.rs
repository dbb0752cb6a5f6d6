//! The thread that looks at the tree: all the time if there is a limit, and otherwise only while
//! the run is busy.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use nix::sys::time::TimeSpec;
use nix::time::{ClockId, ClockNanosleepFlags, clock_nanosleep};
use nix::unistd::Pid;
use stockade_keeper::sys::lock;
use tokio::sync::Notify;

use super::cgroup::Cgroup;
use super::processes::{self, Process};
use super::shared_memory::Places;
use super::{Measured, memory};
use crate::plan::budget::Limits;
use crate::receipt::resources::{MemorySource, Resource};

/// A run with no limit that ends sooner than this is never sampled, and pays nothing.
pub const FIRST_LOOK: Duration = Duration::from_millis(100);
/// Each sample is followed by a pause of this many times the CPU time that it took.
const PACE_WITH_LIMIT: Pace =
    Pace { times_cost: 20, shortest: Duration::from_millis(25), longest: Duration::from_secs(1) };
const PACE_WITHOUT_LIMIT: Pace =
    Pace { times_cost: 100, shortest: Duration::from_millis(200), longest: Duration::MAX };
/// A tree is busy if it uses a CPU for this part of the time, or more.
const BUSY_SHARE: u32 = 10;
/// The keeper works only when the agent does, so this much of its CPU time is a sign of life.
const KEEPER_ACTIVITY: TimeSpec = TimeSpec::new(0, 1_000_000);

struct Pace {
    times_cost: u32,
    shortest: Duration,
    longest: Duration,
}

pub struct Shared {
    pub keeper: Pid,
    pub limits: Limits,
    pub cgroup: Mutex<Option<Cgroup>>,
    pub measured: Mutex<Measured>,
    pub alarm: Notify,
}

pub struct Sampler {
    pub shared: Arc<Shared>,
    pub places: Places,
    /// One message when the agent has started. It closes when the run is over.
    pub orders: Receiver<()>,
}

impl Pace {
    /// Does the work, and says how long to pause after it.
    fn after<T>(&self, work: impl FnOnce() -> T) -> (T, Duration) {
        let used = || ClockId::CLOCK_THREAD_CPUTIME_ID.now().map_or(Duration::ZERO, Duration::from);
        let before = used();
        let result = work();
        let pause = used().saturating_sub(before) * self.times_cost;
        (result, pause.clamp(self.shortest, self.longest))
    }
}

impl Shared {
    pub fn new(keeper: Pid, limits: Limits) -> Self {
        let (cgroup, measured) = Default::default();
        Self { keeper, limits, cgroup, measured, alarm: Notify::new() }
    }
}

impl Sampler {
    pub fn hold_limits(self) {
        if self.orders.recv().is_err() {
            return;
        }
        // Memory takes far longer to add up, which must not delay the counting of processes.
        let mut memory_due = Instant::now();
        loop {
            let (tree, pause) = PACE_WITH_LIMIT.after(|| self.count_processes());
            if memory_due <= Instant::now() && !self.is_past_limit() {
                let ((), pause) = PACE_WITH_LIMIT.after(|| self.measure_memory(&tree));
                memory_due = Instant::now() + pause;
            }
            if self.is_past_limit() {
                return self.halt_tree();
            }
            if !self.lasts_for(pause) {
                return;
            }
        }
    }

    /// While the run is idle this sleeps on the keeper's CPU clock, which then stands still.
    pub fn follow_activity(self) {
        let Ok(keepers_clock) = ClockId::pid_cpu_clock_id(self.shared.keeper) else { return };
        let _ = self.orders.recv();
        let (mut used, mut since) = (Duration::ZERO, Instant::now() - FIRST_LOOK);
        loop {
            let (now_used, pause) = PACE_WITHOUT_LIMIT.after(|| {
                let tree = self.count_processes();
                self.follow_peak(&tree);
                processes::cpu_time(&tree)
            });
            let is_busy = now_used.abs_diff(used) * BUSY_SHARE >= since.elapsed();
            (used, since) = (now_used, Instant::now());
            if !is_busy {
                let _ =
                    clock_nanosleep(keepers_clock, ClockNanosleepFlags::empty(), &KEEPER_ACTIVITY);
            }
            if !self.lasts_for(pause.saturating_sub(since.elapsed())) {
                return;
            }
        }
    }

    /// Waits that long, unless the run ends first.
    fn lasts_for(&self, pause: Duration) -> bool {
        self.orders.recv_timeout(pause) == Err(RecvTimeoutError::Timeout)
    }

    fn count_processes(&self) -> Vec<Process> {
        let tree = processes::under(self.shared.keeper, self.shared.limits.max_processes);
        let mut measured = lock(&self.shared.measured);
        if !tree.is_empty() {
            measured.samples += 1;
            measured.peak_processes = measured.peak_processes.max(Some(tree.len() as u64));
        }
        tree
    }

    /// With no limit, the receipt has the higher of the tree's peak and its largest process's.
    /// A CLI alone is usually larger than the tree's sum can be, which then need not be measured.
    fn follow_peak(&self, tree: &[Process]) {
        let counted = memory::counted(tree, self.shared.keeper, &self.places);
        let mut measured = lock(&self.shared.measured);
        let peak = measured.peak_memory.map_or(0, |(bytes, _)| bytes);
        if counted.largest > peak {
            measured.peak_memory = Some((counted.largest, MemorySource::LargestProcess));
        }
        drop(measured);
        if counted.at_most > peak.max(counted.largest) {
            self.measure_memory(tree);
        }
    }

    fn measure_memory(&self, tree: &[Process]) {
        let peak = lock(&self.shared.measured).peak_memory.map_or(0, |(bytes, _)| bytes);
        let in_cgroup = || lock(&self.shared.cgroup).as_ref()?.memory();
        let measure = || match in_cgroup() {
            Some(bytes) => (bytes, MemorySource::Cgroup),
            None => (memory::of(tree, self.shared.keeper, &self.places), MemorySource::Processes),
        };
        // The parts are not read at one instant, so a page can count twice if a process that shared
        // it exits meanwhile. A new peak therefore has to be seen twice.
        let (first, source) = measure();
        if first > peak {
            let confirmed = first.min(measure().0);
            if confirmed > peak {
                lock(&self.shared.measured).peak_memory = Some((confirmed, source));
            }
        }
    }

    fn is_past_limit(&self) -> bool {
        let Shared { limits, cgroup, measured, .. } = &*self.shared;
        let (cgroup, mut measured) = (lock(cgroup), lock(measured));
        let is_over = |peak, limit: Option<u64>| limit.is_some() && peak > limit;
        if is_over(measured.peak_processes, limits.max_processes) {
            measured.exceeded.get_or_insert(Resource::Processes);
        } else if is_over(measured.peak_memory.map(|(bytes, _)| bytes), limits.max_memory_bytes) {
            measured.exceeded.get_or_insert(Resource::Memory);
        }
        if let Some(cgroup) = &*cgroup {
            cgroup.add_breach_to(&mut measured);
        }
        measured.exceeded.is_some()
    }

    /// The keeper kills one generation at a time, and a tree that went on forking could outrun it.
    fn halt_tree(&self) {
        let is_killed = lock(&self.shared.cgroup).as_ref().is_some_and(|it| it.kill().is_ok());
        if !is_killed {
            processes::stop_all(self.shared.keeper);
        }
        self.shared.alarm.notify_one();
    }
}
