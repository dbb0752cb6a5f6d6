//! Transcript lines in the two native formats, and stand-in agents that write them.

use serde_json::{Value, json};

use super::Fixture;

pub fn lines(records: &[Value]) -> String {
    records.iter().map(|record| format!("{record}\n")).collect()
}

/// `record` with more fields.
pub fn with(mut record: Value, more: Value) -> Value {
    record.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    record
}

pub mod claude {
    use super::*;

    pub fn prompt(text: &str) -> Value {
        json!({"type": "user", "message": {"role": "user", "content": text}})
    }

    pub fn block(id: &str, model: &str, input: u64, output: u64, block: Value) -> Value {
        let stop_reason = if block["type"] == "tool_use" { "tool_use" } else { "end_turn" };
        let usage = json!({"input_tokens": input, "output_tokens": output});
        let message = json!({"id": id, "model": model, "content": [block], "stop_reason": stop_reason, "usage": usage});
        json!({"type": "assistant", "message": message})
    }

    pub fn answer(id: &str, input: u64, output: u64) -> Value {
        block(id, "model-a", input, output, json!({"type": "text", "text": "an answer"}))
    }

    pub fn call(id: &str, tool_id: &str, input: u64, output: u64) -> Value {
        block(
            id,
            "model-a",
            input,
            output,
            json!({"type": "tool_use", "id": tool_id, "name": "Bash", "input": {}}),
        )
    }

    pub fn api_error(status: u16) -> Value {
        let record = block("e", "<synthetic>", 0, 0, json!({"type": "text", "text": "API Error"}));
        with(record, json!({"isApiErrorMessage": true, "apiErrorStatus": status}))
    }

    /// Installs a `claude` whose script has `$id`, its transcript `$T`, and `$ARGS`.
    pub fn stand_in(fixture: &Fixture, body: &str) {
        let start = r#"ARGS=("$@")
            while [ $# -gt 0 ]; do case $1 in --session-id | --resume) id=$2 ;; esac; shift; done
            P=$HOME/.claude/projects/p; T=$P/$id.jsonl; mkdir -p "$P""#;
        fixture.script("bin/claude", &format!("{start}\n{body}"));
    }
}

pub mod codex {
    use super::*;

    pub const ID: &str = "01a2ac96-d09d-79b0-961a-028d40e77e48";

    pub fn row(kind: &str, payload: Value) -> Value {
        json!({"type": kind, "payload": payload})
    }

    pub fn start(id: &str, more: Value) -> Vec<Value> {
        vec![
            row("session_meta", with(json!({"id": id}), more)),
            row("event_msg", json!({"type": "task_started"})),
            row("turn_context", json!({"model": "configured-model"})),
        ]
    }

    pub fn usage(id: &str, input: u64) -> Value {
        row(
            "token_usage_record",
            json!({"response_id": id, "usage": {"input_tokens": input, "output_tokens": 0}}),
        )
    }

    pub fn totals(total: u64, last: u64) -> Value {
        let usage = |input| json!({"input_tokens": input, "output_tokens": 0});
        let info = json!({"total_token_usage": usage(total), "last_token_usage": usage(last)});
        row("event_msg", json!({"type": "token_count", "info": info}))
    }

    pub fn complete() -> Value {
        row("event_msg", json!({"type": "task_complete"}))
    }

    pub fn file(id: &str) -> String {
        format!(".codex/sessions/2026/01/02/rollout-2026-01-02T03-04-05-{id}.jsonl")
    }

    /// Installs a `codex` whose script has its rollout in `$T`.
    pub fn stand_in(fixture: &Fixture, body: &str) {
        fixture
            .script("bin/codex", &format!("T=$HOME/{}; mkdir -p \"${{T%/*}}\"\n{body}", file(ID)));
    }
}

/// A shell command that appends these records to `file`.
pub fn append(file: &str, records: &[Value]) -> String {
    format!("cat >>\"{file}\" <<'END'\n{}END\n", lines(records))
}
