//! Which paths are checked: the run may write them, but not with just anything.
//! A path's own names and its neighbours' decide, so no part of the workspace is searched.

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use nix::errno::Errno;
use nix::fcntl::OFlag;
use serde::{Deserialize, Serialize};
use stockade_keeper::rules::{Watched, covers, covers_in_any_case};

use super::{Contract, GrantKind};
use crate::files::dir::open_exactly;
use crate::os_text;

/// The names by which git takes a directory for a repository, or for the shared part of one.
pub const MARKERS: [&str; 5] = ["HEAD", "commondir", "objects", "refs", "worktrees"];
const GIT_FILES: [&str; 4] = [".git", "config", "config.worktree", "gitdir"];
/// A file in either of the last two defines a remote, as in early versions of git.
const GIT_TREES: [&str; 3] = ["hooks", ".git/branches", ".git/remotes"];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Known {
    dependencies: Vec<String>,
    pub regenerated: Vec<PathBuf>,
    pub config: ConfigKeys,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ConfigKeys {
    pub anywhere: Vec<String>,
    pub new_repository: Vec<String>,
}

pub static KNOWN: LazyLock<Known> = LazyLock::new(|| {
    toml::from_str(include_str!("../../policies/checked.toml")).expect("the embedded file is valid")
});

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Checks {
    /// The editors' and the CLIs' settings, as relative paths that count at any depth.
    pub settings: Vec<PathBuf>,
    /// Those of the protected paths that are checked. The others cannot be written at all.
    #[serde(with = "os_text")]
    pub paths: Vec<PathBuf>,
    /// Those that cannot be removed either: they belong to the workspace's own repository.
    #[serde(with = "os_text")]
    pub kept: Vec<PathBuf>,
    /// The git directories of worktrees that the run cannot write. Git may work in them, but not
    /// empty them.
    #[serde(with = "os_text")]
    pub held: Vec<PathBuf>,
    /// The workspace is only a part of its checkout.
    pub is_partial: bool,
    /// Nothing at or beneath these is checked for its name alone.
    #[serde(with = "os_text")]
    pub lifted: Vec<PathBuf>,
    /// The user's own git templates, whose hooks a new repository may have.
    #[serde(with = "os_text", skip_serializing_if = "Vec::is_empty")]
    pub templates: Vec<PathBuf>,
    /// The protected settings of which a [`Draft`] is kept when the CLI tries to save them.
    #[serde(with = "os_text", skip_serializing_if = "Vec::is_empty")]
    pub drafted: Vec<PathBuf>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub saved: Option<Saved>,
    /// The repository that a job has to itself, in which the user's branches and tags stay as they are.
    #[serde(with = "os_text", skip_serializing_if = "Option::is_none")]
    pub own_repository: Option<PathBuf>,
}

/// A frozen JSON file of settings, alone in its directory, in which only some words may change.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Saved {
    #[serde(with = "os_text")]
    pub path: PathBuf,
    /// Dotted paths, in which `*` stands for every key.
    pub keys: Vec<String>,
}

impl Saved {
    pub fn dir(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }
}

/// Settings that the CLI was not allowed to save.
#[derive(Serialize, Deserialize)]
pub struct Draft {
    #[serde(with = "os_text")]
    pub path: PathBuf,
    pub settings: serde_json::Map<String, serde_json::Value>,
}

/// Why a path is checked.
#[derive(Clone, Debug, PartialEq)]
pub enum Role {
    /// `config` or `config.worktree` in a git directory.
    Config,
    /// `hooks` in a git directory, and all in it but the samples. Remotes in files count as hooks do.
    Hook,
    /// `.git`, which is a git directory or a file that points to one.
    DotGit,
    /// The file by which a worktree's git directory points to the repository's.
    CommonDir,
    /// The one by which it points back to the worktree.
    BackPointer,
    /// Part of `rule`, which configures whatever is started in the directory `holder`.
    Settings { holder: PathBuf, rule: PathBuf },
    /// A git config names it as something to run, or a checked link leads to it.
    Named,
}

impl Role {
    /// Whether git checks it out, as opposed to keeping its own state in it.
    pub fn is_tracked(&self) -> bool {
        matches!(self, Self::Settings { .. } | Self::Named)
    }
}

/// The file system as it is, or as it will be after one change.
#[derive(Default)]
pub struct View<'a> {
    /// A name that is about to be made, and the name of what moves there, if anything does.
    change: Option<(&'a Path, Option<&'a Path>)>,
    git_dirs: RefCell<HashMap<PathBuf, bool>>,
}

impl<'a> View<'a> {
    pub fn after_making(path: &'a Path) -> Self {
        Self { change: Some((path, None)), ..Self::default() }
    }

    pub fn after_moving(from: &'a Path, to: &'a Path) -> Self {
        Self { change: Some((to, Some(from))), ..Self::default() }
    }

    /// Where that which will be at `path` is now.
    pub fn source_of(&self, path: &Path) -> PathBuf {
        match self.change {
            Some((to, Some(from))) => match path.strip_prefix(to) {
                Ok(inner) => from.iter().chain(inner).collect(),
                Err(_) => path.to_owned(),
            },
            _ => path.to_owned(),
        }
    }

    /// What cannot be looked up may be there, since the agent can close a directory that it has open.
    fn has(&self, path: &Path) -> bool {
        let is_new = |(new, _): (&Path, _)| new.as_os_str().eq_ignore_ascii_case(path);
        self.change.is_some_and(is_new)
            || !matches!(
                open_exactly(&self.source_of(path), OFlag::O_NOFOLLOW),
                Err(Errno::ENOENT | Errno::ENOTDIR | Errno::ELOOP)
            )
    }

    pub fn is_git_dir(&self, dir: &Path) -> bool {
        if let Some(&known) = self.git_dirs.borrow().get(dir) {
            return known;
        }
        let is_git_dir = is_named(dir, ".git") || has_git_markers(|name| self.has(&dir.join(name)));
        self.git_dirs.borrow_mut().insert(dir.to_owned(), is_git_dir);
        is_git_dir
    }
}

/// Whether git takes a directory that `has` these of the [`MARKERS`] for a repository.
pub fn has_git_markers(has: impl Fn(&str) -> bool) -> bool {
    has("objects") && has("refs") && (has("HEAD") || has("worktrees"))
        || has("commondir") && has("HEAD")
}

/// On some file systems `.GIT` is `.git`.
pub fn is_named(path: &Path, name: &str) -> bool {
    path.file_name().is_some_and(|own| own.eq_ignore_ascii_case(name))
}

impl Checks {
    /// The paths that the keeper has to ask about. It asks about every link and moved directory too.
    pub fn watched(&self) -> Watched {
        let index = if self.is_partial { Some(&"index") } else { None };
        let saved_dir = self.saved.iter().map(|saved| saved.dir().to_owned());
        let refs = |git_dir: &PathBuf| ["refs/heads", "refs/tags"].map(|name| git_dir.join(name));
        let others = saved_dir.chain(self.own_repository.iter().flat_map(refs));
        Watched {
            names: MARKERS.iter().chain(&GIT_FILES).chain(index).map(|&name| name.into()).collect(),
            trees: self.settings.iter().cloned().chain(GIT_TREES.map(Into::into)).collect(),
            paths: self.paths.iter().chain(&self.held).cloned().chain(others).collect(),
            landmark: Some(".git".into()),
        }
    }

    pub fn lifts(&self, path: &Path) -> bool {
        self.lifted.iter().any(|lifted| covers(lifted, path))
    }

    /// Lock files come and go whenever git packs refs or expires logs.
    pub fn holds(&self, path: &Path) -> bool {
        self.held.iter().any(|held| covers(held, path))
            && path.extension().is_none_or(|extension| extension != "lock")
            && !self.lifts(path)
    }

    pub fn keeps(&self, path: &Path) -> bool {
        self.kept.iter().any(|kept| covers_in_any_case(kept, path))
    }
}

/// Gives the paths of one run their roles.
#[derive(Clone, Copy)]
pub struct Roles<'a> {
    pub contract: &'a Contract,
    pub workspace: &'a Path,
}

impl Roles<'_> {
    pub fn of(&self, path: &Path, view: &View) -> Option<Role> {
        let listed = &self.contract.checks.paths;
        let is_listed = listed.iter().any(|listed| covers_in_any_case(listed, path));
        if !is_listed && self.is_exempt(path) {
            return None;
        }
        if let Some(role) = git_role(path, view) {
            // Git runs a sample only if a config names it.
            let is_sample = path.extension().is_some_and(|it| it == "sample")
                && path.parent().is_some_and(|dir| is_named(dir, "hooks"))
                && path.ancestors().nth(2).is_some_and(|dir| view.is_git_dir(dir));
            let is_free = is_sample && !listed.iter().any(|it| it == path);
            return if is_free { None } else { Some(role) };
        }
        let settings = self.find_settings(path, covers_in_any_case);
        settings.or(if is_listed { Some(Role::Named) } else { None })
    }

    /// The role of a link at `path`. One on the way to a checked path would choose what that holds.
    pub fn of_link(&self, path: &Path, view: &View) -> Option<Role> {
        if let Some(role) = self.of(path, view) {
            return Some(role);
        }
        if self.contract.checks.paths.iter().any(|listed| covers_in_any_case(path, listed)) {
            return Some(Role::Named);
        }
        if self.is_exempt(path) {
            return None;
        }
        self.find_settings(path, |settings, tail| covers_in_any_case(tail, settings))
    }

    /// Whether `path` is among git's own files, where git would write through a link.
    pub fn is_in_git_dir(&self, path: &Path, view: &View) -> bool {
        let top = self.top_of(path);
        let mut dirs = path.ancestors().skip(1).take_while(|dir| covers(top, dir));
        !self.is_exempt(path) && dirs.any(|dir| view.is_git_dir(dir))
    }

    /// Whether `path` lies in the private HOME, TMPDIR or the cache, or under a name that the run
    /// could have in /tmp. Git is free there.
    pub fn is_own(&self, path: &Path) -> bool {
        self.contract.grants.iter().any(|it| it.kind == GrantKind::Own && it.covers(path))
            || self.contract.shared_entry_of(path).is_some()
    }

    fn is_exempt(&self, path: &Path) -> bool {
        self.is_own(path) || self.contract.checks.lifts(path)
    }

    /// The workspace, or the widest grant around a path outside it. The names above that do not count.
    fn top_of<'a>(&'a self, path: &'a Path) -> &'a Path {
        if covers(self.workspace, path) {
            return self.workspace;
        }
        let around = self.contract.grants.iter().filter(|it| it.writes() && it.covers(path));
        around.map(|grant| grant.path.as_path()).min().unwrap_or(path)
    }

    /// `matches` is given a relative path of settings, and an end of `path`.
    fn find_settings(&self, path: &Path, matches: impl Fn(&Path, &Path) -> bool) -> Option<Role> {
        let mut holder = self.top_of(path).to_owned();
        let mut rest = path.strip_prefix(&holder).ok()?.iter();
        loop {
            let tail = rest.as_path();
            let name = rest.next()?;
            let all = &self.contract.checks.settings;
            if let Some(settings) = all.iter().find(|settings| matches(settings, tail)) {
                return Some(Role::Settings { rule: holder.join(settings), holder });
            }
            if KNOWN.dependencies.iter().any(|dependencies| name == dependencies.as_str()) {
                return None;
            }
            holder.push(name);
        }
    }
}

fn git_role(path: &Path, view: &View) -> Option<Role> {
    let is_in_git_dir = |path: &Path| path.parent().is_some_and(|dir| view.is_git_dir(dir));
    let holds_remotes = |dir: &Path| GIT_TREES[1..].iter().any(|tree| dir.ends_with(tree));
    if path
        .ancestors()
        .any(|dir| is_named(dir, "hooks") && is_in_git_dir(dir) || holds_remotes(dir))
    {
        return Some(Role::Hook);
    }
    let role = match path.file_name()?.as_encoded_bytes().to_ascii_lowercase().as_slice() {
        b".git" => return Some(Role::DotGit),
        b"config" | b"config.worktree" => Role::Config,
        b"commondir" => Role::CommonDir,
        b"gitdir" => Role::BackPointer,
        _ => return None,
    };
    if is_in_git_dir(path) { Some(role) } else { None }
}
