//! Opens a file and hands it to the caller.
//!
//! Handing it over fails if another of the caller's threads has taken the last free descriptor.
//! So a file is emptied only afterwards, and a new one is taken away again.

use std::os::fd::OwnedFd;
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{self, FcntlArg, OFlag};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::resource::Resource;
use nix::sys::stat::{Mode, SFlag};
use nix::unistd::{self, AccessFlags, UnlinkatFlags};

use super::{Actor, Progress, name_of};
use crate::broker::action::Reply;
use crate::broker::caller::Caller;
use crate::broker::resolve::{Name, ResolvedPath};
use crate::confine::trapped::STAGED_DESCRIPTOR;
use crate::rules::TERMINALS;
use crate::sys::fd::proc_path;
use crate::sys::held::HeldFile;
use crate::sys::{files, lock};

/// These were about the path, and the file is now opened through a link to itself.
pub const PATH_FLAGS: OFlag = OFlag::O_CREAT.union(OFlag::O_EXCL).union(OFlag::O_NOFOLLOW);

pub fn give(caller: &Caller, fd: &OwnedFd, flags: OFlag) -> nix::Result<Progress> {
    let number = caller.give(fd, flags.contains(OFlag::O_CLOEXEC))?;
    Ok(Progress::Done(Reply::Return(number)))
}

pub fn existing(actor: &Actor, target: ResolvedPath, flags: OFlag) -> nix::Result<Progress> {
    let was_named = target.name().is_some() && target.existing()?.stat.st_nlink > 0;
    let file = target.file?;
    if file.stat.st_size == 0 {
        // If the file is new, its maker must not take it away from this caller. It may just have.
        lock(&actor.inventory.undelivered).remove(&target.path);
        if was_named && !file.is_linked() {
            return Ok(Progress::Again);
        }
    }
    let is_writable = matches!(flags & OFlag::O_ACCMODE, OFlag::O_WRONLY | OFlag::O_RDWR);
    // `O_TRUNC` takes the right to write, whatever the file is and is opened for.
    if flags.contains(OFlag::O_TRUNC) && !is_writable {
        unistd::access(&proc_path(&file.fd), AccessFlags::W_OK)?;
    }
    let empties = flags.contains(OFlag::O_TRUNC) && file.is(SFlag::S_IFREG);
    let flags = flags - PATH_FLAGS - OFlag::O_TRUNC;
    let is_read_only = flags & OFlag::O_ACCMODE == OFlag::O_RDONLY;
    let may_wait = !flags.contains(OFlag::O_NONBLOCK);
    if may_wait && is_read_only && file.is(SFlag::S_IFIFO) {
        return Ok(wait_for_other_end(file, flags));
    }

    let opened = match file.open(flags | OFlag::O_NONBLOCK) {
        Err(Errno::ENXIO) if may_wait && file.is(SFlag::S_IFIFO) => {
            return Ok(wait_for_other_end(file, flags));
        }
        Err(Errno::EAGAIN) if may_wait => return Ok(wait_for_lease(file, flags)),
        opened => opened?,
    };
    fcntl::fcntl(&opened, FcntlArg::F_SETFL(flags))?;
    let mut writer = None;
    if empties && !is_writable {
        writer = Some(file.open(OFlag::O_WRONLY | OFlag::O_NONBLOCK)?);
    }
    let given = give(actor.caller, &opened, flags)?;
    if empties {
        unistd::ftruncate(writer.unwrap_or(opened), 0)?;
    }
    Ok(given)
}

/// A real, blocking open, so that whoever opens the FIFO's other end sees that this one waits.
fn wait_for_other_end(fifo: HeldFile, flags: OFlag) -> Progress {
    Progress::Blocks(Box::new(move |caller| give(caller, &fifo.open(flags)?, flags)))
}

/// An open blocks until the lease's holder has given it up. The call is then judged afresh.
pub fn wait_for_lease(file: HeldFile, flags: OFlag) -> Progress {
    Progress::Blocks(Box::new(move |_| file.open(flags).map(|_| Progress::Again)))
}

pub fn new(
    actor: &Actor,
    target: &ResolvedPath,
    is_scratch: bool,
    flags: OFlag,
    mode: Mode,
) -> nix::Result<Progress> {
    let Name { dir, name } = name_of(target)?;
    let undelivered = &actor.inventory.undelivered;
    lock(undelivered).insert(target.path.clone());
    // With `O_EXCL` no link is followed, and no file is opened that has not been judged.
    let create = || fcntl::openat(dir, name, flags | OFlag::O_EXCL | OFlag::O_CLOEXEC, mode);
    let created = actor.give_name(target, is_scratch, create);
    let given =
        created.as_ref().map_err(|errno| *errno).and_then(|fd| give(actor.caller, fd, flags));

    let mut undelivered = lock(undelivered);
    let is_unused = undelivered.remove(&target.path);
    match given {
        Err(Errno::EMFILE) if created.is_ok() && is_unused => {
            let remove = || unistd::unlinkat(dir, name, UnlinkatFlags::NoRemoveDir);
            actor.scratch.remove(&target.path, remove).and(Err(Errno::EMFILE))
        }
        // Another process made it first, so it has to be judged as what it is.
        Err(Errno::EEXIST) if !flags.contains(OFlag::O_EXCL) => Ok(Progress::Again),
        given => given,
    }
}

pub fn staged(
    actor: &Actor,
    target: &ResolvedPath,
    flags: OFlag,
    mode: Option<Mode>,
) -> nix::Result<Progress> {
    let caller = actor.caller;
    let is_free = matches!(caller.file(STAGED_DESCRIPTOR), Err(Errno::EBADF));
    if !is_free || caller.limit(Resource::RLIMIT_NOFILE) <= STAGED_DESCRIPTOR as u64 {
        return Err(Errno::EMFILE);
    }
    let opened = match mode {
        Some(mode) => {
            let Name { dir, name } = name_of(target)?;
            fcntl::openat(dir, name, OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC, mode)?
        }
        None => target.existing()?.open(OFlag::O_RDONLY | OFlag::O_NONBLOCK)?,
    };
    caller.replace(STAGED_DESCRIPTOR, &opened, flags.contains(OFlag::O_CLOEXEC))?;
    Ok(Progress::Done(Reply::Return(STAGED_DESCRIPTOR)))
}

pub fn in_memory(actor: &Actor, content: &str, flags: OFlag) -> nix::Result<Progress> {
    let file = memfd_create("stockade", MFdFlags::MFD_CLOEXEC)?;
    nix::sys::uio::pwrite(&file, content.as_bytes(), 0)?;
    give(actor.caller, &file, flags)
}

pub fn unnamed(
    actor: &Actor,
    dir: &ResolvedPath,
    flags: OFlag,
    mode: Mode,
) -> nix::Result<Progress> {
    let opened = fcntl::openat(&dir.existing()?.fd, ".", flags | OFlag::O_CLOEXEC, mode)?;
    give(actor.caller, &opened, flags)
}

pub fn terminal(actor: &Actor, master: &Path, flags: OFlag) -> nix::Result<Progress> {
    // The kernel finds the terminals' directory from the master's path, so it is opened by that.
    let own_flags = (flags | OFlag::O_NOCTTY | OFlag::O_CLOEXEC) - OFlag::O_CREAT;
    let master = fcntl::open(master, own_flags, Mode::empty())?;
    let other_side = Path::new(TERMINALS).join(files::terminal_number(&master)?.to_string());
    if let Some(other_side) = HeldFile::at(&other_side)? {
        lock(&actor.inventory.terminals).add(other_side);
    }
    give(actor.caller, &master, flags)
}
