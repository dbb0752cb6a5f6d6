//! The repository that exists at launch: what of it is protected, and the git directories
//! outside the workspace that a linked worktree or a submodule needs. git itself is never run.

use std::collections::{BTreeSet, VecDeque};
use std::path::{Path, PathBuf};

use super::host::Host;
use super::protections::protect_by_default;
use crate::contract::git_config;
use crate::contract::path::{Base, covers, resolve};
use crate::contract::{Access, Contract, Grant, Source};
use crate::files::dir;
use crate::input::read_regular;

/// What makes git run a program, and the files that redirect those.
const SENSITIVE: [&str; 5] = ["hooks", "config", "config.worktree", "commondir", "gitdir"];
/// What commits, branches and fetches write in the directory that worktrees share. The rest of
/// it belongs to the other checkouts, which may even lie inside it.
const SHARED: [&str; 11] = [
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
/// Of files, for one repository. An agent can make configs that include one another without end.
const MAX_INCLUDED: usize = 256;

/// `brokered` says whether single files can be granted.
pub fn add(contract: &mut Contract, workspace: &Path, host: &Host, brokered: bool) {
    let access = contract.grant_for(workspace).map(|grant| grant.access);
    let writable =
        contract.grants.iter().filter(|grant| grant.writes()).map(|grant| grant.path.as_path());
    let above =
        workspace.ancestors().filter(|dir| contract.grant_for(dir).is_some_and(Grant::writes));
    // A repository's hooks may lie in a subdirectory that is the workspace.
    let around = workspace.ancestors().filter(|dir| dir.join(".git").exists());
    let checkouts: BTreeSet<PathBuf> =
        writable.chain(above).chain(around).chain([workspace]).map(Path::to_owned).collect();
    let mut git = Git { contract, base: host.base(workspace), host };
    for checkout in checkouts {
        let dot_git = checkout.join(".git");
        if dot_git.symlink_metadata().is_ok_and(|found| !found.is_dir()) {
            git.protect(&dot_git);
        }
        let named =
            pointee(&dot_git, "gitdir:").or_else(|| real(&dot_git)).filter(|dir| dir.is_dir());
        let Some(own) = named else { continue };
        let common = common_dir(&own, &dot_git);
        git.protect_repository(common.as_ref().unwrap_or(&own), &checkout, 0);
        // The agent can write any pointer inside the workspace, and none that points back from outside.
        let is_outside = !covers(workspace, &own) && !covers(&own, workspace);
        let Some(access) = access.filter(|_| checkout == workspace && is_outside) else { continue };
        let mut parts = vec![own.clone()];
        let repository = match common {
            Some(common) => {
                let shared = SHARED.iter().map(|name| common.join(name));
                parts.extend(shared.filter(|path| {
                    real(path).as_ref() == Some(path) && (brokered || path.is_dir())
                }));
                common
            }
            None if is_submodule_of(&own, workspace) => own,
            None => continue,
        };
        git.contract.grants.push(Grant::new(repository, Access::Read, Source::Git));
        let parts = parts
            .into_iter()
            .filter(|path| access == Access::Write && !covers(path, &host.state_dir));
        git.contract.grants.extend(parts.map(|path| Grant::new(path, Access::Write, Source::Git)));
    }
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
    let entries = git_config::read(&git_dir.join("config"));
    let worktree =
        entries.iter().rfind(|entry| entry.section == "core" && entry.key == "worktree")?;
    real(&git_dir.join(&worktree.value))
}

fn subdirectories(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    dir::entries(dir)
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .map(|entry| entry.path())
}

struct Git<'a> {
    contract: &'a mut Contract,
    base: Base<'a>,
    host: &'a Host,
}

impl Git<'_> {
    fn protect(&mut self, path: &Path) {
        protect_by_default(self.contract, self.base, path);
    }

    /// Protects the files that these configs include, and the hooks that any of them names.
    fn protect_named_in(&mut self, mut configs: VecDeque<PathBuf>, checkout: &Path) {
        let mut known = BTreeSet::new();
        while let Some(config) = configs.pop_front() {
            for entry in git_config::read(&config) {
                let from = |dir| self.host.base(dir).absolute(entry.value.as_ref());
                match (entry.section.as_str(), entry.key.as_str()) {
                    ("core", "hookspath") => self.protect_hooks(&from(checkout), checkout),
                    ("include" | "includeif", "path") => {
                        let included = from(config.parent().unwrap_or(&config));
                        let is_new = known.len() < MAX_INCLUDED && known.insert(included.clone());
                        if is_new && !included.is_dir() && included != Path::new("/dev/null") {
                            self.protect(&included);
                            configs.push_back(included);
                        }
                    }
                    _ => {}
                }
            }
        }
    }

    fn protect_hooks(&mut self, hooks: &Path, checkout: &Path) {
        // Husky's hooks directory is `_`, and its scripts lie beside that.
        let hooks = hooks.parent().filter(|_| hooks.ends_with("_")).unwrap_or(hooks);
        if hooks != Path::new("/dev/null") && real(hooks).is_some_and(|it| !covers(&it, checkout)) {
            self.protect(hooks);
        }
    }

    fn protect_repository(&mut self, git_dir: &Path, checkout: &Path, depth: usize) {
        SENSITIVE.iter().for_each(|name| self.protect(&git_dir.join(name)));
        let named = (depth > 0).then(|| checkout_of(git_dir)).flatten();
        named.iter().for_each(|named| self.protect(&named.join(".git")));
        let checkout = named.as_deref().unwrap_or(checkout);
        let own = ["config", "config.worktree"].map(|name| git_dir.join(name));
        self.protect_named_in(self.host.git_configs().into_iter().chain(own).collect(), checkout);
        for worktree in subdirectories(&git_dir.join("worktrees")) {
            SENSITIVE.iter().for_each(|name| self.protect(&worktree.join(name)));
            pointee(&worktree.join("gitdir"), "").inspect(|pointer| self.protect(pointer));
            self.protect_modules(&worktree.join("modules"), depth + 1);
        }
        self.protect_modules(&git_dir.join("modules"), depth + 1);
    }

    /// A submodule's name may hold slashes, so its git directory lies at any depth.
    fn protect_modules(&mut self, dir: &Path, depth: usize) {
        for inner in subdirectories(dir).filter(|_| depth < MAX_DEPTH) {
            if inner.join("HEAD").exists() || inner.join("config").is_file() {
                self.protect_repository(&inner, &inner, depth);
            } else {
                self.protect_modules(&inner, depth + 1);
            }
        }
    }
}
