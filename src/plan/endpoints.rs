//! The services of this host that the user's own settings name: resolvers, proxies, local models,
//! MCP servers and registries. A run reaches those without asking.
//!
//! No file that an agent could have written is read, and no name is looked up in the DNS.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use hyper::http::uri::Authority;
use serde_json::Value;
use tracing::debug;

use super::base::DEFAULTS;
use super::carry::{Carried, How};
use super::environment::Env;
use super::hosts::literal;
use super::local::{self, Service};
use super::model::Model;
use super::policy::Rules;
use super::trust::Trust;
use crate::contract::Contract;
use crate::harness::invocation::Invocation;
use crate::harness::{Harness, settings};
use crate::input;

const DNS_PORT: u16 = 53;
/// How the names of the settings end whose values are endpoints. The last two are for an MCP
/// server's command line, which may lead on to one.
const ENDPOINT_NAMES: &[&str] = &[
    "url", "urls", "uri", "endpoint", "base", "host", "proxy", "registry", "index", "mirror",
    "args", "command",
];

struct Search<'a> {
    harness: Option<&'a Harness>,
    trust: &'a Trust<'a>,
    contract: &'a Contract,
    /// Each is a host and a port.
    found: BTreeSet<(String, u16)>,
}

/// What the user gave this run, before stockade's own additions.
pub struct Named<'a> {
    pub harness: Option<&'a Harness>,
    pub command: &'a [OsString],
    pub env: &'a Env,
    pub carried: &'a [Carried],
    pub tools: &'a super::tools::Setup,
}

/// `contract` must be whole, since it says which files are protected.
pub fn derive(
    named: &Named,
    model: &Model,
    rules: &Rules,
    trust: &Trust,
    contract: &Contract,
) -> Vec<Service> {
    let mut search = Search { harness: named.harness, trust, contract, found: BTreeSet::new() };
    search.resolvers();
    for (name, value) in named.env {
        search.setting(name, &value.to_string_lossy());
    }
    for file in named.carried.iter().filter(|file| file.how != How::Link) {
        search.file(&file.path, &file.from);
    }
    for file in DEFAULTS.endpoint_files.iter().chain(&named.tools.system_files) {
        search.file(file, file);
    }
    for (key, value) in &named.tools.endpoints {
        search.setting(if key.ends_with("proxy") { "proxy" } else { "url" }, value);
    }
    if let Some(harness) = named.harness {
        let mut call = Invocation::new(harness, named.command);
        if let Some(from_policy) = rules.args.get(&harness.name) {
            call.args.push(&harness.syntax, from_policy);
        }
        search.arguments(&call);
    }
    // With the gateway off, nothing has checked the files that these came from.
    if rules.gateway != Some(false) {
        for endpoint in &model.outline.endpoints {
            search.setting("endpoint", endpoint);
        }
    }

    let known_names = input::read_regular("/etc/hosts".as_ref()).unwrap_or_default();
    let mut services = BTreeSet::from_iter(model.local.iter().copied());
    for (host, port) in &search.found {
        for address in addresses_of(host, &known_names) {
            let to = SocketAddr::new(address, *port);
            if local::is_local(to) {
                debug!(host, %to, "a local service that the user's settings name");
                // `localhost` is both addresses, and `127.0.0.1` is not taken for that.
                services.insert(if literal(host).is_some() { to.into() } else { Service::at(to) });
            }
        }
    }
    services.into_iter().collect()
}

impl Search<'_> {
    fn resolvers(&mut self) {
        let text = input::read_regular("/etc/resolv.conf".as_ref()).unwrap_or_default();
        for line in text.lines() {
            // An address may have its interface after it.
            let mut words = line.split([' ', '\t', '%']).filter(|word| !word.is_empty());
            if let (Some("nameserver"), Some(address)) = (words.next(), words.next()) {
                self.found.insert((address.to_owned(), DNS_PORT));
            }
        }
    }

    /// Only flags count. A prompt may hold anyone's text.
    fn arguments(&mut self, call: &Invocation) {
        for item in &call.args.items {
            let (Some(flag), Some(value)) = (&item.flag, item.text()) else { continue };
            if !item.is_flag(&call.harness.settings.flags) && !flag.ends_with("config") {
                self.setting(flag, value);
            } else if let Ok(document) = serde_json::from_str(value) {
                self.document("", &document);
            } else if let Some(setting) = settings::parse_key_value(value) {
                self.document("", &setting.into());
            } else {
                let file = self.trust.host.base(self.trust.workspace).absolute(value.as_ref());
                self.file(&file, &file);
            }
        }
    }

    /// `name` gives the file's format.
    fn file(&mut self, name: &Path, path: &Path) {
        if name.extension().is_some_and(|it| it == "md" || it == "rules") {
            return;
        }
        let Some(real) = self.trust.follow(path) else { return };
        // The workspace may be anyone's, so protection counts only where it is the user's HOME.
        let is_protected = self.trust.host.home.starts_with(self.trust.workspace)
            && self.contract.vouches_for(&real);
        if self.trust.is_writable(&real) && !is_protected {
            return debug!(?path, "its endpoints are not derived: an agent could have written it");
        }
        let Some(text) = input::read_regular(&real) else { return };
        let has_comments = self.harness.is_some_and(|it| it.settings.has_comments(name));
        match settings::parse_as(name, &text, has_comments) {
            Ok(document) => self.document("", &document.into()),
            Err(_) => self.lines(&text),
        }
    }

    /// For `NAME=VALUE` and `NAME: VALUE`, as most tools' own formats have it.
    fn lines(&mut self, text: &str) {
        for line in text.lines().map(str::trim) {
            let is_comment = line.starts_with(['#', ';']) || line.starts_with("//");
            if !is_comment
                && let Some((name, value)) = line.split_once('=').or(line.split_once(": "))
            {
                self.setting(name, value);
            }
        }
    }

    fn document(&mut self, name: &str, value: &Value) {
        match value {
            Value::String(text) => self.setting(name, text),
            Value::Array(items) => {
                for item in items {
                    self.document(name, item);
                }
            }
            Value::Object(members) => {
                for (name, member) in members {
                    let is_other_project =
                        name.starts_with('/') && !self.trust.workspace.starts_with(name);
                    if !is_other_project {
                        self.document(name, member);
                    }
                }
            }
            _ => {}
        }
    }

    fn setting(&mut self, name: &str, value: &str) {
        let name = name.to_ascii_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "");
        if !ENDPOINT_NAMES.iter().any(|end| name.ends_with(end)) || name.ends_with("noproxy") {
            return;
        }
        // A hook's command is one line of shell, and what it mentions is not a setting.
        if name.ends_with("command") && value.contains(' ') {
            return;
        }
        for word in value.split([' ', ',', '|', '"', '\'']) {
            self.found.extend(host_and_port(word, name.ends_with("proxy")));
        }
    }
}

/// Only a proxy may be given without a scheme. A database's URL, or Docker's, names no endpoint.
pub fn host_and_port(word: &str, is_proxy: bool) -> Option<(String, u16)> {
    let (scheme, rest) = match word.split_once("://") {
        Some((scheme, rest)) => (scheme.trim_start_matches("sparse+"), rest),
        None if is_proxy => ("http", word),
        None => return None,
    };
    let usual_port = match scheme.to_ascii_lowercase().as_str() {
        "http" | "ws" => 80,
        "https" | "wss" => 443,
        "socks" | "socks4" | "socks4a" | "socks5" | "socks5h" => 1080,
        _ => return None,
    };
    let authority: Authority = rest.split(['/', '?', '#']).next()?.parse().ok()?;
    Some((authority.host().to_ascii_lowercase(), authority.port_u16().unwrap_or(usual_port)))
}

/// `known_names` is the content of `/etc/hosts`.
pub fn addresses_of(host: &str, known_names: &str) -> Vec<IpAddr> {
    if let Some(address) = literal(host) {
        return vec![address];
    }
    if host == "localhost" || host.ends_with(".localhost") {
        return local::LOCALHOST.into();
    }
    let mut addresses = Vec::new();
    for line in known_names.lines() {
        let mut words = line.split('#').next().unwrap_or_default().split_whitespace();
        if let Some(address) = words.next().and_then(literal)
            && words.any(|name| name.eq_ignore_ascii_case(host))
        {
            addresses.push(address);
        }
    }
    addresses
}
