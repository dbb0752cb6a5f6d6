//! Journals every path that an action is about to change, and has what it holds saved.

use std::path::Path;

use nix::errno::Errno;

use super::action::{Action, Node};
use super::call::Change;
use super::resolve::ResolvedPath;
use crate::protocol::{Intent, MAX_SMALL};
use crate::record::originals::{CallNotes, NoteError};
use crate::rules::Rules;
use crate::sys::dir;
use crate::sys::held::HeldFile;

type Noted = Result<(), NoteError>;

pub struct Notes<'a> {
    pub rules: &'a Rules,
    pub call: CallNotes<'a>,
    pub may_wait: bool,
}

/// A path, and what is there.
#[derive(Clone, Copy)]
struct Side<'a>(&'a Path, Option<&'a HeldFile>);

impl Notes<'_> {
    pub fn write(&mut self, action: &Action) -> Noted {
        match action {
            Action::Open { target, changes: true, .. }
            | Action::Change { target, change: Change::Length(_) } => {
                self.alteration(target, Intent::Write)
            }
            Action::Change { target, change: Change::Times(_) }
                if target.existing().is_ok_and(|file| file.stat.st_size as u64 <= MAX_SMALL)
                    && self.call.originals.is_noted(&target.path) =>
            {
                Ok(self.call.originals.mark_written(target.existing()?)?)
            }
            Action::Change { target, .. } => self.alteration(target, Intent::Attributes),
            Action::Create { target, node, .. } => self.creation(target, node),
            Action::Remove { target, .. } | Action::Unshare { target, .. } => {
                self.note(side(target), Intent::Replace)
            }
            Action::Rename(rename) => {
                self.move_tree(&rename.from, &rename.to)?;
                if rename.flags == libc::RENAME_EXCHANGE {
                    self.move_tree(&rename.to, &rename.from)?;
                }
                Ok(())
            }
            // A file was noted before it was staged.
            Action::Stage { .. }
            | Action::Claim(_)
            | Action::Reply(_)
            | Action::Open { changes: false, .. }
            | Action::OpenInMemory { .. }
            | Action::OpenUnnamed { .. }
            | Action::OpenTerminal { .. }
            | Action::Signal { .. }
            | Action::GetIpc(_)
            | Action::Unix(_)
            | Action::Tcp(_) => Ok(()),
        }
    }

    fn note(&mut self, Side(path, before): Side, intent: Intent) -> Noted {
        if self.rules.is_own(path) {
            return Ok(());
        }
        self.call.note(path, before, intent, self.may_wait)
    }

    pub fn alteration(&mut self, target: &ResolvedPath, intent: Intent) -> Noted {
        if target.is_nameless() || self.rules.is_own(&target.path) {
            return Ok(());
        }
        let file = target.existing()?;
        // The names that a stale file has now were noted when it got them.
        if !target.is_stale {
            self.call.note(&target.path, Some(file), intent, self.may_wait)?;
        }
        if !file.is_dir() {
            self.call.originals.mark_written(file)?;
        }
        Ok(())
    }

    fn creation(&mut self, target: &ResolvedPath, node: &Node) -> Noted {
        if let Node::HardLink(source) = node
            && !source.is_nameless()
            && !source.is_stale
        {
            self.note(side(source), Intent::Link)?;
        }
        let intent = match node {
            Node::File { .. } => Intent::Write,
            Node::Directory { .. } => Intent::NameDirectory,
            Node::HardLink(_) => Intent::Link,
            Node::Special { .. } | Node::Symlink(_) | Node::Socket { .. } => Intent::Replace,
        };
        self.note(side(target), intent)
    }

    /// Notes both names of everything that moves.
    fn move_tree(&mut self, from: &ResolvedPath, to: &ResolvedPath) -> Noted {
        let goes_out_of_sight = self.rules.is_own(&to.path);
        if goes_out_of_sight && self.rules.is_own(&from.path) {
            return Ok(());
        }
        let top = from.existing()?;
        self.move_one(&from.path, top, side(to), goes_out_of_sight)?;
        if !top.is_dir() {
            return Ok(());
        }
        // Each file is looked up by its whole path, since other calls may be moving the tree meanwhile.
        for inner in dir::walk(&from.path) {
            let inner = inner.map_err(cannot_account)?;
            let (old, new) = (from.path.join(&inner), to.path.join(&inner));
            let Some(moved) = HeldFile::at(&old).map_err(cannot_account)? else { continue };
            let replaced =
                if to.file.is_ok() { HeldFile::at(&new).map_err(cannot_account)? } else { None };
            self.move_one(&old, &moved, Side(&new, replaced.as_ref()), goes_out_of_sight)?;
        }
        Ok(())
    }

    fn move_one(
        &mut self,
        old: &Path,
        moved: &HeldFile,
        new: Side,
        goes_out_of_sight: bool,
    ) -> Noted {
        // In the session's own directories a file can be written unseen, or be brought back.
        let intent = if goes_out_of_sight { Intent::Replace } else { Intent::Move };
        self.note(Side(old, Some(moved)), intent)?;
        if goes_out_of_sight && !moved.is_dir() {
            self.call.originals.mark_written(moved)?;
        }
        self.note(new, if moved.is_dir() { Intent::NameDirectory } else { Intent::Replace })
    }
}

fn side(resolved: &ResolvedPath) -> Side<'_> {
    Side(&resolved.path, resolved.file.as_ref().ok())
}

/// A tree that cannot be listed does not move in one piece. `EXDEV` makes `mv` go file by file.
fn cannot_account(errno: Errno) -> Errno {
    if errno == Errno::EACCES { Errno::EXDEV } else { errno }
}
