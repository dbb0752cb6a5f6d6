//! The list of the names that a run has made in /tmp and /dev/shm, and where their files are kept.
//! A name is listed before it is made, with its file's identity, so that no crash can orphan it.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
use serde::{Deserialize, Serialize};

use super::{Session, stored};
use crate::files::lines;
use crate::os_text;

/// Once a run is over, the number of an inode that it removed can pass to someone else's file.
/// The time of birth tells the two apart.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub inode: u64,
    born: (i64, u32),
}

impl Identity {
    /// A link is not followed.
    pub fn of(path: &Path) -> io::Result<Self> {
        let found =
            statx(CWD, path, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::INO | StatxFlags::BTIME)?;
        if found.stx_mask & StatxFlags::BTIME.bits() == 0 {
            return Err(io::Error::other("its file system does not record when a file was made"));
        }
        Ok(Self { inode: found.stx_ino, born: (found.stx_btime.tv_sec, found.stx_btime.tv_nsec) })
    }
}

#[derive(Serialize, Deserialize)]
struct Listed {
    #[serde(with = "os_text")]
    path: PathBuf,
    identity: Identity,
}

pub struct TmpNames {
    pub list: PathBuf,
    /// Takes what the run leaves in /tmp. It is no evidence, so it lies outside the run's directory.
    pub kept: PathBuf,
}

impl Session {
    pub fn tmp_names(&self, run: u32) -> TmpNames {
        let kept = self.dir.join("tmp").join(run.to_string());
        TmpNames { list: self.dir.join(format!("tmp-names-{run}.jsonl")), kept }
    }
}

impl TmpNames {
    pub fn add(&self, path: &Path, identity: Identity) -> io::Result<()> {
        let line = stored::to_line(&Listed { path: path.to_owned(), identity })?;
        let mut list = File::options().create(true).append(true).mode(0o600).open(&self.list)?;
        // It starts a line of its own, even after a write that failed halfway.
        list.write_all(format!("\n{line}").as_bytes())
    }

    /// For the session's next run, whose agent may remember these files.
    pub fn resume_warning(&self) -> Option<String> {
        self.kept.exists().then(|| {
            format!(
                "what the last run left in /tmp is not put back; copy what is still needed from {} \
                 into the workspace",
                self.kept.display()
            )
        })
    }

    /// Calls `visit` with each name that the run's file has at that moment.
    pub fn each_current(&self, mut visit: impl FnMut(&Path)) -> io::Result<()> {
        let list = match File::open(&self.list) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            list => list?,
        };
        lines::each(list, |_, line| {
            if let Some(Listed { path, identity }) =
                line.and_then(|it| serde_json::from_slice(it).ok())
                && Identity::of(&path).is_ok_and(|now| now == identity)
            {
                visit(&path);
            }
            true
        })
    }
}
