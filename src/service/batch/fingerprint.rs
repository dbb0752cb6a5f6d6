//! What a job depends on besides the repository: what its options resolve to, and the files that
//! its command names.

use std::path::{Path, PathBuf};

use super::jobs::Job;
use crate::error::{Context, Result};
use crate::plan::environment::{asked_for, holds_secret};
use crate::plan::host::Host;
use crate::plan::options::Options;
use crate::plan::trusted::Trusted;
use crate::plan::{config, layers};
use crate::session::state::digest;

/// It covers the policy, the contract and the config files, by their meaning and
/// not by their text. A key that is rotated changes no result, so secrets count by name alone.
pub fn of(job: &Job, mut options: Options, worktree: Option<&Path>, host: &Host) -> Result<String> {
    options.layers = config::read(&options, host)?;
    let mut variables = Vec::new();
    for (name, value) in asked_for(&options.rules().env, host) {
        let value = if holds_secret(&name, &value) {
            None
        } else {
            Some(value.to_string_lossy().into_owned())
        };
        variables.push((name, value));
    }
    let harness = options.load_harness(host)?.and_then(|harness| harness.digest);
    let rules = layers::entries(&options.rules());
    // The options are those of the main checkout, and `allow --save` keeps rules by workspace.
    let saved = match worktree {
        Some(worktree) => Trusted::read(&host.state_dir, worktree)?.accepted,
        None => Vec::new(),
    };
    let Options { workspace, environments, enforcement, user, .. } = options;
    let resolved = (workspace.to_string_lossy(), environments, enforcement, user, harness);
    let all = serde_json::to_vec(&(&job.content, resolved, rules, saved, variables));
    Ok(digest(all.step("describe the job")?))
}

/// The files among the words of the command, such as a script or a file of instructions. Those in a
/// worktree are the base's.
pub fn named_files(job: &Job, options: &Options, host: &Host) -> Vec<PathBuf> {
    let words = options.command.iter().filter_map(|word| word.to_str());
    let words = words.flat_map(|word| [word, word.split_once('=').map_or("", |(_, value)| value)]);
    let paths = words.map(Path::new).filter(|path| !job.worktree || path.is_absolute());
    let real = paths.filter_map(|path| options.workspace.join(path).canonicalize().ok());
    let is_passing =
        |path: &Path| ["/dev", "/proc", "/sys"].iter().any(|dir| path.starts_with(dir));
    real.filter(|path| path.is_file() && !is_passing(path) && !path.starts_with(&host.state_dir))
        .collect()
}
