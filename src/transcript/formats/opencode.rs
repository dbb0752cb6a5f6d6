//! opencode's database. Version 1 has `session`, `message` and `part`; version 2 has `session_v2`
//! and `session_message`, with the parts inside each message and a row that ends each turn.

use std::path::Path;

use serde_json::Result;

use super::common::{self, named_by_file, provider_error, unpaid, with_reasoning};
use super::fields::{Fields, damage};
use super::rows::{self, SessionReader, Table};
use super::{Format, Header, Reader};
use crate::receipt::usage::{SideCalls, Tokens};
use crate::receipt::{Ending, EndingKind};
use crate::transcript::dedup::{Out, Response};
use crate::transcript::summary::{CliTotals, UNKNOWN};

const ROWS: Table = Table { order: &["time_created", "id"], json: &["data"], ..Table::USUAL };
const SESSIONS: Table = Table { session: "id", json: &["model"], ..ROWS };

pub static FORMAT: Format = Format {
    id: "opencode.sqlite",
    reader,
    header: named_by_file,
    refine,
    layouts: &[
        &[
            Table { name: "session", ..SESSIONS },
            Table { name: "message", ..ROWS },
            Table { name: "part", transient: true, ..ROWS },
        ],
        &[
            Table { name: "session_v2", ..SESSIONS },
            Table { name: "session_message", order: &["session_id", "seq"], ..ROWS },
            Table {
                name: "session_part",
                key: &["message_id", "ordinal"],
                order: &["time_created", "ordinal"],
                optional: true,
                transient: true,
                ..ROWS
            },
        ],
    ],
};

fn reader(_: &Path) -> Option<Box<dyn Reader>> {
    rows::reader::<Session>()
}

fn refine(header: &mut Header, line: &[u8]) -> bool {
    let row = rows::columns(line);
    header.session = row.name_or(&["parent_id"], &header.session);
    (header.is_main, header.cwd) = (!row.has("parent_id"), row.path("directory"));
    false
}

#[derive(Default)]
struct Session {
    id: String,
    is_sub_agent: bool,
    /// When the latest message was made. An earlier one that changes does not move the turn.
    latest: u64,
    totals: CliTotals,
}

impl SessionReader for Session {
    fn new(session: &str) -> Self {
        Self { id: session.to_owned(), ..Self::default() }
    }

    fn row(&mut self, table: &str, row: &Fields, out: &mut Out) -> Result<bool> {
        out.at = row.time("time_created");
        match table {
            "session" | "session_v2" => self.session(table, row, out)?,
            "message" | "session_message" => return self.message(table, row, out),
            _ => {
                let is_prompt = out.has_seen(out.key(("prompt", row.name("message_id"))));
                part(&row.object("data")?, is_prompt, row.name("message_id"), out);
                return Ok(false);
            }
        }
        out.preamble = true;
        Ok(true)
    }

    fn is_sub_agent(&self) -> bool {
        self.is_sub_agent
    }
}

fn tokens(data: &Fields) -> Result<Tokens> {
    let usage = data.object("tokens")?;
    let (own, cache) =
        (usage.tokens(["input", "?", "?", "output", "reasoning"])?, usage.object("cache")?);
    let (cache_read, cache_write) = (cache.count("read")?, cache.count("write")?);
    Ok(with_reasoning(Tokens { cache_read, cache_write, ..own }))
}

fn failure(error: &Fields) -> Ending {
    let details = error.object("data").ok();
    let (kind, details) = (error.name_or(&["name", "type"], ""), details.as_ref().unwrap_or(error));
    let status = details.get("statusCode").or(details.get("status"));
    match kind.to_lowercase() {
        kind if kind.contains("abort") => EndingKind::Interrupted.plain(),
        kind if status.is_some() || kind.starts_with("provider") || kind == "apierror" => {
            provider_error(&details.text("message"), status)
        }
        _ => EndingKind::Failed.because(details.name_or(&["message"], &kind)),
    }
}

/// Reports a text once it is whole, and a tool call once its input is.
fn part(part: &Fields, is_prompt: bool, message: String, out: &mut Out) {
    let state = part.inner("state");
    match (&*part.name("type"), &*state.name("status")) {
        ("text", _) if !part.has("synthetic") => {
            let (time, text) = (part.inner("time"), part.text("text"));
            if (!time.has("start") || time.has("end")) && common::wants_text(out, (message, &text))
            {
                out.message(if is_prompt { "user" } else { "assistant" }, &text);
            }
        }
        ("tool", status @ ("running" | "completed" | "error")) => {
            let (id, input) = (part.name_or(&["callID", "id"], ""), state.text("input"));
            // A fork gives its copies of the rows new ids.
            let key = out.key((&id, common::lasting_part(&input)));
            out.tool_call(key, &id, &part.name_or(&["tool", "name"], ""), || input);
            if status != "running" && common::wants_text(out, key) {
                let text = ["output", "content", "error"].map(|key| state.text(key)).concat();
                out.tool_result(&id, Some(status == "error"), &text);
            }
        }
        _ => {}
    }
}

impl Session {
    fn session(&mut self, table: &str, row: &Fields, out: &mut Out) -> Result<()> {
        self.is_sub_agent = row.has("parent_id");
        if row.has("version") {
            out.cli_version(&row.name("version"));
        }
        // Version 2 adds what a title cost to the session's totals.
        if table == "session_v2" {
            let keys = [
                "tokens_input",
                "tokens_cache_read",
                "tokens_cache_write",
                "tokens_output",
                "tokens_reasoning",
            ];
            let tokens = with_reasoning(row.tokens(keys)?);
            let now = CliTotals { models: [(UNKNOWN.into(), tokens)].into(), cost_usd: None };
            out.restate(tokens);
            out.summary().totals(&self.totals, &now);
            self.totals = now;
        }
        Ok(())
    }

    fn message(&mut self, table: &str, row: &Fields, out: &mut Out) -> Result<bool> {
        let (data, is_v1) = (row.object("data")?, table == "message");
        let created = row.count("time_created")?;
        let ending = match &*if is_v1 { data.name("role") } else { row.name("type") } {
            "user" => {
                // Version 1 asks for a title after the first prompt, and records nothing of it.
                if is_v1 && self.latest == 0 && !self.is_sub_agent {
                    out.summary().side_calls = SideCalls::Unrecorded;
                }
                out.mark_seen(out.key(("prompt", row.name("id"))));
                if common::wants_text(out, row.name("id")) {
                    out.message("user", &data.text("text"));
                }
                None
            }
            "assistant" => {
                let ending = self.answer(row, &data, out)?;
                if is_v1 { ending } else { None }
            }
            "idle" => Some(match &*data.name("outcome") {
                "succeeded" => EndingKind::Completed.plain(),
                "failed" => failure(&data.inner("error")),
                _ => EndingKind::Interrupted.plain(),
            }),
            _ if is_v1 => return Err(damage("a message has no known role")),
            // Its usage, if it has any, is in the session's totals.
            _ => return Ok(false),
        };
        if created >= self.latest {
            self.latest = created;
            out.turn(&self.id, ending);
        }
        Ok(true)
    }

    /// Returns the ending that the answer implies.
    fn answer(&self, row: &Fields, data: &Fields, out: &mut Out) -> Result<Option<Ending>> {
        let (time, finish) = (data.inner("time"), data.name("finish"));
        let ending = match &*finish {
            _ if data.has("error") => Some(failure(&data.inner("error"))),
            "" | "tool-calls" | "unknown" => None,
            _ => Some(EndingKind::Completed.plain()),
        };
        let tokens = if data.has("tokens") { tokens(data)? } else { Tokens::default() };
        if !tokens.is_zero() {
            let model = &data.name_or(&["modelID"], &data.inner("model").name_or(&["id"], UNKNOWN));
            // A fork's copy keeps the time, and nothing else that tells two responses apart.
            let key = out.key((time.name_or(&["created"], &row.name("id")), tokens));
            out.response(key, Response::new("", model, tokens));
        } else if time.has("completed")
            && (finish == "tool-calls" && !data.has("tokens")
                || ending.as_ref().is_some_and(|ending| ending.http_status.is_none()))
        {
            unpaid(out);
        }
        for block in data.each("content")? {
            let block = block?;
            if time.has("completed") || block.name("type") != "text" {
                part(&block, false, row.name("id"), out);
            }
        }
        Ok(ending)
    }
}
