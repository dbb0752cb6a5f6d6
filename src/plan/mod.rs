//! The Plan: a policy, a write contract and a harness, resolved into one plain value.
//! Building it reads the host and changes nothing, so `--dry-run` prints exactly what would run.

pub mod agent;
pub mod authority;
mod base;
pub mod budget;
mod build;
pub mod carry;
mod checks;
mod context;
mod decisions;
mod endpoints;
pub mod enforcement;
pub mod environment;
pub mod explain;
mod exposure;
pub mod fence;
pub mod git;
mod grants;
mod hiding;
pub mod host;
pub mod hosts;
mod inner_sandbox;
pub mod keys;
pub mod local;
pub mod login_files;
pub mod logins;
pub mod migration;
pub mod model;
pub mod options;
mod paths;
mod pins;
pub mod policy;
pub mod private_files;
mod protections;
mod providers;
mod python;
mod resolved;
pub mod shield;
mod sources;
pub mod tokens;
pub mod toolchains;
pub mod trust;
pub mod upstream;

pub use build::build;
pub use paths::{RunPaths, shield_beside};
pub use resolved::{Launch, Plan};
