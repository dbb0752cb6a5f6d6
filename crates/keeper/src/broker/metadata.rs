//! Changing a file's length, mode, owner, times or extended attributes.
//! Landlock governs none of these on every kernel, so none is ever left to the kernel.

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::stat::{self, FchmodatFlags, Mode, SFlag, UtimensatFlags};
use nix::unistd;

use super::call::{At, Change};
use super::caller::Caller;
use super::judge::set_id_bits;
use super::locate::{Object, own_link};
use super::open::reopen;
use super::{Broker, Outcome, Reply, lock};
use crate::contract::decide::Region;
use crate::receipt::Operation;
use stockade_keeper::sys::fd::proc_path;
use stockade_keeper::sys::files;

impl Broker {
    pub(super) fn change(
        &self,
        caller: &Caller,
        at: &At,
        follow: bool,
        change: &Change,
    ) -> Outcome {
        let place = self.locate(caller, at, follow || at.ends_in_slash())?;
        let object = place.existing()?;
        let region = self.contract.region(&place.path);
        let is_device = region == Region::Device;
        let is_set_id = matches!(change, Change::Mode(mode) if mode & set_id_bits() != 0 && !object.is(SFlag::S_IFDIR));
        let allowed = place.is_nameless()
            || self.may_alter(&place, object)
            || is_device && lock(&self.terminals).contains(object);
        match change {
            // `touch /dev/null` is common, and means nothing.
            Change::Times(_) if is_device && !allowed => return Ok(Reply::Done),
            Change::Length(_) if !allowed => return self.refuse(Operation::Write, &place.path),
            _ if !allowed || is_set_id => return self.refuse(Operation::Metadata, &place.path),
            _ => self.record_altered(&place, object)?,
        }
        if matches!(change, Change::Mode(mode) if mode & 0o111 != 0)
            || matches!(change, Change::SetAttribute { .. })
        {
            // It may be executed next, which fails while the broker has it open for writing.
            drop(self.giving.write());
        }
        let applied = match change {
            _ if region != Region::Markdown || !object.is(SFlag::S_IFDIR) => apply(object, change),
            // The directory stays open to its owner, or its scratch files could not be removed.
            Change::Mode(mode) => apply(object, &Change::Mode(mode | libc::S_IRWXU)),
            Change::SetAttribute { .. } => Err(Errno::EOPNOTSUPP),
            _ => apply(object, change),
        };
        match applied {
            Err(Errno::EAGAIN) => Ok(Reply::Wait),
            applied => applied.map(|()| Reply::Done),
        }
    }
}

fn apply(object: &Object, change: &Change) -> nix::Result<()> {
    // These lead to the held file and no further, even if that file is a link.
    let (path, (own, link)) = (proc_path(&object.fd), own_link(&object.fd)?);
    let id = |id: u32| (id != u32::MAX).then_some(id);
    match change {
        Change::Length(_) if object.is(SFlag::S_IFDIR) => Err(Errno::EISDIR),
        Change::Length(length) if *length < 0 || !object.is(SFlag::S_IFREG) => Err(Errno::EINVAL),
        Change::Length(length) => unistd::ftruncate(reopen(&object.fd, OFlag::O_WRONLY)?, *length),
        Change::Mode(_) if object.is(SFlag::S_IFLNK) => Err(Errno::EOPNOTSUPP),
        Change::Mode(mode) => stat::fchmodat(
            own,
            &link,
            Mode::from_bits_truncate(*mode),
            FchmodatFlags::FollowSymlink,
        ),
        Change::Owner(uid, gid) => {
            unistd::chown(&path, id(*uid).map(Into::into), id(*gid).map(Into::into))
        }
        Change::Times([accessed, modified]) => {
            stat::utimensat(own, &link, accessed, modified, UtimensatFlags::FollowSymlink)
        }
        Change::SetAttribute { name, value, flags } => {
            files::set_attribute(&path, name, value, *flags)
        }
        Change::RemoveAttribute(name) => files::remove_attribute(&path, name),
    }
}
