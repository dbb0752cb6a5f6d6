//! The files by which git gets from one directory to another.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use crate::contract::checked::{Roles, is_named};
use crate::contract::path::{covers, resolve};

/// Where a `.git` file at `path` may lead: into the `.git` of a directory above it, or into the
/// workspace's own repository. No link can be made there, and none of the way can be replaced
/// without moving the pointer too. A path to anywhere else could later lead to an unchecked config.
pub fn git_dir(roles: Roles, path: &Path, content: &[u8]) -> Result<PathBuf, &'static str> {
    const WHY: &str = "a `.git` file may point only into the git directory of a checkout around it";
    let target =
        content.strip_prefix(b"gitdir: ").and_then(|rest| target(path, rest)).ok_or(WHY)?;
    let around = path.ancestors().skip(2).map(|dir| dir.join(".git"));
    let kept = roles.contract.checks.kept.iter().filter(|kept| is_named(kept, "config"));
    let mut allowed = around.chain(kept.filter_map(|config| Some(config.parent()?.to_owned())));
    if allowed.any(|git_dir| covers(&git_dir, &target)) { Ok(target) } else { Err(WHY) }
}

pub fn check_common_dir(path: &Path, content: &[u8]) -> Result<(), &'static str> {
    let is_worktrees = path.ancestors().nth(2).is_some_and(|dir| is_named(dir, "worktrees"));
    if is_worktrees && matches!(content, b"../..\n" | b"") {
        return Ok(());
    }
    Err("`commondir` may lead only from a worktree's git directory to the one that holds it")
}

/// `git worktree repair` writes the file that this names, and `remove` deletes its directory.
pub fn check_back_pointer(roles: Roles, path: &Path, content: &[u8]) -> Result<(), &'static str> {
    match target(path, content) {
        Some(pointer) if is_named(&pointer, ".git") && is_writable(roles, &pointer) => Ok(()),
        _ => Err("`gitdir` may name only a worktree that the run can write"),
    }
}

pub fn is_writable(roles: Roles, path: &Path) -> bool {
    roles.contract.grant_for(path).is_some_and(|grant| grant.writes())
}

/// The place that a line in the file at `path` names, if the way there is plain: it has no link, and
/// goes up only at its start.
pub fn target(path: &Path, line: &[u8]) -> Option<PathBuf> {
    let line = line.strip_suffix(b"\n").unwrap_or(line);
    let named = Path::new(OsStr::from_bytes(line));
    let mut rest = named.components().skip_while(|part| *part == Component::ParentDir);
    if line.iter().any(u8::is_ascii_control) || rest.any(|part| part == Component::ParentDir) {
        return None;
    }
    let resolved = resolve(&path.parent()?.join(named)).ok()?;
    if resolved.links.is_empty() { Some(resolved.real) } else { None }
}
