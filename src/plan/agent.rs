//! Turns the user's call of a CLI into the one that is launched: the native session is named,
//! the pins are merged with the user's settings, and the CLI's own sandbox gives way to ours.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::context::Context;
use super::environment::Env;
use super::model::{self, Model};
use super::paths::RunPaths;
use super::pins::{Given, profile_file, take_inner_sandbox, user_settings};
use super::policy::Network;
use super::sources::{Origin, Sources};
use super::upstream::Upstream;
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
    pub coverage: Coverage,
}

#[derive(Default)]
pub struct Agent {
    pub argv: Vec<OsString>,
    pub env: Env,
    /// Variables that nothing may override.
    pub pinned_env: Env,
    pub model: Model,
    /// The user asked the CLI's own sandbox for read-only, so ours must be.
    pub read_only: bool,
    /// The content of the run's settings file, if the arguments name it.
    pub settings_file: Option<String>,
    pub warnings: Vec<String>,
}

impl Agent {
    pub fn without_harness(
        command: &[OsString],
        env: &Env,
        network: Network,
        paths: &RunPaths,
    ) -> Self {
        let var =
            |name: &str| Some(env.get(name)?.to_str()?.to_owned()).filter(|it| !it.is_empty());
        let model = Model::bare(Upstream::new(var, Vec::new()));
        let variables = model.proxy_variables(network != Network::Open, paths.port).into_iter();
        let pinned_env = variables.map(|(name, value)| (name, value.into())).collect();
        Self { argv: command.to_vec(), pinned_env, model, ..Self::default() }
    }
}

pub fn prepare(
    harness: &Harness,
    command: &[OsString],
    native: &Native,
    context: Context,
) -> Result<Agent> {
    let Context { host, paths, workspace, rules, .. } = context;
    let syntax = &harness.syntax;
    let mut call = Invocation::new(harness, command);
    call.check("the arguments", &paths.home, workspace)?;
    call.check_complete()?;
    let from_policy = rules.args.get(&harness.name).cloned().unwrap_or_default();
    let alone: Vec<OsString> =
        [&harness.name].into_iter().chain(&from_policy).map(Into::into).collect();
    Invocation::new(harness, &alone).check("the policy's args", &paths.home, workspace)?;

    let mut agent = Agent::default();
    let mode = call.mode();
    let (mut given, mut profile) = (Given::default(), None);
    let mut from_files = Object::new();
    if mode != Mode::Utility {
        name_session(&mut call, native, &context, &from_policy)?;
        (given, profile) = (Given::read(&call, &context)?, profile_file(&call));
        from_files = user_settings(harness, profile.as_ref(), context.carried);
    }
    let mut effective = from_files.clone();
    settings::merge(&mut effective, given.settings.clone());
    for path in &harness.environment.named_by {
        let names = settings::strings_at(&effective, path).into_iter();
        agent
            .env
            .extend(names.filter_map(|name| Some((name.to_owned(), host.var(name)?.to_owned()))));
    }
    let env = agent.env.clone().into_iter().chain(context.env.clone()).collect();
    let sources = Sources::new(
        &call,
        workspace,
        &env,
        (&given.settings, given.file.as_deref()),
        profile,
        context.carried,
    );
    agent.model = model::plan(harness, sources, &context)?;
    let mut pins = pin_model(harness, &context, &mut agent);
    if mode == Mode::Utility {
        if call.args.words().next().is_some() {
            agent
                .warnings
                .push("what this command changes stays in the session's private HOME".into());
        }
        return Ok(Agent { argv: call.argv(), ..agent });
    }
    let lookup = |name: &str| Some(context.env.get(name)?.to_string_lossy().into_owned());
    let placeholders = Placeholders { home: &paths.home, workspace, env: &lookup };
    let fill =
        |args: &[String]| -> Vec<_> { args.iter().filter_map(|a| placeholders.fill(a)).collect() };
    if context.confined {
        let project = harness
            .settings
            .project_file
            .as_ref()
            .map(|file| settings::read(file, &workspace.join(file)));
        agent.read_only = take_inner_sandbox(
            &mut call,
            &given.settings,
            &[from_files, project.unwrap_or_default()],
        )?;
    }

    let conditions: [(&Additions, bool); 5] = [
        (&harness.always, true),
        (&harness.interactive, mode == Mode::Interactive),
        (&harness.confined, context.confined),
        (&harness.unattended, rules.unattended == Some(true)),
        (&harness.mcp, rules.mcp == Some(true)),
    ];
    let applying =
        conditions.into_iter().filter_map(|(additions, applies)| applies.then_some(additions));
    for additions in applying.chain(&agent.model.pins) {
        let headless = if mode == Mode::Headless { &additions.headless_args[..] } else { &[] };
        for args in [&additions.args[..], headless] {
            // The user's own servers come beside ours.
            if call.args.find(args).is_none() || std::ptr::eq(additions, &harness.mcp) {
                call.args.push(syntax, &fill(args));
            }
        }
        settings::merge(
            &mut pins,
            placeholders.fill_object(&additions.settings).unwrap_or_default(),
        );
        agent.env.extend(additions.env.iter().map(|(name, value)| (name.clone(), value.into())));
    }
    pin(&mut call, given, pins, paths, &mut agent);
    call.check("the final arguments", &paths.home, workspace)?;
    Ok(Agent { argv: call.argv(), ..agent })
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
        let elsewhere = call.harness.resume.elsewhere.iter().filter(|_| native.elsewhere);
        call.resume(id, &elsewhere.filter_map(|arg| placeholders.fill(arg)).collect::<Vec<_>>());
    }
    call.args.push(&call.harness.syntax, from_policy);
    call.check_complete()?;
    native.minted.iter().try_for_each(|id| call.mint(id))
}

/// Pins the variables that lead to the gateway and the proxy. Returns them as settings too,
/// where the CLI lets a settings file override its environment.
fn pin_model(harness: &Harness, context: &Context, agent: &mut Agent) -> Object {
    let restricted = context.rules.restricts_network();
    let mut variables = agent.model.proxy_variables(restricted, context.paths.port);
    variables.extend(agent.model.pins.iter().flat_map(|pin| pin.env.clone()));
    agent.pinned_env.extend(variables.iter().map(|(name, value)| (name.clone(), value.into())));
    let table = harness.gateway.env_in.iter().find_map(|table| table.strip_prefix("settings:"));
    let variables = variables.into_iter().map(|(name, value)| (name, Value::from(value)));
    table.map(|table| (table.to_owned(), variables.collect())).into_iter().collect()
}

fn pin(call: &mut Invocation, given: Given, pins: Object, paths: &RunPaths, agent: &mut Agent) {
    let Harness { settings: channel, syntax, inner_sandbox, .. } = call.harness;
    let Some(flag) = channel.flags.first().filter(|_| !pins.is_empty()) else { return };
    let mut merged = Value::from(given.settings);
    let held_key = agent.model.keys.mask(&Origin::Arguments, &mut merged);
    let Value::Object(mut merged) = merged else { return };
    let own = if held_key { merged.clone() } else { Object::new() };
    for key in settings::merge(&mut merged, pins.clone()) {
        // The gateway and the proxy take over what the user set for these.
        let is_taken_over =
            key.rsplit('.').next().is_some_and(|name| agent.pinned_env.contains_key(name))
                || agent.model.pins.iter().any(|pin| pin.settings.contains_key(&key));
        if !inner_sandbox.keys.contains(&key) && !is_taken_over {
            agent
                .warnings
                .push(format!("the setting `{key}` is pinned by stockade; yours is ignored"));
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
    values.into_iter().for_each(|value| call.args.push(syntax, &[flag.into(), value]));
}

impl Native {
    /// The session that this run's records should go to, where that is known.
    pub fn expected(&self) -> Option<&str> {
        self.minted.as_deref().or(self.resumed.as_deref().filter(|_| !self.forked))
    }
}
