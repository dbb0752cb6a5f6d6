//! Guards that the CLI asks over HTTP. It lets the tool call pass if it gets no answer.

use std::net::SocketAddr;

use super::cannot_guard;
use crate::error::Result;
use crate::input::read_regular;
use crate::plan::endpoints::{addresses_of, host_and_port};
use crate::plan::local::is_local;
use crate::plan::policy::Network;
use crate::plan::resolved::Launch;

pub struct GuardUrl {
    pub named_by: String,
    pub url: String,
}

impl GuardUrl {
    /// Refuses a launch whose network keeps the CLI from the guard.
    pub fn check(&self, launch: &Launch) -> Result<()> {
        let Some((host, port)) = host_and_port(&self.url, false) else { return Ok(()) };
        let is_listed = launch.allow_hosts.iter().any(|rule| rule.matches(&host, port));
        if launch.network == Network::Open || is_listed {
            return Ok(());
        }
        let known_names = read_regular("/etc/hosts".as_ref()).unwrap_or_default();
        let addresses = addresses_of(&host, &known_names).into_iter();
        let mut local: Vec<_> = addresses.map(|it| SocketAddr::new(it, port)).collect();
        local.retain(|to| is_local(*to));
        let (is_reached, option) = if local.is_empty() {
            (!launch.network.is_restricted(), format!("--allow-host {host}:{port}"))
        } else {
            let is_allowed = launch.local_addresses().into_iter().any(|to| local.contains(&to));
            (is_allowed, format!("--allow-local {}", local[0]))
        };
        if is_reached {
            return Ok(());
        }
        let what = format!("asks {host}:{port}, which the run cannot reach");
        Err(cannot_guard(&self.named_by, &what, &format!("Add `{option}`.")))
    }
}
