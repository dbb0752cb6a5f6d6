//! A reply in the form of Anthropic's Messages API.

use serde_json::{Value, json};

use super::Reply;

/// The whole message, and the events that stream it.
pub fn render(reply: &Reply) -> (Value, Vec<Value>) {
    let Reply { id, model, tokens, step } = reply;
    let shell = step.shell.as_ref().map(|command| ("Bash", json!({"command": command})));
    let call = shell.or(step.tool.as_deref().map(|name| (name, step.input.clone())));
    // A call comes after some text, so that its response has two blocks, as real ones often do.
    let preface = step.text.as_deref().unwrap_or("Calling a tool.");
    let text = if call.is_some() { preface } else { step.final_text() };
    let stop_reason = if call.is_some() { "tool_use" } else { "end_turn" };
    let mut blocks = vec![json!({"type": "text", "text": text})];
    blocks.extend(call.map(|(name, input)| json!({"type": "tool_use", "id": format!("toolu_{id}"), "name": name, "input": input})));

    let message = |content: &[Value], stop_reason: Option<&str>, output: u64| {
        json!({
            "id": format!("msg_{id}"), "type": "message", "role": "assistant", "model": model,
            "content": content, "stop_reason": stop_reason, "stop_sequence": null,
            "usage": {
                "input_tokens": tokens.input, "output_tokens": output,
                "cache_read_input_tokens": tokens.cache_read,
                "cache_creation_input_tokens": tokens.cache_write,
            },
        })
    };
    // The true output count comes only at the end of the stream.
    let mut events = vec![json!({"type": "message_start", "message": message(&[], None, 1)})];
    for (index, block) in blocks.iter().enumerate() {
        let mut opening = block.clone();
        let delta = if block["type"] == "text" {
            json!({"type": "text_delta", "text": std::mem::replace(&mut opening["text"], json!(""))})
        } else {
            let input = std::mem::replace(&mut opening["input"], json!({}));
            json!({"type": "input_json_delta", "partial_json": input.to_string()})
        };
        events
            .push(json!({"type": "content_block_start", "index": index, "content_block": opening}));
        events.push(json!({"type": "content_block_delta", "index": index, "delta": delta}));
        events.push(json!({"type": "content_block_stop", "index": index}));
    }
    let delta = json!({"stop_reason": stop_reason, "stop_sequence": null});
    events.push(
        json!({"type": "message_delta", "delta": delta, "usage": {"output_tokens": tokens.output}}),
    );
    events.push(json!({"type": "message_stop"}));
    (message(&blocks, Some(stop_reason), tokens.output), events)
}
