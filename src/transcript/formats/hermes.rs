//! Hermes's database: running totals in `sessions`, the same by model in `session_model_usage`,
//! which adds the side calls, and `messages`. Older schemas have only the first and the last.

use std::collections::HashMap;
use std::path::Path;

use serde_json::Result;

use super::common::{self, named_by_file};
use super::fields::{Fields, damage};
use super::rows::{self, SessionReader, Table};
use super::{Format, Header, Reader};
use crate::files::id_set::Key;
use crate::receipt::EndingKind;
use crate::receipt::usage::Counts;
use crate::transcript::dedup::Out;
use crate::transcript::summary::UNKNOWN;

const ROUTE: &[&str] = &["model", "billing_provider", "billing_base_url", "billing_mode", "task"];
const MAX_ROUTES: usize = 100;

pub static FORMAT: Format = Format {
    id: "hermes.state-sqlite",
    reader,
    header: named_by_file,
    refine,
    layouts: &[&[
        Table {
            name: "sessions",
            session: "id",
            order: &["started_at"],
            json: &["model_config"],
            ..Table::USUAL
        },
        Table {
            name: "session_model_usage",
            key: ROUTE,
            order: &["session_id"],
            optional: true,
            ..Table::USUAL
        },
        Table { name: "messages", json: &["tool_calls"], transient: true, ..Table::USUAL },
    ]],
};

fn reader(_: &Path) -> Option<Box<dyn Reader>> {
    rows::reader::<Session>()
}

/// A session that has a parent and no such mark carries on from it, after compression or a branch.
fn delegator(row: &Fields) -> String {
    row.inner("model_config").name("_delegate_from")
}

fn refine(header: &mut Header, line: &[u8]) -> bool {
    let row = rows::columns(line);
    header.cwd = row.path("cwd");
    let parent = delegator(&row);
    if !parent.is_empty() {
        (header.session, header.is_main) = (parent, false);
    }
    false
}

#[derive(Default)]
struct Session {
    id: String,
    is_sub_agent: bool,
    model: String,
    total: Counts,
    /// For a schema that does not count its calls.
    answers: Option<u64>,
    /// What has been counted for each route, and whether that is the conversation's own.
    routes: HashMap<(Key, bool), Counts>,
    /// What has been counted of the total beyond those.
    rest: Counts,
    latest_message: u64,
}

fn counts(row: &Fields) -> Result<Counts> {
    let keys = [
        "input_tokens",
        "cache_read_tokens?",
        "cache_write_tokens?",
        "output_tokens",
        "reasoning_tokens?",
    ];
    Ok(Counts {
        responses: row.count("api_call_count?")?.min(u32::MAX.into()),
        tokens: row.tokens(keys)?,
    })
}

impl SessionReader for Session {
    fn new(session: &str) -> Self {
        Self { id: session.to_owned(), model: UNKNOWN.into(), ..Self::default() }
    }

    fn row(&mut self, table: &str, row: &Fields, out: &mut Out) -> Result<bool> {
        match table {
            "sessions" => {
                self.is_sub_agent = !delegator(row).is_empty();
                (self.model, self.total) = (row.name_or(&["model"], UNKNOWN), counts(row)?);
                self.answers = (!row.has("api_call_count")).then_some(self.answers.unwrap_or(0));
                out.restate(self.total.tokens);
            }
            "session_model_usage" if self.routes.len() > MAX_ROUTES => {
                return Err(damage("a session has too many models"));
            }
            "session_model_usage" => {
                let names: Vec<_> = ROUTE.iter().map(|column| row.name(column)).collect();
                let route = (out.key(names), row.name("task").is_empty());
                out.growth(&row.name("model"), self.routes.entry(route).or_default(), counts(row)?);
            }
            // These hold no usage, so they do not show that the layout is known.
            _ => return self.message(row, out).map(|()| false),
        }
        Ok(true)
    }

    fn end_reading(&mut self, out: &mut Out) {
        let own = self.routes.iter().filter(|((_, is_own), _)| *is_own);
        let itemised: Counts = own.map(|(_, counts)| *counts).sum();
        let responses = self.answers.unwrap_or(self.total.responses);
        let rest = Counts {
            responses: responses.saturating_sub(itemised.responses),
            tokens: self.total.tokens.beyond(itemised.tokens),
        };
        out.growth(&self.model, &mut self.rest, rest);
    }

    fn is_sub_agent(&self) -> bool {
        self.is_sub_agent
    }
}

impl Session {
    fn message(&mut self, row: &Fields, out: &mut Out) -> Result<()> {
        let (number, role, text) = (row.count("id")?, row.name("role"), row.text("content"));
        if number <= self.latest_message {
            return Ok(());
        }
        (self.latest_message, out.at) = (number, row.time("timestamp"));
        let mut calls_tools = false;
        for call in row.each("tool_calls")? {
            let call = call?;
            let (id, function) = (call.name("id"), call.inner("function"));
            // Compression writes the messages that it keeps again, under new numbers.
            let (key, input) =
                (out.key((&id, function.text("arguments"))), || function.text("arguments"));
            out.tool_call(key, &id, &function.name("name"), input);
            calls_tools = true;
        }
        match &*role {
            "tool" => out.tool_result(&row.name("tool_call_id"), None, &text),
            "user" | "assistant" => out.message(&role, &text),
            _ => return Ok(()),
        }
        if role == "assistant" {
            if let Some(answers) = &mut self.answers {
                *answers += 1;
            }
            if self.total.tokens.is_zero() && row.has("finish_reason") {
                common::unpaid(out);
            }
        }
        // Nothing records an ending, but an answer that calls no tool is one.
        let answers = role == "assistant" && !calls_tools;
        out.turn(&self.id, answers.then(|| EndingKind::Completed.plain()));
        Ok(())
    }
}
