//! A reply in the form of Gemini's `generateContent`.

use serde_json::{Value, json};

use super::Reply;

/// The whole response, and the chunks that stream it.
pub fn render(reply: &Reply, tools: &[&Value]) -> (Value, Vec<Value>) {
    let Reply { id, model, tokens, step } = reply;
    let part = match step.call(tools) {
        None => json!({"text": step.final_text()}),
        Some((name, args)) => json!({"functionCall": {"name": name, "args": args}}),
    };
    let open = |part: &Value| json!({"responseId": id, "modelVersion": model, "candidates": [{"index": 0, "content": {"role": "model", "parts": [part]}}]});
    let closed = |part: &Value| {
        let mut response = open(part);
        response["candidates"][0]["finishReason"] = json!("STOP");
        // Here the prompt includes the cached tokens, and the candidates exclude the thoughts.
        response["usageMetadata"] = json!({
            "promptTokenCount": tokens.input + tokens.cache_read,
            "cachedContentTokenCount": tokens.cache_read,
            "candidatesTokenCount": tokens.output - tokens.reasoning,
            "thoughtsTokenCount": tokens.reasoning, "totalTokenCount": tokens.total(),
        });
        response
    };
    (closed(&part), vec![open(&part), closed(&json!({"text": ""}))])
}
