//! A reply in the form of Anthropic's Messages API.

use serde_json::{Value, json};

use super::Reply;
use super::script::Step;
use crate::receipt::usage::Tokens;

/// What each call uses that the counts at the top of a response leave out.
pub const BESIDE: Tokens =
    Tokens { input: 5000, cache_read: 3000, cache_write: 0, output: 700, reasoning: 0 };

/// The type and the model of each of those calls.
pub fn calls_beside(step: &Step) -> Vec<(&'static str, Option<&str>)> {
    let mut calls = Vec::new();
    if step.compacts {
        calls.push(("compaction", None));
    }
    calls.extend(step.declined_by.as_deref().map(|model| ("message", Some(model))));
    calls.extend(step.advisor.as_deref().map(|model| ("advisor_message", Some(model))));
    calls
}

fn usage(tokens: Tokens) -> Value {
    json!({
        "input_tokens": tokens.input, "output_tokens": tokens.output,
        "cache_read_input_tokens": tokens.cache_read,
        "cache_creation_input_tokens": tokens.cache_write,
    })
}

fn final_usage(Reply { model, tokens, step, .. }: &Reply) -> Value {
    let iteration = |(kind, model): (&str, Option<&str>), tokens| {
        let mut iteration = usage(tokens);
        iteration["type"] = json!(kind);
        if let Some(model) = model {
            iteration["model"] = json!(model);
        }
        iteration
    };
    let mut iterations: Vec<_> =
        calls_beside(step).into_iter().map(|call| iteration(call, BESIDE)).collect();
    let mut usage = usage(*tokens);
    if !iterations.is_empty() {
        let kind = if step.declined_by.is_some() { "fallback_message" } else { "message" };
        iterations.push(iteration((kind, Some(model)), *tokens));
        usage["iterations"] = iterations.into();
    }
    usage
}

/// The whole message, and the events that stream it.
pub fn render(reply: &Reply) -> (Value, Vec<Value>) {
    let Reply { id, model, tokens, step } = reply;
    let shell = step.shell.as_ref().map(|command| ("Bash", json!({"command": command})));
    let call = shell.or(step.tool.as_deref().map(|name| (name, step.input.clone())));
    // A call comes after some text, so that its response has two blocks, as real ones often do.
    let preface = step.text.as_deref().unwrap_or("Calling a tool.");
    let text = if call.is_some() { preface } else { step.final_text() };
    let stop_reason = if call.is_some() { "tool_use" } else { "end_turn" };
    let (mut blocks, mut first_model, mut first_tokens) = (Vec::new(), model, *tokens);
    if let Some(declining) = &step.declined_by {
        let trigger = json!({"type": "refusal", "category": "cyber"});
        blocks.push(json!({"type": "text", "text": "Let me see. "}));
        blocks.push(json!({"type": "fallback", "from": {"model": declining}, "to": {"model": model}, "trigger": trigger}));
        (first_model, first_tokens) = (declining, BESIDE);
    }
    blocks.push(json!({"type": "text", "text": text}));
    blocks.extend(call.map(|(name, input)| json!({"type": "tool_use", "id": format!("toolu_{id}"), "name": name, "input": input})));

    let message = |model: &str, content: &[Value], stop_reason: Option<&str>, usage: Value| {
        json!({
            "id": format!("msg_{id}"), "type": "message", "role": "assistant", "model": model,
            "content": content, "stop_reason": stop_reason, "stop_sequence": null, "usage": usage,
        })
    };
    // The true output count comes only at the end of the stream.
    let start = message(first_model, &[], None, usage(Tokens { output: 1, ..first_tokens }));
    let mut events = vec![json!({"type": "message_start", "message": start})];
    for (index, block) in blocks.iter().enumerate() {
        let mut opening = block.clone();
        let mut delta = None;
        if block["type"] == "text" {
            delta = Some(
                json!({"type": "text_delta", "text": std::mem::replace(&mut opening["text"], json!(""))}),
            );
        } else if block["type"] == "tool_use" {
            let input = std::mem::replace(&mut opening["input"], json!({}));
            delta = Some(json!({"type": "input_json_delta", "partial_json": input.to_string()}));
        }
        events
            .push(json!({"type": "content_block_start", "index": index, "content_block": opening}));
        if let Some(delta) = delta {
            events.push(json!({"type": "content_block_delta", "index": index, "delta": delta}));
        }
        events.push(json!({"type": "content_block_stop", "index": index}));
    }
    let delta = json!({"stop_reason": stop_reason, "stop_sequence": null});
    let whole = final_usage(reply);
    let has_more = whole.get("iterations").is_some();
    let last = if has_more { whole.clone() } else { json!({"output_tokens": tokens.output}) };
    events.push(json!({"type": "message_delta", "delta": delta, "usage": last}));
    events.push(json!({"type": "message_stop"}));
    (message(model, &blocks, Some(stop_reason), whole), events)
}
