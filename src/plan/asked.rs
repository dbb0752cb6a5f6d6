//! Turns what the user named to `stockade allow` into the rules that a run lacks.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::allowance::{self, Allowance};
use super::explain::Terms;
use super::host::Host;
use super::hosts::Rule;
use super::local::{self, Service};
use super::policy::{Network, PolicyFile, WrittenService};
use crate::contract::path::covers;
use crate::error::{Code, Error, Result};

/// The rules as the user wrote them. Paths are relative to the session's workspace.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Asked {
    pub host: Vec<String>,
    pub local: Vec<WrittenService>,
    pub write: Vec<PathBuf>,
    pub read: Vec<PathBuf>,
    pub push: Vec<String>,
}

impl Asked {
    pub fn is_empty(&self) -> bool {
        let Self { host, local, write, read, push } = self;
        host.len() + local.len() + write.len() + read.len() + push.len() == 0
    }

    pub fn add(&mut self, rule: &Allowance) {
        match rule.clone() {
            Allowance::Host(rule) => self.host.push(rule.to_string()),
            Allowance::Local(service) => self.local.push(WrittenService::Text(service.to_string())),
            Allowance::Push(glob) => self.push.push(glob),
            Allowance::Write(path) | Allowance::Unprotect(path) => self.write.push(path),
            Allowance::Read(path) => self.read.push(path),
        }
    }
}

/// What a run may do already.
pub struct Standing<'a> {
    pub terms: Terms<'a>,
    pub network: Network,
    pub takes_pushes: bool,
}

pub struct Resolved {
    pub needed: Vec<Allowance>,
    pub needless: Vec<Allowance>,
}

fn cannot(what: impl std::fmt::Display, why: &str, remedy: &str) -> Error {
    Code::InvalidArguments.error(format!("{what} cannot be allowed: {why}"), remedy)
}

impl Standing<'_> {
    /// It fails unless every rule can be allowed.
    pub fn resolve(&self, asked: Asked, host: &Host) -> Result<Resolved> {
        let Asked { host: allow_hosts, local: allow_local, write, read, push: allow_push } = asked;
        let file = PolicyFile { allow_hosts, allow_local, allow_push, ..PolicyFile::default() };
        let rules = file.resolve(host.base(self.terms.workspace), None).map_err(|error| Error {
            message: error.message.replacen("--allow-", "--", 1),
            ..error
        })?;
        let (mut needed, mut needless) = (Vec::new(), Vec::new());
        let (mode, mut services) = (self.network, rules.allow_local);
        for rule in rules.allow_hosts {
            match local_service_in(&rule)? {
                Some(service) if !mode.is_restricted() => services.push(service),
                _ if mode.is_restricted() => needed.push(Allowance::Host(rule)),
                _ => needless.push(Allowance::Host(rule)),
            }
        }
        for service in services {
            if !service.addresses().into_iter().all(local::is_local) {
                let why = "it is neither this host nor instance metadata";
                return Err(cannot(service, why, "Name another host with --host."));
            }
            let list = if mode == Network::Open { &mut needless } else { &mut needed };
            list.push(Allowance::Local(service));
        }
        if !rules.allow_push.is_empty() && !self.takes_pushes {
            let why = "stockade has a credential for none of this repository's remotes";
            return Err(cannot("a push", why, "See `stockade --dry-run` for the reason."));
        }
        needed.extend(rules.allow_push.into_iter().map(Allowance::Push));

        let terms = &self.terms;
        let remedy = "Start a new run with other options, or make the change yourself.";
        for path in write {
            let path = self.real_path(&path, "--write", host)?;
            let rules = allowance::for_writing(terms, &path, host)
                .map_err(|why| cannot(format!("writing {}", path.display()), &why, remedy))?;
            if rules.is_empty() {
                let lifted = terms.contract.checks.lifted.iter().find(|it| covers(it, &path));
                needless.push(lifted.cloned().map_or(Allowance::Write(path), Allowance::Unprotect));
            }
            needed.extend(rules);
        }
        for path in read {
            let path = self.real_path(&path, "--read", host)?;
            let rules = allowance::for_reading(terms, &path, host)
                .map_err(|why| cannot(format!("reading {}", path.display()), why, remedy))?;
            if rules.is_empty() {
                needless.push(Allowance::Read(path));
            }
            needed.extend(rules);
        }
        Ok(Resolved { needed, needless })
    }

    /// Between a refusal and the user's answer, the agent could put a link where the path was.
    fn real_path(&self, path: &Path, flag: &str, host: &Host) -> Result<PathBuf> {
        let Terms { workspace, contract, .. } = self.terms;
        let resolved = host.base(workspace).resolve(path, flag)?;
        let is_the_runs = |link: &&PathBuf| {
            covers(workspace, link)
                || contract.grant_for(link).is_some_and(|grant| grant.writes())
                || contract.shared_entry_of(link).is_some()
        };
        match resolved.links.iter().find(is_the_runs) {
            None => Ok(resolved.real),
            Some(link) => Err(Code::InvalidWriteContract.error(
                format!(
                    "{flag}: `{}` goes through the link {}, which the run could have made",
                    path.display(),
                    link.display()
                ),
                format!("If you mean {}, name it directly.", resolved.real.display()),
            )),
        }
    }
}

/// People name a service of this host's as they name any host.
fn local_service_in(rule: &Rule) -> Result<Option<Service>> {
    let text = rule.to_string();
    if rule.is_localhost() {
        return Err(cannot(text, "it is a service of this host's", "Name its port with --local."));
    }
    Ok(text.parse::<SocketAddr>().ok().filter(|&to| local::is_local(to)).map(Service::from))
}
