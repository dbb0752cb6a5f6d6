//! All that a run may do, as a value that can be stored and compared.
//!
//! A cache or a HOME holds configuration and programs, which run with the authority of whichever
//! run uses them next. So they may pass only to a run that has no more than their writer had.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::carry::How;
use super::host::Host;
use super::options::Options;
use super::policy::{Network, Rules};
use super::{Plan, environment};
use crate::contract::path::covers;
use crate::contract::{Access, Grant, Source};
use crate::error::{Context, Result};
use crate::harness::{Harness, settings};
use crate::os_text;
use crate::text::{self, name_of};

/// The fields of `Rules` and of `Launch` that [`Authority`] holds in a form of its own.
const ITEMISED: &[&str] = &[
    "allow_hosts",
    "allow_local",
    "carry_settings",
    "contract",
    "derived_local",
    "enforcement",
    "env",
    "grants",
    "hidden",
    "network",
    "protected",
    "repository",
    "sockets",
    "unprotect",
];

/// The fields that give a program in the run no further reach, or that follow from others.
/// A field that is in neither list counts, so that a new option is safe until it is thought about.
const HARMLESS: &[&str] = &[
    "aliases",
    "args",
    "argv",
    "checks",
    "descriptors",
    "files",
    "idle_timeout_ms",
    "journal_limit",
    "journal_limit_bytes",
    "limits",
    "listable",
    "mcp",
    "model_timeout_ms",
    "not_secret",
    "notes",
    "port",
    "program",
    "receipt_dir",
    "remember",
    "replaceable",
    "screen",
    "secret",
    "semaphores",
    "share_transcripts",
    "shared_dirs",
    "strict",
    "timeout_ms",
    "trace_reads",
    "traps_reads",
    "unattended",
    "undo_all",
    "undo_limit",
    "undo_limit_bytes",
    "withheld",
];

/// It leaves out what changes between ordinary runs with no one deciding it: where the toolchains
/// are installed, and which default protections the workspace calls for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Authority {
    grants: BTreeSet<Grant>,
    #[serde(with = "os_text")]
    protected: Vec<PathBuf>,
    #[serde(default, with = "os_text")]
    hidden: Vec<PathBuf>,
    network: Network,
    hosts: BTreeSet<String>,
    #[serde(default)]
    local_services: BTreeSet<SocketAddr>,
    /// A run that lacks one of these is narrower.
    abilities: BTreeSet<Ability>,
    /// The digest of each other field. These have no order, so any difference may be a widening.
    others: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Ability {
    what: String,
    /// The salted digest of a value that may be a secret.
    fingerprint: Option<String>,
}

struct Credential {
    what: String,
    value: Vec<u8>,
}

impl Authority {
    /// The cache's name is made from this value, and appears in logs. The `salt` keeps whoever
    /// sees it from testing guesses at a password. It is asked for only if there is a secret.
    pub fn of(
        plan: &Plan,
        options: &Options,
        harness: Option<&Harness>,
        host: &Host,
        salt: impl FnOnce() -> Result<String>,
    ) -> Result<Self> {
        let (launch, rules) = (&plan.launch, options.rules());
        let chosen = |grant: &&Grant| grant.source.is_explicit() || grant.source == Source::Git;
        // Whether a flag or a policy gave a grant makes no difference to the run.
        let plain = |grant: &Grant| Grant::new(&grant.path, grant.access, Source::Flag);
        let grants = launch.contract.grants.iter().filter(chosen).map(plain).collect();

        let explicit = launch.contract.protected.iter().filter(|rule| rule.source.is_explicit());
        let protected = explicit.chain(&rules.contract.protected).map(|rule| rule.path.clone());
        let protected: BTreeSet<_> = protected.filter(|path| would_write(&grants, path)).collect();

        let mut abilities: BTreeSet<_> = abilities(plan, options, &rules, harness)
            .into_iter()
            .map(|what| Ability { what, fingerprint: None })
            .collect();
        let credentials = credentials(plan, &rules, host);
        if !credentials.is_empty() {
            let salt = salt()?;
            for Credential { what, value } in credentials {
                let fingerprint = Some(digest(&[salt.as_bytes(), &value].concat()));
                abilities.insert(Ability { what, fingerprint });
            }
        }
        let hidden = launch.contract.hidden.iter().filter(|rule| rule.source.is_explicit());
        let hidden = hidden.map(|rule| rule.path.clone()).collect();
        let (mut hosts, mut local_services) = (BTreeSet::new(), BTreeSet::new());
        if launch.network != Network::Open {
            hosts.extend(launch.allow_hosts.iter().map(ToString::to_string));
            local_services.extend(launch.local_addresses());
        }
        let mut others = other_fields(&rules)?;
        others.extend(other_fields(launch)?);
        // A run without --user is the caller's, and the callers of one state directory can differ.
        others.insert("uid".into(), options.uid().to_string());
        let protected = protected.into_iter().collect();
        let network = launch.network;
        Ok(Self { grants, protected, hidden, network, hosts, local_services, abilities, others })
    }

    /// The same for two runs only if each may do all that the other may.
    pub fn digest(&self) -> Result<String> {
        Ok(digest(&serde_json::to_vec(self).step("describe the run's grants")?))
    }

    /// Something that this run has and the `earlier` one lacked, if there is any.
    pub fn beyond(&self, earlier: &Self) -> Option<String> {
        for grant in &self.grants {
            let includes = |old: &Grant| old.covers(&grant.path) && old.access >= grant.access;
            if !earlier.grants.iter().any(includes) {
                let verb = if grant.access == Access::Read { "reading" } else { "writing" };
                return Some(format!("{verb} {}", grant.path.display()));
            }
        }
        for path in &earlier.protected {
            let is_protected = self.protected.iter().any(|rule| covers(rule, path));
            if !is_protected && would_write(&self.grants, path) {
                return Some(format!("writing {}", path.display()));
            }
        }
        for path in &earlier.hidden {
            if !self.hidden.iter().any(|rule| covers(rule, path)) {
                return Some(format!("reading {}", path.display()));
            }
        }
        if earlier.network != Network::Open {
            if self.network != earlier.network && self.network != Network::None {
                return Some(format!("the network mode `{}`", name_of(&self.network)));
            }
            if let Some(host) = self.hosts.difference(&earlier.hosts).next() {
                return Some(format!("the host {host}"));
            }
            if let Some(to) = self.local_services.difference(&earlier.local_services).next() {
                return Some(format!("the local service {to}"));
            }
        }
        if let Some(ability) = self.abilities.difference(&earlier.abilities).next() {
            return Some(ability.what.clone());
        }
        let mut names = self.others.keys().chain(earlier.others.keys());
        let changed = names.find(|name| self.others.get(*name) != earlier.others.get(*name))?;
        Some(format!("another `{changed}`"))
    }
}

/// Whether the grants would let anything at or beneath `path` be written, were it not protected.
fn would_write(grants: &BTreeSet<Grant>, path: &Path) -> bool {
    grants.iter().any(|grant| grant.writes() && grant.overlaps(path))
}

fn abilities(
    plan: &Plan,
    options: &Options,
    rules: &Rules,
    harness: Option<&Harness>,
) -> Vec<String> {
    let mut all = Vec::new();
    let mut add = |kind: &str, path: &PathBuf| all.push(format!("{kind} {path:?}"));
    for path in &rules.unprotect {
        add("the unprotected", path);
    }
    for path in &rules.contract.sockets {
        add("the socket", path);
    }
    for python in &options.environments {
        for path in [&python.interpreter, &python.package_root] {
            add("the Python environment", path);
        }
        for path in &python.pythonpath {
            add("the Python path", path);
        }
    }
    for file in plan.carried.iter().filter(|file| file.how == How::Login) {
        add("the login", &file.from);
    }
    let gaps = plan.launch.enforcement.not_enforced.iter();
    all.extend(gaps.map(|gap| format!("no enforcement of `{}`", name_of(gap))));
    all.extend(plan.tools.abilities.iter().cloned());
    let outline = &plan.model.outline;
    all.extend(outline.endpoints.iter().map(|url| format!("the endpoint {url}")));
    all.extend(outline.readable_secrets.iter().map(|name| format!("reading {name}")));
    if let Some(Harness { name, digest, .. }) = harness {
        match digest {
            Some(digest) => all.push(format!("the harness {name} ({digest})")),
            None => all.push(format!("the harness {name}")),
        }
    }
    if rules.carry_settings != Some(false) {
        all.push("your settings".into());
    }
    all
}

/// The variables that were asked for, the inherited ones that hold a secret, the model's keys,
/// and the accounts of the logins, whose tokens change with each refresh.
fn credentials(plan: &Plan, rules: &Rules, host: &Host) -> Vec<Credential> {
    let launch = &plan.launch;
    let mut variables = environment::Env::new();
    for (name, value) in &host.env {
        let is_passed_secret =
            launch.env.contains_key(name) && environment::holds_secret(name, value);
        if is_passed_secret || environment::has_proxy_password(name, value) {
            variables.insert(name.clone(), value.clone());
        }
    }
    variables.extend(environment::asked_for(&rules.env, host));

    let mut all = Vec::new();
    for (name, value) in variables {
        let what = format!("this value of {name}");
        all.push(Credential { what, value: value.as_bytes().to_vec() });
    }
    for key in plan.model.keys.keys.iter().chain(&plan.model.found_keys().keys) {
        let words = key.helper.iter().flatten().chain([&key.value]);
        let value = words.map(|word| word.0.as_str()).collect::<Vec<_>>().join("\0").into();
        all.push(Credential { what: "this model key".into(), value });
    }
    for (file, field) in plan.model.subscription.iter().filter_map(|it| it.login.account()) {
        let carried = plan.carried.iter().find(|carried| carried.path == file);
        if let Some(content) = carried.and_then(|carried| carried.parse())
            && let Some(account) = settings::get(&content, field)
        {
            all.push(Credential { what: "this account".into(), value: account.to_string().into() });
        }
    }
    all
}

fn other_fields(value: &impl Serialize) -> Result<BTreeMap<String, String>> {
    let mut digests = BTreeMap::new();
    if let Value::Object(fields) = serde_json::to_value(value).step("describe the run's grants")? {
        for (name, value) in fields {
            let is_unset = value.is_null() || value.as_array().is_some_and(Vec::is_empty);
            if !is_unset && !ITEMISED.contains(&&*name) && !HARMLESS.contains(&&*name) {
                digests.insert(name, digest(value.to_string().as_bytes()));
            }
        }
    }
    Ok(digests)
}

/// Whether two sets of options ask for the same, whatever their commands.
pub fn same_options(one: &Options, other: &Options) -> bool {
    let asked = |options: &Options| {
        let Options { harness, environments, enforcement, user, .. } = options;
        let harness = harness.as_ref().map(|name| name.as_bytes());
        serde_json::to_value((options.rules(), harness, environments, enforcement, user)).ok()
    };
    asked(one).is_some_and(|one| Some(one) == asked(other))
}

fn digest(bytes: &[u8]) -> String {
    text::hex(&Sha256::digest(bytes)[..16])
}
