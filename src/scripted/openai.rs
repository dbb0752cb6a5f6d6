//! A reply in the form of OpenAI's Responses API.

use serde_json::{Value, json};

use super::Reply;

/// The whole response, and the events that stream it.
pub fn render(reply: &Reply, tools: &[&Value]) -> (Value, Vec<Value>) {
    let Reply { id, model, tokens, .. } = reply;
    let mut item = item(reply, tools);
    item["status"] = json!("completed");
    // Here the input count includes the cached tokens.
    let input = tokens.input + tokens.cache_read + tokens.cache_write;
    let usage = json!({
        "input_tokens": input, "output_tokens": tokens.output, "total_tokens": tokens.total(),
        "input_tokens_details": {"cached_tokens": tokens.cache_read, "cache_write_tokens": tokens.cache_write},
        "output_tokens_details": {"reasoning_tokens": tokens.reasoning},
    });
    let response = |status: &str, output: Value, usage: Value| json!({"id": format!("resp_{id}"), "object": "response", "model": model, "status": status, "output": output, "usage": usage});
    let completed = response("completed", json!([item]), usage);
    let events = vec![
        json!({"type": "response.created", "response": response("in_progress", json!([]), Value::Null)}),
        json!({"type": "response.output_item.added", "output_index": 0, "item": item}),
        json!({"type": "response.output_item.done", "output_index": 0, "item": item}),
        json!({"type": "response.completed", "response": completed}),
    ];
    (completed, events)
}

/// The events of a request that is turned down with status 200.
pub fn failed(code: &str, model: &str) -> Vec<Value> {
    let response = |status: &str, error: Value| json!({"id": "resp_failed", "object": "response", "model": model, "status": status, "error": error, "usage": null});
    let error =
        json!({"code": code, "message": format!("scripted {code}. Please try again in 1ms.")});
    vec![
        json!({"type": "response.created", "response": response("in_progress", Value::Null)}),
        json!({"type": "response.failed", "response": response("failed", error)}),
    ]
}

/// The answer of `responses/compact`, which names no model.
pub fn compaction(reply: &Reply) -> Value {
    let (response, _) = render(reply, &[]);
    let output = json!([{"type": "compaction", "encrypted_content": "scripted"}]);
    json!({"id": response["id"], "object": "response.compaction", "output": output, "usage": response["usage"]})
}

fn item(Reply { id, step, .. }: &Reply, tools: &[&Value]) -> Value {
    let shell = step.shell.as_ref().map(|command| {
        let arguments = json!({"cmd": command});
        match tools.iter().any(|tool| tool["name"] == "exec_command") {
            true => ("exec_command", arguments),
            // For its own models, Codex offers one tool that runs JavaScript.
            false => ("exec", json!(format!("text(await tools.exec_command({arguments}))"))),
        }
    });
    let mut item = match shell.or(step.tool.as_deref().map(|name| (name, step.input.clone()))) {
        None => {
            let content =
                json!([{"type": "output_text", "text": step.final_text(), "annotations": []}]);
            return json!({"type": "message", "id": format!("msg_{id}"), "role": "assistant", "content": content});
        }
        Some((name, Value::String(input))) => {
            json!({"type": "custom_tool_call", "id": format!("ctc_{id}"), "name": name, "input": input})
        }
        Some((name, input)) => {
            json!({"type": "function_call", "id": format!("fc_{id}"), "name": name, "arguments": input.to_string()})
        }
    };
    item["call_id"] = json!(format!("call_{id}"));
    if let Some(namespace) = &step.namespace {
        item["namespace"] = json!(namespace);
    }
    item
}
