//! Captures the stores that change in place: rewritten JSON documents, and databases.
//! Each is read again whenever it changes, and a state that owns up to less usage is an alteration.

use std::collections::HashMap;
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::{Capture, MAX_VERSIONS, Tracked};
use crate::files::ranges::{self, OneLine};
use crate::harness::Store;
use crate::receipt::ProblemCode;
use crate::transcript::condensed;
use crate::transcript::copies::{self, Stamp};
use crate::transcript::database::Database;
use crate::transcript::formats::{self, rows};

/// Where version 1 of the evidence has what these stores held before the run.
const EARLIER_IN_VERSION_1: &str = ".earlier";
const MAX_ROWS: usize = 500_000;
/// Between two reads of a database it rests this many times as long as the first took.
const REST: u32 = 10;
const MIN_REST: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Snapshot {
    /// The tokens that the document stated.
    stated: u64,
    /// What it held before the run is unknown, so this run's part cannot be told.
    blind: bool,
    hasher: RandomState,
    rows: HashMap<u64, Row>,
    /// Counts the reads of the database.
    pass: u32,
    log_stamp: Option<Stamp>,
    rests_until: Option<Instant>,
}

struct Row {
    content: u64,
    stated: u64,
    /// The latest read that found it, or `None` if the CLI deletes such rows.
    pass: Option<u32>,
}

/// A database's copy is a log of its sessions' rows, each as often as it changed.
pub fn copy_name(path: &Path, store: &Store) -> PathBuf {
    if store.is_database() { ranges::beside(path, ".jsonl") } else { path.to_owned() }
}

impl Capture {
    /// Reads what a store held before the run. That is kept until the run has its receipt,
    /// since recovery needs it again.
    pub(super) fn prime_snapshot(&mut self, path: &Path, store: &Store, file: &mut Tracked) {
        let copy = copy_name(path, store);
        let mut name = Path::new(EARLIER_IN_VERSION_1).join(&copy);
        if self.copies.length(&name).is_none() {
            name = self.copies.run.stores_before().join(&copy);
        }
        let versions = (0..=MAX_VERSIONS).map(|version| copies::name(&copy, version));
        let has_changed =
            versions.chain([condensed::name(&copy)]).any(|it| self.copies.length(&it).is_some());
        let mut read = || {
            if self.copies.length(&name).is_none() {
                if has_changed {
                    // A lost receipt is being made again, and the store has the run's part in it.
                    return Err(ErrorKind::NotFound.into());
                }
                let mut staged = self.copies.stage()?;
                if store.is_database() {
                    let database = self.open_database(path)?;
                    let tables = database.tables(layouts(store))?;
                    database.export(&tables, |_, line| staged.write_all(line))?;
                } else {
                    copies::copy_json(&self.home.open_file(path)?, staged.as_file())?;
                }
                self.copies.keep(staged, &name)?;
            }
            self.replay(path, store, file, &name)
        };
        file.snapshot.blind = read().is_err();
    }

    /// Reads a copy that was made before.
    pub(super) fn replay(
        &mut self,
        path: &Path,
        store: &Store,
        file: &mut Tracked,
        name: &Path,
    ) -> io::Result<()> {
        let copy = self.copies.open(name)?;
        if !store.is_database() {
            file.snapshot.stated = self.feed(file, OneLine(&copy), 0)?;
            return Ok(());
        }
        let (mut input, mut line, mut offset) = (BufReader::new(&copy), Vec::new(), 0);
        while input.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
            self.take_row(path, store, file, &line, offset)?;
            offset += std::mem::take(&mut line).len() as u64;
        }
        // A killed supervisor may have left half a row.
        copy.set_len(offset)
    }

    /// Hands records to the file's reader, and returns how many tokens they state.
    fn feed(&mut self, file: &mut Tracked, input: impl io::Read, offset: u64) -> io::Result<u64> {
        self.dedup.stated = 0;
        match &mut file.stream {
            Some(stream) if file.snapshot.blind => {
                let why = "its state before the run is unknown, so nothing in it is counted";
                self.dedup.problem(ProblemCode::CaptureFailed.in_file(&stream.file).because(why));
            }
            Some(stream) => stream.read(&mut self.dedup, input, offset)?,
            None => {}
        }
        Ok(self.dedup.stated)
    }

    pub(super) fn copy_document(
        &mut self,
        path: &Path,
        file: &mut Tracked,
        source: &File,
        last: bool,
    ) -> io::Result<()> {
        let stamp = Stamp::of(&source.metadata()?);
        if stamp == file.stamp && (!last || file.untouched.is_some()) {
            return Ok(());
        }
        let staged = self.copies.stage()?;
        match copies::copy_json(source, staged.as_file()) {
            Ok(()) => {}
            Err(error) if error.kind() != ErrorKind::InvalidData => return Err(error),
            Err(error) if last && file.stream.is_some() => {
                self.dedup.summary.found = true;
                self.dedup.problem(ProblemCode::DamagedLine.in_file(path).because(error));
                // The bytes are kept, but never over a good copy.

                return self.copies.keep(staged, &Path::new(copies::DAMAGED).join(path));
            }
            // The rest is still to be written.
            Err(_) => return Ok(()),
        }
        let length = staged.as_file().metadata()?.len();
        let stated = self.feed(file, OneLine(ranges::section(staged.as_file(), 0..length)), 0)?;
        if stated < std::mem::replace(&mut file.snapshot.stated, stated) {
            self.dedup.problem(ProblemCode::FileRewritten.in_file(path));
            file.version = (file.version + 1).min(MAX_VERSIONS);
        }
        self.copies.keep(staged, &copies::name(path, file.version))?;
        self.growth += u64::from(stamp != file.stamp);
        (file.untouched, file.stamp, file.copied, file.parsed) = (None, stamp, length, length);
        Ok(())
    }

    fn open_database(&self, path: &Path) -> io::Result<Database> {
        let scratch = self.copies.scratch();
        fs::create_dir_all(&scratch)?;
        Database::open(&self.home, path, &scratch)
    }

    pub(super) fn copy_database(
        &mut self,
        path: &Path,
        store: &Store,
        file: &mut Tracked,
        source: &File,
        last: bool,
    ) -> io::Result<()> {
        let log = self.home.open_file(&ranges::beside(path, "-wal"));
        let log_stamp = log.and_then(|log| log.metadata()).ok().as_ref().map(Stamp::of);
        let (stamp, started) = (Stamp::of(&source.metadata()?), Instant::now());
        if !last && (stamp, log_stamp) == (file.stamp, file.snapshot.log_stamp) {
            return Ok(());
        } else if !last && file.snapshot.rests_until.is_some_and(|until| started < until) {
            self.postponed = true;
            return Ok(());
        }
        let copied = self.copy_rows(path, store, file, last);
        if copied.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            self.postponed = true;
        } else {
            (file.stamp, file.snapshot.log_stamp) = (stamp, log_stamp);
        }
        file.snapshot.rests_until = Some(Instant::now() + MIN_REST.max(REST * started.elapsed()));
        copied
    }

    fn copy_rows(
        &mut self,
        path: &Path,
        store: &Store,
        file: &mut Tracked,
        last: bool,
    ) -> io::Result<()> {
        let database = self.open_database(path)?;
        let tables = database.tables(layouts(store))?;
        if tables.is_empty() && last {
            self.dedup.summary.found = true;
            let why = "the database may hold credentials, so it stays in the session's HOME";
            self.dedup.problem(ProblemCode::UnsupportedFormat.in_file(path).because(why));
        }
        file.snapshot.pass += 1;
        let mut log = None;
        database.export(&tables, |_, line| {
            if !self.take_row(path, store, file, line, file.copied)? {
                return Ok(());
            }
            let copy = log.take().map_or_else(|| self.copies.open(&copy_name(path, store)), Ok);
            // The row is known by now, so no later look would copy it.
            match copy.and_then(|copy| log.insert(copy).write_all_at(line, file.copied)) {
                Ok(()) => file.copied += line.len() as u64,
                Err(error) => {
                    self.dedup.problem(ProblemCode::CaptureFailed.in_file(path).because(error))
                }
            }
            (file.untouched, file.parsed) = (None, file.copied);
            self.growth += 1;
            Ok(())
        })?;
        let Snapshot { rows, pass, .. } = &file.snapshot;
        if rows.values().any(|row| row.pass.is_some_and(|found| found < *pass)) {
            self.dedup.problem(ProblemCode::FileRewritten.in_file(path).because("rows are gone"));
        }
        if last { database.check(&tables) } else { Ok(()) }
    }

    /// Reads a row unless it is known, and returns whether it did.
    fn take_row(
        &mut self,
        path: &Path,
        store: &Store,
        file: &mut Tracked,
        line: &[u8],
        offset: u64,
    ) -> io::Result<bool> {
        let Snapshot { hasher, rows, pass, .. } = &mut file.snapshot;
        let (name, content) = (hasher.hash_one(rows::identity(line)), hasher.hash_one(line));
        let pass = (!rows::is_transient(layouts(store), line)).then_some(*pass);
        let full = rows.len() >= MAX_ROWS;
        let before = match rows.get_mut(&name) {
            Some(known) if known.content == content => {
                known.pass = pass;
                return Ok(false);
            }
            None if full => return Err(io::Error::other(format!("more than {MAX_ROWS} rows"))),
            known => known.map_or(0, |known| known.stated),
        };
        let stated = self.feed(file, line, offset)?;
        if stated < before {
            let why = "a row's usage was lowered";
            self.dedup.problem(ProblemCode::FileRewritten.in_file(path).because(why));
        }
        file.snapshot.rows.insert(name, Row { content, stated, pass });
        Ok(true)
    }
}

fn layouts(store: &Store) -> &'static [rows::Layout] {
    formats::by_id(&store.format).map_or(&[], |format| format.layouts)
}
