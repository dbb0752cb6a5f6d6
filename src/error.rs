//! The one error type: a stable code, what happened, and what to do about it.
//! `docs/usage.md` lists the codes.

use std::fmt::{self, Display};
use std::io;
use std::path::Path;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The kind of an error. Each keeps its meaning in later releases.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    InvalidArguments,
    InvalidPolicy,
    InvalidWriteContract,
    InvalidHarnessContract,
    InvalidPriceFile,
    KeyHelperFailed,
    CommandNotFound,
    CommandNotExecutable,
    EnforcementUnavailable,
    LaunchFailed,
    LimitExceeded,
    HarnessSessionContractMissing,
    HarnessSessionPersistenceDisabled,
    HarnessConformanceMissing,
    NativeSessionIdUnobserved,
    SessionNotFound,
    SessionBusy,
    SessionExecutionIncompatible,
    SessionUnbound,
    Unauthorized,
    ContextQuota,
    PayloadLineTooLong,
    StoreFailure,
    UndoUnavailable,
    UndoConflict,
    UndoIncomplete,
    InvalidBundle,
    SigningFailed,
    GuardUnavailable,
    PatchWithheld,
    PatchUnavailable,
}

impl Code {
    pub fn error(self, message: impl Display, remedy: impl Display) -> Error {
        Error { code: self, message: message.to_string(), remedy: remedy.to_string() }
    }

    pub fn exit_code(self) -> u8 {
        match self {
            Self::CommandNotExecutable => 126,
            Self::CommandNotFound => 127,
            _ => 125,
        }
    }
}

impl Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, thiserror::Error, Serialize, Deserialize, JsonSchema)]
#[error("{code}: {message}")]
pub struct Error {
    pub code: Code,
    /// What happened.
    pub message: String,
    /// What to do about it.
    pub remedy: String,
}

impl Error {
    /// A failure in the state directory.
    pub(crate) fn in_store(action: &str, path: &Path, cause: io::Error) -> Self {
        Code::StoreFailure.error(
            format!("cannot {action} {}: {cause}", path.display()),
            "Check the permissions and free space there, or set STOCKADE_HOME to another directory.",
        )
    }

    /// A failure while setting up or minding the confined processes.
    pub(crate) fn in_step(step: &str, cause: io::Error) -> Self {
        let remedy = "Run `stockade doctor` to see what this host allows.";
        Code::LaunchFailed.error(format!("cannot {step}: {cause}"), remedy)
    }
}

/// Names the step that a system error interrupted.
pub trait Context<T> {
    /// See [`Error::in_store`].
    fn store(self, action: &str, path: &Path) -> Result<T>;
    /// See [`Error::in_step`].
    fn step(self, step: &str) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn store(self, action: &str, path: &Path) -> Result<T> {
        self.map_err(|error| Error::in_store(action, path, error.into()))
    }

    fn step(self, step: &str) -> Result<T> {
        self.map_err(|error| Error::in_step(step, error.into()))
    }
}
