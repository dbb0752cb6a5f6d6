//! A CLI may call its vendor beside the model, and past the endpoint that it was given. That is how
//! it learns an organisation's managed settings. Those calls need the real key too, so the CLI is
//! given the supervisor as its proxy, which stands in for the vendor's host.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde_json::Value;

use super::proxies::{self, LOOPBACK, NO_PROXY};
use super::{Model, own_proxy};
use crate::error::{Context as _, Result};
use crate::harness::Additions;
use crate::harness::gateway::{Gateway, Route, Vendor};
use crate::plan::context::Context;
use crate::plan::hosts::Rule;
use crate::plan::keys::{Keys, Secret};
use crate::plan::sources::{Found, Origin, Sources, values_at};
use crate::plan::tools::Script;
use crate::plan::upstream::{PROXY_VARIABLES, Url, has_password};
use crate::text::shell_quote;

/// The user and the password in the CLI's proxy URL. They only tell its requests from the tools'.
pub const PROXY_LOGIN: &str = "stockade:cli";
/// For a program that adds a file to its usual roots, and for one that takes it in their place.
pub const CERTIFICATES: &str = "vendor-certificates.pem";
pub const BUNDLE: &str = "vendor-bundle.pem";
const RESTORE: &str = "stockade-restore-proxy";

#[derive(Clone, Debug)]
pub struct VendorProxy {
    /// The calls that get the key, as `METHOD /path`.
    pub calls: Vec<String>,
    /// The user's files of certificates whose place [`BUNDLE`] takes.
    pub own_bundles: Vec<PathBuf>,
    /// The path of the call that fetches managed settings.
    pub settings_path: Option<String>,
    settings_env: String,
    /// The variables that could name the CLI's proxy, strongest first, as they were at launch.
    proxies: Vec<(String, Option<Secret>)>,
    pinned: Vec<String>,
    /// Lines of shell that give the CLI's commands the variables that they would have had.
    restore: String,
}

impl VendorProxy {
    /// Whether the user's value of this dotted setting still has its effect, although it is pinned.
    pub fn takes_over(&self, setting: &str) -> bool {
        setting.rsplit('.').next().is_some_and(|name| self.pinned.iter().any(|it| it == name))
    }

    /// Whether the settings that the vendor sent give the CLI another proxy than the gateway uses.
    pub fn changes_proxy(&self, answer: &Value) -> bool {
        let sent = values_at(answer, &self.settings_env).pop().unwrap_or_default();
        let (mut used, mut wanted) = (None, None);
        for (name, at_launch) in &self.proxies {
            let at_launch = at_launch.as_ref().map(|url| url.0.as_str());
            let managed = sent[name].as_str().map(str::trim).filter(|url| !url.is_empty());
            used = used.or(at_launch);
            wanted = wanted.or(managed).or(at_launch);
        }
        used != wanted
    }
}

fn is_vendor(url: &Url, vendor: &Vendor) -> bool {
    format!("{url}{}", url.path) == vendor.url
}

/// Whether any program could read this entry of `NO_PROXY` as naming `host`.
fn may_exempt(entry: &str, host: &str) -> bool {
    let name = entry.strip_suffix(":443").unwrap_or(entry).trim_matches(['*', '.']);
    host.ends_with(&name.to_lowercase())
}

/// The variables that a pin sets, in the environment or through the CLI's settings.
fn variables_of(pin: &Additions) -> BTreeMap<String, String> {
    let mut variables = pin.env.clone();
    for (name, value) in pin.settings.values().filter_map(Value::as_object).flatten() {
        variables.extend(value.as_str().map(|value| (name.clone(), value.to_owned())));
    }
    variables
}

/// The value that the bare CLI would give its commands.
fn bare_value(name: &str, gateway: &Gateway, sources: &Sources) -> Option<Found> {
    let own = sources.all(&format!("env:{name}"), "").into_iter();
    let (given, in_files): (Vec<_>, Vec<_>) =
        own.partition(|found| found.field.origin == Origin::Arguments);
    let managed = sources.in_tables(&gateway.managed_env, name);
    let workspace = sources.in_tables(&gateway.workspace_env, name);
    [managed, given, workspace, in_files].into_iter().flatten().next()
}

impl Model {
    /// Why the gateway must step aside, if managed settings would beat a pin that the route needs.
    pub(super) fn why_displaced(
        &self,
        route: &Route,
        provider: &str,
        sources: &Sources,
        context: &Context,
    ) -> Option<String> {
        let vendor = route.vendor.as_ref()?;
        let url = Url::parse(&sources.fill(&route.url, provider)?).ok()?;
        let managed = |name: &str| sources.decide(&format!("managed:{name}"), "");
        let lists: Vec<_> = NO_PROXY.into_iter().filter_map(managed).collect();
        let exempts = |host: &str| {
            let mut entries = lists.iter().filter_map(Found::text).flat_map(proxies::entries);
            entries.any(|entry| may_exempt(entry, host))
        };
        let has_key = || !Keys::default().take(route, sources, provider, &|_| false).is_empty();
        if is_vendor(&url, vendor) && (context.rules.restricts_network() || has_key()) {
            if let Some(name) = vendor.displaced_by.iter().find(|name| managed(name).is_some()) {
                return Some(format!("managed settings set {name}"));
            }
            return exempts(&url.host)
                .then(|| format!("managed settings keep {} from any proxy", url.host));
        }
        // With neither spelling left to pin, the CLI would ask the proxy for the gateway's address.
        let is_proxied = lists.len() == NO_PROXY.len() && !exempts("127.0.0.1");
        (is_proxied && self.cli_upstream.has_proxy())
            .then(|| "managed settings leave 127.0.0.1 out of NO_PROXY".into())
    }

    /// With no gateway, the CLI fetches its managed settings by itself. Until it has, it does not
    /// use an endpoint that its copy of them names.
    pub(super) fn allow_settings_servers(&mut self, gateway: &Gateway, sources: &Sources) {
        for table in &gateway.managed_env {
            if let Some(Ok(url)) = table.fetched_from.as_deref().map(Url::parse)
                && !sources.in_tables(std::slice::from_ref(table), "*").is_empty()
            {
                self.hosts.extend(Rule::for_endpoint(&url.host, url.port));
            }
        }
    }

    /// For the first route, if that leads to the vendor itself.
    pub(super) fn keep_vendor_calls(
        &mut self,
        gateway: &Gateway,
        vendor: &Vendor,
        sources: &Sources,
        context: &Context,
    ) -> Result<()> {
        let Some(route) = self.routes.first().filter(|route| is_vendor(&route.url, vendor)) else {
            return Ok(());
        };
        self.pins.push(vendor.pin.clone());
        let is_restricted = context.rules.restricts_network();
        if route.keys.is_empty() && !is_restricted {
            // The CLI has its own credential, and can reach the vendor by itself.
            return Ok(());
        }
        let path = |name| context.paths.wrappers().join(name).to_string_lossy().into_owned();
        let proxy = own_proxy(context.paths.port).replace("//", &format!("//{PROXY_LOGIN}@"));
        // The supervisor applies an exception for the vendor, and in a restricted run all of them.
        let mut no_proxy = vec![LOOPBACK];
        if !is_restricted {
            let own = proxies::entries(&self.upstream.no_proxy);
            no_proxy.extend(own.filter(|entry| !may_exempt(entry, &route.url.host)));
        }
        let pin = vendor.proxy_pin.with(&[
            ("{proxy}", &proxy),
            ("{no_proxy}", &no_proxy.join(",")),
            ("{certificates}", &path(CERTIFICATES)),
            ("{bundle}", &path(BUNDLE)),
            ("{restore}", &path(RESTORE)),
        ]);
        self.pins.push(pin.step("pin the CLI's proxy")?);
        let mut calls = vendor.calls.clone();
        if !is_restricted {
            calls.extend(vendor.reporting_calls.iter().cloned());
        }
        let pinned = variables_of(&vendor.proxy_pin);
        let bundled = pinned.iter().filter(|(_, template)| *template == "{bundle}");
        let own_bundles = bundled.filter_map(|(name, _)| proxies::trusted(sources, name));
        let at_launch = |name: &String| (name.clone(), proxies::trusted(sources, name).map(Secret));
        self.vendor = Some(VendorProxy {
            calls,
            own_bundles: own_bundles.map(|file| context.host.cwd.join(file)).collect(),
            settings_path: vendor.settings_path.clone(),
            settings_env: vendor.settings_env.clone(),
            proxies: gateway.https_proxy_env.iter().map(at_launch).collect(),
            pinned: pinned.into_keys().collect(),
            restore: self.restore(gateway, vendor, sources, context),
        });
        Ok(())
    }

    fn restore(
        &self,
        gateway: &Gateway,
        vendor: &Vendor,
        sources: &Sources,
        context: &Context,
    ) -> String {
        let bare = |name: &str| Some(bare_value(name, gateway, sources)?.text()?.to_owned());
        let port = context.paths.port;
        let is_restricted = context.rules.restricts_network();
        let mut for_all = BTreeMap::from_iter(self.proxy_variables(is_restricted, port));
        let exceptions = proxies::workspace_exceptions(gateway, sources);
        if !is_restricted && let Some(list) = exceptions.as_ref().and_then(Found::text) {
            // Some programs know `*` only by itself.
            let list = if list == "*" { list.to_owned() } else { format!("{list},127.0.0.1") };
            for_all.extend(NO_PROXY.map(|name| (name.to_owned(), list.clone())));
        }
        let mut script = String::new();
        for name in variables_of(&vendor.proxy_pin).into_keys() {
            let mut value = for_all.get(&name).cloned().or_else(|| bare(&name));
            // This script is stored with the session, so it holds no proxy's password.
            if PROXY_VARIABLES.contains(&name.as_str())
                && value.as_deref().is_some_and(has_password)
            {
                value = Some(own_proxy(port));
            }
            script += &match value {
                Some(value) => format!("export {name}={}\n", shell_quote(&value)),
                None => format!("unset {name}\n"),
            };
        }
        let own = vendor.own_restore.as_deref().and_then(|it| match it.strip_prefix("env:") {
            Some(name) => bare(name),
            None => Some(sources.all(it, "").first()?.text()?.to_owned()),
        });
        if let Some(own) = own {
            script += &format!("[ ! -r {0} ] || . {0}\n", shell_quote(&own));
        }
        script
    }

    /// The files that the CLI's proxy needs. The launch fills in the certificates.
    pub fn vendor_files(&self) -> Vec<Script> {
        let Some(vendor) = &self.vendor else { return Vec::new() };
        let file =
            |name: &str, content: &str| Script { command: name.into(), content: content.into() };
        vec![file(RESTORE, &vendor.restore), file(CERTIFICATES, ""), file(BUNDLE, "")]
    }
}
