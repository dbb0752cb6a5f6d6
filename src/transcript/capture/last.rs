//! Ends a capture, and judges each file that is gone or could not be copied.

use std::path::Path;

use tracing::debug;

use super::{Capture, Tracked};
use crate::files::dir::remove_tree;
use crate::files::ranges;
use crate::harness::Store;
use crate::receipt::ProblemCode;
use crate::transcript::event_log::EventLog;
use crate::transcript::stream::Stream;
use crate::transcript::summary::Summary;

impl Tracked {
    /// The file's inode, and how much of it was copied.
    fn place(&self) -> (u64, u64) {
        (self.stamp.inode, self.copied)
    }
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
        let present = files.iter().filter(|(_, file)| file.failure.is_none());
        let present: Vec<_> = present.map(|(path, file)| (path.clone(), file.place())).collect();
        for (path, mut file) in files {
            self.parse(&path, &mut file, true);
            let (inode, copied) = file.place();
            let Some((code, error)) = file.failure else { continue };
            let store = self.harness.store_of(&path).filter(|store| !store.by_header);
            let wanted =
                expected.is_some_and(|id| store.is_some_and(|store| store.holds(&path, Some(id))));
            // Compressing a file as it is moved gives it a new inode.
            let same_bytes = |other: &Path| {
                let (ours, theirs) = (self.copies.open(&path)?, self.copies.open(other)?);
                ranges::same(&ours, &theirs, 0..copied, 0)
            };
            // A new file may be given a deleted one's inode, so a log must have the same bytes too.
            let is_log = copied > 0 && self.harness.store_of(&path).is_some_and(Store::is_appended);
            let moved = present.iter().any(|(other, place)| {
                let namesake = copied > 0 && other.file_name() == path.file_name();
                let is_same = || same_bytes(other).unwrap_or(false);
                place.1 >= copied
                    && (place.0 == inode && !is_log || (place.0 == inode || namesake) && is_same())
            });
            // The CLIs themselves expire old sessions, archive files, and drop spilled results
            // and transcripts that they began and never used.
            let by_header = self.harness.store_of(&path).is_some_and(|store| store.by_header);
            let unused = |stream: &Stream| by_header && !stream.substantial;
            let routine = file.untouched.is_some() && !wanted
                || moved
                || file.stream.as_ref().is_none_or(unused);
            match code {
                ProblemCode::FileDeleted if routine => {
                    debug!(file = ?path, moved, "a file is gone, in the CLI's normal course")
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
}
