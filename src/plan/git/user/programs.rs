//! The read grants that let git run the user's hooks and scripts, and none for a file with a secret.

use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::contract::path::covers;
use crate::files::dir;
use crate::input::read_regular;
use crate::plan::git::programs::HOOKS;
use crate::plan::toolchains::Toolchains;
use crate::plan::tools::secrets;
use crate::plan::trust::{Trust, holds_credentials};

/// Of files and directories, for one setting.
const MAX_ENTRIES: usize = 512;
/// Files that hold credentials, and whose names do not say so.
const CREDENTIAL_FILES: &[&str] =
    &[".env", ".gitconfig", ".netrc", ".npmrc", ".pgpass", ".pypirc", "hosts.yml"];

/// Whether the regular file `real` may hold a key or a token.
pub fn is_secret_file(real: &Path, home: &Path) -> bool {
    let name = real.file_name().unwrap_or_default().to_string_lossy();
    // A script may be named for what it looks for, as `check-secrets` is.
    let is_program = real.metadata().is_ok_and(|found| found.permissions().mode() & 0o111 != 0);
    let shows_secret = |text: String| !text.contains('\0') && secrets::is_in_file(&text);
    holds_credentials(real, home)
        || CREDENTIAL_FILES.contains(&&*name)
        || real.ends_with("git/config")
        || !is_program && secrets::is_secret_name(&name)
        || read_regular(real).is_none_or(shows_secret)
}

pub struct Opening<'a> {
    trust: &'a Trust<'a>,
    is_readable: &'a dyn Fn(&Path) -> bool,
    seen: BTreeSet<PathBuf>,
    pub reads: BTreeSet<PathBuf>,
    /// What stays unreadable.
    pub shut: Vec<PathBuf>,
}

impl<'a> Opening<'a> {
    /// For a program, or for a directory of them with all that its links lead to.
    pub fn of(path: &Path, trust: &'a Trust, is_readable: &'a dyn Fn(&Path) -> bool) -> Self {
        let (seen, reads) = (BTreeSet::new(), BTreeSet::new());
        let mut opening = Self { trust, is_readable, seen, reads, shut: Vec::new() };
        if trust.follow(path).is_some_and(|real| trust.is_shared(&real)) {
            for hook in HOOKS.iter().map(|name| path.join(name)).filter(|hook| hook.is_file()) {
                opening.open(&hook);
            }
        } else {
            opening.open(path);
        }
        opening
    }

    /// Returns whether a grant of the directory that holds `path` would show nothing more.
    fn open(&mut self, path: &Path) -> bool {
        if !path.exists() {
            return true;
        }
        // A grant of a directory does not reach what a link in it leads to.
        let is_link = path.is_symlink();
        let home = &self.trust.host.home;
        let real = self.trust.derive(path).filter(|real| {
            !holds_credentials(real, home) && !covers(real, &self.trust.host.state_dir)
        });
        let Some(real) = real.filter(|_| self.seen.len() < MAX_ENTRIES) else {
            self.shut.push(path.into());
            return is_link;
        };
        if self.trust.is_writable(&real) {
            // An agent may have chosen what is in it, so that leads nowhere.
            if !(self.is_readable)(&real) {
                self.shut.push(path.into());
            }
            return is_link;
        }
        if !self.seen.insert(real.clone()) {
            return is_link || self.reads.contains(&real);
        }
        let is_whole = if real.is_dir() { self.open_entries(&real) } else { self.open_file(&real) };
        if is_whole {
            self.reads.retain(|inner| !inner.starts_with(&real));
            self.reads.insert(real);
        }
        is_whole || is_link
    }

    fn open_entries(&mut self, dir: &Path) -> bool {
        let mut is_whole = true;
        for entry in dir::entries(dir).take(MAX_ENTRIES + 1) {
            // The config of a clone may hold a token, and no hook needs it.
            is_whole &= entry.file_name() != ".git" && self.open(&entry.path());
        }
        is_whole && self.seen.len() < MAX_ENTRIES && dir.read_dir().is_ok()
    }

    fn open_file(&mut self, file: &Path) -> bool {
        if !(self.is_readable)(file) && is_secret_file(file, &self.trust.host.home) {
            self.shut.push(file.into());
            return false;
        }
        let mut toolchains = Toolchains::none(self.trust);
        toolchains.interpreter(file);
        self.reads.extend(toolchains.reads);
        true
    }
}
