//! A run as JSON: the options of `run` under their policy names, with its command and streams.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::ceiling::Ceiling;
use super::invalid;
use super::job::Order;
use crate::contract::json::Document;
use crate::contract::path::covers;
use crate::contract::{Access, Grant, Source};
use crate::error::{Code, Result};
use crate::plan::host::Host;
use crate::plan::options::{Options, Request, parse_contract};
use crate::plan::{Plan, policy};
use crate::run::{Job, Seat};

pub struct Spec {
    command: Vec<OsString>,
    request: Request,
    ceiling: Option<Ceiling>,
    /// The contract is not the caller's choice for this run, so a policy that it names still narrows.
    is_bound: bool,
    protect: Vec<PathBuf>,
    require_conformance: bool,
    pub stdin: String,
    /// Standard output, standard error, the events and the receipt.
    pub files: [Option<PathBuf>; 4],
}

fn take<T: DeserializeOwned>(fields: &mut Map<String, Value>, name: &str) -> Result<Option<T>> {
    let parse = |value| {
        serde_json::from_value(value).map_err(|error| invalid(format!("`{name}`: {error}")))
    };
    Ok(fields.remove(name).map(parse).transpose()?.flatten())
}

/// Takes the spellings that the command line suggests.
fn normalise((name, value): (String, Value)) -> (String, Value) {
    let name = name.replace('-', "_");
    let name =
        if ["allow_host", "allow_socket", "label"].contains(&&*name) { name + "s" } else { name };
    let value = match (&*name, value) {
        (
            "timeout" | "idle_timeout" | "model_timeout" | "user" | "undo_limit",
            Value::Number(number),
        ) => number.to_string().into(),
        ("gateway" | "login_writeback", Value::String(word)) if word == "on" || word == "off" => {
            (word == "on").into()
        }
        ("require_model", one @ Value::String(_)) => vec![one].into(),
        ("env", Value::Object(variables)) => {
            let rule = |(name, value): (String, Value)| match value {
                Value::Null if !name.contains('=') => name.into(),
                Value::String(value) if !name.contains('=') => format!("{name}={value}").into(),
                _ => Value::Null,
            };
            variables.into_iter().map(rule).collect::<Vec<Value>>().into()
        }
        (_, value) => value,
    };
    (name, value)
}

/// The plan of a run that asks for this and has no command of note, and its warnings.
pub fn plan_of(request: Request, host: &Host) -> Result<(Plan, Vec<String>)> {
    // The plan needs a command, and this one adds nothing to it.
    let mut options = Options::new(vec!["/bin/sh".into()], host);
    let mut warnings = options.apply(request, host)?;
    let plan = Job::plan(options, Seat::New, host)?.plan;
    warnings.extend(plan.warnings.clone());
    Ok((plan, warnings))
}

pub fn plan_of_contract(contract: &str, host: &Host) -> Result<Plan> {
    let request = Request { contract_text: Some(contract.into()), ..Request::default() };
    plan_of(request, host).map(|(plan, _)| plan)
}

/// Parses a contract that was resolved when it was bound. An agent may have run since, so a path
/// that now leads elsewhere is refused.
pub fn parse_bound(text: &str, host: &Host) -> Result<Document> {
    let document = parse_contract(text.as_bytes(), "the bound contract", host)?;
    let (then, now) =
        (serde_json::from_str::<Value>(text).unwrap_or_default(), document.resolved());
    match ["execution_root", "allowed_prefixes", "read_roots"]
        .into_iter()
        .find(|key| then[key] != now[key])
    {
        Some(key) => Err(Code::InvalidWriteContract.error(
            format!("a path in the bound contract's {key} now goes through a link"),
            "Remove the link, or bind again.",
        )),
        None => Ok(document),
    }
}

impl Spec {
    pub fn parse(order: &Order, host: &Host) -> Result<Self> {
        let given = order.spec.clone().into_iter().filter(|(_, value)| !value.is_null());
        let fields = &mut Map::new();
        for (name, value) in given.map(normalise) {
            if fields.insert(name.clone(), value).is_some() {
                return Err(invalid(format!(
                    "`{}` is given in two spellings",
                    crate::text::clip(&name, 80)
                )));
            }
        }
        let ceiling =
            order.ceiling.as_ref().map(|text| Ceiling::new(text, fields, host)).transpose()?;
        let bound = order
            .binding
            .as_ref()
            .or(order.ceiling.as_ref())
            .filter(|_| !fields.contains_key("contract"));
        order.binding.iter().try_for_each(|text| parse_bound(text, host).map(drop))?;
        let command: Vec<String> = take(fields, "command")?.unwrap_or_default();
        if command.is_empty() {
            return Err(invalid("`command` must be a list of strings, the program first"));
        }
        let (contract, contract_text) = match fields.remove("contract") {
            Some(Value::String(file)) if file != "-" => (Some(file.into()), None),
            given => (None, given.map(|it| it.to_string()).or(bound.cloned())),
        };
        let user = take::<String>(fields, "user")?.map(|it| it.parse()).transpose();
        let mut request = Request {
            workspace: take(fields, "workspace")?,
            harness: take::<String>(fields, "harness")?.map(Into::into),
            policy: take::<String>(fields, "policy")?.map(Into::into),
            contract,
            contract_text,
            enforcement: take(fields, "enforcement")?,
            user: user.map_err(|why| invalid(format!("`user`: {why}")))?,
            labels: take::<BTreeMap<_, _>>(fields, "labels")?.into_iter().flatten().collect(),
            sign_key: take(fields, "sign_key")?,
            ..Request::default()
        };
        let files = [
            take(fields, "stdout")?,
            take(fields, "stderr")?,
            take(fields, "events")?,
            take(fields, "receipt")?,
        ];
        let (stdin, require_conformance) =
            (take(fields, "stdin")?, take(fields, "require_conformance")?);
        // One at a time first, so that an error names its key.
        for (name, value) in fields.iter() {
            let alone = serde_json::from_value::<policy::PolicyFile>(
                Map::from_iter([(name.clone(), value.clone())]).into(),
            );
            match alone {
                Ok(alone) if alone.extends.is_none() && alone.version.is_none() => {}
                Err(error) if !error.to_string().starts_with("unknown field") => {
                    return Err(invalid(format!("`{name}`: {error}")));
                }
                _ => {
                    return Err(invalid(format!(
                        "`{}` is not an option of a run",
                        crate::text::clip(name, 80)
                    )));
                }
            }
        }
        request.rules = serde_json::from_value(std::mem::take(fields).into()).map_err(invalid)?;
        Ok(Self {
            command: command.into_iter().map(Into::into).collect(),
            request,
            ceiling,
            is_bound: bound.is_some(),
            protect: order.protect.clone(),
            require_conformance: require_conformance == Some(true),
            stdin: stdin.unwrap_or_default(),
            files,
        })
    }

    /// The run's options, and their warnings.
    pub fn options(&self, host: &Host) -> Result<(Options, Vec<String>)> {
        let mut options = Options::new(self.command.clone(), host);
        let warnings = options.apply(self.request.clone(), host)?;
        if let Some(name) = self.request.policy.as_ref().filter(|_| self.is_bound) {
            let contract = &mut options.policy_rules.contract;
            let mut limit = policy::load(name, host, &options.workspace)?.contract.grants;
            limit.extend(
                contract
                    .grants
                    .iter()
                    .filter(|it| {
                        !covers(&options.workspace, &it.path) && !it.covers(&options.workspace)
                    })
                    .cloned(),
            );
            limit.push(Grant::new("/", Access::Read, Source::Contract));
            contract.narrow(&limit);
        }
        self.protect.iter().for_each(|file| options.protect(file, host));
        self.ceiling.iter().try_for_each(|ceiling| ceiling.hold(&mut options, host))?;
        Ok((options, warnings))
    }

    pub fn plan(&self, seat: Seat, host: &Host) -> Result<Job> {
        let (options, warnings) = self.options(host)?;
        let mut job = Job::plan(options, seat, host)?;
        self.ceiling.iter().try_for_each(|ceiling| ceiling.check(&job))?;
        // These often lie where another run works, which may have left a link there.
        for file in self
            .files
            .iter()
            .flatten()
            .filter(|file| !file.starts_with("/dev") && !file.starts_with("/proc"))
        {
            let real = host.base(&host.cwd).grant(file, "an output file")?;
            if host.cwd.join(file).is_symlink() || !real.parent().is_some_and(Path::is_dir) {
                return Err(invalid(format!(
                    "the output file {} is a link, or its directory is missing",
                    file.display()
                )));
            }
        }
        self.require_conformance.then(|| job.require_conformance(host)).transpose()?;
        job.plan.warnings.splice(0..0, warnings);
        Ok(job)
    }
}
