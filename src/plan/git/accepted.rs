//! Which of a repository's remotes are the user's own. A run may add a remote, and that must not
//! earn a later run the user's credential for it.
//!
//! Three kinds of empty file in the state directory decide it. One says that some run wrote a URL
//! into a git config, and is made before that write is. One says that a run could write a directory
//! with no checks. One says that a repository's remote is the user's, which a launch concludes if
//! neither of the others exists. The user can accept any other with `stockade trust`.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use super::{own, repository_of};
use crate::contract::checked::View;
use crate::contract::git_config::{self, Setting};
use crate::plan::trusted::{Item, Trusted};
use crate::text;

/// One of those files, relative to the state directory.
#[derive(Clone, Debug)]
pub struct Mark(PathBuf);
pub type Marks = Vec<Mark>;

impl Mark {
    fn new(kind: &str, parts: &[&[u8]]) -> Self {
        Self(Path::new("remotes").join(kind).join(text::sha256(parts.join(&0))))
    }

    /// The setting's name counts too: a URL that the user only fetches from must not become one to
    /// push to under another name.
    pub fn added(url: &Setting) -> Self {
        Self::new("added", &[url.full_name().as_bytes(), url.value.as_bytes()])
    }

    pub fn accepted(repository: &Path, url: &Setting) -> Self {
        let repository = repository.as_os_str().as_bytes();
        Self::new("accepted", &[repository, url.full_name().as_bytes(), url.value.as_bytes()])
    }

    pub fn unchecked(path: &Path) -> Self {
        Self::new("unchecked", &[path.as_os_str().as_bytes()])
    }

    pub fn exists(&self, state_dir: &Path) -> bool {
        state_dir.join(&self.0).exists()
    }

    pub fn make(&self, state_dir: &Path) -> io::Result<()> {
        let path = state_dir.join(&self.0);
        if path.exists() {
            return Ok(());
        }
        DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(state_dir))?;
        File::create(path).map(drop)
    }
}

/// Whether a setting gives the URL of a remote or of a submodule.
pub fn is_url(setting: &Setting) -> bool {
    matches!(
        (setting.section.as_str(), setting.key.as_str()),
        ("remote", "url" | "pushurl") | ("submodule", "url")
    )
}

/// Whether every change that a run has made to this config was checked.
pub fn was_always_checked(config: &Path, state_dir: &Path) -> bool {
    !config.ancestors().any(|path| Mark::unchecked(path).exists(state_dir))
}

/// The git directory of the workspace's repository: for a job, the user's. A `.git` file could lead to any directory, and
/// the config in one that is no git directory is not checked.
pub fn repository_at(workspace: &Path) -> Option<PathBuf> {
    let repository = own::users(workspace.ancestors().find_map(repository_of)?);
    View::default().is_git_dir(&repository).then_some(repository)
}

fn item(repository: &Path, url: &Setting) -> Item {
    let repository = repository.to_string_lossy().into_owned();
    Item::Remote { repository, setting: url.full_name(), url: url.value.clone() }
}

/// Whether the URL is the user's own, or they have accepted it in this workspace.
pub fn is_accepted(repository: &Path, url: &Setting, workspace: &Path, state_dir: &Path) -> bool {
    is_users(repository, url, state_dir)
        || Trusted::read(state_dir, workspace)
            .is_ok_and(|it| it.accepted.contains(&item(repository, url)))
}

/// The URLs of the workspace's repository that get no credential until the user accepts them.
pub fn waiting(workspace: &Path, state_dir: &Path) -> Vec<Item> {
    let Some(repository) = repository_at(workspace) else { return Vec::new() };
    let mut urls = git_config::read(&repository.join("config"));
    urls.retain(|it| {
        is_url(it)
            && !holds_password(&it.value)
            && !is_accepted(&repository, it, workspace, state_dir)
    });
    urls.iter().map(|url| item(&repository, url)).collect()
}

pub fn holds_password(url: &str) -> bool {
    let user = url.split('/').nth(2).and_then(|authority| authority.split_once('@'));
    user.is_some_and(|(user, _)| user.contains(':'))
}

pub fn is_users(repository: &Path, url: &Setting, state_dir: &Path) -> bool {
    Mark::accepted(repository, url).exists(state_dir)
        || !Mark::added(url).exists(state_dir)
            && was_always_checked(&repository.join("config"), state_dir)
}
