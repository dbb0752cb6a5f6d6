//! Ends a capture, and judges each file that is gone or could not be copied.

use std::path::{Path, PathBuf};

use tracing::debug;

use super::{Capture, Tracked};
use crate::files::dir::remove_tree;
use crate::files::ranges;
use crate::harness::Store;
use crate::receipt::ProblemCode;
use crate::transcript::event_log::EventLog;
use crate::transcript::stream::Stream;
use crate::transcript::summary::Summary;

/// A file that the last look found in the stores.
struct Present {
    path: PathBuf,
    inode: u64,
    copied: u64,
}

impl Capture {
    /// The last read, once nothing can write any more. `expected` is a session that the CLI was
    /// told to use.
    pub fn finish(mut self, expected: Option<&str>) -> (Summary, Option<EventLog>) {
        let _entered = self.span.clone().entered();
        for root in self.harness.clone().roots() {
            self.sync_dir(root, true);
        }
        let files = std::mem::take(&mut self.files);
        let mut present = Vec::new();
        for (path, file) in files.iter().filter(|(_, file)| file.failure.is_none()) {
            present.push(Present {
                path: path.clone(),
                inode: file.stamp.inode,
                copied: file.copied,
            });
        }
        for (path, mut file) in files {
            self.parse(&path, &mut file, true);
            self.condense(&path);
            let Some((code, error)) = file.failure.take() else { continue };
            match code {
                ProblemCode::FileDeleted
                    if self.is_routine_loss(&path, &file, expected, &present) =>
                {
                    debug!(file = ?path, "a file is gone, in the CLI's normal course")
                }
                ProblemCode::FileDeleted => self.dedup.problem(code.in_file(&path)),
                // Something else has taken the place of a file that was captured.
                ProblemCode::FileUnreadable if file.copied > 0 => {
                    self.dedup.problem(ProblemCode::FileRewritten.in_file(&path).because(error));
                }
                _ => self.dedup.problem(code.in_file(&path).because(error)),
            }
        }
        // It is removed with the session if this fails.
        let _ = remove_tree(&self.copies.scratch());
        let summary = &self.dedup.summary;
        if let Some(id) = expected.filter(|id| summary.turn.is_some() && !summary.has_session(id)) {
            self.dedup.problem(
                ProblemCode::StoreMissing.plain().because(format!("nothing was recorded for {id}")),
            );
        }
        (self.dedup.summary.build(), self.dedup.log)
    }

    /// The CLIs themselves expire old sessions, archive files, and drop spilled results and
    /// transcripts that they began and never used.
    fn is_routine_loss(
        &self,
        path: &Path,
        file: &Tracked,
        expected: Option<&str>,
        present: &[Present],
    ) -> bool {
        let store = self.harness.store_of(path);
        let by_header = store.is_some_and(|store| store.by_header);
        let is_expected = !by_header
            && expected.is_some()
            && store.is_some_and(|store| store.holds(path, expected));
        let is_expired = file.untouched.is_some() && !is_expected;
        let is_unused = |stream: &Stream| by_header && !stream.substantial;
        is_expired
            || file.stream.as_ref().is_none_or(is_unused)
            || present.iter().any(|other| self.was_moved_to(path, file, other))
    }

    fn was_moved_to(&self, path: &Path, file: &Tracked, other: &Present) -> bool {
        if other.copied < file.copied {
            return false;
        }
        // A new file may be given a deleted one's inode, so a log must have the same bytes too.
        let is_log = file.copied > 0 && self.harness.store_of(path).is_some_and(Store::is_appended);
        let has_same_inode = other.inode == file.stamp.inode;
        if has_same_inode && !is_log {
            return true;
        }
        // Compressing a file as it is moved gives it a new inode.
        let has_same_name = file.copied > 0 && other.path.file_name() == path.file_name();
        let has_same_bytes = || {
            let (ours, theirs) = (self.copies.open_log(path)?, self.copies.open_log(&other.path)?);
            ranges::same(&ours, &theirs, 0..file.copied, 0)
        };
        (has_same_inode || has_same_name) && has_same_bytes().unwrap_or(false)
    }
}
