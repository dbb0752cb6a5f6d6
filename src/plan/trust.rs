//! Decides which paths stockade may follow on its own initiative.
//! One run must not widen the next, so nothing that an agent could have written is followed.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use tracing::debug;

use super::host::{Host, grant_record, workspace_record};
use crate::contract::Contract;
use crate::contract::path::{Resolved, covers, resolve};
use crate::error::{Code, Result};

pub const SHARED_IN_HOME: [&str; 6] =
    [".local/share", ".local/state", ".config", ".cache", ".ssh", ".gnupg"];
/// Nothing in these directories of HOME is readable merely because a variable or a setting names it.
const CREDENTIALS_IN_HOME: [&str; 7] =
    [".aws", ".azure", ".docker", ".gnupg", ".kube", ".password-store", ".ssh"];

/// These directories of HOME, and where they lead: people link them into their dot files.
fn places_in(home: &Path, names: &[&str]) -> Vec<PathBuf> {
    let named = names.iter().map(|name| home.join(name));
    named.flat_map(|dir| [resolve(&dir).map_or(dir.clone(), |found| found.real), dir]).collect()
}

/// Whether this real path holds or lies in one of the directories that are only for credentials.
pub fn holds_credentials(path: &Path, home: &Path) -> bool {
    places_in(home, &CREDENTIALS_IN_HOME).iter().any(|dir| covers(dir, path) || covers(path, dir))
}

/// Refuses an absolute path that the user named, if an earlier run could have chosen where it leads.
pub fn refuse_planted(path: &Path, option: &str, host: &Host) -> Result<()> {
    let Some(resolved) = resolve(path).ok().filter(|it| !it.links.is_empty()) else {
        return Ok(());
    };
    let trust = Trust::of_this_run(host, path, &Contract::default());
    let Some(link) = trust.planted_link(&resolved) else { return Ok(()) };
    Err(Code::InvalidWriteContract.error(
        format!("{option}: an earlier run could have made the link {}", link.display()),
        format!("If you mean {}, name it directly.", resolved.real.display()),
    ))
}

pub struct Trust<'a> {
    pub host: &'a Host,
    pub workspace: &'a Path,
    /// What this run or an earlier one in the workspace can write.
    writable: Vec<PathBuf>,
    /// Whether a directory has been some run's workspace, for those that were asked about.
    workspaces: RefCell<HashMap<PathBuf, bool>>,
    /// Where the directories of [`SHARED_IN_HOME`] are, by their names and in reality.
    shared: Vec<PathBuf>,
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
        let shared = places_in(&host.home, &SHARED_IN_HOME);
        Self { host, workspace, writable, workspaces: RefCell::default(), shared }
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
        if escapes
            || self.planted_link(&resolved).is_some()
            || covers(&self.host.state_dir, &resolved.real)
        {
            debug!(?path, real = ?resolved.real, "not followed: an agent could have made it");
            return None;
        }
        Some(resolved.real)
    }

    /// A link on the way that leads out of a directory which an agent could once write.
    fn planted_link<'r>(&self, resolved: &'r Resolved) -> Option<&'r PathBuf> {
        let was_writable = |dir: &Path| {
            self.was_workspace(dir)
                || !covers(dir, &self.host.home) && grant_record(&self.host.state_dir, dir).exists()
        };
        resolved.links.iter().find(|link| {
            link.ancestors().skip(1).filter(|dir| !covers(dir, &resolved.real)).any(was_writable)
        })
    }

    /// Whether this real path lies in a directory in which an agent has run before.
    pub fn lies_in_a_workspace(&self, path: &Path) -> bool {
        path.ancestors().any(|dir| self.was_workspace(dir))
    }

    fn was_workspace(&self, dir: &Path) -> bool {
        let is_on_record = || workspace_record(&self.host.state_dir, dir).exists();
        !covers(dir, &self.host.home)
            && *self.workspaces.borrow_mut().entry(dir.to_owned()).or_insert_with(is_on_record)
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

    /// Whether this real path holds or lies among programs' credentials. A program's own dot
    /// directory has them at the top, as `~/.cargo` does.
    pub fn is_private(&self, path: &Path) -> bool {
        let home = &self.host.home;
        let is_dot_entry = path.parent() == Some(home)
            && path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        let overlaps = |dir: &PathBuf| covers(dir, path) || covers(path, dir);
        is_dot_entry
            || holds_credentials(path, home)
            || places_in(home, &[".config"]).iter().any(overlaps)
    }

    pub fn is_shared(&self, path: &Path) -> bool {
        self.shared.iter().any(|dir| covers(path, dir))
            || ["/tmp", "/var/tmp", "/var/lib", "/home", "/run"]
                .iter()
                .any(|dir| covers(path, dir.as_ref()))
    }
}
