//! The repository that exists at launch: what of it is protected, and the git directories
//! outside the workspace that it needs. git itself is never run.

pub mod accepted;
pub mod around;
mod configs;
pub mod objects;
pub mod outside;
pub mod own;
mod programs;
pub mod rebase;
pub mod refs;
pub mod reftable;
mod screen;
pub mod scripts;
pub mod shell;
pub mod store;
pub mod user;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use tracing::debug;

use self::configs::{Configs, Paths};
use self::own::OwnRepository;
use self::programs::{HOOKS, Kind, Runnable};
use self::scripts::Scripts;
use super::host::Host;
use super::protections::{self, protect_by_default};
use super::trust::Trust;
use crate::contract::git_config::{self, Setting};
use crate::contract::path::{covers, resolve};
use crate::contract::{Access, Contract, Grant, Source};
use crate::files::dir;
use crate::input::read_regular;

/// What makes git run a program, and the files that redirect those.
const SENSITIVE: [&str; 5] = ["hooks", "config", "config.worktree", "commondir", "gitdir"];
/// What commits, branches and fetches write in the directory that worktrees share. The rest of
/// it belongs to the other checkouts, which may even lie inside it.
const SHARED: [&str; 12] = [
    "config",
    "objects",
    "refs",
    "logs",
    "reftable",
    "lfs",
    "rr-cache",
    "packed-refs",
    "shallow",
    "gc.pid",
    "gc.log",
    "info/refs",
];
const MAX_DEPTH: usize = 16;

/// `root` is the workspace, or the checkout around it that the run may use. `brokered` says whether
/// single files can be granted, and protected.
pub fn add(contract: &mut Contract, workspace: &Path, root: &Path, host: &Host, brokered: bool) {
    if root != workspace {
        grant_around(contract, workspace, root, brokered);
    }
    let paths = Paths::new(host);
    let shared_files = paths.shared_files(workspace);
    let shared = Configs::with_variables(shared_files.iter().cloned(), &paths);
    let search = writable_search_dirs(contract, host);
    let checkouts = checkouts(contract, workspace);
    let mut git = Git { contract, workspace, host, paths, shared: &shared, search };
    for file in &shared_files {
        if git.is_exposed(file) {
            git.protect(file);
        }
    }
    // These configs apply to a repository that is made later, and may name any path.
    git.protect_named_in(&shared, workspace);
    for template in shared.runnable.iter().filter(|it| matches!(it.kind, Kind::Directory)) {
        git.contract.checks.templates.extend(git.paths.expand(&template.value, workspace));
    }

    for checkout in checkouts {
        let dot_git = checkout.join(".git");
        if dot_git.symlink_metadata().is_ok_and(|found| !found.is_dir()) {
            git.check(&dot_git);
            git.contract.checks.kept.push(dot_git.clone());
        }
        let named = pointee(&dot_git, "gitdir:").or_else(|| real(&dot_git));
        let Some(own) = named.filter(|dir| dir.is_dir()) else { continue };
        let common = common_dir(&own, &dot_git);
        git.protect_repository(common.as_ref().unwrap_or(&own), &checkout, 0);
        for git_dir in [&own].into_iter().chain(&common) {
            for path in SENSITIVE.map(|name| git_dir.join(name)) {
                git.check(&path);
                git.contract.checks.kept.push(path);
            }
        }
        if checkout == root {
            git.grant_outside(root, own, common, brokered);
        }
    }
}

fn grant_around(contract: &mut Contract, workspace: &Path, root: &Path, brokered: bool) {
    let Some(access) = contract.grant_for(workspace).map(|it| it.access) else { return };
    contract.grants.push(Grant::new(root, Access::Read, Source::Git));
    contract.checks.is_partial = true;
    let git_dir = root.join(".git");
    let is_plain = git_dir.symlink_metadata().is_ok_and(|found| found.is_dir());
    if access == Access::Write && is_plain && brokered {
        contract.grants.push(Grant::new(git_dir, Access::Write, Source::Git));
    }
}

/// What git would run or include from the files of a checkout that the run has come upon or made.
pub fn named_by(checkout: &Path, repository: &Path, run: &Contract, host: &Host) -> Vec<PathBuf> {
    named_with(checkout, repository, None, run, host)
}

/// As [`named_by`], once the repository's config has this text, if one is given.
pub fn named_with(
    checkout: &Path,
    repository: &Path,
    config: Option<&str>,
    run: &Contract,
    host: &Host,
) -> Vec<PathBuf> {
    let paths = Paths::new(host);
    let shared = Configs::with_variables(paths.shared_files(checkout), &paths);
    let search = writable_search_dirs(run, host);
    let mut found = Contract { grants: run.grants.clone(), ..Contract::default() };
    let mut git =
        Git { contract: &mut found, workspace: checkout, host, paths, shared: &shared, search };
    let own = match config {
        Some(text) => Configs::of_text(text, repository, &git.paths),
        None => Configs::of_files([repository.join("config")], &git.paths),
    };
    git.protect_named_in(&shared, checkout);
    git.protect_named_in(&own, checkout);
    git.check(&repository.join("hooks"));
    protections::add_link_targets(&mut found, host.base(checkout));
    let all = found.protected.into_iter().map(|rule| rule.path).chain(found.checks.paths);
    let is_named =
        |path: &PathBuf| *path != repository.join("hooks") && meets_write_grant(run, path);
    BTreeSet::from_iter(all.filter(is_named)).into_iter().collect()
}

/// The git directory that the worktrees of `checkout` share, if it is a checkout.
pub fn repository_of(checkout: &Path) -> Option<PathBuf> {
    let own = git_dir_of(checkout)?;
    Some(pointee(&own.join("commondir"), "").unwrap_or(own))
}

/// The git directory that has the `HEAD` and the index of `checkout`, if it is a checkout.
pub fn git_dir_of(checkout: &Path) -> Option<PathBuf> {
    let dot_git = checkout.join(".git");
    if dot_git.metadata().ok()?.is_dir() { real(&dot_git) } else { pointee(&dot_git, "gitdir:") }
}

/// The main checkout of the repository around the workspace, or else the workspace itself.
pub fn main_checkout(trust: &Trust) -> PathBuf {
    let is_checkout = |dir: &&Path| dir.join(".git").exists();
    let Some(checkout) = trust.workspace.ancestors().find(is_checkout) else {
        return trust.workspace.to_owned();
    };
    let dot_git = checkout.join(".git");
    let common = pointee(&dot_git, "gitdir:").and_then(|own| common_dir(&own, &dot_git));
    // An agent may have made a repository that points back, wherever it can write.
    match common.filter(|dir| !trust.is_writable(dir) && !covers(checkout, dir)).map(own::users) {
        Some(dir) if dir.ends_with(".git") => dir.parent().unwrap_or(&dir).to_owned(),
        Some(bare) => bare,
        None => checkout.to_owned(),
    }
}

/// The settings that git reads together with a repository's config: the user's, and what any includes.
pub fn settings_beside(config: &Path, host: &Host) -> Vec<Setting> {
    let paths = Paths::new(host);
    let shared = paths.shared_files(config.parent().unwrap_or(config));
    let included =
        Configs::of_files(shared.iter().cloned().chain([config.into()]), &paths).included;
    shared.union(&included).flat_map(|file| git_config::read(file)).collect()
}

/// Whether a config names a file to include or something to run.
pub fn names_paths(config: &Path) -> bool {
    let names_path =
        |it: &Setting| it.section.starts_with("include") || programs::in_setting(it).is_some();
    git_config::read(config).iter().any(names_path)
}

/// The directories whose repositories an agent could tamper with.
fn checkouts(contract: &Contract, workspace: &Path) -> BTreeSet<PathBuf> {
    let writable =
        contract.grants.iter().filter(|grant| grant.writes()).map(|grant| grant.path.as_path());
    let above = workspace.ancestors().filter(|dir| is_writable(contract, dir));
    // A repository's hooks may lie in a subdirectory that is the workspace.
    let around = workspace.ancestors().filter(|dir| dir.join(".git").exists());
    writable.chain(above).chain(around).chain([workspace]).map(Path::to_owned).collect()
}

fn is_writable(contract: &Contract, path: &Path) -> bool {
    contract.grant_for(path).is_some_and(Grant::writes)
}

/// Whether anything at, above or beneath `dir` is writable.
fn meets_write_grant(contract: &Contract, dir: &Path) -> bool {
    let meets = |grant: &Grant| grant.covers(dir) || covers(dir, &grant.path);
    contract.grants.iter().any(|grant| grant.writes() && meets(grant))
}

/// Protecting such a directory whole would take every write away.
fn holds_checkout(dir: &Path, checkout: &Path) -> bool {
    real(dir).is_some_and(|real| covers(&real, checkout))
}

fn writable_search_dirs(contract: &Contract, host: &Host) -> Vec<PathBuf> {
    let dirs = std::env::split_paths(host.var("PATH").unwrap_or_default());
    let is_exposed = |dir: &Path| real(dir).is_some_and(|dir| meets_write_grant(contract, &dir));
    dirs.filter(|dir| dir.is_relative() || is_exposed(dir)).collect()
}

fn is_submodule_of(git_dir: &Path, checkout: &Path) -> bool {
    let is_git_dir = |dir: &Path| dir.as_os_str().as_encoded_bytes().ends_with(b".git");
    let modules = git_dir.ancestors().skip(1).find(|dir| dir.ends_with("modules"));
    modules.is_some_and(|dir| dir.ancestors().any(is_git_dir))
        && checkout_of(git_dir).is_some_and(|dir| dir == checkout)
}

fn real(path: &Path) -> Option<PathBuf> {
    resolve(path).ok().map(|found| found.real)
}

/// The path that a one-line file holds after `prefix`.
fn pointee(file: &Path, prefix: &str) -> Option<PathBuf> {
    real(&file.parent()?.join(read_regular(file)?.strip_prefix(prefix)?.trim()))
}

/// The repository that `own` is a worktree's directory of, if it names `dot_git` in turn.
fn common_dir(own: &Path, dot_git: &Path) -> Option<PathBuf> {
    let common = pointee(&own.join("commondir"), "")?;
    let is_listed =
        own.parent() == Some(&common.join("worktrees")) && common.join("objects").is_dir();
    (is_listed && pointee(&own.join("gitdir"), "")? == dot_git).then_some(common)
}

/// A submodule's checkout.
fn checkout_of(git_dir: &Path) -> Option<PathBuf> {
    let settings = git_config::read(&git_dir.join("config"));
    let worktree = settings.iter().rfind(|it| it.section == "core" && it.key == "worktree")?;
    real(&git_dir.join(&worktree.value))
}

fn subdirectories(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    dir::entries(dir)
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .map(|entry| entry.path())
}

struct Git<'a> {
    contract: &'a mut Contract,
    workspace: &'a Path,
    host: &'a Host,
    paths: Paths<'a>,
    /// The system's and the user's configs, which apply to every repository.
    shared: &'a Configs,
    /// The entries of PATH in which an agent could change a program.
    search: Vec<PathBuf>,
}

impl Git<'_> {
    /// Grants the git directory `own` of a checkout that is a linked worktree or a submodule.
    fn grant_outside(
        &mut self,
        root: &Path,
        own: PathBuf,
        common: Option<PathBuf>,
        brokered: bool,
    ) {
        let Some(access) = self.contract.grant_for(self.workspace).map(|it| it.access) else {
            return;
        };
        // An agent may have made any pointer inside the checkout, and none that points back from outside.
        if covers(root, &own) || covers(&own, root) {
            return;
        }
        let mut parts = vec![own.clone()];
        let of_job = common.as_deref().and_then(OwnRepository::at);
        let repository = match (of_job, common) {
            (Some(job), _) => {
                parts = self.parts_of_job(&job);
                job.shared().to_owned()
            }
            (None, Some(common)) => {
                let shared = SHARED.iter().map(|name| common.join(name));
                parts.extend(shared.filter(|path| {
                    real(path).as_ref() == Some(path) && (brokered || path.is_dir())
                }));
                common
            }
            _ if is_submodule_of(&own, root) => own,
            _ => return debug!(git_dir = ?own, "not granted: it does not point back"),
        };
        self.contract.grants.push(Grant::new(repository, Access::Read, Source::Git));
        for path in parts {
            if access == Access::Write && !covers(&path, &self.host.state_dir) {
                self.contract.grants.push(Grant::new(path, Access::Write, Source::Git));
            }
        }
    }

    /// What a job may write, which is none of the user's refs or objects.
    fn parts_of_job(&mut self, job: &OwnRepository) -> Vec<PathBuf> {
        self.contract.checks.own_repository = Some(job.common());
        // A submodule's `.git` file may point only into a repository whose config is kept.
        self.contract.checks.kept.push(job.shared().join("config"));
        let parts = [job.common(), job.modules()].into_iter();
        parts.filter(|path| path.is_dir() && real(path).as_ref() == Some(path)).collect()
    }

    fn protect(&mut self, path: &Path) {
        protect_by_default(self.contract, self.host.base(self.workspace), path);
    }

    /// Leaves `path` to git, which may write there what the checks accept.
    fn check(&mut self, path: &Path) {
        protections::check(self.contract, self.host.base(self.workspace), path);
    }

    /// Most of what a config names lies outside the grants, and each rule costs the broker time.
    fn is_exposed(&self, path: &Path) -> bool {
        let Ok(resolved) = resolve(path) else { return false };
        !covers(&resolved.real, self.workspace)
            && resolved.locations().iter().any(|it| meets_write_grant(self.contract, it))
    }

    /// Protects the files that `configs` include, and what they have git run in `checkout`.
    fn protect_named_in(&mut self, configs: &Configs, checkout: &Path) {
        for file in &configs.included {
            self.protect(file);
        }
        for runnable in &configs.runnable {
            self.protect_runnable(runnable, checkout);
        }
    }

    fn protect_runnable(&mut self, Runnable { name, kind, value }: &Runnable, checkout: &Path) {
        let scripts = Scripts::new(self.host, checkout, &self.search);
        let mut named = Vec::new();
        match kind {
            Kind::Line => named = scripts.of_line(value),
            Kind::Program => named = scripts.of_program(value),
            Kind::Hooks => {
                for dir in self.paths.expand(value, checkout) {
                    debug!(path = ?dir, why = name, "protected for git");
                    self.protect_hooks(&dir, checkout);
                }
            }
            Kind::Directory => {
                for dir in self.paths.expand(value, checkout) {
                    if holds_checkout(&dir, checkout) {
                        named.extend(["hooks", "config"].map(|part| dir.join(part)));
                    } else {
                        named.push(dir);
                    }
                }
            }
        }
        for path in named {
            if self.is_exposed(&path) {
                debug!(?path, why = name, "protected for git");
                self.check(&path);
            }
        }
    }

    /// Wherever they lie, since a hook outside the grants may be a link into them.
    fn protect_hooks(&mut self, dir: &Path, checkout: &Path) {
        if dir == Path::new("/dev/null") {
            return;
        }
        if holds_checkout(dir, checkout) {
            for name in HOOKS {
                self.check(&dir.join(name));
            }
        } else if let Some(parent) = dir.parent()
            && dir.ends_with("_")
            && !holds_checkout(parent, checkout)
        {
            // Husky's hooks directory is `_`, and its scripts lie beside that.
            self.check(parent);
        } else {
            self.check(dir);
        }
    }

    /// These are checked for their names wherever they are, but what their links lead to is not.
    fn protect_sensitive(&mut self, git_dir: &Path) {
        let hooks = dir::entries(&git_dir.join("hooks")).map(|hook| hook.path());
        for path in SENSITIVE.map(|name| git_dir.join(name)).into_iter().chain(hooks) {
            if path.is_symlink() && self.is_exposed(&path) {
                self.check(&path);
            }
        }
    }

    fn protect_repository(&mut self, git_dir: &Path, checkout: &Path, depth: usize) {
        self.protect_sensitive(git_dir);
        let mut checkout = checkout.to_owned();
        if depth > 0
            && let Some(submodule) = checkout_of(git_dir)
        {
            checkout = submodule;
        }
        let files = ["config", "config.worktree"].map(|name| git_dir.join(name));
        let own = Configs::of_files(files, &self.paths);
        // The workspace has had the shared configs already.
        if checkout != self.workspace {
            self.protect_named_in(self.shared, &checkout);
        }
        self.protect_named_in(&own, &checkout);
        for worktree in subdirectories(&git_dir.join("worktrees")) {
            self.protect_worktree(&worktree, &own);
            self.protect_modules(&worktree.join("modules"), depth + 1);
        }
        self.protect_modules(&git_dir.join("modules"), depth + 1);
    }

    fn protect_worktree(&mut self, git_dir: &Path, repository: &Configs) {
        self.protect_sensitive(git_dir);
        let Some(pointer) = pointee(&git_dir.join("gitdir"), "") else { return };
        let checkout = pointer.parent().unwrap_or(&pointer);
        // `git worktree remove` goes on to remove this, even if it could not remove the worktree.
        if pointer.exists() && !meets_write_grant(self.contract, checkout) {
            self.contract.checks.held.push(git_dir.to_owned());
        }
        let own = Configs::of_files([git_dir.join("config.worktree")], &self.paths);
        self.protect_named_in(&own, checkout);
        // A relative path names another file in each worktree.
        if meets_write_grant(self.contract, checkout) {
            self.protect_named_in(self.shared, checkout);
            self.protect_named_in(repository, checkout);
        }
    }

    /// A submodule's name may hold slashes, so its git directory lies at any depth.
    fn protect_modules(&mut self, dir: &Path, depth: usize) {
        if depth >= MAX_DEPTH {
            return;
        }
        for inner in subdirectories(dir) {
            if inner.join("HEAD").exists() || inner.join("config").is_file() {
                self.protect_repository(&inner, &inner, depth);
            } else {
                self.protect_modules(&inner, depth + 1);
            }
        }
    }
}
