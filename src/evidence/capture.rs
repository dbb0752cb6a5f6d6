//! Keeps the evidence directory and the tally in step with the stores in the private HOME.
//! The promise is that what was captured is kept; a change to it is reported, never followed.

use std::collections::BTreeMap;
use std::fs::{File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::copies::{self, Copies, section};
use super::formats;
use super::ledger::{Ledger, Stream};
use super::log::Log;
use super::receipt::ProblemCode;
use super::tally::Summary;
use crate::harness::{Harness, Store};
use crate::os_text;
use crate::sys::dir::Dir;

const MAX_FILES: usize = 20_000;
const MAX_VERSIONS: u32 = 8;
/// How much of a copy's end is compared with the file before more is appended.
const OVERLAP: u64 = 4096;

/// A file that earlier runs left. Its records are not this run's.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Baseline {
    #[serde(with = "os_text")]
    path: PathBuf,
    length: u64,
    sha256: String,
    stamp: Stamp,
}

/// Changes whenever the file does. The agent cannot set a change time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Stamp {
    inode: u64,
    length: u64,
    changed: (i64, i64),
}

impl Stamp {
    fn of(found: &Metadata) -> Self {
        Self {
            inode: found.ino(),
            length: found.len(),
            changed: (found.ctime(), found.ctime_nsec()),
        }
    }
}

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
    /// Why the latest look at the file failed.
    failure: Option<(ProblemCode, io::Error)>,
}

pub struct Capture {
    harness: Harness,
    home: Dir,
    copies: Copies,
    files: BTreeMap<PathBuf, Tracked>,
    ledger: Ledger,
    /// How many times the stores have grown.
    pub growth: u64,
}

impl Capture {
    pub fn new(harness: &Harness, home: Dir, evidence: &Path, log: Log) -> Self {
        let mut ledger = Ledger::new(&harness.evidence.served_model);
        ledger.log = Some(log);
        let copies = Copies { root: evidence.to_owned() };
        Self { harness: harness.clone(), home, copies, files: BTreeMap::new(), ledger, growth: 0 }
    }

    pub fn roots(&self) -> Vec<&Path> {
        self.harness.roots()
    }

    /// Whether `path` names a file of the stores, which need not exist any more.
    pub fn is_file(&self, path: &Path) -> bool {
        self.harness.store_of(path).is_some() && self.home.subdir(path).is_err()
    }

    /// Lists what the stores hold before a run.
    pub fn baseline(harness: &Harness, home: &Dir) -> Vec<Baseline> {
        let mut baseline = Vec::new();
        for root in harness.roots() {
            home.walk(root, &mut |path, _| {
                let describe = || {
                    let file = home.open_file(&path).ok()?;
                    let stamp = Stamp::of(&file.metadata().ok()?);
                    let length = copies::data_end(&file, stamp.length);
                    let sha256 = copies::digest(&file, length).ok()?;
                    Some(Baseline { path: path.clone(), length, sha256, stamp })
                };
                if baseline.len() < MAX_FILES && harness.store_of(&path).is_some() {
                    baseline.extend(describe());
                }
            });
        }
        baseline.sort_by_key(|file| file.stamp.changed);
        baseline
    }

    /// Reads the earlier runs' records, so that a resume or a fork does not count them again.
    pub fn prime(&mut self, baseline: &[Baseline]) {
        self.mute(true);
        for earlier in baseline {
            let (path, length) = (&earlier.path, earlier.length);
            let mut stream = self.stream(path, 0);
            // After a crash, the copy may be all that is left of the file.
            let copied = self.copies.length(path).is_some_and(|copied| copied >= length);
            let input = if copied { self.copies.open(path) } else { self.home.open_file(path) };
            if let (Some(stream), Ok(input)) = (&mut stream, input) {
                // What cannot be read now was no less unreadable to the CLI.
                let _ = self.ledger.read(stream, section(&input, 0..length), 0);
                self.ledger.settle(stream, length);
            }
            let (untouched, stamp) = (Some(earlier.clone()), earlier.stamp);
            let tracked =
                Tracked { untouched, stamp, parsed: length, stream, ..Tracked::default() };
            self.files.insert(path.clone(), tracked);
        }
        let earlier = std::mem::take(&mut self.ledger.tally);
        self.ledger.tally.cli_version = earlier.cli_version;
        self.mute(false);
    }

    fn mute(&mut self, muted: bool) {
        self.ledger.log.iter_mut().for_each(|log| log.muted = muted);
    }

    /// Takes over the copies that a killed supervisor made.
    pub fn adopt_copies(&mut self) -> io::Result<()> {
        let evidence = Dir::open(&self.copies.root)?;
        for version in 0..=MAX_VERSIONS {
            let Ok(dir) = evidence.subdir(&copies::name(Path::new(""), version)) else { continue };
            let mut paths = Vec::new();
            dir.walk(Path::new(""), &mut |path, _| {
                paths.extend(self.harness.store_of(&path).map(|_| path))
            });
            for path in paths {
                let Some(mut file) = self.track(&path) else { continue };
                let length = self.copies.length(&copies::name(&path, version)).unwrap_or(0);
                if version > 0 {
                    self.next_version(&path, &mut file, ProblemCode::FileRewritten);
                }
                if length >= file.parsed {
                    (file.untouched, file.stamp, file.copied) = (None, Stamp::default(), length);
                    self.parse(&path, &mut file, false);
                }
                self.files.insert(path, file);
            }
        }
        Ok(())
    }

    fn stream(&self, path: &Path, version: u32) -> Option<Stream> {
        let store = self.harness.store_of(path)?;
        let inner = path.strip_prefix(&store.root).ok()?;
        Stream::open(formats::by_id(&store.format)?, inner, &copies::name(path, version))
    }

    /// Takes a file's state out of the table, starting it if the file is new.
    fn track(&mut self, path: &Path) -> Option<Tracked> {
        let known = self.files.remove(path);
        if known.is_none() && self.files.len() >= MAX_FILES {
            let why = format!("the stores hold more than {MAX_FILES} files");
            self.ledger.problem(ProblemCode::LimitExceeded.plain().because(why));
            return None;
        }
        known.or_else(|| Some(Tracked { stream: self.stream(path, 0), ..Tracked::default() }))
    }

    /// Catches up with every file under `dir`, which is relative to HOME.
    pub fn scan(&mut self, dir: &Path, last: bool) {
        let known = self.files.keys().filter(|path| path.starts_with(dir));
        let mut paths: Vec<_> = known.cloned().collect();
        self.home.walk(dir, &mut |path, listed| match listed {
            Err(error) if last => {
                self.ledger.problem(ProblemCode::FileUnreadable.in_file(&path).because(error))
            }
            Ok(()) if paths.len() <= 2 * MAX_FILES && !self.files.contains_key(&path) => {
                paths.extend(self.harness.store_of(&path).map(|_| path));
            }
            _ => {}
        });
        // By name, a parent thread comes before the threads that replay it.
        paths.sort_by_key(|path| (path.iter().count(), path.clone()));
        for path in paths {
            self.sync(&path, last);
        }
    }

    /// Catches up with one file, and returns whether it is still there.
    /// The `last` look compares all of it with its copy.
    pub fn sync(&mut self, path: &Path, last: bool) -> bool {
        let Some(store) = self.harness.store_of(path).cloned() else { return true };
        let Some(mut file) = self.track(path) else { return true };
        file.failure = match self.home.open_file(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Some((ProblemCode::FileDeleted, error))
            }
            Err(error) => Some((ProblemCode::FileUnreadable, error)),
            Ok(source) => {
                let copied = self.copy(path, &store, &mut file, &source, last);
                copied.err().map(|error| (ProblemCode::CaptureFailed, error))
            }
        };
        self.parse(path, &mut file, false);
        let present = !matches!(file.failure, Some((ProblemCode::FileDeleted, _)));
        self.files.insert(path.to_owned(), file);
        present
    }

    fn copy(
        &mut self,
        path: &Path,
        store: &Store,
        file: &mut Tracked,
        source: &File,
        last: bool,
    ) -> io::Result<()> {
        let stamp = Stamp::of(&source.metadata()?);
        if stamp == file.stamp && (!last || file.untouched.is_some()) {
            return Ok(());
        }
        let length = copies::data_end(source, stamp.length);
        if length < stamp.length {
            self.ledger.problem(
                ProblemCode::DamagedLine.in_file(path).at(length).because("the file has a hole"),
            );
        }
        if formats::by_id(&store.format).is_none() {
            self.ledger.tally.found = true;
            self.ledger.problem(ProblemCode::UnsupportedFormat.in_file(path));
        }
        let (known, intact) = match &file.untouched {
            Some(earlier) => {
                (earlier.length, copies::digest(source, earlier.length)? == earlier.sha256)
            }
            None if file.copied == 0 => (0, true),
            None => {
                let whole = last || stamp.inode != file.stamp.inode || length == file.copied;
                let from = if whole { 0 } else { file.copied.saturating_sub(OVERLAP) };
                let copy = self.copies.open(&copies::name(path, file.version))?;
                (file.copied, copies::same(&copy, source, from..file.copied)?)
            }
        };
        if intact && length == known {
            file.stamp = stamp;
            return Ok(());
        }
        if store.is_appended() {
            if !intact {
                let code = if length < known {
                    ProblemCode::FileTruncated
                } else {
                    ProblemCode::FileRewritten
                };
                self.next_version(path, file, code);
            }
            self.append(path, file, source, length)?;
        } else if store.write != "json-rewrite" {
            (file.untouched, file.copied) = (None, 0);
            self.append(path, file, source, length)?;
        } else if self.copies.replace_json(path, source, length)? {
            (file.untouched, file.copied) = (None, length);
        }
        file.stamp = stamp;
        self.growth += 1;
        Ok(())
    }

    fn append(
        &mut self,
        path: &Path,
        file: &mut Tracked,
        source: &File,
        length: u64,
    ) -> io::Result<()> {
        if file.version > MAX_VERSIONS {
            return Err(io::Error::other("the file was rewritten too many times"));
        }
        let copy = self.copies.open(&copies::name(path, file.version))?;
        file.untouched = None;
        copies::chunks(source, file.copied..length, |offset, bytes| {
            copy.write_all_at(bytes, offset)?;
            file.copied = offset + bytes.len() as u64;
            Ok(())
        })?;
        copy.set_len(file.copied)
    }

    fn next_version(&mut self, path: &Path, file: &mut Tracked, code: ProblemCode) {
        self.parse(path, file, true);
        self.ledger.problem(code.in_file(path));
        let version = (file.version + 1).min(MAX_VERSIONS + 1);
        *file = Tracked { version, stream: self.stream(path, version), ..Tracked::default() };
    }

    /// Reads the copy's new lines: the complete ones, or all if it will not grow again.
    fn parse(&mut self, path: &Path, file: &mut Tracked, finished: bool) {
        let Some(stream) = &mut file.stream else { return };
        if file.parsed < file.copied {
            let read = self.copies.open(&stream.file).and_then(|copy| {
                let unread = file.parsed..file.copied;
                let end = if finished { file.copied } else { copies::lines_end(&copy, unread)? };
                let start = std::mem::replace(&mut file.parsed, end);
                self.ledger.read(stream, section(&copy, start..end), start)
            });
            if let Err(error) = read {
                self.ledger.problem(ProblemCode::CaptureFailed.in_file(path).because(error));
            }
        }
        if finished {
            self.ledger.settle(stream, file.parsed);
        }
    }

    pub fn flush(&mut self) {
        self.ledger.log.iter_mut().for_each(Log::flush);
    }

    /// The last read, once nothing can write any more. `expected` is a session that the CLI was
    /// told to use.
    pub fn finish(mut self, expected: Option<&str>) -> (Summary, Option<Log>) {
        for root in self.harness.clone().roots() {
            self.scan(root, true);
        }
        let files = std::mem::take(&mut self.files);
        let present = files.values().filter(|file| file.failure.is_none());
        let inodes: Vec<_> = present.map(|file| (file.stamp.inode, file.copied)).collect();
        for (path, mut file) in files {
            self.parse(&path, &mut file, true);
            let Some((code, error)) = file.failure else { continue };
            let store = self.harness.store_of(&path);
            let wanted =
                expected.is_some_and(|id| store.is_some_and(|store| store.holds(&path, Some(id))));
            let moved = inodes
                .iter()
                .any(|&(inode, copied)| inode == file.stamp.inode && copied >= file.copied);
            // The CLIs themselves expire old sessions, archive files and drop spilled results.
            let routine = file.untouched.is_some() && !wanted || moved || file.stream.is_none();
            match code {
                ProblemCode::FileDeleted if routine => {}
                ProblemCode::FileDeleted => self.ledger.problem(code.in_file(&path)),
                // Something else has taken the place of a file that was captured.
                ProblemCode::FileUnreadable if file.copied > 0 => {
                    self.ledger.problem(ProblemCode::FileRewritten.in_file(&path).because(error));
                }
                _ => self.ledger.problem(code.in_file(&path).because(error)),
            }
        }
        let tally = &self.ledger.tally;
        if let Some(id) = expected.filter(|id| tally.turn.is_some() && !tally.has_session(id)) {
            self.ledger.problem(
                ProblemCode::StoreMissing.plain().because(format!("nothing was recorded for {id}")),
            );
        }
        (self.ledger.tally.summarise(), self.ledger.log)
    }
}
