//! The event model that every format is read into, and that `logs` and `--events` show.

use std::fs::File;
use std::io;
use std::path::Path;

use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::files::lines;
use crate::receipt::usage::Counts;
use crate::receipt::{Denial, Ending, ModelSource, Problem};
use crate::session::id::SessionId;

/// The most text that an event holds. The captured file has the rest.
pub const MAX_TEXT: usize = 2000;
/// How far back a cut goes to fall between two words.
const MAX_WORD: usize = 512;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Event {
    RunStarted {
        #[schemars(with = "String")]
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
        #[schemars(with = "String")]
        source: ModelSource,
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

impl Event {
    /// The text that may be cut, and the id or role that goes with it.
    pub fn text_mut(&mut self) -> Option<(&str, &mut String)> {
        match self {
            Self::Message { role: label, text }
            | Self::ToolCall { id: label, input: text, .. }
            | Self::ToolResult { id: label, text, .. } => Some((label, text)),
            _ => None,
        }
    }
}

/// One line of a run's event log.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct LoggedEvent {
    /// The time that the CLI's record gives, or else when the event was logged.
    pub at: String,
    #[serde(flatten)]
    pub event: Event,
    #[serde(flatten)]
    pub origin: Option<Origin>,
}

/// The record that an event was read from.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Origin {
    /// The captured file that the event was read from, relative to the evidence directory.
    pub file: String,
    /// Where its record starts in that file.
    pub offset: u64,
    /// It is part of a sub-agent's conversation.
    pub sub_agent: bool,
    /// Which conversation it is part of, in a file that holds several.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub thread: Option<String>,
    /// On a call's result, the CLI's id for the sub-agent that the call started.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub delegated_to: Option<String>,
    /// The event holds only the start of its text.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub cut: bool,
}

/// The start of a long text. It ends between words, since redaction would not know half a secret.
pub fn opening(text: &str) -> &str {
    let last_boundary = |limit: usize| (0..=limit).rfind(|&at| text.is_char_boundary(at));
    let end = last_boundary(MAX_TEXT).unwrap_or(0);
    let floor = last_boundary(end.saturating_sub(MAX_WORD)).unwrap_or(0);
    let gap = text[floor..end].rfind(|c: char| c.is_ascii_whitespace() || c == '"');
    &text[..gap.map_or(floor, |at| floor + at + 1)]
}

/// Calls `visit` with each line of a log, which is `None` if it cannot be read.
pub fn each<T: DeserializeOwned>(log: &Path, mut visit: impl FnMut(Option<T>)) -> io::Result<()> {
    lines::each(File::open(log)?, |_, line| {
        if line.is_none_or(|line| !line.is_empty()) {
            visit(line.and_then(|line| serde_json::from_slice(line).ok()));
        }
        true
    })
}
