//! What is protected in a workspace now, some time after a run in it.

use std::path::Path;

use super::host::Host;
use super::{git, protections};
use crate::contract::Contract;

/// The protections that a run would get now, if it had the grants and the `--unprotect` of `run`.
/// Those of `planned` are added. The checked paths are not listed among the protected.
pub fn protections_now(
    run: &Contract,
    planned: Option<Contract>,
    workspace: &Path,
    host: &Host,
) -> Contract {
    let mut now = Contract { grants: run.grants.clone(), ..Contract::default() };
    git::add(&mut now, workspace, workspace, host, true);
    protections::add_defaults(&mut now, workspace, None, host);
    protections::add_link_targets(&mut now, host.base(workspace));
    if let Some(Contract { protected, hidden, checks, .. }) = planned {
        now.protected.extend(protected.into_iter().filter(|it| !checks.paths.contains(&it.path)));
        now.protected.extend(hidden.into_iter().filter(|it| it.source.is_explicit()));
        now.checks.paths.extend(checks.paths);
        now.checks.settings.extend(checks.settings);
    }
    protections::lift(&mut now, &run.checks.lifted);
    for list in [&mut now.checks.paths, &mut now.checks.settings] {
        list.sort();
        list.dedup();
    }
    now
}
