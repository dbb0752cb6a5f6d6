//! Appends to the journal. An entry goes down before the act that it describes, so that whoever
//! makes the receipt can trust it after any crash.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Mutex;

use nix::errno::Errno;
use serde::Serialize;

use super::entry::Entry;
use crate::protocol::Outcome;
use crate::sys::{errno_of, lock};

const FORMAT_VERSION: u32 = 1;

pub struct Journal(Mutex<Writer>);

struct Writer {
    /// `None` once the journal is closed.
    file: Option<File>,
    /// The last write failed, and may have left half a line.
    is_torn: bool,
    has_failed: bool,
    /// How many more bytes it may take.
    room: u64,
}

#[derive(Serialize)]
struct Line<'a, T> {
    version: u32,
    #[serde(flatten)]
    body: &'a T,
}

impl Journal {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::options().create(true).append(true).mode(0o600).open(path)?;
        let writer = Writer { file: Some(file), is_torn: false, has_failed: false, room: u64::MAX };
        Ok(Self(Mutex::new(writer)))
    }

    pub(crate) fn set_limit(&self, bytes: u64) {
        lock(&self.0).room = bytes;
    }

    pub(crate) fn is_full(&self) -> bool {
        lock(&self.0).room == 0
    }

    pub fn write(&self, entry: &Entry) -> nix::Result<()> {
        // The number of these is bounded, and the receipt needs them however the run ends.
        use Entry::{DenialsOmitted, Denied, ScratchGone, Swept};
        let is_owed = matches!(entry, Denied(_) | DenialsOmitted(_) | ScratchGone(_) | Swept(_));
        if !is_owed && self.is_full() {
            crate::tree::wake_reaper();
            return Err(Errno::EDQUOT);
        }
        lock(&self.0).append(entry)
    }

    /// Whether some entry could not be written.
    pub(super) fn has_failed(&self) -> bool {
        lock(&self.0).has_failed
    }

    /// Writes the last line, which is there for when the supervisor does not live to hear it.
    /// The journal is about to be sealed, so every later write fails.
    pub(crate) fn close(&self, outcome: &Outcome) {
        let mut writer = lock(&self.0);
        // The supervisor notices a missing last line, and says what that costs.
        let _ = writer.append(outcome);
        writer.file = None;
    }
}

impl Writer {
    fn append(&mut self, body: &impl Serialize) -> nix::Result<()> {
        let file = self.file.as_mut().ok_or(Errno::ESHUTDOWN)?;
        let mut line = if self.is_torn { vec![b'\n'] } else { Vec::new() };
        serde_json::to_writer(&mut line, &Line { version: FORMAT_VERSION, body })
            .map_err(|error| errno_of(error.into()))?;
        line.push(b'\n');
        let written = file.write_all(&line);
        self.room = self.room.saturating_sub(line.len() as u64);
        self.is_torn = written.is_err();
        self.has_failed |= self.is_torn;
        written.map_err(errno_of)
    }
}
