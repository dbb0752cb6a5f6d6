//! Completes the user's contract with what every run needs, and keeps the state directory
//! and the real HOME out of it.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tracing::debug;

use super::base::DEFAULTS;
use super::carry::{Carried, How};
use super::host::Host;
use super::paths::RunPaths;
use crate::contract::path::{covers, resolve};
use crate::contract::{Access, Contract, Grant, Source};
use crate::error::{Code, Result};
use crate::files::dir;
use crate::harness::Harness;
use stockade_keeper::rules::TERMINALS;

/// The contract that the user asked for, unless a grant in it is unsafe whoever asks.
pub fn requested(asked: &Contract, workspace: &Path, host: &Host) -> Result<Contract> {
    let mut contract = asked.clone();
    if covers(workspace, &host.home) {
        // The policy's "the workspace" was written with a project in mind.
        let is_standing =
            |source| matches!(source, Source::Policy | Source::Config | Source::Project);
        contract.grants.retain(|grant| !is_standing(grant.source) || grant.path != workspace);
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
    Ok(contract)
}

pub fn add_reads(
    contract: &mut Contract,
    paths: impl IntoIterator<Item = PathBuf>,
    source: Source,
) {
    contract.grants.extend(paths.into_iter().map(|path| Grant::new(path, Access::Read, source)));
}

/// The user's settings that the CLI reads where they are.
pub fn add_settings(
    contract: &mut Contract,
    carried: &[Carried],
    harness: Option<&Harness>,
    workspace: &Path,
) {
    let links = carried.iter().filter(|file| file.how == How::Link);
    add_reads(contract, links.map(|file| file.from.clone()), Source::Settings);
    if let Some(harness) = harness {
        add_reads(contract, instructions(harness, workspace), Source::Settings);
    }
}

/// The system's directories less the real HOME, its devices, and its look-up services.
pub fn add_system(contract: &mut Contract, home: &Path, restricts_network: bool) {
    let existing = |paths: &[PathBuf]| -> Vec<PathBuf> {
        paths.iter().filter_map(|path| path.canonicalize().ok()).collect()
    };
    add_reads(contract, std::env::current_exe().ok(), Source::Toolchain);
    for root in existing(&DEFAULTS.read) {
        let parts = if home == Path::new("/") { vec![root] } else { around(root, home) };
        add_reads(contract, parts, Source::Default);
    }
    let devices = existing(&DEFAULTS.devices).into_iter().chain([TERMINALS.into()]);
    contract.grants.extend(devices.map(Grant::device));
    // These look host names up, which would be a way out.
    if !restricts_network {
        contract.sockets.extend(existing(&DEFAULTS.sockets));
    }
}

/// Replaces each grant that covers `hole` by grants on everything else beneath it.
pub fn cut_out(contract: &mut Contract, hole: &Path) {
    for grant in std::mem::take(&mut contract.grants) {
        for path in around(grant.path, hole) {
            contract.grants.push(Grant { path, ..grant });
        }
    }
}

pub fn add_session(contract: &mut Contract, paths: &RunPaths, has_settings_file: bool) {
    contract.sockets.push(paths.socket());
    contract.semaphores = Some(paths.tmp.clone());
    let own = [&paths.home, &paths.tmp, &paths.cache];
    contract.grants.extend(own.map(|path| Grant::own(path.clone())));
    if has_settings_file {
        add_reads(contract, [paths.settings_file.clone()], Source::Session);
    }
}

/// Grants the CLI's directories in /tmp, but none that another user could have prepared.
pub fn add_fixed_temp_dirs(contract: &mut Contract, harness: Option<&Harness>, uid: u32) {
    let Some(harness) = harness else { return };
    for name in &harness.fixed_temp_dirs {
        let dir = PathBuf::from(name.replace("{uid}", &uid.to_string()));
        let is_own = match dir.symlink_metadata() {
            Ok(found) => found.is_dir() && found.uid() == uid,
            Err(error) => error.kind() == std::io::ErrorKind::NotFound,
        };
        if is_own && resolve(&dir).is_ok_and(|found| found.real == dir) {
            contract.grants.push(Grant::new(dir, Access::Write, Source::Settings));
        } else {
            debug!(?dir, "not granted: it is a link, a file or another user's");
        }
    }
}

/// Notes which write grants the broker must be able to make or replace.
pub fn classify(contract: &mut Contract, workspace: &Path) {
    let mut by_path: HashMap<&Path, Vec<&Grant>> = HashMap::new();
    for grant in &contract.grants {
        by_path.entry(&grant.path).or_default().push(grant);
    }
    // A contract may have thousands of grants, and only these few bear on a path.
    let around = |path: &Path| -> Vec<&Grant> {
        path.ancestors().filter_map(|dir| by_path.get(dir)).flatten().copied().collect()
    };
    let mut rules = contract.rules();
    let is_root = |grant: &&Grant| {
        rules.grants = around(&grant.path).into_iter().map(Grant::for_keeper).collect();
        rules.is_grant_root(&grant.path)
    };
    let roots = contract.grants.iter().filter(|it| it.permit().is_brokered()).filter(is_root);
    let (dirs, files): (Vec<_>, Vec<_>) =
        roots.map(|grant| grant.path.clone()).partition(|path| path.is_dir());
    // Landlock's read rule stays with the old inode, unless there is one further up.
    let stays_readable = |path: &PathBuf| {
        // A directory that leads to a withheld file has no rule, only its entries have.
        let is_split = path.parent().is_some_and(|dir| {
            contract.withholds(dir) || contract.withheld.iter().any(|inner| covers(dir, inner))
        });
        let above = |grant: &Grant| {
            let has_rule = !(is_split && grant.is_system_read());
            has_rule && grant.path != *path && grant.path.is_dir()
        };
        around(path).into_iter().any(above)
    };
    let traps_reads = !files.iter().all(stays_readable);
    contract.replaceable = dirs
        .into_iter()
        .filter(|dir| dir != workspace && covers(workspace, dir) && stays_readable(dir))
        .collect();
    contract.traps_reads = traps_reads;
    contract.files = files;
}

/// Drops repeated rules, and the reads that a wider grant gives anyway.
pub fn simplify(contract: &mut Contract) {
    let key = |grant: &Grant| (grant.path.clone(), std::cmp::Reverse((grant.access, grant.source)));
    contract.grants.sort_by_cached_key(key);
    let mut kept: Vec<Grant> = Vec::new();
    // In this order, the grants that cover a path are a stack.
    let mut around: Vec<Grant> = Vec::new();
    for grant in std::mem::take(&mut contract.grants) {
        around.retain(|wider| wider.covers(&grant.path));
        let meets_withheld = contract.withheld.iter().any(|path| grant.overlaps(path));
        let redundant = |wider: &Grant| match grant.access {
            Access::Read if wider.is_system_read() && meets_withheld => false,
            Access::Read => true,
            _ => wider.path == grant.path,
        };
        if !around.iter().any(redundant) {
            around.push(grant.clone());
            kept.push(grant);
        }
    }
    contract.grants = kept;
    contract.protected.sort_by(|a, b| (&a.path, b.source).cmp(&(&b.path, a.source)));
    contract.protected.dedup_by(|later, first| later.path == first.path);
}

/// `root` without `hole`: if it covers the hole, the hole's siblings at every level.
pub fn around(root: PathBuf, hole: &Path) -> Vec<PathBuf> {
    if !covers(&root, hole) {
        return vec![root];
    }
    let levels = hole.ancestors().skip(1).take_while(|dir| covers(&root, dir));
    let entries = levels.flat_map(dir::entries);
    let plain = entries.filter(|entry| entry.file_type().is_ok_and(|kind| !kind.is_symlink()));
    plain.map(|entry| entry.path()).filter(|path| !covers(path, hole)).collect()
}

/// The instruction files in the workspace's ancestors, which the CLI reads too.
fn instructions(harness: &Harness, workspace: &Path) -> Vec<PathBuf> {
    let names = &harness.workspace.instructions;
    let dirs = workspace.ancestors().skip(1);
    let files = dirs.flat_map(|dir| names.iter().map(move |name| dir.join(name)));
    // An ancestor may have been an earlier run's workspace, so a link here is not followed.
    files.filter(|file| file.symlink_metadata().is_ok_and(|found| found.is_file())).collect()
}
