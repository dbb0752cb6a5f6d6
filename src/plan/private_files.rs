//! Keeps from a root agent the files in the system directories that not every user may read.
//! The agent has no capabilities, but it owns whatever root owns.
//!
//! A Landlock rule covers a whole tree and has no exceptions. So these files have to be found, and
//! each directory above one is granted entry by entry. `policies/base.toml` says where to look.

use std::ffi::OsStr;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::unistd::{getegid, geteuid, getgroups};
use stockade_keeper::rules::{self, Permit, Rules};
use tracing::debug;

use super::base::DEFAULTS;
use crate::contract::path::covers;
use crate::contract::{Contract, Grant};
use crate::files::dir;
use crate::parallel;

/// A directory's content is reached by searching it, and a file's by reading it.
const OTHERS_SEARCH: u32 = 0o001;
const OTHERS_READ: u32 = 0o004;
/// How far the group's and the owner's bits lie from those of the others.
const GROUP_SHIFT: u32 = 3;
const OWNER_SHIFT: u32 = 6;

/// How far to look beneath a directory.
#[derive(Clone, Copy, PartialEq)]
enum Depth {
    Whole,
    Levels(usize),
}

impl Depth {
    fn beneath(self, name: &OsStr) -> Self {
        let is_among = |names: &[String]| names.iter().any(|known| name == known.as_str());
        match self {
            Self::Whole => Self::Whole,
            _ if is_among(&DEFAULTS.as_root.settings) => Self::Whole,
            _ if is_among(&DEFAULTS.as_root.programs) => Self::Levels(0),
            Self::Levels(levels) => Self::Levels(levels.saturating_sub(1)),
        }
    }
}

struct Search<'a> {
    /// The agent's groups.
    groups: Vec<u32>,
    system: Vec<&'a Grant>,
    /// What the run may read whoever owns it, such as a workspace in /opt.
    granted: Vec<&'a Grant>,
}

/// Fills in `contract.withheld`. `gid` is the agent's only group, if it does not have the caller's.
pub fn withhold(contract: &mut Contract, gid: Option<u32>) {
    let groups = match gid {
        Some(gid) => vec![gid],
        None => getgroups().into_iter().flatten().chain([getegid()]).map(u32::from).collect(),
    };
    let (system, granted) = contract.grants.iter().partition(|grant| grant.is_system_read());
    let search = Search { groups, system, granted };
    let whole = || DEFAULTS.as_root.search_whole.iter().map(|place| (place, Depth::Whole));
    let partly = DEFAULTS.as_root.search.iter().map(|(place, n)| (place, Depth::Levels(*n)));
    let (mut found, more) = parallel::both(|| search.beneath(whole()), || search.beneath(partly));
    found.extend(more);
    found.extend(DEFAULTS.as_root.withhold.iter().filter(|path| path.exists()).cloned());
    found.sort();
    found.dedup_by(|later, first| covers(first, later));
    debug!(paths = ?found, "withheld from root: not every user may read them");
    contract.withheld = found;
}

impl Search<'_> {
    fn beneath<'a>(&self, places: impl Iterator<Item = (&'a PathBuf, Depth)>) -> Vec<PathBuf> {
        let mut found = Vec::new();
        for (place, depth) in places {
            if let Ok(place) = place.canonicalize()
                && let Ok(metadata) = place.metadata()
            {
                self.visit(&place, &metadata, depth, &mut found);
            }
        }
        found
    }

    fn visit(&self, path: &Path, metadata: &Metadata, depth: Depth, found: &mut Vec<PathBuf>) {
        if self.is_roots_alone(metadata) {
            if self.is_searched(path) {
                found.push(path.to_owned());
            }
        } else if metadata.is_dir() && depth != Depth::Levels(0) && self.is_searched(path) {
            for entry in dir::entries(path) {
                // A link is judged by its target.
                if entry.file_type().is_ok_and(|kind| !kind.is_symlink())
                    && let Ok(metadata) = entry.metadata()
                {
                    self.visit(&entry.path(), &metadata, depth.beneath(&entry.file_name()), found);
                }
            }
        }
    }

    /// The real HOME and the state directory have been cut out of the system's grants.
    fn is_searched(&self, path: &Path) -> bool {
        self.system.iter().any(|grant| grant.overlaps(path))
            && !self.granted.iter().any(|grant| grant.covers(path))
    }

    /// What file permissions keep from the agent anyway needs no rule.
    fn is_roots_alone(&self, file: &Metadata) -> bool {
        let permits = |shift: u32| file.mode() & (needed_bit(file) << shift) != 0;
        let agent_may = if file.uid() == 0 {
            permits(OWNER_SHIFT)
        } else {
            self.groups.contains(&file.gid()) && permits(GROUP_SHIFT)
        };
        agent_may && !permits(0)
    }
}

fn needed_bit(file: &Metadata) -> u32 {
    if file.is_dir() { OTHERS_SEARCH } else { OTHERS_READ }
}

/// Whether a system directory's grant may leave `path` out, so that it needs a grant of its own.
pub fn may_be_withheld(path: &Path) -> bool {
    let is_private =
        |part: &Path| part.metadata().is_ok_and(|file| file.mode() & needed_bit(&file) == 0);
    geteuid().is_root() && path.ancestors().any(is_private)
}

/// The rules that the keeper gets: the contract's, with what is withheld cut out of them.
pub fn rules_of(contract: &Contract) -> Rules {
    let mut rest = contract.clone();
    let holds_withheld = |grant: &mut Grant| {
        grant.is_system_read() && contract.withheld.iter().any(|path| grant.overlaps(path))
    };
    let split: Vec<_> = rest.grants.extract_if(.., holds_withheld).collect();
    let mut rules = rest.rules();
    for Grant { path, .. } in split {
        if !contract.withholds(&path) {
            rules.listable.push(path.clone());
            grant_around(path, &contract.withheld, &mut rules.grants);
        }
    }
    rules
}

fn grant_around(path: PathBuf, withheld: &[PathBuf], grants: &mut Vec<rules::Grant>) {
    match withheld.iter().find(|inner| covers(&path, inner)) {
        None => grants.push(rules::Grant { path, permit: Permit::Read }),
        Some(inner) if *inner == path => {}
        Some(_) => {
            for entry in dir::entries(&path) {
                if entry.file_type().is_ok_and(|kind| !kind.is_symlink()) {
                    grant_around(entry.path(), withheld, grants);
                }
            }
        }
    }
}
