//! pi's entries, which Prime Agent and OpenClaw write too: a header, then one for each message.
//! OpenClaw keeps them in a database now, and kept them in `<id>.jsonl` before.

use std::path::Path;

use serde_json::Result;

use super::common::{self, named_by_file, provider_error, unpaid};
use super::fields::{Fields, damage};
use super::rows::{self, SessionReader, Table};
use super::{Format, Header, Reader};
use crate::receipt::EndingKind;
use crate::receipt::usage::Tokens;
use crate::transcript::dedup::{Out, Response};
use crate::transcript::summary::UNKNOWN;

pub static PI: Format = Format { id: "pi.session-jsonl", reader, header, refine, layouts: &[] };
pub static PRIME: Format = Format { id: "prime.session-jsonl", ..PI };
pub static OPENCLAW: Format = Format {
    id: "openclaw.session-jsonl",
    layouts: &[&[Table {
        name: "transcript_events",
        key: &["seq"],
        order: &["session_id", "seq"],
        json: &["event_json", "event_zstd"],
        ..Table::USUAL
    }]],
    ..PI
};

fn header(path: &Path) -> Header {
    let mut header = named_by_file(path);
    let mut folders = path.iter();
    if folders.next().is_some_and(|first| first == "session-artifacts") {
        header.session = folders.next().unwrap_or_default().to_string_lossy().into_owned();
        header.is_main = false;
    } else if let Some((_, id)) = header.session.split_once("Z_") {
        header.session = id.to_owned();
    }
    header
}

fn refine(header: &mut Header, line: &[u8]) -> bool {
    if let Some(entry) = Fields::parse(line).ok().filter(|entry| entry.name("type") == "session") {
        describe(header, &entry);
    }
    false
}

fn describe(header: &mut Header, entry: &Fields) {
    if header.is_main {
        header.session = entry.name_or(&["id"], &header.session);
    }
    header.is_main &= entry.get::<u64>("rlmDepth").is_none_or(|depth| depth == 0);
    header.cwd = entry.path("cwd");
}

fn reader(path: &Path) -> Option<Box<dyn Reader>> {
    if path.extension().is_some_and(|extension| extension == "sqlite") {
        return rows::reader::<Pi>();
    }
    Some(Box::new(Pi { header: header(path), model: UNKNOWN.into() }))
}

struct Pi {
    header: Header,
    /// The model that was last asked for.
    model: String,
}

impl Reader for Pi {
    fn line(&mut self, line: &[u8], out: &mut Out) -> Result<bool> {
        self.entry(&Fields::parse(line)?, out)
    }

    fn end_reading(&mut self, _: &mut Out) {}

    fn is_sub_agent(&self) -> bool {
        !self.header.is_main
    }
}

impl SessionReader for Pi {
    fn new(session: &str) -> Self {
        let header = Header { session: session.into(), is_main: true, ..Header::default() };
        Self { header, model: UNKNOWN.into() }
    }

    fn row(&mut self, _: &str, row: &Fields, out: &mut Out) -> Result<bool> {
        let column = if row.has("event_json") { "event_json" } else { "event_zstd" };
        self.entry(&row.object(column)?, out)
    }

    fn is_sub_agent(&self) -> bool {
        !self.header.is_main
    }
}

fn tokens(record: &Fields) -> Result<Tokens> {
    let usage = record.object("usage")?;
    let reasoning = if usage.has("reasoning") { "reasoning" } else { "reasoningTokens?" };
    usage.tokens(["input", "cacheRead", "cacheWrite", "output", reasoning])
}

impl Pi {
    fn entry(&mut self, entry: &Fields, out: &mut Out) -> Result<bool> {
        out.at = entry.time("timestamp");
        // A fork copies entries with their ids and times. The first version had no ids.
        let place = (!entry.has("id")).then_some((self.header.session.clone(), out.offset));
        let identity = (entry.name("id"), out.at.clone(), place);
        match &*entry.name("type") {
            kind if kind == "message" || entry.inner("message").has("usage") => {
                return self.message(&entry.object("message")?, &identity, out);
            }
            _ if entry.has("usage") => return self.pay(entry, &identity, out).map(|_| true),
            "session" => {
                describe(&mut self.header, entry);
                (self.header.cwd, out.sub_agent) = (None, !self.header.is_main);
                out.turn(&self.header.session, None);
            }
            "model_change" => self.model = entry.name_or(&["modelId"], UNKNOWN),
            "thinking_level_change" | "custom" | "session_info" => {}
            _ => return Ok(common::unknown(entry, out)),
        }
        out.preamble = true;
        Ok(true)
    }

    /// Counts a record's usage, and returns whether it has any.
    fn pay(&self, record: &Fields, identity: &impl std::hash::Hash, out: &mut Out) -> Result<bool> {
        let tokens = tokens(record)?;
        let requested = &record.name_or(&["model"], &self.model);
        let (id, model) =
            (&record.name("responseId"), &record.name_or(&["responseModel"], requested));
        if !tokens.is_zero() {
            out.response(out.key(identity), Response { id, model, requested, tokens });
        }
        Ok(!tokens.is_zero())
    }

    fn message(
        &mut self,
        message: &Fields,
        identity: &impl std::hash::Hash,
        out: &mut Out,
    ) -> Result<bool> {
        let role = message.name("role");
        let paid =
            (role == "assistant" || message.has("usage")) && self.pay(message, identity, out)?;
        let ending = match (&*role, &*message.name("stopReason")) {
            ("", _) => return Err(damage("a message has no role")),
            ("toolResult", _) => {
                if common::wants_text(out, identity) {
                    let (id, text) = (message.name("toolCallId"), message.text("content"));
                    out.tool_result(&id, message.get("isError"), &text);
                }
                return Ok(true);
            }
            ("user", _) | ("assistant", "toolUse") => None,
            ("assistant", "error") => Some(provider_error(&message.text("errorMessage"), None)),
            ("assistant", "aborted") => Some(EndingKind::Interrupted.plain()),
            ("assistant", _) => Some(EndingKind::Completed.plain()),
            _ => return Ok(paid),
        };
        common::content(message, &role, identity, out)?;
        // OpenClaw writes some messages in the assistant's name, and a refusal is not billed.
        let asked = role == "assistant" && message.name("provider") != "openclaw";
        if asked && !paid && ending.as_ref().is_none_or(|ending| ending.http_status.is_none()) {
            unpaid(out);
        }
        out.turn(&self.header.session, ending);
        Ok(true)
    }
}
