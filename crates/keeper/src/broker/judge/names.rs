//! Making and removing names: directories, links and special files.

use nix::errno::Errno;
use nix::sys::stat::SFlag;

use super::shared::{self, Needs};
use super::{Judge, refuse};
use crate::broker::action::{Action, Decision, Node};
use crate::broker::call::At;
use crate::broker::resolve::End;
use crate::record::entry::Operation;
use crate::rules::Region;
use crate::sys::dir::file_type;

pub fn make_directory(judge: &Judge, at: &At, mode: u32) -> Decision {
    let target = judge.resolve_name(at)?;
    let name = target.vacancy()?;
    let is_claim = judge.rules.is_claimable(&target.path);
    if !is_claim && !judge.rules.admits_directory(&target.path) {
        return refuse(Operation::Write, &target.path);
    }
    let is_tracked = judge.rules.region(&target.path) == Region::Markdown;
    let node = Box::new(Node::Directory { mode: judge.new_mode(&name.dir, mode)?, is_tracked });
    let action = Action::Create { target, node, is_scratch: false };
    Ok(if is_claim { Action::Claim(action.into()) } else { action })
}

pub fn make_node(judge: &Judge, at: &At, mode: u32) -> Decision {
    let kind = match mode & libc::S_IFMT {
        0 | libc::S_IFREG => SFlag::S_IFREG,
        libc::S_IFIFO => SFlag::S_IFIFO,
        libc::S_IFSOCK => SFlag::S_IFSOCK,
        libc::S_IFCHR | libc::S_IFBLK | libc::S_IFDIR => return Err(Errno::EPERM.into()),
        _ => return Err(Errno::EINVAL.into()),
    };
    judge.create(judge.resolve_name(at)?, kind, false, |dir| {
        Ok(Node::Special { kind, mode: judge.new_mode(dir, mode)? })
    })
}

pub fn symlink(judge: &Judge, at: &At, target: &[u8]) -> Decision {
    if target.is_empty() {
        return Err(Errno::ENOENT.into());
    }
    judge.create(judge.resolve_name(at)?, SFlag::S_IFLNK, false, |_| {
        Ok(Node::Symlink(target.to_vec()))
    })
}

pub fn link(judge: &Judge, from: &At, to: &At, follow: bool) -> Decision {
    let source = judge.resolve_file(from, follow)?;
    let file = source.existing()?;
    let target = judge.resolve_name(to)?;
    target.vacancy()?;
    // The new name would be an unwatched way to write the old, in this run or a later one.
    let mut leaves_sight = judge.rules.is_own(&source.path) != judge.rules.is_own(&target.path);
    if judge.rules.is_claimable(&target.path) {
        // Only what was made at the top of a shared directory can be read there.
        leaves_sight = !judge.rules.claimed.contains(&source.path);
    } else if source.is_nameless() && judge.rules.shared_dirs.contains(&source.path) {
        // It was made in one of the run's directories there, with `O_TMPFILE`.
        leaves_sight = false;
    }
    if leaves_sight || !source.is_nameless() && !judge.may_alter(&source, file) {
        // `EXDEV` makes tools copy instead. No directory can be linked anywhere.
        return Err(if file.is_dir() { Errno::EPERM } else { Errno::EXDEV }.into());
    }
    let kind = file_type(&file.stat);
    // The two names have to share later changes, which the file's other names must not get. A file
    // that is not meant to change is linked as it is: git checks that an object keeps its inode.
    if shared::is_shared(judge, &source.path, file)
        && kind == SFlag::S_IFREG
        && !shared::is_read_only(file)
    {
        judge.lifetime(&target.path, kind, false)?;
        return shared::unshare(source, Needs::Ownership, Operation::Write)
            .or(Err(Errno::EXDEV.into()));
    }
    judge.create(target, kind, false, |_| Ok(Node::HardLink(source)))
}

pub fn remove(judge: &Judge, at: &At, directory: bool) -> Decision {
    let target = judge.resolve_name(at)?;
    let file = target.existing()?;
    let errno = match target.end {
        End::Name(_) if target.ends_in_slash && !directory => {
            if file.is_dir() {
                Errno::EISDIR
            } else {
                Errno::ENOTDIR
            }
        }
        // If it is of the wrong kind, the kernel says so.
        End::Name(_) if judge.may_unlink(&target.path, file) => {
            let is_shared = shared::is_shared(judge, &target.path, file)
                || judge.rules.claimed.contains(&target.path);
            return Ok(Action::Remove { target, directory, is_shared });
        }
        End::Name(_) if directory == file.is_dir() => {
            return refuse(Operation::Delete, &target.path);
        }
        _ if !directory => Errno::EISDIR,
        End::Name(_) => Errno::ENOTDIR,
        End::Dot => Errno::EINVAL,
        End::DotDot => Errno::ENOTEMPTY,
        End::Unnamed => Errno::EBUSY,
    };
    Err(errno.into())
}
