//! The conditions of `includeIf`. Git evaluates them in the run; stockade only has to keep their
//! meaning, and to know which warnings concern this workspace.

use std::path::{Path, PathBuf};

use crate::contract::git_config;
use crate::harness::glob;
use crate::plan::git::{accepted, repository_of};

/// Whether a file's settings hold in the workspace at launch.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Applies {
    No,
    Maybe,
    Yes,
}

/// `condition` as it has to read in a copy of `file`, where `~` and `.` are other directories.
pub fn anchored(condition: &str, file: &Path, home: &Path) -> String {
    let Some((kind @ ("gitdir" | "gitdir/i"), pattern)) = condition.split_once(':') else {
        return condition.into();
    };
    let (dir, rest) = match pattern.split_once('/') {
        Some(("~", rest)) => (home, rest),
        Some((".", rest)) => (file.parent().unwrap_or(file), rest),
        _ => return condition.into(),
    };
    let mut literal = String::new();
    for letter in dir.to_string_lossy().trim_end_matches('/').chars() {
        if "*?[\\".contains(letter) {
            literal.push('\\');
        }
        literal.push(letter);
    }
    format!("{kind}:{literal}/{rest}")
}

/// `condition` has been [`anchored`]. Branches and remotes change while a run lasts.
pub fn applies(condition: &str, workspace: &Path, state_dir: &Path) -> Applies {
    if let Some(pattern) = condition.strip_prefix("hasconfig:remote.*.url:")
        && let Some(repository) = accepted::repository_at(workspace)
    {
        // A remote that a run added must not earn it another of the user's identities.
        let matches = |it: &git_config::Setting| {
            (&*it.section, &*it.key) == ("remote", "url")
                && glob::matches(pattern, it.value.as_ref(), None)
                && accepted::is_accepted(&repository, it, workspace, state_dir)
        };
        let holds = git_config::read(&repository.join("config")).iter().any(matches);
        return if holds { Applies::Yes } else { Applies::Maybe };
    }
    let Some((kind @ ("gitdir" | "gitdir/i"), pattern)) = condition.split_once(':') else {
        return Applies::Maybe;
    };
    if pattern.contains(['?', '[', '\\']) {
        return Applies::Maybe;
    }
    let mut pattern =
        if pattern.starts_with('/') { pattern.into() } else { format!("**/{pattern}") };
    if pattern.ends_with('/') {
        pattern.push_str("**");
    }
    let mut git_dir =
        workspace.ancestors().find_map(repository_of).unwrap_or(workspace.join(".git"));
    if kind == "gitdir/i" {
        pattern = pattern.to_lowercase();
        git_dir = PathBuf::from(git_dir.to_string_lossy().to_lowercase());
    }
    if glob::matches(&pattern, &git_dir, None) { Applies::Yes } else { Applies::No }
}
