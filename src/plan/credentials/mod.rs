//! The credentials that the supervisor uses on the agent's behalf: which there are, what each may
//! be used for, and how the run's tools are led to the supervisor.

mod git;
pub mod named;
mod netrc;
mod planner;
mod readers;
mod registries;
mod remotes;
pub mod routes;
mod signing;

use self::planner::Planner;
pub use self::planner::{
    CERTIFICATES, HELPER_COMMAND, HELPER_VARIABLE, SIGNING_ROLE, SSH_ROLE, Surroundings,
};
use self::routes::Credentials;
use super::environment::Env;
use super::git::user::GitSettings;
use super::tools::Setup;
use crate::error::Result;

/// Adds to `env`, `tools` and `git` what leads the tools to the supervisor.
pub fn prepare(
    run: &Surroundings,
    env: &mut Env,
    tools: &mut Setup,
    git: &mut GitSettings,
) -> Result<Credentials> {
    let mut planner = Planner::new(run, env, tools)?;
    if run.rules.carry_settings != Some(false) {
        registries::plan(&mut planner);
        let repository = remotes::Repository::of(run);
        git::plan(&mut planner, git, repository.as_ref());
        signing::plan(&mut planner, git, repository.as_ref());
    }
    if !planner.run.needs_pushes && !planner.credentials.takes_pushes() {
        planner.credentials.branches.clear();
    }
    git::check_pushes(&planner)?;
    named::plan(&mut planner)?;
    Ok(planner.finish(git))
}
