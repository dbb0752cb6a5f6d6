//! A run as JSON: the options of `run` under their policy names, with its command and streams.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::ceiling::Ceiling;
use super::invalid;
use super::order::Order;
use super::preview::parse_bound;
use crate::contract::path::covers;
use crate::contract::{Access, Grant, Source};
use crate::error::Result;
use crate::plan::budget::Shared;
use crate::plan::host::Host;
use crate::plan::options::{Options, Request};
use crate::plan::policy;
use crate::run::{Job, SessionChoice};

pub struct Spec {
    command: Vec<OsString>,
    request: Request,
    ceiling: Option<Ceiling>,
    /// The contract is not the caller's choice for this run, so a policy that it names still narrows.
    is_bound: bool,
    protect: Vec<PathBuf>,
    budget: Option<Shared>,
    require_conformance: bool,
    unredacted: bool,
    /// What was said of the bound contract when it was bound.
    warnings: Vec<String>,
    pub stdin: String,
    pub files: Files,
}

/// The files that the caller names for the run's output.
pub struct Files {
    pub stdout: Option<PathBuf>,
    pub stderr: Option<PathBuf>,
    pub events: Option<PathBuf>,
    pub receipt: Option<PathBuf>,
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
    let name = if ["allow_credential", "allow_host", "allow_socket", "label"].contains(&&*name) {
        name + "s"
    } else {
        name
    };
    let value = match (&*name, value) {
        (
            "timeout" | "idle_timeout" | "model_timeout" | "user" | "undo_limit" | "journal_limit"
            | "max_memory",
            Value::Number(number),
        ) => number.to_string().into(),
        ("gateway" | "login" | "remember" | "shared_tmp", Value::String(word))
            if word == "on" || word == "off" =>
        {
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
        let ceiling = match &order.ceiling {
            Some(text) => Some(Ceiling::new(text, fields, host)?),
            None => None,
        };
        if let Some(text) = &order.binding {
            parse_bound(text, host)?;
        }
        let bound = if fields.contains_key("contract") {
            None
        } else {
            order.binding.as_ref().or(order.ceiling.as_ref())
        };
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
            contract_is_bound: bound.is_some(),
            enforcement: take(fields, "enforcement")?,
            user: user.map_err(|why| invalid(format!("`user`: {why}")))?,
            labels: take::<BTreeMap<_, _>>(fields, "labels")?.into_iter().flatten().collect(),
            sign_key: take(fields, "sign_key")?,
            no_config: take(fields, "no_config")?.unwrap_or(false),
            ..Request::default()
        };
        let files = Files {
            stdout: take(fields, "stdout")?,
            stderr: take(fields, "stderr")?,
            events: take(fields, "events")?,
            receipt: take(fields, "receipt")?,
        };
        let (stdin, require_conformance) =
            (take(fields, "stdin")?, take(fields, "require_conformance")?);
        let unredacted = take(fields, "unredacted")? == Some(true);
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
        request.rules.receipt_dir =
            request.rules.receipt_dir.map(|dir| host.base(&host.cwd).absolute(&dir));
        Ok(Self {
            command: command.into_iter().map(Into::into).collect(),
            request,
            ceiling,
            is_bound: bound.is_some(),
            protect: order.protect.clone(),
            budget: order.budget.clone(),
            require_conformance: require_conformance == Some(true),
            unredacted,
            warnings: order.warnings.clone(),
            stdin: stdin.unwrap_or_default(),
            files,
        })
    }

    /// The run's options, and their warnings.
    pub fn options(&self, host: &Host) -> Result<(Options, Vec<String>)> {
        let mut options = Options::new(self.command.clone(), host);
        let warnings = [self.warnings.clone(), options.apply(self.request.clone(), host)?].concat();
        if let Some(name) = &self.request.policy
            && self.is_bound
        {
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
        for file in &self.protect {
            options.protect(file, host);
        }
        if options.harness.is_some() {
            options.flag_rules.limits.shared.clone_from(&self.budget);
        }
        if let Some(ceiling) = &self.ceiling {
            ceiling.hold(&mut options, host)?;
        }
        Ok((options, warnings))
    }

    /// As [`Job::plan`], in a new session.
    pub fn plan(&self, host: &Host) -> Result<Job> {
        let (options, warnings) = self.options(host)?;
        self.check(Job::plan(options.clone(), SessionChoice::New, host)?, &options, warnings, host)
    }

    /// As [`Job::prepare`].
    pub fn prepare(&self, choice: SessionChoice, host: &Host) -> Result<Job> {
        let (options, warnings) = self.options(host)?;
        self.check(Job::prepare(options.clone(), choice, host)?, &options, warnings, host)
    }

    fn check(
        &self,
        mut job: Job,
        options: &Options,
        warnings: Vec<String>,
        host: &Host,
    ) -> Result<Job> {
        if let Some(ceiling) = &self.ceiling {
            ceiling.check(&job, options, host)?;
        }
        // These often lie where another run works, which may have left a link there.
        let Files { stdout, stderr, events, receipt } = &self.files;
        for file in [stdout, stderr, events, receipt].into_iter().flatten() {
            if file.starts_with("/dev") || file.starts_with("/proc") {
                continue;
            }
            let real = host.base(&host.cwd).grant(file, "an output file")?;
            if host.cwd.join(file).is_symlink() || !real.parent().is_some_and(Path::is_dir) {
                return Err(invalid(format!(
                    "the output file {} is a link, or its directory is missing",
                    file.display()
                )));
            }
        }
        if self.require_conformance {
            job.require_conformance(host)?;
        }
        job.unredacted = self.unredacted;
        job.plan.warnings.splice(0..0, warnings);
        Ok(job)
    }
}
