//! Keeps a run under a ceiling from this host's other services, which could write for it.
//! It may reach those that the user's own settings name, and none that its caller adds.

use std::net::SocketAddr;

use super::refuse_if;
use crate::error::Result;
use crate::plan::host::Host;
use crate::plan::hosts::Rule;
use crate::plan::options::Options;
use crate::plan::policy::Network;
use crate::plan::{Plan, local};
use crate::run::{Job, SessionChoice};

pub fn check(plan: &Plan, options: &Options, host: &Host) -> Result<()> {
    let launch = &plan.launch;
    refuse_if(launch.network == Network::Open, "the network mode `open`")?;
    let mut plain = options.clone();
    plain.command.truncate(1);
    plain.flag_rules.env.clear();
    plain.flag_rules.allow_local.clear();
    plain.policy_rules.allow_local.clear();

    // A variable or an argument can name a service too: as a proxy, a model or an MCP server.
    let mut wanted = in_reach_by_default(options.clone(), host)?;
    for rule in &launch.allow_hosts {
        wanted.extend(local_address(rule)?);
    }
    let users_own = in_reach_by_default(plain.clone(), host)?;
    for to in wanted {
        refuse_if(!users_own.contains(&to), format_args!("the local service {to}"))?;
    }

    // The supervisor follows these names wherever they lead, which is known only when it does.
    let plain = Job::plan(plain, SessionChoice::New, host)?.plan;
    refuse_if(!plan.model.upstream.has_proxies_of(&plain.model.upstream), "another proxy")?;
    if launch.network.is_restricted() {
        for rule in launch.allow_hosts.iter().filter(|rule| rule.trusts_its_name()) {
            refuse_if(!plain.launch.allow_hosts.contains(rule), format_args!("the server {rule}"))?;
        }
    }
    Ok(())
}

/// The local services of a run with these options and the default network mode.
fn in_reach_by_default(mut options: Options, host: &Host) -> Result<Vec<SocketAddr>> {
    options.flag_rules.network = Some(Network::External);
    Ok(Job::plan(options, SessionChoice::New, host)?.plan.launch.local_addresses())
}

/// The local service that a rule allows by its address, if it does.
fn local_address(rule: &Rule) -> Result<Option<SocketAddr>> {
    let Some(range) = rule.addresses() else { return Ok(None) };
    // Which addresses in a block are this host's can only be asked of the kernel one at a time.
    refuse_if(!rule.is_one_host(), format_args!("the block {rule}"))?;
    // No service has the port 0, so a rule for every port matches none of the user's.
    let to = SocketAddr::new(range.first, range.port.unwrap_or(0));
    Ok(if local::is_local(to) { Some(to) } else { None })
}
