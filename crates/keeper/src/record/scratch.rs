//! Scratch files: names that the rules allow for now, as a step in saving a file, and that are
//! removed when the run ends.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::unistd::{UnlinkatFlags, unlinkat};

use super::entry::Entry;
use super::journal::Journal;
use crate::sys::dir::open_exactly;
use crate::sys::lock;

const MAX_SCRATCH_FILES: usize = 10_000;

pub(crate) struct Scratch {
    journal: Arc<Journal>,
    /// Locked while a scratch name is made or removed, so that it never disagrees with the directory.
    names: Mutex<HashSet<PathBuf>>,
}

impl Scratch {
    pub fn new(journal: Arc<Journal>) -> Self {
        Self { journal, names: Mutex::default() }
    }

    pub fn contains(&self, path: &Path) -> bool {
        lock(&self.names).contains(path)
    }

    /// Runs `make`, which gives a file the scratch name `path`.
    pub fn make<T>(&self, path: &Path, make: impl FnOnce() -> nix::Result<T>) -> nix::Result<T> {
        let mut names = lock(&self.names);
        if names.contains(path) {
            return make();
        }
        if names.len() >= MAX_SCRATCH_FILES {
            return Err(Errno::EDQUOT);
        }
        self.journal.write(&Entry::Scratch(path.to_owned()))?;
        let made = make();
        if made.is_ok() {
            names.insert(path.to_owned());
        } else {
            self.write_gone(path);
        }
        made
    }

    /// Runs `remove`, which takes the name `path` away. That need not be a scratch name.
    pub fn remove(&self, path: &Path, remove: impl FnOnce() -> nix::Result<()>) -> nix::Result<()> {
        let mut names = lock(&self.names);
        if !names.contains(path) {
            drop(names);
            return remove();
        }
        remove()?;
        names.remove(path);
        self.write_gone(path);
        Ok(())
    }

    /// Lets the files remain that the rules now allow to.
    pub fn keep(&self, may_remain: impl Fn(&Path) -> bool) {
        for path in lock(&self.names).extract_if(|path| may_remain(path)) {
            self.write_gone(&path);
        }
    }

    /// Removes the files that are left. The supervisor tries again for any that this cannot.
    pub fn sweep(&self) {
        for path in std::mem::take(&mut *lock(&self.names)) {
            match remove_file(&path) {
                Ok(true) => _ = self.journal.write(&Entry::Swept(path)),
                Ok(false) => self.write_gone(&path),
                Err(_) => {}
            }
        }
    }

    fn write_gone(&self, path: &Path) {
        // Without this entry the supervisor looks for the file, and does not find it.
        let _ = self.journal.write(&Entry::ScratchGone(path.to_owned()));
    }
}

/// Removes a scratch file, following no link. Returns whether there was one.
pub fn remove_file(path: &Path) -> nix::Result<bool> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::EINVAL)?;
    let removed = open_exactly(parent, OFlag::O_DIRECTORY)
        .and_then(|dir| unlinkat(dir, name, UnlinkatFlags::NoRemoveDir));
    match removed {
        Ok(()) => Ok(true),
        Err(Errno::ENOENT | Errno::ENOTDIR | Errno::ELOOP | Errno::EISDIR) => Ok(false),
        Err(errno) => Err(errno),
    }
}
