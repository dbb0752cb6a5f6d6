//! The write contract: which locations may be read and written, and the pure decisions about them.
//! Every path here is absolute, with its links resolved.

#[path = "../../crates/keeper/src/rules/paths.rs"]
pub mod decide;
pub mod git_config;
pub mod json;
#[path = "../../crates/keeper/src/rules/links.rs"]
pub mod links;
pub mod path;

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::os_text;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Access {
    Read,
    /// Writable, but only Markdown files may remain.
    Markdown,
    Write,
}

/// Where a rule came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    /// Part of every run.
    Default,
    Session,
    Toolchain,
    Settings,
    Git,
    Policy,
    Contract,
    Flag,
}

impl Source {
    /// Whether the user asked for the rule, so that it must be enforced or refused.
    pub fn is_explicit(self) -> bool {
        matches!(self, Self::Policy | Self::Contract | Self::Flag)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Grant {
    #[serde(with = "os_text")]
    pub path: PathBuf,
    pub access: Access,
    pub source: Source,
}

impl Grant {
    pub fn new(path: impl Into<PathBuf>, access: Access, source: Source) -> Self {
        Self { path: path.into(), access, source }
    }

    pub fn covers(&self, path: &Path) -> bool {
        path::covers(&self.path, path)
    }

    pub fn writes(&self) -> bool {
        self.access != Access::Read
    }
}

/// A path that is never writable, whatever covers it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Protection {
    #[serde(with = "os_text")]
    pub path: PathBuf,
    pub source: Source,
}

/// A question about a path under `source` is answered for the same path under `target`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Alias {
    #[serde(with = "os_text")]
    pub source: PathBuf,
    #[serde(with = "os_text")]
    pub target: PathBuf,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Contract {
    pub grants: Vec<Grant>,
    pub protected: Vec<Protection>,
    pub aliases: Vec<Alias>,
    /// Host unix sockets that the agent may connect to.
    #[serde(with = "os_text")]
    pub sockets: Vec<PathBuf>,
    /// The write grants that were not directories at launch: single files, and paths not yet there.
    #[serde(with = "os_text")]
    pub files: Vec<PathBuf>,
    /// The granted directories that may be removed and made again.
    #[serde(with = "os_text")]
    pub replaceable: Vec<PathBuf>,
    /// Whether one of `files` can only be read through the broker.
    pub traps_reads: bool,
    /// Where the agent's POSIX semaphores are kept.
    #[serde(with = "os_text")]
    pub semaphores: Option<PathBuf>,
}

impl Contract {
    pub fn extend(&mut self, more: Self) {
        self.grants.extend(more.grants);
        self.protected.extend(more.protected);
        self.aliases.extend(more.aliases);
        self.sockets.extend(more.sockets);
    }

    /// The grant that gives the most access to `path`.
    pub fn grant_for(&self, path: &Path) -> Option<&Grant> {
        self.grants.iter().filter(|grant| grant.covers(path)).max_by_key(|grant| grant.access)
    }

    pub fn make_read_only(&mut self) {
        self.grants.iter_mut().for_each(|grant| grant.access = Access::Read);
    }

    /// Keeps only the access that `limit` gives too.
    pub fn narrow(&mut self, limit: &[Grant]) {
        let pairs = self.grants.iter().flat_map(|own| limit.iter().map(move |other| (own, other)));
        let overlaps = pairs.filter_map(|(own, other)| {
            let inner =
                [own, other].into_iter().find(|g| own.covers(&g.path) && other.covers(&g.path))?;
            Some(Grant::new(&inner.path, own.access.min(other.access), Source::Contract))
        });
        self.grants = overlaps.collect();
    }
}
