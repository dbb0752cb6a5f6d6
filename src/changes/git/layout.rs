//! Tells what a file in a git directory is for, as `gitrepository-layout(5)` has it.
//! A worktree or a submodule has a directory of its own in there, and may have any name.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

const DIRECTORIES: [&str; 11] = [
    "hooks",
    "info",
    "lfs",
    "logs",
    "modules",
    "objects",
    "rebase-apply",
    "rebase-merge",
    "refs",
    "sequencer",
    "worktrees",
];
const FILES: [&str; 4] = ["HEAD", "config", "index", "packed-refs"];
/// Where one of those names lies directly in another.
const NESTED: [[&str; 2]; 6] = [
    ["info", "refs"],
    ["lfs", "logs"],
    ["lfs", "objects"],
    ["logs", "HEAD"],
    ["logs", "refs"],
    ["objects", "info"],
];

/// The parts of a path inside a git directory.
pub struct Place {
    /// The directory that has the objects and the shared refs.
    pub repository: PathBuf,
    /// The one that has `HEAD` and the index.
    pub own_dir: PathBuf,
    /// The rest, such as `refs/heads/main`.
    pub name: PathBuf,
}

impl Place {
    /// `None` if `path` does not lie in `git_dir`.
    pub fn of(git_dir: &Path, path: &Path) -> Option<Self> {
        let names: Vec<_> = path.strip_prefix(git_dir).ok()?.iter().collect();
        let (mut repository, mut own_dir) = (git_dir.to_owned(), git_dir.to_owned());
        let mut rest = names.as_slice();
        loop {
            let length = match rest {
                [first, _, ..] if *first == "worktrees" => 2,
                [first, _, after @ ..] if *first == "modules" => {
                    length_on_disk(&own_dir, rest).unwrap_or_else(|| 2 + rest_of_module_name(after))
                }
                _ => return Some(Self { repository, own_dir, name: rest.iter().collect() }),
            };
            own_dir.extend(&rest[..length]);
            if rest[0] == "modules" {
                repository.clone_from(&own_dir);
            }
            rest = &rest[length..];
        }
    }
}

/// How many of `names` lead from `dir` to a submodule's git directory that exists. The names alone
/// cannot tell the `HEAD` of a submodule `x/logs` from the reflog of a submodule `x`.
fn length_on_disk(dir: &Path, names: &[&OsStr]) -> Option<usize> {
    (2..=names.len()).find(|&length| {
        let module = dir.join(PathBuf::from_iter(&names[..length]));
        module.join("HEAD").is_file() && module.join("config").is_file()
    })
}

/// A submodule's name may have slashes. It ends where git's own names begin.
fn rest_of_module_name(names: &[&OsStr]) -> usize {
    let is_among = |known: &[&str], name: &OsStr| known.iter().any(|it| name == *it);
    let begins = |pair: &[&OsStr]| {
        let is_top = is_among(&DIRECTORIES, pair[1]) || is_among(&FILES, pair[1]);
        let holds_names = is_among(&["modules", "worktrees"], pair[0]);
        is_among(&DIRECTORIES, pair[0])
            && (!is_top || holds_names || NESTED.iter().any(|it| pair == it))
    };
    names.windows(2).position(begins).unwrap_or(names.len().saturating_sub(1))
}
