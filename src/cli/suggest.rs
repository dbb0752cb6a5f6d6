//! `suggest`: a policy that would allow what a run was refused.

use std::collections::BTreeSet;
use std::path::Path;

use serde::Serialize;

use super::{args, output};
use crate::contract::{Access, Source};
use crate::error::{Code, Context, Result};
use crate::plan::enforcement::unavailable;
use crate::plan::explain::{can_be_named, shortest, write_flag};
use crate::plan::host::Host;
use crate::plan::hosts::Rule;
use crate::plan::policy::Network;
use crate::plan::read_grants::ReadGrants;
use crate::plan::tools;
use crate::receipt::{Denial, Operation, Receipt};
use crate::run::advice::local_service;
use crate::run::record::RunRecord;
use crate::session::stored;
use crate::text::name_of;
use stockade_keeper::rules::Region;

#[derive(clap::Args)]
pub struct Suggest {
    #[command(flatten)]
    choice: args::EndedRun,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Default, Serialize)]
struct Policy {
    version: u32,
    extends: String,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    write: BTreeSet<String>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    write_markdown: BTreeSet<String>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    read: BTreeSet<String>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    protect: BTreeSet<String>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    hide: BTreeSet<String>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    allow_sockets: BTreeSet<String>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    allow_hosts: BTreeSet<String>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    allow_local: BTreeSet<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    network: Option<Network>,
}

#[derive(Serialize)]
struct Suggestion {
    policy: Policy,
    /// The refusals that the policy does not lift.
    left_out: Vec<Denial>,
    /// The refused writes that changed no result, such as Python's bytecode.
    harmless: Vec<Denial>,
}

impl Suggest {
    pub fn execute(self, host: &Host) -> Result<()> {
        let (session, run) = self.choice.find(host)?;
        if session.is_imported() {
            let what = format!(
                "{} was imported, so its paths and its policy are another machine's",
                session.id
            );
            return Err(Code::SessionExecutionIncompatible.error(what, "Ask where it ran."));
        }
        let receipt = stored::read::<Receipt>(&run.receipt())?
            .ok_or_else(|| session.missing_from_run(&run, &run.receipt()))?;
        let record = stored::read::<RunRecord>(&run.record())?
            .ok_or_else(|| session.missing_from_run(&run, &run.record()))?;
        let denials = receipt.effects.denials.ok_or_else(|| {
            let what = format!(
                "refusals are not observed under `{}` enforcement",
                name_of(&record.enforcement.mode)
            );
            unavailable(
                what,
                "Run with `--enforcement full`, or ask `stockade explain` about a path.",
            )
        })?;
        let tools = tools::catalog::load(host, |_| false)?;
        let (harmless, denials) = denials.into_iter().partition(|it| {
            it.operation != Operation::Read && tools::is_harmless_write(&tools, &it.target)
        });
        let suggestion = Suggestion { harmless, ..suggest(&record, denials, host) };
        if self.json {
            return output::json(&suggestion);
        }
        let policy = toml::to_string_pretty(&suggestion.policy)
            .map_err(std::io::Error::other)
            .store("write", "the policy".as_ref())?;
        let mut lines = vec![format!(
            "# Allows what run {} of {} was refused. The agent chose these paths and hosts: read them first.",
            run.number, session.id
        )];
        if !record.trace_reads {
            lines.push("# Refused reads were not traced: run with --trace-reads, or ask `stockade explain PATH`.".into());
        }
        if suggestion.policy.extends != record.policy {
            let name = &record.policy;
            lines.push(format!("# Of the policy `{name}`, this keeps only the paths and hosts. Copy its other settings."));
        }
        lines.extend(policy.lines().map(String::from));
        lines.extend(suggestion.left_out.iter().map(|denial| {
            let flag = write_flag(&record.contract, &denial.target, &record.workspace, host)
                .filter(|flag| {
                    flag.starts_with("--unprotect") && denial.operation != Operation::Read
                });
            let remedy = flag
                .map_or(String::new(), |flag| format!("; it is protected, unless you add {flag}"));
            format!(
                "# Left out: {} {}{remedy}",
                name_of(&denial.operation),
                denial.target.display()
            )
        }));
        if let count @ 1.. = suggestion.harmless.len() {
            lines.push(format!(
                "# Left out: {count} of the paths, where a tool only wanted to cache something."
            ));
        }
        output::lines(lines)
    }
}

fn suggest(record: &RunRecord, denials: Vec<Denial>, host: &Host) -> Suggestion {
    let (contract, workspace) = (&record.contract, &record.workspace);
    let name = |path: &Path| shortest(path, workspace).to_string_lossy().into_owned();
    // A contract or a read-only CLI may have taken away what the run's policy gave.
    let has_policy_writes = contract.grants.iter().any(|grant| {
        grant.source == Source::Policy && grant.writes() && grant.path.starts_with(workspace)
    });
    let extends = if has_policy_writes { record.policy.clone() } else { "read-only".into() };
    let mut policy = Policy { version: stored::VERSION, extends, ..Policy::default() };
    let restated =
        |source: Source| source.is_explicit() && (source != Source::Policy || !has_policy_writes);
    for grant in contract.grants.iter().filter(|grant| restated(grant.source)) {
        match grant.access {
            Access::Write => policy.write.insert(name(&grant.path)),
            Access::Markdown => policy.write_markdown.insert(name(&grant.path)),
            Access::Read => grant.path != *workspace && policy.read.insert(name(&grant.path)),
        };
    }
    policy.protect.extend(
        contract.protected.iter().filter(|rule| restated(rule.source)).map(|rule| name(&rule.path)),
    );
    policy.hide.extend(
        contract.hidden.iter().filter(|rule| restated(rule.source)).map(|rule| name(&rule.path)),
    );

    let network = record.network.mode;
    policy.allow_hosts.extend(record.network.allowed_hosts.iter().cloned());
    policy.allow_local.extend(record.network.allowed_local.iter().cloned());

    let rules = contract.rules();
    let refused_reads = denials.iter().filter(|it| it.operation == Operation::Read);
    let refused_reads = refused_reads.map(|it| it.target.as_path());
    let reads = ReadGrants::new(contract, record.harness.as_ref(), workspace, host);
    let reads = reads.covering(refused_reads);
    policy.read.extend(reads.iter().map(|path| name(path)));
    let mut left_out = Vec::new();
    for denial in denials {
        if let Some(service) = local_service(&denial, network) {
            policy.allow_local.insert(service.to_string());
            continue;
        }
        let target = &denial.target;
        let can_be_named = can_be_named(target);
        let flag = write_flag(contract, target, workspace, host);
        let is_grantable = can_be_named && flag.is_some_and(|flag| flag.starts_with("-w"));
        match denial.operation {
            Operation::Network
                if can_be_named
                    && target
                        .to_string_lossy()
                        .parse::<Rule>()
                        .is_ok_and(|it| it.is_one_host()) =>
            {
                _ = policy.allow_hosts.insert(name(target))
            }
            Operation::Read if reads.iter().any(|path| target.starts_with(path)) => {}
            Operation::Read
            | Operation::Network
            | Operation::Process
            | Operation::Ipc
            | Operation::Credential => left_out.push(denial),
            Operation::Connect if is_grantable => _ = policy.allow_sockets.insert(name(target)),
            _ if is_grantable
                && matches!(rules.region(target), Region::Outside | Region::Markdown) =>
            {
                _ = policy.write.insert(name(target))
            }
            _ => left_out.push(denial),
        }
    }
    let mode = if policy.allow_hosts.is_empty() { network } else { Network::Allowlist };
    // The extended policy may have another mode than the default, as `ci` has.
    let is_implied = mode == Network::default()
        && ["workspace", "read-only", "docs"].contains(&&*policy.extends);
    policy.network = if is_implied { None } else { Some(mode) };
    Suggestion { policy, left_out, harmless: Vec::new() }
}
