//! The event model that every format is read into, and that `logs` and `--events` show.

use serde::{Deserialize, Serialize};

use super::receipt::{Denial, Ending, Problem};
use super::usage::Counts;
use crate::session::id::SessionId;

/// The most text that an event holds. The captured file has the rest.
pub const MAX_TEXT: usize = 2000;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Event {
    RunStarted {
        session: SessionId,
        run: u32,
    },
    Message {
        role: String,
        text: String,
    },
    /// When a later record raises a response's counts, a second event holds the increase.
    ModelResponse {
        id: String,
        model: String,
        source: String,
        usage: Counts,
    },
    ToolCall {
        id: String,
        name: String,
        input: String,
    },
    ToolResult {
        id: String,
        is_error: Option<bool>,
        text: String,
    },
    /// The end of a turn, as the CLI recorded it.
    Ending {
        ending: Ending,
    },
    Problem {
        problem: Problem,
    },
    /// Logged at the end of the run, with its final count.
    Denial {
        denial: Denial,
    },
    RunEnded {
        ending: Ending,
    },
}

/// One line of a run's event log.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    pub at: String,
    #[serde(flatten)]
    pub event: Event,
    #[serde(flatten)]
    pub origin: Option<Origin>,
}

/// The record that an event was read from.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Origin {
    /// Relative to the evidence directory.
    pub file: String,
    pub offset: u64,
    pub sub_agent: bool,
}

/// The current time, in UTC with milliseconds.
pub fn now() -> String {
    format!("{:.3}", jiff::Timestamp::now())
}
