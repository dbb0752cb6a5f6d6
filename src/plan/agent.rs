//! Turns the user's call of a CLI into the one that is launched: the native session is named,
//! the pins are merged with the user's settings, and the CLI's own sandbox gives way to ours.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tracing::debug;

use super::context::Context;
use super::continuity::{Memory, MemorySettings};
use super::environment::Env;
use super::host::Host;
use super::model::{self, Model};
use super::not_carried::NotCarried;
use super::paths::RunPaths;
use super::pins::{Given, profile_file, take_inner_sandbox, user_settings};
use super::sources::{Origin, Sources};
use crate::error::Result;
use crate::harness::conformance::Coverage;
use crate::harness::invocation::{Invocation, Mode};
use crate::harness::settings::{self, Placeholders, Style};
use crate::harness::{Additions, Harness, Object};

/// What is known of the CLI and of its native sessions before a run starts.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Native {
    pub resumed: Option<String>,
    /// Whether the resumed session began in another directory.
    pub elsewhere: bool,
    pub minted: Option<String>,
    /// Whether the run branches off the resumed session rather than adding to it.
    pub forked: bool,
    /// Whether the run opens at the CLI's picker, and so may continue any session that it lists.
    pub picks: bool,
    pub coverage: Coverage,
}

#[derive(Default)]
pub struct Agent {
    pub argv: Vec<OsString>,
    /// Variables that the contract adds, and that `--env` may override.
    env: Env,
    /// Variables that nothing may override.
    pinned_env: Env,
    pub model: Model,
    /// The user asked the CLI's own sandbox for read-only, so ours must be.
    pub read_only: bool,
    /// The content of the run's settings file, if the arguments name it.
    pub settings_file: Option<String>,
    pub memory: Option<Memory>,
    pub not_carried: Vec<NotCarried>,
}

impl Agent {
    fn without_harness(command: &[OsString], context: &Context) -> Self {
        let model = Model::bare(context);
        let variables =
            model.proxy_variables(context.rules.restricts_network(), context.paths.port);
        let pinned_env = variables.into_iter().map(|(name, value)| (name, value.into())).collect();
        let mut agent = Self { pinned_env, model, ..Self::default() };
        agent.set_argv(command.to_vec());
        agent
    }

    /// The agent's whole environment. Each layer overrides those before it.
    pub fn complete_env(&self, mut env: Env, requested: Env) -> Env {
        env.extend(self.env.clone());
        env.extend(requested);
        self.model.keys.mask_env(&mut env);
        env.extend(self.pinned_env.clone());
        env
    }

    fn set_argv(&mut self, argv: Vec<OsString>) {
        self.argv = argv;
        for arg in &mut self.argv {
            self.model.keys.scrub_os(arg);
        }
    }
}

pub fn prepare(
    harness: Option<&Harness>,
    command: &[OsString],
    native: &Native,
    context: &Context,
    warnings: &mut Vec<String>,
) -> Result<Agent> {
    let Some(harness) = harness else { return Ok(Agent::without_harness(command, context)) };
    let Context { host, paths, workspace, rules, carried, .. } = *context;
    let mut call = Invocation::new(harness, command);
    call.check("the arguments", &paths.home, workspace)?;
    call.check_complete()?;
    let from_policy = rules.args.get(&harness.name).cloned().unwrap_or_default();
    let alone: Vec<OsString> =
        [&harness.name].into_iter().chain(&from_policy).map(Into::into).collect();
    Invocation::new(harness, &alone).check("the policy's args", &paths.home, workspace)?;

    let mode = call.mode();
    debug!(?mode, resumed = native.resumed, minted = native.minted, "the CLI's call");
    let (mut given, mut profile) = (Given::default(), None);
    let mut from_files = Object::new();
    if mode != Mode::Utility {
        name_session(&mut call, native, context, &from_policy)?;
        given = Given::read(&call, host.base(workspace))?;
        profile = profile_file(&call);
        from_files = user_settings(harness, profile.as_ref(), carried);
    }
    let named = named_variables(harness, &from_files, &given.settings, host);
    let env = named.clone().into_iter().chain(context.env.clone()).collect();
    let sources = Sources::new(&call, workspace, &env, &given, profile, carried);
    let memory_settings = MemorySettings::read(harness, &sources, context);
    let model = model::plan(harness, sources, context, warnings)?;
    let mut agent = Agent { env: named, model, ..Agent::default() };
    let (memory, pin_of_memory) =
        memory_settings.plan(harness, &agent.model, context, &mut agent.not_carried)?;
    agent.memory = memory;
    agent.model.pins.push(pin_of_memory);
    let mut pins = pin_model(harness, context, &mut agent);
    if mode == Mode::Utility {
        if call.args.words().next().is_some() {
            warnings.push("what this command changes stays in the session's private HOME".into());
        }
        agent.set_argv(call.argv());
        return Ok(agent);
    }

    if context.confined {
        let mut files = vec![from_files];
        if let Some(file) = &harness.settings.project_file {
            files.push(settings::read(file, &workspace.join(file)));
        }
        agent.read_only = take_inner_sandbox(&mut call, &given.settings, &files)?;
    }
    if context.confined && rules.notes != Some(false) {
        settings::merge(&mut pins, harness.notes.pins(&given.settings));
        let placeholders = Placeholders { home: &paths.home, workspace, env: &|_| None };
        for (name, value) in harness.notes.variables(&placeholders) {
            agent.env.insert(name, value.into());
        }
    }
    add_from_contract(&mut call, mode, context, &mut pins, &mut agent);
    pin(&mut call, given, pins, paths, &mut agent, warnings);
    call.check("the final arguments", &paths.home, workspace)?;
    if agent.read_only {
        warnings.push("the CLI's sandbox was set to read-only, so this run is read-only".into());
    }
    agent.set_argv(call.argv());
    Ok(agent)
}

/// The caller's variables that the CLI's settings name, such as a provider's key.
fn named_variables(harness: &Harness, from_files: &Object, given: &Object, host: &Host) -> Env {
    let mut effective = from_files.clone();
    settings::merge(&mut effective, given.clone());
    let mut env = Env::new();
    for path in &harness.environment.named_by {
        for name in settings::strings_at(&effective, path) {
            if let Some(value) = host.var(name) {
                env.insert(name.into(), value.into());
            }
        }
    }
    env
}

/// Adds the arguments, settings and variables that the contract has for this kind of run.
fn add_from_contract(
    call: &mut Invocation,
    mode: Mode,
    context: &Context,
    pins: &mut Object,
    agent: &mut Agent,
) {
    let (harness, rules) = (call.harness, context.rules);
    let lookup = |name: &str| Some(context.env.get(name)?.to_string_lossy().into_owned());
    let placeholders =
        Placeholders { home: &context.paths.home, workspace: context.workspace, env: &lookup };
    let conditions: [(&Additions, bool); 5] = [
        (&harness.always, true),
        (&harness.interactive, mode == Mode::Interactive),
        (&harness.confined, context.confined),
        (&harness.unattended, rules.unattended == Some(true)),
        (&harness.mcp, rules.mcp == Some(true)),
    ];
    let applying = conditions.into_iter().filter(|(_, applies)| *applies).map(|(it, _)| it);
    for additions in applying.chain(&agent.model.pins) {
        // A flag that the user gave is not repeated, but their MCP servers come beside ours.
        let repeats = std::ptr::eq(additions, &harness.mcp);
        let headless = if mode == Mode::Headless { &additions.headless_args[..] } else { &[] };
        for args in [&additions.args[..], headless] {
            if repeats || call.args.find(args).is_none() {
                let filled: Vec<_> = args.iter().filter_map(|arg| placeholders.fill(arg)).collect();
                call.args.push(&harness.syntax, &filled);
            }
        }
        settings::merge(pins, placeholders.fill_object(&additions.settings).unwrap_or_default());
        agent.env.extend(additions.env.iter().map(|(name, value)| (name.clone(), value.into())));
    }
}

/// Adds the policy's arguments, and those that resume or name the native session.
fn name_session(
    call: &mut Invocation,
    native: &Native,
    context: &Context,
    from_policy: &[String],
) -> Result<()> {
    let Context { paths, workspace, .. } = context;
    if let Some(id) = &native.resumed {
        let placeholders = Placeholders { home: &paths.home, workspace, env: &|_| None };
        let elsewhere = if native.elsewhere { &call.harness.resume.elsewhere[..] } else { &[] };
        let elsewhere: Vec<_> = elsewhere.iter().filter_map(|arg| placeholders.fill(arg)).collect();
        call.resume(id, &elsewhere);
    }
    call.args.push(&call.harness.syntax, from_policy);
    call.check_complete()?;
    if let Some(id) = &native.minted {
        call.mint(id)?;
    }
    Ok(())
}

/// Pins the variables that lead to the gateway and the proxy. Returns them as settings too,
/// where the CLI lets a settings file override its environment.
fn pin_model(harness: &Harness, context: &Context, agent: &mut Agent) -> Object {
    let restricted = context.rules.restricts_network();
    let mut variables = agent.model.proxy_variables(restricted, context.paths.port);
    variables.extend(agent.model.pins.iter().flat_map(|pin| pin.env.clone()));
    agent.pinned_env.extend(variables.iter().map(|(name, value)| (name.clone(), value.into())));
    let table = harness.gateway.env_in.iter().find_map(|table| table.strip_prefix("settings:"));
    let mut pins = Object::new();
    if let Some(table) = table {
        pins.insert(table.into(), variables.into_iter().collect::<Value>());
    }
    pins
}

/// Lays `pins` over the settings that the user gave, and puts the result in the arguments.
fn pin(
    call: &mut Invocation,
    given: Given,
    pins: Object,
    paths: &RunPaths,
    agent: &mut Agent,
    warnings: &mut Vec<String>,
) {
    let Harness { settings: channel, syntax, inner_sandbox, .. } = call.harness;
    let Some(flag) = channel.flags.first() else { return };
    if pins.is_empty() {
        return;
    }
    let mut merged = Value::from(given.settings);
    let held_key = agent.model.keys.mask(&Origin::Arguments, &mut merged);
    let Value::Object(mut merged) = merged else { return };
    let own = if held_key { merged.clone() } else { Object::new() };
    for key in settings::merge(&mut merged, pins.clone()) {
        // The gateway and the proxy take over what the user set for these.
        let is_taken_over =
            key.rsplit('.').next().is_some_and(|name| agent.pinned_env.contains_key(name))
                || agent.model.vendor.as_ref().is_some_and(|vendor| vendor.takes_over(&key))
                || agent.model.pins.iter().any(|pin| pin.settings.contains_key(&key));
        // The limits that these stand for have become the run's.
        let is_carried_over = inner_sandbox.keys.contains(&key)
            || inner_sandbox.limits.as_ref().is_some_and(|it| it.enabled_by.as_ref() == Some(&key));
        if !is_carried_over && !is_taken_over {
            warnings.push(format!("the setting `{key}` is pinned by stockade; yours is ignored"));
        }
    }
    let values: Vec<OsString> = match channel.style {
        Style::KeyValue => {
            if held_key {
                call.args.take(&channel.flags);
            }
            let rendered = own
                .iter()
                .chain(&pins)
                .filter_map(|(key, value)| settings::render_key_value(key, value));
            rendered.map(Into::into).collect()
        }
        Style::Json => {
            call.args.take(&channel.flags);
            let json = Value::Object(merged).to_string();
            // What was in a file may be secret, and arguments are visible to every user.
            if given.file.is_some() || held_key {
                agent.settings_file = Some(json);
                vec![paths.settings_file.clone().into()]
            } else {
                vec![json.into()]
            }
        }
    };
    for value in values {
        call.args.push(syntax, &[flag.into(), value]);
    }
}

impl Native {
    /// The session that this run's records should go to, where that is known.
    pub fn expected(&self) -> Option<&str> {
        let continued = if self.forked { None } else { self.resumed.as_deref() };
        self.minted.as_deref().or(continued)
    }
}
