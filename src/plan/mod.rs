//! The Plan: a policy, a write contract and a harness, resolved into one plain value.
//! Building it reads the host and changes nothing, so `--dry-run` prints exactly what would run.

pub mod agent;
mod base;
pub mod carry;
pub mod enforcement;
pub mod environment;
pub mod explain;
mod git;
mod grants;
pub mod host;
pub mod options;
pub mod policy;
mod python;
pub mod toolchains;
mod trust;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::contract::path::{Base, resolve};
use crate::contract::{Access, Contract, Grant, Protection, Source};
use crate::error::{Code, Result};
use crate::harness::Harness;
use crate::os_text;
use agent::{Agent, Native};
use carry::{Carried, How};
use enforcement::{Enforcement, Kernel, Mode};
use environment::Env;
use host::Host;
use options::{Options, User};
use policy::Network;
use toolchains::Toolchains;
use trust::Trust;

/// Where a run's own files are, or will be.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Place {
    pub session: String,
    #[serde(with = "os_text")]
    pub home: PathBuf,
    #[serde(with = "os_text")]
    pub tmp: PathBuf,
    #[serde(with = "os_text")]
    pub cache: PathBuf,
    /// Holds the CLI's merged settings; the agent can read it and not write it.
    #[serde(with = "os_text")]
    pub settings_file: PathBuf,
}

/// The part of a Plan that the keeper carries out.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Launch {
    #[serde(with = "os_text")]
    pub workspace: PathBuf,
    #[serde(with = "os_text")]
    pub program: PathBuf,
    #[serde(with = "os_text")]
    pub argv: Vec<OsString>,
    #[serde(with = "os_text")]
    pub env: Env,
    #[serde(flatten)]
    pub contract: Contract,
    pub enforcement: Enforcement,
    pub network: Network,
    pub user: Option<User>,
    pub timeout_ms: Option<u64>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Plan {
    #[serde(flatten)]
    pub launch: Launch,
    pub place: Place,
    pub policy: String,
    pub native: Native,
    pub carried: Vec<Carried>,
    pub idle_timeout_ms: Option<u64>,
    pub strict: bool,
    /// The CLI's own sandbox was set to read-only, which took the write grants away.
    pub read_only: bool,
    pub warnings: Vec<String>,
    #[serde(skip)]
    pub settings_file: Option<String>,
}

pub fn build(
    options: &Options,
    harness: Option<&Harness>,
    native: Native,
    place: Place,
    host: &Host,
) -> Result<Plan> {
    let (rules, workspace) = (options.rules(), options.workspace.as_path());
    let kernel = Kernel::probe();
    let mode = enforcement::choose(options.enforcement, kernel)?;
    check_user(options.user)?;
    let mut contract = rules.contract.clone();
    grants::check(&mut contract, workspace, host)?;
    let trust = Trust::new(host, workspace, &contract);

    let mut warnings = Vec::new();
    let carried = harness.filter(|_| rules.carry_settings != Some(false));
    let carried =
        carried.map(|harness| carry::find(harness, &trust, &mut warnings)).unwrap_or_default();
    let agent = match harness {
        None => Agent { argv: options.command.clone(), ..Agent::default() },
        Some(harness) => {
            let (place, rules, native, confined) = (&place, &rules, &native, mode != Mode::None);
            let context = agent::Context {
                host,
                place,
                workspace,
                rules,
                native,
                carried: &carried,
                confined,
            };
            agent::prepare(harness, &options.command, context)?
        }
    };
    warnings.extend(agent.warnings);
    if agent.read_only {
        contract.make_read_only();
        warnings.push("the CLI's sandbox was set to read-only, so this run is read-only".into());
    }

    let mut env = environment::inherited(host, harness, &place, workspace);
    let requested = environment::requested(&rules.env, host, harness, &place, workspace)?;
    let search = requested.get("PATH").or(env.get("PATH")).cloned().unwrap_or_default();
    let name = agent.argv.first().cloned().unwrap_or_default();
    let program = toolchains::find_program(&name, &search, workspace)?;
    let mut tools = Toolchains::find(&trust, &search);
    tools.command(&program);
    env.extend(tools.env.into_iter().chain(agent.env).chain(requested));

    let links = carried.iter().filter(|file| file.how == How::Link).map(|file| file.from.clone());
    let settings =
        links.chain(harness.map(|harness| instructions(harness, &trust)).unwrap_or_default());
    contract.grants.extend(settings.map(|path| Grant::new(path, Access::Read, Source::Settings)));
    let tools = tools.reads.into_iter();
    contract.grants.extend(tools.map(|path| Grant::new(path, Access::Read, Source::Toolchain)));
    let this_run = Trust::of_this_run(host, workspace, &rules.contract);
    for environment in &options.environments {
        let reads = python::reads(environment, &this_run, &mut warnings)?.into_iter();
        contract.grants.extend(reads.map(|path| Grant::new(path, Access::Read, Source::Toolchain)));
    }
    git::add(&mut contract, workspace, host, mode == Mode::Full);
    grants::add_defaults(&mut contract, workspace, harness, &place, host);
    grants::protect_link_targets(&mut contract, host.base(workspace));
    contract
        .protected
        .retain(|rule| rule.source.is_explicit() || !rules.unprotect.contains(&rule.path));
    if agent.settings_file.is_some() {
        contract.grants.push(Grant::new(&place.settings_file, Access::Read, Source::Session));
    }
    grants::simplify(&mut contract);
    grants::classify(&mut contract, workspace);
    enforcement::check(mode, &rules, &contract)?;

    let mut enforcement = Enforcement::of(mode, kernel);
    if mode != Mode::None && harness.is_some_and(|harness| !harness.confined.settings.is_empty()) {
        enforcement.inner_sandbox = Some("off".into());
    }
    let launch = Launch {
        workspace: workspace.to_owned(),
        program,
        argv: agent.argv,
        env,
        contract,
        enforcement,
        network: rules.network.unwrap_or_default(),
        user: options.user,
        timeout_ms: rules.timeout_ms,
    };
    Ok(Plan {
        launch,
        place,
        policy: options.policy.clone(),
        native,
        carried,
        idle_timeout_ms: rules.idle_timeout_ms,
        strict: rules.strict == Some(true),
        read_only: agent.read_only,
        warnings,
        settings_file: agent.settings_file,
    })
}

fn check_user(user: Option<User>) -> Result<()> {
    if user.is_some() && !nix::unistd::geteuid().is_root() {
        return Err(
            Code::InvalidArguments.error("--user needs root", "Leave it out, or run as root.")
        );
    }
    Ok(())
}

/// The instruction files in the workspace's ancestors, which the CLI reads too.
fn instructions(harness: &Harness, trust: &Trust) -> Vec<PathBuf> {
    let names = &harness.workspace.instructions;
    let dirs = trust.workspace.ancestors().skip(1);
    let files = dirs.flat_map(|dir| names.iter().map(move |name| dir.join(name)));
    // An ancestor may have been an earlier run's workspace, so a link here is not followed.
    files.filter(|file| file.symlink_metadata().is_ok_and(|found| found.is_file())).collect()
}

/// Protects `path`, and the links that lead to it, without the user having asked.
fn protect_by_default(contract: &mut Contract, base: Base, path: &Path) {
    let path = base.absolute(path);
    let paths = resolve(&path).map_or(vec![path], |found| [found.links, vec![found.real]].concat());
    contract
        .protected
        .extend(paths.into_iter().map(|path| Protection { path, source: Source::Default }));
}
