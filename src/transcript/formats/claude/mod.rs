//! Claude Code's transcripts: `<project>/<id>.jsonl`, with sub-agents' files under `<id>/`.
//! A response is repeated on one line per content block, and `cost-state` lines hold running totals.

mod delegated;
mod inner_calls;
mod quick;
mod requests;
mod rows;

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::value::RawValue;

use super::common::{mentions_usage, unread_usage};
use super::quick::Scanned;
use super::{Format, Header, Reader, part, readable, record, small, text};
use crate::files::id_set::Key;
use crate::receipt::usage::{SideCalls, Tokens};
use crate::receipt::{Ending, EndingKind, ProblemCode};
use crate::transcript::dedup::{Out, Response};
use crate::transcript::summary::{CliTotals, UNKNOWN};
use quick::Form;
use requests::Requests;
use rows::{CostState, Delegation, Message, ModelTotals, Row};

pub static FORMAT: Format =
    Format { id: "claude-code.projects-jsonl", reader, header, refine, layouts: &[] };

/// The model name on lines that the CLI wrote itself.
const SYNTHETIC: &str = "<synthetic>";

/// Kinds of record that say nothing of usage or endings. A file may hold nothing else.
const NOTES: &[&str] = &[
    "agent-name",
    "ai-title",
    "api-request-route",
    "custom-title",
    "last-prompt",
    "mode",
    "permission-mode",
    "queue-operation",
    "system",
];

/// Tools that make a call of their own, which only a `cost-state` accounts for.
const WEB_TOOLS: &[&str] = &["WebFetch", "WebSearch"];
/// Earlier versions are known to write no `cost-state`.
const FIRST_WITH_TOTALS: [u32; 3] = [2, 1, 201];
/// Earlier versions may ask a model to judge each shell command.
const FIRST_TO_PARSE_COMMANDS: [u32; 3] = [2, 1, 110];
/// In earlier versions nothing tells an interactive session, with its calls for titles, from another.
const FIRST_WITH_SNAPSHOTS: [u32; 3] = [2, 0, 0];

fn numbers(version: &str) -> Option<[u32; 3]> {
    let mut parts = version.split(['.', '-']).map(|part| part.parse().ok());
    Some([parts.next()??, parts.next()??, parts.next()??])
}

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
    let name = path.file_stem().unwrap_or_default().to_string_lossy();
    let agent = name.strip_prefix("agent-").map(str::to_owned);
    transcript.then(|| Box::new(Claude { header: header(path), agent, ..Claude::default() }) as _)
}

#[derive(Default)]
struct Claude {
    header: Header,
    /// The id of the sub-agent whose file this is, until that has been announced.
    agent: Option<String>,
    /// The version of the CLI that wrote the latest record, as numbers.
    version: Option<[u32; 3]>,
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
    has_titles: bool,
    /// Whether any response was counted for this file.
    has_own_response: bool,
    /// Since the last `cost-state`, there were responses that another session has counted.
    shares_responses: bool,
    /// The tokens that this file's responses read, whichever session they count for.
    prompt_tokens: u64,
}

impl Reader for Claude {
    fn line(&mut self, line: &[u8], out: &mut Out) -> serde_json::Result<bool> {
        self.row(record(line)?, Message::parse, line, Form::Whole, out)
    }

    fn quick_line(&mut self, line: &[u8], room: &mut Vec<u64>, out: &mut Out) -> Option<bool> {
        let line = Scanned::new(line, room)?.abridged();
        self.row(quick::row(&line)?, quick::message, line.as_bytes(), Form::Abridged, out).ok()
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

impl Claude {
    /// An error comes before anything is counted, so that the line can be read again.
    fn row<'a, M>(
        &mut self,
        mut row: Row<'a, M>,
        message: fn(Option<M>) -> serde_json::Result<Message<'a>>,
        line: &[u8],
        form: Form,
        out: &mut Out,
    ) -> serde_json::Result<bool> {
        out.at = text(&row.timestamp).map(Into::into);
        out.sub_agent |= row.is_sidechain == Some(true);
        let version = match row.version {
            Some(json) => form.optional(serde_json::from_str::<&str>(json.get()))?,
            None => None,
        };
        if let Some(agent) = self.agent.take() {
            delegated::has_own_file(&agent, out);
        }
        if let Some(version) = version {
            self.version = numbers(version);
        }
        match (text(&row.kind).unwrap_or_default(), text(&row.subtype)) {
            ("progress", _) => delegated::progress(row.data, form, out)?,
            ("assistant", _) => self.assistant(message(row.message.take())?, &row, out),
            ("user", _) => {
                let message = message(row.message.take())?;
                delegated::result(row.tool_use_result, form, out)?;
                self.user(message, &row, out);
            }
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
                let attachment = form.optional(part::<Row>(row.attachment))?;
                if attachment.is_some_and(|it| text(&it.kind) == Some("max_turns_reached")) {
                    self.turn(out, Some(EndingKind::MaxTurns.plain()));
                }
            }
            // Only the interactive CLI writes these, and it asks the model for titles.
            ("summary" | "file-history-snapshot", _) => self.has_titles = true,
            (kind, _) => {
                if mentions_usage(line) && !matches!(kind, "system" | "queue-operation") {
                    unread_usage(out);
                }
                if !NOTES.contains(&kind) {
                    return Ok(false);
                }
            }
        }
        if let Some(version) = version {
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
                self.shares_responses = false;
            }
        }
        Ok(true)
    }

    fn is_before(&self, version: [u32; 3]) -> bool {
        self.version.is_some_and(|own| own < version)
    }

    /// Notes a sign of a call that has no line of its own.
    fn side_call(&mut self, out: &mut Out) {
        self.owes_totals |= self.version.is_some();
        if self.is_before(FIRST_WITH_TOTALS) {
            out.summary().side_calls = SideCalls::Unrecorded;
        }
    }

    fn turn(&mut self, out: &mut Out, ending: Option<Ending>) {
        self.has_turn = true;
        out.turn(&self.header.session, ending);
    }

    fn assistant<M>(&mut self, message: Message, row: &Row<M>, out: &mut Out) {
        let blocks = message.blocks();
        let model = text(&message.model).unwrap_or(UNKNOWN);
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
        let is_next = self.requests.response(key, text(&row.request_ref).map(|id| out.key(id)));
        let (id, tokens) = (id.unwrap_or_default(), message.tokens());
        let requested = text(&row.requested_model).unwrap_or(model);
        let is_open = self.unfinished.iter().any(|(open, _)| *open == key);
        let response = Response { id, model, requested, tokens };
        let first = inner_calls::count(key, response, message.iterations(), is_open, out);
        self.ahead_of_totals |= first;
        self.has_own_response |= first;
        self.shares_responses |= !self.has_own_response;
        if is_next {
            self.prompt_tokens = self.prompt_tokens.saturating_add(tokens.prompt());
        }
        if first && (self.has_titles || self.is_before(FIRST_WITH_SNAPSHOTS)) {
            self.side_call(out);
        }
        if message.is_finished() {
            if out.sub_agent {
                delegated::has_final_count(key, out);
            }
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
                    let name = text(&block.name).unwrap_or_default();
                    let is_judged = name == "Bash" && self.is_before(FIRST_TO_PARSE_COMMANDS);
                    if is_judged || WEB_TOOLS.contains(&name) {
                        self.side_call(out);
                    }
                    let input = || block.input.map_or("", RawValue::get).to_owned();
                    out.tool_call(out.key((id, key)), id, name, input);
                    // With `--json-schema`, the model answers by calling this tool.
                    if name == "StructuredOutput" && wants_text {
                        out.answer(&input());
                    }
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
        let is_first = !std::mem::replace(&mut self.has_own_totals, true);
        // If a fork was read first, it has counted some of the responses in its parent's totals.
        if std::mem::take(&mut self.shares_responses) || is_first && lacks_parent {
            out.summary().totals_incomplete = true;
            let read = now.models.values().map(|it| it.prompt()).fold(0, u64::saturating_add);
            if read > self.prompt_tokens {
                out.summary().side_calls = SideCalls::Unrecorded;
            }
        } else {
            out.summary().totals(&self.totals.take().unwrap_or_default(), &now);
            (self.owes_totals, self.ahead_of_totals) = (false, false);
        }
        if let Some(record) = self.last_record {
            out.set_checkpoint(record, &now);
        }
        self.totals = Some(now);
    }
}
