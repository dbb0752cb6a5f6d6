//! Opening a file with the intent to write it.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use nix::errno::Errno;
use nix::fcntl::{self, FcntlArg, OFlag};
use nix::sys::stat::{Mode, SFlag, fstat};

use super::call::At;
use super::caller::Caller;
use super::judge::new_mode;
use super::locate::{Object, Place, own_link};
use super::{Broker, Outcome, Reply};
use crate::contract::decide::Region;
use crate::receipt::Operation;

/// Programs set these for themselves at start-up and carry on when they cannot.
const UNREMARKABLE: [&str; 3] = ["comm", "coredump_filter", "oom_score_adj"];

/// The device and inode of each standard stream that is open for writing.
pub fn outputs() -> Vec<(u64, u64)> {
    let (stdin, stdout, stderr) = (io::stdin(), io::stdout(), io::stderr());
    let streams = [stdin.as_fd(), stdout.as_fd(), stderr.as_fd()].into_iter();
    let writable = streams.filter(|fd| {
        fcntl::fcntl(fd, FcntlArg::F_GETFL).is_ok_and(|flags| flags & libc::O_ACCMODE != 0)
    });
    writable.filter_map(|fd| fstat(fd).ok()).map(|stat| (stat.st_dev, stat.st_ino)).collect()
}

/// Opens the very file that was judged, without blocking and without taking a terminal.
pub fn reopen(fd: &OwnedFd, flags: OFlag) -> nix::Result<OwnedFd> {
    let flags = flags - (OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_NOFOLLOW);
    let safe = OFlag::O_NONBLOCK | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
    let (own, link) = own_link(fd)?;
    let opened = fcntl::openat(own, &link, flags | safe, Mode::empty())?;
    fcntl::fcntl(&opened, FcntlArg::F_SETFL(flags)).map(|_| opened)
}

pub fn give(fd: OwnedFd, flags: OFlag) -> Reply {
    Reply::Give { fd, replaced: None, cloexec: flags.contains(OFlag::O_CLOEXEC) }
}

/// With both bits set a file is opened for neither reading nor writing, and Landlock checks neither.
fn writes(flags: OFlag) -> bool {
    matches!(flags & OFlag::O_ACCMODE, OFlag::O_WRONLY | OFlag::O_RDWR)
}

impl Broker {
    pub(super) fn open(&self, caller: &Caller, at: &At, flags: OFlag, mode: u32) -> Outcome {
        if flags.contains(OFlag::O_PATH) {
            return Ok(Reply::Proceed);
        } else if !flags.intersects(OFlag::O_ACCMODE | OFlag::O_CREAT | OFlag::O_TRUNC) {
            return self.open_to_read(caller, at, flags);
        }
        // Before Linux 6.2, Landlock lets a read-only open truncate any readable file.
        let may_proceed = writes(flags) || !flags.contains(OFlag::O_TRUNC);
        let exclusive = flags.contains(OFlag::O_CREAT | OFlag::O_EXCL);
        let place = self.locate(
            caller,
            at,
            !exclusive && (!flags.contains(OFlag::O_NOFOLLOW) || at.ends_in_slash()),
        )?;
        match &place.object {
            _ if self.is_own(&place) && may_proceed && !place.through_proc => Ok(Reply::Proceed),
            Some(dir) if flags.contains(OFlag::O_TMPFILE) => {
                self.open_unnamed(caller, &place, dir, flags, mode)
            }
            Some(_) if exclusive => Err(Errno::EEXIST),
            Some(object) if object.is(SFlag::S_IFLNK) => Err(Errno::ELOOP),
            Some(object) if object.is(SFlag::S_IFDIR) => Err(Errno::EISDIR),
            Some(_) if !writes(flags) && may_proceed => self.open_to_read(caller, at, flags),
            Some(object) => self.open_existing(&place, object, flags, may_proceed),
            None if !flags.contains(OFlag::O_CREAT) => Err(Errno::ENOENT),
            None if place.must_be_directory => Err(Errno::EISDIR),
            None => {
                let created = self.create(&place, SFlag::S_IFREG, exclusive, |dir, name| {
                    let only_new = OFlag::O_EXCL | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
                    fcntl::openat(dir, name, flags | only_new, new_mode(caller, dir, mode)?)
                });
                match created {
                    // Another process made it first, so it has to be judged as what it is.
                    Err(Errno::EEXIST) if !exclusive => Ok(Reply::Wait),
                    Ok(fd) if exclusive && mode & 0o111 == 0 => {
                        Ok(Reply::GiveNew { fd, cloexec: flags.contains(OFlag::O_CLOEXEC) })
                    }
                    created => created.map(|fd| give(fd, flags)),
                }
            }
        }
    }

    fn open_existing(
        &self,
        place: &Place,
        object: &Object,
        flags: OFlag,
        may_proceed: bool,
    ) -> Outcome {
        let is_output = self.outputs.contains(&object.id());
        if self.may_alter(place, object) && place.path.is_absolute() {
            self.record_altered(place, object)?;
            return match reopen(&object.fd, flags) {
                // A FIFO with no reader yet, or a file that someone holds a lease on.
                Err(Errno::ENXIO)
                    if object.is(SFlag::S_IFIFO) && !flags.contains(OFlag::O_NONBLOCK) =>
                {
                    Ok(Reply::Wait)
                }
                Err(Errno::EAGAIN) if !flags.contains(OFlag::O_NONBLOCK) => Ok(Reply::Wait),
                opened => opened.map(|fd| give(fd, flags)),
            };
        } else if may_proceed && (is_output || place.is_nameless()) {
            return Ok(Reply::Proceed);
        } else if may_proceed && self.contract.region(&place.path) == Region::Device {
            return self.open_device(place, object, flags);
        } else if place.path.starts_with("/proc")
            && UNREMARKABLE.iter().any(|name| place.path.ends_with(name))
        {
            return Err(Errno::EACCES);
        }
        self.refuse(Operation::Write, &place.path)
    }

    /// `O_TMPFILE`. The file's name is judged when it gets one.
    fn open_unnamed(
        &self,
        caller: &Caller,
        place: &Place,
        dir: &Object,
        flags: OFlag,
        mode: u32,
    ) -> Outcome {
        let inside = place.path.join("unnamed");
        if self.terms(&inside, SFlag::S_IFREG, true).is_none() {
            return self.refuse(Operation::Write, &place.path);
        }
        let mode = new_mode(caller, &dir.fd, mode)?;
        fcntl::openat(&dir.fd, ".", flags | OFlag::O_CLOEXEC, mode).map(|fd| give(fd, flags))
    }

    /// Reads are trapped only for the sake of grants that Landlock cannot hold a rule for:
    /// a file that is replaced when saved, or a path that does not exist yet.
    fn open_to_read(&self, caller: &Caller, at: &At, flags: OFlag) -> Outcome {
        if !self.contract.traps_reads {
            return Ok(Reply::Proceed);
        }
        let Ok(place) = self.locate(caller, at, !flags.contains(OFlag::O_NOFOLLOW)) else {
            return Ok(Reply::Proceed);
        };
        let granted = self.contract.files.iter().any(|grant| place.path.starts_with(grant))
            || self.journal.is_scratch(&place.path);
        match place
            .object
            .filter(|object| granted && (object.is(SFlag::S_IFREG) || object.is(SFlag::S_IFDIR)))
        {
            Some(object) => reopen(&object.fd, flags).map(|fd| give(fd, flags)),
            None => Ok(Reply::Proceed),
        }
    }
}
