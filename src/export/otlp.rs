//! One trace in OTLP's JSON encoding, with spans named by OpenTelemetry's GenAI conventions.
//! Those make prompts, arguments and results opt-in, and none are included.

use jiff::Timestamp;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::Run;
use super::conversation::{Call, CallPosition, Response};
use crate::receipt::EndingKind;
use crate::receipt::usage::Tokens;
use crate::text::{self, name_of};

const INTERNAL: u8 = 1;
const CLIENT: u8 = 3;
const ERROR: u8 = 2;

/// The start of a response's id or of a model's name, and the provider whose API that means.
const PROVIDERS: [(&str, &str); 6] = [
    ("msg_", "anthropic"),
    ("resp_", "openai"),
    ("chatcmpl", "openai"),
    ("claude", "anthropic"),
    ("gpt", "openai"),
    ("gemini", "gcp.gemini"),
];

#[derive(Default)]
struct Attributes(Vec<Value>);

impl Attributes {
    /// Leaves out what is null or empty.
    fn add(&mut self, key: &str, value: impl Into<Value>) -> &mut Self {
        let value = match value.into() {
            Value::String(text) if !text.is_empty() => json!({"stringValue": text}),
            Value::Bool(flag) => json!({"boolValue": flag}),
            Value::Number(number) => match number.as_u64() {
                Some(count) => json!({"intValue": count.min(i64::MAX as u64).to_string()}),
                None => json!({"doubleValue": number}),
            },
            _ => return self,
        };
        self.0.push(json!({"key": key, "value": value}));
        self
    }

    /// Here the input includes what was read from the cache and written to it.
    fn usage(&mut self, tokens: Option<Tokens>) -> &mut Self {
        self.add("gen_ai.usage.input_tokens", tokens.map(Tokens::prompt))
            .add("gen_ai.usage.output_tokens", tokens.map(|it| it.output))
            .add("gen_ai.usage.cache_read.input_tokens", tokens.map(|it| it.cache_read))
            .add("gen_ai.usage.cache_write.input_tokens", tokens.map(|it| it.cache_write))
            .add("gen_ai.usage.reasoning.output_tokens", tokens.map(|it| it.reasoning))
    }
}

struct Trace<'a> {
    run: &'a Run,
    /// As text, which takes a twentieth of the memory.
    spans: Vec<String>,
}

/// On one line, as a collector reads it from a file.
pub fn render(run: &Run) -> String {
    let mut trace = Trace { run, spans: Vec::new() };
    for (thread, steps) in run.threads.iter().map(|thread| &thread.steps).enumerate() {
        if thread == 0 {
            trace.root()
        } else {
            trace.sub_agent(thread)
        }
        for (step, it) in steps.iter().enumerate() {
            if let Some(response) = &it.response {
                let times = [it.asked_at.or(it.at), response.at];
                trace.chat(&format!("chat {thread} {step}"), thread, times, response, false);
            }
            for (call, it) in it.calls.iter().enumerate() {
                trace.tool(CallPosition { thread, step, call }, it);
            }
        }
    }
    for (index, call) in run.rest.side_calls.iter().enumerate() {
        let (id, model) = (call.id.clone().unwrap_or_default(), call.model.clone());
        let tokens = Some(call.usage.tokens);
        let response = Response { id, at: None, model, is_requested: false, tokens };
        // The gateway's record has no times.
        trace.chat(&format!("side call {index}"), 0, [Some(run.ended()); 2], &response, true);
    }
    let mut resource = Attributes::default();
    resource.add("service.name", "stockade").add("stockade.redacted", run.redacted);
    let scope = json!({"name": "stockade", "version": env!("CARGO_PKG_VERSION")});
    let (resource, spans) = (json!({"attributes": resource.0}), trace.spans.join(","));
    let scoped = format!(r#"{{"scope":{scope},"spans":[{spans}]}}"#);
    format!(r#"{{"resourceSpans":[{{"resource":{resource},"scopeSpans":[{scoped}]}}]}}"#) + "\n"
}

fn agent_key(thread: usize) -> String {
    format!("agent {thread}")
}

fn call_key(place: CallPosition) -> String {
    format!("call {} {} {}", place.thread, place.step, place.call)
}

fn provider(response: Option<&Response>) -> &'static str {
    let names = response.iter().flat_map(|it| [&it.id, &it.model]);
    let mut known = names.filter_map(|name| PROVIDERS.iter().find(|it| name.starts_with(it.0)));
    known.next().map_or("unknown", |it| it.1)
}

fn nanos(time: Timestamp) -> String {
    u64::try_from(time.as_nanosecond()).unwrap_or(u64::MAX).to_string()
}

impl Trace<'_> {
    /// The same for every export of the run, so that a backend can drop one that is sent twice.
    fn id(&self, key: &str, bytes: usize) -> String {
        let seed = format!("{} {} {key}", self.run.receipt.session, self.run.receipt.run);
        text::hex(&Sha256::digest(seed)[..bytes])
    }

    /// `keys` are the span's own and its parent's.
    fn span(
        &self,
        keys: (&str, Option<String>),
        [operation, subject]: [&str; 2],
        [start, end]: [Option<Timestamp>; 2],
        mut attributes: Attributes,
    ) -> Value {
        let start = start.or(end).unwrap_or(self.run.started());
        let end = end.unwrap_or(self.run.ended()).max(start);
        attributes
            .add("gen_ai.operation.name", operation)
            .add("gen_ai.conversation.id", self.run.receipt.last_native_session_id.as_deref());
        let mut span = json!({
            "traceId": self.id("trace", 16),
            "spanId": self.id(keys.0, 8),
            "name": format!("{operation} {subject}").trim_end(),
            "kind": if operation == "chat" { CLIENT } else { INTERNAL },
            "startTimeUnixNano": nanos(start),
            "endTimeUnixNano": nanos(end),
            "attributes": attributes.0,
        });
        if let Some(parent) = keys.1 {
            span["parentSpanId"] = self.id(&parent, 8).into();
        }
        span
    }

    fn root(&mut self) {
        let (run, receipt, mut attributes) = (self.run, &self.run.receipt, Attributes::default());
        let (harness, figures) = (receipt.harness.as_ref(), &receipt.figures);
        let (name, ending) = (harness.map_or("", |it| &it.name), name_of(&receipt.ending.kind));
        let failed = receipt.ending.kind != EndingKind::Completed;
        attributes
            .add("gen_ai.provider.name", provider(run.steps().find_map(|it| it.response.as_ref())))
            .add("gen_ai.agent.name", name)
            .add("gen_ai.agent.version", harness.and_then(|it| it.cli_version.as_deref()))
            .usage(figures.counts().map(|it| it.tokens))
            .add("error.type", failed.then_some(&*ending))
            .add("stockade.session", receipt.session.as_str())
            .add("stockade.run", receipt.run)
            .add("stockade.ending", &*ending)
            .add("stockade.usage.accuracy", figures.usage.map(|it| name_of(&it.accuracy)))
            .add("stockade.cost_usd", figures.cost_usd)
            .add("stockade.evidence", figures.evidence.as_ref().map(|it| name_of(&it.status)))
            .add("stockade.enforcement", name_of(&receipt.enforcement.mode))
            .add("stockade.changes", run.receipt.effects.changed_files())
            .add("stockade.denials", run.refused_calls())
            .add("stockade.notes", run.notes.join("\n"));
        for (key, value) in &receipt.labels {
            attributes.add(&format!("stockade.label.{key}"), value.as_str());
        }
        let unmatched = self.refusals((0..run.causes.len()).filter(|&at| run.causes[at].is_none()));
        let times = [Some(run.started()), Some(run.ended())];
        let mut span = self.span((&agent_key(0), None), ["invoke_agent", name], times, attributes);
        span["events"] = unmatched;
        if failed {
            span["status"] = json!({"code": ERROR, "message": receipt.ending.message.as_ref().unwrap_or(&ending)});
        }
        self.spans.push(span.to_string());
    }

    /// It states no usage, which would be counted again from its own spans and the root's.
    fn sub_agent(&mut self, index: usize) {
        let (thread, mut attributes) = (&self.run.threads[index], Attributes::default());
        let response = thread.steps.iter().find_map(|step| step.response.as_ref());
        attributes
            .add("gen_ai.provider.name", provider(response))
            .add("gen_ai.agent.name", "sub-agent")
            .add("stockade.inferred_from", thread.is_parent_inferred.then_some("prompt"));
        let times = thread.steps.iter().flat_map(|step| {
            let ends = step.calls.iter().map(|call| call.ended_at.or(Some(self.run.ended())));
            ends.chain([step.at, step.response.as_ref().and_then(|it| it.at)]).flatten()
        });
        let times = [times.clone().min(), times.max()];
        let parent = thread.parent.map_or(agent_key(0), call_key);
        let keys = (&*agent_key(index), Some(parent));
        let span = self.span(keys, ["invoke_agent", "sub-agent"], times, attributes);
        self.spans.push(span.to_string());
    }

    fn chat(
        &mut self,
        key: &str,
        thread: usize,
        times: [Option<Timestamp>; 2],
        response: &Response,
        is_side_call: bool,
    ) {
        let mut attributes = Attributes::default();
        let model =
            if response.is_requested { "gen_ai.request.model" } else { "gen_ai.response.model" };
        attributes
            .add("gen_ai.provider.name", provider(Some(response)))
            .add(model, &*response.model)
            .add("gen_ai.response.id", &*response.id)
            .usage(response.tokens)
            .add("stockade.side_call", is_side_call.then_some(true));
        let keys = (key, Some(agent_key(thread)));
        let span = self.span(keys, ["chat", &response.model], times, attributes);
        self.spans.push(span.to_string());
    }

    fn tool(&mut self, place: CallPosition, call: &Call) {
        let (mut attributes, failed) = (Attributes::default(), call.is_error == Some(true));
        attributes
            .add("gen_ai.tool.name", &*call.name)
            .add("gen_ai.tool.call.id", &*call.id)
            .add("error.type", failed.then_some("tool_error"))
            .add("stockade.unfinished", call.result.is_none().then_some(true));
        let refusals = self.refusals(call.refusals.iter().copied());
        let keys = (&*call_key(place), Some(agent_key(place.thread)));
        let mut span =
            self.span(keys, ["execute_tool", &call.name], [call.at, call.ended_at], attributes);
        span["events"] = refusals;
        if failed {
            span["status"] = json!({"code": ERROR});
        }
        self.spans.push(span.to_string());
    }

    fn refusals(&self, positions: impl Iterator<Item = usize>) -> Value {
        let event = |at: usize| {
            let (denial, mut attributes) = (&self.run.denials()[at], Attributes::default());
            attributes
                .add("stockade.operation", name_of(&denial.operation))
                .add("stockade.target", denial.target.to_string_lossy())
                .add("stockade.count", denial.count)
                .add("stockade.inferred_from", self.run.causes[at].map(|cause| cause.basis()));
            let time = denial.first_at.as_deref().and_then(super::conversation::time);
            let time = nanos(time.unwrap_or(self.run.ended()));
            json!({"name": "stockade.denial", "timeUnixNano": time, "attributes": attributes.0})
        };
        positions.map(event).collect()
    }
}
