//! What `allow --save` kept for a workspace. A linked worktree also gets the main checkout's.

use std::path::{Path, PathBuf};

use super::project;
use crate::error::Result;
use crate::plan::host::Host;
use crate::plan::policy::{PolicyFile, WrittenService};
use crate::plan::trusted::{AllowedRule, Item, Trusted};

pub fn rules(workspace: &Path, host: &Host) -> Result<PolicyFile> {
    let mut policy = PolicyFile::default();
    if let Some(twin) = project::twin(workspace, host) {
        add(&mut policy, &twin, host)?;
        let mut pairs = workspace.ancestors().zip(twin.ancestors());
        let roots = pairs.find(|(dir, _)| dir.join(".git").exists());
        let (worktree, main) = roots.unwrap_or((workspace, twin.as_path()));
        for paths in [&mut policy.write, &mut policy.read, &mut policy.unprotect] {
            *paths = paths.iter().filter_map(|path| moved(path, main, worktree)).collect();
        }
    }
    add(&mut policy, workspace, host)?;
    Ok(policy)
}

/// What a path that was saved for the `main` checkout means in a worktree.
fn moved(path: &Path, main: &Path, worktree: &Path) -> Option<PathBuf> {
    match path.strip_prefix(main) {
        // A worktree's `.git` is only a pointer, and a job must not reach what it points to.
        Ok(inner) if inner.starts_with(".git") => None,
        Ok(inner) => Some(worktree.iter().chain(inner).collect()),
        Err(_) => Some(path.to_owned()),
    }
}

fn add(policy: &mut PolicyFile, dir: &Path, host: &Host) -> Result<()> {
    for item in Trusted::read(&host.state_dir, dir)?.accepted {
        let Item::Allowed { rule, value } = item else { continue };
        match rule {
            AllowedRule::Host => policy.allow_hosts.push(value),
            AllowedRule::Local => policy.allow_local.push(WrittenService::Text(value)),
            AllowedRule::Write => policy.write.push(value.into()),
            AllowedRule::Read => policy.read.push(value.into()),
            AllowedRule::Push => policy.allow_push.push(value),
            AllowedRule::Unprotect => policy.unprotect.push(value.into()),
        }
    }
    Ok(())
}
