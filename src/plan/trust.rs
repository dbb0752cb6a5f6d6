//! Decides which paths stockade may follow on its own initiative.
//! One run must not widen the next, so nothing that an agent could have written is followed.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use tracing::debug;

use super::host::Host;
use crate::contract::Contract;
use crate::contract::path::{covers, resolve};

pub struct Trust<'a> {
    pub host: &'a Host,
    pub workspace: &'a Path,
    /// What this run or an earlier one in the workspace can write.
    writable: Vec<PathBuf>,
}

impl<'a> Trust<'a> {
    pub fn new(host: &'a Host, workspace: &'a Path, contract: &Contract) -> Self {
        let mut trust = Self::of_this_run(host, workspace, contract);
        if !covers(workspace, &host.home) {
            trust.writable.push(workspace.to_owned());
        }
        trust
    }

    /// Trusts the parts of the workspace that this run cannot write, for files that the user named.
    pub fn of_this_run(host: &'a Host, workspace: &'a Path, contract: &Contract) -> Self {
        let grants = contract.grants.iter().filter(|grant| grant.writes());
        let writable =
            grants.map(|grant| grant.path.clone()).chain([host.state_dir.clone()]).collect();
        Self { host, workspace, writable }
    }

    pub fn is_writable(&self, path: &Path) -> bool {
        self.writable.iter().any(|area| covers(area, path))
    }

    /// The real location of `path`, unless it is missing or a link that an agent could have
    /// made leads out of its area.
    pub fn follow(&self, path: &Path) -> Option<PathBuf> {
        path.metadata().ok()?;
        let resolved = resolve(path).ok()?;
        let escapes = self.writable.iter().any(|area| resolved.escape_from(area).is_some());
        if escapes || covers(&self.host.state_dir, &resolved.real) {
            debug!(?path, real = ?resolved.real, "not followed: an agent could have made it");
            return None;
        }
        Some(resolved.real)
    }

    /// As [`Self::follow`], for a read grant that nobody asked for by name: never the whole of
    /// HOME or of a folder that programs share.
    pub fn derive(&self, path: &Path) -> Option<PathBuf> {
        self.follow(path).filter(|real| !self.is_shared(real))
    }

    /// The caller's PATH without the directories that an agent could write, for what runs unconfined.
    pub fn safe_search(&self) -> OsString {
        let search = std::env::split_paths(self.host.var("PATH").unwrap_or_default());
        let is_safe = |dir: &PathBuf| {
            dir.is_absolute()
                && !self.is_writable(dir)
                && self.follow(dir).is_some_and(|real| !self.is_writable(&real))
        };
        std::env::join_paths(search.filter(is_safe).chain(["/usr/bin".into()])).unwrap_or_default()
    }

    pub fn is_shared(&self, path: &Path) -> bool {
        let in_home = [".local/share", ".local/state", ".config", ".cache", ".ssh", ".gnupg"];
        in_home.iter().any(|dir| covers(path, &self.host.home.join(dir)))
            || ["/tmp", "/var/tmp", "/var/lib", "/home", "/run"]
                .iter()
                .any(|dir| covers(path, dir.as_ref()))
    }
}
