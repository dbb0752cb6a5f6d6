//! The keeper's journal: its entries, and reading them back.

mod effects;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::sys::stat::FileStat;
use nix::unistd::{UnlinkatFlags, unlinkat};
use serde::{Deserialize, Serialize};

use super::Saved;
use crate::files::dir::{self, Dir};
use crate::files::lines;
use crate::os_text;
use crate::receipt::{Denial, Operation};
use crate::session::stored::Stamped;
pub use effects::effects;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    Touched {
        #[serde(with = "os_text")]
        path: PathBuf,
        before: Option<Stamp>,
        #[serde(default)]
        saved: Saved,
    },
    /// How many bytes may be saved for `undo`.
    UndoLimit(u64),
    /// An inode that was open to being written.
    Soiled(u64),
    Denied(Denial),
    DenialsOmitted(u64),
    Scratch(#[serde(with = "os_text")] PathBuf),
    ScratchGone(#[serde(with = "os_text")] PathBuf),
    Swept(#[serde(with = "os_text")] PathBuf),
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub inode: u64,
    length: i64,
    pub mode: u32,
    modified: (i64, i64),
    changed: (i64, i64),
}

impl Stamp {
    pub fn is_dir(&self) -> bool {
        self.mode & libc::S_IFMT == libc::S_IFDIR
    }

    pub fn of(stat: &FileStat) -> Self {
        let (modified, changed) =
            ((stat.st_mtime, stat.st_mtime_nsec), (stat.st_ctime, stat.st_ctime_nsec));
        Self { inode: stat.st_ino, length: stat.st_size, mode: stat.st_mode, modified, changed }
    }
}

/// The directory that holds `path`, reached through no link. `None` if there is no longer one.
fn parent_of(path: &Path) -> io::Result<Option<(Dir, &std::ffi::OsStr)>> {
    let (parent, name) = dir::split(path)?;
    match Dir::open_exactly(parent) {
        Ok(dir) => Ok(Some((dir, name))),
        Err(Errno::ENOENT | Errno::ENOTDIR | Errno::ELOOP) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}

/// Returns whether there was a file to remove.
pub fn remove_scratch(path: &Path) -> io::Result<bool> {
    let Some((dir, name)) = parent_of(path)? else { return Ok(false) };
    match unlinkat(&dir, name, UnlinkatFlags::NoRemoveDir) {
        Ok(()) => Ok(true),
        Err(Errno::ENOENT | Errno::EISDIR) => Ok(false),
        Err(errno) => Err(errno.into()),
    }
}

fn each_line(journal: &Path, mut visit: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
    let mut result = Ok(());
    let file = match File::open(journal) {
        // The keeper died before it began, so nothing was done.
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        file => file?,
    };
    lines::each(file, |_, line| {
        result = line.map_or(Ok(()), &mut visit);
        result.is_ok()
    })?;
    result
}

/// A torn line describes an act that was then not performed.
fn parse(line: &[u8]) -> Option<Entry> {
    serde_json::from_slice::<Stamped<Entry>>(line).ok().map(|line| line.body)
}

/// What the journal says, other than which paths were touched.
#[derive(Default)]
struct Notes {
    denials: BTreeMap<(PathBuf, Operation), Denial>,
    denials_omitted: u64,
    scratch: BTreeSet<PathBuf>,
    swept: BTreeSet<PathBuf>,
    has_touched: bool,
    undo_limit: Option<u64>,
}

impl Notes {
    fn read(journal: &Path, mut soiled: impl FnMut(u64) -> io::Result<()>) -> io::Result<Self> {
        let mut notes = Self::default();
        each_line(journal, |line| {
            // Most lines are these, and they are parsed when their turn comes.
            if line.starts_with(br#"{"version":1,"touched""#) {
                notes.has_touched = true;
                return Ok(());
            }
            match parse(line) {
                None => {}
                Some(Entry::Touched { .. }) => notes.has_touched = true,
                Some(Entry::UndoLimit(limit)) => notes.undo_limit = Some(limit),
                Some(Entry::Soiled(inode)) => soiled(inode)?,
                Some(Entry::Denied(denial)) => {
                    notes.denials.insert((denial.target.clone(), denial.operation), denial);
                }
                Some(Entry::DenialsOmitted(count)) => notes.denials_omitted = count,
                Some(Entry::Scratch(path)) => _ = notes.scratch.insert(path),
                Some(Entry::ScratchGone(path)) => _ = notes.scratch.remove(&path),
                Some(Entry::Swept(path)) => notes.swept.extend(notes.scratch.take(&path)),
            }
            Ok(())
        })?;
        Ok(notes)
    }
}

/// The refusals of a run that may still be going on, in which case each count is a lower bound.
pub fn denials_so_far(journal: &Path) -> io::Result<Vec<Denial>> {
    Ok(Notes::read(journal, |_| Ok(()))?.denials.into_values().collect())
}
