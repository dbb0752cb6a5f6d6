//! Opening a checked file for writing, and what it may then hold.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;

use nix::errno::Errno;
use stockade_keeper::protocol::Verdict;

use super::files::{self, MAX_CONTENT};
use super::tracked::Match;
use super::{Checker, Judged, Program, Stop, config, pointers, refuse};
use crate::contract::checked::{Role, View, is_named};
use crate::plan::git;

/// Programs that write a file in parts do so in multiples of this.
const BLOCK: usize = 512;
/// Nothing says when a file is closed, so past this many those of earlier writers are forgotten.
const MAX_STAGED: usize = 64;
pub const NO_HOOKS: &str = "a run may add only samples to a repository's hooks";

pub struct Staged {
    written: Vec<u8>,
    /// What a refusal puts back. `None` if nothing was there.
    before: Option<Vec<u8>>,
    /// Staged files are forgotten in this order.
    number: usize,
}

impl Checker {
    pub(super) fn create(&mut self, program: Program, path: &Path) -> Judged<Verdict> {
        let view = View::after_making(path);
        self.check_new_git_dir(path, &view)?;
        let before = match self.roles().of(path, &view) {
            None => return Ok(Verdict::Allow),
            Some(Role::Hook) => return refuse(path, NO_HOOKS),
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
                self.configs.insert(path.to_owned(), config::Memory::of_new_config());
                None
            }
            Some(_) => None,
        };
        Ok(self.stage(path, before))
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
        Ok(self.stage(path, Some(files::read(path)?)))
    }

    fn stage(&mut self, path: &Path, before: Option<Vec<u8>>) -> Verdict {
        let number = self.staged.values().map(|staged| staged.number + 1).max().unwrap_or(0);
        self.staged.retain(|_, staged| staged.number + MAX_STAGED > number);
        self.staged.insert(path.to_owned(), Staged { written: Vec::new(), before, number });
        Verdict::Stage
    }

    /// Nothing says which write is the last, so the file gets each state that it may hold.
    pub(super) fn write(&mut self, path: &Path, role: &Role, bytes: &[u8]) -> Judged {
        let mut staged = self.staged.remove(path).ok_or(Errno::EBADF)?;
        staged.written.extend(bytes);
        let content = &staged.written;
        let judged = match role {
            _ if content.len() > MAX_CONTENT => refuse(path, "it is too large to be checked"),
            role if role.is_tracked() => self.check_version(path, false, content),
            role => match self.check_git_file(path, role, content, &View::default()) {
                Err(Stop::Refused { .. }) if content.len() % BLOCK == 0 => Ok(Match::Start),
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
        if now.as_deref() == Some(content) {
            return Ok(());
        }
        let checked = match role {
            Role::Config => return self.check_config(path, now, content),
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

    fn check_config(&mut self, path: &Path, before: Option<Vec<u8>>, after: &[u8]) -> Judged {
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
        let memory = change.judge(&memory).or_else(|why| refuse(path, why))?;
        self.configs.insert(path.to_owned(), memory);
        Ok(())
    }

    /// Pointers say nothing that the list of changes does not.
    pub(super) fn note_written(&mut self, path: &Path, role: &Role) {
        if role.is_tracked() {
            self.log.written(path, None);
        } else if *role == Role::Config {
            self.log.written(path, self.configs.get(path).map(|memory| &memory.remotes));
        }
    }
}
