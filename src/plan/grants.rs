//! Completes the user's contract with what every run needs, and keeps the state directory
//! and the real HOME out of it.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::base::DEFAULTS;
use super::carry::{Carried, How};
use super::host::Host;
use super::paths::RunPaths;
use super::policy::Network;
use super::protections::{default_protections, protect_by_default};
use super::trust::Trust;
use crate::contract::decide::TERMINALS;
use crate::contract::path::{covers, resolve};
use crate::contract::{Access, Contract, Grant, Source};
use crate::error::{Code, Result};
use crate::files::dir;
use crate::harness::Harness;

/// Refuses grants that are unsafe whoever asked for them.
pub fn check(contract: &mut Contract, workspace: &Path, host: &Host) -> Result<()> {
    if covers(workspace, &host.home) {
        // The policy's "the workspace" was written with a project in mind.
        contract.grants.retain(|grant| grant.source != Source::Policy || grant.path != workspace);
        if contract.grant_for(workspace).is_none() {
            let path = workspace.display();
            return Err(Code::InvalidArguments.error(
                format!("the workspace {path} holds your whole HOME"),
                format!(
                    "Run in a project's directory, or grant it by name: `-r {path}` or `-w {path}`."
                ),
            ));
        }
    }
    for grant in &contract.grants {
        let path = grant.path.display();
        let state = &host.state_dir;
        if covers(state, &grant.path) || grant.writes() && grant.covers(state) {
            return Err(Code::InvalidWriteContract.error(
                format!("the grant on {path} reaches the state directory {}", state.display()),
                "Grant less, or set STOCKADE_HOME to a directory outside the grant.",
            ));
        }
        // A resumed session's grants were resolved before its agent ran.
        if resolve(&grant.path).is_ok_and(|now| now.real != grant.path) {
            return Err(Code::InvalidWriteContract.error(
                format!("the grant on {path} now goes through a link"),
                "Remove the link, or resume with another --policy or --contract.",
            ));
        }
    }
    Ok(())
}

pub fn add_defaults(
    contract: &mut Contract,
    workspace: &Path,
    harness: Option<&Harness>,
    paths: &RunPaths,
    network: Network,
    host: &Host,
) {
    let existing = |paths: &[PathBuf]| -> Vec<PathBuf> {
        paths.iter().filter_map(|path| path.canonicalize().ok()).collect()
    };
    let mut system = existing(&DEFAULTS.read);
    system.extend(std::env::current_exe());
    for root in system {
        let parts = if host.home == Path::new("/") { vec![root] } else { around(root, &host.home) };
        contract
            .grants
            .extend(parts.into_iter().map(|path| Grant::new(path, Access::Read, Source::Default)));
    }
    let devices = existing(&DEFAULTS.devices).into_iter().chain([TERMINALS.into()]);
    contract.grants.extend(devices.map(|path| Grant::new(path, Access::Write, Source::Default)));
    // These look host names up, which would be a way out.
    if network == Network::Open {
        contract.sockets.extend(existing(&DEFAULTS.sockets));
    }

    for path in default_protections(harness).chain([host.config_dir.clone()]) {
        protect_by_default(contract, host.base(workspace), &path);
    }

    // Everything so far is kept clear of the state directory; the session's own parts lie in it.
    let grants = std::mem::take(&mut contract.grants).into_iter();
    let split = grants.flat_map(|grant| {
        let parts = around(grant.path, &host.state_dir).into_iter();
        parts.map(move |path| Grant::new(path, grant.access, grant.source))
    });
    contract.grants.extend(split);
    contract.sockets.push(paths.socket());
    contract.semaphores = Some(paths.tmp.clone());
    let own = [&paths.home, &paths.tmp, &paths.cache];
    contract.grants.extend(own.map(|path| Grant::new(path, Access::Write, Source::Session)));
}

/// Grants the CLI's directories in /tmp, but none that another user could have prepared.
pub fn add_fixed_temp_dirs(contract: &mut Contract, harness: &Harness, uid: u32) {
    for name in &harness.fixed_temp_dirs {
        let dir = PathBuf::from(name.replace("{uid}", &uid.to_string()));
        let is_own = match dir.symlink_metadata() {
            Ok(found) => found.is_dir() && found.uid() == uid,
            Err(error) => error.kind() == std::io::ErrorKind::NotFound,
        };
        if is_own && resolve(&dir).is_ok_and(|found| found.real == dir) {
            contract.grants.push(Grant::new(dir, Access::Write, Source::Settings));
        }
    }
}

/// Notes which write grants the broker must be able to make or replace.
pub fn classify(contract: &mut Contract, workspace: &Path) {
    let roots = contract
        .grants
        .iter()
        .filter(|grant| grant.is_brokered() && contract.is_grant_root(&grant.path));
    let (dirs, files): (Vec<_>, Vec<_>) =
        roots.map(|grant| grant.path.clone()).partition(|path| path.is_dir());
    // Landlock's read rule stays with the old inode, unless there is one further up.
    let stays_readable = |path: &PathBuf| {
        let above =
            |grant: &Grant| grant.covers(path) && grant.path != *path && grant.path.is_dir();
        contract.grants.iter().any(above)
    };
    contract.traps_reads = !files.iter().all(stays_readable);
    contract.replaceable = dirs
        .into_iter()
        .filter(|dir| dir != workspace && covers(workspace, dir) && stays_readable(dir))
        .collect();
    contract.files = files;
}

/// Drops repeated rules, and the reads that a wider grant gives anyway.
pub fn simplify(contract: &mut Contract) {
    let key = |grant: &Grant| (grant.path.clone(), std::cmp::Reverse((grant.access, grant.source)));
    contract.grants.sort_by_cached_key(key);
    let mut kept: Vec<Grant> = Vec::new();
    for grant in std::mem::take(&mut contract.grants) {
        let redundant = |wider: &Grant| match grant.access {
            Access::Read => wider.covers(&grant.path),
            _ => wider.path == grant.path,
        };
        if !kept.iter().any(redundant) {
            kept.push(grant);
        }
    }
    contract.grants = kept;
    contract.protected.sort_by(|a, b| (&a.path, b.source).cmp(&(&b.path, a.source)));
    contract.protected.dedup_by(|later, first| later.path == first.path);
}

/// `root` without `hole`: if it covers the hole, the hole's siblings at every level.
fn around(root: PathBuf, hole: &Path) -> Vec<PathBuf> {
    if !covers(&root, hole) {
        return vec![root];
    }
    let levels = hole.ancestors().skip(1).take_while(|dir| covers(&root, dir));
    let entries = levels.flat_map(dir::entries);
    let plain = entries.filter(|entry| entry.file_type().is_ok_and(|kind| !kind.is_symlink()));
    plain.map(|entry| entry.path()).filter(|path| !covers(path, hole)).collect()
}

/// The user's settings that the CLI reads where they are.
pub fn settings_reads<'a>(
    carried: &'a [Carried],
    harness: Option<&Harness>,
    trust: &Trust,
) -> impl Iterator<Item = PathBuf> + use<'a> {
    let links = carried.iter().filter(|file| file.how == How::Link).map(|file| file.from.clone());
    links.chain(harness.map(|harness| instructions(harness, trust)).unwrap_or_default())
}

/// The instruction files in the workspace's ancestors, which the CLI reads too.
fn instructions(harness: &Harness, trust: &Trust) -> Vec<PathBuf> {
    let names = &harness.workspace.instructions;
    let dirs = trust.workspace.ancestors().skip(1);
    let files = dirs.flat_map(|dir| names.iter().map(move |name| dir.join(name)));
    // An ancestor may have been an earlier run's workspace, so a link here is not followed.
    files.filter(|file| file.symlink_metadata().is_ok_and(|found| found.is_file())).collect()
}
