//! Reads the id, served model, usage and error from a response in bounded memory: Anthropic
//! Messages, OpenAI Responses and chat completions, and Gemini, streamed or whole.

mod attempts;
mod counts;
mod grounding;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::gateway::meter::{Beside, Exchange, State};
use crate::gateway::prices::Terms;
use crate::text;
use crate::transcript::summary::UNKNOWN;
use attempts::Attempts;
use grounding::Grounding;

pub const MAX_EVENT: usize = 8 << 20;
/// A usage or an error is far smaller than this.
const MAX_PART: usize = 64 << 10;
/// Where an id or a model's name is cut.
const MAX_NAME: usize = 200;
/// What OpenAI's output calls the tools whose fees cannot be worked out from a response.
const PAID_TOOLS: [&str; 3] =
    ["image_generation_call", "code_interpreter_call", "file_search_call"];

/// The fields that matter, of any of the protocols' events.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Event<'a> {
    #[serde(rename = "type")]
    kind: Option<String>,
    object: Option<String>,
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
    delta: Option<&'a RawValue>,
    #[serde(rename = "stop_details")]
    stop_details: Option<&'a RawValue>,
    /// One part of a response, as it is streamed.
    #[serde(alias = "content_block")]
    item: Option<&'a RawValue>,
    /// Every part of a response.
    content: Option<&'a RawValue>,
    output: Option<&'a RawValue>,
    #[serde(rename = "tool_usage")]
    tool_usage: Option<&'a RawValue>,
    tools: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Part<'a> {
    #[serde(rename = "type")]
    kind: String,
    model: Option<String>,
    #[serde(borrow)]
    action: Option<&'a RawValue>,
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
    /// The model has put something out.
    has_output: bool,
    attempts: Attempts,
    grounding: Grounding,
    /// The usage has a part that was not understood, so more may have been used.
    has_unread_usage: bool,
}

fn small(json: Option<&RawValue>) -> Option<Value> {
    serde_json::from_str(json.filter(|it| it.get().len() <= MAX_PART)?.get()).ok()
}

fn parsed<'a, T: Deserialize<'a>>(json: Option<&'a RawValue>) -> Option<T> {
    serde_json::from_str(json?.get()).ok()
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
    /// Starts from what is known of the request.
    pub fn of(exchange: Exchange) -> Self {
        Self { exchange, ..Self::default() }
    }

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
            if self.has_unread_usage { State::Unread } else { State::Finished }
        } else if self.error.is_some() {
            // OpenAI turns a request down with status 200, in a response that has an id.
            let has_begun = self.has_output || self.lost_event || self.exchange.tokens.is_some();
            if is_response && has_begun { State::Cut } else { State::Refused }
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
        let inner: Option<Event> = parsed(event.message.or(event.response));
        match event.kind.as_deref() {
            Some(
                "message_start" | "response.created" | "response.queued" | "response.in_progress",
            ) => {
                if let Some(inner) = &inner {
                    self.take(inner, false);
                }
            }
            Some("message_delta") => self.take(&event, true),
            Some("message_stop") => self.done = true,
            Some(kind @ ("response.completed" | "response.incomplete" | "response.failed")) => {
                if let Some(inner) = &inner {
                    self.take(inner, true);
                }
                if kind == "response.failed" {
                    self.error.get_or_insert("the response failed".into());
                }
                self.done = true;
            }
            Some("error") => {
                self.error = small(event.error.or(event.message)).as_ref().map(describe)
            }
            Some("content_block_start" | "response.output_item.done") => self.part(event.item),
            // Chat completions and Gemini have no type, and some services wrap Gemini's events.
            None => {
                self.take(inner.as_ref().unwrap_or(&event), true);
                self.has_output |= self.error.is_none();
            }
            Some(_) if is_last => self.take(&event, true),
            Some(_) => self.has_output |= event.item.is_some() || event.delta.is_some(),
        }
    }

    /// Takes in one block of Anthropic's content, or one item of OpenAI's output.
    fn part(&mut self, json: Option<&RawValue>) {
        self.has_output = true;
        let Some(part) = parsed::<Part>(json) else { return };
        let terms = &mut self.exchange.terms;
        match part.kind.as_str() {
            "fallback" => {
                self.attempts.hand_over(&small(json).unwrap_or_default(), &mut self.exchange)
            }
            // Opening a page, or looking through one, is free.
            "web_search_call"
                if parsed::<Part>(part.action).is_none_or(|it| it.kind == "search") =>
            {
                terms.searches += 1;
            }
            kind if PAID_TOOLS.contains(&kind) => terms.paid_tool = Some(part.kind),
            _ => {}
        }
    }

    fn take(&mut self, event: &Event, is_final: bool) {
        let name = |text: &Option<String>| {
            text.as_deref().filter(|it| !it.is_empty()).map(|it| text::clip(it, MAX_NAME))
        };
        // A stream's last event repeats the parts that it had. A compaction's are earlier ones.
        if !self.has_output && event.object.as_deref() != Some("response.compaction") {
            let parts: Option<Vec<&RawValue>> = parsed(event.content.or(event.output));
            for part in parts.into_iter().flatten() {
                self.part(Some(part));
            }
        }
        let exchange = &mut self.exchange;
        exchange.id = exchange.id.take().or(name(&event.id));
        exchange.model = name(&self.announced).or(name(&event.model)).or(exchange.model.take());
        counts::restate(&mut exchange.terms.tier, event.tier.as_deref());
        if let Some(candidates) = event.candidates {
            self.grounding.take(candidates, &mut exchange.terms);
        }
        self.error = self.error.take().or(small(event.error).as_ref().map(describe));
        self.stopped |= event.prompt_feedback.is_some()
            || event.candidates.is_some_and(|it| it.get().contains("\"finishReason\""));

        let Some(usage) = small(event.usage.or(event.usage_metadata)) else { return };
        let Some(total) = counts::tokens(&usage, exchange.tokens.unwrap_or_default()) else {
            return;
        };
        // Servers that do not count say zero. So does a response that is only a compaction.
        if total.is_zero() && usage["iterations"].get(0).is_none() {
            return;
        }
        exchange.tokens = Some(total);
        counts::note_terms(&usage, &mut exchange.terms);
        self.has_unread_usage = !self.attempts.itemise(&usage["iterations"], exchange);
        self.has_final_usage |= is_final && (event.usage.is_some() || self.stopped);
        if let Some(tool_usage) = small(event.tool_usage) {
            take_tool_usage(&tool_usage, event.tools, exchange);
        }
        let stop =
            small(event.stop_details).or_else(|| small(event.delta)?.get("stop_details").cloned());
        if let Some(stop) = stop
            && stop["type"] == "refusal"
            && total.output == 0
        {
            exchange.terms.billing = attempts::billing(&stop["category"]);
        }
    }
}

/// Takes in what OpenAI says of the tools that it ran, which the usage leaves out.
fn take_tool_usage(usage: &Value, tools: Option<&RawValue>, exchange: &mut Exchange) {
    let searches = usage["web_search"]["num_requests"].as_u64();
    exchange.terms.searches = searches.unwrap_or(exchange.terms.searches);
    let tokens = counts::tokens(&usage["image_gen"], Default::default()).unwrap_or_default();
    if tokens.is_zero() {
        return;
    }
    let tools = parsed::<Vec<Part>>(tools).unwrap_or_default();
    let model = tools.into_iter().find(|it| it.kind == "image_generation").and_then(|it| it.model);
    let model = Some(text::clip(model.as_deref().unwrap_or(UNKNOWN), MAX_NAME));
    let Terms { endpoint, at, .. } = exchange.terms.clone();
    let mut terms = Terms { endpoint, at, image_output: tokens.output, ..Terms::default() };
    counts::note_terms(&usage["image_gen"], &mut terms);
    exchange.terms.paid_tool.take_if(|tool| tool == "image_generation_call");
    exchange.beside = vec![Beside { model, tokens, terms }];
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::receipt::usage::Tokens;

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
