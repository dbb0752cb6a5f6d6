//! Opening a checked file for writing, and what it may then hold.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;

use nix::errno::Errno;
use stockade_keeper::protocol::Verdict;

use super::files::{self, MAX_CONTENT};
use super::tracked::{Match, NO_SUCH_VERSION};
use super::{Checker, Judged, Program, Stop, config, lfs, pointers, refuse};
use crate::contract::checked::{Role, View, is_named};
use crate::contract::git_config;
use crate::plan::git;
use crate::plan::git::accepted::{self, Mark};

/// Git writes a large file in parts of this size, and other programs in multiples of the next.
const GITS_BLOCK: usize = 16 << 10;
const BLOCK: usize = 512;
const MAX_CONFIGS: usize = 10_000;
const MAX_NEW_URLS: usize = 10_000;
/// Nothing says when a file is closed, so past this many those of earlier writers are forgotten.
const MAX_STAGED: usize = 64;
pub const NO_HOOKS: &str =
    "a run may add no hook but Git LFS's and your template's, and no remote outside the config";

pub struct Staged {
    written: Vec<u8>,
    /// What a refusal puts back. `None` if nothing was there.
    before: Option<Vec<u8>>,
    block: usize,
    /// Staged files are forgotten in this order.
    number: usize,
}

impl Staged {
    pub fn is_new(&self) -> bool {
        self.before.is_none()
    }
}

impl Checker {
    pub(super) fn create(&mut self, program: Program, path: &Path) -> Judged<Verdict> {
        let view = View::after_making(path);
        self.check_new_git_dir(path, &view)?;
        let before = match self.roles().of(path, &view) {
            None => return Ok(Verdict::Allow),
            Some(Role::Hook)
                if !lfs::has_hook_named(path)
                    && !self.is_in_template(path, &view)
                    && self.earlier.latest(path).is_none() =>
            {
                return refuse(path, NO_HOOKS);
            }
            // `mv` and `tar` may bring back what was there.
            Some(role)
                if role.is_tracked()
                    && program == Program::Other
                    && self.earlier.latest(path).is_some() =>
            {
                None
            }
            Some(role) if role.is_tracked() => {
                if self.may_write_freely(program, path, &role)? {
                    return Ok(Verdict::Allow);
                }
                self.earlier.latest(path)
            }
            Some(_) if program == Program::Shell => return refuse(path, "only git may write it"),
            Some(Role::CommonDir) => {
                pointers::check_common_dir(path, b"").or_else(|why| refuse(path, why))?;
                None
            }
            Some(Role::Config) => {
                self.remember_config(path, config::Memory::of_new_config())?;
                None
            }
            Some(_) => None,
        };
        Ok(self.stage(program, path, before))
    }

    pub(super) fn open(
        &mut self,
        program: Program,
        path: &Path,
        role: &Role,
        empties: bool,
    ) -> Judged<Verdict> {
        if *role == Role::Hook {
            return refuse(path, NO_HOOKS);
        }
        if role.is_tracked() && self.may_write_freely(program, path, role)? {
            return Ok(Verdict::Allow);
        }
        if !empties || program != Program::Git {
            return refuse(path, "only git may write it");
        }
        if role.is_tracked() {
            self.earlier.remember(path)?;
        }
        Ok(self.stage(program, path, Some(files::read(path)?)))
    }

    fn stage(&mut self, program: Program, path: &Path, before: Option<Vec<u8>>) -> Verdict {
        let number = self.staged.values().map(|staged| staged.number + 1).max().unwrap_or(0);
        self.staged.retain(|_, staged| staged.number + MAX_STAGED > number);
        let block = if program == Program::Git { GITS_BLOCK } else { BLOCK };
        self.staged.insert(path.to_owned(), Staged { written: Vec::new(), before, block, number });
        Verdict::Stage
    }

    /// Nothing says which write is the last, so the file gets each state that it may hold.
    pub(super) fn write(&mut self, path: &Path, role: &Role, bytes: &[u8]) -> Judged {
        let mut staged = self.staged.remove(path).ok_or(Errno::EBADF)?;
        staged.written.extend(bytes);
        let content = &staged.written;
        let may_go_on = content.len() % staged.block == 0;
        let judged = match role {
            _ if content.len() > MAX_CONTENT => refuse(path, "it is too large to be checked"),
            role if role.is_tracked() => match self.check_version(path, false, content) {
                Ok(Match::Start) if !may_go_on => refuse(path, NO_SUCH_VERSION),
                judged => judged,
            },
            Role::Hook if self.starts_template_hook(path, content) => Ok(Match::Start),
            role => match self.check_git_file(path, role, content, &View::default()) {
                Err(Stop::Refused { .. }) if may_go_on => Ok(Match::Start),
                judged => judged.map(|()| Match::Whole),
            },
        };
        match (judged, &staged.before) {
            (Ok(Match::Start), _) => {}
            (Ok(Match::Whole), _) => {
                files::overwrite(path, content)?;
                self.note_written(path, role);
            }
            (Err(stop), Some(before)) => {
                files::overwrite(path, before)?;
                return Err(stop);
            }
            (Err(stop), None) => {
                files::remove(path)?;
                return Err(stop);
            }
        }
        self.staged.insert(path.to_owned(), staged);
        Ok(())
    }

    /// Whether one of git's own files may hold `content`, in place of what is at `path` now.
    pub(super) fn check_git_file(
        &mut self,
        path: &Path,
        role: &Role,
        content: &[u8],
        view: &View,
    ) -> Judged {
        // Until its directory is a git directory, what is there has not been judged.
        let is_judged = self.roles().of(path, &View::default()).as_ref() == Some(role);
        let now = match files::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            now if is_judged => Some(now?),
            _ => None,
        };
        let is_put_back = matches!(role, Role::Config | Role::Hook)
            && now.as_ref().is_none_or(Vec::is_empty)
            && self.earlier.latest(path).as_deref() == Some(content);
        if now.as_deref() == Some(content) || is_put_back {
            return Ok(());
        }
        let checked = match role {
            Role::Config => return self.check_config(path, now, content, view),
            Role::Hook if now.as_ref().is_none_or(Vec::is_empty) && lfs::is_hook(path, content) => {
                Ok(())
            }
            Role::Hook if self.is_template_hook(path, content, view) => Ok(()),
            _ if now.is_some() && self.contract.checks.keeps(path) => {
                Err("the workspace's own repository needs it")
            }
            Role::DotGit => match pointers::git_dir(self.roles(), path, content) {
                Ok(git_dir) => return self.check_new_checkout(path, &git_dir, view),
                Err(why) => Err(why),
            },
            Role::CommonDir => pointers::check_common_dir(path, content),
            Role::BackPointer => pointers::check_back_pointer(self.roles(), path, content),
            Role::Hook | Role::Settings { .. } | Role::Named => Err(NO_HOOKS),
        };
        checked.or_else(|why| refuse(path, why))
    }

    fn check_config(
        &mut self,
        path: &Path,
        before: Option<Vec<u8>>,
        after: &[u8],
        view: &View,
    ) -> Judged {
        let memory = match before {
            None => config::Memory::of_new_config(),
            Some(_) => self.configs.get(path).cloned().unwrap_or_default(),
        };
        let (mut other_remotes, mut history) = (BTreeSet::new(), None);
        if !memory.is_new && is_named(path, "config") {
            other_remotes = config::remotes_in(&git::settings_beside(path, &self.host));
            history = Some(&*self.checkouts.history_of(path.parent().unwrap_or(path)));
        }
        let change = config::Change {
            roles: crate::contract::checked::Roles {
                contract: &self.contract,
                workspace: &self.workspace,
            },
            path,
            before: before.as_deref().unwrap_or_default(),
            after,
            other_remotes,
            is_old_branch: &|name| history.is_some_and(|it| it.may_have_had_branch(name)),
        };
        let (memory, checkouts) = change.judge(&memory).or_else(|why| refuse(path, why))?;
        for checkout in checkouts {
            self.check_new_checkout(&checkout.join(".git"), path.parent().unwrap_or(path), view)?;
        }
        self.note_new_urls(path, before.as_deref().unwrap_or_default(), after)?;
        self.remember_config(path, memory)
    }

    /// Before the write is made, so that no later launch can take such a URL for the user's own.
    fn note_new_urls(&mut self, path: &Path, before: &[u8], after: &[u8]) -> Judged {
        let urls = |bytes| {
            let settings = git_config::parse(&String::from_utf8_lossy(bytes)).into_iter();
            settings.filter(accepted::is_url)
        };
        let known: BTreeSet<_> = urls(before).map(|it| (it.full_name(), it.value)).collect();
        let state_dir = &self.host.state_dir;
        let own = accepted::repository_at(&self.workspace).unwrap_or_default();
        for url in urls(after).filter(|it| !known.contains(&(it.full_name(), it.value.clone()))) {
            let mark = Mark::added(&url);
            if Mark::accepted(&own, &url).exists(state_dir) || mark.exists(state_dir) {
                continue;
            }
            self.new_urls += 1;
            if self.new_urls > MAX_NEW_URLS {
                return refuse(path, format!("a run may add {MAX_NEW_URLS} remotes"));
            }
            mark.make(state_dir)?;
        }
        Ok(())
    }

    fn remember_config(&mut self, path: &Path, memory: config::Memory) -> Judged {
        if self.configs.len() >= MAX_CONFIGS && !self.configs.contains_key(path) {
            return refuse(path, format!("a run may change {MAX_CONFIGS} git configs"));
        }
        self.configs.insert(path.to_owned(), memory);
        Ok(())
    }

    /// Pointers say nothing that the list of changes does not.
    pub(super) fn note_written(&mut self, path: &Path, role: &Role) {
        if role.is_tracked() || *role == Role::Hook {
            self.log.written(path, None);
        } else if *role == Role::Config {
            self.log.written(path, self.configs.get(path).map(|memory| &memory.remotes));
        }
    }
}
