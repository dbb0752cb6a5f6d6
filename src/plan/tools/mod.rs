//! What the run's tools need, from their files under `policies/tools/` and the user's own:
//! variables, installs, settings without their secrets, and the files that they look for above
//! the project.

mod ancestors;
pub mod catalog;
pub mod definition;
mod filter;
mod installs;
mod planner;
pub mod prefixes;
mod registries;
pub mod secrets;
mod settings;
mod variables;
mod warnings;
mod wrappers;

use std::collections::BTreeMap;
use std::path::Path;

pub use planner::{Link, Script, Setup, Surroundings};
pub use registries::UsersRegistries;

use self::definition::Tool;
use self::planner::Planner;
use super::environment::Env;
use crate::error::Result;

/// Adds the tools' variables to `env`, and returns the rest of what they need.
pub fn prepare(run: &Surroundings, env: &mut Env) -> Result<Setup> {
    let tools = catalog::load(run.trust.host, |path| run.trust.is_writable(path))?;
    let mut planner =
        Planner { run, env, setup: Setup::default(), first_installs: BTreeMap::new() };
    variables::pass(&mut planner, &tools);
    for tool in &tools {
        variables::set(&mut planner, tool);
        installs::find(&mut planner, tool);
    }
    // Settings may refer to any tool's variables.
    for tool in &tools {
        settings::copy(&mut planner, tool);
    }
    // A tool may find another's settings above the project.
    for tool in &tools {
        ancestors::open(&mut planner, tool);
        wrappers::write(&mut planner, tool);
        warnings::find(&mut planner, tool);
        if let Some(digest) = &tool.digest {
            planner.setup.abilities.push(format!("the tool {} ({digest})", tool.name));
        }
    }
    Ok(planner.setup)
}

/// Whether a tool would have written `path` only to be faster next time.
pub fn is_harmless_write(tools: &[Tool], path: &Path) -> bool {
    let mut names = tools.iter().flat_map(|tool| &tool.harmless_writes);
    names.any(|name| path.iter().any(|part| part == name.as_str()))
}
