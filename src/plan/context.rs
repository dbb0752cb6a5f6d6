//! What is settled before the CLI's call and its way to the model are planned.

use std::path::Path;

use super::carry::Carried;
use super::environment::Env;
use super::host::Host;
use super::paths::RunPaths;
use super::policy::Rules;
use super::trust::Trust;

pub struct Context<'a> {
    pub host: &'a Host,
    pub paths: &'a RunPaths,
    pub workspace: &'a Path,
    /// The main checkout of its repository, or else the workspace itself.
    pub project: &'a Path,
    pub trust: &'a Trust<'a>,
    pub rules: &'a Rules,
    pub carried: &'a [Carried],
    /// The agent's environment so far.
    pub env: &'a Env,
    pub confined: bool,
    pub is_brokered: bool,
}
