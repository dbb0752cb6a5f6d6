//! Gives the run a new name at the top of /tmp or /dev/shm, if the supervisor agrees.
//! The agent's Landlock layer has no rule for these directories. It has one for each of some spare
//! files, and a rule stays with its file. So the supervisor moves a spare to the new name.
//! The call runs alone, so that no other finds a neighbour's file and then takes it for the run's.

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag};
use nix::sys::stat::{FchmodatFlags, Mode, fchmodat};

use super::act::open::{PATH_FLAGS, give};
use super::act::{self, Actor, Progress};
use super::action::{Action, Node, Rejection};
use crate::protocol::Claim;
use crate::record::entry::Operation;
use crate::record::questions::Questions;
use crate::rules::Rules;
use crate::sys::fd::proc_path;

pub fn perform(
    Rules { claimed, .. }: &Rules,
    questions: &Questions,
    actor: &Actor,
    action: Action,
) -> Result<Progress, Rejection> {
    let (path, (claim, mode)) = match &action {
        Action::Create { target, node, .. } => (target.path.clone(), claim_for(node)),
        Action::Rename(it) => (it.to.path.clone(), (Claim::Existing(it.from.path.clone()), None)),
        _ => return Err(Errno::EINVAL.into()),
    };
    let answer = if claimed.make_room() { questions.claim(&path, claim.clone()) } else { Ok(None) };
    let inode = match answer {
        // Someone else took the name first, so the call is judged as things now stand.
        Err(Errno::EEXIST) => return Ok(Progress::Again),
        answer => answer?.ok_or_else(|| Rejection::Refused(Operation::Write, path.clone()))?,
    };
    let Some(mode) = mode else {
        let named = actor.perform(action)?;
        let is_socket = matches!(claim, Claim::Node(libc::S_IFSOCK));
        let inode = if is_socket { questions.claim(&path, Claim::Bound)? } else { Some(inode) };
        claimed.add(&path, inode.ok_or(Errno::EACCES)?)?;
        return Ok(named);
    };
    let file = claimed.add(&path, inode)?;
    let mut progress = Ok(act::DONE);
    // The mode comes afterwards, since a new file can be opened whatever its mode.
    if let Claim::File(flags) = claim {
        let flags = OFlag::from_bits_retain(flags) - PATH_FLAGS;
        progress = file.open(flags).and_then(|fd| give(actor.caller, &fd, flags));
    }
    fchmodat(AT_FDCWD, &proc_path(&file.fd), mode, FchmodatFlags::FollowSymlink)?;
    Ok(progress?)
}

/// With the mode that its spare is to get, if it takes one.
fn claim_for(node: &Node) -> (Claim, Option<Mode>) {
    match node {
        Node::File { flags, mode } => (Claim::File(flags.bits()), Some(*mode)),
        Node::Directory { mode, .. } => (Claim::Node(libc::S_IFDIR), Some(*mode)),
        Node::Special { kind, mode } => (Claim::Node(kind.bits()), Some(*mode)),
        Node::Symlink(_) => (Claim::Node(libc::S_IFLNK), None),
        Node::Socket { .. } => (Claim::Node(libc::S_IFSOCK), None),
        Node::HardLink(source) => (Claim::Existing(source.path.clone()), None),
    }
}
