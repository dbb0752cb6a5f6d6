//! Changes a held file's length, mode, owner, times or extended attributes.

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::resource::Resource;
use nix::sys::signal::Signal;
use nix::sys::stat::{self, FchmodatFlags, Mode, SFlag, UtimensatFlags};
use nix::unistd::{self, Gid, Uid};

use super::{Actor, DONE, Progress, open};
use crate::broker::call::Change;
use crate::sys::fd::proc_path;
use crate::sys::files;
use crate::sys::held::{HeldFile, magic_link};

pub fn change(actor: &Actor, file: HeldFile, change: &Change) -> nix::Result<Progress> {
    let (links, link) = magic_link(&file.fd)?;
    match change {
        Change::Length(length) => return truncate(actor, file, *length),
        Change::Mode(_) if file.is(SFlag::S_IFLNK) => return Err(Errno::EOPNOTSUPP),
        Change::Mode(mode) => {
            let mode = Mode::from_bits_truncate(*mode);
            stat::fchmodat(links, &link, mode, FchmodatFlags::FollowSymlink)?;
        }
        &Change::Owner(uid, gid) => {
            let uid = (uid != Change::SAME_ID).then_some(Uid::from_raw(uid));
            let gid = (gid != Change::SAME_ID).then_some(Gid::from_raw(gid));
            unistd::fchownat(links, &link, uid, gid, nix::fcntl::AtFlags::empty())?;
        }
        Change::Times([accessed, modified]) => {
            stat::utimensat(links, &link, accessed, modified, UtimensatFlags::FollowSymlink)?;
        }
        Change::SetAttribute { name, value, flags } => {
            files::set_attribute(&proc_path(&file.fd), name, value, *flags)?;
        }
        Change::RemoveAttribute(name) => files::remove_attribute(&proc_path(&file.fd), name)?,
    }
    Ok(DONE)
}

fn truncate(actor: &Actor, file: HeldFile, length: i64) -> nix::Result<Progress> {
    if !file.is(SFlag::S_IFREG) {
        return Err(if file.is_dir() { Errno::EISDIR } else { Errno::EINVAL });
    }
    let writer = match file.open(OFlag::O_WRONLY | OFlag::O_NONBLOCK) {
        Err(Errno::EAGAIN) => return Ok(open::wait_for_lease(file, OFlag::O_WRONLY)),
        opened => opened?,
    };
    // The kernel would hold the broker to its own limit, and not to the caller's.
    if length > file.stat.st_size && length as u64 > actor.caller.limit(Resource::RLIMIT_FSIZE) {
        actor.caller.raise(Signal::SIGXFSZ)?;
        return Err(Errno::EFBIG);
    }
    unistd::ftruncate(writer, length)?;
    Ok(DONE)
}
