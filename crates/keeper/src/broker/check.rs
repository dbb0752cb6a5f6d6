//! Checked writes. Some files must not hold just anything, though the run has to write them: git's
//! config is one. The keeper knows only their names, and asks the supervisor about each change.
//!
//! The agent never holds such a file open for writing. It gets a descriptor that is open for
//! reading, under the one number whose writes are trapped, and the supervisor stores what it accepts.

use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::stat::SFlag;

use super::action::{Action, Decision, Node, Rejection, Reply};
use super::call::Change;
use super::caller::Caller;
use super::resolve::ResolvedPath;
use crate::protocol::{Act, Verdict};
use crate::record::entry::Operation;
use crate::record::questions::Questions;
use crate::rules::{Rules, covers};

/// A longer write is a short one, and the caller makes another.
const MAX_WRITE: usize = 1 << 20;

pub struct Checks<'a> {
    pub rules: &'a Rules,
    pub questions: &'a Questions,
    pub caller: &'a Caller<'a>,
}

impl Checks<'_> {
    /// What has to be asked before this action, which the rules allow.
    pub fn needed_for<'a>(&self, action: &'a Action) -> Vec<(&'a Path, Act)> {
        let mut needed = Vec::new();
        let mut add = |target: &'a ResolvedPath, is_needed: bool, act: &dyn Fn() -> Act| {
            if is_needed || self.is_watched(target) {
                needed.push((target.path.as_path(), act()));
            }
        };
        match action {
            Action::Open { target, flags, changes: true } => {
                add(target, false, &|| Act::Open { empties: flags.contains(OFlag::O_TRUNC) });
            }
            Action::Change { target, change: Change::Length(_) } => {
                add(target, false, &|| Act::Open { empties: false });
            }
            Action::Change { target, .. } | Action::Unshare { target, .. } => {
                add(target, false, &|| Act::ChangeAttributes);
            }
            Action::Remove { target, .. } => add(target, false, &|| Act::Remove),
            Action::Create { target, node, .. } => match &**node {
                Node::File { .. } => add(target, false, &|| Act::Create),
                Node::Directory { .. } => add(target, false, &|| Act::MakeDirectory),
                Node::Special { .. } | Node::Socket { .. } => add(target, false, &|| Act::MakeNode),
                Node::Symlink(text) => {
                    add(target, !self.rules.is_own(&target.path), &|| Act::Symlink(text.clone()));
                }
                Node::HardLink(from) => {
                    add(from, self.may_concern(from, target), &|| Act::Link(target.path.clone()));
                }
            },
            Action::Rename(rename) => {
                let (from, to) = (&rename.from, &rename.to);
                add(from, self.may_concern(from, to), &|| Act::Move(to.path.clone()));
                if rename.flags == libc::RENAME_EXCHANGE {
                    add(to, self.may_concern(to, from), &|| Act::Move(from.path.clone()));
                }
            }
            _ => {}
        }
        needed
    }

    fn is_watched(&self, target: &ResolvedPath) -> bool {
        self.questions.is_watched(&target.path)
            && !target.is_nameless()
            && !self.rules.is_own(&target.path)
    }

    /// A directory brings other names with it, and a link leads to others.
    fn may_concern(&self, from: &ResolvedPath, to: &ResolvedPath) -> bool {
        let leads_on = from.existing().is_ok_and(|file| file.is_dir() || file.is(SFlag::S_IFLNK));
        self.is_watched(to) || leads_on && !self.rules.is_own(&to.path)
    }

    /// The action to perform in this one's place. The caller runs alone, from now until it is done.
    pub fn apply(&self, action: Action) -> Decision {
        let mut verdict = Verdict::Allow;
        for (path, act) in self.needed_for(&action) {
            verdict = self.ask(path, act)?;
        }
        let (target, flags, mode) = match action {
            action if verdict == Verdict::Allow => return Ok(action),
            Action::Remove { .. } => return Ok(Action::DONE),
            Action::Open { target, flags, .. } => (target, flags, None),
            Action::Create { target, node, is_scratch: false } => match *node {
                Node::File { flags, mode } => (target, flags, Some(mode)),
                _ => return Err(Errno::EACCES.into()),
            },
            _ => return Err(Errno::EACCES.into()),
        };
        if verdict == Verdict::Drop {
            return Ok(Action::OpenInMemory { content: String::new(), flags });
        }
        Ok(Action::Stage { target, flags, mode })
    }

    /// A write to the descriptor that [`Action::Stage`] gave. The caller runs alone.
    pub fn write(
        &self,
        target: &ResolvedPath,
        address: u64,
        length: usize,
    ) -> Result<Reply, Rejection> {
        let bytes = self.caller.bytes(address, length.min(MAX_WRITE))?;
        self.caller.check()?;
        let written = bytes.len() as i32;
        self.ask(&target.path, Act::Write(bytes))?;
        Ok(Reply::Return(written))
    }

    fn ask(&self, path: &Path, act: Act) -> Result<Verdict, Rejection> {
        let (is_move, operation) = match act {
            Act::Remove => (false, Operation::Delete),
            Act::ChangeAttributes => (false, Operation::Metadata),
            Act::Move(_) => (true, Operation::Write),
            _ => (false, Operation::Write),
        };
        match self.questions.check(self.caller.thread, path, act)? {
            Verdict::Refuse(target) if is_move && covers(path, &target) => {
                Err(Rejection::Refused(Operation::Rename, target))
            }
            Verdict::Refuse(target) => Err(Rejection::Refused(operation, target)),
            verdict => Ok(verdict),
        }
    }
}
