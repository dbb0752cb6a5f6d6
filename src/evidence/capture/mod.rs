//! Keeps the evidence directory and the tally in step with the stores in the private HOME.
//! The promise is that what was captured is kept; a change to it is reported, never followed.

mod snapshots;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::copies::{self, Copies, Stamp, section};
use super::database::beside;
use super::formats;
use super::ledger::{Ledger, Stream};
use super::log::Log;
use super::receipt::ProblemCode;
use super::tally::Summary;
use crate::harness::{Harness, Store};
use crate::os_text;
use crate::sys::dir::{Dir, remove_tree};
use snapshots::Snapshot;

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
    /// The length of a first line that the CLI revises, which the digest leaves out.
    #[serde(default)]
    header: u64,
    sha256: String,
    stamp: Stamp,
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
    snapshot: Snapshot,
    /// Why the latest look at the file failed.
    failure: Option<(ProblemCode, io::Error)>,
}

impl Tracked {
    /// The file's inode, and how much of it was copied.
    fn place(&self) -> (u64, u64) {
        (self.stamp.inode, self.copied)
    }
}

/// A store's file. A compressed log goes by the name of the plain one that it stands for.
struct Source {
    file: File,
    packed: bool,
}

impl Source {
    fn plain(self) -> io::Result<File> {
        if self.packed { copies::unpack(&self.file) } else { Ok(self.file) }
    }
}

fn plain_name(harness: &Harness, path: &Path) -> PathBuf {
    let packed = copies::is_packed(path) && harness.store_of(path).is_some();
    let plain = packed.then(|| path.with_extension(""));
    let is_log = |plain: &PathBuf| harness.store_of(plain).is_some_and(Store::is_appended);
    plain.filter(is_log).unwrap_or_else(|| path.to_owned())
}

fn open(home: &Dir, store: &Store, path: &Path) -> io::Result<Source> {
    let packed = beside(path, ".zst");
    match home.open_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound && store.holds(&packed, None) => {
            Ok(Source { file: home.open_file(&packed)?, packed: true })
        }
        file => Ok(Source { file: file?, packed: false }),
    }
}

/// The length of the first line, in a store whose CLI revises it.
fn header_end(store: &Store, file: &File) -> io::Result<u64> {
    if store.revises_header { copies::first_line_end(file) } else { Ok(0) }
}

pub struct Capture {
    harness: Harness,
    home: Dir,
    copies: Copies,
    files: BTreeMap<PathBuf, Tracked>,
    ledger: Ledger,
    /// How many times the stores have grown.
    pub growth: u64,
    /// A change was seen and left for a later look.
    pub postponed: bool,
}

impl Capture {
    pub fn new(harness: &Harness, home: Dir, evidence: &Path, log: Log) -> Self {
        let mut ledger = Ledger::new(&harness.evidence.served_model);
        ledger.log = Some(log);
        let copies = Copies { root: evidence.to_owned() };
        let (harness, files) = (harness.clone(), BTreeMap::new());
        Self { harness, home, copies, files, ledger, growth: 0, postponed: false }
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
                let path = plain_name(harness, &path);
                let describe = |store: &Store| {
                    let found = open(home, store, &path).ok()?;
                    let stamp = Stamp::of(&found.file.metadata().ok()?);
                    let (mut length, mut header, mut sha256) = (0, 0, String::new());
                    if store.is_appended() {
                        let file = found.plain().ok()?;
                        length = copies::data_end(&file, file.metadata().ok()?.len());
                        header = header_end(store, &file).ok()?;
                        sha256 = copies::digest(&file, header..length).ok()?;
                    }
                    Some(Baseline { path: path.clone(), length, header, sha256, stamp })
                };
                if baseline.len() < MAX_FILES {
                    baseline.extend(harness.store_of(&path).and_then(describe));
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
            let Some(store) = self.harness.store_of(path).cloned() else { continue };
            let (untouched, stream) = (Some(earlier.clone()), self.stream(path, 0));
            let mut file = Tracked { untouched, parsed: length, stream, ..Tracked::default() };
            file.stamp = earlier.stamp;
            // After a crash, the copy may be all that is left of the file.
            let copied = self.copies.length(path).is_some_and(|copied| copied >= length);
            match &mut file.stream {
                Some(stream) if store.is_appended() => {
                    let own = || open(&self.home, &store, path)?.plain();
                    if let Ok(input) = if copied { self.copies.open(path) } else { own() } {
                        // What cannot be read now was no less unreadable to the CLI.
                        let _ = self.ledger.read(stream, section(&input, 0..length), 0);
                    }
                }
                Some(_) => self.prime_snapshot(path, &store, &mut file),
                None => {}
            }
            file.stream.iter_mut().for_each(|stream| self.ledger.settle(stream, length));
            self.files.insert(path.clone(), file);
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
            dir.walk(Path::new(""), &mut |name, _| {
                let stored = |path: PathBuf| {
                    let store = self.harness.store_of(&path)?.clone();
                    (snapshots::copy_name(&path, &store) == name).then_some((path, store))
                };
                paths.extend(stored(name.clone()).or_else(|| stored(name.with_extension(""))));
            });
            for (path, store) in paths {
                let Some(mut file) = self.track(&path) else { continue };
                let name = copies::name(&snapshots::copy_name(&path, &store), version);
                let length = self.copies.length(&name).unwrap_or(0);
                if version > 0 && store.is_appended() {
                    self.next_version(&path, &mut file, ProblemCode::FileRewritten);
                } else if version > 0 {
                    // A document's reader knows what its earlier versions counted.
                    self.ledger.problem(ProblemCode::FileRewritten.in_file(&path));
                    file.version = version;
                }
                if !store.is_appended() {
                    self.replay(&path, &store, &mut file, &name)?;
                    let length = self.copies.length(&name).unwrap_or(0);
                    (file.untouched, file.copied, file.parsed) = (None, length, length);
                } else if length >= file.parsed {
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
        let name = copies::name(&snapshots::copy_name(path, store), version);
        Stream::open(formats::by_id(&store.format)?, inner, &name)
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
        let path = &plain_name(&self.harness, path);
        let Some(store) = self.harness.store_of(path).cloned() else { return true };
        let Some(mut file) = self.track(path) else { return true };
        file.failure = match open(&self.home, &store, path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Some((ProblemCode::FileDeleted, error))
            }
            Err(error) => Some((ProblemCode::FileUnreadable, error)),
            Ok(source) => {
                let copied = if store.is_appended() {
                    self.copy_log(path, &store, &mut file, source, last)
                } else if store.is_database() {
                    self.copy_database(path, &store, &mut file, &source.file, last)
                } else {
                    self.copy_document(path, &mut file, &source.file, last)
                };
                copied.err().map(|error| (ProblemCode::CaptureFailed, error))
            }
        };
        self.parse(path, &mut file, false);
        let present = !matches!(file.failure, Some((ProblemCode::FileDeleted, _)));
        self.files.insert(path.to_owned(), file);
        present
    }

    fn copy_log(
        &mut self,
        path: &Path,
        store: &Store,
        file: &mut Tracked,
        source: Source,
        last: bool,
    ) -> io::Result<()> {
        let stamp = Stamp::of(&source.file.metadata()?);
        if stamp == file.stamp && (!last || file.untouched.is_some()) {
            return Ok(());
        }
        let source = &source.plain().inspect_err(|_| {
            if last {
                self.keep_packed(path);
            }
        })?;
        let size = source.metadata()?.len();
        let length = copies::data_end(source, size);
        if length < size {
            self.ledger.problem(
                ProblemCode::DamagedLine.in_file(path).at(length).because("the file has a hole"),
            );
        }
        // A revised first line moves the rest, by `shift`. The copy keeps the one that it has.
        let header = header_end(store, source)?;
        let moved_from = |old: u64| if old == 0 { 0 } else { header as i64 - old as i64 };
        let (known, mut shift, intact) = match &file.untouched {
            Some(earlier) => {
                let shift = moved_from(earlier.header);
                let [start, end] =
                    [earlier.header, earlier.length].map(|at| at.saturating_add_signed(shift));
                (end, 0, copies::digest(source, start..end)? == earlier.sha256)
            }
            None if file.copied == 0 => (0, 0, true),
            None => {
                let copy = self.copies.open(&copies::name(path, file.version))?;
                let start = header_end(store, &copy)?;
                let shift = moved_from(start);
                let end = file.copied.saturating_add_signed(shift);
                let whole = last || stamp.inode != file.stamp.inode || length == end;
                let from = if whole { 0 } else { file.copied.saturating_sub(OVERLAP) };
                (end, shift, copies::same(&copy, source, from.max(start)..file.copied, shift)?)
            }
        };
        if length < known && !last && self.home.contains(&beside(path, ".zst")) {
            // The CLI is still unpacking it.
            return Ok(());
        } else if !intact {
            let shorter = length < known;
            let code =
                if shorter { ProblemCode::FileTruncated } else { ProblemCode::FileRewritten };
            self.next_version(path, file, code);
            shift = 0;
        } else if length > known && file.untouched.is_some() {
            file.parsed = known;
        }
        if !intact || length > known {
            self.append(path, file, source, length, shift)?;
            self.growth += 1;
        }
        file.stamp = stamp;
        Ok(())
    }

    /// Keeps the bytes of a compressed log that cannot be unpacked.
    fn keep_packed(&self, path: &Path) {
        let packed = beside(path, ".zst");
        // The failure to unpack it is reported either way.
        let _ = self.home.open_file(&packed).and_then(|source| {
            let length = copies::data_end(&source, source.metadata()?.len());
            let mut copy = self.copies.open(&Path::new(copies::DAMAGED).join(&packed))?;
            io::copy(&mut section(&source, 0..length), &mut copy)
        });
    }

    fn append(
        &mut self,
        path: &Path,
        file: &mut Tracked,
        source: &File,
        length: u64,
        shift: i64,
    ) -> io::Result<()> {
        if file.version > MAX_VERSIONS {
            return Err(io::Error::other("the file was rewritten too many times"));
        }
        let copy = self.copies.open(&copies::name(path, file.version))?;
        file.untouched = None;
        copies::chunks(source, file.copied.saturating_add_signed(shift)..length, |_, bytes| {
            copy.write_all_at(bytes, file.copied)?;
            file.copied += bytes.len() as u64;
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
                copies::same(&ours, &theirs, 0..copied, 0)
            };
            let moved = present.iter().any(|(other, place)| {
                let namesake = copied > 0 && other.file_name() == path.file_name();
                place.1 >= copied
                    && (place.0 == inode || namesake && same_bytes(other).unwrap_or(false))
            });
            // The CLIs themselves expire old sessions, archive files, and drop spilled results
            // and transcripts that they began and never used.
            let by_header = self.harness.store_of(&path).is_some_and(|store| store.by_header);
            let unused = |stream: &Stream| by_header && !stream.substantial;
            let routine = file.untouched.is_some() && !wanted
                || moved
                || file.stream.as_ref().is_none_or(unused);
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
        // It is removed with the session if this fails.
        let _ = remove_tree(&self.copies.scratch());
        let tally = &self.ledger.tally;
        if let Some(id) = expected.filter(|id| tally.turn.is_some() && !tally.has_session(id)) {
            self.ledger.problem(
                ProblemCode::StoreMissing.plain().because(format!("nothing was recorded for {id}")),
            );
        }
        (self.ledger.tally.summarise(), self.ledger.log)
    }
}
