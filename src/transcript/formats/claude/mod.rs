//! Claude Code's transcripts: `<project>/<id>.jsonl`, with sub-agents' files under `<id>/`.
//! A response is repeated on one line per content block, and `cost-state` lines hold running totals.

mod quick;
mod requests;
mod rows;

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::value::RawValue;

use super::{Format, Header, Reader, part, readable, record, small, text};
use crate::files::id_set::Key;
use crate::receipt::usage::{SideCalls, Tokens};
use crate::receipt::{Ending, EndingKind, ProblemCode};
use crate::transcript::dedup::{Out, Response};
use crate::transcript::iterations::{self, Role};
use crate::transcript::summary::{CliTotals, UNKNOWN};
use requests::Requests;
use rows::{CostState, Delegation, Message, ModelTotals, Row};

pub static FORMAT: Format =
    Format { id: "claude-code.projects-jsonl", reader, header, refine, layouts: &[] };

/// The model name on lines that the CLI wrote itself.
const SYNTHETIC: &str = "<synthetic>";

fn header(path: &Path) -> Header {
    let named = path.iter().nth(1).map_or(path, Path::new);
    let name = named.to_string_lossy();
    let session = name.strip_suffix(".jsonl").unwrap_or(&name).to_owned();
    // Older versions kept sub-agents' files beside the main one.
    let is_main = path.iter().count() <= 2 && !session.starts_with("agent-");
    Header { session, is_main, ..Header::default() }
}

fn refine(header: &mut Header, line: &[u8]) -> bool {
    #[derive(Deserialize)]
    struct Start {
        cwd: Option<PathBuf>,
        #[serde(rename = "sessionId")]
        session: Option<String>,
    }
    if let Ok(start) = record::<Start>(line) {
        header.cwd = start.cwd;
        if header.session.starts_with("agent-")
            && let Some(session) = start.session
        {
            header.session = session;
        }
    }
    header.cwd.is_none()
}

fn reader(path: &Path) -> Option<Box<dyn Reader>> {
    let spilled = path.iter().any(|name| name == "tool-results");
    let transcript = path.extension().is_some_and(|extension| extension == "jsonl") && !spilled;
    transcript.then(|| Box::new(Claude { header: header(path), ..Claude::default() }) as _)
}

#[derive(Default)]
struct Claude {
    header: Header,
    requests: Requests,
    /// Responses whose final count has not been seen, with their offsets.
    unfinished: Vec<(Key, u64)>,
    last_record: Option<Key>,
    /// The running totals as of the last `cost-state`, or as inherited by a fork.
    totals: Option<CliTotals>,
    /// Whether `totals` came from a `cost-state` of this file's own.
    has_own_totals: bool,
    /// The file starts after a compaction of another session's history.
    starts_compacted: bool,
    /// There are responses that no `cost-state` has covered.
    ahead_of_totals: bool,
    /// Calls were made that only a later `cost-state` would account for.
    owes_totals: bool,
    has_turn: bool,
}

impl Reader for Claude {
    fn line(&mut self, line: &[u8], out: &mut Out) -> serde_json::Result<bool> {
        if !out.is_logged()
            && let Some(row) = quick::row(line)
        {
            return self.row(row, quick::message, line, out);
        }
        self.row(record(line)?, Message::parse, line, out)
    }

    fn end_reading(&mut self, out: &mut Out) {
        let unfinished = self.unfinished.drain(..).map(|(_, offset)| offset);
        for offset in self.requests.take_lost().into_iter().chain(unfinished) {
            out.problem(ProblemCode::ResponseUnfinished, offset);
        }
        if std::mem::take(&mut self.owes_totals) && self.header.is_main {
            out.summary().side_calls = SideCalls::Unrecorded;
        }
        out.summary().totals_incomplete |=
            std::mem::take(&mut self.ahead_of_totals) && self.header.is_main;
        self.has_turn = false;
    }

    fn is_sub_agent(&self) -> bool {
        !self.header.is_main
    }
}

/// Counts the calls within a response that the top of its usage leaves out.
fn count_beside(message: &Message, response: Key, id: &str, model: &str, out: &mut Out) {
    for (at, (role, call)) in iterations::roles(message.iterations(), message.tokens()).enumerate()
    {
        if role != Role::Answer {
            let counted = Response::new(id, call.model.as_deref().unwrap_or(model), call.tokens());
            // Of these calls, the CLI's running totals have only an advisor's.
            out.beside(out.key((response, at)), counted, call.is("advisor_message"));
        }
    }
}

impl Claude {
    fn row<'a, M>(
        &mut self,
        mut row: Row<'a, M>,
        message: fn(Option<M>) -> serde_json::Result<Message<'a>>,
        line: &[u8],
        out: &mut Out,
    ) -> serde_json::Result<bool> {
        out.at = text(&row.timestamp).map(Into::into);
        out.sub_agent |= row.is_sidechain == Some(true);
        match (text(&row.kind).unwrap_or_default(), text(&row.subtype)) {
            ("assistant", _) => self.assistant(message(row.message.take())?, &row, out),
            ("user", _) => self.user(message(row.message.take())?, &row, out),
            ("cost-state", _) => self.cost_state(small(line)?, out),
            ("api-request", _) => {
                let [id, content] =
                    [&row.id, &row.request_digest].map(|field| text(field).map(|id| out.key(id)));
                if let Some(lost) = self.requests.request(id, content, out.offset) {
                    out.problem(ProblemCode::ResponseUnfinished, lost);
                }
            }
            ("system", Some("api_error")) => self.requests.refusal(),
            ("system", Some("compact_boundary")) => {
                self.starts_compacted |= self.last_record.is_none();
                self.owes_totals = true;
            }
            ("attachment", _) => {
                let attachment = part::<Row>(row.attachment);
                if attachment.is_ok_and(|it| text(&it.kind) == Some("max_turns_reached")) {
                    self.turn(out, Some(EndingKind::MaxTurns.plain()));
                }
            }
            ("system" | "summary" | "queue-operation" | "mode" | "file-history-snapshot", _) => {}
            ("api-request-route" | "permission-mode" | "last-prompt" | "ai-title", _) => {}
            _ => return Ok(false),
        }
        if let Some(version) = row.version.and_then(|json| serde_json::from_str(json.get()).ok()) {
            out.cli_version(version);
        }
        if let Some(uuid) = text(&row.uuid) {
            let record = out.key(uuid);
            self.last_record = Some(record);
            if let Some(inherited) = out.checkpoint(record)
                && !self.has_own_totals
            {
                self.totals = Some(inherited.clone());
                self.requests.take_copied();
            }
        }
        Ok(true)
    }

    fn turn(&mut self, out: &mut Out, ending: Option<Ending>) {
        self.has_turn = true;
        out.turn(&self.header.session, ending);
    }

    fn assistant<M>(&mut self, message: Message, row: &Row<M>, out: &mut Out) {
        let blocks = message.blocks();
        // After a fallback, the line still names the model that began the response.
        let fallback = iterations::fallback_model(message.iterations());
        let model = fallback.or(text(&message.model)).unwrap_or(UNKNOWN);
        if row.is_api_error_message == Some(true) {
            self.requests.refusal();
            let ending = EndingKind::ProviderError.because(readable(message.json()));
            self.turn(out, Some(Ending { http_status: row.api_error_status, ..ending }));
            return;
        } else if model == SYNTHETIC {
            return;
        }

        // Some proxies give every response the same id, and the CLI's own request id tells them apart.
        let id = text(&message.id).or(text(&row.request_id)).or(text(&row.uuid));
        let key = match id {
            Some(id) => out.key((id, text(&row.request_ref))),
            None => out.key((&self.header.session, out.offset)),
        };
        self.requests.response(key, text(&row.request_ref).map(|id| out.key(id)));
        let (id, tokens) = (id.unwrap_or_default(), message.tokens());
        let requested = text(&row.requested_model).unwrap_or(model);
        let first = out.response(key, Response { id, model, requested, tokens });
        count_beside(&message, key, id, model, out);
        self.ahead_of_totals |= first;
        // A cut stream keeps the opening count of 1, whatever stop reason the CLI then gives it.
        let finished = tokens.output > 1 && message.stop_reason != Some(None);
        if finished {
            self.unfinished.retain(|(open, _)| *open != key);
        } else if first {
            self.unfinished.push((key, out.offset));
            if self.unfinished.len() > 16 {
                out.problem(ProblemCode::ResponseUnfinished, self.unfinished.remove(0).1);
            }
        }

        let wants_text = out.wants_text(text(&row.uuid));
        let mut calls_tool = false;
        for block in blocks {
            match (&*block.kind.0, text(&block.id).unwrap_or_default()) {
                ("text", _) if wants_text => out.message("assistant", &readable(block.text)),
                (kind @ ("tool_use" | "server_tool_use" | "mcp_tool_use"), id) => {
                    calls_tool |= kind == "tool_use";
                    let input = || block.input.map_or("", RawValue::get).to_owned();
                    out.tool_call(
                        out.key((id, key)),
                        id,
                        text(&block.name).unwrap_or_default(),
                        input,
                    );
                }
                _ => {}
            }
        }
        let ending = match message.stop_reason.as_ref().and_then(Option::as_deref) {
            Some("tool_use" | "pause_turn") => None,
            Some("refusal") => Some(EndingKind::Failed.because("the model refused")),
            Some(_) => Some(EndingKind::Completed.plain()),
            None => (tokens.output > 1).then(|| EndingKind::Completed.plain()),
        };
        self.turn(out, if calls_tool { None } else { ending });
    }

    fn user<M>(&mut self, message: Message, row: &Row<M>, out: &mut Out) {
        let blocks = message.blocks();
        let from_cli = row.is_meta == Some(true) || row.is_compact_summary == Some(true);
        if out.wants_text(text(&row.uuid)) && !from_cli {
            out.delegated_to = part(row.tool_use_result).ok().map(|it: Delegation| it.agent_id);
            for block in blocks.iter().filter(|block| block.kind.0 == "tool_result") {
                let id = text(&block.tool_use_id).unwrap_or_default();
                out.tool_result(id, block.is_error, &readable(block.content));
            }
            out.message("user", &readable(message.json()));
        }
        let opening =
            blocks.first().map_or(message.json(), |block| block.text).map_or("", RawValue::get);
        let starts = |mark| opening.trim_start_matches('"').starts_with(mark);
        if starts("[Request interrupted by user") {
            self.turn(out, Some(EndingKind::Interrupted.plain()));
        } else if row.tool_ends_turn == Some(true) {
            self.turn(out, Some(EndingKind::Completed.plain()));
        } else if ["<command-name>", "<local-command-", "<bash-"].into_iter().any(starts) {
            // A command such as /compact or /exit needs no answer, and leaves an earlier ending as it is.
            if !self.has_turn {
                self.turn(out, Some(EndingKind::Completed.plain()));
            }
        } else if !from_cli {
            self.owes_totals |= text(&row.entrypoint) == Some("cli");
            self.turn(out, None);
        }
    }

    fn cost_state(&mut self, state: CostState, out: &mut Out) {
        let tokens = |totals: ModelTotals| Tokens {
            input: totals.input_tokens,
            cache_read: totals.cache_read_input_tokens,
            cache_write: totals.cache_creation_input_tokens,
            output: totals.output_tokens,
            reasoning: totals.thinking_tokens,
        };
        let models = state.model_usage.into_iter().take(64);
        let now = CliTotals {
            models: models
                .map(|(name, totals)| (crate::text::clip(&name, 200), tokens(totals)))
                .collect(),
            cost_usd: if state.has_unknown_model_cost == Some(true) { None } else { state.cost },
        };
        // A fork's totals include its parent's, and say nothing unless those are known.
        let lacks_parent =
            self.requests.take_copied() || self.starts_compacted && self.totals.is_none();
        if std::mem::replace(&mut self.has_own_totals, true) || !lacks_parent {
            out.summary().totals(&self.totals.take().unwrap_or_default(), &now);
            (self.owes_totals, self.ahead_of_totals) = (false, false);
        } else {
            out.summary().totals_incomplete = true;
        }
        if let Some(record) = self.last_record {
            out.set_checkpoint(record, &now);
        }
        self.totals = Some(now);
    }
}
