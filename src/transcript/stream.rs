//! One transcript that is being read: hands each line to its format's reader, and notes whether
//! the reader understood any.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde_json::Deserializer;
use serde_json::value::RawValue;

use super::dedup::{Dedup, Out};
use super::formats::{Format, Reader};
use crate::files::lines;
use crate::receipt::ProblemCode;

const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

pub struct Stream {
    pub file: PathBuf,
    reader: Box<dyn Reader>,
    /// Room for the reader's quick way through a line.
    room: Vec<u64>,
    /// Whether there were lines since its reading last ended.
    fed: bool,
    /// Whether any line was a known kind of record.
    understood: bool,
    /// Whether any line was more than a preamble.
    pub substantial: bool,
}

impl Stream {
    /// `inner` is the file's path within its store. `None` if it is not a transcript.
    pub fn open(format: &Format, inner: &Path, file: &Path) -> Option<Self> {
        let reader = (format.reader)(inner)?;
        Some(Self {
            file: file.to_owned(),
            reader,
            room: Vec::new(),
            fed: false,
            understood: false,
            substantial: false,
        })
    }

    /// Reads lines that start at `offset` in the stream's file.
    pub fn read(&mut self, dedup: &mut Dedup, input: impl Read, offset: u64) -> io::Result<()> {
        lines::each_noting_cuts(input, |at, line, is_shortened| {
            dedup.is_line_shortened = is_shortened;
            self.read_line(dedup, line, offset + at);
            true
        })
    }

    /// `line` is `None` if it was too long to hold.
    pub fn read_line(&mut self, dedup: &mut Dedup, line: Option<&[u8]>, offset: u64) {
        let line = line.map(|line| line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(line).trim_ascii());
        if line.is_some_and(<[u8]>::is_empty) {
            return;
        }
        dedup.summary.found = true;
        self.fed = true;
        let mut out = Out::new(dedup, &self.file, offset, self.reader.is_sub_agent());
        let read = line.map(|line| {
            if !out.is_logged()
                && let Some(known) = self.reader.quick_line(line, &mut self.room, &mut out)
            {
                return Ok(known);
            }
            self.reader.line(line, &mut out)
        });
        // Two processes that append to one file can each write a record before either's line end.
        if let (Some(line), Some(Err(_))) = (line, &read)
            && has_several_records(line)
        {
            let mut records = Deserializer::from_slice(line).into_iter::<&RawValue>();
            while let Some(Ok(record)) = records.next() {
                let start = records.byte_offset() - record.get().len();
                self.read_line(dedup, Some(record.get().as_bytes()), offset + start as u64);
            }
            return;
        }
        self.substantial |= !out.preamble || !matches!(read, Some(Ok(_)));
        match read {
            Some(Ok(_)) if out.preamble => {}
            Some(Ok(known)) => {
                self.understood |= known;
                dedup.summary.understood |= known;
            }
            Some(Err(error)) => out.problem_because(ProblemCode::DamagedLine, error),
            None => out.problem_because(ProblemCode::LimitExceeded, "the line is too long"),
        }
    }

    /// Ends a stretch of reading. What is still open at this point was never finished.
    pub fn end_reading(&mut self, dedup: &mut Dedup, offset: u64) {
        if !std::mem::take(&mut self.fed) {
            return;
        }
        let sub_agent = self.reader.is_sub_agent();
        self.reader.end_reading(&mut Out::new(dedup, &self.file, offset, sub_agent));
        if !self.substantial {
            dedup.summary.understood = true;
        } else if !self.understood && !sub_agent {
            dedup.problem(ProblemCode::UnsupportedFormat.in_file(&self.file));
        }
    }
}

/// Whether `line` is two or more whole JSON objects, and nothing else.
fn has_several_records(line: &[u8]) -> bool {
    let mut count = 0;
    for value in Deserializer::from_slice(line).into_iter::<&RawValue>() {
        if !value.is_ok_and(|value| value.get().starts_with('{')) {
            return false;
        }
        count += 1;
    }
    count > 1
}
