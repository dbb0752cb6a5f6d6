//! Limits on what a run may use, and whether they can be held.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::harness::glob;
use crate::os_text;

/// No program runs in less, so a smaller size lacks its unit.
const MIN_MEMORY: u64 = 1 << 20;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Limits {
    pub max_tokens: Option<u64>,
    pub max_cost_usd: Option<f64>,
    /// The served model must match one of these, if there are any.
    pub require_model: Vec<String>,
    #[serde(with = "os_text")]
    pub prices: Option<PathBuf>,
    pub max_memory_bytes: Option<u64>,
    pub max_processes: Option<u64>,
    /// It lasts only as long as its batch.
    #[serde(skip)]
    pub shared: Option<Shared>,
}

/// A budget for all the runs of a batch.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Shared {
    /// Holds what they have spent.
    #[serde(with = "os_text")]
    pub file: PathBuf,
    pub max_tokens: Option<u64>,
    pub max_cost_usd: Option<f64>,
    /// For the runs that name none.
    #[serde(with = "os_text")]
    pub prices: Option<PathBuf>,
}

impl Limits {
    pub fn layer(&mut self, over: Self) {
        self.max_tokens = over.max_tokens.or(self.max_tokens);
        self.max_cost_usd = over.max_cost_usd.or(self.max_cost_usd);
        self.prices = over.prices.or(self.prices.take());
        self.max_memory_bytes = over.max_memory_bytes.or(self.max_memory_bytes);
        self.max_processes = over.max_processes.or(self.max_processes);
        if !over.require_model.is_empty() {
            self.require_model = over.require_model;
        }
        // One run's limits can be no higher than those of all.
        if let Some(shared) = over.shared {
            self.max_tokens = self.max_tokens.into_iter().chain(shared.max_tokens).min();
            let costs = self.max_cost_usd.into_iter().chain(shared.max_cost_usd);
            self.max_cost_usd = costs.reduce(f64::min);
            self.prices = self.prices.take().or(shared.prices.clone());
            self.shared = Some(shared);
        }
    }

    pub fn bounds_resources(&self) -> bool {
        self.max_memory_bytes.is_some() || self.max_processes.is_some()
    }

    /// Whether there is any on the model's use.
    pub fn any(&self) -> bool {
        self.max_tokens.is_some() || self.max_cost_usd.is_some() || !self.require_model.is_empty()
    }

    /// The key of a limit whose value makes no sense, and what it should be.
    pub fn fault(&self) -> Option<(&'static str, &'static str)> {
        let is_glob = |glob: &String| !glob.trim().is_empty() && !glob.contains(['?', '{', ',']);
        if self.max_tokens == Some(0) {
            Some(("max_tokens", "a positive number of tokens"))
        } else if self.max_cost_usd.is_some_and(|usd| !usd.is_finite() || usd <= 0.0) {
            Some(("max_cost", "a positive number of dollars"))
        } else if self.max_memory_bytes.is_some_and(|bytes| bytes < MIN_MEMORY) {
            Some(("max_memory", "a size of at least 1M, with its unit, such as 500M or 4G"))
        } else if self.max_processes == Some(0) {
            Some(("max_processes", "a positive number of processes"))
        } else if !self.require_model.iter().all(is_glob) {
            Some(("require_model", "one model's name, in which `*` stands for any text"))
        } else {
            None
        }
    }

    pub fn admits_model(&self, name: &str) -> bool {
        // In a model's name a slash is an ordinary character.
        let flat = |text: &str| text.replace('/', "\n");
        let matches = |glob: &String| glob::matches(&flat(glob), Path::new(&flat(name)), None);
        self.require_model.is_empty() || self.require_model.iter().any(matches)
    }
}
