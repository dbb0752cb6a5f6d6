//! An event as a person reads it: a time, a label and a few lines of text.

use serde_json::Value;

use crate::cli::output::{self, Colour};
use crate::cli::summary;
use crate::error::Result;
use crate::receipt::EndingKind;
use crate::redact::Redactor;
use crate::text;
use crate::transcript::event::{Event, LoggedEvent};

const WIDTH: usize = 200;
/// How many lines are shown of what the model says, and of anything else.
const ANSWER: usize = 12;
const EXCERPT: usize = 3;
/// The argument that says what a tool call does, by the names that tools commonly give it.
const SUBJECTS: &[&str] =
    &["command", "cmd", "file_path", "path", "pattern", "url", "query", "prompt", "message"];

pub struct Page {
    pub redactor: Redactor,
    pub is_full: bool,
    pub has_colour: bool,
}

impl Page {
    pub fn print(&self, entry: &LoggedEvent) -> Result<()> {
        let (colour, label, detail) = self.describe(&entry.event);
        let (label, detail) = (self.redactor.text(label), self.redactor.text(&detail));
        let mut lines: Vec<_> =
            detail.trim_end().lines().map(|line| line.replace('\t', "    ")).collect();
        if !self.is_full {
            lines.retain(|line| !line.trim().is_empty());
            shorten(&mut lines, if label == "assistant" { ANSWER } else { EXCERPT });
        }
        let time =
            entry.at.parse::<jiff::Timestamp>().map(|at| at.strftime("%H:%M:%S").to_string());
        let is_nested = entry.origin.as_ref().is_some_and(|origin| origin.sub_agent);
        let nested = if is_nested { "[sub-agent] " } else { "" };
        let body = if matches!(colour, Colour::Dim | Colour::Red) { colour } else { Colour::Plain };
        let print = |time: &str, label: &str, line: &str| {
            let (time, label) = (format!("{time:8}  "), format!("{label:11}  "));
            let parts =
                [(Colour::Dim, &*time), (colour, &label), (Colour::Yellow, nested), (body, line)];
            output::coloured(&parts, self.has_colour)
        };
        print(
            &time.unwrap_or_default(),
            &text::clip(&label, 20),
            lines.first().map_or("", |it| it),
        )?;
        // The bar keeps a line of the agent's from passing for an event.
        lines.iter().skip(1).try_for_each(|line| print("", "          |", line))
    }

    fn describe<'a>(&self, event: &'a Event) -> (Colour, &'a str, String) {
        match event {
            Event::RunStarted { session, run } => {
                (Colour::Bold, "started", format!("{session}, run {run}"))
            }
            Event::Message { role, text } if matches!(&**role, "user" | "assistant") => {
                (Colour::Bold, role, text.clone())
            }
            Event::Message { role, text } => (Colour::Dim, "message", format!("{role}: {text}")),
            Event::ModelResponse { model, usage, .. } => {
                let more = if usage.responses == 0 { " more" } else { "" };
                (Colour::Dim, "response", format!("{model}, {}{more} tokens", usage.tokens.total()))
            }
            Event::ToolCall { name, input, .. } => {
                let subject = if self.is_full { None } else { subject(input) };
                (Colour::Cyan, "tool call", format!("{name} {}", subject.as_ref().unwrap_or(input)))
            }
            Event::ToolResult { is_error: Some(true), text, .. } => {
                (Colour::Yellow, "tool error", text.clone())
            }
            Event::ToolResult { text, .. } if self.is_full => {
                (Colour::Dim, "tool result", text.clone())
            }
            Event::ToolResult { text, .. } => match outcome(text) {
                Some((0, output)) => (Colour::Dim, "tool result", output),
                Some((code, output)) => {
                    (Colour::Yellow, "tool error", format!("Exit code {code}\n{output}"))
                }
                None => (Colour::Dim, "tool result", text.clone()),
            },
            Event::Ending { ending } => (Colour::Dim, "turn ended", summary::ending(ending)),
            Event::Problem { problem } => (Colour::Yellow, "problem", summary::problem(problem)),
            Event::Denial { denial } => (Colour::Red, "refused", summary::denial(denial)),
            Event::RunEnded { ending } => {
                let is_good = ending.kind == EndingKind::Completed;
                (
                    if is_good { Colour::Green } else { Colour::Red },
                    "ended",
                    summary::ending(ending),
                )
            }
        }
    }
}

fn subject(input: &str) -> Option<String> {
    // Codex calls its tools from a line of JavaScript.
    let call = input.strip_prefix("text(await tools.").and_then(|call| call.strip_suffix("))"));
    let input = call.and_then(|call| call.split_once('(')).map_or(input, |call| call.1);
    let arguments: Value = serde_json::from_str(input).ok()?;
    let named = || SUBJECTS.iter().find_map(|name| arguments[name].as_str());
    arguments.as_str().or_else(named).map(Into::into)
}

/// A command's exit code and output, from a result that ends with them as JSON.
fn outcome(result: &str) -> Option<(i64, String)> {
    let report: Value = serde_json::from_str(result.lines().next_back()?).ok()?;
    Some((report["exit_code"].as_i64()?, report["output"].as_str()?.into()))
}

fn shorten(lines: &mut Vec<String>, most: usize) {
    if lines.len() > most + 1 {
        let more = lines.drain(most..).len();
        lines.push(format!("… {more} more lines"));
    }
    lines.iter_mut().for_each(|line| *line = text::clip(line, WIDTH));
}
