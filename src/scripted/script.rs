//! Scripts. A prompt names one as `SCRIPT: [steps]` or `RUN: command`, and the number of tool
//! results since that prompt picks the step, so resumes and sub-agents need no state here.

use serde::Deserialize;
use serde_json::Value;

/// One response. With no action it is the final text.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Step {
    pub text: Option<String>,
    /// Call the CLI's shell tool.
    pub shell: Option<String>,
    /// Call any tool, with `input`.
    pub tool: Option<String>,
    pub namespace: Option<String>,
    pub input: Value,
    /// Fail with this status: always, or for the first `times` attempts.
    pub http_error: Option<u16>,
    pub times: Option<u32>,
    pub model: Option<String>,
    pub delay_ms: u64,
    /// Break the stream off after its first block, once.
    pub cut: bool,
    /// Give the final text if the step comes up again, as it does after compaction.
    pub once: bool,
}

impl Step {
    pub fn final_text(&self) -> &str {
        self.text.as_deref().unwrap_or("done")
    }
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn directive(text: &str) -> Option<Vec<Step>> {
    if let Some((_, json)) = text.split_once("SCRIPT: ") {
        return serde_json::Deserializer::from_str(json).into_iter().next()?.ok();
    }
    let command = text.split_once("RUN: ")?.1.lines().next()?;
    Some(vec![Step { shell: Some(command.to_owned()), ..Step::default() }])
}

/// The step that answers `request`, and a key that is the same for each attempt at it.
pub fn current(request: &Value, default: &[Step]) -> (Step, String) {
    let (mut steps, mut done) = (default.to_vec(), 0);
    for item in list(&request["messages"]).iter().chain(list(&request["input"])) {
        done += usize::from(item["type"].as_str().is_some_and(|kind| kind.ends_with("_output")));
        if item["role"] != "user" && item["type"] != "agent_message" {
            continue;
        }
        for part in [&item["content"]].into_iter().chain(list(&item["content"])) {
            // Codex hands a sub-agent its task in the third of these.
            let text = [part, &part["text"], &part["encrypted_content"]]
                .into_iter()
                .find_map(Value::as_str);
            if part["type"] == "tool_result" {
                done += 1;
            } else if let Some(named) = text.and_then(directive) {
                (steps, done) = (named, 0);
            }
        }
    }
    (steps.get(done).cloned().unwrap_or_default(), format!("{done} {steps:?}"))
}

/// The tools that the request offers. A request with none is one of the CLI's side calls.
pub fn tool_names(request: &Value) -> Vec<&str> {
    let nested = list(&request["tools"]).iter().chain(list(&request["input"])).flat_map(tool_names);
    list(&request["tools"]).iter().filter_map(|tool| tool["name"].as_str()).chain(nested).collect()
}
