//! The steps of an undo on one path. None follows a link, and each can be repeated.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{self, AT_FDCWD, AtFlags};
use nix::sys::stat::{self, Mode, SFlag, UtimensatFlags};
use nix::sys::time::TimeSpec;
use nix::unistd::{self, UnlinkatFlags};

use super::Change;
use super::pack::Pack;
use super::version::{Found, Version, is_dir};
use crate::files::dir::Dir;
use stockade_keeper::sys::fd::proc_path;

fn parent_of(path: &Path) -> io::Result<(Dir, &OsStr)> {
    let (parent, name) = crate::files::dir::split(path)?;
    Ok((Dir::open_exactly(parent)?, name))
}

/// Frees a name that is undo's own, and makes the directories on the way to it.
fn vacate(path: &Path, mode: u32) -> io::Result<(Dir, &OsStr)> {
    let missing = path.ancestors().skip(1).take_while(|dir| Found::directory_at(dir).is_none());
    for dir in missing.collect::<Vec<_>>().into_iter().rev() {
        let (above, name) = parent_of(dir)?;
        stat::mkdirat(&above, name, Mode::from_bits_truncate(mode))?;
    }
    let (dir, name) = parent_of(path)?;
    dir.remove(name).map(|()| (dir, name))
}

pub fn discard(staged: &Path) {
    let _ = parent_of(staged).and_then(|(dir, name)| dir.remove(name));
}

/// Gives what is at `path` the owner and the mode of the original, with `added` bits.
pub fn set_owner_and_mode(path: &Path, original: &Version, added: u32) -> io::Result<()> {
    let made = Found::at(path)?.ok_or(Errno::ENOENT)?;
    let (uid, gid) = (Some(original.owner.0.into()), Some(original.owner.1.into()));
    let is_owned = made.version().owner == original.owner
        || unistd::fchownat(&made.handle, "", uid, gid, AtFlags::AT_EMPTY_PATH).is_ok();
    let dropped =
        if is_owned || made.metadata.is_dir() { 0 } else { libc::S_ISUID | libc::S_ISGID };
    if made.metadata.is_symlink() {
        Ok(())
    } else {
        made.set_mode(original.mode & !dropped | added)
    }
}

/// Gives `file` another name. Returns false if it had to be copied.
fn link_or_copy(file: &Found, dir: &Dir, name: &OsStr) -> io::Result<bool> {
    let follow = AtFlags::AT_SYMLINK_FOLLOW;
    if unistd::linkat(AT_FDCWD, &proc_path(&file.handle), dir, name, follow).is_ok() {
        return Ok(true);
    } else if file.metadata.is_symlink() {
        unistd::symlinkat(&*fcntl::readlinkat(&file.handle, "")?, dir, name)?;
    } else {
        io::copy(&mut file.open()?, &mut dir.create_file(name.as_ref(), 0o600)?)?;
    }
    Ok(false)
}

/// Makes `original` at `path`: from `twin`, which is the same, or else from its saved copy.
pub fn stage(path: &Path, original: &Version, twin: Option<Found>, pack: &Pack) -> io::Result<()> {
    let (dir, name) = vacate(path, 0o777)?;
    match (twin, original.content) {
        (Some(twin), _) if original.has_content() => {
            if link_or_copy(&twin, &dir, name)? {
                return Ok(());
            }
        }
        (_, Some(span)) if original.is(libc::S_IFLNK) => {
            unistd::symlinkat(OsStr::from_bytes(&pack.bytes(span)?), &dir, name)?;
        }
        (_, Some(span)) => {
            io::copy(&mut pack.read(span)?, &mut dir.create_file(name.as_ref(), 0o600)?)?;
        }
        _ if original.has_content() => return Err(io::Error::other("its only copy is gone")),
        _ => stat::mknodat(&dir, name, SFlag::from_bits_truncate(original.mode), Mode::S_IRUSR, 0)?,
    }
    let made = Found::at(path)?.ok_or(Errno::ENOENT)?.version_beside(&[Some(original)]);
    if original.sha256.is_some() && made.sha256 != original.sha256 {
        return Err(io::Error::other("its saved copy is damaged"));
    }
    set_owner_and_mode(path, original, 0)
}

/// Keeps the file at `path`, if there is one, as `kept`. Returns whether there was.
pub fn set_aside(path: &Path, kept: &Path) -> io::Result<bool> {
    let Some(file) = Found::at(path)?.filter(|it| it.version().has_content()) else {
        return Ok(false);
    };
    let (dir, name) = vacate(kept, 0o700)?;
    link_or_copy(&file, &dir, name).map(|_| true)
}

/// Frees the path, unless the original can take the place of what is there in one step.
pub fn clear(change: &Change) -> io::Result<()> {
    let Some(now) = Found::at(&change.path)? else { return Ok(()) };
    let (is_directory, before) = (now.metadata.is_dir(), change.before.as_ref());
    if before.is_some() && is_directory == is_dir(before) {
        return Ok(());
    }
    let (dir, name) = parent_of(&change.path)?;
    let how = if is_directory { UnlinkatFlags::RemoveDir } else { UnlinkatFlags::NoRemoveDir };
    Ok(unistd::unlinkat(&dir, name, how)?)
}

/// Puts the original in its place. A directory is left open, for what it is to hold.
pub fn place(change: &Change, staged: &Path) -> io::Result<()> {
    let Some(before) = &change.before else { return Ok(()) };
    if before.is(libc::S_IFDIR) {
        if Found::directory_at(&change.path).is_none() {
            let (dir, name) = parent_of(&change.path)?;
            stat::mkdirat(&dir, name, Mode::S_IRWXU)?;
        }
        return set_owner_and_mode(&change.path, before, libc::S_IRWXU);
    }
    let ((dir, name), (staging, staged)) = (parent_of(&change.path)?, parent_of(staged)?);
    // Build tools must see that it changed. One that was not saved is known by its time.
    if before.sha256.is_some() {
        let now = TimeSpec::UTIME_NOW;
        let _ = stat::utimensat(&staging, staged, &now, &now, UtimensatFlags::NoFollowSymlink);
    }
    fcntl::renameat(&staging, staged, &dir, name)?;
    // Renaming one name of a file onto another leaves both.
    staging.remove(staged)
}
