//! This host's other services and the cloud's instance metadata, which a run has to ask for. They
//! hand out credentials or run commands for anyone who connects.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use stockade_keeper::rules::hosts::AddressRange;
use stockade_keeper::sys::net::is_own_address;

use super::hosts::literal;

/// Where cloud providers serve an instance's metadata and credentials.
const METADATA: &[&str] = &[
    // Link-local, which nearly all of them use.
    "169.254.0.0/16",
    "fe80::/10",
    // The same through NAT64.
    "64:ff9b::a9fe:0/112",
    // AWS: the instance's service, and that of EKS pods.
    "fd00:ec2::/32",
    // Google Cloud.
    "fd20:ce::254/128",
    // Azure's WireServer.
    "168.63.129.16/32",
    // Alibaba Cloud.
    "100.100.100.200/32",
    // Oracle Cloud.
    "192.0.0.192/32",
    "fd00:c1::a9fe:a9fe/128",
    // Akamai.
    "fd00:a9fe:a9fe::1/128",
    // Scaleway.
    "fd00:42::42/128",
];

pub const LOCALHOST: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

/// What `--allow-local` names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Service {
    /// `None` for both addresses of `localhost`.
    address: Option<IpAddr>,
    port: u16,
}

pub fn metadata() -> Vec<AddressRange> {
    let range = |text: &&str| {
        let block: IpNet = text.parse().expect("the listed blocks are valid");
        AddressRange { first: block.network(), last: block.broadcast(), port: None }
    };
    METADATA.iter().map(range).collect()
}

/// Whether `to` has to be asked for. If the kernel cannot say, it has.
pub fn is_local(to: SocketAddr) -> bool {
    metadata().iter().any(|range| range.contains(to)) || is_own_address(to.ip()) != Ok(false)
}

impl Service {
    /// The shortest way to name what listens at `to`.
    pub fn at(to: SocketAddr) -> Self {
        let address = if LOCALHOST.contains(&to.ip()) { None } else { Some(to.ip()) };
        Self { address, port: to.port() }
    }

    pub fn addresses(self) -> Vec<SocketAddr> {
        let addresses = self.address.map_or(LOCALHOST.to_vec(), |address| vec![address]);
        addresses.into_iter().map(|address| SocketAddr::new(address, self.port)).collect()
    }
}

impl From<SocketAddr> for Service {
    fn from(to: SocketAddr) -> Self {
        Self { address: Some(to.ip()), port: to.port() }
    }
}

impl FromStr for Service {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (host, port) = text.trim().rsplit_once(':').unwrap_or(("localhost", text.trim()));
        let Ok(port @ 1..) = port.parse() else {
            return Err("it does not end in a port from 1 to 65535");
        };
        if host == "localhost" {
            return Ok(Self { address: None, port });
        }
        if host.contains(':') && !host.starts_with('[') {
            return Err("an IPv6 address needs brackets, and a port after them");
        }
        let address = literal(host).ok_or("what comes before its port is not an IP address")?;
        Ok(Self { address: Some(address), port })
    }
}

impl fmt::Display for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.address {
            Some(address) => SocketAddr::new(address, self.port).fmt(f),
            None => self.port.fmt(f),
        }
    }
}

impl TryFrom<String> for Service {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Service> for String {
    fn from(service: Service) -> Self {
        service.to_string()
    }
}
