//! What a job's options resolve to, as one value that changes when any of them does.

use std::path::Path;

use super::jobs::Job;
use crate::error::{Context, Result};
use crate::harness::Harness;
use crate::harness::glob::matches_name;
use crate::plan::environment::asked_for;
use crate::plan::host::Host;
use crate::plan::options::Options;
use crate::plan::trusted::Trusted;
use crate::plan::{config, layers};
use crate::session::state::digest;

/// It covers the policy, the contract and the config files, by their meaning and not by their text.
///
/// A key that is rotated changes no result, so the model's keys and the declared secrets count by
/// name alone. Any other value may be a secret too, and `salt` keeps it from being guessed.
pub fn of(
    job: &Job,
    mut options: Options,
    worktree: Option<&Path>,
    salt: &[u8],
    host: &Host,
) -> Result<String> {
    options.layers = config::read(&options, host)?;
    let harness = options.load_harness(host)?;
    let mut secrets = options.rules().secret;
    secrets.extend(harness.iter().flat_map(model_keys));
    let mut variables = Vec::new();
    for (name, value) in asked_for(&options.rules().env, host) {
        let is_secret = secrets.iter().any(|pattern| matches_name(pattern, &name));
        variables.push((name, if is_secret { None } else { Some(value.into_encoded_bytes()) }));
    }
    let harness = harness.and_then(|harness| harness.digest);
    let rules = layers::entries(&options.rules());
    // The options are those of the main checkout, and a worktree may have saved rules of its own.
    let saved = match worktree {
        Some(worktree) => Trusted::read(&host.state_dir, worktree)?.accepted,
        None => Vec::new(),
    };
    let Options { workspace, environments, enforcement, user, .. } = options;
    let resolved = (workspace.to_string_lossy(), environments, enforcement, user, harness);
    let all = serde_json::to_vec(&(salt, &job.content, resolved, rules, saved, variables));
    Ok(digest(all.step("describe the job")?))
}

/// The variables in which the job's CLI takes its model key.
fn model_keys(harness: &Harness) -> impl Iterator<Item = String> {
    let references = harness.gateway.routes.iter().flat_map(|route| &route.keys);
    references.filter_map(|reference| reference.strip_prefix("env:")).map(String::from)
}
