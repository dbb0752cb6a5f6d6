//! A reply in the form of OpenAI's chat completions.

use serde_json::{Value, json};

use super::Reply;

/// The whole completion, and the chunks that stream it.
pub fn render(reply: &Reply, tools: &[&Value]) -> (Value, Vec<Value>) {
    let Reply { id, model, tokens, step } = reply;
    let (message, finish) = match step.call(tools) {
        None => (json!({"role": "assistant", "content": step.final_text()}), "stop"),
        Some((name, input)) => {
            let function = json!({"name": name, "arguments": input.to_string()});
            let call = json!({"index": 0, "id": format!("call_{id}"), "type": "function", "function": function});
            (json!({"role": "assistant", "content": null, "tool_calls": [call]}), "tool_calls")
        }
    };
    let completion = tokens.output - if step.reasoning_apart { tokens.reasoning } else { 0 };
    let usage = json!({
        "prompt_tokens": tokens.input + tokens.cache_read, "completion_tokens": completion,
        "total_tokens": tokens.total(),
        "prompt_tokens_details": {"cached_tokens": tokens.cache_read},
        "completion_tokens_details": {"reasoning_tokens": tokens.reasoning},
    });
    let created = jiff::Timestamp::now().as_second();
    let frame = |object: &str, choices: Value, usage: &Value| json!({"id": format!("chatcmpl-{id}"), "object": object, "created": created, "model": model, "choices": choices, "usage": usage});
    let chunk = |choices, usage| frame("chat.completion.chunk", choices, usage);
    let events = vec![
        chunk(json!([{"index": 0, "delta": message, "finish_reason": null}]), &Value::Null),
        chunk(json!([{"index": 0, "delta": {}, "finish_reason": finish}]), &Value::Null),
        chunk(json!([]), &usage),
        json!("[DONE]"),
    ];
    let choices = json!([{"index": 0, "message": message, "finish_reason": finish}]);
    (frame("chat.completion", choices, &usage), events)
}
