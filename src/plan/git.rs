//! The repository that exists at launch: what of it is protected, and the git directories
//! outside the workspace that a linked worktree or a submodule needs. git itself is never run.

use std::fs;
use std::path::{Path, PathBuf};

use super::protect_by_default;
use crate::contract::git_config::{self, read_text};
use crate::contract::path::{Base, covers, resolve};
use crate::contract::{Access, Contract, Grant, Source};

/// What makes git run a program, and the files that redirect those.
const SENSITIVE: [&str; 5] = ["hooks", "config", "config.worktree", "commondir", "gitdir"];
/// What a commit writes in the directory that worktrees share.
const SHARED: [&str; 4] = ["objects", "refs", "logs", "reftable"];
const MAX_DEPTH: usize = 16;

/// `brokered` says whether protections inside a grant will hold.
pub fn add(contract: &mut Contract, base: Base, brokered: bool) {
    let dot_git = base.workspace.join(".git");
    let Ok(found) = dot_git.symlink_metadata() else { return };
    let access = contract.grant_for(base.workspace).map(|grant| grant.access);
    let mut git = Git { contract, base };
    if found.is_dir() {
        return git.protect_repository(&dot_git, 0);
    }
    git.protect(&dot_git);
    let Some(own) =
        pointee(&dot_git, "gitdir:").or_else(|| real(&dot_git).filter(|dir| dir.is_dir()))
    else {
        return;
    };
    let common = common_dir(&own, &dot_git);
    let repository = common.as_ref().unwrap_or(&own);
    let points_back =
        common.is_some() || checkout_of(&own).is_some_and(|dir| dir == base.workspace);
    if points_back || covers(base.workspace, repository) {
        git.protect_repository(repository, 0);
    }
    // The agent can write any pointer, but not the one that points back from outside.
    let Some(access) = access.filter(|_| points_back && !covers(base.workspace, repository)) else {
        return;
    };
    let mut writable = vec![if brokered { repository.clone() } else { own.clone() }];
    if let Some(common) = &common {
        // These two are the main checkout's.
        ["HEAD", "index"].iter().for_each(|name| git.protect(&common.join(name)));
        writable.extend(
            SHARED.iter().map(|name| common.join(name)).filter(|dir| !brokered && dir.is_dir()),
        );
    }
    contract.grants.push(Grant::new(repository, Access::Read, Source::Git));
    let writable = writable.into_iter().filter(|_| access == Access::Write);
    contract.grants.extend(writable.map(|dir| Grant::new(dir, Access::Write, Source::Git)));
}

fn real(path: &Path) -> Option<PathBuf> {
    resolve(path).ok().map(|found| found.real)
}

/// The path that a one-line file holds after `prefix`.
fn pointee(file: &Path, prefix: &str) -> Option<PathBuf> {
    real(&file.parent()?.join(read_text(file)?.strip_prefix(prefix)?.trim()))
}

/// The repository that `own` is a worktree's directory of, if it names `dot_git` in turn.
fn common_dir(own: &Path, dot_git: &Path) -> Option<PathBuf> {
    let common = pointee(&own.join("commondir"), "")?;
    let is_listed = own.parent() == Some(&common.join("worktrees"));
    (is_listed && pointee(&own.join("gitdir"), "")? == dot_git).then_some(common)
}

fn setting(git_dir: &Path, section: &str, key: &str) -> Vec<String> {
    let entries = ["config", "config.worktree"]
        .into_iter()
        .flat_map(|name| git_config::read(&git_dir.join(name)));
    entries
        .filter(|entry| entry.section == section && entry.key == key)
        .map(|entry| entry.value)
        .collect()
}

/// A submodule's checkout.
fn checkout_of(git_dir: &Path) -> Option<PathBuf> {
    real(&git_dir.join(setting(git_dir, "core", "worktree").pop()?))
}

fn subdirectories(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .map(|entry| entry.path())
}

struct Git<'a> {
    contract: &'a mut Contract,
    base: Base<'a>,
}

impl Git<'_> {
    fn protect(&mut self, path: &Path) {
        protect_by_default(self.contract, self.base, path);
    }

    fn protect_repository(&mut self, git_dir: &Path, depth: usize) {
        SENSITIVE.iter().for_each(|name| self.protect(&git_dir.join(name)));
        let checkout =
            checkout_of(git_dir).inspect(|checkout| self.protect(&checkout.join(".git")));
        let checkout = checkout.unwrap_or(self.base.workspace.to_owned());
        for hooks in setting(git_dir, "core", "hookspath") {
            let hooks = Base { workspace: &checkout, ..self.base }.absolute(hooks.as_ref());
            // Husky's hooks directory is `_`, and its scripts lie beside that.
            let hooks = hooks.parent().filter(|_| hooks.ends_with("_")).unwrap_or(&hooks);
            if !covers(hooks, &checkout) {
                self.protect(hooks);
            }
        }
        for included in ["include", "includeif"]
            .into_iter()
            .flat_map(|section| setting(git_dir, section, "path"))
        {
            self.protect(&Base { workspace: git_dir, ..self.base }.absolute(included.as_ref()));
        }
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
                self.protect_repository(&inner, depth);
            } else {
                self.protect_modules(&inner, depth + 1);
            }
        }
    }
}
