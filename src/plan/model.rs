//! How the agent reaches its model: through the gateway where that can stand in front, with the
//! endpoint taken from the caller's environment, arguments and real HOME only.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::context::Context;
use super::environment::{self, looks_secret};
use super::hosts::Rule;
use super::keys::{Binding, Keys};
use super::sources::{EVERY, Field, Origin, Sources};
use super::upstream::{Upstream, Url};
use crate::contract::Contract;
use crate::contract::decide::Region;
use crate::contract::path::{Resolved, resolve};
use crate::error::{Code, Context as _, Result};
use crate::harness::gateway::{self, Login};
use crate::harness::glob::matches_name;
use crate::harness::{Additions, Harness};
use crate::plan::trust::Trust;

const TURNED_OFF: &str = "it was turned off";

#[derive(Clone, Debug)]
pub struct Route {
    pub url: Url,
    pub keys: Vec<Binding>,
    /// Whether a request may come without a token: there is no key, or the CLI has a login.
    pub open: bool,
}

/// What may be shown and stored of it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Outline {
    pub endpoints: Vec<String>,
    /// Why the gateway does not stand in front, if it does not.
    pub off: Option<String>,
    pub readable_secrets: Vec<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Model {
    pub outline: Outline,
    pub routes: Vec<Route>,
    pub keys: Keys,
    /// Those keys and the ones that the agent gets as they are, none of which may be stored.
    found: Keys,
    pub upstream: Upstream,
    pub pins: Vec<Additions>,
    /// The carried-in logins that the CLI may refresh.
    pub logins: Vec<Login>,
    /// What the CLI must reach by itself in every network mode.
    pub hosts: Vec<Rule>,
    /// Further model routes.
    pub also: Vec<String>,
    /// The directory and the PATH of a key helper, neither of which an agent can write.
    pub helper_place: (PathBuf, std::ffi::OsString),
    pub warnings: Vec<String>,
    /// The carried-in files whose keys are not known, by their paths under HOME.
    pub unparsed: Vec<PathBuf>,
    /// The real files that chose the endpoint or a helper, and those that hold a key.
    decisive: BTreeSet<PathBuf>,
    key_files: BTreeSet<PathBuf>,
}

pub fn plan(harness: &Harness, sources: Sources, context: &Context) -> Result<Model> {
    let gateway = &harness.gateway;
    let var = |name: &str| Some(sources.decide(&format!("env:{name}"), "")?.text()?.to_owned());
    let names = gateway.ca_env.iter().map(String::as_str).chain(["SSL_CERT_FILE"]);
    let ca_files = names.filter_map(var).map(|file| context.host.cwd.join(file)).collect();
    let seed = crate::random::bytes().step("get random bytes")?;
    let mut model = Model {
        upstream: Upstream::new(var, ca_files),
        keys: Keys::new(seed, gateway),
        also: gateway.also.clone(),
        ..Model::default()
    };
    for login in &gateway.logins {
        let has = |path| !sources.all(&format!("{}:{path}", login.file), "").is_empty();
        if login.tokens.iter().any(has) {
            model.hosts.extend(login.refresh_hosts.iter().filter_map(|host| host.parse().ok()));
            model.outline.readable_secrets.push(format!("the login in ~/{}", login.file));
            model.logins.push(login.clone());
        }
    }

    let provider = sources.fill(&gateway.provider, "").unwrap_or_default();
    let holds = |route: &&gateway::Route| route.when.iter().all(|it| sources.holds(it, &provider));
    if let Some(route) = gateway.routes.iter().find(holds) {
        model.follow(route, &provider, &sources, context)?;
    }
    gateway.providers.iter().for_each(|table| model.route_providers(table, &sources, context));
    model.outline.off = model.routes.is_empty().then(|| {
        model.outline.off.take().unwrap_or_else(|| match sources.unparsed().next() {
            _ if gateway.providers.is_empty() => "the harness contract has no route for it".into(),
            _ if context.rules.gateway == Some(false) => TURNED_OFF.into(),
            Some(file) => format!("~/{} does not parse", file.display()),
            None => "the CLI's settings name no provider that it can stand in front of".into(),
        })
    });
    if context.rules.restricts_network() {
        model.pins.push(gateway.offline.clone());
        let is_unknown =
            !gateway.routes.is_empty() && !gateway.partial && model.outline.endpoints.is_empty();
        if is_unknown && context.rules.allow_hosts.is_empty() {
            let warning = "the model's endpoint is not known, so it cannot be reached; name it with --allow-host";
            model.warnings.push(warning.into());
        }
    }
    model.account_for_secrets(harness, &sources, context);
    if let Some(route) = model.routes.first() {
        let mut own = gateway.readable.iter().filter(|it| it.starts_with("workspace/"));
        let has_own_key = own.any(|it| !sources.all(it, &provider).is_empty());
        let overridden = gateway.overridden.iter().flat_map(|it| sources.all(it, &provider));
        let is_same =
            |text: &str| Url::parse(text).is_ok_and(|url| url.to_string() == route.url.to_string());
        for found in overridden.filter(|found| {
            !found.is_off() && !found.text().is_some_and(|it| it == provider || is_same(it))
        }) {
            let what = format!(
                "{} is ignored: the workspace cannot choose the model endpoint",
                found.field.describe()
            );
            if has_own_key && route.open {
                let what = format!("{what}, and its key would go to {}", route.url);
                return Err(Code::InvalidArguments.error(
                    what,
                    "Name that file in the CLI's arguments, or add `--gateway off`.",
                ));
            }
            model.warnings.push(what);
        }
    }
    // With no gateway, the settings still choose which host a restricted run may reach.
    if context.rules.gateway != Some(false) || context.rules.restricts_network() {
        model.decisive = sources.into_decisive();
    }
    Ok(model)
}

impl Model {
    pub fn bare(upstream: Upstream) -> Self {
        Self { upstream, ..Self::default() }
    }

    pub fn found_keys(&self) -> &Keys {
        &self.found
    }

    /// Where the agent will reach the route that is added next.
    pub(super) fn next_address(&self, context: &Context) -> String {
        format!("http://127.0.0.1:{}/{}", context.paths.port, self.routes.len())
    }

    /// Puts the gateway in front of the route that the CLI would take, or notes why it cannot.
    fn follow(
        &mut self,
        route: &gateway::Route,
        provider: &str,
        sources: &Sources,
        context: &Context,
    ) -> Result<()> {
        let text = sources.fill(&route.url, provider);
        let off = match &route.direct {
            _ if context.rules.gateway == Some(false) => Some(TURNED_OFF.into()),
            // The pins are dotted keys.
            None if provider.contains(['.', '*']) => Some(format!("`{provider}` cannot be pinned")),
            reason => reason.clone(),
        };
        let Some(text) = text else {
            let unknown = format!("the endpoint of `{provider}` is not known");
            self.outline.off = Some(off.unwrap_or(unknown));
            return Ok(());
        };
        if off.is_some() {
            if let Ok(url) = Url::parse(&text) {
                self.outline.endpoints.push(url.to_string());
                self.hosts.extend(Rule::for_endpoint(&url.host, url.port));
            }
            self.outline.off = off;
            return Ok(());
        }

        let unusable =
            |what| Code::InvalidArguments.error(what, "Correct it, or add `--gateway off`.");
        // The CLI may be able to read that file, and find another endpoint there than the default.
        let is_default = route.url.contains(&text);
        if is_default && let Some(file) = sources.unparsed().next() {
            let file = file.display();
            return Err(unusable(format!(
                "~/{file} does not parse, so the model endpoint is not known"
            )));
        }
        let url = Url::parse(&text).and_then(|url| match url.credentials {
            Some(_) => Err("it holds a password"),
            None => Ok(url),
        });
        let url =
            url.map_err(|why| unusable(format!("the model endpoint cannot be used: {why}")))?;
        self.upstream.proxy_for(&url).map_err(unusable)?;
        self.outline.endpoints.push(url.to_string());

        let keys = self.keys.take(route, sources, provider, &|_| false);
        let address = self.next_address(context);
        let pin = serde_json::to_string(&route.pin).step("pin the gateway")?;
        let quoted = Value::from(provider).to_string();
        let pin =
            pin.replace("{gateway}", &address).replace("$provider", &quoted[1..quoted.len() - 1]);
        self.pins.push(serde_json::from_str(&pin).step("pin the gateway")?);
        self.routes.push(Route { url, open: keys.is_empty() || !self.logins.is_empty(), keys });
        Ok(())
    }

    /// Hides the keys that the run has no use for, and lists the secrets that stay.
    fn account_for_secrets(&mut self, harness: &Harness, sources: &Sources, context: &Context) {
        let rules = context.rules.env.iter().filter_map(|rule| environment::split(rule));
        let asked_for: Vec<_> = rules.map(|(pattern, _)| pattern).collect();
        let spares = |field: &Field| {
            field.origin == Origin::Environment
                && asked_for.iter().any(|pattern| matches_name(pattern, field.name()))
        };
        let (mut others, mut readable) = (self.keys.clone(), Vec::new());
        for route in &harness.gateway.routes {
            others.take(route, sources, EVERY, &spares);
        }
        for table in &harness.gateway.providers {
            let edited: Vec<_> = others.fields().cloned().collect();
            let unrouted = sources.all(&table.key, EVERY).into_iter();
            for found in unrouted.filter(|found| !edited.contains(&found.field)) {
                readable.push(found.field.clone());
                others.hide(found);
            }
        }
        let variables = sources.all("env:*", "").into_iter();
        for found in variables.filter(|found| looks_secret(found.field.name())) {
            if found.field.origin == Origin::Environment && !spares(&found.field) {
                others.hide(found);
            } else {
                readable.push(found.field);
            }
        }
        self.found = others.everywhere();
        let passed = harness.environment.pass.iter();
        let passed = passed.flat_map(|name| sources.all(&format!("process:{name}"), ""));
        passed.filter(|it| looks_secret(it.field.name())).for_each(|key| _ = self.found.hide(key));
        if self.routes.is_empty() || harness.gateway.partial {
            readable.extend(others.fields().cloned());
        } else {
            self.keys = others;
        }
        let named = harness.gateway.readable.iter().flat_map(|it| sources.all(it, EVERY));
        let is_a_key = |text: &str| self.keys.keys.iter().any(|key| key.value.0 == text);
        readable.extend(
            named
                .filter(|found| match found.field.origin {
                    Origin::Uncopied(_) => true,
                    _ if harness.gateway.partial => true,
                    _ => !found.text().is_some_and(is_a_key),
                })
                .map(|found| found.field),
        );
        let (uncopied, hidden): (Vec<_>, Vec<_>) =
            self.keys.fields().partition(|it| matches!(it.origin, Origin::Uncopied(_)));
        readable.retain(|field| !hidden.contains(&field));
        readable.extend(uncopied.into_iter().cloned());
        let listed = &mut self.outline.readable_secrets;
        listed.extend(readable.iter().map(Field::describe));
        let logins = super::carry::undescribed_logins(harness, context.carried);
        listed.extend(logins.iter().map(|file| format!("any in ~/{}", file.path.display())));
        listed.extend(
            sources
                .unparsed()
                .map(|file| format!("any in ~/{}, which does not parse", file.display())),
        );
        self.unparsed = sources.unparsed().map(Path::to_owned).collect();
        let files = self.keys.fields().filter_map(|field| sources.real_file(field));
        self.key_files = files.map(Path::to_owned).collect();
    }

    /// Whether the command line named a key helper, which runs unconfined.
    pub fn has_helper_in_arguments(&self) -> bool {
        self.keys.keys.iter().any(|key| key.helper.is_some())
            && self.keys.fields().any(|it| it.origin == Origin::Arguments)
    }

    /// The paths that the helpers' commands may name.
    pub fn helper_files(&self, home: &Path) -> Vec<PathBuf> {
        let bound = self.routes.iter().flat_map(|route| &route.keys);
        let words = bound.flat_map(|binding| self.keys.keys[binding.key].helper.iter().flatten());
        let words = words.flat_map(|word| {
            word.0.split(|c: char| c.is_whitespace() || "\"'`<;|&()=".contains(c))
        });
        let paths = words.filter(|word| !word.is_empty() && *word != "/bin/sh").map(|word| {
            let inside = ["~/", "$HOME/", "${HOME}/"].iter().find_map(|it| word.strip_prefix(it));
            home.join(inside.unwrap_or(word))
        });
        let resolved = paths.filter_map(|path| resolve(&path).ok());
        resolved.flat_map(Resolved::locations).collect()
    }

    /// Refuses to rely on what an agent could have written, and lists the keys that the grants expose.
    pub fn check(&mut self, contract: &Contract, trust: &Trust, confined: bool) -> Result<()> {
        let helpers = self.helper_files(&trust.host.home);
        let is_exposed =
            |file: &&PathBuf| trust.is_writable(file) && contract.region(file) != Region::Protected;
        if let Some(file) = self.decisive.iter().chain(&helpers).find(is_exposed) {
            return Err(Code::InvalidWriteContract.error(
                format!("{} decides where your model key goes, and an agent could change it", file.display()),
                "Move it out of the workspace and the write grants, or check it and add --protect for it.",
            ));
        }
        if self.keys.keys.iter().any(|key| key.helper.is_some()) {
            let search = std::env::split_paths(trust.host.var("PATH").unwrap_or_default());
            let is_safe = |dir: &PathBuf| {
                dir.is_absolute()
                    && !trust.is_writable(dir)
                    && trust.follow(dir).is_some_and(|real| !trust.is_writable(&real))
            };
            let search = std::env::join_paths(search.filter(is_safe).chain(["/usr/bin".into()]));
            self.helper_place = (trust.host.home.clone(), search.unwrap_or_default());
        }
        let listed = &mut self.outline.readable_secrets;
        let private_helpers =
            helpers.iter().filter(|file| file.starts_with(&trust.host.home) && file.is_file());
        let granted = self
            .key_files
            .iter()
            .chain(private_helpers)
            .filter(|it| contract.grant_for(it).is_some());
        listed.extend(granted.map(|file| format!("any in {}", file.display())));
        if !confined && !self.keys.keys.is_empty() {
            listed.push("every key, since reads are not confined".into());
        }
        listed.sort();
        listed.dedup();
        Ok(())
    }

    /// The variables that lead the agent to the gateway, and in a restricted run to the proxy.
    pub fn proxy_variables(&self, restricted: bool, port: u16) -> Vec<(String, String)> {
        let both = |name: &str, value: &str| {
            [name.to_owned(), name.to_lowercase()].map(|name| (name, value.to_owned()))
        };
        let known = self.upstream.no_proxy.trim();
        if restricted {
            let proxy = format!("http://127.0.0.1:{port}");
            let mut variables =
                ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"].map(|name| both(name, &proxy)).concat();
            variables.extend(both("NO_PROXY", "127.0.0.1,localhost,.localhost,0.0.0.0,::1"));
            variables.push(("NODE_USE_ENV_PROXY".into(), "1".into()));
            variables
        } else if self.routes.is_empty() {
            Vec::new()
        } else if known == "*" || known.split([',', ' ']).any(|host| host == "127.0.0.1") {
            both("NO_PROXY", known).into()
        } else {
            both("NO_PROXY", format!("{known},127.0.0.1").trim_start_matches(',')).into()
        }
    }
}
