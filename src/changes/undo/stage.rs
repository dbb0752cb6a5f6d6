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
use stockade_keeper::sys::fd::proc_path;

use super::history::Move;
use crate::changes::attributes;
use crate::changes::source::Source;
use crate::changes::version::{Found, MAX_SMALL, Version, is_dir};
use crate::files::dir::{Dir, split};

fn parent_of(path: &Path) -> io::Result<(Dir, &OsStr)> {
    let (parent, name) = split(path)?;
    Ok((Dir::open_exactly(parent)?, name))
}

pub fn discard(staged: &Path) {
    let _ = parent_of(staged).and_then(|(dir, name)| dir.remove(name));
}

fn held(path: &Path) -> io::Result<Found> {
    Ok(Found::at(path)?.ok_or(Errno::ENOENT)?)
}

/// Gives a file the owner, the extended attributes and the mode of `wanted`, with `added` bits.
pub fn set_metadata(file: &Found, wanted: &Version, added: u32) -> io::Result<()> {
    let (uid, gid) = (Some(wanted.owner.0.into()), Some(wanted.owner.1.into()));
    let is_owned = file.version().owner == wanted.owner
        || unistd::fchownat(&file.handle, "", uid, gid, AtFlags::AT_EMPTY_PATH).is_ok();
    if file.metadata.is_symlink() {
        return Ok(());
    }
    if let Some(wanted) = &wanted.attributes
        && attributes::read(&file.handle).ok().as_ref() != Some(wanted)
    {
        // It takes the right to write the file.
        file.set_mode(file.version().mode | libc::S_IRUSR | libc::S_IWUSR)?;
        attributes::set(&file.handle, wanted)?;
    }
    let dropped =
        if is_owned || file.metadata.is_dir() { 0 } else { libc::S_ISUID | libc::S_ISGID };
    file.set_mode(wanted.mode & !dropped | added)
}

fn link(file: &Found, dir: &Dir, name: &OsStr) -> nix::Result<()> {
    unistd::linkat(AT_FDCWD, &proc_path(&file.handle), dir, name, AtFlags::AT_SYMLINK_FOLLOW)
}

/// Gives a file another name, which must be free.
pub fn link_at(file: &Found, path: &Path) -> io::Result<()> {
    let (dir, name) = parent_of(path)?;
    Ok(link(file, &dir, name)?)
}

/// Makes a file or a link with this content, and the time of `like`.
/// It is on the disk when this returns, as it must be before another file goes for it.
fn write(dir: &Dir, name: &OsStr, like: &Version, content: &Source) -> io::Result<()> {
    let mut file = None;
    if like.is(libc::S_IFLNK) {
        unistd::symlinkat(OsStr::from_bytes(&content.bytes()?), dir, name)?;
    } else {
        content.write_to(file.insert(dir.create_file(name.as_ref(), 0o600)?))?;
    }
    let time = TimeSpec::new(like.modified.0, like.modified.1);
    stat::utimensat(dir, name, &TimeSpec::UTIME_OMIT, &time, UtimensatFlags::NoFollowSymlink)?;
    file.map_or(Ok(()), |file| file.sync_all())
}

/// Where a target's content comes from.
pub enum Origin {
    /// The very file, which gets one more name.
    Twin(Found),
    CopyOf(Found),
    Saved(Source),
    /// It has none.
    Node,
}

pub fn stage(path: &Path, target: &Version, origin: Origin) -> io::Result<()> {
    let (dir, name) = parent_of(path)?;
    dir.remove(name)?;
    match origin {
        Origin::Twin(twin) if link(&twin, &dir, name).is_ok() => return Ok(()),
        Origin::Twin(file) | Origin::CopyOf(file) => match file.source() {
            Ok(content) => write(&dir, name, target, &content)?,
            // A file that cannot be read can still be given back.
            Err(error) => return link(&file, &dir, name).map_err(|_| error),
        },
        Origin::Saved(content) => write(&dir, name, target, &content)?,
        Origin::Node => {
            stat::mknodat(&dir, name, SFlag::from_bits_truncate(target.mode), Mode::S_IRUSR, 0)?;
        }
    }
    let made = held(path)?;
    if target.sha256.is_some() && !made.version_beside(&[Some(target)]).has_content_of(target) {
        return Err(io::Error::other("its saved copy is damaged"));
    }
    set_metadata(&made, target, 0)
}

/// Keeps `file` as `kept`, beneath `root`. Unless it `lives_on` under another name, the file itself is
/// kept, so that not even a write at the last moment is lost.
pub fn keep(file: &Found, root: &Path, kept: &Path, lives_on: bool) -> io::Result<()> {
    const PARTIAL: &str = "partial";
    let (root_dir, (parent, name)) = (Dir::open(root)?, split(kept)?);
    let dir = root_dir.make_dirs(parent.strip_prefix(root).map_err(io::Error::other)?)?;
    if dir.contains(name.as_ref()) || !lives_on && link(file, &dir, name).is_ok() {
        return Ok(());
    }
    let content = match file.source() {
        Ok(content) => content,
        Err(error) => return link(file, &dir, name).map_err(|_| error),
    };
    root_dir.remove(PARTIAL.as_ref())?;
    // The plan has its mode and attributes.
    write(&root_dir, PARTIAL.as_ref(), &file.version(), &content)?;
    Ok(fcntl::renameat(&root_dir, PARTIAL, &dir, name)?)
}

/// Keeps a version from the run's pack as `kept`, beneath `root`.
pub fn keep_saved(version: &Version, content: &Source, root: &Path, kept: &Path) -> io::Result<()> {
    let (parent, name) = split(kept)?;
    let dir = Dir::open(root)?.make_dirs(parent.strip_prefix(root).map_err(io::Error::other)?)?;
    dir.remove(name)?;
    write(&dir, name, version, content)
}

/// Frees the path, unless the target can take the place of what is there in one step.
pub fn clear(planned: &Move) -> io::Result<()> {
    let Some(now) = Found::at(&planned.path)? else { return Ok(()) };
    let (is_directory, target) = (now.metadata.is_dir(), planned.target.as_ref());
    if target.is_some() && is_directory == is_dir(target) {
        return Ok(());
    }
    let (dir, name) = parent_of(&planned.path)?;
    let how = if is_directory { UnlinkatFlags::RemoveDir } else { UnlinkatFlags::NoRemoveDir };
    Ok(unistd::unlinkat(&dir, name, how)?)
}

/// Puts the target in its place. A directory is left open, for what it is to hold.
pub fn place(planned: &Move, staged: &Path) -> io::Result<()> {
    let Move { path, target: Some(target), .. } = planned else { return Ok(()) };
    let (dir, name) = parent_of(path)?;
    if target.is(libc::S_IFDIR) {
        if Found::directory_at(path).is_none() {
            stat::mkdirat(&dir, name, Mode::S_IRWXU)?;
        }
        return set_metadata(&held(path)?, target, libc::S_IRWXU);
    } else if planned.is_in_place() {
        return set_metadata(&held(path)?, target, 0);
    }
    let (staging, staged) = parent_of(staged)?;
    // Build tools must see that it changed. Git compares times with its index's, and a file that
    // has no digest is known by its time. A large one that is only renamed may lack one under its
    // other name.
    let is_renamed = planned.twin.is_some() && target.length > MAX_SMALL;
    if target.sha256.is_some() && planned.git_dir.is_none() && !is_renamed {
        let now = TimeSpec::UTIME_NOW;
        let _ = stat::utimensat(&staging, staged, &now, &now, UtimensatFlags::NoFollowSymlink);
    }
    fcntl::renameat(&staging, staged, &dir, name)?;
    // Renaming one name of a file onto another leaves both.
    staging.remove(staged)
}
