//! Changing a file's length, mode, owner, times or extended attributes.
//! Landlock governs none of these on every kernel, so none is ever left to the kernel.

use nix::errno::Errno;
use nix::sys::time::TimeSpec;

use super::shared::{self, Needs};
use super::{Judge, forbidden_mode_bits, refuse};
use crate::broker::action::{Action, Decision};
use crate::broker::call::{At, Change};
use crate::record::entry::Operation;
use crate::rules::Region;
use crate::sys::lock;

pub fn change(judge: &Judge, at: &At, follow: bool, change: &Change) -> Decision {
    let target = judge.resolve_file(at, follow)?;
    let file = target.existing()?;
    let region = judge.rules.region(&target.path);
    let is_allowed = target.is_nameless()
        || judge.may_alter(&target, file)
        || region == Region::Device && lock(&judge.inventory.terminals).contains(file);
    // Such a directory stays open to its owner, or its scratch files could not be removed.
    let must_stay_open = region == Region::Markdown && file.is_dir();

    let change = match change {
        // `touch /dev/null` is common, and means nothing.
        Change::Times(_) if !is_allowed && region == Region::Device => return Ok(Action::DONE),
        // Git touches a borrowed object that it needs again. If it cannot, it stores its own copy,
        // so this is no refusal that anyone has to hear of.
        Change::Times(times)
            if !is_allowed
                && *times == [TimeSpec::UTIME_NOW; 2]
                && shared::is_stored_object(&target.path, file) =>
        {
            return Err(Errno::EACCES.into());
        }
        Change::Length(_) if !is_allowed => return refuse(Operation::Write, &target.path),
        _ if !is_allowed => return refuse(Operation::Metadata, &target.path),
        Change::Mode(mode) if mode & forbidden_mode_bits() != 0 && !file.is_dir() => {
            return refuse(Operation::Metadata, &target.path);
        }
        Change::Mode(mode) if must_stay_open => Change::Mode(mode | libc::S_IRWXU),
        // An ACL is an attribute, and could close it too.
        Change::SetAttribute { .. } if must_stay_open => return Err(Errno::EOPNOTSUPP.into()),
        change => change.clone(),
    };
    if !shared::is_shared(judge, &target.path, file) {
        return Ok(Action::Change { target, change });
    }
    let keeps = |id, now| id == now || id == Change::SAME_ID;
    match change {
        // Tools set these on whole trees, mostly to what they are already.
        Change::Mode(mode) if mode & !libc::S_IFMT == file.stat.st_mode & !libc::S_IFMT => {
            Ok(Action::DONE)
        }
        Change::Owner(uid, gid) if keeps(uid, file.stat.st_uid) && keeps(gid, file.stat.st_gid) => {
            Ok(Action::DONE)
        }
        // That takes a capability.
        Change::Owner(uid, _) if !keeps(uid, file.stat.st_uid) => Err(Errno::EPERM.into()),
        Change::Times(times)
            if times == [TimeSpec::UTIME_NOW; 2]
                && shared::is_stored_object(&target.path, file) =>
        {
            Ok(Action::DONE)
        }
        Change::Length(_) => shared::unshare(target, Needs::WritePermission, Operation::Write),
        _ => shared::unshare(target, Needs::Ownership, Operation::Metadata),
    }
}
