//! stockade's own formats, for home-made agents: records in a log, or in one document.
//! `schemas/` defines them. They are strict, so that a misspelt count is reported and never zero.

use std::path::Path;

use serde::Deserialize;
use serde_json::Result;
use serde_json::value::RawValue;

use super::common::{named_by_file, no_refinement};
use super::fields::{Fields, damage};
use super::{Format, Reader};
use crate::receipt::ProblemCode;
use crate::receipt::usage::Tokens;
use crate::receipt::{Ending, EndingKind};
use crate::transcript::dedup::{Out, Response};

pub static MESSAGES: Format = Format {
    id: "sidecar.message-json",
    reader,
    header: named_by_file,
    refine: no_refinement,
    layouts: &[],
};
pub static SESSION: Format = Format { id: "sidecar.session-json", ..MESSAGES };

fn reader(path: &Path) -> Option<Box<dyn Reader>> {
    Some(Box::new(Sidecar { session: named_by_file(path).session, ..Sidecar::default() }))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Usage {
    input: u64,
    output: u64,
    #[serde(default)]
    cache_read: u64,
    #[serde(default)]
    cache_write: u64,
    #[serde(default)]
    reasoning: u64,
}

#[derive(Default)]
struct Sidecar {
    session: String,
    /// Whether the version is one that this reader knows.
    known: bool,
    /// How many of a document's records have been read, which a rewrite repeats.
    read: usize,
}

fn required(record: &Fields, key: &str) -> Result<String> {
    Some(record.name(key))
        .filter(|name| !name.is_empty())
        .ok_or_else(|| damage(format!("`{key}` is missing")))
}

impl Reader for Sidecar {
    fn line(&mut self, line: &[u8], out: &mut Out) -> Result<bool> {
        let record = Fields::parse(line)?;
        if record.has("version") {
            self.known = record.get("version") == Some(1);
        }
        if !self.known {
            // At one offset, so that the lines that follow make no more problems.
            out.problem(ProblemCode::UnsupportedFormat, 0);
            return Ok(false);
        } else if !record.has("version") {
            return self.record(&record, true, out).map(|()| true);
        } else if record.has("agent_version") {
            out.cli_version(&record.name("agent_version"));
        }
        if self.read == 0 {
            out.turn(&self.session, None);
        }
        for (index, item) in record.each("records")?.enumerate() {
            self.record(&item?, index >= self.read, out)?;
            self.read = self.read.max(index + 1);
        }
        Ok(true)
    }

    fn end_reading(&mut self, _: &mut Out) {}

    fn is_sub_agent(&self) -> bool {
        false
    }
}

impl Sidecar {
    fn record(&self, record: &Fields, is_new: bool, out: &mut Out) -> Result<()> {
        out.at = record.time("at");
        let mut ending = None;
        match &*record.name("type") {
            "response" => {
                let (id, model) = (&required(record, "id")?, &required(record, "model")?);
                let usage = record.raw("usage").map_or("", RawValue::get);
                let Usage { input, output, cache_read, cache_write, reasoning } =
                    super::record(usage.as_bytes())?;
                let tokens = Tokens { input, cache_read, cache_write, output, reasoning };
                out.response(out.key((&self.session, id)), Response::new(id, model, tokens));
            }
            "tool_call" => {
                let (id, name) = (required(record, "id")?, required(record, "name")?);
                out.tool_call(out.key(("call", &self.session, &id)), &id, &name, || {
                    record.text("input")
                });
            }
            "message" | "tool_result" if !is_new => {}
            "message" => out.message(&required(record, "role")?, &record.text("text")),
            "tool_result" => out.tool_result(
                &required(record, "id")?,
                record.get("is_error"),
                &record.text("text"),
            ),
            "ending" => {
                use EndingKind::{Completed, Failed, Interrupted, MaxTurns, ProviderError};
                let own = |kind: &_| {
                    [Completed, Failed, ProviderError, MaxTurns, Interrupted].contains(kind)
                };
                let kind =
                    record.get("kind").filter(own).ok_or_else(|| damage("`kind` is unknown"))?;
                let said = record.has("message").then(|| kind.because(record.text("message")));
                ending = Some(Ending {
                    http_status: record.get("http_status"),
                    ..said.unwrap_or(kind.plain())
                });
            }
            _ => return Err(damage("`type` is unknown")),
        }
        if is_new {
            out.turn(&self.session, ending);
        }
        Ok(())
    }
}
