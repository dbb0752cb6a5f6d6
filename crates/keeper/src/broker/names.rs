//! Making and removing names: directories, links and special files.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use nix::errno::Errno;
use nix::fcntl::AtFlags;
use nix::sys::stat::{self, SFlag};
use nix::unistd::{self, UnlinkatFlags};

use super::call::At;
use super::caller::Caller;
use super::judge::new_mode;
use super::locate::{look_up, own_link};
use super::{Broker, Outcome, Reply, lock};
use crate::contract::decide::Region;
use crate::files::dir::file_type;
use crate::receipt::Operation;
use crate::sandbox::originals::Act;

const MAX_MADE: usize = 100_000;

impl Broker {
    pub(super) fn make_directory(&self, caller: &Caller, at: &At, mode: u32) -> Outcome {
        let place = self.locate(caller, at, false)?;
        // "It exists" comes before "you may not", as in the kernel, which `mkdir -p` relies on.
        let (dir, name) = place.vacancy()?;
        if !self.contract.admits_directory(&place.path) {
            return self.refuse(Operation::Write, &place.path);
        }
        self.record(&place.path, None, Act::NameDirectory)?;
        stat::mkdirat(dir, name, new_mode(caller, dir, mode)?)?;
        if self.contract.region(&place.path) == Region::Markdown {
            let (made, mut known) = (look_up(dir, name)?, lock(&self.made_directories));
            let has_room = known.len() < MAX_MADE;
            known.extend(made.filter(|_| has_room).map(|made| made.id()));
        }
        Ok(Reply::Done)
    }

    pub(super) fn make_node(&self, caller: &Caller, at: &At, mode: u32) -> Outcome {
        let kind = match mode & libc::S_IFMT {
            0 | libc::S_IFREG => SFlag::S_IFREG,
            libc::S_IFIFO => SFlag::S_IFIFO,
            libc::S_IFSOCK => SFlag::S_IFSOCK,
            _ => return Err(Errno::EPERM),
        };
        let place = self.locate(caller, at, false)?;
        self.create(&place, kind, false, |dir, name| {
            stat::mknodat(dir, name, kind, new_mode(caller, dir, mode)?, 0)
        })?;
        Ok(Reply::Done)
    }

    pub(super) fn symlink(&self, caller: &Caller, at: &At, target: &[u8]) -> Outcome {
        let place = self.locate(caller, at, false)?;
        self.create(&place, SFlag::S_IFLNK, false, |dir, name| {
            unistd::symlinkat(OsStr::from_bytes(target), dir, name)
        })?;
        Ok(Reply::Done)
    }

    pub(super) fn link(&self, caller: &Caller, from: &At, to: &At, follow: bool) -> Outcome {
        let (source, place) = (
            self.locate(caller, from, follow || from.ends_in_slash())?,
            self.locate(caller, to, false)?,
        );
        let object = source.existing()?;
        place.vacancy()?;
        if object.is(SFlag::S_IFDIR) {
            return Err(Errno::EPERM);
        } else if self.is_own(&source) != self.is_own(&place)
            || !source.is_nameless() && !self.may_alter(&source, object)
        {
            // The new name would be an unwatched way to write the old, in this run or a later one.
            // This errno makes tools copy instead.
            return Err(Errno::EXDEV);
        } else if !source.is_nameless() {
            self.record(&source.path, Some(object), Act::Move)?;
        }
        self.create(&place, file_type(&object.stat), false, |dir, name| {
            let (own, link) = own_link(&object.fd)?;
            unistd::linkat(own, &link, dir, name, AtFlags::AT_SYMLINK_FOLLOW)
        })?;
        Ok(Reply::Done)
    }

    pub(super) fn remove(&self, caller: &Caller, at: &At, directory: bool) -> Outcome {
        let place = self.locate(caller, at, false)?;
        let object = place.existing()?;
        let ((dir, name), how) = match (&place.entry, directory, object.is(SFlag::S_IFDIR)) {
            (_, false, true) => return Err(Errno::EISDIR),
            (_, wanted, false) if wanted || place.must_be_directory => return Err(Errno::ENOTDIR),
            (None, ..) => return Err(Errno::EINVAL),
            (Some(entry), true, _) => (entry, UnlinkatFlags::RemoveDir),
            (Some(entry), false, _) => (entry, UnlinkatFlags::NoRemoveDir),
        };
        if !self.may_unname(&place, object) {
            return self.refuse(Operation::Delete, &place.path);
        }
        self.record(&place.path, Some(object), Act::Name)?;
        self.journal.removing(&place.path, || unistd::unlinkat(dir, name, how))?;
        Ok(Reply::Done)
    }
}
