//! A run as JSON: the options of `run` under their policy names, with its command and streams.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::invalid;
use crate::contract::json::Document;
use crate::contract::path::covers;
use crate::error::{Code, Result};
use crate::plan::host::Host;
use crate::plan::options::{Options, Request, parse_contract};
use crate::supervisor::{Job, Seat};

/// The keys through which a run could reach past a contract.
const BEYOND_A_CONTRACT: [&str; 9] = [
    "allow_sockets",
    "enforcement",
    "events",
    "prices",
    "receipt",
    "stderr",
    "stdout",
    "unprotect",
    "user",
];

pub struct Spec {
    command: Vec<OsString>,
    request: Request,
    ceiling: Option<Document>,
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
        ("timeout" | "idle_timeout" | "model_timeout" | "user", Value::Number(number)) => {
            number.to_string().into()
        }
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

fn exceeds(what: impl std::fmt::Display) -> crate::error::Error {
    Code::InvalidWriteContract.error(
        format!("{what} would exceed the contract that this MCP session is bound to"),
        "Leave it out.",
    )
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
    pub fn parse(fields: Map<String, Value>, ceiling: Option<&str>, host: &Host) -> Result<Self> {
        let fields = &mut fields
            .into_iter()
            .filter(|(_, value)| !value.is_null())
            .map(normalise)
            .collect::<Map<_, _>>();
        if ceiling.is_some() {
            let names_file = |key: &&str| {
                fields.get(*key).and_then(Value::as_str).is_some_and(|it| it.contains(['/', '.']))
            };
            let beyond = BEYOND_A_CONTRACT.into_iter().find(|key| fields.contains_key(*key));
            beyond
                .or(["harness", "policy"].into_iter().find(names_file))
                .map_or(Ok(()), |key| Err(exceeds(format!("`{key}`"))))?;
        }
        let command: Vec<String> = take(fields, "command")?.unwrap_or_default();
        if command.is_empty() {
            return Err(invalid("`command` must be a list of strings, the program first"));
        }
        let (contract, contract_text) = match fields.remove("contract") {
            Some(Value::String(file)) if file != "-" => (Some(file.into()), None),
            given => (None, given.map(|it| it.to_string()).or(ceiling.map(Into::into))),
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
            let alone = serde_json::from_value::<crate::plan::policy::Written>(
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
            ceiling: ceiling.map(|text| parse_bound(text, host)).transpose()?,
            require_conformance: require_conformance == Some(true),
            stdin: stdin.unwrap_or_default(),
            files,
        })
    }

    pub fn plan(&self, seat: Seat, host: &Host) -> Result<Job> {
        let mut options = Options::new(self.command.clone(), host);
        let warnings = options.apply(self.request.clone(), host)?;
        self.ceiling.iter().try_for_each(|ceiling| hold_to(ceiling, &mut options))?;
        let mut job = Job::plan(options, seat, host)?;
        if self.ceiling.is_some() && job.plan.model.has_helper_in_arguments() {
            return Err(exceeds("a key helper in the arguments"));
        }
        self.require_conformance.then(|| job.require_conformance(host)).transpose()?;
        job.plan.warnings.splice(0..0, warnings);
        Ok(job)
    }
}

fn hold_to(ceiling: &Document, options: &mut Options) -> Result<()> {
    let rules = options.rules();
    if !covers(&ceiling.root, &options.workspace) {
        return Err(exceeds(format!("the workspace {}", options.workspace.display())));
    }
    for grant in &rules.contract.grants {
        if ceiling.contract.grant_for(&grant.path).is_none_or(|limit| limit.access < grant.access) {
            return Err(exceeds(format!("the grant on {}", grant.path.display())));
        }
    }
    let known = |it: &&crate::contract::json::PythonEnvironment| ceiling.environments.contains(it);
    // What these variables name becomes readable.
    let widens = |rule: &OsString| {
        crate::plan::environment::split(rule).is_some_and(|(name, value)| {
            value.is_some() && crate::plan::environment::grants_reads(name)
        })
    };
    if !rules.unprotect.is_empty()
        || !rules.contract.sockets.is_empty()
        || !options.environments.iter().all(|it| known(&it))
        || rules.env.iter().any(widens)
    {
        return Err(exceeds(
            "a socket, a lifted protection, a Python environment or a search path",
        ));
    }
    // A root further in would otherwise shed the outer one's default protections.
    let defaults = crate::plan::default_protections(None)
        .map(|path| ceiling.root.join(path))
        .chain([ceiling.root.join(".git")]);
    let inherited = defaults
        .filter(|_| options.workspace != ceiling.root)
        .map(|path| crate::contract::Protection { path, source: crate::contract::Source::Default });
    options
        .flag_rules
        .contract
        .protected
        .extend(ceiling.contract.protected.iter().cloned().chain(inherited));
    Ok(())
}
