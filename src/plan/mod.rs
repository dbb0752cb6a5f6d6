//! The Plan: a policy, a write contract and a harness, resolved into one plain value.
//! Building it reads the host and changes nothing, so `--dry-run` prints exactly what would run.

mod added_dirs;
pub mod agent;
pub mod allowance;
pub mod asked;
pub mod authority;
mod base;
pub mod budget;
mod build;
pub mod carry;
mod checks;
mod chosen_limits;
pub mod config;
mod context;
pub mod continuity;
pub mod credentials;
mod decisions;
mod endpoints;
pub mod enforcement;
pub mod environment;
pub mod explain;
mod exposure;
pub mod fence;
pub mod git;
mod grants;
pub mod guarded;
mod hiding;
pub mod host;
pub mod hosts;
mod inner_sandbox;
pub mod keys;
pub mod layers;
mod linker;
pub mod local;
pub mod login_files;
pub mod logins;
pub mod migration;
pub mod model;
mod named_files;
pub mod narrowing;
pub mod not_carried;
pub mod options;
pub mod outside;
mod paths;
mod pins;
pub mod policy;
pub mod private_files;
mod protections;
mod providers;
mod python;
pub mod read_grants;
mod referred;
mod repository;
mod resolved;
pub mod secrets;
mod settings_above;
pub mod shared_tmp;
pub mod shield;
pub mod since;
pub mod sources;
pub mod tokens;
mod toml_text;
pub mod toolchains;
pub mod tools;
pub mod trust;
pub mod trusted;
pub mod upstream;
pub mod widening;
mod working_dir;

pub use build::build;
pub use paths::{RunPaths, WRAPPERS, shield_beside};
pub use resolved::{Launch, Plan};

/// Parses the built-in files that every plan needs, which otherwise happens at their first use.
pub fn parse_built_in_files() {
    std::sync::LazyLock::force(&base::DEFAULTS);
    tools::catalog::built_in();
}
