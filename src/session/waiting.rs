//! Changes what waits for `stockade trust` in a workspace, and what has been accepted there.

use std::path::Path;

use super::stored;
use crate::error::{Context, Result};
use crate::files::dir::remove_tree;
use crate::plan::trusted::{Item, Trusted};

/// An agent can make items up. Past this many, the oldest go.
const MAX_WAITING: usize = 200;

/// Returns how many of the items have not been accepted already.
pub fn add(state_dir: &Path, workspace: &Path, mut items: Vec<Item>) -> Result<usize> {
    if items.is_empty() {
        return Ok(0);
    }
    change(state_dir, workspace, |Trusted { waiting, accepted }| {
        items.retain(|item| !accepted.contains(item));
        waiting.retain(|item| !items.contains(item));
        waiting.extend(items.iter().cloned());
        waiting.drain(..waiting.len().saturating_sub(MAX_WAITING));
    })?;
    Ok(items.len().min(MAX_WAITING))
}

/// Acts on these very items, which the user has seen, and on none that has come since.
pub fn decide(
    state_dir: &Path,
    workspace: &Path,
    accepted: &[Item],
    declined: &[Item],
) -> Result<Trusted> {
    change(state_dir, workspace, |trusted| {
        trusted.waiting.retain(|item| !accepted.contains(item) && !declined.contains(item));
        trusted.accepted.retain(|item| !accepted.contains(item));
        trusted.accepted.extend(accepted.iter().cloned());
    })
}

/// Forgets all, even if the file is damaged, and returns what had been accepted.
pub fn revoke(state_dir: &Path, workspace: &Path) -> Result<Vec<Item>> {
    let path = Trusted::path(state_dir, workspace);
    let _turn = stored::take_turn_beside(&path)?;
    let before = Trusted::read(state_dir, workspace).unwrap_or_default();
    remove_tree(&path).store("remove", &path)?;
    Ok(before.accepted)
}

fn change(state_dir: &Path, workspace: &Path, edit: impl FnOnce(&mut Trusted)) -> Result<Trusted> {
    let path = Trusted::path(state_dir, workspace);
    let _turn = stored::take_turn_beside(&path)?;
    let mut trusted = Trusted::read(state_dir, workspace)?;
    edit(&mut trusted);
    stored::write_synced(&path, &trusted)?;
    Ok(trusted)
}
