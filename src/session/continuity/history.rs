//! The prompts that were typed, and other logs with one JSON object a line.

use std::collections::HashSet;
use std::io::{self, Read, Seek, SeekFrom};

use crate::files::dir::Dir;
use crate::harness::Object;

/// Of one log. The oldest lines go first.
const MAX_LINES: usize = 1000;
const MAX_BYTES: usize = 1 << 20;
/// So that one pasted file does not push all else out.
const MAX_LINE: usize = 64 << 10;
/// How much of a log's end is read.
const MAX_READ: u64 = 16 << 20;

/// Lines that the file still holds come last, since they are the session's own.
pub fn deliver<'a>(
    file: &str,
    remembered: impl Iterator<Item = &'a String>,
    home: &Dir,
) -> io::Result<()> {
    let mut lines = Vec::new();
    add(remembered.cloned().collect(), &mut lines);
    if lines.is_empty() {
        return Ok(());
    }
    add(read(file, home), &mut lines);
    home.replace_file(file.as_ref(), (lines.join("\n") + "\n").as_bytes())
}

pub fn read(file: &str, home: &Dir) -> Vec<String> {
    let mut bytes = Vec::new();
    // What cannot be read is no history to the CLI either.
    let _ = home.open_file(file.as_ref()).and_then(|mut log| {
        log.seek(SeekFrom::Start(log.metadata()?.len().saturating_sub(MAX_READ)))?;
        log.take(MAX_READ).read_to_end(&mut bytes)
    });
    let is_entry =
        |line: &&str| line.len() <= MAX_LINE && serde_json::from_str::<Object>(line).is_ok();
    let text = String::from_utf8_lossy(&bytes);
    let mut lines: Vec<_> =
        text.lines().rev().filter(is_entry).take(MAX_LINES).map(String::from).collect();
    lines.reverse();
    lines
}

/// Each line has its time, so one that is known already is the same entry.
pub fn add(lines: Vec<String>, known: &mut Vec<String>) {
    let mut seen: HashSet<_> = known.iter().cloned().collect();
    known.extend(lines.into_iter().filter(|line| seen.insert(line.clone())));
    let mut bytes = 0;
    let fits = |line: &&String| {
        bytes += line.len();
        bytes <= MAX_BYTES
    };
    let kept = known.iter().rev().take(MAX_LINES).take_while(fits).count();
    known.drain(..known.len() - kept);
}
