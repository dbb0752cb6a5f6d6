//! The protections that nobody asked for: files that would later run outside the sandbox.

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
        check(contract, base, path.as_ref());
        contract.checks.settings.push(path.into());
    }
    contract.checks.settings.sort();
    contract.checks.settings.dedup();
    protect_by_default(contract, base, &host.config_dir);
    protect_own_program(contract, workspace);
}

/// The wheel may be installed in the project's virtual environment. A run that replaced the binary
/// there would have its own program started, unconfined, in place of the next run.
fn protect_own_program(contract: &mut Contract, workspace: &Path) {
    let Ok(program) = std::env::current_exe() else { return };
    let granted = contract.grants.iter().any(|grant| grant.writes() && grant.covers(&program));
    // `stockade allow` can open the workspace later.
    if granted || covers(workspace, &program) {
        contract.protected.push(by_default(program));
    }
}

/// The user's config directory, and wherever the links in it and in its folders lead.
pub fn config_places(workspace: &Path, host: &Host) -> Vec<PathBuf> {
    let base = host.base(workspace);
    let mut dirs: Vec<_> = dir::entries(&host.config_dir).map(|entry| entry.path()).collect();
    dirs.push(host.config_dir.clone());
    let mut places = locations(base, &host.config_dir);
    for place in links_in(dirs.iter(), base).iter().flat_map(|link| locations(base, link)) {
        if !places.iter().any(|known| covers(known, &place)) {
            places.push(place);
        }
    }
    places
}

/// Takes the default protections off these paths. One that the user asked for stays.
pub fn lift(contract: &mut Contract, paths: &[PathBuf]) {
    contract.protected.retain(|rule| rule.source.is_explicit() || !paths.contains(&rule.path));
    contract.checks.paths.retain(|path| !paths.contains(path));
    contract.checks.lifted = paths.to_vec();
}

/// Lists the checked paths among the protected. One that is there already stays out of git's reach too.
pub fn list_checked(contract: &mut Contract) {
    let Contract { protected, checks, .. } = contract;
    checks.paths.sort();
    checks.paths.dedup();
    checks.paths.retain(|path| !protected.iter().any(|rule| rule.path == *path));
    protected.extend(checks.paths.iter().cloned().map(by_default));
}

/// A protected directory often holds links into the workspace, as hooks do.
pub fn add_link_targets(contract: &mut Contract, base: Base) {
    for link in links_in(contract.protected.iter().map(|rule| &rule.path), base) {
        protect_by_default(contract, base, &link);
    }
    for link in links_in(contract.checks.paths.iter(), base) {
        check(contract, base, &link);
    }
}

fn links_in<'a>(dirs: impl Iterator<Item = &'a PathBuf>, base: Base) -> Vec<PathBuf> {
    let entries = dirs.flat_map(|dir| dir::entries(dir));
    let links = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_symlink()));
    // A link to the workspace itself would otherwise take every write away.
    let leads_inward =
        |link: &PathBuf| resolve(link).is_ok_and(|found| !covers(&found.real, base.workspace));
    links.map(|link| link.path()).filter(leads_inward).collect()
}

/// Protects `path`, and the links that lead to it, without the user having asked.
pub fn protect_by_default(contract: &mut Contract, base: Base, path: &Path) {
    contract.protected.extend(locations(base, path).into_iter().map(by_default));
}

/// As [`protect_by_default`], but git may write there what the checks accept.
pub fn check(contract: &mut Contract, base: Base, path: &Path) {
    contract.checks.paths.extend(locations(base, path));
}

fn locations(base: Base, path: &Path) -> Vec<PathBuf> {
    let path = base.absolute(path);
    resolve(&path).map_or(vec![path], Resolved::locations)
}

fn by_default(path: PathBuf) -> Protection {
    Protection { path, source: Source::Default }
}
