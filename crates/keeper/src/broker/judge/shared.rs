//! Files that had several names before the run. The broker cannot know where the others lie, so it
//! changes no such file in place: the name that is used first gets a copy of its own.

use std::path::Path;

use nix::errno::Errno;
use nix::sys::stat::SFlag;
use nix::unistd::{self, AccessFlags};

use super::{Judge, refuse};
use crate::broker::action::{Action, Decision};
use crate::broker::resolve::ResolvedPath;
use crate::record::entry::Operation;
use crate::sys::fd::proc_path;
use crate::sys::held::HeldFile;
use crate::sys::lock;

/// What a change takes of its caller, apart from the rules.
pub enum Needs {
    WritePermission,
    Ownership,
}

/// Whether changing this file would change a name that the run did not give it.
pub fn is_shared(judge: &Judge, path: &Path, file: &HeldFile) -> bool {
    file.has_other_names()
        && !judge.rules.is_own(path)
        && !lock(&judge.inventory.linked).contains(&file.id())
        // The user sent the output there, and the agent has it open already.
        && !judge.inventory.outputs.contains(&file.id())
}

/// The call is judged again once the copy is in place. One that would fail anyway makes no copy.
pub fn unshare(target: ResolvedPath, needs: Needs, operation: Operation) -> Decision {
    let file = target.existing()?;
    match needs {
        Needs::WritePermission => unistd::access(&proc_path(&file.fd), AccessFlags::W_OK)?,
        Needs::Ownership if file.stat.st_uid == unistd::geteuid().as_raw() => {}
        Needs::Ownership => return Err(Errno::EPERM.into()),
    }
    if !file.is(SFlag::S_IFREG) {
        return refuse(operation, &target.path);
    }
    if target.name().is_some() {
        return Ok(Action::Unshare { target, operation });
    }
    match ResolvedPath::at(&target.path) {
        Ok(named) if named.existing()?.id() == file.id() => {
            Ok(Action::Unshare { target: named, operation })
        }
        _ => refuse(operation, &target.path),
    }
}

/// A descriptor that was opened before the copy was made stands for that copy.
pub fn follow_to_copy(judge: &Judge, resolved: ResolvedPath) -> ResolvedPath {
    if resolved.is_stale
        && let Ok(original) = resolved.existing()
        && let Some(&copy) =
            lock(&judge.inventory.copies).get(&(original.id(), resolved.path.clone()))
        && let Ok(named) = ResolvedPath::at(&resolved.path)
        && named.existing().is_ok_and(|now| now.id() == copy)
    {
        return ResolvedPath { is_translated: true, ..named };
    }
    resolved
}

/// Git touches a stored object that it was about to write again, and a local clone's objects are
/// hard links. Their content never changes, so the touch is not worth a copy.
pub fn is_stored_object(path: &Path, file: &HeldFile) -> bool {
    let is_read_only = file.stat.st_mode & (libc::S_IWUSR | libc::S_IWGRP | libc::S_IWOTH) == 0;
    is_read_only && path.ancestors().nth(2).is_some_and(|dir| dir.ends_with("objects"))
}
