//! Which of a repository's remotes are the user's own. A run may add a remote, and that must not
//! earn a later run the user's credential for it.
//!
//! Three kinds of empty file in the state directory decide it. One says that some run wrote a URL
//! into a git config, and is made before that write is. One says that a run could write a directory
//! with no checks. One says that a repository's remote is the user's, which a launch concludes if
//! neither of the others exists, and which the user can say with `stockade trust`.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use crate::contract::Contract;
use crate::contract::git_config::Setting;
use crate::plan::enforcement::Mode;
use crate::plan::policy::Rules;
use crate::text;

/// One of those files, relative to the state directory.
#[derive(Clone, Debug)]
pub struct Mark(PathBuf);
pub type Marks = Vec<Mark>;

impl Mark {
    fn new(kind: &str, parts: &[&[u8]]) -> Self {
        Self(Path::new("remotes").join(kind).join(text::sha256(parts.join(&0))))
    }

    pub fn added(url: &str) -> Self {
        Self::new("added", &[url.as_bytes()])
    }

    pub fn accepted(repository: &Path, url: &str) -> Self {
        Self::new("accepted", &[repository.as_os_str().as_bytes(), url.as_bytes()])
    }

    fn unchecked(path: &Path) -> Self {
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

/// The marks of the places where this run could change a git config unseen.
pub fn of_unchecked_writes(contract: &Contract, rules: &Rules, mode: Mode) -> Marks {
    let mut marks: Marks = rules.unprotect.iter().map(|path| Mark::unchecked(path)).collect();
    if mode != Mode::Full {
        let writable = contract.grants.iter().filter(|grant| grant.writes());
        marks.extend(writable.map(|grant| Mark::unchecked(&grant.path)));
    }
    marks
}

/// Whether every change that a run has made to this config was checked.
pub fn was_always_checked(config: &Path, state_dir: &Path) -> bool {
    !config.ancestors().any(|path| Mark::unchecked(path).exists(state_dir))
}

pub fn is_users(repository: &Path, url: &str, state_dir: &Path) -> bool {
    Mark::accepted(repository, url).exists(state_dir)
        || !Mark::added(url).exists(state_dir)
            && was_always_checked(&repository.join("config"), state_dir)
}
