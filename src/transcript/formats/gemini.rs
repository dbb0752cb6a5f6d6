//! Gemini CLI's chats: a header, then each message as often as it changes, and patches.
//! Older releases wrote one document, with the same header and messages.

use std::path::Path;

use serde_json::Result;

use super::common::{self, named_by_file, with_reasoning, without_cached};
use super::fields::{Fields, damage};
use super::{Format, Header, Reader};
use crate::receipt::usage::SideCalls;
use crate::receipt::{EndingKind, ProblemCode};
use crate::transcript::dedup::{Out, Response};
use crate::transcript::summary::UNKNOWN;

pub static FORMAT: Format = Format { id: "gemini.chat-json", reader, header, refine, layouts: &[] };

/// A sub-agent's chat is `<project>/chats/<parent's id>/<id>.jsonl`.
fn header(path: &Path) -> Header {
    match path.iter().collect::<Vec<_>>()[..] {
        [_, _, parent, _, ..] => {
            Header { session: parent.to_string_lossy().into(), ..Header::default() }
        }
        _ => named_by_file(path),
    }
}

fn refine(header: &mut Header, line: &[u8]) -> bool {
    if let Ok(record) = Fields::parse(line) {
        describe(header, &record);
    }
    false
}

fn describe(header: &mut Header, record: &Fields) {
    if header.is_main {
        header.session = record.name_or(&["sessionId"], &header.session);
        header.is_main = record.name("kind") != "subagent";
    }
}

fn reader(path: &Path) -> Option<Box<dyn Reader>> {
    Some(Box::new(Gemini { header: header(path), model: UNKNOWN.into(), ..Gemini::default() }))
}

#[derive(Default)]
struct Gemini {
    header: Header,
    /// The chat's own id, which for a sub-agent is not its session's.
    chat: String,
    model: String,
    /// The time of the latest message, if it is an answer that calls no tool.
    answer: Option<Option<String>>,
    /// The id and offset of an answer whose tokens have not come yet.
    unpaid: Option<(String, u64)>,
}

impl Reader for Gemini {
    fn line(&mut self, line: &[u8], out: &mut Out) -> Result<bool> {
        let record = Fields::parse(line)?;
        out.preamble = true;
        if record.has("sessionId") {
            describe(&mut self.header, &record);
            (self.chat, out.sub_agent) = (record.name("sessionId"), !self.header.is_main);
            // Another list than this one would be a new layout's messages.
            out.preamble = record.has("messages") || !record.has_list();
            return self.messages(&record, out);
        } else if record.has("$set") || record.has("$patch") || record.has("$rewindTo") {
            // What these take out of the chat was paid for all the same.
            let (set, patch) = (record.inner("$set"), record.inner("$patch"));
            self.pay(&patch, out)?;
            for update in patch.each("updates")? {
                self.pay(&update?, out)?;
            }
            return self.messages(&set, out);
        }
        self.message(&record, out)
    }

    /// The chat has no record of an ending, and a tool call may yet be added to an answer.
    fn end_reading(&mut self, out: &mut Out) {
        self.give_up(out);
        if let Some(at) = self.answer.take() {
            out.at = at;
            out.turn(&self.header.session, Some(EndingKind::Completed.plain()));
        }
    }

    fn is_sub_agent(&self) -> bool {
        !self.header.is_main
    }
}

impl Gemini {
    fn messages(&mut self, record: &Fields, out: &mut Out) -> Result<bool> {
        let mut known = false;
        for message in record.each("messages")? {
            known |= self.message(&message?, out)?;
        }
        Ok(known || out.preamble)
    }

    fn give_up(&mut self, out: &mut Out) {
        if let Some((_, offset)) = self.unpaid.take() {
            out.problem(ProblemCode::ResponseUnfinished, offset);
        }
    }

    /// Counts the tokens of a message, or of a patch to one, and its tool calls.
    fn pay(&mut self, message: &Fields, out: &mut Out) -> Result<()> {
        let id = message.name("id");
        self.model = message.name_or(&["model"], &self.model);
        if message.has("tokens") {
            if id.is_empty() {
                return Err(damage("a message has no id"));
            }
            let usage = message.object("tokens")?;
            let mut tokens = usage.tokens(["input", "cached", "?", "output", "thoughts?"])?;
            tokens.input = tokens.input.saturating_add(usage.count("tool?")?);
            let (tokens, model) = (with_reasoning(without_cached(tokens)), &self.model);
            let key = out.key((&self.chat, &id));
            out.response(key, Response::new("", model, tokens));
            self.unpaid.take_if(|(unpaid, _)| *unpaid == id);
        }
        for call in message.each("toolCalls")? {
            let call = call?;
            let (call_id, name) = (call.name("id"), call.name("name"));
            // A patch names a call only to change its result.
            if !name.is_empty() {
                let key = out.key((&self.chat, &id, &call_id));
                out.tool_call(key, &call_id, &name, || call.text("args"));
            }
            if call.has("result") && common::wants_text(out, (&self.chat, &id, &call_id)) {
                out.tool_result(
                    &call_id,
                    Some(call.name("status") == "error"),
                    &call.text("result"),
                );
            }
        }
        Ok(())
    }

    fn message(&mut self, message: &Fields, out: &mut Out) -> Result<bool> {
        let role = match &*message.name("type") {
            "user" => "user",
            "gemini" => "assistant",
            kind => {
                let is_notice = ["info", "warning", "error"].contains(&kind);
                out.preamble &= is_notice;
                return Ok(is_notice || common::unknown(message, out));
            }
        };
        let (id, text) = (message.name("id"), message.text("content"));
        out.at = message.time("timestamp");
        // The CLI sends its own context in the user's name, also to a chat that it never uses.
        if role == "user" && text.starts_with("<session_context>") {
            return Ok(true);
        }
        out.preamble = false;
        // Unless a model was named, which the chat does not say, a call chooses one for each turn.
        out.summary().side_calls = SideCalls::Unrecorded;
        if common::wants_text(out, (&self.chat, &id)) {
            out.message(role, &text);
        }
        // A message that the CLI made up for the model names no model.
        if message.has("model") && !out.has_seen(out.key((&self.chat, &id))) {
            self.unpaid.take_if(|(unpaid, _)| *unpaid == id);
            self.give_up(out);
            self.unpaid = Some((id.clone(), out.offset));
        }
        self.pay(message, out)?;
        let calls_tools = message.each("toolCalls")?.next().is_some();
        let answers = role == "assistant" && !text.is_empty() && !calls_tools;
        self.answer = answers.then(|| out.at.clone());
        out.turn(&self.header.session, None);
        Ok(true)
    }
}
