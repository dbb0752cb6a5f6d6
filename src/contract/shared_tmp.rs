//! Which names a run may make for itself at the top of /tmp and /dev/shm.
//! The supervisor decides the keeper's claims by this, and `explain` answers by it.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use nix::unistd::User;
use serde::{Deserialize, Serialize};
use stockade_keeper::rules::{covers, covers_in_any_case};

use super::Contract;
use crate::harness::glob;
use crate::os_text;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Patterns {
    allowed: Vec<String>,
    trusted: Vec<String>,
    inherited: Vec<String>,
}

static PATTERNS: LazyLock<Patterns> = LazyLock::new(|| {
    toml::from_str(include_str!("../../policies/shared_tmp.toml"))
        .expect("the embedded file is valid")
});

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SharedDir {
    #[serde(with = "os_text")]
    pub path: PathBuf,
    /// Whether it is /dev/shm. What a run leaves there is removed, and not kept.
    pub is_memory: bool,
    /// The agent's user.
    pub uid: u32,
    /// The names that lead to the caller's HOME, config or PATH, which need not exist yet.
    #[serde(with = "os_text")]
    pub reserved: Vec<PathBuf>,
}

impl SharedDir {
    /// The entry of this directory that `path` is, or lies beneath.
    pub fn entry_of<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        path.ancestors().find(|entry| entry.parent() == Some(&self.path))
    }

    fn matches(&self, patterns: &[String], name: &OsStr) -> bool {
        let user = LazyLock::new(|| match User::from_uid(self.uid.into()) {
            Ok(Some(user)) => user.name.to_ascii_lowercase(),
            _ => self.uid.to_string(),
        });
        patterns.iter().any(|pattern| {
            let mut pattern = pattern.replace("{uid}", &self.uid.to_string());
            if pattern.contains("{user}") {
                pattern = pattern.replace("{user}", &user);
            }
            glob::matches(&pattern, name.to_ascii_lowercase().as_ref(), None)
        })
    }
}

impl Contract {
    /// The shared directory that holds `path`, and its entry on the way there.
    /// An entry that leads to a grant is the user's, and does not count.
    pub fn shared_entry_of<'a>(&self, path: &'a Path) -> Option<(&SharedDir, &'a Path)> {
        let found = self.shared_dirs.iter().find_map(|dir| Some((dir, dir.entry_of(path)?)));
        found.filter(|(_, entry)| !self.grants.iter().any(|grant| covers(entry, &grant.path)))
    }

    /// The directory in which the run may make `entry` if that is free, or why it may not.
    pub fn check_shared_entry(&self, entry: &Path) -> Result<&SharedDir, &'static str> {
        const HAS_RULE: &str = "one of the run's rules is about this name";
        let (dir, _) = self.shared_entry_of(entry).filter(|it| it.1 == entry).ok_or(HAS_RULE)?;
        let closed = self.protected.iter().chain(&self.hidden).map(|rule| &rule.path);
        let mut ruled = closed.chain(&self.checks.paths).chain(&self.sockets);
        let name = entry.file_name().unwrap_or_default();
        if ruled.any(|path| covers_in_any_case(entry, path)) {
            Err(HAS_RULE)
        } else if dir.reserved.iter().any(|path| covers_in_any_case(entry, path)) {
            Err("your HOME, config or PATH leads through this name")
        } else if dir.matches(&PATTERNS.allowed, name) {
            Ok(dir)
        } else if dir.matches(&PATTERNS.trusted, name) {
            Err("your other programs trust this name; use $TMPDIR")
        } else if dir.matches(&PATTERNS.inherited, name) {
            Err("tools would apply it to every project beneath; use a directory of its own")
        } else {
            Ok(dir)
        }
    }
}
