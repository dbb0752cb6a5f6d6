//! Compares what a run asks for with what the kernel offers.
//! Whatever cannot be enforced is refused, or is waived by name and listed.

use std::fmt::Display;

use landlock::{CompatLevel, Compatible, Ruleset, RulesetAttr, Scope};
use nix::errno::Errno;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::policy::{Network, Rules};
use crate::contract::{Access, Contract};
use crate::error::{Code, Error, Result};
use stockade_keeper::sys::security;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, clap::ValueEnum,
)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// Landlock and the broker: the whole write contract
    Full,
    /// Landlock alone: grants on existing directories
    Landlock,
    /// No confinement: only the private HOME, the clean-up and the receipt
    None,
}

#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    pub landlock: Result<u32, Errno>,
    /// Whether signals and abstract sockets can be scoped.
    pub scopes: bool,
}

impl Kernel {
    pub fn probe() -> Self {
        let landlock = security::landlock_abi();
        // Some vendor kernels report ABI 6 and still reject the scopes, so try them.
        let scoped = || {
            let ruleset = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
            ruleset
                .scope(Scope::Signal | Scope::AbstractUnixSocket)
                .and_then(Ruleset::create)
                .is_ok()
        };
        Self { landlock, scopes: landlock.is_ok_and(|abi| abi >= 6) && scoped() }
    }
}

/// A guarantee that a run may lack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Gap {
    FileWrites,
    FileReads,
    SystemCalls,
    ProtectedPaths,
    FileMetadata,
    OtherTerminals,
    Truncation,
    DeviceIoctls,
    Signals,
    AbstractUnixSockets,
    HostUnixSockets,
    HardLinks,
    OtherProcesses,
    LocalServices,
}

/// What was enforced, and what was not.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Enforcement {
    pub mode: Mode,
    /// The kernel's Landlock version; `null` if Landlock was not used.
    pub landlock_abi: Option<u32>,
    pub not_enforced: Vec<Gap>,
    /// `off` where stockade turned the CLI's own sandbox off.
    pub inner_sandbox: Option<String>,
}

impl Enforcement {
    pub fn of(mode: Mode, kernel: Kernel) -> Self {
        let abi = if mode == Mode::None { None } else { kernel.landlock.ok() };
        let below = |version| abi.is_none_or(|abi| abi < version);
        let unscoped = abi.is_none() || !kernel.scopes;
        let unbrokered = mode != Mode::Full;
        let gaps = [
            (Gap::FileWrites, below(1)),
            (Gap::FileReads, below(1)),
            (Gap::SystemCalls, mode == Mode::None),
            (Gap::ProtectedPaths, unbrokered),
            (Gap::FileMetadata, unbrokered),
            (Gap::OtherTerminals, unbrokered),
            (Gap::Truncation, unbrokered && below(3)),
            (Gap::DeviceIoctls, below(5)),
            (Gap::Signals, unbrokered && unscoped),
            (Gap::AbstractUnixSockets, unbrokered && unscoped),
            (Gap::HostUnixSockets, unbrokered && below(9)),
            (Gap::HardLinks, unbrokered),
            (Gap::OtherProcesses, unbrokered),
            (Gap::LocalServices, unbrokered),
        ];
        let not_enforced = gaps.into_iter().filter(|(_, open)| *open).map(|(gap, _)| gap).collect();
        Self { mode, landlock_abi: abi, not_enforced, inner_sandbox: None }
    }

    pub fn enforces(&self, gap: Gap) -> bool {
        !self.not_enforced.contains(&gap)
    }
}

/// The mode to run in, if the kernel can do it.
pub fn choose(asked: Option<Mode>, kernel: Kernel) -> Result<Mode> {
    match (asked, kernel.landlock) {
        (Some(Mode::None), _) => Ok(Mode::None),
        (_, Err(errno)) => Err(unavailable(
            format!("this kernel does not offer Landlock (landlock_create_ruleset: {errno})"),
            "Use Linux 5.13 or later with `landlock` in its `lsm=` list, and a seccomp profile that \
             allows it. gVisor has none, and nor has a run inside another run. \
             `--enforcement none` runs unconfined and says so in the receipt.",
        )),
        (Some(Mode::Landlock), _) => Ok(Mode::Landlock),
        (_, Ok(..2)) => {
            Err(no_broker("it needs Linux 5.19 (Landlock ABI 2), and this kernel has ABI 1"))
        }
        _ => Ok(Mode::Full),
    }
}

/// The network to run with. Only the broker can hold the default.
pub fn network(mode: Mode, rules: &Rules) -> Network {
    match (rules.network, mode) {
        (Some(chosen), _) => chosen,
        (None, Mode::Full) => Network::default(),
        (None, Mode::Landlock | Mode::None) => Network::Open,
    }
}

/// The host has Landlock and cannot run the broker.
pub fn no_broker(why: impl Display) -> Error {
    unavailable(
        format!("`full` enforcement is not possible here: {why}"),
        "`--enforcement landlock` runs with directory grants only, and lists what it does not enforce.",
    )
}

/// Refuses the rules that the user asked for and `mode` cannot hold.
pub fn check(mode: Mode, rules: &Rules, contract: &Contract) -> Result<()> {
    let refuse = |what: String, remedy: &str| {
        let mode = crate::text::name_of(&mode);
        Err(unavailable(
            format!("`{mode}` enforcement cannot {what}"),
            format!("{remedy} Or use `--enforcement full`."),
        ))
    };
    if mode == Mode::Full {
        return Ok(());
    } else if network(mode, rules) != Network::Open {
        return refuse("restrict the network".into(), "Add `--network open`.");
    } else if rules.trace_reads == Some(true) {
        return refuse("trace reads".into(), "Leave out --trace-reads.");
    }
    let writable = contract.grants.iter().filter(|grant| grant.writes());
    for grant in writable.clone().filter(|grant| grant.source.is_explicit()) {
        let path = grant.path.display();
        if grant.access == Access::Markdown {
            return refuse(format!("keep {path} to Markdown files"), "Grant a whole directory.");
        }
        let in_directory =
            writable.clone().any(|other| other.covers(&grant.path) && other.path.is_dir());
        if !in_directory && (grant.path.is_file() || !grant.path.exists()) {
            let what = format!("grant {path}, which is not an existing directory");
            return refuse(what, "Create the directory, or grant the one that holds it.");
        }
    }
    for protection in contract.protected.iter().filter(|rule| rule.source.is_explicit()) {
        let exposed = |grant: &&crate::contract::Grant| {
            grant.covers(&protection.path) || grant.path.starts_with(&protection.path)
        };
        if mode == Mode::None || writable.clone().any(|grant| exposed(&grant)) {
            let what = format!("protect {} inside a writable directory", protection.path.display());
            return refuse(what, "Grant only directories that do not hold it.");
        }
    }
    Ok(())
}

pub fn unavailable(what: impl Display, remedy: impl Display) -> Error {
    Code::EnforcementUnavailable.error(what, remedy)
}
