//! Scripts. A prompt names one as `SCRIPT: [steps]` or `RUN: command`, and the number of tool
//! results since that prompt picks the step, so resumes and sub-agents need no state here.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::receipt::usage::Tokens;

/// What the CLIs call their shell tools, in lower case.
const SHELLS: &[&str] = &["bash", "run_shell_command", "shell", "terminal", "exec", "execute"];

/// One response. With no action it is the final text.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Step {
    /// With a call, what Anthropic's API says before it.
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
    /// The counts to state, in place of made-up ones.
    pub tokens: Option<Tokens>,
    /// In the Responses API, fail with status 200 and this code, as `http_error` does.
    pub failed: Option<String>,
    /// In Anthropic's API, this model begins the response and refuses after its first block.
    pub declined_by: Option<String>,
    /// In Anthropic's API, this model is asked for advice within the response.
    pub advisor: Option<String>,
    /// In Anthropic's API, the provider compacts the conversation within the response.
    pub compacts: bool,
    /// In chat completions, leave the reasoning out of the completion's count, as xAI does.
    pub reasoning_apart: bool,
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

    /// The tool to call and its input, for a CLI that describes its tools with JSON Schemas.
    pub fn call<'a>(&'a self, tools: &[&'a Value]) -> Option<(&'a str, Value)> {
        let Some(command) = &self.shell else {
            return Some((self.tool.as_deref()?, self.input.clone()));
        };
        let named = |shell: &&str| {
            let is_it = |name: &str| name.eq_ignore_ascii_case(shell);
            tools.iter().find(|tool| tool["name"].as_str().is_some_and(is_it))
        };
        let tool = SHELLS.iter().find_map(named)?;
        let schema = tool.get("parametersJsonSchema").unwrap_or(&tool["parameters"]);
        let mut input = json!({});
        for name in list(&schema["required"]).iter().filter_map(Value::as_str) {
            let property = &schema["properties"][name];
            input[name] = match (property["enum"].get(0), property["type"].as_str()) {
                (Some(first), _) => first.clone(),
                (_, Some("boolean")) => json!(false),
                (_, Some("integer" | "number")) => json!(60),
                _ => json!("scripted"),
            };
        }
        input["command"] = json!(command);
        Some((tool["name"].as_str()?, input))
    }
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn directive(text: &str) -> Option<Vec<Step>> {
    // opencode quotes a prompt that has spaces.
    let quoted = text.trim().strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    let text = quoted.map_or_else(|| text.to_owned(), |inner| inner.replace("\\\"", "\""));
    if let Some((_, json)) = text.split_once("SCRIPT: ") {
        return serde_json::Deserializer::from_str(json).into_iter().next()?.ok();
    }
    let command = text.split_once("RUN: ")?.1.lines().next()?;
    Some(vec![Step { shell: Some(command.to_owned()), ..Step::default() }])
}

/// The step that answers `request`, and a key that is the same for each attempt at it.
pub fn current(request: &Value, default: &[Step]) -> (Step, String) {
    let (mut steps, mut done) = (default.to_vec(), 0);
    for item in ["messages", "input", "contents"].into_iter().flat_map(|key| list(&request[key])) {
        done += usize::from(item["role"] == "tool");
        done += usize::from(item["type"].as_str().is_some_and(|kind| kind.ends_with("_output")));
        if item["role"] != "user" && item["type"] != "agent_message" {
            continue;
        }
        let content = item.get("parts").unwrap_or(&item["content"]);
        for part in [content].into_iter().chain(list(content)) {
            // Codex hands a sub-agent its task in the third of these.
            let text = [part, &part["text"], &part["encrypted_content"]]
                .into_iter()
                .find_map(Value::as_str);
            if part["type"] == "tool_result" || part.get("functionResponse").is_some() {
                done += 1;
            } else if let Some(named) = text.and_then(directive) {
                (steps, done) = (named, 0);
            }
        }
    }
    (steps.get(done).cloned().unwrap_or_default(), format!("{done} {steps:?}"))
}

/// The tools that the request offers. A request with none is one of the CLI's side calls.
pub fn tools(request: &Value) -> Vec<&Value> {
    let entries = ["tools", "functionDeclarations"].into_iter().flat_map(|key| list(&request[key]));
    let own = entries.map(|tool| tool.get("function").unwrap_or(tool));
    let nested = list(&request["tools"]).iter().chain(list(&request["input"])).flat_map(tools);
    own.filter(|tool| tool["name"].is_string()).chain(nested).collect()
}
