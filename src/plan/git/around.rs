//! A workspace that is only a part of a repository. The rest is readable, so that the files at its
//! root apply as they do bare, and git's own data is writable.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::repository_of;
use crate::plan::trust::Trust;

pub enum Around<'a> {
    Nothing,
    Checkout(&'a Path),
    /// Reading all of it would give away more than a project.
    Private(&'a Path),
}

/// The checkout that git finds from the workspace, if that is another directory.
pub fn find<'a>(trust: &Trust<'a>) -> Around<'a> {
    let workspace = trust.workspace;
    let is_checkout =
        |dir: &&Path| repository_of(dir).is_some_and(|it| it.join("objects").is_dir());
    let Some(root) = workspace.ancestors().find(is_checkout) else { return Around::Nothing };
    // Git stops at another file system, and refuses another user's repository.
    let place = |path: &Path| path.metadata().ok().map(|found| (found.dev(), found.uid()));
    let is_in_reach = place(root) == place(workspace)
        && place(&root.join(".git")).map(|(_, owner)| owner) == place(root).map(|(_, owner)| owner);
    if root == workspace || !is_in_reach || workspace.starts_with(root.join(".git")) {
        return Around::Nothing;
    }
    if trust.is_shared(root) || trust.is_private(root) {
        Around::Private(root)
    } else {
        Around::Checkout(root)
    }
}
