//! The way from the supervisor to the outside: URLs, the caller's proxies, and whom TLS trusts.

use std::fmt;
use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::Uri;
use percent_encoding::percent_decode_str;

use super::hosts::{Rule, literal};
use super::keys::Secret;

#[derive(Clone, Debug)]
pub struct Url {
    pub tls: bool,
    /// In brackets if it is an IPv6 address.
    pub host: String,
    pub port: u16,
    /// Without a final slash.
    pub path: String,
    /// The `Basic` credentials that the URL held.
    pub credentials: Option<Secret>,
}

impl Url {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let uri: Uri = text.trim().parse().map_err(|_| "it is not a URL")?;
        if uri.query().is_some() {
            return Err("it has a query");
        }
        Self::of(&uri)
    }

    pub fn of(uri: &Uri) -> Result<Self, &'static str> {
        let tls = match uri.scheme_str() {
            Some("https") => true,
            Some("http") => false,
            _ => return Err("it starts with neither http:// nor https://"),
        };
        let authority =
            uri.authority().filter(|it| !it.host().is_empty()).ok_or("it has no host")?;
        let (user, place) = authority.as_str().rsplit_once('@').unzip();
        let port = match &place.unwrap_or(authority.as_str())[authority.host().len()..] {
            "" | ":" if tls => 443,
            "" | ":" => 80,
            _ => authority.port_u16().ok_or("its port is not valid")?,
        };
        let basic = |user| {
            let user: Vec<u8> = percent_decode_str(user).collect();
            Secret(format!("Basic {}", BASE64_STANDARD.encode(user)))
        };
        Ok(Self {
            tls,
            host: authority.host().to_ascii_lowercase(),
            port,
            path: uri.path().trim_end_matches('/').to_owned(),
            credentials: user.map(basic),
        })
    }

    /// The value of a `Host` header.
    pub fn authority(&self) -> String {
        match (self.tls, self.port) {
            (true, 443) | (false, 80) => self.host.clone(),
            (_, port) => format!("{}:{port}", self.host),
        }
    }
}

/// Only the origin, since some services put a secret in the path.
impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", if self.tls { "https" } else { "http" }, self.authority())
    }
}

#[derive(Clone, Debug, Default)]
pub struct Upstream {
    http_proxy: Option<Secret>,
    https_proxy: Option<Secret>,
    pub no_proxy: String,
    /// Certificates to trust beside the system's.
    pub ca_files: Vec<PathBuf>,
}

impl Upstream {
    pub fn new(var: impl Fn(&str) -> Option<String>, ca_files: Vec<PathBuf>) -> Self {
        let either = |name: &str| var(&name.to_lowercase()).or_else(|| var(name));
        let proxy = |name| either(name).or_else(|| either("ALL_PROXY")).map(Secret);
        Self {
            http_proxy: proxy("HTTP_PROXY"),
            https_proxy: proxy("HTTPS_PROXY"),
            no_proxy: either("NO_PROXY").unwrap_or_default(),
            ca_files,
        }
    }

    pub fn has_proxy(&self) -> bool {
        self.http_proxy.is_some() || self.https_proxy.is_some()
    }

    pub fn has_tls_proxy(&self) -> bool {
        self.http_proxy.iter().chain(&self.https_proxy).any(|url| url.0.starts_with("https:"))
    }

    /// The caller's proxy for a destination, if there is one.
    pub fn proxy_for(&self, to: &Url) -> Result<Option<Url>, String> {
        let exempts = |entry: &str| {
            let name = entry.trim_start_matches("*.").trim_start_matches('.');
            let rules = [name.parse::<Rule>(), format!("*.{name}").parse()];
            rules.iter().flatten().any(|rule| rule.matches(&to.host, to.port))
        };
        let proxy = if to.tls { &self.https_proxy } else { &self.http_proxy };
        let Some(Secret(text)) = proxy else { return Ok(None) };
        if self.no_proxy.split([',', ' ']).any(exempts) {
            return Ok(None);
        }
        let scheme = if text.contains("://") { "" } else { "http://" };
        let is_local =
            to.host == "localhost" || literal(&to.host).is_some_and(|it| it.is_loopback());
        match Url::parse(&format!("{scheme}{text}")) {
            Ok(proxy) => Ok(Some(proxy)),
            // This host can be reached without the proxy.
            Err(_) if is_local => Ok(None),
            Err(why) => Err(format!("the proxy for {to} cannot be used: {why}")),
        }
    }
}
