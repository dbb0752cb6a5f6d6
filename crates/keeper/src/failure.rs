//! Why a launch failed: the step, and the kernel's answer. The supervisor puts it into words.

use std::error::Error;
use std::io;
use std::path::PathBuf;

use nix::errno::Errno;
use serde::{Deserialize, Serialize};

use crate::os_text;

pub type Result<T> = std::result::Result<T, Failure>;

#[derive(Debug, Serialize, Deserialize)]
pub struct Failure {
    pub step: Step,
    pub errno: i32,
}

/// The steps that have a remedy of their own, and the rest.
#[derive(Debug, Serialize, Deserialize)]
pub enum Step {
    /// Opening one of the run's files in the state directory.
    OpenRunFile(#[serde(with = "os_text")] PathBuf),
    EnterWorkspace,
    /// Checking that the session's HOME, temporary directory or cache can be written.
    WriteOwnDirectory(#[serde(with = "os_text")] PathBuf),
    InstallListener,
    ReadAgentMemory,
    Execute,
    /// What could not be done, worded to follow "cannot".
    Other(String),
}

impl From<&str> for Step {
    fn from(what: &str) -> Self {
        Self::Other(what.to_owned())
    }
}

/// Names the step that an error interrupted.
pub trait During<T> {
    fn during(self, step: impl Into<Step>) -> Result<T>;
}

impl<T, E: Error + 'static> During<T> for std::result::Result<T, E> {
    fn during(self, step: impl Into<Step>) -> Result<T> {
        self.map_err(|error| Failure { step: step.into(), errno: errno_in(&error) })
    }
}

/// The errno behind a library's error. One that has none was refused before any system call.
fn errno_in(error: &(dyn Error + 'static)) -> i32 {
    if let Some(errno) = error.downcast_ref::<Errno>() {
        return *errno as i32;
    }
    if let Some(errno) = error.downcast_ref().and_then(io::Error::raw_os_error) {
        return errno;
    }
    error.source().map_or(libc::EINVAL, errno_in)
}
