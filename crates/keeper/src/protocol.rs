//! What the supervisor and the keeper say to each other: JSON Lines on a socket pair.

use std::io::{self, BufRead, Write};
use std::path::PathBuf;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::os_text;
use crate::plan::Launch;
use crate::receipt::Exit;

/// How long a tree that is told to end has before it is killed.
pub const GRACE: Duration = Duration::from_secs(3);

/// The keeper's `argv[0]` and process name. It lacks "stockade" on purpose, so that killing
/// stockade by name leaves the keeper to clean up.
pub const KEEPER: &std::ffi::CStr = c"agent-keeper";

#[derive(Serialize, Deserialize)]
pub struct Assignment {
    pub launch: Launch,
    #[serde(with = "os_text")]
    pub stop_fifo: PathBuf,
    #[serde(with = "os_text")]
    pub journal: PathBuf,
}

/// Follows the assignment once the run is on record. Until then the command is not executed.
#[derive(Serialize, Deserialize)]
pub struct Go;

#[derive(Serialize, Deserialize)]
pub enum Order {
    End(Cause),
    /// Pass this signal to the agent.
    Signal(i32),
}

#[derive(Serialize, Deserialize)]
pub enum Report {
    Warning(String),
    Started(i32),
    Failed(Error),
    /// The agent was stopped by this signal.
    Stopped(i32),
    Ended(Outcome),
}

/// Why a tree was ended, other than by the agent's exit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Timeout,
    IdleTimeout,
    NoSession,
    Budget,
    Signal(i32),
    Stop,
    SupervisorLost,
    KeeperLost,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outcome {
    pub exit: Exit,
    pub cause: Option<Cause>,
    pub processes_ended: Option<u64>,
    pub at: String,
}

pub fn send(mut to: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    to.write_all(&line)
}

pub fn receive<T: DeserializeOwned>(from: &mut impl BufRead) -> io::Result<T> {
    let mut line = Vec::new();
    from.read_until(b'\n', &mut line)?;
    Ok(serde_json::from_slice(&line)?)
}
