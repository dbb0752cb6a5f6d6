//! Answers the keeper when the run wants a name at the top of a shared directory.

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag};
use nix::sys::stat::{UtimensatFlags, utimensat};
use nix::sys::time::TimeSpec;
use rustix::fs::{CWD, RenameFlags, renameat_with};
use stockade_keeper::protocol::Claim;

use super::pool::Pool;
use super::space::Reclaimer;
use crate::contract::Contract;
use crate::contract::shared_tmp::SharedDir;
use crate::files::dir::{Dir, open_exactly};
use crate::plan::shared_tmp::Kind;
use crate::plan::{Plan, shield};
use crate::session::tmp_names::{Identity, TmpNames};

pub struct Claims {
    pools: Vec<Pool>,
    names: TmpNames,
    shield: PathBuf,
    reclaimer: Reclaimer,
}

pub enum Answer {
    /// To the file with this inode number. A socket has none until it is bound.
    Granted(u64),
    Refused(String),
}

impl Claims {
    /// Makes the pools, with no spares yet. A directory that has no room for one does not stop the launch.
    pub fn prepare(plan: &Plan, names: TmpNames) -> Self {
        let mut pools = Vec::new();
        for dir in &plan.launch.contract.shared_dirs {
            match Pool::make(dir, &plan.place, plan.launch.user) {
                Ok(pool) => pools.push(pool),
                Err(error) => tracing::warn!(dir = ?dir.path, %error, "cannot make the spares"),
            }
        }
        Self { pools, names, shield: plan.place.shield(), reclaimer: Reclaimer::default() }
    }

    pub fn pools(&self) -> Vec<PathBuf> {
        self.pools.iter().map(|pool| pool.path.clone()).collect()
    }

    /// The directories that will hold the spares, in the order in which [`Self::stock`] fills them.
    pub fn shelves(&self) -> Vec<PathBuf> {
        self.pools.iter().flat_map(|pool| pool.shelves().map(|it| pool.shelf_path(it))).collect()
    }

    /// Makes the spares, and calls `on_stocked` after each shelf.
    pub async fn stock(&mut self, mut on_stocked: impl AsyncFnMut()) {
        for pool in &mut self.pools {
            for shelf in pool.shelves() {
                pool.stock(shelf);
                on_stocked().await;
            }
        }
    }

    /// Fails with `EEXIST` if someone else has taken the name.
    pub fn answer(&mut self, contract: &Contract, path: &Path, claim: Claim) -> io::Result<Answer> {
        let dir = match contract.check_shared_entry(path) {
            Ok(dir) => dir,
            Err(why) => return Ok(Answer::Refused(why.into())),
        };
        let Some(index) = self.pools.iter().position(|pool| pool.serves(&dir.path)) else {
            return Ok(Answer::Refused("nothing could be made there at the launch".into()));
        };
        // Without an identity, a name could not be told from a neighbour's at the end.
        if let Err(error) = Identity::of(&self.pools[index].path) {
            return Ok(Answer::Refused(format!("{error}; use $TMPDIR")));
        }
        match claim {
            // Shared memory is opened so by all who use it, and the broker does that for them.
            Claim::File(flags)
                if flags & libc::O_ACCMODE == libc::O_RDWR
                    && dir.is_memory
                    && self.pools[index].next(Kind::File).is_none() =>
            {
                self.place(&self.pools[index].make_late()?, path)
            }
            Claim::File(_) | Claim::Node(libc::S_IFREG) => {
                self.use_spare(index, dir, Kind::File, path)
            }
            Claim::Node(libc::S_IFDIR) => self.use_spare(index, dir, Kind::Directory, path),
            Claim::Node(libc::S_IFIFO) => self.use_spare(index, dir, Kind::Fifo, path),
            Claim::Node(libc::S_IFSOCK) => Ok(Answer::Granted(0)),
            Claim::Bound if path.symlink_metadata()?.file_type().is_socket() => {
                self.list(path, path)
            }
            Claim::Bound => Err(Errno::EADDRINUSE.into()),
            Claim::Existing(source) => self.list(&source, path),
            Claim::Node(_) => Ok(Answer::Refused(
                "another program could follow a link there; use a directory of its own".into(),
            )),
        }
    }

    fn use_spare(
        &mut self,
        pool: usize,
        dir: &SharedDir,
        kind: Kind,
        path: &Path,
    ) -> io::Result<Answer> {
        let Some(spare) = self.pools[pool].next(kind) else {
            let (limit, kinds) = (kind.limit(dir), kind.plural());
            return Ok(Answer::Refused(format!(
                "a run can make {limit} {kinds} directly in {}; use $TMPDIR",
                dir.path.display()
            )));
        };
        let held = open_exactly(&spare, OFlag::empty())?;
        let now = &TimeSpec::UTIME_NOW;
        utimensat(AT_FDCWD, &spare, now, now, UtimensatFlags::NoFollowSymlink)?;
        let answer = self.place(&spare, path)?;
        self.pools[pool].mark_used(kind);
        if kind == Kind::File {
            self.reclaimer.watch(held);
        }
        Ok(answer)
    }

    fn place(&self, spare: &Path, path: &Path) -> io::Result<Answer> {
        let answer = self.list(spare, path)?;
        renameat_with(CWD, spare, CWD, path, RenameFlags::NOREPLACE)?;
        Ok(answer)
    }

    /// Writes down that what is at `source` is about to have the name `path`.
    fn list(&self, source: &Path, path: &Path) -> io::Result<Answer> {
        let identity = Identity::of(source)?;
        self.names.add(path, identity)?;
        // Here the shield cannot let commands read the whole directory, and goes name by name.
        if path.parent().is_some_and(|dir| self.shield.starts_with(dir))
            && let Ok(shield) = Dir::open(&self.shield)
            && shield.contains(shield::LIST.as_ref())
        {
            let entry = [path.as_os_str().as_bytes(), &[0]].concat();
            shield.open_to_append(shield::LIST.as_ref())?.write_all(&entry)?;
        }
        Ok(Answer::Granted(identity.inode))
    }
}
