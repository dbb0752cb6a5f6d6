//! How a job went, as the summary gives it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::receipt::usage::Usage;
use crate::receipt::{Ending, EndingKind, Receipt};
use crate::service::worktree::Report;
use crate::session::id::SessionId;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Outcome {
    pub id: String,
    pub line: usize,
    /// It had finished in an earlier run of the batch.
    pub skipped: bool,
    /// Why the result of an earlier run no longer stood.
    pub stale: Option<String>,
    pub session: Option<SessionId>,
    pub run: Option<u32>,
    pub workspace: Option<String>,
    pub stdout: Option<String>,
    pub bundle: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub exit_code: Option<u8>,
    pub ending: Option<Ending>,
    /// The agent's final answer.
    pub result: Option<String>,
    pub usage: Option<Usage>,
    pub cost_usd: Option<f64>,
    #[serde(flatten)]
    pub report: Report,
    /// Why stockade refused the job, or failed it.
    pub error: Option<Error>,
}

impl Outcome {
    pub fn succeeded(&self) -> bool {
        self.exit_code == Some(0)
            && self.error.is_none()
            && self
                .ending
                .as_ref()
                .is_some_and(|it| matches!(it.kind, EndingKind::Completed | EndingKind::Unknown))
    }

    pub fn is_started(&self) -> bool {
        self.session.is_some() || self.error.is_some()
    }

    pub(super) fn is_finished(&self) -> bool {
        self.ending
            .as_ref()
            .is_some_and(|it| !matches!(it.kind, EndingKind::Interrupted | EndingKind::Killed))
    }

    pub(super) fn take(&mut self, receipt: &Receipt, exit_code: Option<u8>) {
        (self.exit_code, self.ending) = (exit_code, Some(receipt.ending.clone()));
        (self.usage, self.cost_usd) = (receipt.figures.usage, receipt.figures.cost_usd);
        self.result.clone_from(&receipt.result);
        self.labels.clone_from(&receipt.labels);
        self.workspace = Some(receipt.workspace.display().to_string());
    }
}
