//! A document, or a row, that its CLI writes anew with each message is not stored anew by each run.
//! Under `.condensed/`, a *marker* stands for the records that the version before has too.
//!
//! A *record* is an object in an array that lies in no other array. Markers count records and not
//! bytes, and no string is cut, so the parts still fit together once a bundle has redacted each.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use serde::{Deserialize, Serialize};

use super::formats::{self, rows};
use crate::files::dir::Dir;
use crate::harness::Store;
use crate::session::RunDir;

const CONDENSED: &str = ".condensed";
const MARKER_START: &[u8] = br#"{"$earlier":"#;
/// Of one version, and of the latest versions together. What is larger is stored whole.
const MAX_VERSION: usize = 64 << 20;
const MAX_HELD: usize = 128 << 20;
/// What a record takes in memory beyond its bytes.
const RECORD_COST: usize = 128;
/// Of a file with its markers filled in.
const MAX_EXPANDED: usize = 4 << 30;

/// Where a run keeps the condensed form of `native`, relative to its evidence directory.
pub fn name(native: &Path) -> PathBuf {
    Path::new(CONDENSED).join(native)
}

#[derive(Clone, Copy, PartialEq)]
pub enum Shape {
    /// The file is one version of a document.
    Document,
    /// Each line is a version of a row.
    Rows,
}

impl Shape {
    /// `None` for a store whose copies repeat nothing.
    pub fn of(store: &Store) -> Option<Self> {
        if store.is_document() {
            return Some(Self::Document);
        }
        let mut tables = formats::by_id(&store.format)?.layouts.iter().copied().flatten();
        (store.is_database() && tables.any(|table| table.holds_messages)).then_some(Self::Rows)
    }
}

#[derive(Serialize, Deserialize)]
struct Marker {
    #[serde(rename = "$earlier")]
    earlier: Stretch,
}

/// Some of the records of the version before, which `run` stored. The first is number 0.
#[derive(Serialize, Deserialize)]
struct Stretch {
    run: u32,
    first: usize,
    count: usize,
}

#[derive(Clone)]
struct Record {
    /// What lies between it and the record before.
    lead: Rc<[u8]>,
    body: Rc<[u8]>,
}

#[derive(Default)]
struct Version {
    run: u32,
    records: Vec<Record>,
    /// What follows the last record.
    tail: Vec<u8>,
    size: usize,
}

fn invalid(why: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, why)
}

impl Version {
    fn parse(json: &[u8], run: u32) -> io::Result<Self> {
        let mut version = Self { run, ..Self::default() };
        let (mut arrays, mut objects, mut start, mut end) = (0usize, 0usize, 0, 0);
        let (mut in_string, mut is_escaped) = (false, false);
        for (at, &byte) in json.iter().enumerate() {
            match byte {
                _ if is_escaped => is_escaped = false,
                b'\\' => is_escaped = true,
                b'"' => in_string = !in_string,
                _ if in_string => {}
                b'[' => arrays += 1,
                b']' => arrays = arrays.saturating_sub(1),
                b'{' if arrays == 1 => {
                    if objects == 0 {
                        start = at;
                    }
                    objects += 1;
                }
                b'}' if arrays == 1 && objects > 0 => {
                    objects -= 1;
                    if objects == 0 {
                        let (lead, body) = (json[end..start].into(), json[start..=at].into());
                        version.push(Record { lead, body })?;
                        end = at + 1;
                    }
                }
                _ => {}
            }
        }
        version.tail = json[end..].into();
        version.size += version.tail.len();
        Ok(version)
    }

    fn push(&mut self, record: Record) -> io::Result<()> {
        self.size += record.lead.len() + record.body.len() + RECORD_COST;
        self.records.push(record);
        if self.size > MAX_VERSION { Err(invalid("a version is too large")) } else { Ok(()) }
    }

    /// With the records of `before` in place of its markers.
    fn filled_in(self, before: Option<&Self>) -> io::Result<Self> {
        let size = self.tail.len();
        let mut whole = Self { run: self.run, records: Vec::new(), tail: self.tail, size };
        for record in self.records {
            if !record.body.starts_with(MARKER_START) {
                whole.push(record)?;
                continue;
            }
            let Marker { earlier: Stretch { run, first, count } } =
                serde_json::from_slice(&record.body)?;
            let records = before.filter(|it| it.run == run).map(|it| it.records.as_slice());
            let records = records.and_then(|all| all.get(first..)?.get(..count)?.split_first());
            let (start, rest) = records.ok_or_else(|| invalid("an earlier run's part is gone"))?;
            whole.push(Record { lead: record.lead, body: start.body.clone() })?;
            rest.iter().try_for_each(|record| whole.push(record.clone()))?;
        }
        Ok(whole)
    }

    fn write(&self, out: &mut impl Write) -> io::Result<()> {
        for Record { lead, body } in &self.records {
            out.write_all(lead)?;
            out.write_all(body)?;
        }
        out.write_all(&self.tail)
    }

    /// Writes it with markers for what `before` has, and returns whether there are any.
    fn write_condensed(&self, before: &Self, out: &mut impl Write) -> io::Result<bool> {
        if self.records.iter().any(|record| record.body.starts_with(MARKER_START)) {
            return Err(invalid("a record looks like a marker"));
        }
        let numbered = before.records.iter().enumerate().rev();
        let numbers: HashMap<_, _> = numbered.map(|(at, record)| (&record.body, at)).collect();
        let (mut rest, mut expected, mut has_markers) = (self.records.as_slice(), 0, false);
        while let Some(record) = rest.first() {
            out.write_all(&record.lead)?;
            let is_expected = before.records.get(expected).is_some_and(|it| it.body == record.body);
            let first = if is_expected { Some(&expected) } else { numbers.get(&record.body) };
            let Some(&first) = first else {
                out.write_all(&record.body)?;
                rest = &rest[1..];
                continue;
            };
            // A marker stays within one array, so that the file is still JSON.
            let goes_on = |(own, old): &(&Record, &Record)| {
                own.lead.trim_ascii() == b"," && own.lead == old.lead && own.body == old.body
            };
            let pairs = rest[1..].iter().zip(&before.records[first + 1..]);
            let count = 1 + pairs.take_while(goes_on).count();
            let earlier = Stretch { run: before.run, first, count };
            serde_json::to_writer(&mut *out, &Marker { earlier })?;
            (rest, expected, has_markers) = (&rest[count..], first + count, true);
        }
        out.write_all(&self.tail)?;
        Ok(has_markers)
    }
}

/// The latest version of a document, or of each row.
#[derive(Default)]
struct Latest {
    versions: HashMap<Vec<u8>, Version>,
    size: usize,
}

fn open_in(run: &RunDir, name: &Path) -> io::Result<File> {
    Dir::open(&run.evidence())?.open_file(name)
}

/// Calls `visit` with what each version in a file is a version of, and its bytes.
fn each_version(
    file: &File,
    shape: Shape,
    mut visit: impl FnMut(&[u8], &[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let (mut input, mut bytes) = (BufReader::new(file), Vec::new());
    loop {
        bytes.clear();
        let mut bounded = input.by_ref().take(MAX_VERSION as u64 + 1);
        let length = match shape {
            Shape::Document => bounded.read_to_end(&mut bytes)?,
            Shape::Rows => bounded.read_until(b'\n', &mut bytes)?,
        };
        match (length, shape) {
            (0, _) => return Ok(()),
            _ if length > MAX_VERSION => return Err(invalid("a version is too large")),
            (_, Shape::Document) => visit(b"", &bytes)?,
            (_, Shape::Rows) => visit(rows::identity(&bytes), &bytes)?,
        }
    }
}

impl Latest {
    /// As the runs before `run` left them. A version that cannot be put together is left out.
    fn before(run: &RunDir, native: &Path, shape: Shape) -> Self {
        let mut latest = Self::default();
        let mut runs = run.earlier();
        if shape == Shape::Document {
            let whole = runs.iter().rposition(|it| open_in(it, native).is_ok());
            runs.drain(..whole.unwrap_or(0));
        }
        for earlier in runs {
            let whole = open_in(&earlier, native);
            let has_markers = whole.is_err();
            let Ok(file) = whole.or_else(|_| open_in(&earlier, &name(native))) else { continue };
            // A marker names its run, so what is passed over here is never taken for another version.
            let _ = each_version(&file, shape, |identity, bytes| {
                let _ = latest.read(identity, bytes, earlier.number, has_markers);
                Ok(())
            });
        }
        latest
    }

    fn take(&mut self, identity: &[u8]) -> Option<Version> {
        let version = self.versions.remove(identity)?;
        self.size -= version.size + identity.len() + RECORD_COST;
        Some(version)
    }

    fn put(&mut self, identity: &[u8], version: Version) -> io::Result<&Version> {
        let size = self.size + version.size + identity.len() + RECORD_COST;
        if size > MAX_HELD {
            return Err(invalid("the rows are too large"));
        }
        self.size = size;
        Ok(self.versions.entry(identity.into()).or_insert(version))
    }

    fn read(
        &mut self,
        identity: &[u8],
        bytes: &[u8],
        run: u32,
        has_markers: bool,
    ) -> io::Result<&Version> {
        let before = self.take(identity);
        let mut version = Version::parse(bytes, run)?;
        if has_markers {
            version = version.filled_in(before.as_ref())?;
        }
        self.put(identity, version)
    }
}

/// Writes the run's copy of `native` with markers. Returns false if that would save nothing.
pub fn condense(run: &RunDir, native: &Path, shape: Shape, out: &File) -> io::Result<bool> {
    let (whole, mut out) = (open_in(run, native)?, BufWriter::new(out));
    let (mut latest, mut has_markers) = (Latest::before(run, native, shape), false);
    if latest.versions.is_empty() {
        return Ok(false);
    }
    each_version(&whole, shape, |identity, bytes| {
        let before = latest.take(identity).unwrap_or_default();
        let version = Version::parse(bytes, run.number)?;
        has_markers |= version.write_condensed(&before, &mut out)?;
        latest.put(identity, version).map(drop)
    })?;
    out.flush()?;
    Ok(has_markers && out.get_ref().metadata()?.len() < whole.metadata()?.len())
}

/// Writes the run's copy of `native` as it was before it was condensed.
pub fn expand(run: &RunDir, native: &Path, shape: Shape, out: &File) -> io::Result<()> {
    let (condensed, mut out) = (open_in(run, &name(native))?, BufWriter::new(out));
    let (mut latest, mut written) = (Latest::before(run, native, shape), 0);
    each_version(&condensed, shape, |identity, bytes| {
        let version = latest.read(identity, bytes, run.number, true)?;
        written += version.size;
        if written > MAX_EXPANDED {
            Err(invalid("the file is too large"))
        } else {
            version.write(&mut out)
        }
    })?;
    out.flush()
}
