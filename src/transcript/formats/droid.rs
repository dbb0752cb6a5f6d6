//! Droid's sessions: the messages in `<id>.jsonl`, and the running total in `<id>.settings.json`.
//! The log gives the responses, and the growth of the total gives their tokens.

use std::path::Path;

use serde_json::Result;

use super::common::{self, named_by_file, provider_error};
use super::fields::{Fields, damage};
use super::{Format, Header, Reader};
use crate::files::id_set::Key;
use crate::receipt::usage::{Counts, Tokens};
use crate::receipt::{EndingKind, ProblemCode};
use crate::transcript::dedup::{Out, Response};
use crate::transcript::summary::UNKNOWN;

pub static FORMAT: Format =
    Format { id: "factory.session-jsonl", reader, header, refine, layouts: &[] };

fn header(path: &Path) -> Header {
    let mut header = named_by_file(path);
    if let Some(id) = header.session.strip_suffix(".settings") {
        header = Header { session: id.to_owned(), ..Header::default() };
    }
    header
}

fn refine(header: &mut Header, line: &[u8]) -> bool {
    header.cwd = Fields::parse(line).ok().and_then(|record| record.path("cwd"));
    false
}

fn reader(path: &Path) -> Option<Box<dyn Reader>> {
    let Header { session, is_main: is_log, .. } = header(path);
    Some(match is_log {
        true => Box::new(Transcript { session, ..Transcript::default() }),
        false => Box::new(Settings { session, counted: Counts::default() }),
    })
}

/// Marks that the session's total grew, in this run or before it.
fn growth_key(session: &str, out: &Out) -> Key {
    out.key(("total", session, out.is_earlier()))
}

struct Settings {
    session: String,
    counted: Counts,
}

impl Reader for Settings {
    fn line(&mut self, line: &[u8], out: &mut Out) -> Result<bool> {
        let settings = Fields::parse(line)?;
        if !settings.has("tokenUsage") {
            return Ok(false);
        }
        let keys = [
            "inputTokens",
            "cacheReadTokens",
            "cacheCreationTokens",
            "outputTokens",
            "thinkingTokens?",
        ];
        let tokens = settings.object("tokenUsage")?.tokens(keys)?;
        if !tokens.beyond(self.counted.tokens).is_zero() {
            out.mark_seen(growth_key(&self.session, out));
        }
        let model = settings.name_or(&["model"], UNKNOWN);
        out.growth(&model, &mut self.counted, Counts { responses: 0, tokens });
        Ok(true)
    }

    fn end_reading(&mut self, out: &mut Out) {
        if !self.counted.tokens.is_zero() && !out.has_seen(out.key(("log", &self.session))) {
            out.problem_because(ProblemCode::StoreMissing, "there is no log for this total");
        }
    }

    /// A session with no usage yet has no total, so that alone is no unknown layout.
    fn is_sub_agent(&self) -> bool {
        true
    }
}

#[derive(Default)]
struct Transcript {
    session: String,
    is_sub_agent: bool,
    answered: bool,
    /// The latest text that was shown only to the user, which is how an error is recorded.
    notice: String,
}

impl Reader for Transcript {
    fn line(&mut self, line: &[u8], out: &mut Out) -> Result<bool> {
        let record = Fields::parse(line)?;
        out.at = record.time("timestamp");
        out.mark_seen(out.key(("log", &self.session)));
        let ending = match &*record.name("type") {
            "session_start" => {
                self.is_sub_agent = record.has("callingSessionId");
                out.sub_agent = self.is_sub_agent;
                None
            }
            "agent_turn_outcome" => Some(match &*record.name("reason") {
                "completed" => EndingKind::Completed.plain(),
                "cancelled" => EndingKind::Interrupted.plain(),
                reason if reason.starts_with("model_") => {
                    provider_error(if self.notice.is_empty() { reason } else { &self.notice }, None)
                }
                reason => EndingKind::Failed.because(reason),
            }),
            kind if kind == "message" || record.has("message") => {
                return self.message(&record, out);
            }
            _ => return Ok(common::unknown(&record, out)),
        };
        out.preamble = true;
        out.turn(&self.session, ending);
        Ok(true)
    }

    fn end_reading(&mut self, out: &mut Out) {
        if std::mem::take(&mut self.answered) && !out.has_seen(growth_key(&self.session, out)) {
            out.problem_because(ProblemCode::UnsupportedFormat, "no total holds these responses");
            out.summary().understood = false;
        }
    }

    fn is_sub_agent(&self) -> bool {
        self.is_sub_agent
    }
}

impl Transcript {
    fn message(&mut self, record: &Fields, out: &mut Out) -> Result<bool> {
        let message = record.object("message")?;
        let place = (!record.has("id")).then_some(out.offset);
        let (identity, role) = ((&self.session, record.name("id"), place), message.name("role"));
        match (&*role, &*message.name("visibility")) {
            (_, "user_only") => {
                let text = message.text("content");
                self.notice = crate::text::clip(text.lines().next().unwrap_or_default(), 500);
                return Ok(true);
            }
            (_, "llm_only") => return Ok(true),
            ("assistant", _) => {
                // With its id, this would claim that the response had no tokens.
                let (id, tokens) = ("", Tokens::default());
                let model = &message.name_or(&["modelId"], UNKNOWN);
                let response = Response::new(id, model, tokens);
                self.answered |= out.response(out.key(&identity), response);
            }
            ("user" | "system" | "tool", _) => {}
            _ => return Err(damage("a message has no known role")),
        }
        self.notice.clear();
        common::content(&message, &role, identity, out)?;
        out.turn(&self.session, None);
        Ok(true)
    }
}
