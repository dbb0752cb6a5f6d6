//! Reads a captured file again, for the texts that the event log holds only the start of.

use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::path::{Path, PathBuf};

use super::condensed::{self, Shape};
use super::continued::{self, Beginning, Log};
use super::copies::VERSIONS;
use super::dedup::Dedup;
use super::event::Event;
use super::stream::Stream;
use crate::files::ranges::{OneLine, section};
use crate::harness::Store;
use crate::session::RunDir;

/// A longer record is passed over. Shortening it, as capture does, could leave half a secret.
const MAX_RECORD: u64 = 32 << 20;

/// Calls `visit` with every event in `file`, those of earlier runs included.
pub fn replay(
    run: &RunDir,
    stores: &[Store],
    file: &Path,
    mut visit: impl FnMut(Event),
) -> io::Result<()> {
    let name: PathBuf = file.iter().skip(if file.starts_with(VERSIONS) { 2 } else { 0 }).collect();
    let open = |store: &Store| {
        let native = if store.is_database() { name.with_extension("") } else { name.clone() };
        if !store.holds(&native, None) {
            return None;
        }
        let inner = native.strip_prefix(&store.root).ok()?;
        let (is_document, shape) = (store.is_document(), Shape::of(store));
        Some((
            Stream::open(super::formats::by_id(&store.format)?, inner, file)?,
            is_document,
            shape,
        ))
    };
    let (mut stream, is_document, shape) =
        stores.iter().find_map(open).ok_or(ErrorKind::Unsupported)?;
    let (beginning, own) = match (continued::open(run, file), shape) {
        (Err(error), Some(shape)) if error.kind() == ErrorKind::NotFound => {
            let whole = tempfile::tempfile()?;
            condensed::expand(run, file, shape, &whole)?;
            (Beginning::default(), whole)
        }
        (opened, _) => opened?,
    };
    let log = Log { beginning: &beginning, own };
    let input = section(&log, 0..u64::MAX);
    let input: Box<dyn Read> = if is_document { Box::new(OneLine(input)) } else { Box::new(input) };
    let (mut input, mut line, mut offset) =
        (BufReader::with_capacity(256 << 10, input), Vec::new(), 0);
    let mut dedup = Dedup::default();
    loop {
        line.clear();
        let mut length = input.by_ref().take(MAX_RECORD).read_until(b'\n', &mut line)? as u64;
        if length == 0 {
            return Ok(());
        } else if length == MAX_RECORD && !line.ends_with(b"\n") {
            length += input.skip_until(b'\n')? as u64;
        } else {
            dedup.uncut = Some(Vec::new());
            stream.read_line(&mut dedup, Some(&line), offset);
            for event in dedup.uncut.take().unwrap_or_default() {
                visit(event);
            }
        }
        offset += length;
    }
}
