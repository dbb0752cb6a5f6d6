//! A cgroup v2 that holds the agent's tree and nothing else, so that the kernel keeps the limits
//! between two samples. The agent cannot write to it: all of `/sys` is read-only in a run.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use nix::unistd::Pid;

use super::delegation::{self, Delegation};
use super::{Measured, max_threads, number_after};
use crate::files::dir;
use crate::plan::Launch;
use crate::plan::budget::Limits;
use crate::plan::enforcement::Mode;
use crate::receipt::resources::{MemorySource, Resource};

const PREFIX: &str = "stockade-run-";
/// The most that the kernel takes for that limit.
const MAX_TASKS: u64 = 1 << 22;
/// The parts of a cgroup's memory that the kernel frees when it has to.
const RECLAIMABLE: [&str; 3] = ["active_file", "inactive_file", "slab_reclaimable"];

pub struct Cgroup {
    path: PathBuf,
    /// The limits that this cgroup holds for the run.
    max_memory: Option<u64>,
    limits_tasks: bool,
    /// Tells later runs that the cgroup is in use.
    _lock: File,
    _delegation: Delegation,
}

impl Cgroup {
    /// Makes one, and moves the agent in. An error says why the run has to do without.
    pub fn around(agent: Pid, keeper: Pid, limits: &Limits, launch: &Launch) -> io::Result<Self> {
        let (mount, own) = delegation::own_cgroup()?;
        let mut grants = launch.contract.grants.iter();
        if launch.enforcement.mode != Mode::Full
            || grants.any(|it| it.writes() && it.overlaps(&mount))
        {
            return Err(io::Error::other("the agent could change a cgroup"));
        }
        let delegation = Delegation::find(&mount, &own, &[Pid::this(), keeper, agent])?;
        remove_abandoned(&delegation.parent);
        let path = delegation.parent.join(format!("{PREFIX}{agent}"));
        fs::create_dir(&path)?;
        let lock = File::open(&path)?;
        lock.try_lock()?;

        let wanted_tasks = max_threads(limits);
        let tasks = wanted_tasks.into_iter().chain(delegation.max_tasks).min();
        let cgroup = Self {
            path,
            max_memory: limits.max_memory_bytes,
            limits_tasks: tasks.is_some() && tasks == wanted_tasks,
            _lock: lock,
            _delegation: delegation,
        };
        if let Some(bytes) = cgroup.max_memory {
            cgroup.write("memory.max", bytes)?;
            // The kernel would otherwise kill one process and leave the rest to carry on.
            cgroup.write("memory.oom.group", 1)?;
            // Swap would let the run go on past the limit. A kernel with no swap has no such file.
            if cgroup.path.join("memory.swap.max").exists() {
                cgroup.write("memory.swap.max", 0)?;
            }
        }
        if let Some(tasks) = tasks {
            cgroup.write("pids.max", tasks.min(MAX_TASKS))?;
        }
        cgroup.write("cgroup.procs", agent)?;
        Ok(cgroup)
    }

    fn write(&self, file: &str, value: impl ToString) -> io::Result<()> {
        fs::write(self.path.join(file), value.to_string())
    }

    fn read(&self, file: &str) -> Option<String> {
        fs::read_to_string(self.path.join(file)).ok()
    }

    /// What the tree holds now, less what the kernel could take back.
    pub fn memory(&self) -> Option<u64> {
        let total = || self.read("memory.current")?.trim().parse::<u64>().ok();
        // The cache may grow or shrink while its size is read.
        let (before, parts, after) = (total()?, self.read("memory.stat")?, total()?);
        let reclaimable = RECLAIMABLE.iter().filter_map(|part| number_after(&parts, part)).sum();
        Some(before.min(after).saturating_sub(reclaimable))
    }

    pub fn cpu_us(&self) -> Option<u64> {
        number_after(&self.read("cpu.stat")?, "usage_usec")
    }

    /// Notes a limit that the kernel has had to enforce.
    pub fn add_breach_to(&self, measured: &mut Measured) {
        let happened =
            |file, event| self.read(file).and_then(|it| number_after(&it, event)) > Some(0);
        if let Some(limit) = self.max_memory
            && happened("memory.events", "oom")
        {
            measured.exceeded.get_or_insert(Resource::Memory);
            measured.peak_memory = Some((limit, MemorySource::Cgroup));
        } else if self.limits_tasks && happened("pids.events", "max") {
            measured.exceeded.get_or_insert(Resource::Processes);
        }
    }

    pub fn kill(&self) -> io::Result<()> {
        self.write("cgroup.kill", 1)
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        if let Err(error) = fs::remove_dir(&self.path) {
            tracing::debug!(path = ?self.path, %error, "the cgroup is left for a later run to remove");
        }
    }
}

/// A supervisor that was killed leaves an empty cgroup. The kernel removes none that has a process.
fn remove_abandoned(parent: &Path) {
    for entry in dir::entries(parent) {
        if entry.file_name().to_string_lossy().starts_with(PREFIX)
            && File::open(entry.path()).is_ok_and(|cgroup| cgroup.try_lock().is_ok())
        {
            let _ = fs::remove_dir(entry.path());
        }
    }
}
