//! The one list of MCP tools, from which both the servers and the manual's table are made.

use serde_json::{Map, Value, json};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Set {
    /// One session's context, contract and evidence
    Agent,
    /// Starting, awaiting, cancelling and inspecting runs
    Operator,
}

pub struct Tool {
    pub name: &'static str,
    pub set: Set,
    pub method: &'static str,
    pub about: &'static str,
    /// Names, of which those that end in `?` may be left out.
    params: &'static str,
}

const fn tool(
    name: &'static str,
    set: Set,
    method: &'static str,
    params: &'static str,
    about: &'static str,
) -> Tool {
    Tool { name, set, method, about, params }
}

use Set::{Agent, Operator};

#[rustfmt::skip]
pub const TOOLS: &[Tool] = &[
    tool("stockade_context_get", Agent, "context.get", "namespace key", "Read one entry of this session's context; null if there is none."),
    tool("stockade_context_set", Agent, "context.set", "namespace key value", "Store a JSON value for the orchestrator, or for a later run."),
    tool("stockade_context_delete", Agent, "context.delete", "namespace key", "Delete one entry, and say whether it existed."),
    tool("stockade_context_list", Agent, "context.list", "namespace?", "List the entries, with their values."),
    tool("stockade_contract_check", Agent, "contract.check", "path", "Say whether a path may be read and written here, and by which rule."),
    tool("stockade_evidence_get", Agent, "run.get", "run?", "This run's usage and refusals so far, or an earlier run's with its receipt."),
    tool("stockade_evidence_list", Agent, "events.list", "position? limit?", "A page of the messages, tool calls and refusals of this session's runs."),
    tool(
        "stockade_run_start", Operator, "run.launch",
        "command session? workspace? policy? contract? env? stdin? timeout? max_tokens? unattended? labels?",
        "Start a confined run, in a new session or the named one. It takes every option of a run.",
    ),
    tool("stockade_run_wait", Operator, "run.wait", "session run? timeout_seconds?", "Wait for a run's receipt."),
    tool("stockade_run_cancel", Operator, "run.cancel", "session run?", "End a run, and return its receipt."),
    tool("stockade_run_get", Operator, "run.get", "session run?", "A run's usage and refusals so far, and its receipt if it has ended."),
    tool("stockade_events_list", Operator, "events.list", "session position? limit?", "A page of a session's events, the agent's answers among them."),
    tool("stockade_session_list", Operator, "session.list", "", "List the sessions, latest first."),
];

fn schema_of(param: &str) -> Value {
    let (kind, about) = match param {
        "value" => return json!({"description": "Any JSON value"}),
        "command" => {
            return json!({"type": "array", "items": {"type": "string"}, "description": "The program and its arguments"});
        }
        "contract" => ("object", "A write contract: execution_root, allowed_prefixes and so on"),
        "env" | "labels" => ("object", "Names and their values"),
        "limit" | "max_tokens" => ("integer", "At most this many"),
        "path" => ("string", "Absolute, or relative to the workspace"),
        "policy" => ("string", "workspace, read-only, docs or ci"),
        "position" => ("integer", "The next_position of the page before"),
        "run" => ("integer", "Counted from 1; the default is the latest"),
        "timeout" => ("string", "Such as 90s or 10m"),
        "timeout_seconds" => ("number", "Give up waiting after this long; the run goes on"),
        "unattended" => ("boolean", "Turn the CLI's permission prompts off"),
        _ => return json!({"type": "string"}),
    };
    json!({"type": kind, "description": about})
}

impl Tool {
    pub fn schema(&self) -> Map<String, Value> {
        let params = self.params.split_whitespace();
        let properties =
            params.clone().map(|it| it.trim_end_matches('?')).map(|it| (it, schema_of(it)));
        let required = params.filter(|it| !it.ends_with('?'));
        [
            ("type", "object".into()),
            ("properties", properties.collect()),
            ("required", required.collect()),
        ]
        .into_iter()
        .map(|(name, value): (&str, Value)| (name.to_owned(), value))
        .collect()
    }
}

impl Set {
    pub fn tools(self) -> impl Iterator<Item = &'static Tool> {
        TOOLS.iter().filter(move |tool| tool.set == self)
    }

    /// In Markdown.
    pub fn table(self) -> Vec<String> {
        let row = |tool: &Tool| format!("| `{}` | {} | {} |", tool.name, tool.params, tool.about);
        ["| Tool | Parameters | Does |".into(), "|---|---|---|".into()]
            .into_iter()
            .chain(self.tools().map(row))
            .collect()
    }
}
