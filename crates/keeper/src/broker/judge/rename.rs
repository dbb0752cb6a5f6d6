//! Renaming, which is judged at both ends.

use nix::errno::Errno;

use super::{Judge, Lifetime, forbidden_mode_bits, hidden, refuse};
use crate::broker::action::{Action, Decision, Rejection, Rename};
use crate::broker::call::At;
use crate::broker::resolve::ResolvedPath;
use crate::record::entry::Operation;
use crate::sys::dir::file_type;
use crate::sys::held::HeldFile;

/// This errno makes `mv` and its kin copy file by file, and each file is then judged by itself.
const COPY_INSTEAD: Errno = Errno::EXDEV;

pub fn rename(judge: &Judge, from: &At, to: &At, flags: u32) -> Decision {
    let (from, to) = (judge.resolve_name(from)?, judge.resolve_name(to)?);
    check_as_kernel(&from, &to, flags)?;
    let (claimed, swaps) = (&judge.rules.claimed, flags == libc::RENAME_EXCHANGE);
    let is_free = to.occupant()?.is_none() && judge.rules.is_claimable(&to.path);
    let meets_top = is_free || claimed.contains(&to.path) || swaps && claimed.contains(&from.path);
    if meets_top && judge.may_unlink(&from.path, from.existing()?) {
        // Only what was made at the top of a shared directory can be read there.
        if swaps || !claimed.contains(&from.path) {
            return Err(COPY_INSTEAD.into());
        }
        // A neighbour may take a free name at any moment.
        let flags = if is_free { libc::RENAME_NOREPLACE } else { flags };
        let rename = Rename { from, to, flags, is_scratch: false };
        return Ok(Action::Claim(Action::Rename(rename.into()).into()));
    }
    let lifetime = judge_move(judge, &from, &to)?;
    if swaps {
        judge_move(judge, &to, &from)?;
    }
    let is_scratch = lifetime == Lifetime::Scratch;
    Ok(Action::Rename(Box::new(Rename { from, to, flags, is_scratch })))
}

/// The faults that the kernel finds from the two paths alone, in its order.
fn check_as_kernel(from: &ResolvedPath, to: &ResolvedPath, flags: u32) -> nix::Result<()> {
    let replaces = flags != libc::RENAME_NOREPLACE;
    if from.name().is_none() || to.name().is_none() && replaces {
        return Err(Errno::EBUSY);
    }
    if to.name().is_none() {
        return Err(Errno::EEXIST);
    }
    from.existing()?;
    match to.occupant()? {
        Some(_) if !replaces => Err(Errno::EEXIST),
        None if flags == libc::RENAME_EXCHANGE => Err(Errno::ENOENT),
        _ => Ok(()),
    }
}

fn judge_move(
    judge: &Judge,
    from: &ResolvedPath,
    to: &ResolvedPath,
) -> Result<Lifetime, Rejection> {
    let (rules, moved) = (judge.rules, from.existing()?);
    if !judge.may_unlink(&from.path, moved) || moved.is_dir() && rules.leads_to_rule(&from.path) {
        return refuse(Operation::Rename, &from.path);
    }
    if to.occupant()?.is_some_and(|replaced| !judge.may_unlink(&to.path, replaced)) {
        return refuse(Operation::Write, &to.path);
    }
    let lifetime = if moved.is_dir() {
        judge_directory(judge, from, to)?;
        Lifetime::Lasting
    } else {
        judge.lifetime(&to.path, file_type(&moved.stat), judge.scratch.contains(&to.path))?
    };
    if rules.is_own(&from.path) != rules.is_own(&to.path) {
        check_crossing(moved, rules.is_own(&from.path))?;
    }
    Ok(lifetime)
}

fn judge_directory(judge: &Judge, from: &ResolvedPath, to: &ResolvedPath) -> Result<(), Rejection> {
    let rules = judge.rules;
    if !rules.admits_directory(&to.path) {
        return refuse(Operation::Write, &to.path);
    }
    // Whatever moves is shown in the diff.
    if hidden::holds_link(judge, &from.path) {
        return refuse(Operation::Rename, &from.path);
    }
    // A directory brings or takes files that nobody has judged, so no rule may concern any of them.
    let is_unrestricted = |end: &ResolvedPath| rules.region(&end.path).is_unrestricted();
    if !is_unrestricted(from) || !is_unrestricted(to) || rules.leads_to_rule(&to.path) {
        return Err(COPY_INSTEAD.into());
    }
    // The agent writes in its own directories without the broker. One that came from there could
    // gain files after it was checked. One that went there could take a file with it that is open
    // under a removed name, which no walk finds, and which may have other names anywhere.
    if rules.is_own(&to.path) != rules.is_own(&from.path) {
        return Err(COPY_INSTEAD.into());
    }
    Ok(())
}

/// For a file that moves into or out of the session's own directories, where the broker sees no writes.
fn check_crossing(file: &HeldFile, leaves_own: bool) -> nix::Result<()> {
    // The kernel made such a file, without the broker's check on its mode.
    let is_set_id = leaves_own && file.stat.st_mode & forbidden_mode_bits() != 0;
    // As with a new link: no file has a name on each side.
    if is_set_id || file.has_other_names() { Err(COPY_INSTEAD) } else { Ok(()) }
}
