//! Which hosts a restricted run may reach: the rules, and the pure decisions about them.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use stockade_keeper::rules::hosts::{AddressRange, canonical};

#[derive(Clone, Debug, PartialEq, Eq)]
enum Hosts {
    Any,
    Name(String),
    /// The names that end in this, which starts with a dot.
    Beneath(String),
    Block(IpNet),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rule {
    hosts: Hosts,
    /// `None` for every port.
    port: Option<u16>,
    /// The user's own model endpoint, which may well be on their network.
    any_address: bool,
}

/// A host name as rules compare it, or `None` if it is not one.
fn host_name(text: &str) -> Option<String> {
    let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
    let is_label = |label: &str| {
        let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        (1..64).contains(&label.len()) && label.bytes().all(plain)
    };
    // Resolvers take `127.1` and `0x7f000001` for addresses.
    let last = name.rsplit('.').next()?;
    let numeric = last.starts_with("0x") || last.bytes().all(|byte| byte.is_ascii_digit());
    (name.len() < 254 && !numeric && name.split('.').all(is_label)).then_some(name)
}

/// `host` without the brackets of an IPv6 address.
pub fn bare(host: &str) -> &str {
    host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(host)
}

/// The address that `host` spells, as the kernel would take it.
pub fn literal(host: &str) -> Option<IpAddr> {
    bare(host).parse().ok().map(canonical)
}

/// What kind of address this is, unless it is a public one.
fn special(address: IpAddr) -> Option<&'static str> {
    match address {
        _ if address.is_loopback() => Some("loopback"),
        IpAddr::V4(v4) if v4.is_link_local() => Some("link-local"),
        IpAddr::V4(v4) => {
            let reserved = matches!(
                v4.octets(),
                [0 | 224.., ..] | [100, 64..128, ..] | [192, 0, 0, _] | [198, 18 | 19, ..]
            );
            (v4.is_private() || reserved).then_some("private")
        }
        IpAddr::V6(v6) if v6.is_unicast_link_local() => Some("link-local"),
        IpAddr::V6(v6) => match v6.segments() {
            // NAT64 and 6to4 lead to the IPv4 address that they hold.
            [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => {
                special(Ipv4Addr::from_bits(u32::from(high) << 16 | u32::from(low)).into())
            }
            [0x2000..0x4000, ..] => None,
            _ => Some("private"),
        },
    }
}

impl FromStr for Rule {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        if text.contains("://") {
            return Err("it is a URL; give only its host and port");
        }
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) if !host.contains(':') || host.ends_with(']') => {
                let port = port.parse().ok().filter(|&port| port != 0);
                (host, Some(port.ok_or("its port is not a number from 1 to 65535")?))
            }
            _ => (text, None),
        };
        let host = bare(host);
        let hosts = match (host.strip_prefix("*."), literal(host)) {
            _ if host == "*" => Some(Hosts::Any),
            (Some(rest), _) => host_name(rest).map(|name| Hosts::Beneath(format!(".{name}"))),
            (_, Some(address)) => Some(Hosts::Block(address.into())),
            _ if host.contains('/') => host.parse().ok().map(Hosts::Block),
            _ => host_name(host).map(Hosts::Name),
        };
        let hosts = hosts.ok_or("it is no ASCII host name, `*.name`, `*`, address or block")?;
        Ok(Self { hosts, port, any_address: false })
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hosts = match &self.hosts {
            Hosts::Any => "*".into(),
            Hosts::Name(name) => name.clone(),
            Hosts::Beneath(suffix) => format!("*{suffix}"),
            Hosts::Block(block) if self.is_one_host() => block.addr().to_string(),
            Hosts::Block(block) => block.to_string(),
        };
        match self.port {
            Some(port) if hosts.contains(':') => write!(f, "[{hosts}]:{port}"),
            Some(port) => write!(f, "{hosts}:{port}"),
            None => f.write_str(&hosts),
        }
    }
}

impl TryFrom<String> for Rule {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Rule> for String {
    fn from(rule: Rule) -> Self {
        rule.to_string()
    }
}

impl Rule {
    /// The rules for a model endpoint that the CLI must reach by itself.
    pub fn for_endpoint(host: &str, port: u16) -> Vec<Self> {
        let also: &[&str] = if host == "localhost" { &["127.0.0.1", "::1"] } else { &[] };
        let rules = [&[host], also].concat().into_iter().filter_map(|host| host.parse().ok());
        rules.map(|rule| Self { port: Some(port), any_address: true, ..rule }).collect()
    }

    /// The rules for a service of this host's, by its address and by the name `localhost`.
    pub fn for_local(to: SocketAddr) -> Vec<Self> {
        let mut names = vec![Hosts::Block(to.ip().into())];
        if to.ip().is_loopback() {
            names.push(Hosts::Name("localhost".into()));
        }
        let rule = |hosts| Self { hosts, port: Some(to.port()), any_address: false };
        names.into_iter().map(rule).collect()
    }

    pub fn is_one_host(&self) -> bool {
        match &self.hosts {
            Hosts::Name(_) => true,
            Hosts::Block(block) => block.prefix_len() == block.max_prefix_len(),
            Hosts::Any | Hosts::Beneath(_) => false,
        }
    }

    /// The addresses that the rule names, unless it goes by name.
    pub fn addresses(&self) -> Option<AddressRange> {
        let Hosts::Block(block) = self.hosts else { return None };
        Some(AddressRange { first: block.network(), last: block.broadcast(), port: self.port })
    }

    pub fn is_by_name(&self) -> bool {
        !matches!(self.hosts, Hosts::Block(..))
    }

    /// Whether it goes by a name that may lead to any address, this host's included.
    pub fn trusts_its_name(&self) -> bool {
        self.any_address && self.is_by_name()
    }

    pub fn is_localhost(&self) -> bool {
        self.hosts == Hosts::Name("localhost".into())
    }

    /// Whether all that `other` matches, this rule matches too.
    pub fn includes(&self, other: &Self) -> bool {
        self.port.is_none_or(|port| other.port == Some(port)) && self.includes_hosts(other)
    }

    /// Whether something matches both rules.
    pub fn overlaps(&self, other: &Self) -> bool {
        let shares_port = self.port.is_none() || other.port.is_none() || self.port == other.port;
        let has_any = self.hosts == Hosts::Any || other.hosts == Hosts::Any;
        shares_port && (has_any || self.includes_hosts(other) || other.includes_hosts(self))
    }

    fn includes_hosts(&self, other: &Self) -> bool {
        match (&self.hosts, &other.hosts) {
            (Hosts::Any, _) => other.is_by_name(),
            (Hosts::Beneath(end), Hosts::Name(name) | Hosts::Beneath(name)) => name.ends_with(end),
            (Hosts::Block(outer), Hosts::Block(inner)) => outer.contains(inner),
            (own, other) => own == other,
        }
    }

    pub fn matches(&self, host: &str, port: u16) -> bool {
        self.port.is_none_or(|own| own == port)
            && match (&self.hosts, literal(host)) {
                (Hosts::Block(block), Some(address)) => block.contains(&address),
                (Hosts::Any, address) => address.is_some() || host_name(host).is_some(),
                (Hosts::Name(name), _) => host_name(host).is_some_and(|host| host == *name),
                (Hosts::Beneath(end), _) => host_name(host).is_some_and(|host| host.ends_with(end)),
                (Hosts::Block(..), None) => false,
            }
    }
}

/// Whether a rule names this very address, rather than a host that may resolve to it.
fn names_address(rules: &[Rule], to: SocketAddr) -> bool {
    rules.iter().filter_map(Rule::addresses).any(|range| range.contains(to))
}

#[derive(Debug, PartialEq)]
pub struct Refusal {
    /// What a rule would have to name.
    pub target: String,
    pub why: String,
}

/// The addresses that may be dialled for a host; none if it has none.
/// A name that no rule allows is never resolved, since a look-up can carry data out.
pub async fn decide(
    rules: &[Rule],
    host: &str,
    port: u16,
    resolve: impl AsyncFnOnce() -> Vec<IpAddr>,
) -> Result<Vec<SocketAddr>, Refusal> {
    let matching: Vec<_> = rules.iter().filter(|rule| rule.matches(host, port)).collect();
    if matching.is_empty() {
        let target = crate::text::clip(&format!("{}:{port}", host.to_ascii_lowercase()), 300);
        return Err(Refusal { why: format!("{target} is not an allowed host"), target });
    }
    let found = match literal(host) {
        Some(address) => vec![address],
        None => resolve().await,
    };
    let found = found.into_iter().map(|address| SocketAddr::new(canonical(address), port));
    let (allowed, barred): (Vec<_>, Vec<_>) = found.partition(|&to| {
        special(to.ip()).is_none()
            || names_address(rules, to)
            || matching.iter().any(|rule| rule.any_address)
    });
    match barred.iter().min() {
        Some(to) if allowed.is_empty() => {
            let kind = special(to.ip()).unwrap_or_default();
            let why = format!("{host} leads to the {kind} address {to}, which is not allowed");
            Err(Refusal { target: to.to_string(), why })
        }
        _ => Ok(allowed),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What is dialled, or the refused target. `None` stands for a resolver that must not be asked.
    async fn outcome(rules: &str, host: &str, port: u16, answer: Option<&str>) -> String {
        let rules: Vec<Rule> = rules.split(' ').map(|rule| rule.parse().unwrap()).collect();
        let resolve = async || answer.unwrap().split(' ').map(|ip| ip.parse().unwrap()).collect();
        match decide(&rules, host, port, resolve).await {
            Ok(addresses) => addresses.iter().map(|to| format!("{to} ")).collect(),
            Err(refusal) => format!("refused {}", refusal.target),
        }
    }

    #[tokio::test]
    async fn host_wildcard_and_port_rules() {
        let public = Some("203.0.113.9");
        for (rules, host, port, answer, expected) in [
            ("a.test", "A.Test.", 22, public, "203.0.113.9:22 "),
            ("a.test", "b.a.test", 443, None, "refused b.a.test:443"),
            ("a.test:443", "a.test", 80, None, "refused a.test:80"),
            ("*.a.test", "c.b.a.test", 443, public, "203.0.113.9:443 "),
            ("*.a.test", "a.test", 443, None, "refused a.test:443"),
            ("*.a.test", "bada.test", 443, None, "refused bada.test:443"),
            ("*:443", "any.test", 443, public, "203.0.113.9:443 "),
            ("*:443", "any.test", 444, None, "refused any.test:444"),
            ("*", "0x7f000001", 80, None, "refused 0x7f000001:80"),
            ("*", "[::ffff:10.0.0.1]", 80, None, "refused 10.0.0.1:80"),
            ("a.test", "203.0.113.9", 443, None, "refused 203.0.113.9:443"),
            ("10.0.0.0/8:443", "10.2.3.4", 443, None, "10.2.3.4:443 "),
            ("10.0.0.0/8", "11.0.0.1", 443, None, "refused 11.0.0.1:443"),
            ("[::1]:80", "[::1]", 80, None, "[::1]:80 "),
        ] {
            assert_eq!(outcome(rules, host, port, answer).await, expected, "{rules} on {host}");
        }
    }

    #[tokio::test]
    async fn an_allowed_name_reaches_a_special_address_only_if_that_is_allowed_too() {
        let addresses = "127.0.0.2 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.7.7 100.64.0.1 \
                         ::1 :: fe80::1 fd00::1 ::ffff:127.0.0.1 64:ff9b::a00:1 2002:a00:1::";
        for address in addresses.split(' ') {
            let to = SocketAddr::new(literal(address).unwrap(), 443);
            let asked = async |rules: &str| outcome(rules, "a.test", 443, Some(address)).await;
            assert_eq!(asked("a.test").await, format!("refused {to}"));
            assert_eq!(asked("a.test *").await, format!("refused {to}"));
            assert_eq!(asked(&format!("a.test {to}")).await, format!("{to} "));
        }
        let mixed = outcome("a.test", "a.test", 1, Some("10.0.0.1 2001:db8::1")).await;
        assert_eq!(mixed, "[2001:db8::1]:1 ");
    }

    #[test]
    fn a_rule_is_printed_as_it_is_parsed() {
        for text in ["*", "*:1", "a.b", "*.a.b:80", "1.2.3.4:5", "::1", "[fd00::/8]:1", "::/32"] {
            assert_eq!(text.parse::<Rule>().unwrap().to_string(), text);
        }
        for text in ["", ":80", "a:0", "a:b", "a*.b", "a b", "a/b", "1.2.3", "1.2.3.4/33", "é.b"] {
            assert!(text.parse::<Rule>().is_err(), "{text}");
        }
    }
}
