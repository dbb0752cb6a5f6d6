//! Saves what a path held before the run first changed it, for `diff` and `undo`.

use std::collections::HashMap;
use std::fs::DirBuilder;
use std::io::{self, ErrorKind};
use std::os::fd::BorrowedFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use nix::sys::stat::{FileStat, SFlag};

use super::ignored::{Ignored, Verdict};
use crate::changes::journal::Stamp;
use crate::changes::pack::{self, Pack, Span};
use crate::changes::version::Found;
use crate::changes::{Original, Reason, Saved};
use crate::files::dir::file_type;
use crate::files::ranges;
use crate::plan::Launch;

const MAX_SHARED: usize = 100_000;

/// A held file, and its status.
pub type Held<'a> = (BorrowedFd<'a>, &'a FileStat);

/// What is about to be done at a path.
#[derive(Clone, Copy, PartialEq)]
pub enum Act {
    /// The name is made, removed or given to another file.
    Name,
    NameDirectory,
    /// The file gets another name, and lives on.
    Move,
    Alter,
}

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
            .map(|dir| DirBuilder::new().mode(0o700).create(dir))
            .transpose()?;
        // Copies must not take the room that the journal and the receipt need.
        let disk = nix::sys::statvfs::statvfs(run).ok().filter(|disk| disk.blocks() > 0);
        let spare = disk
            .map_or(u64::MAX, |it| it.blocks_available().saturating_mul(it.fragment_size()) / 2);
        Ok(Self {
            pack: Pack::open_to_add(run, launch.undo_limit.min(spare))?,
            ignored: (!launch.undo_all).then(|| Ignored::new(launch)),
            shared: HashMap::new(),
        })
    }

    pub fn limit(&self) -> u64 {
        self.pack.limit()
    }

    pub fn save(
        &mut self,
        path: &Path,
        before: Option<Held>,
        act: Act,
    ) -> io::Result<(Option<Stamp>, Saved)> {
        let is_dir =
            before.map_or(act == Act::NameDirectory, |(_, stat)| file_type(stat) == SFlag::S_IFDIR);
        let verdict = self.ignored.as_mut().map_or(Verdict::Covered, |it| it.judge(path, is_dir));
        let stamp = before.map(|(_, stat)| Stamp::of(stat));
        let is_shared = !is_dir && before.is_some_and(|(_, stat)| stat.st_nlink > 1);
        let ignored = !matches!(verdict, Verdict::Covered);
        let (fd, stat) = match (verdict, before) {
            // Another of its names may be covered.
            (Verdict::Skipped(Reason::Ignored, _), Some(held))
                if is_shared && act == Act::Alter =>
            {
                held
            }
            (Verdict::Skipped(reason, depth), _) => {
                return Ok((stamp, Saved::Skipped { reason, depth }));
            }
            (Verdict::IgnoredFile, None) => {
                let (reason, depth) = (Reason::Ignored, path.iter().count());
                return Ok((None, Saved::Skipped { reason, depth }));
            }
            (Verdict::Covered, None) => return Ok((None, Saved::Nothing)),
            // An ignored file that was there already may be a `.env`, which git cannot bring back.
            (_, Some(held)) => held,
        };
        let id = (stat.st_dev, stat.st_ino);
        if let Some((stamp, original)) = self.shared.get(&id) {
            return Ok((
                Some(*stamp),
                Saved::Original(Original { ignored, ..original.clone() }.into()),
            ));
        }
        let file = Found::of(fd.try_clone_to_owned()?)?;
        let mut original = Original { version: file.version(), failure: None, ignored };
        match original.version.has_content().then(|| self.copy(&file, act)) {
            None => {}
            Some(Ok((span, sha256))) => {
                (original.version.content, original.version.sha256) = (Some(span), Some(sha256));
            }
            Some(Err(error)) => {
                let is_full =
                    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded);
                original.failure =
                    Some(if is_full { Reason::OverLimit } else { Reason::Unreadable });
            }
        }
        if is_shared && self.shared.len() < MAX_SHARED {
            self.shared.insert(id, (Stamp::of(stat), original.clone()));
        }
        Ok((stamp, Saved::Original(original.into())))
    }

    fn copy(&mut self, file: &Found, act: Act) -> io::Result<(Span, String)> {
        let length = file.metadata.len();
        // What was only moved can be moved back, so half of the room is kept for the rest.
        if act == Act::Move && length > self.pack.room().saturating_sub(self.pack.limit() / 2) {
            return Err(ErrorKind::StorageFull.into());
        }
        let span = match file.metadata.is_file() {
            true => self.pack.add(file.open()?, length)?,
            false => self.pack.add(file.content()?, length)?,
        };
        Ok((span, ranges::digest(self.pack.read(span)?)?))
    }
}
