//! Settings and scripts that a repository may track. Git may switch them between the versions that
//! were there at launch, so nothing that the run invented stands in them.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};

use nix::errno::Errno;

use super::files::{self, Kind};
use super::history::Version;
use super::{Checker, Judged, Program, refuse};
use crate::contract::checked::Role;
use crate::contract::path::covers;

const MAX_REMEMBERED_BYTES: usize = 64 << 20;
pub const ONLY_GIT: &str =
    "only git may change it, and only to a version that its repository held at launch";

pub const NO_SUCH_VERSION: &str = "its repository held no such version of it at launch";

pub enum Match {
    Whole,
    /// More may be about to be written.
    Start,
}

/// What the files held before they were replaced or removed. It need not have been committed: a stash is not.
#[derive(Default)]
pub struct Earlier {
    /// Oldest first, each with whether it was a link.
    versions: HashMap<PathBuf, Vec<(bool, Vec<u8>)>>,
    bytes: usize,
}

impl Earlier {
    pub fn remember(&mut self, path: &Path) -> io::Result<()> {
        let version = match files::kind(path)? {
            Some(Kind::File) => (false, files::read(path)?),
            Some(Kind::Link) => (true, files::read_link(path)?),
            _ => return Ok(()),
        };
        let cost = path.as_os_str().len() + version.1.len();
        let versions = self.versions.entry(path.to_owned()).or_default();
        if let Some(known) = versions.iter().position(|known| *known == version) {
            versions.remove(known);
        } else if self.bytes + cost > MAX_REMEMBERED_BYTES {
            return Err(Errno::EDQUOT.into());
        } else {
            self.bytes += cost;
        }
        versions.push(version);
        Ok(())
    }

    pub fn lay_in(&self, dir: &Path) -> bool {
        self.versions.keys().any(|path| covers(dir, path))
    }

    /// What a file at `path` held last.
    pub fn latest(&self, path: &Path) -> Option<Vec<u8>> {
        let (is_link, content) = self.versions.get(path)?.last()?;
        if *is_link { None } else { Some(content.clone()) }
    }
}

impl Checker {
    /// Whether these are the settings of a repository that the run cloned. No check can tell a clone
    /// from a repository that the run made up, so they are no more to be trusted than a stranger's.
    pub(super) fn is_in_clone(&self, path: &Path, role: &Role) -> bool {
        let is_listed = self.contract.checks.paths.iter().any(|listed| covers(listed, path));
        let Role::Settings { holder, .. } = role else { return false };
        let around = self.checkouts.around(path);
        !is_listed && around.is_some_and(|(dir, checkout)| checkout.is_clone && covers(dir, holder))
    }

    /// Whether any program may remove it. A nested checkout, and a directory that the run made, can
    /// be removed whole.
    pub(super) fn is_disposable(&self, path: &Path, role: &Role) -> bool {
        let is_nested = |(dir, _)| covers(&self.workspace, dir) && dir != self.workspace;
        self.checkouts.around(path).is_some_and(is_nested)
            || matches!(role, Role::Settings { holder, .. } if self.checkouts.is_new(holder))
    }

    /// Refuses a write that could not be accepted whatever its content.
    pub(super) fn may_write_freely(
        &mut self,
        program: Program,
        path: &Path,
        role: &Role,
    ) -> Judged<bool> {
        if program == Program::Git && self.is_in_clone(path, role) {
            self.note_written(path, role);
            return Ok(true);
        }
        if program == Program::Git && self.any_version(path, |version| !version.is_link) {
            return Ok(false);
        }
        refuse(path, ONLY_GIT)
    }

    pub(super) fn check_tracked_removal(
        &mut self,
        program: Program,
        path: &Path,
        role: &Role,
    ) -> Judged {
        if self.is_in_clone(path, role) {
            return Ok(());
        }
        let is_dir = files::kind(path)? == Some(Kind::Directory);
        if self.is_disposable(path, role) {
            // If it is too large to remember, it only cannot be put back.
            let _ = self.earlier.remember(path);
            return Ok(());
        }
        let is_allowed = program == Program::Git && (is_dir || self.checkouts.held(path, |_| true));
        if !is_allowed {
            return refuse(path, "only git may remove it, and only if its repository tracks it");
        }
        if !is_dir {
            self.earlier.remember(path)?;
            self.note_written(path, role);
        }
        Ok(())
    }

    pub(super) fn check_version(
        &mut self,
        path: &Path,
        is_link: bool,
        content: &[u8],
    ) -> Judged<Match> {
        // Git may change the line endings as it checks a file out.
        let unix =
            |bytes: &[u8]| crate::text::replace(bytes, b"\r\n", b"\n").unwrap_or(bytes.to_vec());
        let content = if is_link { content.to_vec() } else { unix(content) };
        let start = content.strip_suffix(b"\r").unwrap_or(&content);
        let mut is_start = false;
        let is_whole = self.any_version(path, |version| {
            let known = if is_link { version.content.to_vec() } else { unix(version.content) };
            is_start |= !version.is_link && known.starts_with(start);
            version.is_link == is_link && known == content
        });
        match (is_whole, is_start) {
            (true, _) => Ok(Match::Whole),
            (false, true) if !is_link => Ok(Match::Start),
            _ => refuse(path, NO_SUCH_VERSION),
        }
    }

    fn any_version(&mut self, path: &Path, mut accept: impl FnMut(Version) -> bool) -> bool {
        let mut earlier = self.earlier.versions.get(path).into_iter().flatten();
        earlier.any(|(is_link, content)| accept(Version { is_link: *is_link, content }))
            || self.checkouts.held(path, accept)
    }
}
