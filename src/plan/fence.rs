//! Which addresses the agent may connect to by itself, in the form that the broker judges by.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use stockade_keeper::rules::hosts::{AddressRange, Fence};

use super::hosts::Rule;
use super::local;
use super::policy::Network;
use super::resolved::Launch;

/// The first Landlock ABI that governs TCP.
const ABI_TCP: u32 = 4;

const LOOPBACK: [(IpAddr, IpAddr); 2] = [
    (IpAddr::V4(Ipv4Addr::new(127, 0, 0, 0)), IpAddr::V4(Ipv4Addr::new(127, 255, 255, 255))),
    (IpAddr::V6(Ipv6Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)),
];

/// `None` if the network is open.
pub fn of(launch: &Launch) -> Option<Fence> {
    let mut named = launch.local_addresses();
    if launch.port != 0 {
        named.push((Ipv4Addr::LOCALHOST, launch.port).into());
    }
    let mut fence = build(launch.network, &named, &launch.allow_hosts)?;
    fence.landlock_refuses_tcp = launch.enforcement.landlock_abi >= Some(ABI_TCP);
    Some(fence)
}

fn build(network: Network, named: &[SocketAddr], hosts: &[Rule]) -> Option<Fence> {
    let only =
        |to: &SocketAddr| AddressRange { first: to.ip(), last: to.ip(), port: Some(to.port()) };
    let mut allowed: Vec<_> = named.iter().map(only).collect();
    let external = match network {
        Network::Open => return None,
        Network::External => Some(local::metadata()),
        Network::Allowlist | Network::None => {
            // The rest of a block is reached through the proxy.
            allowed.extend(hosts.iter().filter_map(Rule::addresses).flat_map(on_loopback));
            None
        }
    };
    Some(Fence { allowed, external, landlock_refuses_tcp: false })
}

fn on_loopback(range: AddressRange) -> impl Iterator<Item = AddressRange> {
    let parts = LOOPBACK.map(|(first, last)| AddressRange {
        first: first.max(range.first),
        last: last.min(range.last),
        port: range.port,
    });
    parts.into_iter().filter(|part| part.first <= part.last)
}

#[cfg(test)]
mod tests {
    use stockade_keeper::rules::hosts::{Reach, canonical};

    use super::*;

    fn reach(fence: &Fence, to: &str) -> Reach {
        let to: SocketAddr = to.parse().unwrap();
        let address = canonical(to.ip());
        let is_this_host = address.is_loopback() || address.to_string() == "192.168.1.5";
        fence.reach((address, to.port()).into(), is_this_host)
    }

    #[test]
    fn a_restricted_run_reaches_only_loopback_by_itself() {
        let hosts = ["127.0.1.0/24:80", "10.0.0.0/8", "0.0.0.0/0:7"].map(|it| it.parse().unwrap());
        let fence =
            build(Network::Allowlist, &["127.0.0.1:3128".parse().unwrap()], &hosts).unwrap();
        for (to, expected) in [
            ("127.0.0.1:3128", Reach::Allowed),
            ("0.0.0.0:3128", Reach::Allowed),
            ("[::ffff:127.0.1.7]:80", Reach::Allowed),
            ("127.9.9.9:7", Reach::Allowed),
            ("203.0.113.9:7", Reach::Refused),
            ("127.0.1.7:81", Reach::Refused),
            ("127.0.0.2:3128", Reach::Refused),
            ("10.0.0.1:80", Reach::Refused),
            ("192.168.1.5:80", Reach::Refused),
            ("127.0.0.1:80", Reach::IfOwn),
            ("[::]:3128", Reach::IfOwn),
        ] {
            assert_eq!(reach(&fence, to), expected, "{to}");
        }
    }

    /// This is the decision alone. No test connects to such an address.
    #[test]
    fn instance_metadata_has_to_be_asked_for() {
        let fence = build(Network::External, &["169.254.170.2:80".parse().unwrap()], &[]).unwrap();
        for (to, expected) in [
            ("169.254.169.254:80", Reach::Refused),
            ("[::ffff:169.254.169.254]:80", Reach::Refused),
            ("[64:ff9b::169.254.169.254]:80", Reach::Refused),
            ("[fe80::a9fe:a9fe]:80", Reach::Refused),
            ("[fd00:ec2::254]:80", Reach::Refused),
            ("[fd00:ec2::23]:80", Reach::Refused),
            ("[fd20:ce::254]:80", Reach::Refused),
            ("168.63.129.16:32526", Reach::Refused),
            ("100.100.100.200:80", Reach::Refused),
            ("169.254.170.2:80", Reach::Allowed),
            ("169.254.170.2:81", Reach::Refused),
            ("100.100.100.201:80", Reach::Allowed),
            ("[fd00:1::254]:80", Reach::Allowed),
            ("192.168.1.6:80", Reach::Allowed),
            ("192.168.1.5:80", Reach::IfOwn),
            ("127.0.0.2:80", Reach::IfOwn),
        ] {
            assert_eq!(reach(&fence, to), expected, "{to}");
        }
    }
}
