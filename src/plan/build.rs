//! Builds a Plan.

use super::agent::{self, Agent, Native};
use super::budget::Limits;
use super::carry::{self, How};
use super::context::Context;
use super::enforcement::{self, Enforcement, Kernel, Mode, unavailable};
use super::environment::{self, Env};
use super::host::Host;
use super::model::Model;
use super::options::{Options, User};
use super::paths::RunPaths;
use super::policy::Rules;
use super::resolved::{Launch, Plan};
use super::toolchains::{self, Toolchains};
use super::trust::Trust;
use super::{git, grants, hosts, protections, python};
use crate::contract::{Access, Grant, Source};
use crate::error::{Code, Result};
use crate::harness::Harness;

const DEFAULT_UNDO_LIMIT: u64 = 1 << 30;

pub fn build(
    options: &Options,
    harness: Option<&Harness>,
    native: Native,
    place: RunPaths,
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
            let context = Context { host, paths: place, workspace, rules, carried, env, confined };
            agent::prepare(harness, &options.command, native, context)?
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
    protections::protect_link_targets(&mut contract, host.base(workspace));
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
    check_limits(&rules.limits, harness, model.outline.off.as_deref())?;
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

/// Refuses the limits that nothing could hold. `off` says why there is no gateway.
fn check_limits(limits: &Limits, harness: Option<&Harness>, off: Option<&str>) -> Result<()> {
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
    if let Some(why) = off.filter(|_| requested_only && !limits.require_model.is_empty()) {
        let name = &harness.name;
        let what =
            format!("{name} does not record the served model, and there is no gateway: {why}");
        return Err(unavailable(what, "Leave out --require-model."));
    }
    Ok(())
}
