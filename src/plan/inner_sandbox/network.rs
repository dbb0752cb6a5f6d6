//! Which hosts the CLI's own sandbox lets commands reach, and which the CLI needs besides.

use serde_json::Value;

use super::cannot_carry;
use super::reading::{Entry, Reading, values_at};
use crate::error::Result;
use crate::harness::inner_sandbox::Limits;
use crate::harness::invocation::Invocation;
use crate::input::read_regular;
use crate::plan::hosts::Rule;
use crate::plan::policy::{Network, Rules};
use crate::plan::sources::Sources;
use crate::plan::trust::Trust;
use crate::plan::upstream::Url;

const REMEDY: &str =
    "Say what the run may reach with --allow-host or --network, and not in the CLI's arguments.";

#[derive(PartialEq)]
pub enum Hosts {
    Any,
    Only(Vec<Rule>),
}

impl Hosts {
    pub fn of(reading: Option<&Reading>, is_unattended: bool) -> Result<Self> {
        let Some(reading) = reading else { return Ok(Self::Any) };
        let keys = reading.keys;
        if let Some(setting) = reading.first_set(&keys.unsupported_network) {
            return Err(cannot_carry(format!("hold `{}`", setting.at), REMEDY));
        }
        if is_turned_off(reading) {
            return Ok(Self::Only(Vec::new()));
        }
        let mut listed = reading.entries(&keys.allowed_hosts);
        let is_locked = matches!(reading.switch(&keys.managed_hosts_only), Some((true, layer)) if layer.is_managed);
        if is_locked {
            listed.retain(|entry| entry.layer.is_managed);
        }
        let has_list = is_locked
            || !listed.is_empty()
            || !reading.given(&keys.allowed_hosts).is_empty()
            || matches!(reading.switch(&keys.network_filtered), Some((true, _)));
        let is_on = match reading.switch(&keys.network_on) {
            Some((is_on, _)) => is_on,
            // A CLI with no such switch goes by its list alone.
            None => is_unattended || has_list && keys.network_on.is_empty(),
        };
        if !is_on {
            return Ok(Self::Only(Vec::new()));
        }

        let denied = rules(&reading.entries(&keys.denied_hosts))?;
        let mut allowed = if has_list { rules(&listed)? } else { Vec::new() };
        allowed.retain(|rule| !denied.iter().any(|denied| denied.includes(rule)));
        // A run's hosts are a list of what is allowed, which can have no hole.
        let is_hole = |denied: &&Rule| !has_list || allowed.iter().any(|it| it.overlaps(denied));
        if let Some(hole) = denied.iter().find(is_hole) {
            return Err(cannot_carry(format!("deny {hole} among hosts that they allow"), REMEDY));
        }
        Ok(if has_list { Self::Only(allowed) } else { Self::Any })
    }

    /// What the user's own settings allow, less what the project's take away.
    pub fn narrowed(self, with_project: Self, warnings: &mut Vec<String>) -> Self {
        let kept = match (self, &with_project) {
            (own, Self::Any) => own,
            // Unlike an address, a name never leads to this host or to a private network.
            (Self::Any, Self::Only(hosts)) => {
                Self::Only(hosts.iter().filter(|rule| rule.is_by_name()).cloned().collect())
            }
            (Self::Only(own), Self::Only(hosts)) => {
                let is_own = |rule: &&Rule| own.iter().any(|wider| wider.includes(rule));
                Self::Only(hosts.iter().filter(is_own).cloned().collect())
            }
        };
        if kept != with_project {
            let what = "the workspace's own settings cannot widen the network";
            warnings.push(format!("{what}; use --allow-host or --network"));
        }
        kept
    }
}

fn is_turned_off(reading: &Reading) -> bool {
    reading.given(&reading.keys.network_on).contains(&&Value::Bool(false))
}

/// Whether the CLI's arguments limit the network. Such a limit holds whatever stockade's rules say.
pub fn is_limited_by_arguments(reading: &Reading) -> bool {
    let lists = [&reading.keys.allowed_hosts, &reading.keys.denied_hosts];
    is_turned_off(reading) || lists.iter().any(|list| !reading.given(list).is_empty())
}

/// As much of `hosts` as stockade's own rules allow too.
pub fn within(mut hosts: Vec<Rule>, own: &Rules) -> Vec<Rule> {
    let included = |inner: &[Rule], outer: &[Rule]| -> Vec<Rule> {
        inner.iter().filter(|it| outer.iter().any(|wider| wider.includes(it))).cloned().collect()
    };
    match own.network {
        None | Some(Network::Open) => {}
        // Unlike an address, a name never leads to this host.
        Some(Network::External) => hosts.retain(Rule::is_by_name),
        Some(Network::Allowlist | Network::None) => {
            let mut narrower = included(&own.allow_hosts, &hosts);
            hosts = included(&hosts, &own.allow_hosts);
            narrower.retain(|rule| !hosts.contains(rule));
            hosts.extend(narrower);
        }
    }
    hosts
}

fn rules(entries: &[Entry]) -> Result<Vec<Rule>> {
    let mut rules = Vec::new();
    for Entry { text, .. } in entries {
        let spellings = match text.strip_prefix("**.") {
            Some(domain) => vec![domain.to_owned(), format!("*.{domain}")],
            None => vec![text.clone()],
        };
        for spelling in spellings {
            let unusable = |why| cannot_carry(format!("name the host `{text}`: {why}"), REMEDY);
            rules.push(spelling.parse().map_err(unusable)?);
        }
    }
    Ok(rules)
}

/// The CLI reaches its MCP servers from outside its own sandbox, and from inside stockade's.
pub fn mcp_hosts(
    call: &Invocation,
    keys: &Limits,
    sources: &Sources,
    trust: &Trust,
    warnings: &mut Vec<String>,
) -> Vec<Rule> {
    let in_settings = keys.mcp_urls.iter().flat_map(|reference| sources.all(reference, ""));
    let mut urls: Vec<Value> = in_settings.map(|found| found.value).collect();
    for item in &call.args.items {
        let Some(at) = item.flag.as_ref().and_then(|flag| keys.mcp_flags.get(flag)) else {
            continue;
        };
        let Some(servers) = item.text().and_then(|given| given_servers(given, trust)) else {
            continue;
        };
        urls.extend(values_at(&servers, at, "").into_iter().cloned());
    }
    let mut hosts = Vec::new();
    for url in urls.iter().filter_map(Value::as_str) {
        let without_query = url.split(['?', '#']).next().unwrap_or_default();
        let found = Url::parse(without_query).map(|url| Rule::for_endpoint(&url.host, url.port));
        match found {
            Ok(rules) if !rules.is_empty() => hosts.extend(rules),
            _ => warnings.push(
                "the host of one of your MCP servers is not known, so it cannot be reached; \
                 name it with --allow-host"
                    .into(),
            ),
        }
    }
    hosts
}

/// JSON, or the name of a file of it that no agent could have written.
fn given_servers(given: &str, trust: &Trust) -> Option<Value> {
    if given.trim_start().starts_with('{') {
        return serde_json::from_str(given).ok();
    }
    let file = trust.follow(&trust.workspace.join(given))?;
    if trust.is_writable(&file) {
        return None;
    }
    serde_json::from_str(&read_regular(&file)?).ok()
}
