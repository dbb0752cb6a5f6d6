//! Decides each call, from the rules and from what is on the disk. Nothing here changes anything.
//!
//! A call that would fail anyway gets the kernel's errno rather than a refusal. Programs rely on
//! that: `mkdir -p` expects "it exists" before "you may not".

mod hidden;
mod metadata;
mod names;
mod open;
mod processes;
mod rename;
mod shared;
mod tcp;
mod unix;

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::LazyLock;

use nix::errno::Errno;
use nix::fcntl::ResolveFlag;
use nix::sys::stat::{Mode, SFlag};

use super::action::{Action, Decision, Node, Rejection, Reply};
use super::call::{At, Call};
use super::caller::Caller;
use super::inventory::Inventory;
use super::resolve::{self, Follow, ResolvedPath};
use crate::record::entry::Operation;
use crate::record::scratch::Scratch;
use crate::rules::hosts::Fence;
use crate::rules::{Region, Rules};
use crate::sys::fd::proc_path;
use crate::sys::held::HeldFile;
use crate::sys::{files, lock};
pub use open::trace_read;

/// The C library keeps POSIX semaphores under this prefix, in a directory that every process shares.
const SEMAPHORES: &[u8] = b"/dev/shm/sem.";

pub struct Judge<'a> {
    pub rules: &'a Rules,
    pub fence: Option<&'a Fence>,
    pub inventory: &'a Inventory,
    pub scratch: &'a Scratch,
    pub caller: &'a Caller<'a>,
}

/// For how long a new name is allowed.
#[derive(Clone, Copy, PartialEq)]
enum Lifetime {
    Lasting,
    /// It is removed at the end if it is still there.
    Scratch,
}

impl Judge<'_> {
    /// The decision on a call that names no file, and `None` for any other.
    pub fn decide_unless_on_files(&self, call: &Call) -> Result<Option<Action>, Rejection> {
        match (call, self.fence) {
            (Call::Trace(_) | Call::Process(_) | Call::Write { .. }, _) => {
                self.decide(call).map(Some)
            }
            (_, Some(fence)) => tcp::decide(self, fence, call),
            (_, None) => Ok(None),
        }
    }

    pub fn decide(&self, call: &Call) -> Decision {
        match call {
            Call::Open(call) => open::open(self, call),
            Call::MakeDirectory { at, mode } => names::make_directory(self, at, *mode),
            Call::MakeNode { at, mode } => names::make_node(self, at, *mode),
            Call::Symlink { at, target } => names::symlink(self, at, target),
            Call::Link { from, to, follow } => names::link(self, from, to, *follow),
            Call::Remove { at, directory } => names::remove(self, at, *directory),
            Call::Rename { from, to, flags } => rename::rename(self, from, to, *flags),
            Call::Change { at, follow, change } => metadata::change(self, at, *follow, change),
            Call::Socket { kind, protocol, .. } => unix::socket(*kind, *protocol),
            Call::Bind(call) => unix::bind(self, call),
            Call::Connect(call) => unix::connect(self, call),
            Call::Process(call) => processes::decide(self, call),
            Call::Write { .. } => Ok(Action::Reply(Reply::ProceedAndBlock { socket: None })),
            Call::Nothing => Ok(Action::DONE),
            Call::Listen(_) => Ok(Action::PROCEED),
            Call::Trace(task) => {
                Ok(Action::Reply(task.map_or(Reply::Proceed, Reply::ProceedAfter)))
            }
        }
    }

    /// For a call that makes, removes or moves the name itself.
    fn resolve_name(&self, at: &At) -> nix::Result<ResolvedPath> {
        self.resolve(at, Follow::Never, ResolveFlag::empty())
    }

    /// For a call that wants the file. A slash at the end has a link followed in any case.
    fn resolve_file(&self, at: &At, follow: bool) -> nix::Result<ResolvedPath> {
        let follow = if follow || at.ends_in_slash() { Follow::Always } else { Follow::Never };
        self.resolve(at, follow, ResolveFlag::empty())
    }

    /// A semaphore's path leads to a directory of the session's own.
    fn resolve(
        &self,
        at: &At,
        follow: Follow,
        restrictions: ResolveFlag,
    ) -> nix::Result<ResolvedPath> {
        let mut resolved = resolve::resolve(self.caller, at, follow, restrictions)?;
        // A descriptor can be of a neighbour's file, whose former name the run has taken since.
        if let (None, Ok(file)) = (resolved.name(), &resolved.file)
            && self.rules.claimed.covers(&resolved.path)
            && !file.is_at(&resolved.path)
        {
            let dir = self.rules.shared_dirs.iter().find(|dir| resolved.path.starts_with(dir));
            resolved.path = dir.ok_or(Errno::ENOENT)?.clone();
        }
        if resolved.path.as_os_str().as_encoded_bytes().starts_with(SEMAPHORES)
            && self.rules.region(&resolved.path) == Region::Outside
            && let (Some(name), Some(own)) = (resolved.name(), &self.rules.semaphores)
        {
            let redirected = ResolvedPath::at(&own.join(&name.name))?;
            return Ok(ResolvedPath { is_translated: true, ..redirected });
        }
        Ok(shared::follow_to_copy(self, resolved))
    }

    /// Whether the name of an existing file may be removed or given to another file.
    fn may_unlink(&self, path: &Path, file: &HeldFile) -> bool {
        if file.is_dir() {
            self.rules.admits_directory(path) && !self.rules.is_pinned(path)
        } else {
            // Changing another name of a hidden file would have its content saved for `undo`.
            (self.rules.keeps_file(path) || self.scratch.contains(path))
                && !hidden::is_linked(self, file)
        }
    }

    /// Whether an existing file's content and attributes may change.
    fn may_alter(&self, resolved: &ResolvedPath, file: &HeldFile) -> bool {
        let path = &resolved.path;
        if file.is_dir() {
            return match self.rules.region(path) {
                Region::Markdown => lock(&self.inventory.directories).contains(&file.id()),
                region => region.is_unrestricted(),
            };
        }
        // Where a stale file is now is not known. That is safe only if the broker made its names.
        if resolved.is_stale && !self.rules.is_own(path) {
            return lock(&self.inventory.linked).contains(&file.id())
                && self.rules.region(path) == Region::Open;
        }
        self.may_unlink(path, file)
    }

    /// For how long something of this kind, other than a directory, may have this name.
    /// `exclusive` says that it is made as temporary files are.
    fn lifetime(&self, path: &Path, kind: SFlag, exclusive: bool) -> Result<Lifetime, Rejection> {
        let rules = self.rules;
        if kind == SFlag::S_IFREG {
            if rules.keeps_file(path) {
                return Ok(Lifetime::Lasting);
            }
            if rules.admits_scratch(path, exclusive) {
                return Ok(Lifetime::Scratch);
            }
        } else if rules.region(path).is_unrestricted() {
            // A link at either place would redirect a rule, in this run or in the next.
            let redirects =
                kind == SFlag::S_IFLNK && (rules.leads_to_rule(path) || rules.is_grant_root(path));
            if !redirects {
                return Ok(Lifetime::Lasting);
            }
        }
        refuse(Operation::Write, path)
    }

    /// Decides on a new name for anything but a directory. `node` is given the directory that holds it.
    fn create(
        &self,
        target: ResolvedPath,
        kind: SFlag,
        exclusive: bool,
        node: impl FnOnce(&OwnedFd) -> nix::Result<Node>,
    ) -> Decision {
        let name = target.vacancy()?;
        if target.ends_in_slash {
            return Err(Errno::ENOENT.into());
        }
        let is_claim = self.rules.is_claimable(&target.path);
        let is_scratch =
            !is_claim && self.lifetime(&target.path, kind, exclusive)? == Lifetime::Scratch;
        let action = Action::Create { node: Box::new(node(&name.dir)?), target, is_scratch };
        Ok(if is_claim { Action::Claim(action.into()) } else { action })
    }

    /// The mode that the kernel would give a new file of the caller's in `dir`.
    fn new_mode(&self, dir: &OwnedFd, requested: u32) -> nix::Result<Mode> {
        let mut masked = self.caller.umask()? & requested;
        // A default ACL takes the umask's place.
        if masked != 0 && files::has_attribute(&proc_path(dir), c"system.posix_acl_default") {
            masked = 0;
        }
        Ok(Mode::from_bits_truncate(requested & !masked & !forbidden_mode_bits()))
    }
}

fn refuse<T>(operation: Operation, target: &Path) -> Result<T, Rejection> {
    Err(Rejection::Refused(operation, target.to_owned()))
}

/// The bits that are never set: a set-id program of root's would outlive the sandbox.
fn forbidden_mode_bits() -> u32 {
    static IS_ROOT: LazyLock<bool> = LazyLock::new(|| nix::unistd::geteuid().is_root());
    if *IS_ROOT { libc::S_ISUID | libc::S_ISGID } else { 0 }
}
