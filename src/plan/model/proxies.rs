//! The proxies and certificates on the way to the model, and the proxy variables that the agent gets.

use super::{Model, own_proxy};
use crate::harness::gateway::Gateway;
use crate::plan::context::Context;
use crate::plan::sources::{Found, Sources};
use crate::plan::upstream::Upstream;

/// As `NO_PROXY` lists this host.
pub const LOOPBACK: &str = "127.0.0.1,localhost,.localhost,0.0.0.0,::1";
pub const NO_PROXY: [&str; 2] = ["no_proxy", "NO_PROXY"];

/// A variable as the organisation or else the user set it, for a decision about where keys go.
pub fn trusted(sources: &Sources, name: &str) -> Option<String> {
    let set_in = |place: &str| sources.decide(&format!("{place}:{name}"), "");
    Some(set_in("managed").or_else(|| set_in("env"))?.text()?.to_owned())
}

/// The entries of a list such as `NO_PROXY`.
pub fn entries(list: &str) -> impl Iterator<Item = &str> {
    list.split(|c: char| c == ',' || c.is_whitespace()).filter(|entry| !entry.is_empty())
}

/// The workspace's `NO_PROXY`. It is never pinned, since it could keep the CLI from its vendor.
pub fn workspace_exceptions(gateway: &Gateway, sources: &Sources) -> Option<Found> {
    NO_PROXY.iter().flat_map(|name| sources.in_tables(&gateway.workspace_env, name)).next()
}

impl Model {
    pub(super) fn find_proxies(&mut self, gateway: &Gateway, sources: &Sources, context: &Context) {
        let var = |name: &str| trusted(sources, name);
        let names = gateway.ca_env.iter().map(String::as_str).chain(["SSL_CERT_FILE"]);
        let ca_files: Vec<_> =
            names.filter_map(var).map(|file| context.host.cwd.join(file)).collect();
        self.upstream = Upstream::new(var, ca_files.clone());

        let chosen = gateway.https_proxy_env.iter().find_map(|name| var(name));
        let as_the_cli = |name: &str| {
            if name == "https_proxy" && chosen.is_some() { chosen.clone() } else { var(name) }
        };
        self.cli_upstream = Upstream::new(as_the_cli, ca_files);
    }

    /// Warnings of the proxies and certificates that the bare CLI would take from the workspace.
    pub(super) fn ignored_in_workspace(&self, gateway: &Gateway, sources: &Sources) -> Vec<String> {
        let is_new =
            |found: &Found| found.text() != trusted(sources, found.field.name()).as_deref();
        let warning = |found: Found, what: &str| {
            format!("{} {what}; set it in your own settings", found.field.describe())
        };
        let mut warnings = Vec::new();
        for name in gateway.https_proxy_env.iter().chain(&gateway.ca_env) {
            let found = sources.in_tables(&gateway.workspace_env, name).into_iter().next();
            if let Some(found) = found.filter(is_new) {
                warnings.push(warning(found, "does not apply to the model's requests"));
            }
        }
        if let Some(found) = workspace_exceptions(gateway, sources).filter(is_new) {
            let what =
                if self.vendor.is_some() { "applies to commands only" } else { "is ignored" };
            warnings.push(warning(found, what));
        }
        warnings
    }

    /// The variables that lead the agent to the gateway, and in a restricted run to the proxy.
    pub fn proxy_variables(&self, restricted: bool, port: u16) -> Vec<(String, String)> {
        let both = |name: &str, value: &str| {
            [name.to_owned(), name.to_lowercase()].map(|name| (name, value.to_owned()))
        };
        let known = self.upstream.no_proxy.trim();
        if restricted {
            let proxy = own_proxy(port);
            let mut variables =
                ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"].map(|name| both(name, &proxy)).concat();
            variables.extend(both("NO_PROXY", LOOPBACK));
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
