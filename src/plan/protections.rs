//! The protections that nobody asked for: files that would later run outside the sandbox.

use std::fs;
use std::path::{Path, PathBuf};

use super::base::DEFAULTS;
use super::host::Host;
use crate::contract::path::{Base, Resolved, covers, resolve};
use crate::contract::{Contract, Protection, Source};
use crate::files::dir;
use crate::harness::Harness;

/// The files of shells, editors, the CLIs and stockade itself. Git's are added apart.
pub fn add_defaults(
    contract: &mut Contract,
    workspace: &Path,
    harness: Option<&Harness>,
    host: &Host,
) {
    let base = host.base(workspace);
    let own = harness.map_or(&[][..], |harness| &harness.workspace.protect);
    for path in DEFAULTS.harness_protect.iter().chain(&DEFAULTS.protect).chain(own) {
        protect_by_default(contract, base, path.as_ref());
    }
    protect_by_default(contract, base, &host.config_dir);
}

/// Takes the default protections off these paths. One that the user asked for stays.
pub fn lift(contract: &mut Contract, paths: &[PathBuf]) {
    contract.protected.retain(|rule| rule.source.is_explicit() || !paths.contains(&rule.path));
}

/// A protected directory often holds links into the workspace, as hooks do.
pub fn add_link_targets(contract: &mut Contract, base: Base) {
    let dirs = contract.protected.iter().flat_map(|rule| dir::entries(&rule.path));
    let links: Vec<_> =
        dirs.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_symlink())).collect();
    // A link to the workspace itself would otherwise take every write away.
    let leads_inward =
        |link: &PathBuf| resolve(link).is_ok_and(|found| !covers(&found.real, base.workspace));
    for link in links.iter().map(fs::DirEntry::path).filter(leads_inward) {
        protect_by_default(contract, base, &link);
    }
}

/// Protects `path`, and the links that lead to it, without the user having asked.
pub fn protect_by_default(contract: &mut Contract, base: Base, path: &Path) {
    let path = base.absolute(path);
    let paths = resolve(&path).map_or(vec![path], Resolved::locations);
    contract
        .protected
        .extend(paths.into_iter().map(|path| Protection { path, source: Source::Default }));
}
