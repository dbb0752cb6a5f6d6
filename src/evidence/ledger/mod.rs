//! Where readers report what they find. The ledger counts each response and tool call once,
//! however many files repeat it, and passes what is new to the tally and the event log.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::hash::Hash;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use super::event::{self, Event, MAX_TEXT, Origin};
use super::formats::{Format, Reader};
use super::lines;
use super::log::Log;
use super::receipt::{Ending, Problem, ProblemCode};
use super::seen::{Key, Seen};
use super::tally::{Tally, Totals, Turn};
use super::usage::{Counts, Tokens};
use crate::text;

/// How many of the latest responses can still be raised by a later record.
const RECENT: usize = 8192;
const MAX_CHECKPOINTS: usize = 10_000;

#[derive(Default)]
pub struct Ledger {
    seen: Seen,
    recent: HashMap<Key, Tokens>,
    recent_order: VecDeque<Key>,
    /// The CLI's running totals as of a record, which a fork of that record starts from.
    checkpoints: HashMap<Key, Totals>,
    /// In a draft, the keys that were looked for. Another ledger might have known them.
    asked: Option<RefCell<Vec<Key>>>,
    /// What the harness contract says that model names mean.
    source: String,
    /// The tokens that the records state, new or not, since this was last reset.
    pub stated: u64,
    pub tally: Tally,
    pub log: Option<Log>,
    /// If set, it gets the events in place of a log, with their texts whole.
    pub uncut: Option<Vec<Event>>,
}

/// One transcript that is being read.
pub struct Stream {
    pub file: PathBuf,
    reader: Box<dyn Reader>,
    /// Whether there were lines, and whether any of them was a known kind of record.
    fed: bool,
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
            fed: false,
            understood: false,
            substantial: false,
        })
    }
}

impl Ledger {
    pub fn new(source: &str) -> Self {
        Self { source: source.to_owned(), ..Self::default() }
    }

    /// An empty ledger, in which another thread can read a session ahead of its turn.
    pub fn draft(&self) -> Self {
        let asked = Some(RefCell::default());
        Self { seen: self.seen.sibling(), asked, ..Self::new(&self.source) }
    }

    /// Takes over what a draft has seen, unless reading its session here could have come out
    /// otherwise, as a fork's would. Returns whether it did.
    pub fn adopt(&mut self, draft: Self) -> bool {
        let is_known = |key: &Key| {
            self.checkpoints.contains_key(key) || self.seen.contains(*key).unwrap_or(true)
        };
        if draft.asked.is_none_or(|asked| asked.borrow().iter().any(is_known))
            || self.checkpoints.len() + draft.checkpoints.len() >= MAX_CHECKPOINTS
            || !self.seen.merge(draft.seen)
        {
            return false;
        }
        self.checkpoints.extend(draft.checkpoints);
        draft.recent_order.iter().for_each(|key| self.remember(*key, draft.recent[key]));
        true
    }

    fn ask(&self, key: Key) {
        self.asked.iter().for_each(|asked| asked.borrow_mut().push(key));
    }

    fn remember(&mut self, response: Key, tokens: Tokens) {
        self.recent.insert(response, tokens);
        self.recent_order.push_back(response);
        if self.recent_order.len() > RECENT {
            self.recent_order.pop_front().and_then(|oldest| self.recent.remove(&oldest));
        }
    }

    /// Reads lines that start at `offset` in the stream's file.
    pub fn read(&mut self, stream: &mut Stream, input: impl Read, offset: u64) -> io::Result<()> {
        lines::each(input, |at, line| {
            self.read_line(stream, line, offset + at);
            true
        })
    }

    /// `line` is `None` if it was too long to hold.
    pub fn read_line(&mut self, stream: &mut Stream, line: Option<&[u8]>, offset: u64) {
        let line = line.map(|line| line.strip_prefix(b"\xef\xbb\xbf").unwrap_or(line).trim_ascii());
        if line.is_some_and(<[u8]>::is_empty) {
            return;
        }
        (self.tally.found, stream.fed) = (true, true);
        let sub_agent = stream.reader.is_sub_agent();
        let mut out = Out::new(self, &stream.file, offset, sub_agent);
        let read = line.map(|line| stream.reader.line(line, &mut out));
        stream.substantial |= !out.preamble || !matches!(read, Some(Ok(_)));
        match read {
            Some(Ok(_)) if out.preamble => {}
            Some(Ok(known)) => {
                stream.understood |= known;
                self.tally.understood |= known;
            }
            Some(Err(error)) => out.problem_because(ProblemCode::DamagedLine, error),
            None => out.problem_because(ProblemCode::LimitExceeded, "the line is too long"),
        }
    }

    /// Ends a stretch of reading. What is still open at this point was never finished.
    pub fn settle(&mut self, stream: &mut Stream, offset: u64) {
        if !std::mem::take(&mut stream.fed) {
            return;
        }
        let sub_agent = stream.reader.is_sub_agent();
        stream.reader.settle(&mut Out::new(self, &stream.file, offset, sub_agent));
        if !stream.substantial {
            self.tally.understood = true;
        } else if !stream.understood && !sub_agent {
            self.problem(ProblemCode::UnsupportedFormat.in_file(&stream.file));
        }
    }

    pub fn problem(&mut self, problem: Problem) {
        if self.tally.problem(problem.clone())
            && let Some(log) = &mut self.log
        {
            log.write(Event::Problem { problem }, None, None);
        }
    }
}

/// A reader's handle on the ledger, for one line.
pub struct Out<'a> {
    ledger: &'a mut Ledger,
    file: &'a Path,
    pub offset: u64,
    pub sub_agent: bool,
    pub thread: Option<String>,
    pub delegated_to: Option<String>,
    /// The record's own time.
    pub at: Option<String>,
    /// The record is known, but is no proof that those with the usage in them will be.
    pub preamble: bool,
}

pub struct Response<'a> {
    pub id: &'a str,
    pub model: &'a str,
    pub requested: &'a str,
    pub tokens: Tokens,
}

impl<'a> Out<'a> {
    fn new(ledger: &'a mut Ledger, file: &'a Path, offset: u64, sub_agent: bool) -> Self {
        let (thread, delegated_to) = (None, None);
        Self { ledger, file, offset, sub_agent, thread, delegated_to, at: None, preamble: false }
    }

    pub fn tally(&mut self) -> &mut Tally {
        &mut self.ledger.tally
    }

    pub fn key(&self, id: impl Hash) -> Key {
        self.ledger.seen.key(id)
    }

    /// Whether what is being read is what earlier runs left.
    pub fn is_earlier(&self) -> bool {
        self.ledger.log.as_ref().is_some_and(|log| log.muted)
    }

    pub fn has_seen(&self, key: Key) -> bool {
        self.ledger.ask(key);
        // On an error, leaving a response out keeps the total a lower bound.
        self.ledger.seen.contains(key).unwrap_or(true)
    }

    pub fn mark_seen(&mut self, key: Key) {
        self.is_new(key);
    }

    fn is_new(&mut self, key: Key) -> bool {
        self.ledger.seen.insert(key).unwrap_or_else(|error| {
            self.ledger.problem(ProblemCode::LimitExceeded.plain().because(error));
            false
        })
    }

    fn emit(&mut self, event: impl FnOnce() -> Event) {
        if let Some(events) = &mut self.ledger.uncut {
            events.push(event());
        } else if let Some(log) = &mut self.ledger.log {
            let mut event = event();
            let long = event.text_mut().map(|(_, text)| text).filter(|text| text.len() > MAX_TEXT);
            let origin = Origin {
                file: self.file.to_string_lossy().into_owned(),
                offset: self.offset,
                sub_agent: self.sub_agent,
                thread: self.thread.clone(),
                delegated_to: self.delegated_to.take().as_deref().map(short),
                cut: long.map(|text| *text = format!("{}…", event::opening(text))).is_some(),
            };
            log.write(event, self.at.as_deref(), Some(origin));
        }
    }

    pub fn is_logged(&self) -> bool {
        self.ledger.log.is_some() || self.ledger.uncut.is_some()
    }

    /// Whether the record's texts belong in the event log: there is one, and this is no replay.
    pub fn wants_text(&mut self, record: Option<&str>) -> bool {
        self.is_logged() && record.is_none_or(|id| self.is_new(self.key(("record", id))))
    }

    /// Returns whether this is the first sight of the response.
    pub fn response(&mut self, key: Key, response: Response) -> bool {
        self.states(response.tokens);
        let counts = if let Some(counted) = self.ledger.recent.get_mut(&key) {
            let more = response.tokens.beyond(*counted);
            *counted = counted.plus(more);
            Counts { responses: 0, tokens: more }
        } else if self.is_new(key) {
            self.ledger.remember(key, response.tokens);
            Counts { responses: 1, tokens: response.tokens }
        } else {
            Counts::default()
        };
        self.book(&response, counts);
        counts.responses == 1
    }

    /// For a store that holds only totals: counts how far `now` is beyond what was `counted`.
    pub fn growth(&mut self, model: &str, counted: &mut Counts, now: Counts) {
        let responses = now.responses.saturating_sub(counted.responses);
        let more = Counts { responses, tokens: now.tokens.beyond(counted.tokens) };
        counted.add(more);
        self.states(now.tokens);
        self.book(&Response { id: "", model, requested: model, tokens: more.tokens }, more);
    }

    /// Replaces what the record has stated so far with its own total.
    pub fn restate(&mut self, total: Tokens) {
        self.ledger.stated = total.total();
    }

    fn states(&mut self, tokens: Tokens) {
        self.ledger.stated = self.ledger.stated.saturating_add(tokens.total());
    }

    fn book(&mut self, response: &Response, counts: Counts) {
        if counts != Counts::default() {
            let Ledger { tally, source, .. } = &mut *self.ledger;
            tally.response(response.model, source, response.requested, counts);
            let (id, model, source) = (short(response.id), short(response.model), source.clone());
            self.emit(|| Event::ModelResponse { id, model, source, usage: counts });
        }
    }

    pub fn tool_call(&mut self, key: Key, id: &str, name: &str, input: impl FnOnce() -> String) {
        if self.is_new(key) {
            self.tally().tool_calls += 1;
            self.emit(|| Event::ToolCall { id: short(id), name: short(name), input: input() });
        }
    }

    pub fn tool_result(&mut self, id: &str, is_error: Option<bool>, text: &str) {
        self.emit(|| Event::ToolResult { id: short(id), is_error, text: text.to_owned() });
    }

    pub fn message(&mut self, role: &str, text: &str) {
        if !text.is_empty() {
            self.emit(|| Event::Message { role: short(role), text: text.to_owned() });
        }
    }

    /// Opens a turn of `session`, or ends it. A sub-agent's turns do not decide the run's ending.
    pub fn turn(&mut self, session: &str, ending: Option<Ending>) {
        if self.sub_agent {
            return;
        }
        let at = self.at.as_deref().map(short);
        let last = self.tally().turn.as_ref();
        let repeated = last.is_some_and(|last| last.session == session && last.ending == ending);
        let at = at.or_else(|| last.map(|last| last.at.clone())).unwrap_or_default();
        if let Some(ending) = ending.clone().filter(|_| !repeated) {
            self.emit(|| Event::Ending { ending });
        }
        self.tally().turn(Turn { at, session: short(session), ending });
    }

    pub fn cli_version(&mut self, version: &str) {
        if self.tally().cli_version.as_deref() != Some(version) {
            self.tally().cli_version = Some(short(version));
        }
    }

    pub fn set_checkpoint(&mut self, record: Key, totals: &Totals) {
        if self.ledger.checkpoints.len() < MAX_CHECKPOINTS && totals.models.len() <= 8 {
            self.ledger.checkpoints.insert(record, totals.clone());
        }
    }

    pub fn checkpoint(&self, record: Key) -> Option<&Totals> {
        self.ledger.ask(record);
        self.ledger.checkpoints.get(&record)
    }

    pub fn problem(&mut self, code: ProblemCode, offset: u64) {
        self.ledger.problem(code.in_file(self.file).at(offset));
    }

    pub fn problem_because(&mut self, code: ProblemCode, why: impl ToString) {
        self.ledger.problem(code.in_file(self.file).at(self.offset).because(why));
    }
}

fn short(name: &str) -> String {
    text::clip(name, 200)
}
