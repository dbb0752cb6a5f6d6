//! Codex's rollouts: `rollout-<time>-<id>.jsonl`, one for each thread, sub-agents included.
//! Usage is one `token_usage_record` per response. Older rollouts have only running totals, and
//! the oldest do not mark where a turn starts and ends either.

mod quick;
mod rows;

use std::path::Path;

use serde_json::Value;
use serde_json::value::RawValue;

use super::common::{mentions_usage, unread_usage};
use super::fields::damage;
use super::quick::Scanned;
use super::{Format, Header, Reader, part, readable, record, small, text, text_record};
use crate::receipt::usage::{SideCalls, Tokens};
use crate::receipt::{Ending, EndingKind, ProblemCode};
use crate::transcript::dedup::{Out, Response};
use crate::transcript::summary::UNKNOWN;
use rows::{Activity, Meta, Payload, Row, RunningTotals, Usage};

pub static FORMAT: Format =
    Format { id: "codex.rollout-jsonl", reader, header, refine, layouts: &[] };

/// How many of the threads whose history a fork repeats are remembered.
const MAX_ANCESTORS: usize = 16;

fn header(path: &Path) -> Header {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let stem = name.split('.').next().unwrap_or_default();
    // The name is `rollout-`, a time with four hyphens in it, and the id.
    let session = stem.splitn(7, '-').last().unwrap_or(stem).to_owned();
    Header { session, is_main: true, ..Header::default() }
}

fn refine(header: &mut Header, line: &[u8]) -> bool {
    let Some(meta) = Meta::of(line) else { return false };
    if header.thread.is_none() {
        meta.describe(header);
        return header.thread.is_some() && header.forked_from.is_none();
    }
    // An early fork names its parent only by repeating that one's first line.
    if meta.id != header.thread {
        header.forked_from = meta.id;
    }
    false
}

fn reader(path: &Path) -> Option<Box<dyn Reader>> {
    Some(Box::new(Codex { header: header(path), ..Codex::default() }))
}

#[derive(Default)]
struct Codex {
    header: Header,
    meta: Option<Meta>,
    model: Option<String>,
    /// The threads whose records this one may repeat.
    ancestors: Vec<String>,
    is_interactive: bool,
    /// Whether the rollout has a record for the start of each turn, and so one for its end.
    marks_turns: bool,
    /// The latest that the model said is an answer, and no tool call.
    answered: bool,
    /// The totals have moved since the model was last asked.
    is_prepaid: bool,
    /// Whether the rollout has per-response records, which make its running totals redundant.
    itemised: bool,
    totals: Option<Tokens>,
    /// The offset of model output that no usage has been recorded for yet.
    unpaid: Option<u64>,
    has_context: bool,
    /// A `token_count`, which follows every stream, came after that output.
    stream_closed: bool,
    /// Another request followed that output, so the next record is another response's.
    overdue: bool,
    /// The model was asked and has not finished answering.
    awaiting: bool,
    /// The latest sub-agents to start, whose calls have their results a little later.
    started: Vec<Activity>,
}

impl Reader for Codex {
    fn line(&mut self, line: &[u8], out: &mut Out) -> serde_json::Result<bool> {
        let row: Row = record(line)?;
        out.at = text(&row.timestamp).map(Into::into);
        if text(&row.kind) == Some("session_meta") {
            return self.session_meta(part(row.payload), out).map(|()| true);
        }
        let payload = part(row.payload);
        self.row(&row, payload.as_ref().map_err(damage), line, out)
    }

    fn quick_line(&mut self, line: &[u8], room: &mut Vec<u64>, out: &mut Out) -> Option<bool> {
        let scanned = Scanned::new(line, room)?;
        let (mut row, mut payload) = (Row::default(), Payload::default());
        quick::parse(&scanned, &mut row, &mut payload)?;
        out.at = text(&row.timestamp).map(Into::into);
        if text(&row.kind) == Some("session_meta") {
            let meta = Meta::parse(scanned.abridged().as_bytes())?;
            return self.session_meta(Ok(meta), out).ok().map(|()| true);
        }
        self.row(&row, Ok(&payload), line, out).ok()
    }

    fn end_reading(&mut self, out: &mut Out) {
        let is_over = self.answered && self.unpaid.is_none() && !self.awaiting;
        if is_over && !self.marks_turns {
            out.turn(&self.header.session, Some(EndingKind::Completed.plain()));
        }
        self.answered = false;
        self.close_turn(out);
    }

    fn is_sub_agent(&self) -> bool {
        !self.header.is_main
    }
}

impl Codex {
    /// An error comes before anything is counted, so that the line can be read again.
    fn row(
        &mut self,
        row: &Row,
        payload: serde_json::Result<&Payload>,
        line: &[u8],
        out: &mut Out,
    ) -> serde_json::Result<bool> {
        let own_start = self.meta.as_ref().and_then(|meta| meta.subagent_history_start_ordinal);
        let replayed = row.ordinal.zip(own_start).is_some_and(|(ordinal, start)| ordinal < start);
        match text(&row.kind).unwrap_or_default() {
            "turn_context" => {
                self.has_context = true;
                self.model = text(&payload?.model).map(|name| crate::text::clip(name, 200));
            }
            _ if replayed => {}
            "compacted" => {
                // The provider compacted it if there is no summary, and that call is in no total.
                let summary = payload.ok().and_then(|it| it.message);
                if !self.itemised && summary.is_some_and(|text| text.0 == r#""""#) {
                    out.summary().side_calls = SideCalls::Unrecorded;
                }
            }
            "token_usage_record" => self.usage_record(payload?, out)?,
            "response_item" => self.item(payload?, out),
            "event_msg" => self.event(payload?, out)?,
            _ => {
                if mentions_usage(line) {
                    unread_usage(out);
                }
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The first is the rollout's own. Later ones are those of the threads that it repeats.
    fn session_meta(
        &mut self,
        meta: serde_json::Result<Meta>,
        out: &mut Out,
    ) -> serde_json::Result<()> {
        if self.meta.is_none() {
            self.start(meta?, out);
        } else if let Ok(repeated) = meta {
            self.add_ancestor(repeated.id.as_deref());
        }
        Ok(())
    }

    fn start(&mut self, meta: Meta, out: &mut Out) {
        meta.describe(&mut self.header);
        out.sub_agent = !self.header.is_main;
        self.itemised = meta.history_base.is_some();
        if let Some(version) = &meta.cli_version {
            out.cli_version(version);
        }
        self.is_interactive = meta.source == "cli";
        out.turn(&self.header.session, None);
        let parent = self.header.forked_from.take();
        self.header = Header {
            session: crate::text::clip(&self.header.session, 200),
            is_main: self.header.is_main,
            ..Header::default()
        };
        self.meta = Some(Meta {
            id: meta.id.map(|id| crate::text::clip(&id, 200)),
            subagent_history_start_ordinal: meta.subagent_history_start_ordinal,
            ..Meta::default()
        });
        self.add_ancestor(parent.as_deref());
        out.mark_seen(out.key(("thread", self.thread())));
    }

    fn add_ancestor(&mut self, id: Option<&str>) {
        let Some(id) = id.map(|id| crate::text::clip(id, 200)) else { return };
        let is_new = id != self.thread() && !self.ancestors.contains(&id);
        if is_new && self.ancestors.len() < MAX_ANCESTORS {
            self.ancestors.push(id);
        }
    }

    fn model_output(&mut self, offset: u64) {
        // Early versions write a response's totals before its content.
        if self.is_prepaid && !self.marks_turns {
            return;
        }
        // A review's answer is echoed in a turn that asked no model, and has no context.
        if self.has_context {
            self.overdue |= std::mem::take(&mut self.stream_closed) && self.unpaid.is_some();
            self.unpaid.get_or_insert(offset);
        }
    }

    fn pay(&mut self) {
        (self.unpaid, self.overdue, self.awaiting) = (None, false, false);
    }

    fn close_turn(&mut self, out: &mut Out) {
        if let Some(offset) = self.unpaid.or(self.awaiting.then_some(out.offset)) {
            out.problem(ProblemCode::ResponseUnfinished, offset);
        }
        self.pay();
    }

    fn usage_record(&mut self, payload: &Payload, out: &mut Out) -> serde_json::Result<()> {
        let tokens = text_record::<Usage>(payload.usage.unwrap_or_default().0)?.tokens();
        if self.overdue
            && let Some(offset) = self.unpaid
        {
            out.problem(ProblemCode::ResponseUnfinished, offset);
        }
        self.itemised = true;
        self.pay();
        let id = text(&payload.response_id).unwrap_or_default();
        let key = if id.is_empty() { out.key((self.thread(), out.offset)) } else { out.key(id) };
        let model = text(&payload.model).or(self.model.as_deref()).unwrap_or(UNKNOWN);
        out.response(key, Response::new(id, model, tokens));
        Ok(())
    }

    fn thread(&self) -> &str {
        self.meta.as_ref().and_then(|meta| meta.id.as_deref()).unwrap_or(&self.header.session)
    }

    /// Counts a response each time the running totals move.
    fn running_totals(&mut self, info: &RunningTotals, out: &mut Out) {
        let now = info.total_token_usage.tokens();
        let last = info.last_token_usage.map(Usage::tokens);
        let tokens = match self.totals.replace(now) {
            Some(before) if before == now => return,
            Some(before) if before.beyond(now).is_zero() => now.beyond(before),
            _ => last.unwrap_or(now),
        };
        self.pay();
        self.is_prepaid = true;
        // A fork replays its ancestors' totals before it adds to them.
        let key = out.key((self.thread(), now));
        let key_in = |ancestor: &String, out: &Out| out.key((ancestor.as_str(), now));
        if self.ancestors.iter().any(|ancestor| out.has_seen(key_in(ancestor, out))) {
            out.mark_seen(key);
        } else if !tokens.is_zero() {
            let model = self.model.as_deref().unwrap_or(UNKNOWN);
            out.response(key, Response::new("", model, tokens));
            // It may be from an ancestor that is read later, or that is gone and has other forks.
            for ancestor in &self.ancestors {
                if !out.has_seen(out.key(("thread", ancestor.as_str()))) {
                    out.mark_seen(key_in(ancestor, out));
                }
            }
        }
    }

    fn item(&mut self, item: &Payload, out: &mut Out) {
        let id = text(&item.call_id).or(text(&item.id)).unwrap_or_default();
        let kind = text(&item.kind).unwrap_or_default();
        match (kind, text(&item.role)) {
            ("message", Some(role @ ("user" | "assistant"))) => {
                self.answered = role == "assistant";
                if self.answered {
                    self.model_output(out.offset);
                }
                if out.wants_text(text(&item.id)) {
                    let content = readable(item.content);
                    // The CLI sends its own context in the user's name.
                    if !content.starts_with("<environment_context>") {
                        out.message(role, &content);
                    }
                }
            }
            ("agent_message", _) if out.wants_text(text(&item.id)) => {
                out.message("agent", &readable(item.content));
            }
            _ if kind.ends_with("_call") => {
                self.answered = false;
                self.model_output(out.offset);
                let key = if id.is_empty() {
                    out.key((self.thread(), kind, out.offset))
                } else {
                    out.key((kind, id))
                };
                let input = || readable(item.arguments.or(item.input));
                out.tool_call(key, id, text(&item.name).unwrap_or(kind), input);
            }
            _ if kind.ends_with("_output") => {
                self.overdue = self.unpaid.is_some();
                (self.awaiting, self.is_prepaid) = (true, false);
                if out.wants_text(text(&item.id)) {
                    let started = self.started.iter().find(|it| it.id == id);
                    out.delegated_to = started.map(|it| it.agent_thread_id.clone());
                    out.tool_result(id, None, &readable(item.output));
                }
            }
            _ => {}
        }
    }

    fn event(&mut self, event: &Payload, out: &mut Out) -> serde_json::Result<()> {
        let ending = match text(&event.kind).unwrap_or_default() {
            "token_count" if !self.itemised && event.info.is_some() => {
                self.running_totals(&text_record(event.info.unwrap_or_default().0)?, out);
                return Ok(());
            }
            "token_count" => {
                self.stream_closed = self.unpaid.is_some();
                return Ok(());
            }
            "item_completed" => {
                let item = event.item.map(RawValue::get).filter(|json| json.len() < 2048);
                let activity = item.and_then(|json| text_record::<Activity>(json).ok());
                self.started.splice(..0, activity.filter(|it| it.kind == "started"));
                self.started.truncate(16);
                return Ok(());
            }
            "agent_message" => {
                self.answered = true;
                return Ok(());
            }
            "user_message" if !self.marks_turns => {
                // A request that brought no output at all was refused, and so not billed.
                self.awaiting = false;
                self.close_turn(out);
                (self.awaiting, self.answered, self.is_prepaid) = (true, false, false);
                None
            }
            "task_started" | "turn_started" => {
                // The interactive CLI asks the model for a title and records nothing of it.
                // Versions that mark no turns had no titles.
                if self.is_interactive && !self.marks_turns {
                    out.summary().side_calls = SideCalls::Unrecorded;
                }
                (self.awaiting, self.marks_turns) = (true, true);
                None
            }
            "task_complete" | "turn_complete" => {
                let ending = match event.error {
                    Some(error) => failure(&small(error.0.as_bytes())?),
                    None => EndingKind::Completed.plain(),
                };
                // A stream that broke off may have been billed; a refusal with a status was not.
                self.awaiting &=
                    ending.message.as_ref().is_some_and(|text| text.contains("disconnected"));
                Some(ending)
            }
            "turn_aborted" => Some(EndingKind::Interrupted.plain()),
            _ => {
                let mut counts = event.usage.iter().chain(&event.info);
                if counts.any(|json| mentions_usage(json.0.as_bytes())) {
                    unread_usage(out);
                }
                return Ok(());
            }
        };
        if ending.is_some() {
            self.answered = false;
            self.close_turn(out);
            self.has_context = false;
        }
        out.turn(&self.header.session, ending);
        Ok(())
    }
}

fn failure(error: &Value) -> Ending {
    let info = &error["codex_error_info"];
    let details = info.as_object().and_then(|kinds| kinds.values().next());
    let status = details.and_then(|details| details["http_status_code"].as_u64());
    let status = status.or((info == "internal_server_error").then_some(500));
    let ending =
        EndingKind::ProviderError.because(error["message"].as_str().unwrap_or("no message"));
    Ending { http_status: status.and_then(|status| status.try_into().ok()), ..ending }
}
