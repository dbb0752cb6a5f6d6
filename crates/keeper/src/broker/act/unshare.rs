//! Gives one name of a hard-linked file a copy of its own, so that a change through that name leaves
//! the others as they were. They may lie outside the grants, as a package store's do.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;

use nix::errno::Errno;
use nix::fcntl::{self, AtFlags, OFlag};
use nix::sys::stat::{self, Mode};
use nix::sys::time::TimeSpec;
use nix::unistd::{self, Gid, UnlinkatFlags};

use super::{Actor, name_of};
use crate::broker::resolve::{Name, ResolvedPath};
use crate::sys::fd::proc_path;
use crate::sys::held::{HeldFile, magic_link};
use crate::sys::{errno_of, files, lock};

/// A copy with the same content, mode, group, attributes and times, and no name yet.
/// This takes as long as the file is large, so the caller holds no turn at the gate.
pub fn copy(target: &ResolvedPath) -> nix::Result<HeldFile> {
    let (original, Name { dir, .. }) = (target.existing()?, name_of(target)?);
    let flags = OFlag::O_TMPFILE | OFlag::O_WRONLY | OFlag::O_CLOEXEC;
    let mut copy = File::from(fcntl::openat(dir, ".", flags, Mode::S_IRUSR | Mode::S_IWUSR)?);
    let mut content = File::from(original.open(OFlag::O_RDONLY | OFlag::O_NONBLOCK)?);
    io::copy(&mut content, &mut copy).map_err(errno_of)?;

    let (copy, stat) = (OwnedFd::from(copy), &original.stat);
    // A user can give a file only to one of their own groups.
    let _ = unistd::fchown(&copy, None, Some(Gid::from_raw(stat.st_gid)));
    files::copy_attributes(&proc_path(&original.fd), &proc_path(&copy))?;
    // The set-id bits go, as they would at the first write.
    stat::fchmod(&copy, Mode::from_bits_truncate(stat.st_mode) - Mode::S_ISUID - Mode::S_ISGID)?;
    let accessed = TimeSpec::new(stat.st_atime, stat.st_atime_nsec);
    stat::futimens(&copy, &accessed, &TimeSpec::new(stat.st_mtime, stat.st_mtime_nsec))?;
    // A descriptor that is open for writing would keep the file from being executed.
    HeldFile::new(HeldFile::new(copy)?.open(OFlag::O_PATH)?)
}

/// Puts the copy in the original's place, unless another call has changed that name meanwhile.
/// The caller runs alone.
pub fn install(actor: &Actor, target: &ResolvedPath, copy: &HeldFile) -> nix::Result<()> {
    let (original, Name { dir, name }) = (target.existing()?, name_of(target)?);
    if HeldFile::named(dir, name)?.is_none_or(|now| now.id() != original.id()) {
        return Ok(());
    }
    // A link cannot replace a name, so the copy has a scratch name for a moment.
    let passing = format!(".stockade-copy-{}", copy.stat.st_ino);
    let (passing_path, (links, link)) =
        (target.path.with_file_name(&passing), magic_link(&copy.fd)?);
    actor.scratch.make(&passing_path, || {
        unistd::linkat(links, &link, dir, passing.as_str(), AtFlags::AT_SYMLINK_FOLLOW)
    })?;
    let rename = || fcntl::renameat(dir, passing.as_str(), dir, name);
    if let Err(errno) = actor.scratch.remove(&passing_path, rename) {
        let unlink = || unistd::unlinkat(dir, passing.as_str(), UnlinkatFlags::NoRemoveDir);
        return actor.scratch.remove(&passing_path, unlink).and(Err::<(), Errno>(errno));
    }
    lock(&actor.inventory.copies).insert((original.id(), target.path.clone()), copy.id());
    Ok(())
}
