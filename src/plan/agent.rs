//! Turns the user's call of a CLI into the one that is launched: the native session is named,
//! the pins are merged with the user's settings, and the CLI's own sandbox gives way to ours.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::carry::Carried;
use super::environment::Env;
use super::host::Host;
use super::model::{self, Model};
use super::policy::{Network, Rules};
use super::sources::{Origin, Sources};
use super::upstream::Upstream;
use super::{Place, enforcement};
use crate::error::{Code, Result};
use crate::harness::argv::Item;
use crate::harness::conformance::Coverage;
use crate::harness::invocation::{Invocation, Mode};
use crate::harness::settings::{self, Placeholders, Style};
use crate::harness::{Additions, Harness, Object};
use crate::input;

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

pub struct Context<'a> {
    pub host: &'a Host,
    pub place: &'a Place,
    pub workspace: &'a Path,
    pub rules: &'a Rules,
    pub native: &'a Native,
    pub carried: &'a [Carried],
    /// The agent's environment so far.
    pub env: &'a Env,
    pub confined: bool,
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
    /// The content of the place's settings file, if the arguments name it.
    pub settings_file: Option<String>,
    pub warnings: Vec<String>,
}

impl Agent {
    pub fn without_harness(
        command: &[OsString],
        env: &Env,
        network: Network,
        place: &Place,
    ) -> Self {
        let var =
            |name: &str| Some(env.get(name)?.to_str()?.to_owned()).filter(|it| !it.is_empty());
        let model = Model::bare(Upstream::new(var, Vec::new()));
        let variables = model.proxy_variables(network != Network::Open, place.port).into_iter();
        let pinned_env = variables.map(|(name, value)| (name, value.into())).collect();
        Self { argv: command.to_vec(), pinned_env, model, ..Self::default() }
    }
}

pub fn prepare(harness: &Harness, command: &[OsString], context: Context) -> Result<Agent> {
    let Context { host, place, workspace, rules, .. } = context;
    let syntax = &harness.syntax;
    let mut call = Invocation::new(harness, command);
    call.check("the arguments", &place.home, workspace)?;
    call.check_complete()?;
    let from_policy = rules.args.get(&harness.name).cloned().unwrap_or_default();
    let alone: Vec<OsString> =
        [&harness.name].into_iter().chain(&from_policy).map(Into::into).collect();
    Invocation::new(harness, &alone).check("the policy's args", &place.home, workspace)?;

    let mut agent = Agent::default();
    let mode = call.mode();
    let (mut given, mut profile) = (Given::default(), None);
    let mut from_files = Object::new();
    if mode != Mode::Utility {
        name_session(&mut call, &context, &from_policy)?;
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
    let placeholders = Placeholders { home: &place.home, workspace, env: &lookup };
    let fill =
        |args: &[String]| -> Vec<_> { args.iter().filter_map(|a| placeholders.fill(a)).collect() };
    if context.confined {
        let project = harness
            .settings
            .project_file
            .as_ref()
            .map(|file| read_settings(file, &workspace.join(file)));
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
    pin(&mut call, given, pins, place, &mut agent);
    call.check("the final arguments", &place.home, workspace)?;
    Ok(Agent { argv: call.argv(), ..agent })
}

/// Adds the policy's arguments, and those that resume or name the native session.
fn name_session(call: &mut Invocation, context: &Context, from_policy: &[String]) -> Result<()> {
    let Context { place, workspace, native, .. } = context;
    if let Some(id) = &native.resumed {
        let placeholders = Placeholders { home: &place.home, workspace, env: &|_| None };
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
    let mut variables = agent.model.proxy_variables(restricted, context.place.port);
    variables.extend(agent.model.pins.iter().flat_map(|pin| pin.env.clone()));
    agent.pinned_env.extend(variables.iter().map(|(name, value)| (name.clone(), value.into())));
    let table = harness.gateway.env_in.iter().find_map(|table| table.strip_prefix("settings:"));
    let variables = variables.into_iter().map(|(name, value)| (name, Value::from(value)));
    table.map(|table| (table.to_owned(), variables.collect())).into_iter().collect()
}

/// The settings that the user gave on the command line.
#[derive(Default)]
struct Given {
    settings: Object,
    file: Option<PathBuf>,
}

impl Given {
    fn read(call: &Invocation, context: &Context) -> Result<Self> {
        let channel = &call.harness.settings;
        let mut items = call.args.items.iter().filter(|item| item.is_flag(&channel.flags));
        let mut given = Self::default();
        match channel.style {
            Style::KeyValue => {
                for setting in items.filter_map(|item| settings::parse_key_value(item.text()?)) {
                    settings::merge(&mut given.settings, setting);
                }
            }
            Style::Json => {
                if let Some(item) = items.next_back() {
                    given = Self::json(item, context)?;
                }
            }
        }
        Ok(given)
    }

    fn json(item: &Item, context: &Context) -> Result<Self> {
        let (flag, value) =
            (item.flag.clone().unwrap_or_default(), item.value.clone().unwrap_or_default());
        let inline = item.text().filter(|text| text.trim_start().starts_with('{'));
        let named = || context.host.base(context.workspace).grant(value.as_ref(), &flag);
        let file = inline.is_none().then(named).transpose()?;
        let source = match &file {
            Some(file) => input::read_file(file, Code::InvalidArguments)?,
            None => inline.unwrap_or_default().to_owned(),
        };
        let settings = serde_json::from_str(&source).map_err(|error| {
            let origin =
                if inline.is_some() { flag } else { format!("{flag} {}", value.display()) };
            Code::InvalidArguments.error(
                format!("{origin}: {error}"),
                "Give a JSON object, or a file that holds one.",
            )
        })?;
        Ok(Self { settings, file })
    }
}

/// Removes the user's choice of the CLI's sandbox, and says whether it was read-only.
fn take_inner_sandbox(call: &mut Invocation, given: &Object, files: &[Object]) -> Result<bool> {
    let inner = &call.harness.inner_sandbox;
    if let Some(at) = call.args.find(&inner.needed_by) {
        let flag = call.args.items[at].flag.as_deref().unwrap_or_default();
        let what =
            format!("`{flag}` needs the CLI's own sandbox, which cannot start inside stockade's");
        return Err(enforcement::unavailable(what, "Remove it, or use --unattended."));
    }
    let flags = call.args.take(&inner.flags);
    let setting = |from| inner.keys.iter().find_map(|key| settings::strings_at(from, key).pop());
    let chosen = match flags.last() {
        Some(flag) => flag.text(),
        None if call.args.find(&inner.off).is_some() => return Ok(false),
        None => setting(given),
    };
    let is_read_only = |mode: &str| inner.read_only.iter().any(|name| name == mode);
    // Whether the CLI would trust a project's file is not known here, so any file can narrow.
    Ok(chosen.map_or_else(|| files.iter().filter_map(setting).any(is_read_only), is_read_only))
}

/// A settings file, or nothing if it is malformed, which the CLI will report.
fn read_settings(name: &str, from: &Path) -> Object {
    input::read_regular(from)
        .and_then(|source| settings::parse(name.as_ref(), &source).ok())
        .unwrap_or_default()
}

fn profile_file(call: &Invocation) -> Option<String> {
    let channel = &call.harness.settings;
    let chosen = call.args.items.iter().rfind(|item| item.is_flag(&channel.profile_flags))?;
    Some(channel.profile_file.as_ref()?.replace("{profile}", chosen.text()?))
}

/// The user's settings file with their chosen profile over it, as far as those are carried in.
fn user_settings(harness: &Harness, profile: Option<&String>, carried: &[Carried]) -> Object {
    let mut merged = Object::new();
    for name in harness.settings.file.iter().chain(profile) {
        let file = carried.iter().find(|file| file.path == Path::new(name));
        settings::merge(
            &mut merged,
            file.map(|file| read_settings(name, &file.from)).unwrap_or_default(),
        );
    }
    merged
}

fn pin(call: &mut Invocation, given: Given, pins: Object, place: &Place, agent: &mut Agent) {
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
                vec![place.settings_file.clone().into()]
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
