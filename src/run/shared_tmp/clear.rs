//! Takes a run's names out of the shared directories, at its end or in recovery.
//! Only a name that the run's own file still has is touched, and no link is followed.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::fcntl::OFlag;
use nix::unistd::geteuid;
use rustix::fs::{RenameFlags, renameat_with};
use rustix::io::Errno;
use stockade_keeper::sys::dir::open_from;
use stockade_keeper::sys::fd::proc_path;

use crate::contract::shared_tmp::SharedDir;
use crate::files::dir::{Dir, MAX_DEPTH, remove_tree, split};
use crate::plan::{RunPaths, shared_tmp};
use crate::session::copy::copy_data;
use crate::session::tmp_names::TmpNames;

/// Returns where what was in /tmp is kept, if anything was.
pub fn clear(
    dirs: &[SharedDir],
    paths: &RunPaths,
    names: &TmpNames,
    warnings: &mut Vec<String>,
) -> Option<PathBuf> {
    // The spares go first, so that a claim which is still being answered makes no name.
    for pool in dirs.iter().map(|dir| shared_tmp::pool(dir, paths)) {
        if is_ours(&pool)
            && let Err(error) = remove_tree(&pool)
        {
            warnings.push(format!("cannot remove {}: {error}", pool.display()));
        }
    }
    let read = names.each_current(|path| {
        let Some(dir) = dirs.iter().find(|dir| path.parent() == Some(&dir.path)) else { return };
        let aside = shared_tmp::pool(dir, paths).with_extension("kept");
        let warning = match take_away(dir, path, &names.kept, &aside) {
            Ok(warning) => warning,
            Err(error) => Some(format!("{} stays where it is: {error}", path.display())),
        };
        if let Some(warning) = warning
            && !warnings.contains(&warning)
        {
            warnings.push(warning);
        }
    });
    if let Err(error) = read.and_then(|()| remove_tree(&names.list)) {
        warnings.push(format!("the run's names may still be in /tmp and /dev/shm: {error}"));
    }
    if names.kept.exists() { Some(names.kept.clone()) } else { None }
}

/// By the time of a recovery, another user may have made something under such a name.
pub fn is_ours(dir: &Path) -> bool {
    dir.symlink_metadata().is_ok_and(|it| it.is_dir() && it.uid() == geteuid().as_raw())
}

/// Returns a warning if the entry had to go to `aside`, since the session could not take it.
fn take_away(
    shared: &SharedDir,
    path: &Path,
    kept: &Path,
    aside: &Path,
) -> io::Result<Option<String>> {
    let (from, (_, name)) = (Dir::open_exactly(&shared.path)?, split(path)?);
    let top = path.symlink_metadata()?;
    open_up(&from, name, &top, 0)?;
    // A socket or a FIFO means nothing without its process.
    if shared.is_memory || !top.is_dir() && !top.is_file() {
        return from.remove(name).map(|()| None);
    }
    let Err(error) = keep(&from, name, kept) else { return Ok(None) };
    // The name has to be free for the next run, and the work must not be lost.
    if !is_ours(aside) {
        DirBuilder::new().mode(0o700).create(aside)?;
    }
    renameat_with(&from, name, Dir::open_exactly(aside)?, name, RenameFlags::NOREPLACE)?;
    let (path, aside) = (path.display(), aside.display());
    Ok(Some(format!("{path} is now in {aside}, since the session could not take it: {error}")))
}

/// Lets the owner read and move all of a tree. Fails if it holds what the run cannot have made.
fn open_up(dir: &Dir, name: &OsStr, top: &Metadata, depth: usize) -> io::Result<()> {
    let held = open_from(dir, name.as_ref(), OFlag::O_NOFOLLOW)?;
    let found = proc_path(&held).metadata()?;
    if found.uid() != top.uid() || found.is_dir() && found.dev() != top.dev() {
        return Err(io::Error::other("it holds another user's file, or a mount"));
    }
    let needed = if found.is_dir() { 0o700 } else { 0o400 };
    if found.mode() & needed != needed && !found.is_symlink() {
        fs::set_permissions(proc_path(&held), Permissions::from_mode(found.mode() | needed))?;
    }
    if found.is_dir() && depth < MAX_DEPTH {
        let inner = dir.subdir(name.as_ref())?;
        inner.each_entry(|name, _| open_up(&inner, name, top, depth + 1))?;
    }
    Ok(())
}

fn keep(from: &Dir, name: &OsStr, kept: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(kept)?;
    let into = Dir::open(kept)?;
    match renameat_with(from, name, &into, name, RenameFlags::NOREPLACE) {
        // The second is met when a crash has interrupted a copy.
        Err(Errno::XDEV | Errno::EXIST) => {
            copy(from, &into, name, 0)?;
            from.remove(name)
        }
        moved => Ok(moved?),
    }
}

fn copy(from: &Dir, into: &Dir, name: &OsStr, depth: usize) -> io::Result<()> {
    let name = Path::new(name);
    let found = proc_path(from).join(name).symlink_metadata()?;
    if found.is_symlink() {
        into.create_link(name, &from.read_link(name)?)
    } else if found.is_file() {
        let copy = into.create_file(name, found.mode() & 0o777)?;
        copy_data(&from.open_file(name)?, &copy)?;
        copy.set_modified(found.modified()?)
    } else if !found.is_dir() {
        Ok(())
    } else if depth == MAX_DEPTH {
        Err(io::Error::other("it is nested too deeply"))
    } else {
        let (from, into) = (from.subdir(name)?, into.make_dirs(name)?);
        from.each_entry(|name, _| copy(&from, &into, name, depth + 1))
    }
}
