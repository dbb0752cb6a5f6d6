//! Measures what the agent's whole tree uses, and holds it to `--max-memory` and `--max-processes`.
//! A thread samples the tree. Where the user has a cgroup to give, the kernel holds the limits too.

mod cgroup;
mod delegation;
mod memory;
mod processes;
mod sampler;
mod shared_memory;

use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::thread::JoinHandle;

use nix::unistd::Pid;
use stockade_keeper::protocol::{Cause, Outcome};
use stockade_keeper::sys::lock;

use crate::error::{Context, Result};
use crate::plan::budget::Limits;
use crate::plan::{Launch, Plan};
use crate::receipt::resources::{MemorySource, Resource, Resources};
use crate::session::tmp_names::TmpNames;
use crate::text::mib;
use cgroup::Cgroup;
use sampler::{Sampler, Shared};
use shared_memory::Places;

/// The kernel's limits count threads too, so they are set this much higher than `--max-processes`.
const ROOM_FOR_THREADS: u64 = 4096;

/// What the supervisor found. A run that is recovered after a crash has none of it.
#[derive(Clone, Default)]
pub struct Measured {
    samples: u64,
    peak_memory: Option<(u64, MemorySource)>,
    peak_processes: Option<u64>,
    cgroup_cpu_us: Option<u64>,
    exceeded: Option<Resource>,
}

pub struct Monitor {
    shared: Arc<Shared>,
    /// Tells the sampler to begin. Dropping it tells the sampler to end.
    begin: Option<Sender<()>>,
    /// A sampler with no limit to hold is not waited for, since it may sleep for good.
    thread: Option<JoinHandle<()>>,
    /// Without a limit, the thread is started only for a run that lasts.
    unstarted: Option<(Sampler, tokio::time::Instant)>,
}

impl Monitor {
    /// With a limit, a run whose sampler cannot be started must not start either.
    pub fn new(plan: &Plan, names: TmpNames, keeper: Pid) -> Result<Self> {
        let shared = Arc::new(Shared::new(keeper, plan.limits.clone()));
        let (begin, orders) = mpsc::channel();
        let places = Places { tmp: plan.place.tmp.clone(), names };
        let sampler = Sampler { shared: shared.clone(), places, orders };
        let mut monitor = Self { shared, begin: Some(begin), thread: None, unstarted: None };
        if plan.limits.bounds_resources() {
            let thread = std::thread::Builder::new().spawn(|| sampler.hold_limits());
            monitor.thread = Some(thread.step("start a thread")?);
        } else {
            monitor.unstarted = Some((sampler, tokio::time::Instant::now() + sampler::FIRST_LOOK));
        }
        Ok(monitor)
    }

    /// If there is a limit: what has the kernel hold it too, before the agent executes its command.
    pub fn before_exec<'a>(&'a self, launch: &'a Launch) -> Option<impl FnOnce(Pid) + 'a> {
        self.shared.limits.bounds_resources().then_some(|agent| self.enclose(agent, launch))
    }

    fn enclose(&self, agent: Pid, launch: &Launch) {
        let Shared { keeper, limits, cgroup, .. } = &*self.shared;
        match Cgroup::around(agent, *keeper, limits, launch) {
            Ok(made) => *lock(cgroup) = Some(made),
            Err(why) => {
                tracing::debug!(%why, "no cgroup, so the supervisor holds the limits");
                if let Some(threads) = max_threads(limits)
                    && let Err(error) = processes::limit_users_threads(agent, threads)
                {
                    tracing::debug!(%error, "cannot limit the user's threads");
                }
            }
        }
    }

    /// Call this once the agent has started.
    pub fn start(&self) {
        lock(&self.shared.measured).peak_processes = Some(1);
        if let Some(begin) = &self.begin {
            let _ = begin.send(());
        }
    }

    /// Why the run has to end, if it has passed a limit.
    pub fn cause(&self) -> Option<Cause> {
        lock(&self.shared.measured).exceeded.map(|resource| match resource {
            Resource::Memory => Cause::Memory,
            Resource::Processes => Cause::Processes,
        })
    }

    /// Returns when a limit is passed. It can be given up and called again.
    pub async fn passed(&mut self) {
        if let Some((_, at)) = &self.unstarted {
            tokio::time::sleep_until(*at).await;
            if let Some((sampler, _)) = self.unstarted.take() {
                // If this fails, the receipt has no samples, and says so.
                let _ = std::thread::Builder::new().spawn(|| sampler.follow_activity());
            }
        }
        self.shared.alarm.notified().await;
    }

    /// Call this once the tree is gone.
    pub fn finish(&mut self) -> Measured {
        self.stop_sampler();
        if let Some(cgroup) = lock(&self.shared.cgroup).take() {
            let mut measured = lock(&self.shared.measured);
            cgroup.add_breach_to(&mut measured);
            measured.cgroup_cpu_us = cgroup.cpu_us();
        }
        lock(&self.shared.measured).clone()
    }

    fn stop_sampler(&mut self) {
        self.begin = None;
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

impl Drop for Monitor {
    /// After a failed launch, the sampler must not keep the cgroup from being removed.
    fn drop(&mut self) {
        self.stop_sampler();
    }
}

fn max_threads(limits: &Limits) -> Option<u64> {
    limits.max_processes.map(|processes| processes.saturating_add(ROOM_FOR_THREADS))
}

pub fn report(limits: &Limits, measured: &Measured, outcome: &Outcome) -> Resources {
    let largest = outcome.max_rss_kib.map(|kib| (kib as u64 * 1024, MemorySource::LargestProcess));
    let peak_memory = match (measured.peak_memory, largest) {
        // Resident memory includes mapped files, so it could be over a limit that was never passed.
        (Some(sampled), _) if limits.max_memory_bytes.is_some() => Some(sampled),
        (Some(sampled), Some(largest)) if sampled.0 > largest.0 => Some(sampled),
        (sampled, largest) => largest.or(sampled),
    };
    let cpu_us = measured.cgroup_cpu_us.or(outcome.cpu_us.map(|time| time as u64));
    let ended_for = match outcome.cause {
        Some(Cause::Memory) => Some(Resource::Memory),
        Some(Cause::Processes) => Some(Resource::Processes),
        _ => None,
    };
    Resources {
        peak_memory_bytes: peak_memory.map(|(bytes, _)| bytes),
        memory_source: peak_memory.map(|(_, source)| source),
        peak_processes: measured.peak_processes,
        cpu_seconds: cpu_us.map(|time| (time / 1000) as f64 / 1000.0),
        samples: measured.samples,
        max_memory_bytes: limits.max_memory_bytes,
        max_processes: limits.max_processes,
        exceeded: measured.exceeded.or(ended_for),
    }
}

/// The ending's message for a run that passed a limit.
pub fn breach(used: &Resources) -> String {
    match (used.exceeded, used.max_memory_bytes, used.max_processes) {
        (Some(Resource::Memory), Some(limit), _) => {
            format!("the run needed more memory than the {} of --max-memory", mib(limit))
        }
        (Some(Resource::Processes), _, Some(limit)) if used.peak_processes > Some(limit) => {
            format!("the run had more processes than the {limit} of --max-processes")
        }
        (Some(Resource::Processes), _, Some(limit)) => {
            format!("the run had more processes or threads than --max-processes {limit} allows")
        }
        _ => "a limit was passed".into(),
    }
}

/// The number after `label` on a line of a file in `/proc` or in a cgroup.
fn number_after(text: &str, label: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        if words.next() == Some(label) { words.next()?.parse().ok() } else { None }
    })
}

/// A process's name, and the names of its files, need not be UTF-8.
fn read_lossy(path: impl AsRef<std::path::Path>) -> std::io::Result<String> {
    std::fs::read(path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
}
