//! Which addresses a run with a restricted network may connect to by itself. All of them are on
//! loopback: every other host is reached through the supervisor's proxy, which judges its name.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fence {
    pub proxy_port: u16,
    /// The addresses that the user's rules name.
    pub allowed: Vec<AddressRange>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AddressRange {
    pub first: IpAddr,
    pub last: IpAddr,
    /// `None` for every port.
    pub port: Option<u16>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    Allowed,
    /// Allowed if the agent's own socket listens there.
    IfOwn,
    Refused,
}

impl AddressRange {
    pub fn contains(&self, to: SocketAddr) -> bool {
        (self.first..=self.last).contains(&to.ip()) && self.port.is_none_or(|it| it == to.port())
    }
}

impl Fence {
    /// `to` must be [`canonical`].
    pub fn reach(&self, to: SocketAddr) -> Reach {
        let proxy = SocketAddr::from((Ipv4Addr::LOCALHOST, self.proxy_port));
        if !to.ip().is_loopback() {
            Reach::Refused
        } else if to == proxy || self.allowed.iter().any(|range| range.contains(to)) {
            Reach::Allowed
        } else if to.is_ipv4() && to.ip() != Ipv4Addr::LOCALHOST {
            // Container engines redirect other loopback addresses, whoever listens there.
            Reach::Refused
        } else {
            Reach::IfOwn
        }
    }
}

/// The address that a connection to `address` really goes to.
pub fn canonical(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        address => address,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_is_ever_in_reach() {
        let range = |first: &str, last: &str, port| AddressRange {
            first: first.parse().unwrap(),
            last: last.parse().unwrap(),
            port,
        };
        let allowed =
            vec![range("127.0.1.0", "127.0.1.255", Some(80)), range("10.0.0.0", "10.0.0.9", None)];
        let fence = Fence { proxy_port: 3128, allowed };
        for (to, expected) in [
            ("127.0.0.1:3128", Reach::Allowed),
            ("0.0.0.0:3128", Reach::Allowed),
            ("[::ffff:127.0.1.7]:80", Reach::Allowed),
            ("127.0.1.7:81", Reach::Refused),
            ("127.0.0.2:3128", Reach::Refused),
            ("10.0.0.1:80", Reach::Refused),
            ("127.0.0.1:80", Reach::IfOwn),
            ("[::]:3128", Reach::IfOwn),
        ] {
            let to: SocketAddr = to.parse().unwrap();
            assert_eq!(fence.reach((canonical(to.ip()), to.port()).into()), expected, "{to}");
        }
    }
}
