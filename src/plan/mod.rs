//! The Plan: a policy, a write contract and a harness, resolved into one plain value.
//! Building it reads the host and changes nothing, so `--dry-run` prints exactly what would run.

pub mod agent;
mod base;
pub mod budget;
pub mod carry;
pub mod enforcement;
pub mod environment;
pub mod explain;
mod git;
mod grants;
pub mod host;
pub mod hosts;
pub mod keys;
pub mod model;
pub mod options;
mod pins;
pub mod policy;
mod providers;
mod python;
mod sources;
pub mod toolchains;
pub mod trust;
pub mod upstream;

use std::ffi::OsString;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::contract::{Access, Contract, Grant, Source};
use crate::error::{Code, Result};
use crate::harness::Harness;
use crate::os_text;
use agent::{Agent, Native};
use carry::{Carried, How};
use enforcement::{Enforcement, Kernel, Mode};
use environment::Env;
use host::Host;
use model::Model;
use options::{Options, User};
use policy::{Network, Rules};
use toolchains::Toolchains;
use trust::Trust;

const DEFAULT_UNDO_LIMIT: u64 = 1 << 30;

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
    /// The loopback port of the gateway and the egress proxy, or 0 if none is bound.
    #[serde(default)]
    pub port: u16,
}

impl Place {
    /// Where the agent reaches its supervisor: beside its TMPDIR, so that it cannot be replaced.
    pub fn socket(&self) -> PathBuf {
        self.tmp.with_extension("sock")
    }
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
    pub allow_hosts: Vec<hosts::Rule>,
    pub port: u16,
    pub user: Option<User>,
    pub timeout_ms: Option<u64>,
    pub undo_limit: u64,
    pub undo_all: bool,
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
    pub model_timeout_ms: Option<u64>,
    #[serde(rename = "gateway", serialize_with = "outline")]
    pub model: Model,
    pub limits: budget::Limits,
    pub login_writeback: bool,
    pub strict: bool,
    /// The CLI's own sandbox was set to read-only, which took the write grants away.
    pub read_only: bool,
    pub warnings: Vec<String>,
    #[serde(skip)]
    pub settings_file: Option<String>,
}

fn outline<S: serde::Serializer>(model: &Model, serializer: S) -> Result<S::Ok, S::Error> {
    model.outline.serialize(serializer)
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
    let wanted = |how| match how {
        How::Login if rules.login_writeback == Some(true) => true,
        _ => rules.carry_settings != Some(false),
    };
    let carried = harness.map(|harness| carry::find(harness, &trust, wanted, &mut warnings));
    let mut carried = carried.unwrap_or_default();
    let network = rules.network.unwrap_or_default();
    let inherited = environment::inherited(host, harness, &place, workspace);
    let requested = environment::requested(&rules.env, host, harness, &place, workspace)?;
    let mut env: Env = inherited.into_iter().chain(requested.clone()).collect();
    let agent = match harness {
        None => Agent::without_harness(&options.command, &env, network, &place),
        Some(harness) => {
            let (place, rules, native, confined) = (&place, &rules, &native, mode != Mode::None);
            let (carried, env) = (&carried, &env);
            let context =
                agent::Context { host, place, workspace, rules, native, carried, env, confined };
            agent::prepare(harness, &options.command, context)?
        }
    };
    let mut model = agent.model;
    let helpers = model.helper_files(&host.home);
    carried.retain(|file| !helpers.contains(&file.from));
    warnings.append(&mut model.warnings);
    warnings.extend(agent.warnings);
    if agent.read_only {
        contract.make_read_only();
        warnings.push("the CLI's sandbox was set to read-only, so this run is read-only".into());
    }

    let search = env.get("PATH").cloned().unwrap_or_default();
    let name = agent.argv.first().cloned().unwrap_or_default();
    let program = toolchains::find_program(&name, &search, workspace)?;
    let mut tools = Toolchains::find(&trust, &search);
    tools.command(&program);
    env.extend(tools.env.into_iter().chain(agent.env).chain(requested));
    model.keys.mask_env(&mut env);
    env.extend(agent.pinned_env);
    let mut argv = agent.argv;
    argv.iter_mut().for_each(|arg| model.keys.scrub_os(arg));

    let reads = grants::settings_reads(&carried, harness, &trust);
    contract.grants.extend(reads.map(|path| Grant::new(path, Access::Read, Source::Settings)));
    let this_run = Trust::of_this_run(host, workspace, &rules.contract);
    for environment in &options.environments {
        tools.reads.extend(python::reads(environment, &this_run, &mut warnings)?);
    }
    contract.grants.extend(
        tools.reads.into_iter().map(|path| Grant::new(path, Access::Read, Source::Toolchain)),
    );
    git::add(&mut contract, workspace, host, mode == Mode::Full);
    if let Some(harness) = harness {
        grants::add_fixed_temp_dirs(&mut contract, harness, options.uid());
    }
    grants::add_defaults(&mut contract, workspace, harness, &place, network, host);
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
    model.check(&contract, &trust, mode != Mode::None)?;
    check_mcp(&rules, harness)?;
    rules.limits.check(harness, model.outline.off.as_deref())?;
    let login_writeback = rules.login_writeback != Some(false);
    warnings.extend(carry::login_warnings(&model.logins, &carried, login_writeback));
    let undescribed = harness.map(|it| carry::undescribed_logins(it, &carried)).unwrap_or_default();
    warnings.extend(carry::rotation_warning(&undescribed));
    warnings.extend(network_warnings(&rules, &model).map(Into::into));

    let mut enforcement = Enforcement::of(mode, kernel);
    if mode != Mode::None && harness.is_some_and(|harness| !harness.confined.settings.is_empty()) {
        enforcement.inner_sandbox = Some("off".into());
    }
    let launch = Launch {
        workspace: workspace.to_owned(),
        program,
        argv,
        env,
        contract,
        enforcement,
        network,
        allow_hosts: [rules.allow_hosts, model.hosts.clone()].concat(),
        port: place.port,
        user: options.user,
        timeout_ms: rules.timeout_ms,
        undo_limit: rules.undo_limit_bytes.unwrap_or(DEFAULT_UNDO_LIMIT),
        undo_all: rules.undo_all == Some(true),
    };
    Ok(Plan {
        launch,
        place,
        policy: options.policy.clone(),
        native,
        carried,
        idle_timeout_ms: rules.idle_timeout_ms,
        model_timeout_ms: rules.model_timeout_ms,
        model,
        limits: rules.limits,
        login_writeback,
        strict: rules.strict == Some(true),
        read_only: agent.read_only,
        warnings,
        settings_file: agent.settings_file,
    })
}

fn check_mcp(rules: &Rules, harness: Option<&Harness>) -> Result<()> {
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

fn network_warnings(rules: &Rules, model: &Model) -> impl Iterator<Item = &'static str> + use<> {
    let any = |test: fn(&hosts::Rule) -> bool| rules.allow_hosts.iter().any(test);
    let resolves =
        model.upstream.has_proxy() && rules.restricts_network() && any(hosts::Rule::is_by_name);
    let warnings = [
        (
            resolves,
            "your proxy resolves allowed names itself, so it must keep them from private addresses",
        ),
        (
            any(hosts::Rule::is_localhost),
            "`localhost` leads to a loopback address; allow 127.0.0.1 instead",
        ),
    ];
    warnings.into_iter().filter_map(|(applies, warning)| applies.then_some(warning))
}

fn check_user(user: Option<User>) -> Result<()> {
    if user.is_some() && !nix::unistd::geteuid().is_root() {
        return Err(
            Code::InvalidArguments.error("--user needs root", "Leave it out, or run as root.")
        );
    }
    Ok(())
}
