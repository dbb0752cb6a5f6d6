//! Which addresses a run may connect to by itself. In a restricted network, other hosts are reached
//! through the supervisor's proxy, which judges their names.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fence {
    /// The supervisor's listener, and what the user's rules and settings name.
    pub allowed: Vec<AddressRange>,
    /// Present if other hosts are in reach. It lists those that are not.
    pub external: Option<Vec<AddressRange>>,
    /// Whether Landlock keeps the agent from making a TCP connection by itself.
    pub landlock_refuses_tcp: bool,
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
    pub fn reach(&self, to: SocketAddr, is_this_host: bool) -> Reach {
        let is_in = |ranges: &[AddressRange]| ranges.iter().any(|range| range.contains(to));
        match &self.external {
            _ if is_in(&self.allowed) => Reach::Allowed,
            Some(_) if is_this_host => Reach::IfOwn,
            Some(excepted) if !is_in(excepted) => Reach::Allowed,
            // Container engines redirect other loopback addresses, whoever listens there.
            None if to.ip() == Ipv4Addr::LOCALHOST || to.ip() == Ipv6Addr::LOCALHOST => {
                Reach::IfOwn
            }
            _ => Reach::Refused,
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
