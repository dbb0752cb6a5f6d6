//! Changes what waits for `stockade trust` in a workspace, and what has been accepted there.

use std::path::{Path, PathBuf};

use super::stored;
use crate::error::{Context, Result};
use crate::files::dir::remove_tree;
use crate::plan::config::project;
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
) -> Result<()> {
    change(state_dir, workspace, |trusted| {
        trusted.waiting.retain(|item| !accepted.contains(item) && !declined.contains(item));
    })?;
    accepted.iter().try_for_each(|item| accept(state_dir, workspace, item))
}

pub fn accept(state_dir: &Path, workspace: &Path, item: &Item) -> Result<()> {
    let home = item.home(workspace);
    let remove = |path: PathBuf| remove_tree(&path).store("remove", &path);
    match item {
        Item::DisplacedRules(it) => {
            return remove(project::displaced_path(state_dir, home, &it.sha256));
        }
        Item::ProjectFile(it) => remove(project::arrival_mark(state_dir, home, &it.sha256))?,
        _ => {}
    }
    change(state_dir, home, |Trusted { accepted, .. }| {
        // Otherwise a run could bring back a wider version that was accepted once.
        if is_project_file(item) {
            accepted.retain(|earlier| !is_project_file(earlier));
        }
        accepted.retain(|earlier| earlier != item);
        accepted.push(item.clone());
    })
}

/// Takes back the acceptance of the project's file in `dir` alone, and returns it.
pub fn revoke_project_file(state_dir: &Path, dir: &Path) -> Result<Vec<Item>> {
    let mut revoked = Vec::new();
    if Trusted::path(state_dir, dir).exists() {
        change(state_dir, dir, |trusted| {
            revoked.extend(trusted.accepted.extract_if(.., |item| is_project_file(item)));
        })?;
    }
    Ok(revoked)
}

pub fn is_project_file(item: &Item) -> bool {
    matches!(item, Item::ProjectFile(_))
}

/// Forgets all, even if the file is damaged, and returns what had been accepted.
pub fn revoke(state_dir: &Path, workspace: &Path) -> Result<Vec<Item>> {
    let path = Trusted::path(state_dir, workspace);
    let _turn = stored::take_turn_beside(&path)?;
    let before = Trusted::read(state_dir, workspace).unwrap_or_default();
    remove_tree(&path).store("remove", &path)?;
    Ok(before.accepted)
}

fn change(state_dir: &Path, workspace: &Path, edit: impl FnOnce(&mut Trusted)) -> Result<()> {
    let path = Trusted::path(state_dir, workspace);
    let _turn = stored::take_turn_beside(&path)?;
    let mut trusted = Trusted::read(state_dir, workspace)?;
    edit(&mut trusted);
    stored::write_synced(&path, &trusted)
}
