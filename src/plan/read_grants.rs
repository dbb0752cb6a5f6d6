//! Which read grants to propose for the reads that a run was refused. The agent chose those paths,
//! and people accept what is proposed, so nothing that may hold a secret is ever among them.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use super::explain::can_be_named;
use super::host::Host;
use super::login_files;
use super::referred::private::{Private, has_secret_name};
use super::tools::secrets::is_secret_name;
use super::trust::{Trust, holds_credentials};
use crate::contract::Contract;
use crate::contract::path::covers;
use crate::files::dir;
use crate::harness::Harness;

/// What lies here is the host's or another program's, and no project's data.
const LIVE: [&str; 5] = ["/dev", "/proc", "/run", "/sys", "/var/run"];
/// Relative to HOME. These keep passwords in databases whose names do not show it.
const BROWSERS: [&str; 6] = [
    ".config/BraveSoftware",
    ".config/chromium",
    ".config/google-chrome",
    ".config/microsoft-edge",
    ".mozilla",
    ".thunderbird",
];
/// A directory stands for its entries if at least this many of them were wanted,
const FEW: usize = 3;
/// and they are one in this many of all that it has,
const SHARE: usize = 4;
/// or if this many were wanted, whatever else it has.
const MANY: usize = 10;
/// A directory with more entries than this, at any depth, takes too long to search for secrets.
const MAX_ENTRIES: usize = 20_000;

pub struct ReadGrants<'a> {
    contract: &'a Contract,
    trust: Trust<'a>,
    private: Private<'a>,
    /// Whether a file may hold a secret, for those that have been looked at.
    secrets: RefCell<HashMap<PathBuf, bool>>,
}

impl<'a> ReadGrants<'a> {
    pub fn new(
        contract: &'a Contract,
        harness: Option<&Harness>,
        workspace: &'a Path,
        host: &'a Host,
    ) -> Self {
        let mut places: Vec<_> = login_files::real_files(harness, host).into_iter().collect();
        places.extend(LIVE.map(PathBuf::from));
        places.extend(BROWSERS.map(|place| host.home.join(place)));
        places.extend(contract.hidden.iter().map(|rule| rule.path.clone()));
        places.extend(contract.withheld.iter().cloned());
        Self {
            contract,
            trust: Trust::new(host, workspace, contract),
            private: Private::of_host(host, places),
            secrets: RefCell::default(),
        }
    }

    /// Grants for as many of the `refused` paths as may have one. None lies inside another.
    pub fn covering<'p>(&self, refused: impl Iterator<Item = &'p Path>) -> Vec<PathBuf> {
        let mut grants: BTreeSet<_> = refused.filter(|path| self.may_propose(path)).collect();
        // For each directory, its entries that are wanted or lead to something that is.
        let mut wanted: BTreeMap<&Path, BTreeSet<&Path>> = BTreeMap::new();
        for entry in grants.iter().flat_map(|path| path.ancestors()) {
            if let Some(dir) = entry.parent() {
                wanted.entry(dir).or_default().insert(entry);
            }
        }
        for (dir, entries) in wanted {
            let count = entries.len();
            let is_much = || count >= MANY || count * SHARE >= dir::entries(dir).count();
            if count >= FEW && is_much() && self.may_propose(dir) {
                grants.insert(dir);
            }
        }
        let is_nested = |path: &Path| path.ancestors().skip(1).any(|dir| grants.contains(dir));
        grants.iter().filter(|path| !is_nested(path)).map(|path| path.to_path_buf()).collect()
    }

    pub fn may_propose(&self, path: &Path) -> bool {
        let (host, workspace) = (self.trust.host, self.trust.workspace);
        // Many tools list each directory above the workspace, and do without if they cannot.
        let is_too_wide =
            covers(path, &host.home) || covers(path, workspace) || self.trust.is_shared(path);
        can_be_named(path)
            && path.canonicalize().is_ok_and(|real| real == path)
            && !is_too_wide
            && self.contract.hiding_of(path).is_none()
            && !self.private.overlaps(path)
            && !holds_credentials(path, &host.home)
            && !self.lies_among_secrets(path)
            && !self.may_hold_secret(path)
    }

    /// As `~/.config/tool/tokens/work` does. The directories that lead to the workspace say nothing.
    fn lies_among_secrets(&self, path: &Path) -> bool {
        let (home, workspace) = (&self.trust.host.home, self.trust.workspace);
        let own = path.ancestors().take_while(|dir| !covers(dir, home) && !covers(dir, workspace));
        let mut names = own.filter(|dir| dir.is_dir()).filter_map(Path::file_name);
        names.any(|name| is_secret_name(&name.to_string_lossy()))
    }

    fn may_hold_secret(&self, path: &Path) -> bool {
        WalkDir::new(path).into_iter().enumerate().any(|(count, entry)| match entry {
            Ok(_) if count >= MAX_ENTRIES => true,
            Ok(entry) if entry.file_type().is_dir() => has_secret_name(entry.path()),
            Ok(entry) => entry.file_type().is_file() && self.is_secret(entry.path()),
            Err(_) => true,
        })
    }

    fn is_secret(&self, file: &Path) -> bool {
        let name = file.file_name().and_then(OsStr::to_str).unwrap_or_default();
        let judge = || {
            // People type passwords at prompts, which keep them.
            name.ends_with("_history") || self.private.holds_secret(file, false)
        };
        *self.secrets.borrow_mut().entry(file.to_owned()).or_insert_with(judge)
    }
}
