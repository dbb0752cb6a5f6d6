//! Lists the run's processes. Orphans come to the keeper, so a detached one is its descendant too.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, SysconfVar, sysconf};
use rustix::process::{Resource, Rlimit, getrlimit, prlimit};
use stockade_keeper::tree;

use super::read_lossy;
use crate::files::dir;
use crate::run::activity::descendants;

/// How many times its limit a tree is listed up to.
const FAR_PAST: usize = 4;
/// In `/proc/loadavg`, the number of threads follows three averages and the number that can run.
const THREADS_IN_LOAD: usize = 4;
/// The usual length of the kernel's clock tick, in parts of a second.
const TICKS_PER_SECOND: i64 = 100;

pub struct Process {
    pub pid: Pid,
    /// Its parent, if it has executed no program since it was forked.
    pub forked_from: Option<Pid>,
    /// Its first thread has exited, though others may run on.
    is_zombie: bool,
    /// Its own CPU time, and that of the children that it has waited for.
    ticks: u64,
}

impl Process {
    fn read(pid: Pid) -> Option<Self> {
        let Ok(line) = read_lossy(format!("/proc/{pid}/stat")) else {
            // With `hidepid`, /proc leaves out a process that is not dumpable.
            let unknown = Self { pid, forked_from: None, is_zombie: false, ticks: 0 };
            return (kill(pid, None) != Err(Errno::ESRCH)).then_some(unknown);
        };
        let fields: Vec<_> = line.rsplit_once(')')?.1.split_whitespace().collect();
        // By their numbers in proc(5), where the name is the second.
        let number = |field: usize| fields.get(field - 3)?.parse::<u64>().ok();
        let is_fork = number(9)? & libc::PF_FORKNOEXEC as u64 != 0;
        Some(Self {
            pid,
            forked_from: is_fork.then_some(Pid::from_raw(number(4)? as i32)),
            is_zombie: fields.first() == Some(&"Z"),
            ticks: (14..=17).filter_map(number).sum(),
        })
    }

    /// Where `/proc` shows its memory and descriptors, which an exited thread no longer has.
    pub fn dir(&self) -> String {
        let own = format!("/proc/{}", self.pid);
        if !self.is_zombie {
            return own;
        }
        let mut threads = dir::entries(&Path::new(&own).join("task"));
        let other = threads.find(|thread| thread.file_name() != *self.pid.to_string());
        other.map_or(own, |thread| thread.path().display().to_string())
    }
}

/// Each is read only after all have been listed, so all that are returned existed at one moment.
/// A tree that is far past its `limit` is not listed to its end, since it may grow faster.
pub fn under(keeper: Pid, limit: Option<u64>) -> Vec<Process> {
    let enough = limit.map_or(usize::MAX, |limit| (limit as usize).saturating_mul(FAR_PAST));
    walk(keeper).take(enough).collect::<Vec<_>>().into_iter().filter_map(Process::read).collect()
}

/// Stops each process before it looks for that one's children, until it finds none that is new.
pub fn stop_all(keeper: Pid) {
    let mut stopped = BTreeSet::new();
    loop {
        let known = stopped.len();
        for pid in walk(keeper).filter(|&pid| stopped.insert(pid)) {
            let _ = kill(pid, Signal::SIGSTOP);
        }
        if stopped.len() == known {
            return;
        }
    }
}

/// With the kernel's lists of children, this takes no longer on a host that has many other processes.
fn walk(keeper: Pid) -> Box<dyn Iterator<Item = Pid>> {
    if !Path::new("/proc/thread-self/children").exists() {
        return Box::new(descendants(keeper).into_iter());
    }
    let (mut found, mut unvisited) = (BTreeSet::new(), Vec::new());
    let mut parents = vec![keeper.as_raw()];
    Box::new(std::iter::from_fn(move || {
        while unvisited.is_empty() {
            unvisited = tree::children_of(parents.pop()?);
            unvisited.retain(|&child| found.insert(child));
            parents.extend(&unvisited);
        }
        unvisited.pop().map(Pid::from_raw)
    }))
}

/// Has the kernel stop a fork bomb that starves the sampler. This limit is on all the threads of
/// the agent's user, so it leaves room for every thread that the host has now. Root is exempt.
pub fn limit_users_threads(agent: Pid, more: u64) -> io::Result<()> {
    let load = read_lossy("/proc/loadavg")?;
    let on_host = load.split(['/', ' ']).nth(THREADS_IN_LOAD).and_then(|it| it.parse::<u64>().ok());
    let wanted = on_host.ok_or(io::ErrorKind::InvalidData)?.saturating_add(more);
    let lower = |old: Option<u64>| Some(old.map_or(wanted, |old| old.min(wanted)));
    let Rlimit { current, maximum } = getrlimit(Resource::Nproc);
    let limit = Rlimit { current: lower(current), maximum: lower(maximum) };
    prlimit(rustix::process::Pid::from_raw(agent.as_raw()), Resource::Nproc, limit)?;
    Ok(())
}

pub fn cpu_time(tree: &[Process]) -> Duration {
    let per_second = sysconf(SysconfVar::CLK_TCK).ok().flatten().unwrap_or(TICKS_PER_SECOND);
    let ticks: u64 = tree.iter().map(|process| process.ticks).sum();
    Duration::from_millis(ticks * 1000 / per_second as u64)
}
