//! Where a run's own files are.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::os_text;

/// In the run's directory.
pub const WRAPPERS: &str = "wrappers";

/// Where a run's own files are, or will be.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunPaths {
    pub session: String,
    #[serde(with = "os_text")]
    pub home: PathBuf,
    #[serde(with = "os_text")]
    pub tmp: PathBuf,
    #[serde(with = "os_text")]
    pub cache: PathBuf,
    /// Holds the CLI's merged settings; the agent can read it and not write it.
    #[serde(with = "os_text")]
    pub settings_file: PathBuf,
    /// The loopback port of the gateway and the egress proxy, or 0 if none is bound.
    #[serde(default)]
    pub port: u16,
}

impl RunPaths {
    /// Where the agent reaches its supervisor: beside its TMPDIR, so that it cannot be replaced.
    pub fn socket(&self) -> PathBuf {
        self.tmp.with_extension("sock")
    }

    /// Holds the scripts that stand in for some tools; the agent can run them and not write them.
    pub fn wrappers(&self) -> PathBuf {
        self.settings_file.with_file_name(WRAPPERS)
    }

    /// Holds a login that only the CLI may read, and the scripts that see to that.
    pub fn shield(&self) -> PathBuf {
        shield_beside(&self.home)
    }
}

pub fn shield_beside(home: &Path) -> PathBuf {
    home.with_file_name("shield")
}
