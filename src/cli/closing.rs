//! What stockade says when a run ends: at most ten lines, with the user's next steps first.
//! `show` has the whole account.

use std::collections::BTreeSet;

use super::summary::{self, Row, row};
use crate::harness::Harness;
use crate::plan::host::Host;
use crate::receipt::{EndingKind, Receipt};
use crate::redact::Redactor;
use crate::run::advice::{self, Adviser};
use crate::run::record::RunRecord;
use crate::session::{Session, stored};
use crate::text::{clip, name_of, shell_quote};

const MAX_LINES: usize = 10;
const MAX_FLAGS_LENGTH: usize = 80;

/// The rows that stay when there is no room for all, most needed first. What a user would not
/// expect comes before what every run has.
const NEEDED: [&str; 15] = [
    "no undo",
    "refused",
    "changed",
    "new remote",
    "pushed",
    "new repo",
    "evidence",
    "readable",
    "removed",
    "from /tmp",
    "used",
    "gateway",
    "assuming",
    "credentials",
    "enforcement",
];

/// `at_terminal` is the CLI if a person was at it. `waiting` counts what waits for `trust`.
pub fn lines(
    receipt: &Receipt,
    at_terminal: Option<&Harness>,
    waiting: usize,
    host: &Host,
) -> Vec<String> {
    let above = |levels| receipt.paths.events.ancestors().nth(levels).unwrap_or("".as_ref());
    let session = Session { id: receipt.session.clone(), dir: above(3).into() };
    let redactor = match Redactor::of(&session) {
        Ok(redactor) => redactor,
        Err(error) => {
            let kind = name_of(&receipt.ending.kind);
            return vec![format!(
                "stockade: {kind}; the rest cannot be redacted: {}",
                error.message
            )];
        }
    };
    let mut lines = vec![format!("stockade: {}", summary::headline(receipt))];
    let steps = next_steps(receipt, &session, at_terminal, waiting, host);
    lines.extend(
        steps.iter().enumerate().map(|(at, it)| row(if at == 0 { "next" } else { "" }, it)),
    );

    let mut facts = facts(receipt);
    let room = MAX_LINES - lines.len() - 1;
    let rank =
        |it: &Row| NEEDED.iter().position(|label| *label == it.label).unwrap_or(NEEDED.len());
    let mut left_out = Vec::new();
    while facts.len() > room
        && let Some(least) = (0..facts.len()).max_by_key(|&at| rank(&facts[at]))
    {
        left_out.insert(0, facts.remove(least).label);
    }
    lines.extend(facts.iter().map(|it| row(it.label, &it.text)));
    let mut last = format!("{} (run {})", receipt.session, receipt.run);
    if !left_out.is_empty() {
        last += &format!("; `stockade show` has more: {}", left_out.join(", "));
    }
    lines.push(row("session", &last));
    summary::redacted(lines, &redactor)
}

fn next_steps(
    receipt: &Receipt,
    session: &Session,
    at_terminal: Option<&Harness>,
    waiting: usize,
    host: &Host,
) -> Vec<String> {
    let id = receipt.session.short();
    let mut steps = Vec::from_iter(allowing(receipt, session, host));
    steps.extend(summary::reviewing(&receipt.effects, id));
    if let Some(native) = &receipt.last_native_session_id {
        let mut step = format!("`stockade resume {id}` goes on");
        // The CLI has just printed a command of its own, which would look in the real HOME.
        if let Some(harness) = at_terminal.filter(|harness| harness.remember.picker) {
            let args =
                harness.resume.args.join(" ").replace("{id}", &shell_quote(&clip(native, 100)));
            step +=
                &format!(", as does `stockade {} {args}` (with `stockade` in front)", harness.name);
        }
        let is_cut_short = receipt.ending.kind != EndingKind::Completed;
        steps.insert(if is_cut_short { 0 } else { steps.len() }, step + ".");
    }
    if waiting > 0 {
        let what =
            if waiting == 1 { "1 answer holds".into() } else { format!("{waiting} answers hold") };
        steps.push(format!("`stockade trust`: {what} for this session only."));
    }
    steps
}

/// The command that would lift the refusals which still stand.
fn allowing(receipt: &Receipt, session: &Session, host: &Host) -> Option<String> {
    let denials = receipt.effects.denials.clone().filter(|denials| !denials.is_empty())?;
    let record: RunRecord = stored::read(&session.run(receipt.run).record()).ok()??;
    let advice = (Adviser { record: &record, host }).advise(denials);
    let mut rules: Vec<_> = advice.into_iter().flat_map(|advice| advice.rules).collect();
    rules.retain(|rule| !receipt.allowed.iter().any(|allowed| allowed.rule == *rule));
    if rules.is_empty() {
        return None;
    }
    let command = advice::command(&receipt.session, &rules, &receipt.workspace);
    let flags: BTreeSet<_> = rules.iter().map(|rule| rule.flag(&receipt.workspace)).collect();
    let otherwise = match Vec::from_iter(flags).join(" ") {
        flags if flags.len() <= MAX_FLAGS_LENGTH => format!("`{flags}`"),
        _ => "the policy from `stockade suggest`".into(),
    };
    Some(format!(
        "`{command}` allows what was refused. A new run needs --save there, or {otherwise}."
    ))
}

/// The rows of `show`. The model, tokens, cost and tool calls become one row, and the enforcement
/// is left out unless it has gaps.
fn facts(receipt: &Receipt) -> Vec<Row> {
    let mut rows = summary::rows(receipt);
    let mut used = Vec::new();
    rows.retain(|it| {
        match it.label {
            "model" | "cost" => used.push(it.text.clone()),
            "tokens" => {
                used.extend(receipt.figures.usage.iter().map(|it| summary::total(it) + " tokens"))
            }
            "tool calls" => {
                used.push(format!("{} tool call{}", it.text, if it.text == "1" { "" } else { "s" }))
            }
            "enforcement" => return !receipt.enforcement.not_enforced.is_empty(),
            _ => return true,
        }
        false
    });
    if !used.is_empty() {
        rows.push(Row { label: "used", text: used.join("; ") });
    }
    rows
}
