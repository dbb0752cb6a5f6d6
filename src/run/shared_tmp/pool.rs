//! The spares for one shared directory. The agent's Landlock layer gets a rule for each.
//! None is used twice, since one that was removed may still be open.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::fcntl::AtFlags;
use nix::sys::stat::{self, Mode, SFlag};
use nix::unistd::fchownat;

use crate::contract::shared_tmp::SharedDir;
use crate::files::dir::Dir;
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
        make_reachable_dir(&path)?;
        let dir = Dir::open_exactly(&path)?;
        Ok(Self { path, shared: shared.clone(), dir, owner, left: HashMap::new() })
    }

    /// The shelves' numbers, in the order in which they must be stocked.
    pub fn shelves(&self) -> Range<usize> {
        shared_tmp::shelves(&self.shared)
    }

    pub fn shelf_path(&self, shelf: usize) -> PathBuf {
        self.path.join(shelf.to_string())
    }

    /// Makes a shelf and its spares. On a full disk the pool has fewer than it should.
    pub fn stock(&mut self, shelf: usize) {
        if make_reachable_dir(&self.shelf_path(shelf)).is_err() {
            return;
        }
        for kind in Kind::ALL {
            let mut made = self.left.get(&kind).copied().unwrap_or(0);
            // The spares' numbers have no gaps, so none follows one that could not be made.
            while kind.on_shelf(shelf, &self.shared).contains(&made)
                && self.add(kind, &kind.spare_name(made)).is_ok()
            {
                made += 1;
            }
            self.left.insert(kind, made);
        }
    }

    fn add(&self, kind: Kind, name: &str) -> nix::Result<()> {
        let private = Mode::S_IRUSR | Mode::S_IWUSR;
        match kind {
            Kind::File => stat::mknodat(&self.dir, name, SFlag::S_IFREG, private, 0)?,
            Kind::Fifo => stat::mknodat(&self.dir, name, SFlag::S_IFIFO, private, 0)?,
            Kind::Directory => stat::mkdirat(&self.dir, name, Mode::S_IRWXU)?,
        }
        if let Some(User { uid, gid }) = self.owner {
            let (uid, gid) = (Some(uid.into()), Some(gid.into()));
            fchownat(&self.dir, name, uid, gid, AtFlags::AT_SYMLINK_NOFOLLOW)?;
        }
        Ok(())
    }

    /// The spare to use next. It stays the next until [`Self::mark_used`].
    pub fn next(&self, kind: Kind) -> Option<PathBuf> {
        Some(self.path.join(kind.spare_name(self.left.get(&kind)?.checked_sub(1)?)))
    }

    pub fn mark_used(&mut self, kind: Kind) {
        self.left.entry(kind).and_modify(|left| *left -= 1);
    }

    /// A new file, which only the broker will be able to open.
    pub fn make_late(&self) -> io::Result<PathBuf> {
        self.dir.remove(LATE.as_ref())?;
        self.add(Kind::File, LATE)?;
        Ok(self.path.join(LATE))
    }

    pub fn serves(&self, dir: &Path) -> bool {
        self.path.parent() == Some(dir)
    }
}

/// The mode is set apart, since the umask would narrow it.
fn make_reachable_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().mode(0o700).create(path)?;
    fs::set_permissions(path, Permissions::from_mode(POOL_MODE))
}
