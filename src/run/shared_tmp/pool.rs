//! The spares for one shared directory. The agent's Landlock layer gets a rule for each.
//! None is used twice, since one that was removed may still be open.

use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::io;
use std::ops::Range;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use nix::fcntl::AtFlags;
use nix::sys::stat::{self, Mode, SFlag};
use nix::unistd::fchownat;
use stockade_keeper::sys::fd::proc_path;

use crate::contract::shared_tmp::SharedDir;
use crate::files::dir::{Dir, split};
use crate::plan::RunPaths;
use crate::plan::options::User;
use crate::plan::shared_tmp::{self, Kind};

/// A shielded command has to reach the spares to give itself rules for them.
const POOL_MODE: u32 = 0o711;
/// The name of a file that is made after the launch, and so has no rule.
const LATE: &str = "late";

pub struct Pool {
    pub path: PathBuf,
    shared: SharedDir,
    dir: Dir,
    owner: Option<User>,
    /// How many of each kind have not been used.
    left: HashMap<Kind, usize>,
}

impl Pool {
    /// It starts empty.
    pub fn make(shared: &SharedDir, paths: &RunPaths, owner: Option<User>) -> io::Result<Self> {
        let path = shared_tmp::pool(shared, paths);
        let dir = make_reachable_dir(&Dir::open_exactly(&shared.path)?, &path)?;
        Ok(Self { path, shared: shared.clone(), dir, owner, left: HashMap::new() })
    }

    /// The shelves' numbers, in the order in which they must be stocked.
    pub fn shelves(&self) -> Range<usize> {
        shared_tmp::shelves(&self.shared)
    }

    pub fn shelf_path(&self, shelf: usize) -> PathBuf {
        shared_tmp::shelf_path(&self.path, shelf)
    }

    /// Makes a shelf and its spares. On a full disk the pool has fewer than it should.
    pub fn stock(&mut self, shelf: usize) {
        let Ok(dir) = make_reachable_dir(&self.dir, &self.shelf_path(shelf)) else { return };
        for kind in Kind::ALL {
            let mut made = self.left.get(&kind).copied().unwrap_or(0);
            // The spares' numbers have no gaps, so none follows one that could not be made.
            while kind.on_shelf(shelf, &self.shared).contains(&made)
                && self.add(&dir, kind, &kind.spare_name(made)).is_ok()
            {
                made += 1;
            }
            self.left.insert(kind, made);
        }
    }

    fn add(&self, dir: &Dir, kind: Kind, name: &str) -> nix::Result<()> {
        let private = Mode::S_IRUSR | Mode::S_IWUSR;
        match kind {
            Kind::File => stat::mknodat(dir, name, SFlag::S_IFREG, private, 0)?,
            Kind::Fifo => stat::mknodat(dir, name, SFlag::S_IFIFO, private, 0)?,
            Kind::Directory => stat::mkdirat(dir, name, Mode::S_IRWXU)?,
        }
        if let Some(User { uid, gid }) = self.owner {
            let (uid, gid) = (Some(uid.into()), Some(gid.into()));
            fchownat(dir, name, uid, gid, AtFlags::AT_SYMLINK_NOFOLLOW)?;
        }
        Ok(())
    }

    /// The spare to use next. It stays the next until [`Self::mark_used`].
    pub fn next(&self, kind: Kind) -> Option<PathBuf> {
        Some(kind.spare_path(&self.path, self.left.get(&kind)?.checked_sub(1)?))
    }

    pub fn mark_used(&mut self, kind: Kind) {
        self.left.entry(kind).and_modify(|left| *left -= 1);
    }

    /// A new file, which only the broker will be able to open.
    pub fn make_late(&self) -> io::Result<PathBuf> {
        self.dir.remove(LATE.as_ref())?;
        self.add(&self.dir, Kind::File, LATE)?;
        Ok(self.path.join(LATE))
    }

    pub fn serves(&self, dir: &Path) -> bool {
        self.path.parent() == Some(dir)
    }
}

/// Makes `path`, which lies in `parent`, and holds it. No link is followed.
fn make_reachable_dir(parent: &Dir, path: &Path) -> io::Result<Dir> {
    let (_, name) = split(path)?;
    stat::mkdirat(parent, name, Mode::S_IRWXU)?;
    let dir = parent.subdir(name.as_ref())?;
    // The umask would have narrowed this mode.
    fs::set_permissions(proc_path(&dir), Permissions::from_mode(POOL_MODE))?;
    Ok(dir)
}
