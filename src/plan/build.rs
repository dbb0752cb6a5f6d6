//! Builds a Plan, as one list of steps. It reads the host and changes nothing.

use std::path::Path;

use tracing::info_span;

use super::agent::{self, Native};
use super::config::guards;
use super::context::Context;
use super::continuity::{self, Continuity};
use super::endpoints::{self, Named};
use super::enforcement::{self, Enforcement, Kernel, Mode};
use super::host::Host;
use super::logins::Reach;
use super::named_files::{self, NamedFiles};
use super::options::Options;
use super::paths::RunPaths;
use super::policy::{DEFAULT_JOURNAL_LIMIT, Network};
use super::resolved::{Launch, Plan};
use super::toolchains::{self, Toolchains};
use super::trust::Trust;
use super::{
    added_dirs, carry, checks, credentials, decisions, environment, git, grants, hiding,
    inner_sandbox, linker, login_files, private_files, protections, python, referred, repository,
    settings_above, shared_tmp, shield, tools,
};
use super::{chosen_limits, guarded, working_dir};
use crate::contract::Source;
use crate::error::Result;
use crate::harness::Harness;

const DEFAULT_UNDO_LIMIT: u64 = 1 << 30;

pub fn build(
    options: &Options,
    harness: Option<&Harness>,
    native: Native,
    paths: RunPaths,
    host: &Host,
) -> Result<Plan> {
    let _span = info_span!("plan", session = paths.session).entered();
    let (mut rules, workspace) = (options.rules(), options.workspace.as_path());
    let (given, login) = (options.given_rules(), rules.uses_login());
    let mut warnings = options.layers.warnings.clone();

    let kernel = Kernel::probe();
    let mode = enforcement::choose(options.enforcement, kernel)?;
    let confined = mode != Mode::None;
    decisions::log_request(options, harness, mode);
    checks::user(options.user)?;

    let base = host.base(workspace);
    chosen_limits::keep(harness, &options.command, &mut rules, base, &mut warnings)?;

    // The grants that were asked for come first, since they decide which paths can be trusted.
    let ungranted = added_dirs::grant(harness, &options.command, &mut rules, workspace, host)?;
    let mut contract = grants::requested(&rules.contract, workspace, host)?;
    let trust = Trust::new(host, workspace, &contract);
    let is_shim = options.shim.is_some();
    working_dir::check(
        harness,
        &options.command,
        workspace,
        is_shim,
        &contract,
        host,
        &mut warnings,
    )?;
    let mut descriptors = Vec::new();
    if options.passes_descriptors {
        descriptors = named_files::descriptors(&options.command)?;
    }
    let named_files = NamedFiles::find(harness, &options.command, &descriptors, &rules, &trust);

    // The CLI's call, and its way to the model.
    let mut carried = carry::find(harness, &rules, &trust, &mut warnings);
    let mut cli_limits = inner_sandbox::Limits::default();
    if confined && let Some(harness) = harness {
        let (command, warnings) = (&options.command, &mut warnings);
        cli_limits =
            inner_sandbox::carry_over(harness, command, &carried, &trust, &mut rules, warnings)?;
    }
    let requested = environment::requested(&rules.env, host, harness, &paths, workspace)?;
    let mut env = environment::inherited(host, harness, &paths, workspace);
    let surroundings = tools::Surroundings {
        trust: &trust,
        paths: &paths,
        requested: &requested,
        denied: cli_limits.denied_variables(),
        carries_settings: rules.carry_settings != Some(false),
        has_json_contract: rules.has_json_contract(),
    };
    let tools = tools::prepare(&surroundings, &mut env)?;
    env.extend(requested.clone());
    let project = git::main_checkout(&trust);
    let context = Context {
        host,
        paths: &paths,
        workspace,
        project: &project,
        trust: &trust,
        rules: &rules,
        carried: &carried,
        env: &env,
        confined,
        is_brokered: mode == Mode::Full,
    };
    let mut agent = agent::prepare(harness, &options.command, &native, &context, &mut warnings)?;
    carry::leave_out(&mut carried, &agent.model.helper_files(&host.home));
    if agent.read_only {
        contract.make_read_only();
    }
    cli_limits.deny_writes(&mut contract, &trust)?;

    // The program, and the installs that it and its commands run from.
    let search = env.get("PATH").cloned().unwrap_or_default();
    let name = agent.argv.first().cloned().unwrap_or_default();
    let program = toolchains::find_program(&name, &search, workspace)?;
    let toolchains = Toolchains::find(&trust, &search, &program);
    let mut tools = tools::prefixes::find(&surroundings, &env, tools, &toolchains.prefixes);
    let own_env = env.clone();
    let mut env = agent.complete_env(env, requested.clone());
    if !agent.model.shield_dirs(&paths).is_empty() {
        linker::narrow(&mut env, &requested, &trust, &mut tools.omissions);
    }
    cli_limits.check_variables(&env, &requested, host)?;
    let this_run = Trust::of_this_run(host, workspace, &rules.contract);
    let python_reads = python::reads(&options.environments, &this_run, &mut warnings)?;

    let run = referred::Run {
        command: &options.command,
        rules: &rules,
        trust: &trust,
        carried: &carried,
        env: &env,
        private_home: &paths.home,
    };
    let referred = referred::find(harness, &run, &mut agent.model)?;

    // Grants. The session's own come after the state directory has been cut out of the rest.
    grants::add_settings(&mut contract, &carried, harness, workspace);
    named_files.grant_inputs(&mut contract);
    grants::add_reads(&mut contract, referred.reads.clone(), Source::Settings);
    grants::add_reads(
        &mut contract,
        repository::shared_settings(harness, &project, &trust, &rules),
        Source::Settings,
    );
    grants::add_reads(&mut contract, toolchains.reads, Source::Toolchain);
    grants::add_reads(&mut contract, tools.reads.clone(), Source::Toolchain);
    grants::add_reads(&mut contract, python_reads, Source::Toolchain);
    let root = repository::root(&trust, &rules, &mut tools.omissions);
    git::add(&mut contract, workspace, root, host, mode == Mode::Full);
    grants::add_fixed_temp_dirs(&mut contract, harness, options.uid());
    grants::add_system(&mut contract, &host.home, rules.restricts_network());
    let git_run = git::user::Surroundings::new(&trust, &contract, &rules, options.user);
    let mut git_settings = git::user::prepare(&git_run, &env, &mut tools);
    grants::add_reads(&mut contract, git_settings.reads.clone(), Source::Settings);
    grants::cut_out(&mut contract, &host.state_dir);
    cli_limits.deny_reads(&mut contract, workspace, &program, &mut warnings)?;
    guards::check_hidden(options, &contract, &carried, harness, host)?;
    hiding::apply(&mut contract, &mut carried, workspace, &program)?;
    git_settings.copies.retain(|copy| contract.hiding_of(&copy.from).is_none());
    let with_credentials = credentials::Surroundings {
        trust: &trust,
        contract: &contract,
        rules: &rules,
        paths: &paths,
        requested: &requested,
        mode,
        needs_pushes: !given.allow_push.is_empty(),
    };
    let credentials =
        credentials::prepare(&with_credentials, &mut env, &mut tools, &mut git_settings)?;
    grants::add_session(&mut contract, &paths, agent.settings_file.is_some());
    if confined && options.uid() == 0 {
        private_files::withhold(&mut contract, options.user.map(|user| user.gid));
    }
    tools::prefixes::hide(&mut tools, &mut contract, mode);
    grants::add_reads(&mut contract, agent.model.shield_dirs(&paths), Source::Session);
    tools.scripts.extend(agent.model.vendor_files());
    grants::add_reads(&mut contract, tools.wrapper_dir(&paths), Source::Session);
    let program = tools.wrap(&name, program, &paths, &mut env);

    // Protections. Lifting comes last, so that it reaches those that were derived from others.
    protections::add_defaults(&mut contract, workspace, harness, host);
    guards::check_project_files(&mut contract, workspace, host);
    protections::add_link_targets(&mut contract, host.base(workspace));
    if confined {
        guarded::protect(&mut contract, options, &rules, host, &mut warnings)?;
    }
    protections::lift(&mut contract, &rules.unprotect);
    if confined {
        guards::protect_user_files(&mut contract, workspace, host);
    }
    protections::list_checked(&mut contract);
    grants::simplify(&mut contract);
    grants::classify(&mut contract, workspace);
    if confined {
        named_files.grant_outputs(&mut contract, mode)?;
    }
    if shared_tmp::is_wanted(options)? && mode == Mode::Full && !agent.read_only {
        contract.shared_dirs = shared_tmp::dirs(&contract, options, host);
        contract.shared_dirs.retain(|dir| !cli_limits.denies(&dir.path));
    }

    // What can be judged only once the contract is whole.
    contract.screen.shielded.push(paths.shield().join(shield::TOKEN_DIR));
    login_files::guard(&mut contract, harness, &carried, &trust, mode)?;
    hiding::screen(&mut contract, workspace, mode, &mut warnings)?;
    if confined {
        named_files.check_inputs(&contract)?;
        repository::complete(&mut contract, root, host, mode == Mode::Full, &mut tools.omissions);
    }
    settings_above::substitute(&mut contract, harness, &trust, mode, &mut tools.omissions);
    referred.complete(&mut contract, confined, &mut carried, &mut tools.omissions)?;
    let network = enforcement::network(mode, &rules);
    cli_limits.check_network(mode)?;
    enforcement::check(mode, &rules, &contract)?;
    agent.model.check(&contract, &trust)?;
    agent.model.choose_helper_search(&trust);
    agent.model.list_granted_secrets(&contract, &host.home, confined);
    checks::mcp(&given, harness)?;
    checks::limits(&rules.limits, harness, agent.model.outline.off.as_deref())?;
    let mut continuity = Continuity::default();
    if let Some(harness) = harness {
        let reach = Reach { contract: &contract, trust: &trust };
        let file = options.harness.as_deref().map(Path::new);
        warnings.extend(agent.model.complete_logins(harness, file, &carried, &reach));
        agent.model.complete_shield(referred.frozen(&carried), &mut contract, &paths, &mut env)?;
        let shield = agent.model.shield().filter(|_| mode == Mode::Full);
        let settled = continuity::Settled {
            harness,
            rules: &rules,
            trust: &trust,
            paths: &paths,
            project: &project,
            frozen: shield.map_or(&[], |shield| &shield.frozen),
        };
        continuity = Continuity::complete(&settled, agent.memory, &mut contract);
    }
    warnings.extend(checks::network_warnings(&rules, &agent.model.upstream));
    checks::network(&rules, &agent.model)?;
    let mut derived_local = Vec::new();
    if network == Network::External {
        let command = &options.command;
        let named = Named { harness, command, env: &own_env, carried: &carried, tools: &tools };
        derived_local = endpoints::derive(&named, &agent.model, &rules, &trust, &contract);
    } else if network.is_restricted() {
        // Every mode lets the CLI reach its model.
        derived_local.clone_from(&agent.model.local);
    }
    tools.complete(&mut contract, workspace, mode);
    let mut omissions = std::mem::take(&mut tools.omissions);
    for refused in ungranted.into_iter().chain(agent.not_carried) {
        omissions.announce(refused);
    }
    environment::remember_path(&mut env);
    if is_shim {
        omissions.add_set_for_call(host, harness, &env);
    }
    omissions.add_variables(host, harness, &env);
    warnings.extend(omissions.warnings);

    let settings = options.layers.settings(&options.policy_rules, &options.flag_rules, &rules);
    let launch = Launch {
        workspace: workspace.to_owned(),
        program,
        argv: agent.argv,
        descriptors,
        env,
        contract,
        enforcement: enforcement_of(mode, kernel, harness),
        network,
        allow_hosts: [rules.allow_hosts, agent.model.hosts.clone()].concat(),
        allow_local: rules.allow_local,
        derived_local,
        port: paths.port,
        user: options.user,
        timeout_ms: rules.timeout_ms,
        trace_reads: rules.trace_reads == Some(true),
        journal_limit: rules.journal_limit_bytes.unwrap_or(DEFAULT_JOURNAL_LIMIT),
        undo_limit: rules.undo_limit_bytes.unwrap_or(DEFAULT_UNDO_LIMIT),
        undo_all: rules.undo_all == Some(true),
    };
    referred.check_network(&launch)?;
    let mut plan = Plan {
        launch,
        place: paths,
        policy: options.policy_name().to_owned(),
        config_files: options.layers.files(),
        settings,
        native,
        carried,
        not_carried: omissions.all,
        continuity,
        tools,
        git_settings: git_settings.copies,
        credentials,
        idle_timeout_ms: rules.idle_timeout_ms,
        model_timeout_ms: rules.model_timeout_ms,
        model: agent.model,
        limits: rules.limits,
        login,
        receipt_dir: rules.receipt_dir,
        share_transcripts: rules.share_transcripts == Some(true),
        strict: rules.strict == Some(true),
        notes: confined && rules.notes != Some(false),
        read_only: agent.read_only,
        warnings,
        settings_file: agent.settings_file,
    };
    // The port is about to be free for anyone to take, so the agent must not be let through to it.
    if !plan.needs_listener() {
        plan.launch.port = 0;
    }
    decisions::log_plan(&plan, host);
    Ok(plan)
}

fn enforcement_of(mode: Mode, kernel: Kernel, harness: Option<&Harness>) -> Enforcement {
    let mut enforcement = Enforcement::of(mode, kernel);
    if mode != Mode::None && harness.is_some_and(|harness| !harness.confined.settings.is_empty()) {
        enforcement.inner_sandbox = Some("off".into());
    }
    enforcement
}
