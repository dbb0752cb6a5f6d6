//! The rules that `stockade allow` adds, and which of them a path needs.

use std::fmt;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::config::project;
use super::explain::{Terms, checked_by_name, shortest};
use super::host::Host;
use super::hosts::Rule;
use super::local::Service;
use super::policy::Rules;
use super::protections::config_places;
use super::trusted::{AllowedRule, Item};
use crate::contract::checked::is_named;
use crate::contract::path::covers;
use crate::contract::{Access, Grant, Source};
use crate::text::{name_of, shell_quote};

/// Every path is absolute, with its links resolved.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", content = "value", rename_all = "snake_case")]
pub enum Allowance {
    Host(#[schemars(with = "String")] Rule),
    Local(#[schemars(with = "String")] Service),
    Push(String),
    Write(PathBuf),
    /// Lifts a default protection.
    Unprotect(PathBuf),
    Read(PathBuf),
}

/// A rule that `stockade allow` added while a run lasted.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Allowed {
    #[serde(flatten)]
    pub rule: Allowance,
    /// When the user allowed it, as an RFC 3339 time in UTC.
    #[schemars(with = "String")]
    pub at: Timestamp,
    /// False if it had to wait for the session's next run.
    pub applied: bool,
}

impl Allowance {
    /// A host adds to an allowlist and never starts one, which would take every other host away.
    pub fn add_to(&self, rules: &mut Rules, source: Source) {
        match self.clone() {
            Self::Host(rule) => rules.allow_hosts.push(rule),
            Self::Local(service) => rules.allow_local.push(service),
            Self::Push(glob) => rules.allow_push.push(glob),
            Self::Write(path) => {
                rules.contract.grants.push(Grant::new(path, Access::Write, source))
            }
            Self::Unprotect(path) => rules.unprotect.push(path),
            Self::Read(path) => rules.contract.grants.push(Grant::new(path, Access::Read, source)),
        }
    }

    /// As `--save` keeps it.
    pub fn to_saved(&self) -> Item {
        let text = |path: &Path| path.to_string_lossy().into_owned();
        let (rule, value) = match self {
            Self::Host(rule) => (AllowedRule::Host, rule.to_string()),
            Self::Local(service) => (AllowedRule::Local, service.to_string()),
            Self::Push(glob) => (AllowedRule::Push, glob.clone()),
            Self::Write(path) => (AllowedRule::Write, text(path)),
            Self::Unprotect(path) => (AllowedRule::Unprotect, text(path)),
            Self::Read(path) => (AllowedRule::Read, text(path)),
        };
        Item::Allowed { rule, value }
    }

    /// Whether a live run is sure not to get it, since Landlock would have to allow it.
    pub fn waits(&self, workspace: &Path) -> bool {
        match self {
            Self::Read(_) => true,
            Self::Write(path) => !covers(workspace, path),
            _ => false,
        }
    }

    /// As `stockade allow` takes it.
    pub fn option(&self, workspace: &Path) -> String {
        self.spelt(workspace, |(option, _)| option)
    }

    /// As `stockade run` takes it.
    pub fn flag(&self, workspace: &Path) -> String {
        self.spelt(workspace, |(_, flag)| flag)
    }

    fn spelt(
        &self,
        workspace: &Path,
        choose: fn((&'static str, &'static str)) -> &'static str,
    ) -> String {
        let short = |path| shortest(path, workspace).to_string_lossy().into_owned();
        let (names, value) = match self {
            Self::Host(rule) => (("--host", "--allow-host"), rule.to_string()),
            Self::Local(service) => (("--local", "--allow-local"), service.to_string()),
            Self::Push(glob) => (("--push", "--allow-push"), glob.clone()),
            Self::Write(path) => (("--write", "-w"), short(path)),
            Self::Unprotect(path) => (("--write", "--unprotect"), short(path)),
            Self::Read(path) => (("--read", "-r"), short(path)),
        };
        let flag = choose(names);
        let joint = if value.starts_with('-') { "=" } else { " " };
        format!("{flag}{joint}{}", shell_quote(&value))
    }
}

impl fmt::Display for Allowance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host(rule) => write!(f, "the host {rule}"),
            Self::Local(service) => write!(f, "the local service {service}"),
            Self::Push(glob) => write!(f, "pushes to {glob}"),
            Self::Write(path) => write!(f, "writing {}", path.display()),
            Self::Unprotect(path) => write!(f, "writing all of the protected {}", path.display()),
            Self::Read(path) => write!(f, "reading {}", path.display()),
        }
    }
}

/// What lets `path` be read: nothing, if it can be already. The error says why no rule can.
pub fn for_reading(
    terms: &Terms,
    path: &Path,
    host: &Host,
) -> Result<Vec<Allowance>, &'static str> {
    if terms.contract.hiding_of(path).is_some() {
        Err("it is hidden")
    } else if terms.contract.grant_for(path).is_some() {
        Ok(Vec::new())
    } else if covers(&host.state_dir, path) {
        Err("it is one of stockade's own files")
    } else if path.to_str().is_none() {
        Err("its name is not UTF-8")
    } else {
        Ok(vec![Allowance::Read(path.into())])
    }
}

/// The same for writing. A protection is lifted only where it covers `path`, never beneath it.
pub fn for_writing(terms: &Terms, path: &Path, host: &Host) -> Result<Vec<Allowance>, String> {
    let mut contract = terms.contract.clone();
    if contract.hiding_of(path).is_some() {
        return Err("it is hidden".into());
    } else if covers(path, &host.state_dir) {
        return Err("it holds stockade's own files".into());
    } else if covers(&host.state_dir, path) || is_config(path, terms.workspace, host) {
        return Err("it is one of stockade's own files".into());
    } else if path.to_str().is_none() {
        return Err("its name is not UTF-8".into());
    }
    let mut needed = Vec::new();
    let granted = contract.grant_for(path).map(|grant| grant.access);
    let is_markdown = || !path.is_dir() && contract.rules().keeps_file(path);
    if granted != Some(Access::Write) && !(granted == Some(Access::Markdown) && is_markdown()) {
        needed.push(Allowance::Write(path.into()));
        contract.grants.push(Grant::new(path, Access::Write, Source::Flag));
    }
    let by_name = checked_by_name(&contract, path, terms.workspace);
    contract.protected.extend(by_name);
    while let Some(rule) = contract.protection_of(path).cloned() {
        if rule.source.is_explicit() {
            return Err(format!("it was protected on purpose ({})", name_of(&rule.source)));
        }
        contract.protected.retain(|other| *other != rule);
        needed.push(Allowance::Unprotect(rule.path));
    }
    Ok(needed)
}

/// Whoever writes one of these chooses the rules of later runs.
fn is_config(path: &Path, workspace: &Path, host: &Host) -> bool {
    is_named(path, project::NAME)
        || config_places(workspace, host).iter().any(|place| covers(place, path))
}
