//! What a run's processes used. `docs/limits.md` says how each figure is measured.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What the agent and all that it started used, without stockade's own processes. Each figure is a
/// lower bound, and `null` if stockade was killed before it could be taken.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Resources {
    pub peak_memory_bytes: Option<u64>,
    /// Which measure `peak_memory_bytes` is.
    pub memory_source: Option<MemorySource>,
    /// The most processes in one sample, and at least 1. Threads do not count.
    pub peak_processes: Option<u64>,
    /// User and system time.
    pub cpu_seconds: Option<f64>,
    /// How many times the whole tree was looked at.
    pub samples: u64,
    pub max_memory_bytes: Option<u64>,
    pub max_processes: Option<u64>,
    /// The limit that was passed, if one was.
    pub exceeded: Option<Resource>,
}

/// The most that the run's `cgroup` held, less its file cache; the most that its `processes` held
/// together in one sample; or the resident memory of its `largest_process`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum MemorySource {
    Cgroup,
    Processes,
    LargestProcess,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Resource {
    Memory,
    Processes,
}
