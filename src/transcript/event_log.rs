//! A run's event log: chained JSON Lines in the run's directory, and in the file that `--events` names.

use std::collections::{HashMap, HashSet};
use std::fs::{File, OpenOptions};
use std::io::{self, BufWriter, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use nix::poll::{PollFd, PollFlags, poll};
use tracing::warn;

use super::event::{Event, LoggedEvent, Origin};
use crate::files::lines;
use crate::files::ranges::section;
use crate::receipt::seal::chain::Chain;
use crate::receipt::usage::Counts;
use crate::receipt::{Ending, ModelSource};
use crate::redact::Redactor;
use crate::session::stored;
use crate::text;

const PIPE_TIMEOUT_MS: u16 = 2000;

/// A response as the transcript has it, or an increase in one.
pub struct Claim<'a> {
    pub id: &'a str,
    pub model: &'a str,
    pub source: ModelSource,
    pub counts: Counts,
    pub origin: Option<&'a Origin>,
}

/// Checks the transcript's responses as they are read. The gateway's meter is the one listener.
pub trait ClaimListener: Send + Sync {
    fn claim(&self, claim: &Claim);
}

pub struct EventLog {
    /// The run's own file and the one that `--events` names, each until it fails.
    files: [Option<BufWriter<Sink>>; 2],
    chain: Chain,
    /// The run's end, if the log held that when it was opened.
    pub ending: Option<Ending>,
    logged: Box<Logged>,
    /// While set, events are dropped: what is being read belongs to earlier runs.
    pub muted: bool,
    /// The first failure to write. The run goes on, and its receipt says so.
    pub failure: Option<io::Error>,
    /// Is told of each of this run's responses.
    listener: Option<Arc<dyn ClaimListener>>,
}

/// What an earlier supervisor logged, which a recovery comes upon again.
#[derive(Default)]
struct Logged {
    /// For each captured file, the offset of the last record and how many of its events are there.
    records: HashMap<String, (u64, u64)>,
    /// The events that come from no record, as JSON.
    others: HashSet<String>,
}

impl Logged {
    fn note(&mut self, logged: LoggedEvent) {
        let Some(Origin { file, offset, .. }) = logged.origin else {
            self.others.extend(serde_json::to_string(&logged.event).ok());
            return;
        };
        let (last, events) = self.records.entry(file).or_default();
        (*last, *events) = (offset, if *last == offset { *events + 1 } else { 1 });
    }

    /// Whether the event is there already. Each that is there answers for one.
    fn take(&mut self, event: &Event, origin: Option<&Origin>) -> bool {
        let Some(origin) = origin else {
            return !self.others.is_empty()
                && serde_json::to_string(event).is_ok_and(|it| self.others.remove(&it));
        };
        match self.records.get_mut(&origin.file) {
            Some((last, events @ 1..)) if *last == origin.offset => {
                *events -= 1;
                true
            }
            record => record.is_some_and(|(last, _)| origin.offset < *last),
        }
    }
}

/// A file, or a pipe whose reader must not be able to stall the capture.
struct Sink {
    file: File,
    is_pipe: bool,
    stalled: bool,
    /// The run's own file has none.
    redactor: Option<Arc<Redactor>>,
}

impl Sink {
    fn new(file: File, redactor: Option<Arc<Redactor>>) -> Self {
        let is_pipe = file.metadata().is_ok_and(|found| !found.is_file());
        Self { file, is_pipe, stalled: false, redactor }
    }
}

impl Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if !self.is_pipe {
            return self.file.write(bytes);
        }
        let has_room = || {
            poll(&mut [PollFd::new(self.file.as_fd(), PollFlags::POLLOUT)], PIPE_TIMEOUT_MS)
                != Ok(0)
        };
        self.stalled = self.stalled || !has_room();
        if self.stalled {
            return Err(io::Error::other("the reader of --events stopped reading"));
        }
        self.file.write(&bytes[..bytes.len().min(libc::PIPE_BUF)])
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl EventLog {
    /// Opens a log, or continues the one that a killed supervisor left.
    pub fn open(path: &Path, mirror: Option<(File, Arc<Redactor>)>) -> io::Result<Self> {
        let mut file =
            OpenOptions::new().create(true).read(true).append(true).mode(0o600).open(path)?;
        let mut logged = Box::<Logged>::default();
        let (mut chain, mut ending) = (Chain::default(), None);
        if let Some(last) = file.metadata()?.len().checked_sub(1) {
            lines::each(&file, |_, line| {
                if let Some(line) = line
                    && let Ok(earlier) = serde_json::from_slice::<LoggedEvent>(line)
                {
                    if let Event::RunEnded { ending: found } = &earlier.event {
                        ending = Some(found.clone());
                    }
                    logged.note(earlier);
                }
                true
            })?;
            let mut end = [0];
            file.read_exact_at(&mut end, last)?;
            if end != *b"\n" {
                file.write_all(b"\n")?;
            }
            chain = Chain::follow(section(&file, 0..u64::MAX))?.0;
        }
        let mirror = mirror.map(|(file, redactor)| Sink::new(file, Some(redactor)));
        let files = [Some(Sink::new(file, None)), mirror].map(|sink| sink.map(BufWriter::new));
        Ok(Self { files, chain, ending, logged, muted: false, failure: None, listener: None })
    }

    pub fn send_claims_to(&mut self, listener: Arc<dyn ClaimListener>) {
        self.listener = Some(listener);
    }

    /// The head of the chain, unless the run's own file lacks some of it.
    pub fn head(&self) -> Option<String> {
        self.files[0].as_ref().map(|_| self.chain.head())
    }

    pub fn write(&mut self, event: Event, at: Option<&str>, origin: Option<Origin>) {
        if self.muted {
            return;
        }
        if let Event::ModelResponse { id, model, source, usage } = &event
            && let Some(listener) = &self.listener
        {
            listener.claim(&Claim {
                id,
                model,
                source: *source,
                counts: *usage,
                origin: origin.as_ref(),
            });
        }
        if self.logged.take(&event, origin.as_ref()) {
            return;
        }
        let at = at.map_or_else(text::now, |at| text::clip(at, 40));
        match stored::to_line(&LoggedEvent { at, event, origin }).map(|line| self.chain.link(&line))
        {
            Ok(line) => self.each_file(|file| {
                let redactor = file.get_ref().redactor.as_ref();
                let line = redactor.map_or(line.as_str().into(), |it| it.record(&line));
                file.write_all(line.as_bytes())
            }),
            Err(error) => {
                self.failure.get_or_insert(error);
            }
        }
    }

    pub fn flush(&mut self) {
        self.each_file(BufWriter::flush);
    }

    fn each_file(&mut self, act: impl Fn(&mut BufWriter<Sink>) -> io::Result<()>) {
        for slot in &mut self.files {
            if let Some(Err(error)) = slot.as_mut().map(&act) {
                warn!(%error, "no more events are written to one of their files");
                self.failure.get_or_insert(error);
                *slot = None;
            }
        }
    }
}
