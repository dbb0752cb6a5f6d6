//! Writes what planning decided to the diagnostic log.
//! It has names and paths only: an argument or a variable's value may be a secret.

use tracing::{Level, debug, enabled, info};

use super::enforcement::Mode;
use super::host::Host;
use super::options::Options;
use super::resolved::Plan;
use crate::harness::Harness;

/// Comes first, so that the log of a refused launch has it too.
pub fn log_request(options: &Options, harness: Option<&Harness>, mode: Mode) {
    info!(policy = options.policy_name(), workspace = ?options.workspace, "policy chosen");
    let why = if options.enforcement.is_some() { "it was asked for" } else { "it is the default" };
    info!(?mode, why, "enforcement chosen");
    match harness {
        Some(it) => info!(harness = it.name, built_in = it.digest.is_none(), "harness chosen"),
        None => info!("no harness: the command is confined, and no transcript is read"),
    }
}

pub fn log_plan(plan: &Plan, host: &Host) {
    let (launch, outline) = (&plan.launch, &plan.model.outline);
    info!(program = ?launch.program, network = ?launch.network, read_only = plan.read_only, "planned");
    if let Some(why) = &outline.off {
        info!(why, endpoints = ?outline.endpoints, "gateway off");
    }
    for route in &plan.model.routes {
        let (keys, needs_token) = (route.keys.len(), !route.open);
        info!(endpoint = %route.url, keys, needs_token, "gateway route");
    }
    if !enabled!(Level::DEBUG) {
        return;
    }
    for grant in &launch.contract.grants {
        debug!(path = ?grant.path, access = ?grant.access, source = ?grant.source, "grant");
    }
    for rule in &launch.contract.protected {
        debug!(path = ?rule.path, source = ?rule.source, "protection");
    }
    debug!(asked = ?launch.allow_local, derived = ?launch.derived_local, "local services in reach");
    debug!(variables = ?plan.model.relayed, "proxies whose password stays here");
    for rule in &launch.allow_hosts {
        debug!(%rule, "allowed host");
    }
    for file in &plan.carried {
        debug!(path = ?file.path, from = ?file.from, how = ?file.how, "carried in");
    }
    for field in plan.model.keys.fields() {
        debug!(field = field.describe(), "replaced for the gateway");
    }
    let (mut passed, mut set) = (Vec::new(), Vec::new());
    for (name, value) in &launch.env {
        let list = if host.env.get(name) == Some(value) { &mut passed } else { &mut set };
        list.push(name);
    }
    let dropped: Vec<_> = host.env.keys().filter(|name| !launch.env.contains_key(*name)).collect();
    debug!(names = ?passed, "variables passed");
    debug!(names = ?set, "variables set for the run");
    debug!(names = ?dropped, "variables dropped: no default, harness or --env passes them");
}
