//! Follows logs that may still be growing, from their files alone.

use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Serialize;

use super::Json;
use crate::error::{Context, Result};
use crate::session::Session;
use crate::session::id::SessionId;

/// Readers poll, which leaves the user's few inotify instances to the runs' captures.
pub const POLL: Duration = Duration::from_millis(25);
/// Far more than any line that stockade writes. An imported log may hold anything.
const MAX_LINE: usize = 1 << 20;

/// One of a run's logs, which may still be growing, or not be there yet.
pub struct Lines {
    path: PathBuf,
    log: Option<BufReader<File>>,
    /// A line that is still being written waits here.
    line: Vec<u8>,
}

impl Lines {
    pub fn open(path: &Path) -> Result<Self> {
        let log = match File::open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            file => Some(BufReader::new(file.store("open", path)?)),
        };
        Ok(Self { path: path.to_owned(), log, line: Vec::new() })
    }

    /// The next whole line that is there now. Of one that is too long, it is only the start.
    pub fn next_line(&mut self) -> Result<Option<Vec<u8>>> {
        if self.log.is_none() {
            *self = Self::open(&self.path)?;
        }
        let Some(log) = &mut self.log else { return Ok(None) };
        loop {
            self.line.truncate(MAX_LINE);
            let read = log.take(MAX_LINE as u64).read_until(b'\n', &mut self.line);
            if read.store("read", &self.path)? == 0 {
                return Ok(None);
            } else if self.line.ends_with(b"\n") {
                self.line.truncate(MAX_LINE);
                return Ok(Some(std::mem::take(&mut self.line)));
            }
        }
    }

    /// The next event that is there now. A line that a crash tore is passed over.
    pub fn next(&mut self) -> Result<Option<Json>> {
        while let Some(line) = self.next_line()? {
            if let Ok(event) = serde_json::from_slice(&line) {
                return Ok(Some(event));
            }
        }
        Ok(None)
    }
}

/// A session's events, through all of its runs. A position is how many have gone before.
pub struct Tail {
    pub session: Session,
    pub position: u64,
    skip: u64,
    run: u32,
    lines: Option<Lines>,
}

#[derive(Serialize)]
pub struct Positioned {
    session: SessionId,
    run: u32,
    /// Where to go on from, after this event.
    position: u64,
    event: Json,
}

impl Tail {
    pub fn new(session: Session, position: u64) -> Self {
        Self { session, position: 0, skip: position, run: 1, lines: None }
    }

    /// The run that is being read. All the earlier ones have ended, and have no more events.
    pub fn run(&self) -> u32 {
        self.run
    }

    pub fn next(&mut self) -> Result<Option<Positioned>> {
        loop {
            let run = self.session.run(self.run);
            // Before the read, so that nothing is added to a log that is taken to be whole.
            let is_over = self.session.has_ended(&run);
            let lines = match &mut self.lines {
                Some(lines) => lines,
                // Passing over it would give every later event another position.
                None if is_over && !run.events().exists() && !self.session.is_imported() => {
                    return Err(self.session.missing_from_run(&run, &run.events()));
                }
                // A launch that fails takes its events with it.
                None if is_over || run.started().exists() => {
                    self.lines.insert(Lines::open(&run.events())?)
                }
                None => return Ok(None),
            };
            match lines.next()? {
                Some(_) if self.position < self.skip => self.position += 1,
                Some(event) => {
                    self.position += 1;
                    return Ok(Some(Positioned {
                        session: self.session.id.clone(),
                        run: self.run,
                        position: self.position,
                        event,
                    }));
                }
                None if is_over => (self.run, self.lines) = (self.run + 1, None),
                None => return Ok(None),
            }
        }
    }
}
