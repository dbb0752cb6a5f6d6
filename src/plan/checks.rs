//! What a run asks for and cannot have: the refusals and warnings that change nothing in a Plan.

use super::budget::Limits;
use super::enforcement::unavailable;
use super::hosts::Rule;
use super::local;
use super::model::Model;
use super::options::User;
use super::policy::Rules;
use super::upstream::Upstream;
use crate::error::{Code, Result};
use crate::harness::Harness;

pub fn user(user: Option<User>) -> Result<()> {
    if user.is_some() && !nix::unistd::geteuid().is_root() {
        return Err(
            Code::InvalidArguments.error("--user needs root", "Leave it out, or run as root.")
        );
    }
    Ok(())
}

pub fn mcp(rules: &Rules, harness: Option<&Harness>) -> Result<()> {
    let registers =
        harness.is_some_and(|it| !it.mcp.args.is_empty() || !it.mcp.settings.is_empty());
    if rules.mcp == Some(true) && !registers {
        let what = "--mcp: this command's contract cannot register MCP tools";
        let remedy =
            "Register `$STOCKADE_BIN mcp --tools agent` in its own settings, and leave out --mcp.";
        return Err(Code::InvalidArguments.error(what, remedy));
    }
    Ok(())
}

/// Refuses the limits that nothing could hold. `off` says why there is no gateway.
pub fn limits(limits: &Limits, harness: Option<&Harness>, off: Option<&str>) -> Result<()> {
    if !limits.any() {
        return Ok(());
    }
    let Some(harness) = harness else {
        let what = "a command with no harness has no usage or model to hold to a budget";
        return Err(unavailable(
            what,
            "Name its contract with --harness, or leave the budget out.",
        ));
    };
    if limits.max_cost_usd.is_some() && limits.prices.is_none() {
        let what = "--max-cost needs prices, since no cost is recorded while the CLI runs";
        return Err(unavailable(
            what,
            "Add --prices FILE, in LiteLLM's JSON form, or use --max-tokens.",
        ));
    }
    let requested_only = harness.evidence.served_model == "turn-context";
    if let Some(why) = off
        && requested_only
        && !limits.require_model.is_empty()
    {
        let name = &harness.name;
        let what =
            format!("{name} does not record the served model, and there is no gateway: {why}");
        return Err(unavailable(what, "Leave out --require-model."));
    }
    Ok(())
}

pub fn network(rules: &Rules, model: &Model) -> Result<()> {
    if !rules.restricts_network() {
        if model.relayed.is_empty() {
            return Ok(());
        }
        return model.upstream.check_proxies().map_err(|why| {
            Code::InvalidArguments.error(
                format!("your proxy has a password, which stays outside the run, but {why}"),
                "Write it like http://USER:PASSWORD@HOST:PORT or socks5://..., with the password percent-encoded.",
            )
        });
    }
    for service in &rules.allow_local {
        if !service.addresses().into_iter().all(local::is_local) {
            let what =
                format!("--allow-local: {service} is neither this host nor instance metadata");
            return Err(Code::InvalidArguments.error(what, "Name another host with --allow-host."));
        }
    }
    Ok(())
}

pub fn network_warnings(rules: &Rules, upstream: &Upstream) -> Vec<String> {
    let mut warnings = Vec::new();
    let allows_names = rules.restricts_network() && rules.allow_hosts.iter().any(Rule::is_by_name);
    if allows_names && upstream.has_proxy() {
        let warning =
            "your proxy resolves allowed names itself, so it must keep them from private addresses";
        warnings.push(warning.into());
    }
    if rules.allow_hosts.iter().any(Rule::is_localhost) {
        warnings.push("`localhost` leads to a loopback address; allow 127.0.0.1 instead".into());
    }
    warnings
}
