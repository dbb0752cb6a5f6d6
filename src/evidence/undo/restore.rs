//! Takes a run's changes back. Every file is first made ready beside its place, and only then is
//! anything removed or replaced. Each step can be repeated, so an interrupted undo is just run again.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{self, AT_FDCWD, AtFlags};
use nix::sys::stat::{self, Mode, SFlag};
use nix::unistd::{self, UnlinkatFlags};
use serde::Serialize;

use super::pack::{self, Pack};
use super::version::{self, Found, Version, is_dir};
use super::{Change, LeftOut, Record, index_path, relative};
use crate::error::{Code, Context, Error, Result};
use crate::os_text;
use crate::session::RunDir;
use crate::sys::dir::Dir;
use crate::sys::fd::proc_path;

const OPEN: u32 = libc::S_IRWXU;

/// What an undo does, by path.
#[derive(Default, Serialize)]
pub struct Report {
    #[serde(with = "os_text")]
    pub restored: Vec<PathBuf>,
    #[serde(with = "os_text")]
    pub removed: Vec<PathBuf>,
    /// Of those, the ones that changed after the run.
    #[serde(with = "os_text")]
    pub conflicts: Vec<PathBuf>,
    /// Directories that the run made, and that hold other files too.
    #[serde(with = "os_text")]
    pub not_empty: Vec<PathBuf>,
    pub left_out: Vec<LeftOut>,
}

pub struct Undo {
    record: Record,
    run: PathBuf,
    /// The start of each staged file's name, which the run could not have guessed.
    prefix: String,
    /// The changes that are not yet taken back, by their place in the record.
    pending: Vec<usize>,
    pub report: Report,
}

fn parent_of(path: &Path) -> io::Result<(Dir, &OsStr)> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::EINVAL)?;
    Ok((Dir::open_exactly(parent)?, name))
}

fn holds(path: &Path, wanted: &Version) -> Option<Found> {
    Found::at(path).ok()?.filter(|found| found.version_beside(&[Some(wanted)]).matches(wanted))
}

fn directory_at(path: &Path) -> Option<Found> {
    Found::at(path).ok()?.filter(|found| found.metadata.is_dir())
}

fn set_mode(found: &Found, mode: u32) -> io::Result<()> {
    fs::set_permissions(proc_path(&found.handle), PermissionsExt::from_mode(mode & 0o7777))
}

/// Gives what was just made at `path` the owner and the mode of the original.
fn dress(path: &Path, original: &Version, added: u32) -> io::Result<()> {
    let made = Found::at(path)?.ok_or(Errno::ENOENT)?;
    let (uid, gid) = (Some(original.owner.0.into()), Some(original.owner.1.into()));
    let is_owned = unistd::fchownat(&made.handle, "", uid, gid, AtFlags::AT_EMPTY_PATH).is_ok();
    let dropped = if is_owned { 0 } else { libc::S_ISUID | libc::S_ISGID };
    if made.metadata.is_symlink() {
        Ok(())
    } else {
        set_mode(&made, original.mode & !dropped | added)
    }
}

impl Undo {
    /// Changes nothing. `None` if the run's changes were not observed.
    pub fn plan(run: &RunDir) -> Result<Option<Self>> {
        let Some(record) = Record::of(run)? else { return Ok(None) };
        if directory_at(&record.workspace).is_none() {
            let what = format!("the workspace {} is gone", record.workspace.display());
            return Err(Code::UndoUnavailable.error(what, "Put it back at that path."));
        }
        let digest =
            File::open(index_path(&run.path)).and_then(version::digest).unwrap_or_default();
        let prefix = format!(".stockade-undo-{digest:.12}-");
        let mut report = Report { left_out: record.left_out.clone(), ..Report::default() };
        let mut undo = Self {
            record,
            run: run.path.clone(),
            prefix,
            pending: Vec::new(),
            report: Report::default(),
        };
        for (at, change) in undo.record.changes.iter().enumerate() {
            let sides = [change.before.as_ref(), change.after.as_ref()];
            let now =
                Found::at(&change.path).map(|found| found.map(|it| it.version_beside(&sides)));
            if now.as_ref().is_ok_and(|now| undo.is_done(at, now.as_ref())) {
                continue;
            }
            let path = relative(&change.path, &undo.record.workspace);
            if !now.is_ok_and(|now| undo.is_expected(at, now.as_ref())) {
                report.conflicts.push(path.clone());
            }
            if change.before.is_some() { &mut report.restored } else { &mut report.removed }
                .push(path);
            undo.pending.push(at);
        }
        Ok(Some(Self { report, ..undo }))
    }

    fn is_done(&self, at: usize, now: Option<&Version>) -> bool {
        let Change { before, after, .. } = &self.record.changes[at];
        let is_split = |(before, after): (&Version, &Version)| {
            before.has_content()
                && before.names > 1
                && before.inode != after.inode
                && now.is_some_and(|now| (now.inode, now.modified) == (after.inode, after.modified))
        };
        version::same(before.as_ref(), now)
            && !before.as_ref().zip(after.as_ref()).is_some_and(is_split)
    }

    /// Whether the path is as the run left it, or as an interrupted undo did.
    fn is_expected(&self, at: usize, now: Option<&Version>) -> bool {
        let change = &self.record.changes[at];
        let (before, after) = (change.before.as_ref(), change.after.as_ref());
        match now {
            _ if before.is_some()
                && change.path != self.record.workspace
                && directory_at(self.surviving_parent(&change.path)).is_none() =>
            {
                false
            }
            None if is_dir(before) => !is_dir(after),
            None if after.is_none() => change.is_certain,
            None => before.is_some_and(|before| holds(&self.staged(at), before).is_some()),
            Some(now) if now.is(libc::S_IFDIR) && is_dir(before) => {
                let opened = |side: &Version| side.mode | OPEN == now.mode | OPEN;
                before.into_iter().chain(after).any(opened) || now.mode & 0o777 == OPEN
            }
            Some(now) if now.is(libc::S_IFDIR) => {
                is_dir(after) && (before.is_none() || self.holds_only_changes(&change.path))
            }
            now => change.is_certain && version::same(after, now),
        }
    }

    fn holds_only_changes(&self, path: &Path) -> bool {
        let Ok(dir) = Dir::open_exactly(path) else { return false };
        let mut only = true;
        dir.walk(Path::new(""), &mut |inner, listed| {
            only &= listed.is_ok() && self.record.change_at(&path.join(inner)).is_some();
        });
        only
    }

    /// The nearest directory above `path` that is there both before and after the run.
    fn surviving_parent<'a>(&self, path: &'a Path) -> &'a Path {
        let survives = |it: &Change| {
            is_dir(it.before.as_ref())
                && (is_dir(it.after.as_ref()) || !it.is_certain && directory_at(&it.path).is_some())
        };
        let mut above = path.ancestors().skip(1);
        above.find(|dir| self.record.change_at(dir).is_none_or(survives)).unwrap_or(path)
    }

    fn staged(&self, at: usize) -> PathBuf {
        self.surviving_parent(&self.record.changes[at].path).join(format!("{}{at}", self.prefix))
    }

    /// Overwrites the conflicts too.
    pub fn apply(mut self) -> Result<Report> {
        let mut opened = Vec::new();
        for change in &self.record.changes {
            let closed = directory_at(&change.path).filter(|it| it.version().is_closed());
            if let Some(dir) = closed.filter(|dir| set_mode(dir, dir.version().mode | OPEN).is_ok())
            {
                opened.push((change.path.clone(), dir.version().mode));
            }
        }
        let result = self.stage_all().and_then(|()| self.swap());
        for (path, mode) in opened.iter().rev() {
            let stays = result.is_err()
                || self.record.change_at(path).is_some_and(|it| it.before.is_none());
            if let Some(dir) = directory_at(path).filter(|_| stays) {
                let _ = set_mode(&dir, *mode);
            }
        }
        result?;
        for change in self.record.changes.iter().rev() {
            let wanted = change.before.as_ref().filter(|it| it.is(libc::S_IFDIR));
            if let Some((dir, before)) = directory_at(&change.path)
                .zip(wanted)
                .filter(|(dir, before)| dir.version().mode != before.mode)
            {
                set_mode(&dir, before.mode).map_err(|error| failed(&change.path, &error))?;
            }
        }
        Ok(self.report)
    }

    fn stage_all(&self) -> Result<()> {
        let (mut made, mut twins) = (Vec::new(), HashMap::new());
        if self.pending.is_empty() {
            return Ok(());
        }
        let pack = Pack::open(&self.run).store("open", &pack::path(&self.run))?;
        for &at in &self.pending {
            let change = &self.record.changes[at];
            let Some(before) = change.before.as_ref().filter(|it| !it.is(libc::S_IFDIR)) else {
                continue;
            };
            let staged = self.staged(at);
            if holds(&staged, before).is_none() {
                made.push(staged.clone());
                let twin = twins.get(&before.inode).or(change.found_at.as_ref());
                if let Err(error) =
                    stage(&staged, before, twin.and_then(|it| holds(it, before)), &pack)
                {
                    made.iter().for_each(|path| {
                        drop(parent_of(path).and_then(|(dir, name)| dir.remove(name)))
                    });
                    return Err(failed(&change.path, &error));
                }
            }
            if before.names > 1 {
                twins.insert(before.inode, staged);
            }
        }
        Ok(())
    }

    /// Removes what is in the way, deepest first, and then puts the originals in place.
    fn swap(&mut self) -> Result<()> {
        // Where a file is staged depends on what is there now.
        let staged: Vec<_> = self.pending.iter().map(|&at| self.staged(at)).collect();
        let pending = self.pending.iter().map(|&at| &self.record.changes[at]);
        for change in pending.clone().rev() {
            match clear(change) {
                Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => {
                    self.report.not_empty.push(relative(&change.path, &self.record.workspace));
                }
                cleared => cleared.map_err(|error| failed(&change.path, &error))?,
            }
        }
        let not_empty: std::collections::HashSet<_> = self.report.not_empty.iter().collect();
        self.report.removed.retain(|path| !not_empty.contains(path));
        pending.zip(staged).try_for_each(|(change, staged)| {
            place(change, &staged).map_err(|error| failed(&change.path, &error))
        })
    }
}

fn failed(path: &Path, error: &io::Error) -> Error {
    let what = format!("cannot restore {}: {error}", path.display());
    Code::UndoIncomplete
        .error(what, "Nothing is lost. Remove the cause, and run `stockade undo` again.")
}

/// Makes `original` at `path`: as another name for `twin`, which is the same, or else from its copy.
fn stage(path: &Path, original: &Version, twin: Option<Found>, pack: &Pack) -> io::Result<()> {
    let missing: Vec<_> =
        path.ancestors().skip(1).take_while(|dir| directory_at(dir).is_none()).collect();
    for dir in missing.into_iter().rev() {
        let (above, name) = parent_of(dir)?;
        stat::mkdirat(&above, name, Mode::from_bits_truncate(0o777))?;
    }
    let (dir, name) = parent_of(path)?;
    dir.remove(name)?;
    let link = |twin: &Found| {
        unistd::linkat(AT_FDCWD, &proc_path(&twin.handle), &dir, name, AtFlags::AT_SYMLINK_FOLLOW)
    };
    match (original.content, twin) {
        (_, Some(twin)) if link(&twin).is_ok() => return Ok(()),
        (Some(span), _) if original.is(libc::S_IFLNK) => {
            unistd::symlinkat(OsStr::from_bytes(&pack.bytes(span)?), &dir, name)?;
        }
        (Some(span), _) => {
            _ = io::copy(&mut pack.read(span)?, &mut dir.create_file(name.as_ref(), 0o600)?)?
        }
        (None, Some(twin)) if original.is(libc::S_IFREG) => {
            _ = io::copy(&mut twin.content()?, &mut dir.create_file(name.as_ref(), 0o600)?)?;
        }
        _ if original.has_content() => {
            return Err(io::Error::other("its only copy has changed since the run"));
        }
        _ => stat::mknodat(&dir, name, SFlag::from_bits_truncate(original.mode), Mode::S_IRUSR, 0)?,
    }
    let made = Found::at(path)?.ok_or(Errno::ENOENT)?.version_beside(&[Some(original)]);
    if original.sha256.is_some() && made.sha256 != original.sha256 {
        return Err(io::Error::other("its saved copy is damaged"));
    }
    dress(path, original, 0)
}

/// Frees the path, unless the original can take the place of what is there in one step.
fn clear(change: &Change) -> io::Result<()> {
    let Some(now) = Found::at(&change.path)? else { return Ok(()) };
    let (is_directory, before) = (now.metadata.is_dir(), change.before.as_ref());
    if before.is_some() && is_directory == is_dir(before) {
        return Ok(());
    }
    let (dir, name) = parent_of(&change.path)?;
    match before {
        None if is_directory => Ok(unistd::unlinkat(&dir, name, UnlinkatFlags::RemoveDir)?),
        _ => dir.remove(name),
    }
}

fn place(change: &Change, staged: &Path) -> io::Result<()> {
    let Some(before) = &change.before else { return Ok(()) };
    if before.is(libc::S_IFDIR) && directory_at(&change.path).is_some() {
        return Ok(());
    }
    let (dir, name) = parent_of(&change.path)?;
    if before.is(libc::S_IFDIR) {
        stat::mkdirat(&dir, name, Mode::S_IRWXU)?;
        return dress(&change.path, before, OPEN);
    }
    let (staging, staged) = parent_of(staged)?;
    fcntl::renameat(&staging, staged, &dir, name)?;
    // Renaming one name of a file onto another leaves both.
    staging.remove(staged)
}
