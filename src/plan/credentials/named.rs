//! The credentials that `--allow-credential` names: their files, and their routes.

use std::collections::BTreeMap;

use hyper::Method;
use hyper::header::HeaderName;
use schemars::JsonSchema;
use serde::Deserialize;

use super::planner::{Planner, Surroundings, Wrap};
use super::routes::{Allow, Header, Purpose, Route, SECRET_MARK, STAND_IN, Source};
use crate::error::{Code, Error, Result};
use crate::input;
use crate::plan::keys::Secret;
use crate::plan::outside::runs_writable;
use crate::plan::tools::definition::{is_sessions_own, is_variable};
use crate::plan::upstream::Url;
use crate::text::shell_quote;

const BUILT_IN: &[(&str, &str)] = &[("gh", include_str!("../../../policies/credentials/gh.toml"))];

/// A credential for an HTTP service, and what a run may use it for.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Definition {
    #[schemars(range(min = 1, max = 1))]
    version: Option<u32>,
    /// The service, such as `https://api.example.com/v1`.
    url: String,
    /// The header that carries the credential. By default, `Authorization: Bearer {secret}`.
    header: Option<String>,
    /// Your variables that may hold the secret. The first that is set counts.
    #[serde(default)]
    variables: Vec<String>,
    /// A command that prints the secret, if none of those is set.
    #[serde(default)]
    command: Vec<String>,
    /// The requests that get the credential.
    allow: Vec<Allow>,
    /// More headers that the run may send with it. A name may hold one `*`.
    #[serde(default)]
    pass_headers: Vec<String>,
    /// Commands that reach the service at its usual URL, through the supervisor.
    #[serde(default)]
    wrap: Vec<String>,
    /// Variables to set in the run. A value may hold `{address}` and `{stand_in}`.
    #[serde(default)]
    set: BTreeMap<String, String>,
}

pub fn plan(planner: &mut Planner) -> Result<()> {
    let mut names = planner.run.rules.allow_credentials.clone();
    names.sort();
    names.dedup();
    for name in names {
        let (origin, text) = find(planner.run, &name)?;
        let definition: Definition = toml::from_str(&text)
            .map_err(|error| invalid(&origin, &input::toml_problem(&text, &error)))?;
        let (url, header) = definition.check().map_err(|why| invalid(&origin, &why))?;
        let source = source(planner, &name, &definition, header)?;
        let Definition { allow, pass_headers: headers, wrap, set, .. } = definition;
        let route = Route { url, purpose: Purpose::Service { allow, headers }, source };
        let client = planner.add_client(&name, None, vec![route]);
        let address = planner.address(client, 0);
        let variable = format!("STOCKADE_URL_{}", name.to_uppercase().replace('-', "_"));
        planner.set(&variable, address.clone());
        for (variable, value) in set {
            planner.set(
                &variable,
                value.replace("{address}", &address).replace("{stand_in}", STAND_IN),
            );
        }
        for command in wrap {
            planner.wrap(client, &command, Wrap::Always);
        }
    }
    Ok(())
}

fn is_name(name: &str) -> bool {
    is_variable(&name.replace('-', "_"))
}

/// Where the definition is, and its text. The user's file replaces a built-in one.
fn find(run: &Surroundings, name: &str) -> Result<(String, String)> {
    let file = run.trust.host.config_dir.join(format!("credentials/{name}.toml"));
    let origin = file.display().to_string();
    if file.symlink_metadata().is_ok() {
        let real = run.users_file(&file).ok_or_else(|| {
            let what = format!("{origin} is missing, hidden, or where an agent can write it");
            Code::InvalidPolicy.error(what, "Keep it outside the workspace and the write grants.")
        })?;
        return Ok((origin, input::read_file(&real, Code::InvalidPolicy)?));
    }
    match BUILT_IN.iter().find(|(known, _)| *known == name) {
        Some((_, text)) => Ok((name.into(), (*text).into())),
        None => Err(Code::InvalidArguments.error(
            format!("there is no credential named `{name}`"),
            format!("Use `gh`, or define it in {origin}."),
        )),
    }
}

fn source(
    planner: &Planner,
    name: &str,
    definition: &Definition,
    header: Header,
) -> Result<Source> {
    let Definition { variables, command, .. } = definition;
    if let Some(secret) = variables.iter().find_map(|name| planner.run.variable(name)) {
        return Ok(Source::Headers(vec![header.with_secret(&Secret(secret))]));
    }
    if command.is_empty() {
        let what = format!("the credential `{name}` has no secret");
        return Err(Code::InvalidArguments.error(what, format!("Set {}.", variables.join(" or "))));
    }
    let line = command.iter().map(|word| shell_quote(word)).collect::<Vec<_>>().join(" ");
    if runs_writable(planner.run.trust, &line) {
        let what = format!("an agent can write the command of the credential `{name}`");
        return Err(
            Code::InvalidPolicy.error(what, "Keep it outside the workspace and the write grants.")
        );
    }
    Ok(Source::Command { command: command.clone(), header })
}

impl Definition {
    /// The URL, and the header with its mark.
    fn check(&self) -> Result<(Url, Header), String> {
        if self.version.is_some_and(|version| version != 1) {
            return Err("version must be 1".into());
        }
        let url = Url::parse(&self.url).map_err(|why| format!("`url` cannot be used: {why}"))?;
        if url.credentials.is_some() {
            return Err("`url` holds a credential".into());
        }
        let header = self.header.as_deref().unwrap_or("Authorization: Bearer {secret}");
        let (name, value) = header
            .split_once(':')
            .filter(|(name, value)| {
                name.parse::<HeaderName>().is_ok() && value.contains(SECRET_MARK)
            })
            .ok_or("`header` must be like `X-Key: {secret}`")?;
        if self.variables.is_empty() && self.command.is_empty() {
            return Err("it needs `variables` or a `command`".into());
        }
        // TRACE has the server send the credential back.
        let is_method = |it: &str| {
            it.parse::<Method>().is_ok()
                && *it == it.to_uppercase()
                && !["TRACE", "CONNECT"].contains(&it)
        };
        if let Some(bad) = self.allow.iter().flat_map(|it| &it.methods).find(|it| !is_method(it)) {
            return Err(format!("`{bad}` is not a method that can be allowed, such as GET"));
        }
        if let Some(bad) = self.allow.iter().flat_map(|it| &it.paths).find(|it| it.starts_with('/'))
        {
            return Err(format!(
                "the path `{bad}` must be relative to `url`, with no slash in front"
            ));
        }
        if let Some(bad) =
            self.wrap.iter().find(|it| !is_name(&it.replace('.', "_")) || it.starts_with('.'))
        {
            return Err(format!("the command `{bad}` is not a file's name"));
        }
        let is_bad = |(name, value): &(&String, &String)| {
            !is_variable(name) || is_sessions_own(name) || value.contains('\0')
        };
        if let Some((bad, _)) = self.set.iter().find(is_bad) {
            return Err(format!("`{bad}` is not a variable that can be set"));
        }
        Ok((url, Header { name: name.into(), value: Secret(value.trim().into()) }))
    }
}

fn invalid(origin: &str, why: &str) -> Error {
    let remedy = "Correct the file; docs/credentials.md describes each key.";
    Code::InvalidPolicy.error(format!("{origin}: {why}"), remedy)
}
