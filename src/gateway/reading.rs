//! Reads the id, served model, usage and error from a response in bounded memory: Anthropic
//! Messages, OpenAI Responses and chat completions, and Gemini, streamed or whole.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::gateway::meter::{Exchange, State};
use crate::receipt::usage::Tokens;
use crate::text;

pub const MAX_EVENT: usize = 8 << 20;
/// A usage or an error is far smaller than this.
const MAX_PART: usize = 64 << 10;

/// The fields that matter, of any of the protocols' events.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Event<'a> {
    #[serde(rename = "type")]
    kind: Option<String>,
    #[serde(alias = "responseId")]
    id: Option<String>,
    #[serde(alias = "modelVersion")]
    model: Option<String>,
    #[serde(rename = "service_tier")]
    tier: Option<String>,
    #[serde(borrow)]
    message: Option<&'a RawValue>,
    response: Option<&'a RawValue>,
    usage: Option<&'a RawValue>,
    usage_metadata: Option<&'a RawValue>,
    error: Option<&'a RawValue>,
    candidates: Option<&'a RawValue>,
    prompt_feedback: Option<IgnoredAny>,
}

#[derive(Default)]
pub struct Reading {
    pub exchange: Exchange,
    pub error: Option<String>,
    /// The served model, if a header named it. OpenAI tells of a rerouting there.
    pub announced: Option<String>,
    /// Whether the body is one JSON value rather than events, once that is known.
    pub is_json: Option<bool>,
    line: Vec<u8>,
    data: Vec<u8>,
    /// The line that is being read is past the limit.
    skipping: bool,
    after_cr: bool,
    /// The protocol's last event has come.
    done: bool,
    /// The model has stopped, although more events may follow.
    stopped: bool,
    has_final_usage: bool,
    lost_event: bool,
}

fn small(json: Option<&RawValue>) -> Option<Value> {
    serde_json::from_str(json.filter(|it| it.get().len() <= MAX_PART)?.get()).ok()
}

fn describe(error: &Value) -> String {
    error["message"].as_str().or(error.as_str()).map_or_else(|| error.to_string(), Into::into)
}

/// What the body of an HTTP error says.
pub fn error_message(body: &[u8]) -> Option<String> {
    let body: Value = serde_json::from_slice(body.get(..MAX_PART).unwrap_or(body)).ok()?;
    let body = body.get(0).unwrap_or(&body);
    Some(describe(body.get("error").or(body.get("detail")).unwrap_or(body)))
}

impl Reading {
    pub fn feed(&mut self, mut bytes: &[u8]) {
        if self.is_json.is_none() {
            bytes = bytes.trim_ascii_start();
            self.is_json = bytes.first().map(|byte| b"{[".contains(byte));
        }
        if self.is_json == Some(true) {
            return self.extend(bytes);
        }
        while let Some(end) = memchr::memchr2(b'\r', b'\n', bytes) {
            let ends_crlf = self.after_cr && end == 0 && bytes[0] == b'\n';
            if !ends_crlf {
                self.extend(&bytes[..end]);
                self.end_line();
            }
            (self.after_cr, bytes) = (bytes[end] == b'\r', &bytes[end + 1..]);
        }
        self.after_cr &= bytes.is_empty();
        self.extend(bytes);
    }

    fn extend(&mut self, bytes: &[u8]) {
        if self.skipping || self.data.len() + self.line.len() + bytes.len() > MAX_EVENT {
            self.skipping = true;
            self.lost_event = true;
            self.line = Vec::new();
            self.data = Vec::new();
        } else {
            self.line.extend_from_slice(bytes);
        }
    }

    fn end_line(&mut self) {
        let line = std::mem::take(&mut self.line);
        match line.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&line).strip_prefix(b"data:") {
            _ if std::mem::take(&mut self.skipping) => {}
            Some(data) => self.data.extend([data, b"\n"].concat()),
            None if line.is_empty() => {
                let data = std::mem::take(&mut self.data);
                match data.trim_ascii() {
                    b"" => {}
                    b"[DONE]" => self.done = true,
                    json => self.event(json, false),
                }
            }
            None => {}
        }
    }

    /// The body has ended.
    pub fn finish(&mut self) {
        if self.is_json != Some(true) {
            return self.feed(b"\n\n");
        }
        let body = std::mem::take(&mut self.line);
        // Gemini streams a list unless it is asked for events.
        match serde_json::from_slice::<Vec<&RawValue>>(&body) {
            Ok(items) => {
                for item in items {
                    self.event(item.get().as_bytes(), false);
                }
            }
            Err(_) => self.event(&body, true),
        }
        self.done = true;
    }

    pub fn is_done(&self) -> bool {
        self.done
    }

    /// `is_whole` says that the provider ended the response itself.
    pub fn state(&self, is_whole: bool) -> State {
        let is_response = self.exchange.is_response();
        let is_over = self.done || self.stopped;
        if (is_over || is_whole) && self.has_final_usage {
            State::Finished
        } else if self.error.is_some() {
            if is_response { State::Cut } else { State::Refused }
        } else if is_over || is_whole && (self.lost_event || !is_response) {
            State::Unread
        } else {
            State::Cut
        }
    }

    fn event(&mut self, json: &[u8], is_last: bool) {
        let Ok(event) = serde_json::from_slice::<Event>(json) else {
            self.lost_event = true;
            return;
        };
        let inner =
            event.message.or(event.response).and_then(|it| serde_json::from_str(it.get()).ok());
        match event.kind.as_deref() {
            Some("message_start" | "response.created" | "response.in_progress") => {
                if let Some(inner) = &inner {
                    self.take(inner, false);
                }
            }
            Some("message_delta") => self.take(&event, true),
            Some("message_stop") => self.done = true,
            Some("response.completed" | "response.incomplete" | "response.failed") => {
                if let Some(inner) = &inner {
                    self.take(inner, true);
                }
                self.done = true;
            }
            Some("error") => {
                self.error = small(event.error.or(event.message)).as_ref().map(describe)
            }
            // Chat completions and Gemini have no type, and some services wrap Gemini's events.
            None => self.take(inner.as_ref().unwrap_or(&event), true),
            Some(_) if is_last => self.take(&event, true),
            Some(_) => {}
        }
    }

    fn take(&mut self, event: &Event, is_final: bool) {
        let name = |text: &Option<String>| {
            text.as_deref().filter(|it| !it.is_empty()).map(|it| text::clip(it, 200))
        };
        let exchange = &mut self.exchange;
        exchange.id = exchange.id.take().or(name(&event.id));
        exchange.model = name(&self.announced).or(name(&event.model)).or(exchange.model.take());
        self.error = self.error.take().or(small(event.error).as_ref().map(describe));
        self.stopped |= event.prompt_feedback.is_some()
            || event.candidates.is_some_and(|it| it.get().contains("\"finishReason\""));
        let Some(usage) = small(event.usage.or(event.usage_metadata)) else { return };
        // Servers that do not count say zero.
        let total = tokens(&usage, exchange.tokens.unwrap_or_default()).filter(|it| !it.is_zero());
        let Some(total) = total else { return };
        exchange.tokens = Some(total);
        if let Some(iterations) = usage["iterations"].as_array() {
            let is_left_out =
                |it: &&Value| it["type"] == "compaction" || it["type"] == "advisor_message";
            let part = |it: &Value| {
                Some((
                    it["model"].as_str().map(|it| text::clip(it, 200)),
                    tokens(it, Tokens::default())?,
                ))
            };
            exchange.beside = iterations.iter().filter(is_left_out).filter_map(part).collect();
        }
        self.has_final_usage |= is_final && (event.usage.is_some() || self.stopped);
        let terms = &mut exchange.terms;
        let long_write =
            usage.pointer("/cache_creation/ephemeral_1h_input_tokens").and_then(Value::as_u64);
        terms.long_cache_write = long_write.unwrap_or(terms.long_cache_write);
        terms.searches =
            usage["server_tool_use"]["web_search_requests"].as_u64().unwrap_or(terms.searches);
        let tiers =
            [usage["speed"].as_str(), usage["service_tier"].as_str(), event.tier.as_deref()];
        let tier =
            tiers.into_iter().flatten().find(|tier| ["fast", "priority", "flex"].contains(tier));
        terms.tier = tier.map(Into::into).or(terms.tier.take());
    }
}

/// The counts in any protocol's usage. Anthropic leaves out those that are as they were `before`.
fn tokens(usage: &Value, before: Tokens) -> Option<Tokens> {
    let at = |pointers: &[&str]| pointers.iter().find_map(|it| usage.pointer(it)?.as_u64());
    let count = |pointer: &str| at(&[pointer]).unwrap_or(0);
    let inclusive = |prompt: u64, cache_read: u64, cache_write: u64, output, reasoning| {
        let input = prompt.saturating_sub(cache_read).saturating_sub(cache_write);
        Some(Tokens { input, cache_read, cache_write, output, reasoning })
    };
    if let Some(prompt) = at(&["/promptTokenCount"]) {
        let (prompt, thoughts) = (
            prompt.saturating_add(count("/toolUsePromptTokenCount")),
            count("/thoughtsTokenCount"),
        );
        inclusive(
            prompt,
            count("/cachedContentTokenCount"),
            0,
            count("/candidatesTokenCount").saturating_add(thoughts),
            thoughts,
        )
    } else if let Some(prompt) = at(&["/prompt_tokens"])
        && usage.get("input_tokens").is_none()
    {
        let read = at(&[
            "/prompt_tokens_details/cached_tokens",
            "/prompt_cache_hit_tokens",
            "/cached_tokens",
        ]);
        let write =
            at(&["/prompt_tokens_details/cache_write_tokens", "/cache_creation_input_tokens"]);
        let reasoning = count("/completion_tokens_details/reasoning_tokens");
        inclusive(
            prompt,
            read.unwrap_or(0),
            write.unwrap_or(0),
            at(&["/completion_tokens"])?,
            reasoning,
        )
    } else if usage["input_tokens_details"].is_object() {
        let (read, write) = (
            count("/input_tokens_details/cached_tokens"),
            count("/input_tokens_details/cache_write_tokens"),
        );
        inclusive(
            at(&["/input_tokens"])?,
            read,
            write,
            at(&["/output_tokens"])?,
            count("/output_tokens_details/reasoning_tokens"),
        )
    } else {
        let raised = |pointer, before| at(&[pointer]).filter(|&count| count > 0).unwrap_or(before);
        let reasoning = at(&[
            "/output_tokens_details/thinking_tokens",
            "/output_tokens_details/reasoning_tokens",
        ]);
        at(&["/input_tokens", "/output_tokens"]).map(|_| Tokens {
            input: raised("/input_tokens", before.input),
            cache_read: raised("/cache_read_input_tokens", before.cache_read),
            cache_write: raised("/cache_creation_input_tokens", before.cache_write),
            output: at(&["/output_tokens"]).unwrap_or(before.output),
            reasoning: reasoning.unwrap_or(before.reasoning),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blanks_before_a_body_mean_nothing_however_they_are_cut() {
        let body = b"\x0c\n{\"usage\":{\"input_tokens\":3,\"output_tokens\":4}}";
        for size in [1, body.len()] {
            let mut reading = Reading::default();
            body.chunks(size).for_each(|chunk| reading.feed(chunk));
            reading.finish();
            assert_eq!(reading.exchange.tokens.map(Tokens::total), Some(7));
        }
    }
}
