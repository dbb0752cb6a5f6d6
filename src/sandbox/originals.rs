//! Saves what a path held before the run first changed it, for `diff` and `undo`.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::sys::stat::{FileStat, SFlag};

use super::ignored::{Ignored, Verdict};
use crate::evidence::journal::Stamp;
use crate::evidence::undo::pack::{self, Pack, Span};
use crate::evidence::undo::{Original, Reason, Saved};
use crate::plan::Launch;
use crate::sys::dir::file_type;
use crate::sys::fd::proc_path;

const MAX_SHARED: usize = 100_000;

/// A held file, and its status.
pub type Held<'a> = (BorrowedFd<'a>, &'a FileStat);

pub struct Originals {
    pack: Pack,
    /// `None` if nothing is left out.
    ignored: Option<Ignored>,
    /// The files with several names. By the time that the second is changed, the first may have
    /// been written.
    shared: HashMap<(u64, u64), (Stamp, Original)>,
}

impl Originals {
    /// Opens its file now, while the keeper still can. The agent never has a way to it.
    pub fn new(run: &Path, launch: &Launch) -> io::Result<Self> {
        pack::path(run)
            .parent()
            .map(|dir| {
                std::os::unix::fs::DirBuilderExt::mode(&mut std::fs::DirBuilder::new(), 0o700)
                    .create(dir)
            })
            .transpose()?;
        Ok(Self {
            pack: Pack::open_to_add(run, launch.undo_limit)?,
            ignored: (!launch.undo_all).then(|| Ignored::new(launch)),
            shared: HashMap::new(),
        })
    }

    /// `becomes_dir` says what is about to be made at a path that is free.
    pub fn save(
        &mut self,
        path: &Path,
        before: Option<Held>,
        becomes_dir: bool,
    ) -> (Option<Stamp>, Saved) {
        let kind = before.map(|(_, stat)| file_type(stat));
        let is_dir = kind.map_or(becomes_dir, |kind| kind == SFlag::S_IFDIR);
        let verdict = self.ignored.as_mut().map_or(Verdict::Covered, |it| it.judge(path, is_dir));
        let stamp = before.map(|(_, stat)| Stamp::of(stat));
        let ignored = matches!(verdict, Verdict::IgnoredFile);
        let (fd, stat) = match (verdict, before) {
            (Verdict::Skipped(reason, depth), _) => {
                return (stamp, Saved::Skipped { reason, depth });
            }
            (Verdict::Covered, None) => return (None, Saved::Nothing),
            (Verdict::IgnoredFile, None) => {
                return (
                    None,
                    Saved::Skipped { reason: Reason::Ignored, depth: path.iter().count() },
                );
            }
            // An ignored file that was there already may be a `.env`, which git cannot bring back.
            (_, Some(held)) => held,
        };
        let id = (stat.st_dev, stat.st_ino);
        if let Some(&(stamp, original)) = self.shared.get(&id) {
            return (Some(stamp), Saved::Original(Original { ignored, ..original }));
        }
        let content = self.copy(fd, stat);
        let failure = content.as_ref().err().map(|error| match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Reason::OverLimit,
            _ => Reason::Unreadable,
        });
        // The field is narrower on some architectures.
        #[allow(clippy::useless_conversion)]
        let (names, owner) = (stat.st_nlink.into(), (stat.st_uid, stat.st_gid));
        let original = Original { content: content.ok().flatten(), failure, names, owner, ignored };
        if !is_dir && names > 1 && self.shared.len() < MAX_SHARED {
            self.shared.insert(id, (Stamp::of(stat), original));
        }
        (stamp, Saved::Original(original))
    }

    fn copy(&mut self, fd: BorrowedFd, stat: &FileStat) -> io::Result<Option<Span>> {
        match file_type(stat) {
            SFlag::S_IFREG => {
                let file = File::options()
                    .read(true)
                    .custom_flags(libc::O_NONBLOCK)
                    .open(proc_path(&fd))?;
                self.pack.add(file, stat.st_size as u64).map(Some)
            }
            SFlag::S_IFLNK => {
                let target = nix::fcntl::readlinkat(fd, "")?;
                self.pack.add(target.as_bytes(), target.len() as u64).map(Some)
            }
            _ => Ok(None),
        }
    }

    pub fn limit(&self) -> u64 {
        self.pack.limit()
    }
}
