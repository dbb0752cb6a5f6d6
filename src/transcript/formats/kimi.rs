//! Kimi Code's sessions: `<workspace>/<id>/agents/<agent>/wire.jsonl`, a log of events.
//! The retired kimi-cli kept `<workspace>/<id>/wire.jsonl`, with other events and no model.

use std::path::Path;

use serde_json::Result;

use super::common::{self, provider_error};
use super::fields::Fields;
use super::{Format, Header, Reader};
use crate::files::id_set::Key;
use crate::receipt::usage::Tokens;
use crate::receipt::{Ending, EndingKind, ProblemCode};
use crate::transcript::dedup::{Out, Response};
use crate::transcript::summary::UNKNOWN;

pub static FORMAT: Format = Format { id: "kimi.session-dir", reader, header, refine, layouts: &[] };

fn header(path: &Path) -> Header {
    let session = path.iter().nth(1).unwrap_or_default().to_string_lossy().into_owned();
    let is_main = path.ends_with("agents/main/wire.jsonl")
        || path.ends_with("wire.jsonl") && path.iter().count() == 3;
    Header { session, is_main, ..Header::default() }
}

/// The directory is in the third record or so.
fn refine(header: &mut Header, line: &[u8]) -> bool {
    let Ok(record) = Fields::parse(line) else { return false };
    header.cwd = record.inner("environmentDisclosure").path("cwd");
    header.cwd.is_none() && record.name("type") != "turn.prompt" && !record.has("message")
}

fn reader(path: &Path) -> Option<Box<dyn Reader>> {
    let kimi = || Kimi { header: header(path), model: UNKNOWN.into(), ..Kimi::default() };
    path.ends_with("wire.jsonl").then(|| Box::new(kimi()) as _)
}

#[derive(Default)]
struct Kimi {
    header: Header,
    model: String,
    /// Usage that waits for the end of its step, which has the provider's id.
    held: Option<(Key, Tokens)>,
    /// Whether there has been usage since the last step ended, or in the old log the last turn.
    paid: bool,
    /// The provider's id and the offset of a step that ended before its usage was written.
    owed: Option<(String, u64)>,
    /// The latest step was an answer. A log with the usage after it may have no other ending.
    answered: bool,
}

fn tokens(record: &Fields) -> Result<Tokens> {
    record.object("usage")?.tokens([
        "inputOther",
        "inputCacheRead",
        "inputCacheCreation",
        "output",
        "?",
    ])
}

impl Reader for Kimi {
    fn line(&mut self, line: &[u8], out: &mut Out) -> Result<bool> {
        let record = Fields::parse(line)?;
        out.at = record.time("time").or(record.time("timestamp"));
        match &*record.name("type") {
            "metadata" => {
                out.at = record.time("created_at");
                out.turn(&self.header.session, None);
                out.preamble = true;
            }
            "profile.bind" | "runtime.set_binding" | "permission.set_mode" | "config.update" => {
                out.preamble = true
            }
            "turn.prompt" => {
                self.give_up(out);
                out.message("user", &record.text("input"));
                out.turn(&self.header.session, None);
            }
            "llm.request" => {
                self.release("", out);
                self.model = record.name_or(&["model"], UNKNOWN);
            }
            "usage.record" => {
                self.release("", out);
                let tokens = tokens(&record)?;
                // A fork copies the records with their times.
                let place = out.at.is_none().then_some((&self.header.session, out.offset));
                self.held = Some((out.key((&out.at, place, tokens)), tokens));
                if self.model == UNKNOWN {
                    self.model = record.name_or(&["model"], UNKNOWN);
                }
                // A call outside the turn, as for compaction, belongs to no step.
                if record.name("usageScope") == "session" {
                    self.release("", out);
                } else if let Some((id, _)) = self.owed.take() {
                    self.release(&id, out);
                    if self.answered {
                        out.turn(&self.header.session, Some(EndingKind::Completed.plain()));
                    }
                } else {
                    self.paid = true;
                }
            }
            "context.append_loop_event" => self.step(&record.object("event")?, out)?,
            "turn.ended" => {
                self.release("", out);
                let ending = ending(&record);
                if ending.kind != EndingKind::Completed && ending.http_status.is_none() {
                    common::unpaid(out);
                }
                out.turn(&self.header.session, Some(ending));
            }
            // The sub-agent's own log has its usage.
            kind if kind.starts_with("subagent.") => {}
            "" if record.has("message") => return self.legacy(&record.object("message")?, out),
            _ => return Ok(common::unknown(&record, out)),
        }
        Ok(true)
    }

    fn end_reading(&mut self, out: &mut Out) {
        self.release("", out);
        self.give_up(out);
    }

    fn is_sub_agent(&self) -> bool {
        !self.header.is_main
    }
}

fn ending(record: &Fields) -> Ending {
    let (reason, error) = (record.name("reason"), record.inner("error"));
    match &*reason {
        "completed" => EndingKind::Completed.plain(),
        "cancelled" => EndingKind::Interrupted.plain(),
        _ if error.name("code").starts_with("provider.") => {
            provider_error(&error.text("message"), error.inner("details").get("statusCode"))
        }
        _ if error.name("code").contains("max_steps") => EndingKind::MaxTurns.plain(),
        _ => EndingKind::Failed.because(error.name_or(&["message"], &reason)),
    }
}

impl Kimi {
    fn release(&mut self, id: &str, out: &mut Out) {
        match self.held.take() {
            Some((_, tokens)) if tokens.is_zero() => common::unpaid(out),
            Some((key, tokens)) => {
                out.response(key, Response::new(id, &self.model, tokens));
            }
            None => {}
        }
    }

    fn give_up(&mut self, out: &mut Out) {
        if let Some((_, offset)) = self.owed.take() {
            out.problem(ProblemCode::ResponseUnfinished, offset);
        }
    }

    fn step(&mut self, event: &Fields, out: &mut Out) -> Result<()> {
        let id = event.name("toolCallId");
        match &*event.name("type") {
            "step.begin" => {
                self.give_up(out);
                out.turn(&self.header.session, None);
            }
            "step.end" => {
                let (response, reason) = (event.name("messageId"), event.name("finishReason"));
                self.release(&response, out);
                self.give_up(out);
                self.answered = reason == "end_turn";
                let has_response = self.answered || reason == "tool_use" || event.has("usage");
                if !std::mem::take(&mut self.paid) && has_response {
                    self.owed = Some((response, out.offset));
                }
            }
            "tool.call" => {
                let key = out.key((event.name("uuid"), &id));
                out.tool_call(key, &id, &event.name("name"), || event.text("args"));
            }
            "tool.result" => {
                let result = event.inner("result");
                out.tool_result(&id, result.get("isError"), &result.text("output"));
            }
            "content.part" => out.message("assistant", &event.inner("part").text("text")),
            _ => {}
        }
        Ok(())
    }

    fn legacy(&mut self, message: &Fields, out: &mut Out) -> Result<bool> {
        let (mut kind, mut payload) = (message.name("type"), message.inner("payload"));
        // A sub-agent's events come wrapped in its parent's.
        if kind == "SubagentEvent" {
            let event = payload.inner("event");
            (kind, payload, out.sub_agent) = (event.name("type"), event.inner("payload"), true);
        }
        let (session, key) = (&self.header.session, out.key((&self.header.session, out.offset)));
        match &*kind {
            "TurnBegin" => {
                out.message("user", &payload.text("user_input"));
                out.turn(session, None);
            }
            "TurnEnd" => {
                if !std::mem::take(&mut self.paid) {
                    common::unpaid(out);
                }
                out.turn(session, Some(EndingKind::Completed.plain()));
            }
            "StepInterrupted" => out.turn(session, Some(EndingKind::Interrupted.plain())),
            _ if payload.has("token_usage") => {
                let keys =
                    ["input_other", "input_cache_read", "input_cache_creation", "output", "?"];
                let tokens = payload.object("token_usage")?.tokens(keys)?;
                let id = &payload.name("message_id");
                self.paid = true;
                out.response(key, Response::new(id, UNKNOWN, tokens));
            }
            "ToolCall" => {
                let call = payload.inner("function");
                out.tool_call(key, &payload.name("id"), &call.name("name"), || {
                    call.text("arguments")
                });
            }
            "ContentPart" => out.message("assistant", &payload.text("text")),
            _ => return Ok(false),
        }
        Ok(true)
    }
}
