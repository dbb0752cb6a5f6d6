//! A run's summary for a CI job's page. Whatever came from outside stockade is in a code span or
//! a code block, where nothing is markup, a link or a mention.

use super::{Run, UNREDACTED, Wording, duration, grouped, why_no_diff};
use crate::receipt::EndingKind;
use crate::text::{clip, name_of, printable};

/// A summary has five blocks and a table, which together stay under GitHub's limit of 1 MiB.
const MAX_BLOCK: usize = 100 << 10;
const MAX_LINES: usize = 500;
const MAX_ROWS: usize = 20;
const WIDTH: usize = 110;

pub fn render(run: &Run, wording: &Wording) -> String {
    let (receipt, effects) = (&run.receipt, &run.receipt.effects);
    let mark = if receipt.ending.kind == EndingKind::Completed { "✅" } else { "❌" };
    let (ending, took) = (name_of(&receipt.ending.kind), duration(run.started(), run.ended()));
    let mut out = format!("## {mark} stockade: {ending} after {took}\n\n");
    if !run.redacted {
        out += &format!("> **{UNREDACTED}**\n\n");
    }
    if wording.ending != ending {
        out += &block(wrapped(&wording.ending), 0);
    }
    out += &table(run, wording);
    let mut section = |title: &str, body: String| out += &format!("### {title}\n\n{body}");
    let list = |observed: bool, lines: Vec<String>, omitted: Option<u64>| match observed {
        false => "Unknown: they were not observed in this run.\n\n".into(),
        true if lines.is_empty() => "None.\n\n".into(),
        true => block(lines, omitted.unwrap_or(0)),
    };
    section("Changes", list(effects.changes.is_some(), changes(run), effects.changes_omitted));
    section(
        "Refusals",
        list(effects.denials.is_some(), wording.denials.clone(), effects.denials_omitted),
    );
    let problems: Vec<_> = wording.problems.iter().cloned().chain(run.cautions()).collect();
    if !problems.is_empty() {
        section("Problems", block(problems, 0));
    }
    if let Some(step) = run.final_message() {
        section("Final message", block(wrapped(&step.text.text), 0));
    }
    out
}

fn table(run: &Run, wording: &Wording) -> String {
    let (receipt, figures) = (&run.receipt, &run.receipt.figures);
    let mut out = "| Run | |\n|---|---|\n".to_owned();
    let mut row = |label: &str, text: String| out += &format!("| {label} | {text} |\n");
    let some = |items: Vec<String>| match items.len().saturating_sub(MAX_ROWS) {
        0 => items.join(", "),
        more => format!("{}, and {more} more", items[..MAX_ROWS].join(", ")),
    };
    let unknown = || "unknown".to_owned();
    match run.agent() {
        None => row("Command", span(&run.command)),
        Some(agent) => {
            row("Agent", span(&agent));
            let models: Vec<_> = run.models().map(|(name, caveat)| span(name) + caveat).collect();
            row("Models", if models.is_empty() { unknown() } else { some(models) });
            row("Tokens", wording.tokens.clone().unwrap_or_else(unknown));
            row(
                "Cost",
                run.cost().map_or_else(unknown, |(usd, source)| format!("{usd}, {source}")),
            );
            row("Tool calls", figures.tool_calls.map_or_else(unknown, grouped));
            row(
                "Evidence",
                figures.evidence.as_ref().map_or_else(unknown, |it| name_of(&it.status)),
            );
        }
    }
    let signal = receipt.exit.signal.map(|signal| format!("signal {signal}"));
    row("Exit", receipt.exit.code.map(|code| code.to_string()).or(signal).unwrap_or_else(unknown));
    row("Policy", span(&receipt.policy));
    row("Enforcement", wording.enforcement.clone());
    if !receipt.labels.is_empty() {
        row(
            "Labels",
            some(
                receipt.labels.iter().map(|(key, value)| span(&format!("{key}={value}"))).collect(),
            ),
        );
    }
    row("Session", format!("{}, run {}", span(receipt.session.as_str()), receipt.run));
    out + "\n"
}

fn changes(run: &Run) -> Vec<String> {
    let shown = run.diffed().iter().map(|file| {
        let from = file.renamed_from.as_ref().map(|from| format!("{} -> ", from.display()));
        let lines = Some((file.lines_added, file.lines_removed)).filter(|lines| *lines != (0, 0));
        let lines = lines.map(|(added, removed)| format!("  +{added} -{removed}"));
        let note = file.note.as_ref().map(|note| format!("  ({note})"));
        let parts = [from, Some(file.path.display().to_string()), lines, note];
        format!("{:<9}{}", name_of(&file.kind), parts.into_iter().flatten().collect::<String>())
    });
    let rest = run.changes_beyond_diff().map(|change| {
        let line = format!("{:<9}{}", name_of(&change.kind), change.path.display());
        if change.git_files.is_some() { format!("{line}  ({})", why_no_diff(change)) } else { line }
    });
    shown.chain(rest).collect()
}

/// A bar would end a table's cell even inside a code span.
fn span(text: &str) -> String {
    let text = printable(&clip(text, 300)).replace('`', "\\u{60}").replace('|', "\\u{7c}");
    format!("`{}`", if text.is_empty() { " " } else { &text })
}

/// `omitted` counts the lines that the caller lacks already.
fn block(lines: Vec<String>, omitted: u64) -> String {
    let (mut body, mut shown) = (String::new(), 0);
    for line in lines.iter().take(MAX_LINES) {
        // Some renderers let a run of 255 backticks close any fence.
        let line = printable(&clip(line, 4096)).replace("````````", "```````\\`");
        if body.len() + line.len() > MAX_BLOCK {
            break;
        }
        body += &(line + "\n");
        shown += 1;
    }
    let more = match (lines.len() - shown) as u64 + omitted {
        0 => String::new(),
        more => format!("And {} more lines, which are not shown.\n\n", grouped(more)),
    };
    let longest = body.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(longest.max(2) + 1);
    format!("{fence}text\n{body}{fence}\n\n{more}")
}

/// A code block does not wrap by itself.
fn wrapped(text: &str) -> Vec<String> {
    let mut lines = Vec::new();
    for paragraph in text.replace('\t', "    ").lines() {
        let mut line = String::new();
        for word in paragraph.split_inclusive(' ') {
            if !line.is_empty() && line.len() + word.len() > WIDTH {
                lines.push(std::mem::take(&mut line).trim_end().to_owned());
            }
            line += word;
        }
        lines.push(line);
    }
    lines
}
