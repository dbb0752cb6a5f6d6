//! How the agent reaches its model: through the gateway where that can stand in front, with the
//! endpoint taken from the caller's environment, arguments and real HOME only.

mod delivery;
mod proxies;
pub mod vendor;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tracing::debug;

use super::carry::How;
use super::context::Context;
use super::hosts::Rule;
use super::keys::{Binding, Keys};
use super::local::Service;
use super::logins::{self, Subscription};
use super::outside::{self, Outside};
use super::sources::{Field, Found, Origin, Sources};
use super::trust::Trust;
use super::upstream::{PROXY_VARIABLES, Upstream, Url, has_password};
use super::{exposure, providers};
use crate::contract::Contract;
use crate::contract::path::{Resolved, resolve};
use crate::error::{Code, Context as _, Error, Result};
use crate::harness::gateway::{self, Gateway, Providers};
use crate::harness::{Additions, Harness};

const TURNED_OFF: &str = "it was turned off";

#[derive(Clone, Debug)]
pub struct Route {
    pub url: Url,
    pub keys: Vec<Binding>,
    /// Whether a request may come without a token: there is no key, or the CLI has its own.
    pub open: bool,
    /// For a login's account, the only calls that pass, as `METHOD /path`. `None` for a model.
    pub account_calls: Option<Vec<String>>,
    /// The path on the same origin that says in which region the requests belong.
    pub residency_path: Option<String>,
}

impl Route {
    fn new(url: Url, keys: Vec<Binding>, open: bool) -> Self {
        Self { url, keys, open, account_calls: None, residency_path: None }
    }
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
    /// The same, with the proxy that the CLI itself would choose for HTTPS.
    pub cli_upstream: Upstream,
    pub pins: Vec<Additions>,
    pub subscription: Option<Subscription>,
    pub vendor: Option<vendor::VendorProxy>,
    /// What the CLI must reach by itself in every network mode.
    pub hosts: Vec<Rule>,
    /// The services of this host's that it may turn to by itself.
    pub local: Vec<Service>,
    /// The proxy variables that held a password, and so lead to the supervisor instead.
    pub relayed: BTreeSet<&'static str>,
    /// Further model routes.
    pub also: Vec<String>,
    /// Where a key helper runs.
    pub helper_place: Outside,
    /// The carried-in files whose keys are not known, by their paths under HOME.
    pub unparsed: Vec<PathBuf>,
    /// The real files that chose the endpoint or a helper, and those that hold a key.
    decisive: BTreeSet<PathBuf>,
    key_files: BTreeSet<PathBuf>,
}

pub fn plan(
    harness: &Harness,
    sources: Sources,
    context: &Context,
    warnings: &mut Vec<String>,
) -> Result<Model> {
    let gateway = &harness.gateway;
    let seed = crate::random::bytes().step("get random bytes")?;
    let mut model =
        Model { keys: Keys::new(seed, gateway), also: gateway.also.clone(), ..Model::default() };
    model.find_proxies(gateway, &sources, context);
    model.subscription = logins::find(harness, &sources, context);
    for name in PROXY_VARIABLES {
        for found in sources.all(&format!("env:{name}"), "") {
            if found.text().is_some_and(has_password) {
                model.relay(name, found, context.paths.port);
            }
        }
    }

    let provider = sources.fill(&gateway.provider, "").unwrap_or_default();
    let holds = |route: &gateway::Route| route.when.iter().all(|it| sources.holds(it, &provider));
    let (mut sends_login, mut vendor) = (false, None);
    if let Some(index) = gateway.routes.iter().position(holds) {
        let route = &gateway.routes[index];
        (sends_login, vendor) = (route.login, route.vendor.as_ref());
        debug!(index, provider, when = ?route.when, "the contract's first route that holds");
        let displaced = model.why_displaced(route, &provider, &sources, context);
        let route = gateway::Route { direct: route.direct.clone().or(displaced), ..route.clone() };
        model.follow(&route, &provider, &sources, context)?;
    }
    model.deliver_login(sends_login, &sources, context)?;
    if model.routes.is_empty() {
        model.allow_settings_servers(gateway, &sources);
    }
    if let Some(vendor) = vendor {
        model.keep_vendor_calls(gateway, vendor, &sources, context)?;
    }
    for table in &gateway.providers {
        model.route_providers(table, &sources, context);
    }
    if !model.routes.is_empty() {
        model.outline.off = None;
    } else if model.outline.off.is_none() {
        model.outline.off = Some(why_no_route(gateway, &sources, context));
    }
    if context.rules.restricts_network() {
        let mut offline = gateway.offline.clone();
        for (setting, reference) in &harness.carry.refers.kept_offline {
            if sources.all(reference, "").iter().any(|found| !found.is_off()) {
                offline.settings.remove(setting);
            }
        }
        model.pins.push(offline);
        let has_one_endpoint = !gateway.routes.is_empty() && !gateway.partial;
        let is_unknown = has_one_endpoint && model.outline.endpoints.is_empty();
        if is_unknown && context.rules.allow_hosts.is_empty() {
            let why = "the model's endpoint is not known, so it cannot be reached";
            warnings.push(format!("{why}; name it with --allow-host"));
        }
    }

    let hides_others = !model.routes.is_empty() && !gateway.partial;
    let exposure = exposure::account(&mut model.keys, hides_others, harness, &sources, context);
    model.found = exposure.found;
    model.outline.readable_secrets.extend(exposure.readable);
    model.unparsed = sources.unparsed().map(Path::to_owned).collect();
    let files = model.keys.fields().filter_map(|field| sources.real_file(field));
    model.key_files = files.map(Path::to_owned).collect();
    let login_files = context.carried.iter().filter(|file| file.how == How::Login);
    model.key_files.extend(login_files.map(|file| file.from.clone()));
    model.shield_direct_commands(&sources, context.paths, warnings);
    if let Some(route) = model.routes.first() {
        check_workspace_settings(route, gateway, &provider, &sources, warnings)?;
        warnings.extend(model.ignored_in_workspace(gateway, &sources));
    }
    // With no gateway, the settings still choose which host a restricted run may reach.
    if context.rules.gateway != Some(false) || context.rules.restricts_network() {
        model.decisive = sources.into_decisive();
    }
    Ok(model)
}

fn unusable(what: String) -> Error {
    Code::InvalidArguments.error(what, "Correct it, or add `--gateway off`.")
}

fn own_proxy(port: u16) -> String {
    format!("http://127.0.0.1:{port}")
}

fn why_no_route(gateway: &Gateway, sources: &Sources, context: &Context) -> String {
    if gateway.providers.is_empty() {
        "the harness contract has no route for it".into()
    } else if context.rules.gateway == Some(false) {
        TURNED_OFF.into()
    } else if let Some(file) = sources.unparsed().next() {
        format!("~/{} does not parse", file.display())
    } else {
        "the CLI's settings name no provider that it can stand in front of".into()
    }
}

/// Warns of an endpoint in the workspace's settings, which the pins override. If those settings
/// hold a key too, that would go to the wrong endpoint, so the launch is refused.
fn check_workspace_settings(
    route: &Route,
    gateway: &Gateway,
    provider: &str,
    sources: &Sources,
    warnings: &mut Vec<String>,
) -> Result<()> {
    let mut own = gateway.readable.iter().filter(|it| it.starts_with("workspace/"));
    let has_own_key = own.any(|it| !sources.all(it, provider).is_empty());
    let is_same =
        |text: &str| Url::parse(text).is_ok_and(|url| url.to_string() == route.url.to_string());
    let agrees = |found: &Found| {
        found.is_off() || found.text().is_some_and(|text| text == provider || is_same(text))
    };
    let overridden = gateway.overridden.iter().flat_map(|it| sources.all(it, provider));
    for found in overridden.filter(|found| !agrees(found)) {
        let field = found.field.describe();
        let what = format!("{field} is ignored: the workspace cannot choose the model endpoint");
        if has_own_key && route.open {
            return Err(Code::InvalidArguments.error(
                format!("{what}, and its key would go to {}", route.url),
                "Name that file in the CLI's arguments, or add `--gateway off`.",
            ));
        }
        warnings.push(what);
    }
    Ok(())
}

impl Model {
    /// For a command with no harness, of which only the proxies are known.
    pub fn bare(context: &Context) -> Self {
        let var = |name: &str| {
            let value = context.env.get(name).filter(|value| !value.is_empty())?;
            Some(value.to_string_lossy().into_owned())
        };
        let mut model = Self { upstream: Upstream::new(var, Vec::new()), ..Self::default() };
        model.cli_upstream = model.upstream.clone();
        for name in PROXY_VARIABLES {
            if let Some(url) = var(name).filter(|url| has_password(url)) {
                let field = Field { origin: Origin::Environment, path: vec![name.into()] };
                model.relay(name, Found { field, value: url.into() }, context.paths.port);
            }
        }
        model.found = model.keys.everywhere();
        model
    }

    /// Puts the supervisor's address in the place of a proxy that has a password.
    fn relay(&mut self, variable: &'static str, found: Found, port: u16) {
        self.relayed.insert(variable);
        self.keys.hide_proxy(found, own_proxy(port));
    }

    pub fn found_keys(&self) -> &Keys {
        &self.found
    }

    /// Where the agent will reach the route that is added next.
    fn next_address(&self, context: &Context) -> String {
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
        for template in &route.local {
            let filled = sources.fill(std::slice::from_ref(template), provider);
            self.local.extend(filled.and_then(|text| text.parse::<Service>().ok()));
        }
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

        // The CLI may be able to read that file, and find another endpoint there than the default.
        let is_default = route.url.contains(&text);
        if is_default && let Some(file) = sources.in_doubt() {
            let file = file.display();
            return Err(unusable(format!(
                "~/{file} does not parse, so the model endpoint is not known"
            )));
        }
        let url = self.usable_url(&text)?;
        self.outline.endpoints.push(url.to_string());

        let keys = self.keys.take(route, sources, provider, &|_| false);
        let address = self.next_address(context);
        let is_met = |part: &String| text.to_lowercase().contains(part);
        let further = route.by_endpoint.iter().filter(|it| it.contains.iter().any(is_met));
        for pin in [&route.pin].into_iter().chain(further.map(|it| &it.pin)) {
            let pin = pin.with(&[("{gateway}", &address), ("$provider", provider)]);
            self.pins.push(pin.step("pin the gateway")?);
        }
        let is_open = keys.is_empty();
        self.routes.push(Route::new(url, keys, is_open));
        Ok(())
    }

    fn route_providers(&mut self, table: &Providers, sources: &Sources, context: &Context) {
        for provider in providers::find(table, sources) {
            let providers::Provider { name, url, address, is_understood } = provider;
            let is_reachable =
                url.credentials.is_none() && self.cli_upstream.proxy_for(&url).is_ok();
            if !is_understood || !is_reachable || context.rules.gateway == Some(false) {
                debug!(provider = name, endpoint = %url, is_understood, is_reachable, "no route");
                self.hosts.extend(Rule::for_endpoint(&url.host, url.port));
                continue;
            }
            let keys = providers::hide_keys(&mut self.keys, &name, table, sources, context);
            self.keys.edit(address, self.next_address(context).into());
            self.outline.endpoints.push(url.to_string());
            // The CLI may prefer a credential from its login file or its arguments.
            self.routes.push(Route::new(url, keys, true));
        }
    }

    fn usable_url(&self, text: &str) -> Result<Url> {
        let url = Url::parse(text).and_then(|url| match url.credentials {
            Some(_) => Err("it holds a password"),
            None => Ok(url),
        });
        let url =
            url.map_err(|why| unusable(format!("the model endpoint cannot be used: {why}")))?;
        self.cli_upstream.proxy_for(&url).map_err(unusable)?;
        Ok(url)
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

    /// Refuses to rely on what an agent could have written.
    pub fn check(&self, contract: &Contract, trust: &Trust) -> Result<()> {
        let mut helpers = self.helper_files(&trust.host.home);
        // A program that is found on PATH may be a link into the workspace.
        let bound = self.routes.iter().flat_map(|route| &route.keys);
        for word in bound.flat_map(|binding| self.keys.keys[binding.key].helper.iter().flatten()) {
            let programs = outside::programs_of(trust, &word.0);
            helpers.extend(
                programs.iter().flat_map(|file| resolve(file).ok()).flat_map(Resolved::locations),
            );
        }
        let is_exposed = |file: &&PathBuf| trust.is_writable(file) && !contract.vouches_for(file);
        if let Some(file) = self.decisive.iter().chain(&helpers).find(is_exposed) {
            return Err(Code::InvalidWriteContract.error(
                format!("{} decides where your model key goes, and an agent could change it", file.display()),
                "Move it out of the workspace and the write grants, or check it and add --protect for it.",
            ));
        }
        Ok(())
    }

    /// A key helper runs unconfined, so its variables name nothing that an agent could write.
    pub fn choose_helper_search(&mut self, trust: &Trust) {
        if self.keys.keys.iter().any(|key| key.helper.is_some()) {
            self.helper_place = Outside::of(trust);
        }
    }

    /// Adds the keys that the grants expose to the readable secrets.
    pub fn list_granted_secrets(&mut self, contract: &Contract, home: &Path, confined: bool) {
        let helpers = self.helper_files(home);
        let listed = &mut self.outline.readable_secrets;
        let private_helpers =
            helpers.iter().filter(|file| file.starts_with(home) && file.is_file());
        let granted = self
            .key_files
            .iter()
            .chain(private_helpers)
            .filter(|it| contract.grant_for(it).is_some() && contract.hiding_of(it).is_none());
        listed.extend(granted.map(|file| format!("any in {}", file.display())));
        if !confined && !self.keys.keys.is_empty() {
            listed.push("every key, since reads are not confined".into());
        }
        listed.sort();
        listed.dedup();
    }
}
