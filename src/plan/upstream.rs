//! The way from the supervisor to the outside: URLs, the caller's proxies, and whom TLS trusts.

use std::fmt;
use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::Uri;
use percent_encoding::percent_decode_str;

use super::hosts::{Rule, literal};
use super::keys::Secret;

pub const PROXY_VARIABLES: [&str; 6] =
    ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "http_proxy", "https_proxy", "all_proxy"];
const SOCKS_PORT: u16 = 1080;

/// A token is often given as the user's name, so any user counts.
pub fn has_password(proxy: &str) -> bool {
    proxy.contains('@')
}

/// Whether a list such as `NO_PROXY` keeps requests for `to` from the proxy.
pub fn is_exempt(list: &str, to: &Url) -> bool {
    let exempts = |entry: &str| {
        let name = entry.trim_start_matches("*.").trim_start_matches('.');
        let rules = [name.parse::<Rule>(), format!("*.{name}").parse()];
        rules.iter().flatten().any(|rule| rule.matches(&to.host, to.port))
    };
    list.split([',', ' ']).any(exempts)
}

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

    pub fn has_origin_of(&self, other: &Self) -> bool {
        (self.tls, &self.host, self.port) == (other.tls, &other.host, other.port)
    }

    pub fn is_same(&self, other: &Self) -> bool {
        self.has_origin_of(other) && self.path == other.path
    }

    /// Whether `other` is this URL, or lies beneath it.
    pub fn covers(&self, other: &Self) -> bool {
        self.has_origin_of(other) && self.beneath(&other.path).is_some()
    }

    /// What follows this URL's path in `path`, without a slash in front.
    pub fn beneath<'p>(&self, path: &'p str) -> Option<&'p str> {
        let rest = path.strip_prefix(&self.path)?;
        if rest.is_empty() { Some(rest) } else { rest.strip_prefix('/') }
    }

    pub fn is_loopback(&self) -> bool {
        self.host == "localhost" || literal(&self.host).is_some_and(|it| it.is_loopback())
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

pub enum Proxy {
    Http(Url),
    Socks5 { at: Url, login: Option<Login> },
}

pub struct Login {
    pub user: Secret,
    pub password: Secret,
}

impl Proxy {
    fn parse(text: &str) -> Result<Self, &'static str> {
        let (scheme, rest) = text.trim().split_once("://").unwrap_or(("http", text.trim()));
        let (user, place) = rest.rsplit_once('@').unwrap_or(("", rest));
        // The parser would take the start of the password for the host, and messages name the host.
        if user.contains(['/', '?', '#']) {
            return Err("its password has a character that must be percent-encoded");
        }
        if !["socks", "socks5", "socks5h"].contains(&scheme) {
            return Url::parse(&format!("{scheme}://{rest}")).map(Self::Http);
        }
        let mut at = Url::parse(&format!("http://{place}"))?;
        if !place.trim_end_matches('/').ends_with(&format!(":{}", at.port)) {
            at.port = SOCKS_PORT;
        }
        let decode = |text| Secret(percent_decode_str(text).decode_utf8_lossy().into_owned());
        let (name, password) = user.split_once(':').unwrap_or((user, ""));
        let login = Login { user: decode(name), password: decode(password) };
        Ok(Self::Socks5 { at, login: if user.is_empty() { None } else { Some(login) } })
    }

    pub fn place(&self) -> &Url {
        let (Self::Http(at) | Self::Socks5 { at, .. }) = self;
        at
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

    /// For the requests that a client has chosen to send to a proxy. Some send every kind to the
    /// one that is set, and those must not go round it.
    pub fn for_relay(&self) -> Self {
        Self {
            http_proxy: self.http_proxy.clone().or(self.https_proxy.clone()),
            https_proxy: self.https_proxy.clone().or(self.http_proxy.clone()),
            ..self.clone()
        }
    }

    /// With the proxy that a tool's own settings name, if they name one.
    pub fn with_proxy(&self, proxy: Option<&Secret>) -> Self {
        let either = |own: &Option<Secret>| proxy.or(own.as_ref()).cloned();
        Self {
            http_proxy: either(&self.http_proxy),
            https_proxy: either(&self.https_proxy),
            ..self.clone()
        }
    }

    pub fn check_proxies(&self) -> Result<(), &'static str> {
        for Secret(text) in self.http_proxy.iter().chain(&self.https_proxy) {
            Proxy::parse(text)?;
        }
        Ok(())
    }

    pub fn proxy_ports(&self) -> impl Iterator<Item = u16> {
        let proxies = self.http_proxy.iter().chain(&self.https_proxy);
        proxies.filter_map(|text| Some(Proxy::parse(&text.0).ok()?.place().port))
    }

    pub fn has_proxy(&self) -> bool {
        self.http_proxy.is_some() || self.https_proxy.is_some()
    }

    pub fn has_proxies_of(&self, other: &Self) -> bool {
        self.http_proxy == other.http_proxy && self.https_proxy == other.https_proxy
    }

    pub fn has_tls_proxy(&self) -> bool {
        self.http_proxy.iter().chain(&self.https_proxy).any(|url| url.0.starts_with("https:"))
    }

    /// The caller's proxy for a destination, if there is one.
    pub fn proxy_for(&self, to: &Url) -> Result<Option<Proxy>, String> {
        let proxy = if to.tls { &self.https_proxy } else { &self.http_proxy };
        let Some(Secret(text)) = proxy else { return Ok(None) };
        if is_exempt(&self.no_proxy, to) {
            return Ok(None);
        }
        match Proxy::parse(text) {
            Ok(proxy) => Ok(Some(proxy)),
            // This host can be reached without the proxy.
            Err(_) if to.is_loopback() => Ok(None),
            Err(why) => Err(format!("the proxy for {to} cannot be used: {why}")),
        }
    }
}
