//! What a reader may report, and what it may ask about earlier records.

use std::hash::Hash;
use std::path::Path;

use super::{Dedup, MAX_CHECKPOINTS};
use crate::files::id_set::Key;
use crate::files::lines;
use crate::receipt::usage::{Counts, Tokens};
use crate::receipt::{Ending, ProblemCode};
use crate::text;
use crate::transcript::answer::Conversation;
use crate::transcript::event::{self, Event, MAX_TEXT, Origin};
use crate::transcript::summary::{CliTotals, SummaryBuilder, Turn};

/// The totals of more models are not kept as a checkpoint, which bounds the memory that those take.
const MAX_CHECKPOINT_MODELS: usize = 8;
/// Where an id, a role or a name from a transcript is cut.
const MAX_NAME: usize = 200;

/// A reader's handle on the [`Dedup`], for one line.
pub struct Out<'a> {
    dedup: &'a mut Dedup,
    file: &'a Path,
    pub offset: u64,
    pub sub_agent: bool,
    pub thread: Option<String>,
    pub delegated_to: Option<String>,
    /// The record's own time.
    pub at: Option<String>,
    /// The record is known, but is no proof that those with the usage in them will be.
    pub preamble: bool,
    /// The record holds something that the agent said.
    has_answer: bool,
}

pub struct Response<'a> {
    pub id: &'a str,
    pub model: &'a str,
    pub requested: &'a str,
    pub tokens: Tokens,
}

impl<'a> Response<'a> {
    /// For a store that does not tell the model that was asked for from the one that answered.
    pub fn new(id: &'a str, model: &'a str, tokens: Tokens) -> Self {
        Self { id, model, requested: model, tokens }
    }
}

impl<'a> Out<'a> {
    pub fn new(dedup: &'a mut Dedup, file: &'a Path, offset: u64, sub_agent: bool) -> Self {
        let (thread, delegated_to) = (None, None);
        let (preamble, has_answer) = (false, false);
        Self {
            dedup,
            file,
            offset,
            sub_agent,
            thread,
            delegated_to,
            at: None,
            preamble,
            has_answer,
        }
    }

    pub fn summary(&mut self) -> &mut SummaryBuilder {
        &mut self.dedup.summary
    }

    pub fn key(&self, id: impl Hash) -> Key {
        self.dedup.ids.key(id)
    }

    /// Whether what is being read is what earlier runs left.
    pub fn is_earlier(&self) -> bool {
        self.dedup.log.as_ref().is_some_and(|log| log.muted)
    }

    pub fn has_seen(&self, key: Key) -> bool {
        self.dedup.ask(key);
        // On an error, leaving a response out keeps the total a lower bound.
        self.dedup.ids.contains(key).unwrap_or(true)
    }

    pub fn mark_seen(&mut self, key: Key) {
        self.is_new(key);
    }

    /// Reports a problem at the end, unless some file has [supplied](Self::supply) `key` by then.
    pub fn expect(&mut self, key: Key, code: ProblemCode, why: &str) {
        if !self.has_seen(key) {
            let problem = code.in_file(self.file).at(self.offset).because(why);
            self.summary().await_record(key, problem);
        }
    }

    pub fn supply(&mut self, key: Key) {
        self.mark_seen(key);
        self.summary().record_came(key);
    }

    /// Marks `key` as seen, and returns whether it was not yet.
    pub fn is_new(&mut self, key: Key) -> bool {
        self.dedup.ids.insert(key).unwrap_or_else(|error| {
            self.dedup.problem(ProblemCode::LimitExceeded.plain().because(error));
            false
        })
    }

    fn emit(&mut self, event: impl FnOnce() -> Event) {
        if let Some(events) = &mut self.dedup.uncut {
            events.push(event());
        } else if let Some(log) = &mut self.dedup.log {
            let mut event = event();
            let mut cut = false;
            if let Some((_, text)) = event.text_mut()
                && text.len() > MAX_TEXT
            {
                *text = format!("{}…", event::opening(text));
                cut = true;
            }
            let origin = Origin {
                file: self.file.to_string_lossy().into_owned(),
                offset: self.offset,
                sub_agent: self.sub_agent,
                thread: self.thread.clone(),
                delegated_to: self.delegated_to.take().as_deref().map(short),
                cut,
            };
            log.write(event, self.at.as_deref(), Some(origin));
        }
    }

    pub fn is_logged(&self) -> bool {
        self.dedup.log.is_some() || self.dedup.uncut.is_some()
    }

    /// Whether the record's texts belong in the event log: there is one, and this is no replay.
    pub fn wants_text(&mut self, record: Option<&str>) -> bool {
        self.is_logged() && record.is_none_or(|id| self.is_new(self.key(("record", id))))
    }

    /// Returns whether this is the first sight of the response.
    pub fn response(&mut self, key: Key, response: Response) -> bool {
        self.states(response.tokens);
        let counts = if let Some(counted) = self.dedup.recent.get_mut(&key) {
            let more = response.tokens.beyond(*counted);
            *counted = counted.plus(more);
            Counts { responses: 0, tokens: more }
        } else if self.is_new(key) {
            self.dedup.remember(key, response.tokens);
            Counts { responses: 1, tokens: response.tokens }
        } else {
            Counts::default()
        };
        self.count(&response, counts);
        counts.responses == 1
    }

    /// Counts, once, a further call within a response. `is_in_totals` says whether the CLI's
    /// running totals have it.
    pub fn beside(&mut self, key: Key, call: Response, is_in_totals: bool) {
        self.states(call.tokens);
        if !self.is_new(key) {
            return;
        }
        self.count(&call, Counts { responses: 0, tokens: call.tokens });
        if !is_in_totals {
            self.summary().leave_out_of_totals(call.requested, call.tokens);
        }
    }

    /// For a store that holds only totals: counts how far `now` is beyond what was `counted`.
    pub fn growth(&mut self, model: &str, counted: &mut Counts, now: Counts) {
        let responses = now.responses.saturating_sub(counted.responses);
        let more = Counts { responses, tokens: now.tokens.beyond(counted.tokens) };
        counted.add(more);
        self.states(now.tokens);
        self.count(&Response::new("", model, more.tokens), more);
    }

    /// Replaces what the record has stated so far with its own total.
    pub fn restate(&mut self, total: Tokens) {
        self.dedup.stated = total.total();
    }

    fn states(&mut self, tokens: Tokens) {
        self.dedup.stated = self.dedup.stated.saturating_add(tokens.total());
    }

    fn count(&mut self, response: &Response, counts: Counts) {
        if counts != Counts::default() {
            let source = self.dedup.source;
            self.summary().response(response.model, source, response.requested, counts);
            let Response { id, model, .. } = response;
            self.emit(|| Event::ModelResponse {
                id: short(id),
                model: short(model),
                source,
                usage: counts,
            });
        }
    }

    pub fn tool_call(&mut self, key: Key, id: &str, name: &str, input: impl FnOnce() -> String) {
        if self.is_new(key) {
            self.summary().tool_calls += 1;
            self.forget_answer();
            self.emit(|| Event::ToolCall { id: short(id), name: short(name), input: input() });
        }
    }

    pub fn tool_result(&mut self, id: &str, is_error: Option<bool>, text: &str) {
        self.emit(|| Event::ToolResult { id: short(id), is_error, text: text.to_owned() });
    }

    pub fn message(&mut self, role: &str, text: &str) {
        if !text.is_empty() {
            self.emit(|| Event::Message { role: short(role), text: text.to_owned() });
            if role == "assistant" {
                self.answer(text);
            }
        }
    }

    fn conversation(&self) -> Conversation {
        Conversation { file: self.file.to_owned(), thread: self.thread.clone() }
    }

    /// Whether this record is part of the live run's own conversation, whose answer is wanted.
    fn may_answer(&self) -> bool {
        self.dedup.log.is_some() && !self.sub_agent && !self.is_earlier()
    }

    /// Notes what the agent said, which is its final answer unless it goes on.
    pub fn answer(&mut self, text: &str) {
        if self.may_answer() {
            let may_be_cut = self.dedup.is_line_shortened && text.len() >= lines::STRING;
            let conversation = self.conversation();
            self.summary().answers.set(conversation, text, may_be_cut);
            self.has_answer = true;
        }
    }

    fn forget_answer(&mut self) {
        if self.may_answer() {
            let conversation = self.conversation();
            self.summary().answers.take(&conversation);
        }
    }

    /// Opens a turn of `session`, or ends it. A sub-agent's turns do not decide the run's ending.
    pub fn turn(&mut self, session: &str, ending: Option<Ending>) {
        if self.sub_agent {
            return;
        }
        let at = self.at.as_deref().map(short);
        let last = self.summary().turn.as_ref();
        let repeated = last.is_some_and(|last| last.session == session && last.ending == ending);
        let at = at.or_else(|| last.map(|last| last.at.clone())).unwrap_or_default();
        let has_ended = last.is_some_and(|last| last.session == session && last.ending.is_some());
        if has_ended && ending.is_none() && !self.has_answer {
            self.forget_answer();
        }
        if !repeated && let Some(ending) = ending.clone() {
            self.emit(|| Event::Ending { ending });
        }
        let conversation = self.conversation();
        self.summary().turn(Turn { at, session: short(session), ending, conversation });
    }

    pub fn cli_version(&mut self, version: &str) {
        if self.summary().cli_version.as_deref() != Some(version) {
            self.summary().cli_version = Some(short(version));
        }
    }

    pub fn set_checkpoint(&mut self, record: Key, totals: &CliTotals) {
        if self.dedup.checkpoints.len() < MAX_CHECKPOINTS
            && totals.models.len() <= MAX_CHECKPOINT_MODELS
        {
            self.dedup.checkpoints.insert(record, totals.clone());
        }
    }

    pub fn checkpoint(&self, record: Key) -> Option<&CliTotals> {
        self.dedup.ask(record);
        self.dedup.checkpoints.get(&record)
    }

    pub fn problem(&mut self, code: ProblemCode, offset: u64) {
        self.dedup.problem(code.in_file(self.file).at(offset));
    }

    pub fn problem_because(&mut self, code: ProblemCode, why: impl ToString) {
        self.dedup.problem(code.in_file(self.file).at(self.offset).because(why));
    }
}

fn short(name: &str) -> String {
    text::clip(name, MAX_NAME)
}
