//! Keeps the config files from a run, and the user's guards from a project's file.

use std::path::{Path, PathBuf};

use super::project;
use crate::contract::path::{Resolved, covers, resolve};
use crate::contract::{Contract, Protection, Source};
use crate::error::{Code, Result};
use crate::harness::Harness;
use crate::plan::carry::Carried;
use crate::plan::host::Host;
use crate::plan::options::Options;
use crate::plan::protections;

/// The files that configure later runs in this workspace, whether or not they exist.
pub fn check_project_files(contract: &mut Contract, workspace: &Path, host: &Host) {
    for dir in project::dirs(workspace) {
        if contract.grant_for(dir).is_some_and(|grant| grant.writes()) {
            protections::check(contract, host.base(dir), project::NAME.as_ref());
        }
    }
}

/// No option lifts these protections, and a mode that cannot hold them refuses the launch.
pub fn protect_user_files(contract: &mut Contract, workspace: &Path, host: &Host) {
    for path in protections::config_places(workspace, host) {
        if contract.grants.iter().any(|grant| grant.writes() && grant.overlaps(&path)) {
            contract.protected.push(Protection { path, source: Source::Config });
        }
    }
}

/// Refuses a path that a stranger's file hides, if links or git's config lead from the user's
/// settings to it. The CLI and git would go on without those deny rules and hooks.
pub fn check_hidden(
    options: &Options,
    contract: &Contract,
    carried: &[Carried],
    harness: Option<&Harness>,
    host: &Host,
) -> Result<()> {
    let workspace = &options.workspace;
    for layer in options.layers.all.iter().filter(|layer| !layer.is_users) {
        if layer.rules.contract.hidden.is_empty() {
            continue;
        }
        let mut named = host.git_configs();
        named.extend(carried.iter().map(|file| file.from.clone()));
        named.extend(contract.checks.paths.iter().cloned());
        named.extend(
            contract
                .protected
                .iter()
                .filter(|it| !it.source.is_explicit())
                .map(|it| it.path.clone()),
        );
        let of_cli = harness.iter().flat_map(|harness| &harness.workspace.protect);
        named.extend(of_cli.map(|name| workspace.join(name)));
        let needed = named.iter().flat_map(|path| locations(path));
        for path in needed.filter(|path| !covers(path, workspace)) {
            let meets = |rule: &&Protection| covers(&rule.path, &path) || covers(&path, &rule.path);
            if let Some(rule) = layer.rules.contract.hidden.iter().find(meets) {
                return Err(Code::GuardUnavailable.error(
                    format!(
                        "{} hides {}, which holds settings or hooks of yours",
                        layer.origin,
                        rule.path.display()
                    ),
                    "If you mean that, accept the file with `stockade trust`. --no-config leaves it out.",
                ));
            }
        }
    }
    Ok(())
}

fn locations(path: &Path) -> Vec<PathBuf> {
    resolve(path).map_or(vec![path.to_owned()], Resolved::locations)
}
