//! Forge's database: one row for each conversation, whose `context` holds all of its messages.
//! Compaction moves the usage of the messages that it removes onto their summary.

use std::path::Path;

use serde_json::Result;

use super::common::{self, named_by_file, no_refinement, without_cached};
use super::fields::{Fields, damage};
use super::rows::{self, SessionReader, Table};
use super::{Format, Reader};
use crate::receipt::EndingKind;
use crate::receipt::usage::{Counts, SideCalls, Tokens};
use crate::transcript::dedup::{Out, Response};
use crate::transcript::summary::UNKNOWN;

pub static FORMAT: Format = Format {
    id: "forge.sqlite",
    reader,
    header: named_by_file,
    refine: no_refinement,
    layouts: &[&[Table {
        name: "conversations",
        session: "conversation_id",
        key: &[],
        order: &["created_at"],
        json: &["context", "metrics"],
        holds_messages: true,
        ..Table::USUAL
    }]],
};

fn reader(_: &Path) -> Option<Box<dyn Reader>> {
    rows::reader::<Conversation>()
}

#[derive(Default)]
struct Conversation {
    id: String,
    /// The tokens of the responses that were seen, and what was counted beyond them.
    itemised: Tokens,
    rest: Counts,
}

/// `None` if the counts are only Forge's estimate.
fn tokens(usage: &Fields) -> Result<Option<Tokens>> {
    let [input, cache_read, output] =
        ["prompt_tokens", "cached_tokens", "completion_tokens"].map(|key| usage.object(key));
    let counts = [input?, cache_read?, output?];
    if counts.iter().any(|count| count.has("approx")) {
        return Ok(None);
    }
    let [input, cache_read, output] = counts.map(|count| count.count("actual"));
    let tokens =
        Tokens { input: input?, cache_read: cache_read?, output: output?, ..Tokens::default() };
    Ok(Some(without_cached(tokens)))
}

impl SessionReader for Conversation {
    fn new(session: &str) -> Self {
        Self { id: session.to_owned(), ..Self::default() }
    }

    fn row(&mut self, _: &str, row: &Fields, out: &mut Out) -> Result<bool> {
        let (mut total, mut answered, mut model) = (Tokens::default(), false, UNKNOWN.to_owned());
        if row.has("context") {
            for entry in row.object("context")?.each("messages")? {
                let entry = entry?;
                // Older releases wrote the message alone, without its usage.
                let wrapped = entry.object("message").ok();
                let message = wrapped.as_ref().unwrap_or(&entry);
                let text = message.inner("text");
                if !["text", "tool", "image"].iter().any(|kind| message.has(kind)) {
                    return Err(damage("a message is of no known kind"));
                }
                let (role, identity) = (
                    text.name("role").to_lowercase(),
                    entry.raw("usage").or(message.raw("text")).or(message.raw("tool")),
                );
                let content = common::lasting_part(&text.text("content"));
                let identity =
                    out.key((&self.id, identity.map(|it| common::lasting_part(it.get())), content));
                let paid = if entry.has("usage") { tokens(&entry.object("usage")?)? } else { None };
                total = total.plus(paid.unwrap_or_default());
                model = text.name_or(&["model"], &model);
                match paid {
                    Some(tokens) if role == "assistant" && !out.has_seen(identity) => {
                        out.response(identity, Response::new("", &model, tokens));
                        self.itemised = self.itemised.plus(tokens);
                    }
                    None if role == "assistant" => common::unpaid(out),
                    _ => {}
                }
                answered = report(message, &role, identity, out)?;
            }
        }
        let rest = Counts { responses: 0, tokens: total.beyond(self.itemised) };
        out.growth(&model, &mut self.rest, rest);
        out.restate(total);
        // Forge asks for a title, and records nothing of it.
        out.summary().side_calls = SideCalls::Unrecorded;
        out.turn(&self.id, answered.then(|| EndingKind::Completed.plain()));
        Ok(true)
    }

    fn is_sub_agent(&self) -> bool {
        false
    }
}

/// Reports a message's texts and tool calls, and returns whether it is a final answer.
fn report(
    message: &Fields,
    role: &str,
    identity: impl std::hash::Hash,
    out: &mut Out,
) -> Result<bool> {
    let (text, result) = (message.inner("text"), message.inner("tool"));
    if role != "system" && common::wants_text(out, &identity) {
        out.message(role, &text.text("content"));
        if let Ok(output) = result.object("output") {
            out.tool_result(
                &result.name("call_id"),
                output.get("is_error"),
                &output.text("values"),
            );
        }
    }
    let mut answers = role == "assistant";
    for (index, call) in text.each("tool_calls")?.enumerate() {
        let (call, key) = (call?, out.key((&identity, index)));
        out.tool_call(key, &call.name("call_id"), &call.name("name"), || call.text("arguments"));
        answers = false;
    }
    Ok(answers)
}
