//! The ways other than a write by which something comes to stand under a checked name: it is moved or
//! linked there, or its directory becomes a git directory.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;

use super::cli_settings::DRAFTED;
use super::files::{self, Kind};
use super::tracked::{Match, ONLY_GIT};
use super::{Checker, HELD, Judged, Program, pointers, refuse};
use crate::contract::checked::{MARKERS, Role, View, is_named};
use crate::contract::path::{covers, resolve};
use crate::files::dir;
use crate::plan::git;

const NO_LINKS: &str = "git would follow a link in its directory";

/// Files that have been judged: where each is now, where it will be, and what it held.
type Admitted = Vec<(PathBuf, PathBuf, Role, Vec<u8>)>;

/// `root` and everything beneath it.
fn tree(root: &Path) -> impl Iterator<Item = Judged<PathBuf>> {
    let inner = dir::walk(root).map(move |inner| match inner {
        Ok(inner) => Ok(root.join(inner)),
        // A tree that cannot be listed does not move in one piece.
        Err(Errno::EACCES) => Err(Errno::EXDEV.into()),
        Err(errno) => Err(errno.into()),
    });
    [Ok(root.to_owned())].into_iter().chain(inner)
}

/// `git init` makes and removes this link, to find out whether links can be made.
fn is_trial_link(path: &Path, target: &[u8]) -> bool {
    let name = path.file_name().unwrap_or_default().as_bytes();
    let is_random = name.len() == "tXXXXXX".len() && name.starts_with(b"t");
    is_random && target == b"testing"
}

fn moved(path: &Path, from: &Path, to: &Path) -> PathBuf {
    to.iter().chain(path.strip_prefix(from).unwrap_or(Path::new(""))).collect()
}

impl Checker {
    pub(super) fn make_directory(&mut self, program: Program, path: &Path) -> Judged {
        let view = View::after_making(path);
        self.check_new_git_dir(path, &view)?;
        match self.roles().of(path, &view) {
            None | Some(Role::Hook) => Ok(()),
            Some(role) if role.is_tracked() && self.earlier.lay_in(path) => Ok(()),
            Some(Role::DotGit) => self.check_new_checkout(path, path, &view),
            Some(role) if role.is_tracked() && program == Program::Git => Ok(()),
            Some(role) if role.is_tracked() => refuse(path, ONLY_GIT),
            Some(_) => refuse(path, "git needs a file there"),
        }
    }

    pub(super) fn make_node(&mut self, path: &Path) -> Judged {
        let view = View::after_making(path);
        self.check_new_git_dir(path, &view)?;
        match self.roles().of(path, &view) {
            None => Ok(()),
            Some(_) => refuse(path, "what it would hold could not be checked"),
        }
    }

    pub(super) fn make_link(&mut self, program: Program, path: &Path, target: &[u8]) -> Judged {
        let view = View::after_making(path);
        self.check_new_git_dir(path, &view)?;
        if is_trial_link(path, target) && self.roles().of_link(path, &view).is_none() {
            return Ok(());
        }
        if program != Program::Git && self.roles().of_link(path, &view).is_some() {
            return refuse(path, ONLY_GIT);
        }
        self.check_link(path, target, &view)
    }

    /// A hard link to a symbolic link is a symbolic link.
    pub(super) fn link(&mut self, program: Program, from: &Path, to: &Path) -> Judged {
        self.visit(to.parent().unwrap_or(to))?;
        match files::kind(from)? {
            Some(Kind::Link) => self.make_link(program, to, &files::read_link(from)?),
            Some(_) => self.make_node(to),
            // It has lost the name that it was opened by, so what it is cannot be told.
            None if self.roles().of_link(to, &View::default()).is_some() => refuse(to, ONLY_GIT),
            None => self.make_node(to),
        }
    }

    pub(super) fn move_tree(&mut self, program: Program, from: &Path, to: &Path) -> Judged {
        self.visit(to.parent().unwrap_or(to))?;
        let (now, then) = (View::default(), View::after_moving(from, to));
        // The plan's rules are for these paths, and would not follow.
        if self.contract.checks.kept.iter().chain([&self.workspace]).any(|it| covers(from, it)) {
            return refuse(from, "the workspace and its repository stay where they are");
        }
        if let Some(role) = self.roles().of(to, &then) {
            // The run writes its own directories unseen. This errno makes `mv` copy instead.
            if self.roles().is_own(from) {
                return Err(Errno::EXDEV.into());
            }
            let is_lock_file = from.as_os_str() == to.with_added_extension("lock");
            if program != Program::Git && !is_lock_file && role != Role::DotGit {
                let is_drafted = self.contract.checks.drafted.iter().any(|path| path == to);
                if is_drafted && self.drafts.keep(from, to) {
                    return refuse(to, DRAFTED);
                }
                return refuse(to, "only git may write it");
            }
        }
        self.check_new_git_dir(to, &then)?;
        let mut admitted = Admitted::new();
        for old in tree(from) {
            let old = old?;
            let new = moved(&old, from, to);
            let (old_role, new_role) = (self.roles().of(&old, &now), self.roles().of(&new, &then));
            if self.contract.checks.holds(&old) {
                return refuse(&old, HELD);
            }
            if self.moves_along(from, &old_role, &old, &new_role, &new)? {
                // If it is too large to remember, it only cannot be moved back.
                let _ = self.earlier.remember(&old);
                continue;
            }
            if let Some(role) = &old_role {
                self.check_removal(program, &old, role)?;
            }
            self.admit(&old, &new, &then, &mut admitted)?;
        }
        self.staged.retain(|path, _| !covers(from, path) && !covers(to, path));
        self.seal(admitted)
    }

    /// Whether a checked file only goes along with the directory that gives it its meaning.
    fn moves_along(
        &mut self,
        from: &Path,
        old_role: &Option<Role>,
        old: &Path,
        new_role: &Option<Role>,
        new: &Path,
    ) -> Judged<bool> {
        if self.contract.checks.keeps(old) || files::kind(old)? == Some(Kind::Link) {
            return Ok(false);
        }
        let now = View::default();
        let git_dir_moves =
            || old.ancestors().take_while(|dir| covers(from, dir)).any(|dir| now.is_git_dir(dir));
        Ok(match (old_role, new_role) {
            (
                Some(Role::Settings { holder: old, .. }),
                Some(Role::Settings { holder: new, .. }),
            ) => covers(from, old) && self.checkouts.is_new(new),
            (Some(Role::Hook), Some(Role::Hook))
            | (Some(Role::BackPointer), Some(Role::BackPointer)) => git_dir_moves(),
            // A path in a config names another file once the config has moved.
            (Some(Role::Config), Some(Role::Config))
                if git_dir_moves() && !git::names_paths(old) =>
            {
                let memory = self.configs.remove(old).unwrap_or_default();
                self.configs.insert(new.to_owned(), memory);
                true
            }
            _ => false,
        })
    }

    /// Judges what is at `old` as if it were written to `new`.
    fn admit(&mut self, old: &Path, new: &Path, view: &View, admitted: &mut Admitted) -> Judged {
        let roles = self.roles();
        if roles.of_link(new, view).is_none() && !roles.is_in_git_dir(new, view) {
            return Ok(());
        }
        match (files::kind(old)?, roles.of(new, view)) {
            (Some(Kind::Link), _) => self.check_link(new, &files::read_link(old)?, view),
            (Some(Kind::Directory), Some(Role::DotGit)) => self.check_new_checkout(new, new, view),
            (None | Some(Kind::Directory), _) | (_, None) => Ok(()),
            (Some(Kind::Other), _) => refuse(new, "what it would hold could not be checked"),
            (Some(Kind::File), Some(role)) => {
                let content = files::read(old)?;
                if !role.is_tracked() {
                    self.check_git_file(new, &role, &content, view)?;
                } else if let Match::Start = self.check_version(new, false, &content)? {
                    return refuse(new, ONLY_GIT);
                }
                admitted.push((old.to_owned(), new.to_owned(), role, content));
                Ok(())
            }
        }
    }

    /// The run may have changed a file since it was read, and may have it open still.
    fn seal(&mut self, admitted: Admitted) -> Judged {
        for (old, new, role, content) in admitted {
            files::replace(&old, &content)?;
            self.note_written(&new, &role);
        }
        Ok(())
    }

    /// A new name can be the last that makes git take its directory for a repository.
    pub(super) fn check_new_git_dir(&mut self, path: &Path, view: &View) -> Judged {
        let (now, dir) = (View::default(), path.parent().unwrap_or(path));
        let is_marker = MARKERS.iter().any(|marker| is_named(path, marker));
        if !is_marker || now.is_git_dir(dir) || !view.is_git_dir(dir) || self.roles().is_own(dir) {
            return Ok(());
        }
        let mut admitted = Admitted::new();
        for inner in tree(dir) {
            let inner = inner?;
            let role = self.roles().of(&inner, view);
            let is_checked_already = match role {
                Some(_) => role == self.roles().of(&inner, &now),
                None => self.roles().is_in_git_dir(&inner, &now),
            };
            if !is_checked_already {
                self.admit(&inner, &inner, view, &mut admitted)?;
            }
        }
        self.seal(admitted)
    }

    /// The user's configs may have git run a file of any checkout, as a relative `core.hooksPath` does.
    pub(super) fn check_new_checkout(
        &mut self,
        dot_git: &Path,
        git_dir: &Path,
        view: &View,
    ) -> Judged {
        let checkout = dot_git.parent().unwrap_or(dot_git);
        // A worktree's own directory does not say so yet when its pointer is written.
        let repository = match git_dir.parent() {
            Some(dir) if is_named(dir, "worktrees") => dir.parent().unwrap_or(dir),
            _ => git_dir,
        };
        self.checkouts.add(checkout, repository.to_owned());
        self.protect(self.named_by(checkout, repository), view)
    }

    fn check_link(&mut self, path: &Path, target: &[u8], view: &View) -> Judged {
        let role = match self.roles().of_link(path, view) {
            Some(Role::Hook) if self.is_template_link(path, target, view) => return Ok(()),
            None if self.roles().is_in_git_dir(path, view) => None,
            None => return Ok(()),
            role => role.filter(Role::is_tracked),
        };
        let Some(role) = role else { return refuse(path, NO_LINKS) };
        if self.is_in_clone(path, &role) {
            return Ok(());
        }
        self.check_version(path, true, target)?;
        // What it leads to then counts as the link itself does.
        let dir = path.parent().unwrap_or(path);
        let mut way = resolve(&dir.join(OsStr::from_bytes(target)))?.locations();
        way.retain(|it| pointers::is_writable(self.roles(), it) && !covers(it, path));
        way.retain(|it| self.roles().of(it, view).is_none());
        self.protect(way, view)
    }

    /// Has these paths checked from now on, unless the run has put something there already.
    fn protect(&mut self, paths: Vec<PathBuf>, view: &View) -> Judged {
        let count = self.contract.checks.paths.len();
        self.list(paths.clone())?;
        let mut admitted = Admitted::new();
        let mut admit_all = || {
            for path in &paths {
                let source = view.source_of(path);
                for old in tree(&source) {
                    let old = old?;
                    self.admit(&old, &moved(&old, &source, path), view, &mut admitted)?;
                }
            }
            Ok(())
        };
        match admit_all() {
            Ok(()) => self.seal(admitted),
            Err(stop) => {
                self.contract.checks.paths.truncate(count);
                Err(stop)
            }
        }
    }
}
