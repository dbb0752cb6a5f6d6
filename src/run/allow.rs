//! `allow`, as it runs outside the run: it turns what the user named into rules, adds them to the
//! session, and learns from the supervisor which of them hold at once.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::doorbell::{self, Supervisor};
use super::record::RunRecord;
use super::recover;
use crate::contract::path::covers;
use crate::error::{Code, Error, Result};
use crate::plan::allowance::{self, Allowance};
use crate::plan::host::Host;
use crate::plan::hosts::Rule;
use crate::plan::local::{self, Service};
use crate::plan::policy::{Network, PolicyFile, WrittenService};
use crate::session::state::State;
use crate::session::{RunDir, Session, stored};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);
const RETRY: Duration = Duration::from_millis(5);

/// The rules as the user wrote them. Paths are relative to the session's workspace.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Asked {
    pub host: Vec<String>,
    pub local: Vec<WrittenService>,
    pub write: Vec<PathBuf>,
    pub read: Vec<PathBuf>,
    pub push: Vec<String>,
}

#[derive(Default, Serialize)]
pub struct Outcome {
    pub applied: Vec<Allowance>,
    pub at_next_run: Vec<Allowance>,
    /// What the run could do before.
    pub already_allowed: Vec<Allowance>,
    /// What every later run in the workspace gets too.
    pub saved: Vec<Allowance>,
    /// The run takes what it can of `at_next_run` when it is continued.
    pub suspended: bool,
}

/// A session's latest run, which may have ended.
pub struct Latest {
    pub session: Session,
    pub run: RunDir,
    pub record: RunRecord,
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

fn cannot(what: impl std::fmt::Display, why: &str, remedy: &str) -> Error {
    Code::InvalidArguments.error(format!("{what} cannot be allowed: {why}"), remedy)
}

impl Latest {
    pub fn of(session: Session, state: &State) -> Result<Self> {
        session.check_compatible()?;
        let run = recover::look(&session, state)?;
        let record = stored::read(&run.record())?
            .ok_or_else(|| session.missing_from_run(&run, &run.record()))?;
        Ok(Self { session, run, record })
    }

    /// Nothing is allowed unless all of it can be.
    pub fn allow(&self, asked: Asked, save: bool, host: &Host) -> Result<Outcome> {
        let (needed, already_allowed) = self.resolve(asked, host)?;
        let saved = if save { needed.clone() } else { Vec::new() };
        Ok(Outcome { already_allowed, saved, ..self.add(needed)? })
    }

    /// Returns the rules that the run lacks, and those that it has no need of.
    fn resolve(&self, asked: Asked, host: &Host) -> Result<(Vec<Allowance>, Vec<Allowance>)> {
        let Asked { host: allow_hosts, local: allow_local, write, read, push: allow_push } = asked;
        let file = PolicyFile { allow_hosts, allow_local, allow_push, ..PolicyFile::default() };
        let rules = file.resolve(host.base(&self.record.workspace), None).map_err(|error| {
            Error { message: error.message.replacen("--allow-", "--", 1), ..error }
        })?;
        let (mut needed, mut needless) = (Vec::new(), Vec::new());
        let (mode, mut services) = (self.record.network.mode, rules.allow_local);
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
        if !rules.allow_push.is_empty() && !self.record.takes_pushes {
            let why = "stockade has a credential for none of this repository's remotes";
            return Err(cannot("a push", why, "See `stockade --dry-run` for the reason."));
        }
        needed.extend(rules.allow_push.into_iter().map(Allowance::Push));

        let terms = self.record.terms();
        let remedy = "Start a new run with other options, or make the change yourself.";
        for path in write {
            let path = self.real_path(&path, "--write", host)?;
            let rules = allowance::for_writing(&terms, &path, host)
                .map_err(|why| cannot(format!("writing {}", path.display()), &why, remedy))?;
            if rules.is_empty() {
                needless.push(Allowance::Write(path));
            }
            needed.extend(rules);
        }
        for path in read {
            let path = self.real_path(&path, "--read", host)?;
            let rules = allowance::for_reading(&terms, &path, host)
                .map_err(|why| cannot(format!("reading {}", path.display()), why, remedy))?;
            if rules.is_empty() {
                needless.push(Allowance::Read(path));
            }
            needed.extend(rules);
        }
        Ok((needed, needless))
    }

    /// Between a refusal and the user's answer, the agent could put a link where the path was.
    fn real_path(&self, path: &Path, flag: &str, host: &Host) -> Result<PathBuf> {
        let RunRecord { workspace, contract, .. } = &self.record;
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

    fn add(&self, rules: Vec<Allowance>) -> Result<Outcome> {
        let mut outcome = Outcome::default();
        if rules.is_empty() {
            return Ok(outcome);
        }
        let at = self.session.allow(&rules)?;
        let deadline = Instant::now() + ANSWER_TIMEOUT;
        loop {
            // The supervisor may end just after it has answered, so the record is read last.
            let supervisor = doorbell::ring(&self.run.doorbell());
            if let Some(applied) = self.applied_of(at)? {
                outcome.applied = applied;
                break;
            } else if supervisor != Supervisor::Listening || deadline <= Instant::now() {
                outcome.suspended = supervisor != Supervisor::Gone;
                break;
            }
            std::thread::sleep(RETRY);
        }
        outcome.at_next_run = rules;
        outcome.at_next_run.retain(|rule| !outcome.applied.contains(rule));
        Ok(outcome)
    }

    /// `None` until the supervisor has dealt with the rules of that time.
    fn applied_of(&self, at: Timestamp) -> Result<Option<Vec<Allowance>>> {
        let record: Option<RunRecord> = stored::read(&self.run.record())?;
        let mut allowed = record.map(|record| record.allowed).unwrap_or_default();
        allowed.retain(|it| it.at == at);
        if allowed.is_empty() {
            return Ok(None);
        }
        Ok(Some(allowed.into_iter().filter(|it| it.applied).map(|it| it.rule).collect()))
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
