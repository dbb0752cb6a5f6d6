//! Prints a Plan, without the values of variables that may be secret.

use super::output;
use crate::error::Result;
use crate::plan::credentials::routes::Offered;
use crate::plan::layers::{ConfigFile, Setting};
use crate::plan::model::Outline;
use crate::plan::not_carried::NotCarried;
use crate::plan::{Plan, environment};
use crate::text::{name_of, shell_quote};

pub fn print(plan: &Plan, json: bool) -> Result<()> {
    let mut plan = plan.clone();
    let keys = plan.model.found_keys().clone();
    for arg in &mut plan.launch.argv {
        keys.scrub_os(arg);
    }
    for (name, value) in &mut plan.launch.env {
        let private = std::path::Path::new(value).starts_with(&plan.place.home);
        let is_public = plan.tools.public.contains(name) || environment::is_public(name, value);
        if !private && !is_public {
            *value = "<hidden>".into();
        }
    }
    if json {
        return output::json(&crate::session::stored::stamp(&plan));
    }
    let launch = &plan.launch;
    let mut lines = Vec::new();
    let mut add = |label: &str, text: String| lines.push(format!("{label:<13}{text}"));
    let words = launch.argv.iter().map(|arg| shell_quote(&arg.to_string_lossy()));
    add("command", words.collect::<Vec<_>>().join(" "));
    add("program", launch.program.display().to_string());
    add("workspace", launch.workspace.display().to_string());
    add("policy", plan.policy.clone());
    for ConfigFile { path, trusted, .. } in &plan.config_files {
        add("config", format!("{path}{}", if *trusted { "" } else { ", which is not trusted" }));
    }
    for Setting { key, value, source } in &plan.settings {
        let value = if value.is_null() { String::new() } else { format!(" = {value}") };
        add("setting", format!("{key}{value} ({})", source.label()));
    }
    add("enforcement", super::summary::enforcement(&launch.enforcement));
    add("network", name_of(&launch.network));
    if launch.network.is_restricted() {
        for rule in &launch.allow_hosts {
            add("allow host", rule.to_string());
        }
    }
    for service in &launch.allow_local {
        add("allow local", service.to_string());
    }
    for service in &launch.derived_local {
        add("allow local", format!("{service}, which your settings name"));
    }
    let Outline { endpoints, off, readable_secrets } = &plan.model.outline;
    if let Some(why) = off {
        add("gateway", format!("off, since {why}"));
    }
    for endpoint in endpoints {
        add("endpoint", endpoint.clone());
    }
    for secret in readable_secrets {
        add("readable", secret.clone());
    }
    for Offered { name, host, operation } in plan.credentials.offered() {
        let place = host.map(|host| format!(" at {host}")).unwrap_or_default();
        add("credential", format!("{name}: {operation}{place}"));
    }
    for glob in &plan.credentials.branches {
        add("allow push", glob.clone());
    }
    if let Some(limit) = &plan.limits.max_tokens {
        add("max tokens", limit.to_string());
    }
    if let Some(limit) = &plan.limits.max_cost_usd {
        add("max cost", format!("${limit}"));
    }
    if let Some(limit) = plan.limits.max_memory_bytes {
        add("max memory", crate::text::mib(limit));
    }
    if let Some(limit) = plan.limits.max_processes {
        add("processes", format!("at most {limit}"));
    }
    if launch.trace_reads {
        add("trace", "refused reads".into());
    }
    for glob in &plan.limits.require_model {
        add("model", glob.clone());
    }
    for (label, limit) in [("timeout", launch.timeout_ms), ("idle timeout", plan.idle_timeout_ms)] {
        if let Some(ms) = limit {
            add(label, format!("{}s", ms as f64 / 1000.0));
        }
    }
    let mut grants = launch.contract.grants.clone();
    grants.sort_by_key(|grant| std::cmp::Reverse((grant.access, grant.source)));
    for grant in grants {
        add(
            &name_of(&grant.access),
            format!("{} ({})", grant.path.display(), grant.source.label()),
        );
    }
    for path in &launch.contract.listable {
        add("list", path.display().to_string());
    }
    for dir in &launch.contract.shared_dirs {
        add("new names", dir.path.display().to_string());
    }
    for path in &launch.contract.withheld {
        add("withhold", path.display().to_string());
    }
    for rule in &launch.contract.protected {
        add("protect", format!("{} ({})", rule.path.display(), rule.source.label()));
    }
    for rule in &launch.contract.hidden {
        add("hide", format!("{} ({})", rule.path.display(), rule.source.label()));
    }
    for path in &launch.contract.sockets {
        add("socket", path.display().to_string());
    }
    for file in &plan.carried {
        add("carry in", format!("{} ({})", file.from.display(), name_of(&file.how)));
    }
    if let Some(from) = plan.continuity.memory.as_ref().and_then(|memory| memory.from.as_ref()) {
        add("carry in", format!("{} (memory)", from.display()));
    }
    if let Some(record) = plan.continuity.records.last() {
        add("remember in", record.display().to_string());
    }
    let of_git = plan.git_settings.iter().map(|copy| &copy.from);
    for from in plan.tools.copies.iter().map(|copy| &copy.from).chain(of_git) {
        add("carry in", format!("{} (without secrets)", from.display()));
    }
    for (name, value) in &launch.env {
        add("env", format!("{name}={}", value.display()));
    }
    for NotCarried { what, why, remedy } in &plan.not_carried {
        add("not carried", format!("{what}: {why}. {remedy}"));
    }
    for warning in &plan.warnings {
        add("warning", warning.clone());
    }
    output::lines(lines)
}
