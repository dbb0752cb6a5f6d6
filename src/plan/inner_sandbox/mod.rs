//! Makes the limits that the user gave the CLI's own sandbox the run's.
//!
//! The settings are read twice: without the project's files, and with them as the CLI would.
//! The run is held to both readings, so a project can narrow it and never widen it.

mod files;
mod layers;
mod network;
mod reading;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use tracing::debug;

use self::files::Files;
use self::network::Hosts;
use self::reading::Reading;
use super::carry::{Carried, How};
use super::enforcement::{self, unavailable};
use super::environment::Env;
use super::host::Host;
use super::pins::{Given, profile_file};
use super::policy::{Network, Rules};
use super::sources::Sources;
use super::trust::Trust;
use crate::contract::Contract;
use crate::error::{Error, Result};
use crate::harness::Harness;
use crate::harness::invocation::{Invocation, Mode};

/// What is left to apply once the grants and the environment are known.
#[derive(Default)]
pub struct Limits {
    files: Files,
    /// The settings that the CLI itself reads.
    needed: Vec<PathBuf>,
    denied_variables: Vec<String>,
    /// The run's network mode comes from these limits.
    restricts_network: bool,
    /// The CLI's arguments limit the network.
    is_by_arguments: bool,
}

/// Reads the limits, and puts those on the network in `rules`. If these have a mode already, only a
/// limit in the CLI's arguments counts.
pub fn carry_over(
    harness: &Harness,
    command: &[OsString],
    carried: &[Carried],
    trust: &Trust,
    rules: &mut Rules,
    warnings: &mut Vec<String>,
) -> Result<Limits> {
    let mut limits = Limits::default();
    let Some(keys) = &harness.inner_sandbox.limits else { return Ok(limits) };
    let mut call = Invocation::new(harness, command);
    call.check_complete()?;
    if let Some(args) = rules.args.get(&harness.name) {
        call.args.push(&harness.syntax, args);
    }
    if call.mode() == Mode::Utility {
        return Ok(limits);
    }

    let given = Given::read(&call, trust.host.base(trust.workspace))?;
    let sources =
        Sources::new(&call, trust.workspace, &Env::new(), &given, profile_file(&call), carried);
    check_can_be_off(&keys.kept_on_when, &sources)?;
    if call.args.find(&harness.inner_sandbox.off).is_some() {
        return Ok(limits);
    }
    let layers = layers::read(&call, keys, &given, &sources, carried, trust)?;
    let of_user = Reading::new(&call, keys, layers.iter().filter(|it| !it.is_project).collect());
    let with_project = Reading::new(&call, keys, layers.iter().collect());
    for reading in of_user.iter().chain(&with_project) {
        limits.files.add(reading, trust)?;
        let names = reading.entries(&keys.denied_variables);
        limits.denied_variables.extend(names.into_iter().map(|entry| entry.text));
    }
    let settings = carried.iter().filter(|file| file.how != How::Login).map(|file| &file.from);
    let in_project = harness.workspace.protect.iter().map(|name| trust.workspace.join(name));
    limits.needed = settings.cloned().chain(in_project.filter(|file| file.exists())).collect();
    debug!(
        by_user = of_user.is_some(),
        with_project = with_project.is_some(),
        network_given = rules.network.is_some(),
        "whether the CLI's own sandbox is on"
    );

    let allows_some = !rules.restricts_network() || !rules.allow_hosts.is_empty();
    limits.is_by_arguments = of_user.as_ref().is_some_and(network::is_limited_by_arguments);
    if rules.network.is_none() || limits.is_by_arguments && allows_some {
        let is_unattended =
            rules.unattended == Some(true) || call.args.find(&keys.network_flags).is_some();
        let of_user = Hosts::of(of_user.as_ref(), is_unattended)?;
        let with_project = Hosts::of(with_project.as_ref(), is_unattended)?;
        if let Hosts::Only(mut hosts) = of_user.narrowed(with_project, warnings) {
            hosts.extend(network::mcp_hosts(&call, keys, &sources, trust, warnings));
            let hosts = network::within(hosts, rules);
            if limits.is_by_arguments {
                rules.allow_hosts.clear();
            }
            debug!(hosts = hosts.len(), "the CLI's own sandbox limits the network");
            // Any that are there came from `stockade allow`, which chooses no mode.
            rules.allow_hosts.extend(hosts);
            let is_empty = rules.allow_hosts.is_empty();
            rules.network = Some(if is_empty { Network::None } else { Network::Allowlist });
            limits.restricts_network = true;
        }
    }
    Ok(limits)
}

/// A CLI that keeps its sandbox on runs no command here, and may still exit 0.
fn check_can_be_off(kept_on_when: &[Vec<String>], sources: &Sources) -> Result<()> {
    for conditions in kept_on_when {
        if conditions.iter().all(|condition| sources.holds(condition, "")) {
            let setting = conditions.first().map_or("", |it| it.trim_end_matches(".*"));
            return Err(cannot_carry(
                format!("keep that sandbox on, by {setting}"),
                "Ask whoever manages this host to allow full access. `--enforcement none` leaves the run to the CLI's sandbox.",
            ));
        }
    }
    Ok(())
}

impl Limits {
    /// The user gave stockade no network mode, so a refusal has to say where this one came from.
    pub fn check_network(&self, mode: enforcement::Mode) -> Result<()> {
        if !self.restricts_network || mode == enforcement::Mode::Full {
            return Ok(());
        }
        let mode = crate::text::name_of(&mode);
        let remedy = match self.is_by_arguments {
            true => "Take the limit out of the CLI's arguments, or use `--enforcement full`.",
            false => "Add `--network open` to run without that limit. Or use `--enforcement full`.",
        };
        Err(unavailable(
            format!(
                "the CLI's own sandbox limits its commands' network, and `{mode}` enforcement cannot restrict the network"
            ),
            remedy,
        ))
    }

    pub fn deny_writes(&self, contract: &mut Contract, trust: &Trust) -> Result<()> {
        self.files.deny_writes(contract, trust)
    }

    pub fn denies(&self, dir: &Path) -> bool {
        self.files.denies(dir)
    }

    pub fn deny_reads(
        &self,
        contract: &mut Contract,
        workspace: &Path,
        program: &Path,
        warnings: &mut Vec<String>,
    ) -> Result<()> {
        let mut needed = vec![workspace.to_owned()];
        needed.extend(program.canonicalize());
        needed.extend(self.needed.iter().cloned());
        self.files.deny_reads(contract, &needed, warnings)
    }

    pub fn denied_variables(&self) -> &[String] {
        &self.denied_variables
    }

    /// Refuses a denied variable that reaches the agent as it is, unless `--env` asked for that.
    pub fn check_variables(&self, env: &Env, requested: &Env, host: &Host) -> Result<()> {
        for name in self.denied_variables.iter().filter(|name| !requested.contains_key(*name)) {
            if env.get(name).is_some_and(|value| host.var(name) == Some(value)) {
                let what = format!("keep ${name} from commands, and the CLI itself gets it");
                return Err(cannot_carry(what, &format!("Unset it, or add `--env {name}`.")));
            }
        }
        Ok(())
    }
}

/// `what` continues "the CLI's sandbox settings".
fn cannot_carry(what: String, remedy: &str) -> Error {
    unavailable(
        format!("the CLI's sandbox settings {what}"),
        format!("The CLI's sandbox cannot start inside stockade's. {remedy}"),
    )
}
