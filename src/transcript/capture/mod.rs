//! Keeps the evidence directory and the summary in step with the stores in the private HOME.
//! The promise is that what was captured is kept; a change to it is reported, never followed.

mod appended;
mod condensing;
mod earlier;
mod last;
mod snapshots;
mod source;

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use tracing::{Span, debug, info_span, trace};

use super::copies::{self, Copies, Stamp};
use super::dedup::Dedup;
use super::event_log::EventLog;
use super::formats;
use super::stream::Stream;
use crate::files::dir::Dir;
use crate::files::ranges::{self, section};
use crate::harness::Harness;
use crate::receipt::{ModelSource, ProblemCode};
use crate::session::RunDir;
pub use earlier::Baseline;
use snapshots::Snapshot;
use source::{open, plain_name};

const MAX_FILES: usize = 20_000;
const MAX_VERSIONS: u32 = 8;

#[derive(Default)]
struct Tracked {
    /// Set until this run first changes the file.
    untouched: Option<Baseline>,
    stamp: Stamp,
    version: u32,
    copied: u64,
    /// How much of the copy the reader has had.
    parsed: u64,
    stream: Option<Stream>,
    snapshot: Snapshot,
    /// Why the latest look at the file failed.
    failure: Option<(ProblemCode, io::Error)>,
}

pub struct Capture {
    harness: Harness,
    home: Dir,
    copies: Copies,
    files: BTreeMap<PathBuf, Tracked>,
    dedup: Dedup,
    /// How many times the stores have grown.
    pub growth: u64,
    /// A change was seen and left for a later look.
    pub postponed: bool,
    /// Entered by whichever thread has the capture.
    pub span: Span,
}

impl Capture {
    pub fn new(harness: &Harness, home: Dir, run: &RunDir, log: EventLog) -> Self {
        let mut dedup = Dedup::new(ModelSource::of(harness));
        dedup.log = Some(log);
        let copies = Copies::of(run);
        let (harness, files) = (harness.clone(), BTreeMap::new());
        let span = info_span!(parent: None, "capture", harness = harness.name);
        Self { harness, home, copies, files, dedup, growth: 0, postponed: false, span }
    }

    pub fn roots(&self) -> Vec<&Path> {
        self.harness.roots()
    }

    /// Whether `path` names a file of the stores, which need not exist any more.
    pub fn is_file(&self, path: &Path) -> bool {
        self.harness.store_of(path).is_some() && self.home.subdir(path).is_err()
    }

    fn stream(&self, path: &Path, version: u32) -> Option<Stream> {
        let store = self.harness.store_of(path)?;
        let inner = path.strip_prefix(&store.root).ok()?;
        let name = copies::name(&snapshots::copy_name(path, store), version);
        Stream::open(formats::by_id(&store.format)?, inner, &name)
    }

    /// Takes a file's state out of the table, starting it if the file is new.
    fn track(&mut self, path: &Path) -> Option<Tracked> {
        let known = self.files.remove(path);
        if known.is_none() && self.files.len() >= MAX_FILES {
            let why = format!("the stores hold more than {MAX_FILES} files");
            self.dedup.problem(ProblemCode::LimitExceeded.plain().because(why));
            return None;
        }
        if known.is_some() {
            return known;
        }
        let stream = self.stream(path, 0);
        debug!(file = ?path, is_transcript = stream.is_some(), "found a new file");
        Some(Tracked { stream, ..Tracked::default() })
    }

    /// Catches up with every file under `dir`, which is relative to HOME.
    pub fn sync_dir(&mut self, dir: &Path, last: bool) {
        let known = self.files.keys().filter(|path| path.starts_with(dir));
        let mut paths: Vec<_> = known.cloned().collect();
        self.home.walk(dir, &mut |path, listed| match listed {
            Err(error) if last => {
                self.dedup.problem(ProblemCode::FileUnreadable.in_file(&path).because(error))
            }
            Ok(())
                if paths.len() <= 2 * MAX_FILES
                    && !self.files.contains_key(&path)
                    && self.harness.store_of(&path).is_some() =>
            {
                paths.push(path)
            }
            _ => {}
        });
        // By name, a parent thread comes before the threads that replay it.
        paths.sort_by_key(|path| (path.iter().count(), path.clone()));
        for path in paths {
            self.sync_file(&path, last);
        }
    }

    /// Catches up with one file, and returns whether it is still there.
    /// The `last` look compares all of it with its copy.
    pub fn sync_file(&mut self, path: &Path, last: bool) -> bool {
        let path = &plain_name(&self.harness, path);
        let Some(store) = self.harness.store_of(path).cloned() else { return true };
        let Some(mut file) = self.track(path) else { return true };
        file.failure = match open(&self.home, &store, path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Some((ProblemCode::FileDeleted, error))
            }
            // These say nothing about the file, so they must not make it look altered.
            Err(error)
                if matches!(
                    error.raw_os_error(),
                    Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM)
                ) =>
            {
                Some((ProblemCode::CaptureFailed, error))
            }
            Err(error) => Some((ProblemCode::FileUnreadable, error)),
            Ok(source) => {
                let copied = if store.is_appended() {
                    self.copy_appended(path, &store, &mut file, source, last)
                } else if store.is_database() {
                    self.copy_database(path, &store, &mut file, &source.file, last)
                } else {
                    self.copy_document(path, &mut file, &source.file, last)
                };
                copied.err().map(|error| (ProblemCode::CaptureFailed, error))
            }
        };
        self.parse(path, &mut file, false);
        trace!(file = ?path, last, copied = file.copied, failure = ?file.failure.as_ref().map(|(code, _)| code), "looked at a file");
        let present = !matches!(file.failure, Some((ProblemCode::FileDeleted, _)));
        self.files.insert(path.to_owned(), file);
        present
    }

    /// Reads the copy's new lines: the complete ones, or all if it will not grow again.
    fn parse(&mut self, path: &Path, file: &mut Tracked, finished: bool) {
        let Some(stream) = &mut file.stream else { return };
        if file.parsed < file.copied {
            let read = self.copies.open_log(&stream.file).and_then(|copy| {
                let unread = file.parsed..file.copied;
                let end = if finished { file.copied } else { ranges::lines_end(&copy, unread)? };
                let start = std::mem::replace(&mut file.parsed, end);
                stream.read(&mut self.dedup, section(&copy, start..end), start)
            });
            if let Err(error) = read {
                self.dedup.problem(ProblemCode::CaptureFailed.in_file(path).because(error));
            }
        }
        if finished {
            stream.end_reading(&mut self.dedup, file.parsed);
        }
    }

    pub fn flush(&mut self) {
        if let Some(log) = &mut self.dedup.log {
            log.flush();
        }
    }
}
