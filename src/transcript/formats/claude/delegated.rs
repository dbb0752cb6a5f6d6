//! What a session's transcript says of its sub-agents, whose own files may be gone: `progress`
//! lines that repeat some of their responses, and the results of the calls that started them.

use memchr::memmem;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::quick::Form;
use super::rows::{Message, Row};
use super::{SYNTHETIC, inner_calls};
use crate::files::id_set::Key;
use crate::receipt::ProblemCode;
use crate::transcript::dedup::{Out, Response};
use crate::transcript::formats::common::{mentions_usage, unread_usage};
use crate::transcript::formats::{part, text};
use crate::transcript::summary::UNKNOWN;

#[derive(Deserialize)]
struct Progress<'a> {
    /// A line as the sub-agent's own file has it.
    #[serde(borrow)]
    message: Option<&'a RawValue>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Outcome {
    agent_id: String,
    /// That of the sub-agent's last response.
    usage: Prompt,
}

#[derive(Deserialize, Hash)]
struct Prompt {
    input_tokens: u64,
    #[serde(default)]
    cache_read_input_tokens: u64,
    #[serde(default)]
    cache_creation_input_tokens: u64,
}

pub fn has_own_file(agent: &str, out: &mut Out) {
    out.supply(out.key(("agent", agent)));
}

pub fn has_final_count(response: Key, out: &mut Out) {
    out.supply(out.key(("final", response)));
}

/// Counts the response in a `progress` line, under the key that the sub-agent's own file gives it.
pub fn progress(data: Option<&RawValue>, form: Form, out: &mut Out) -> serde_json::Result<()> {
    if !data.is_some_and(|data| mentions_usage(data.get().as_bytes())) {
        return Ok(());
    }
    let row = part::<Progress>(data).and_then(|it| part::<Row>(it.message));
    let Some(row) = form.optional(row)? else {
        unread_usage(out);
        return Ok(());
    };
    if text(&row.kind) == Some("user") {
        return Ok(());
    }
    let message = Message::parse(row.message)?;
    let (model, tokens) = (text(&message.model).unwrap_or(UNKNOWN), message.tokens());
    if model == SYNTHETIC {
        return Ok(());
    }
    let Some(id) = text(&message.id).or(text(&row.request_id)).or(text(&row.uuid)) else {
        unread_usage(out);
        return Ok(());
    };
    out.sub_agent = true;
    let key = out.key((id, text(&row.request_ref)));
    let response = Response::new(id, model, tokens);
    let first = inner_calls::count(key, response, message.iterations(), false, out);
    if message.is_finished() {
        has_final_count(key, out);
    } else if first {
        inner_calls::note_opening(key, out);
        let why = "a sub-agent's response has only its opening count";
        out.expect(out.key(("final", key)), ProblemCode::ResponseUnfinished, why);
    }
    let prompt = Prompt {
        input_tokens: tokens.input,
        cache_read_input_tokens: tokens.cache_read,
        cache_creation_input_tokens: tokens.cache_write,
    };
    out.mark_seen(out.key(("progress", prompt)));
    for block in message.blocks().iter().filter(|block| block.kind.0 == "tool_use") {
        let (id, name) = (text(&block.id).unwrap_or_default(), text(&block.name));
        let input = || block.input.map_or("", RawValue::get).to_owned();
        out.tool_call(out.key((id, key)), id, name.unwrap_or_default(), input);
    }
    Ok(())
}

/// If `result` is a sub-agent's, its responses must be somewhere.
pub fn result(result: Option<&RawValue>, form: Form, out: &mut Out) -> serde_json::Result<()> {
    // Most results are long and are another tool's, so they are not parsed. After a backslash, the
    // name is the end of some text, which an abridged line would not have.
    let json = result.map_or("", RawValue::get).as_bytes();
    if memmem::find_iter(json, b"\"agentId\"").all(|at| json[..at].ends_with(b"\\")) {
        return Ok(());
    }
    let Some(Outcome { agent_id, usage }) = form.optional(part(result))? else { return Ok(()) };
    // A fork copies the result, and leaves the sub-agent's file with its parent.
    let is_copy = !out.is_new(out.key(("outcome", &agent_id)));
    if !is_copy && !out.has_seen(out.key(("progress", usage))) {
        let why = "a sub-agent's transcript is not in the store";
        out.expect(out.key(("agent", agent_id.as_str())), ProblemCode::StoreMissing, why);
    }
    Ok(())
}
