//! The messages between a run's supervisor and the process that started it.
//! The Rust API may drive a later binary, so they only ever gain fields.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::error::Error;
use crate::os_text;
use crate::plan::budget::Shared;
use crate::session::id::SessionId;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Order {
    pub spec: Map<String, Value>,
    /// Without one, the run gets a new session.
    pub session: Option<SessionId>,
    /// The session's bound contract, which stands in for one in the spec.
    pub binding: Option<String>,
    /// What was said of that contract when it was bound.
    pub warnings: Vec<String>,
    /// As `binding`, and a limit on a contract in the spec.
    pub ceiling: Option<String>,
    /// Files that configure other runs.
    #[serde(with = "os_text")]
    pub protect: Vec<PathBuf>,
    /// One that the run shares with others.
    pub budget: Option<Shared>,
    /// The run sends [`JobEvent::Over`], and makes its receipt after [`request::SEAL`].
    pub waits_before_receipt: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ticket {
    pub session: SessionId,
    pub run: u32,
    #[serde(with = "os_text")]
    pub stdout: PathBuf,
    #[serde(with = "os_text")]
    pub stderr: PathBuf,
    #[serde(with = "os_text")]
    pub events: PathBuf,
    /// Those of the launch. The receipt repeats them.
    #[serde(default)]
    pub warnings: Vec<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobEvent {
    Started(Ticket),
    /// No process of the run is left.
    Over,
    Ended {
        exit_code: u8,
        receipt: Value,
    },
    Failed(Error),
}

/// The bytes that the caller may send while the run lasts. Any other stops the run too.
pub mod request {
    pub const STOP: u8 = 0;
    pub const PAUSE: u8 = 1;
    pub const CONTINUE: u8 = 2;
    pub const SEAL: u8 = 3;
}
