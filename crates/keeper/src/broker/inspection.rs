//! Whose entries in `/proc` the broker may use for its caller. The kernel asks whether the one who
//! opens such an entry may inspect its process, and the broker may inspect more than the caller.

use std::os::fd::OwnedFd;
use std::path::Path;

use nix::unistd::{Pid, getpid};

use super::caller::Caller;
use crate::sys::held::real_path;
use crate::sys::{process, shield, signals};

/// `entry` is anything in a proc file system. The keeper's are closed to every caller, and a
/// shielded command gets only those of shielded commands.
pub fn may_inspect(caller: &Caller, entry: &OwnedFd) -> nix::Result<bool> {
    let path = real_path(entry)?;
    // Under any other mount, the path does not say whose entry it is.
    let Ok(inner) = path.strip_prefix("/proc") else { return Ok(false) };
    let inner = inner.to_string_lossy();
    // Only the first name is a process's id. A later number is a descriptor's, or an interrupt's.
    let digits = inner.split(|letter: char| !letter.is_ascii_digit()).next().unwrap_or_default();
    let Ok(owner) = digits.parse().map(Pid::from_raw) else { return Ok(true) };
    if signals::send_to_thread(getpid(), owner, None).is_ok() {
        return Ok(false);
    }
    Ok(is_shielded(caller.thread) == Ok(false)
        || is_shielded(owner) == Ok(true)
        || owner == caller.process()?)
}

/// Whether `path` holds the name of the caller's process, or of one of its threads.
pub fn is_own_name(caller: &Caller, path: &Path) -> nix::Result<bool> {
    let Ok(inner) = path.strip_prefix(format!("/proc/{}", caller.process()?)) else {
        return Ok(false);
    };
    let is_of_thread = inner.starts_with("task") && inner.iter().count() == 3;
    Ok(inner == Path::new("comm") || is_of_thread && inner.ends_with("comm"))
}

/// The filter keeps one process from marking another.
pub fn is_shielded(process: Pid) -> nix::Result<bool> {
    Ok(process::soft_limit(process, shield::MARK)? == 0)
}
