//! The Plan: a policy, a write contract and a harness, resolved into one plain value.
//! Building it reads the host and changes nothing, so `--dry-run` prints exactly what would run.

pub mod agent;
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
mod git;
mod grants;
pub mod host;
pub mod hosts;
pub mod keys;
pub mod local;
pub mod model;
pub mod options;
mod paths;
mod pins;
pub mod policy;
mod protections;
mod providers;
mod python;
mod resolved;
mod sources;
pub mod toolchains;
pub mod trust;
pub mod upstream;

pub use build::build;
pub use paths::RunPaths;
pub use resolved::{Launch, Plan};
