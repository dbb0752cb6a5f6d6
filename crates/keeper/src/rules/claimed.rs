//! The names that the run has made at the top of the directories that everyone shares.
//! A name is the run's only while the file that the run put there still has it.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use nix::errno::Errno;

use crate::sys::held::HeldFile;
use crate::sys::lock;

const MAX_NAMES: usize = 512;

/// Each file is held, so that its inode number cannot pass to someone else's.
#[derive(Clone, Default)]
pub struct Claimed(Arc<Mutex<HashMap<PathBuf, Arc<HeldFile>>>>);

impl Claimed {
    pub(crate) fn contains(&self, path: &Path) -> bool {
        lock(&self.0).get(path).is_some_and(|file| file.is_at(path))
    }

    pub(crate) fn covers(&self, path: &Path) -> bool {
        path.ancestors().any(|name| self.contains(name))
    }

    /// Fails if one of the user's own processes has put another file there already.
    pub(crate) fn add(&self, path: &Path, inode: u64) -> nix::Result<Arc<HeldFile>> {
        let file = HeldFile::at(path)?.filter(|it| it.stat.st_ino == inode).ok_or(Errno::EACCES)?;
        Ok(lock(&self.0).entry(path.into()).insert_entry(file.into()).get().clone())
    }

    /// Lets go of the files that have lost their names. Returns whether another may be added.
    pub(crate) fn make_room(&self) -> bool {
        let mut names = lock(&self.0);
        names.retain(|path, file| file.is_at(path));
        names.len() < MAX_NAMES
    }
}
