//! A receipt in words, a row for each matter. `show` prints them all.

use std::collections::BTreeSet;
use std::path::Path;

use crate::plan::enforcement::Enforcement;
use crate::receipt::credentials::CredentialUse;
use crate::receipt::left_out::LeftOut;
use crate::receipt::usage::{Accuracy, Usage};
use crate::receipt::{
    Change, CostSource, Denial, Effects, Ending, Evidence, Figures, Model, ModelSource, Problem,
    ProblemCode, Receipt, Status,
};
use crate::redact::Redactor;
use crate::text::{clip, name_of};

const SHOWN: usize = 4;

pub struct Row {
    pub label: &'static str,
    pub text: String,
}

pub fn row(label: &str, text: &str) -> String {
    format!("  {label:<12}{text}")
}

/// Only stockade's own words and figures, which can hold no secret.
pub fn without_text(receipt: &Receipt) -> Vec<String> {
    let mut lines = vec![name_of(&receipt.ending.kind)];
    let mut add = |label: &str, text: String| lines.push(row(label, &text));
    if let Some(usage) = &receipt.figures.usage {
        add("tokens", tokens(usage));
    }
    if let Some(evidence) = &receipt.figures.evidence {
        add("evidence", status(evidence));
    }
    if let Some(count) = receipt.effects.changed_files() {
        add("changed", format!("{count} file{}", if count == 1 { "" } else { "s" }));
    }
    add("enforcement", enforcement(&receipt.enforcement));
    add("session", format!("{} (run {})", receipt.session, receipt.run));
    lines
}

pub fn redacted(lines: Vec<String>, redactor: &Redactor) -> Vec<String> {
    lines.iter().map(|line| redactor.text(line).into_owned()).collect()
}

/// `is_current` is false for a run that the commands which continue a session would not act on.
pub fn unredacted(receipt: &Receipt, is_current: bool) -> Vec<String> {
    let id = receipt.session.short();
    let mut lines = vec![headline(receipt)];
    for Row { label, text } in rows(receipt) {
        lines.push(row(label, &text));
        let hint = match label {
            "changed" if is_current => reviewing(&receipt.effects, id),
            "refused" if is_current => Some(format!(
                "`stockade allow {id}` goes through these; `stockade suggest` prints a policy. Refused reads are not observed without --trace-reads."
            )),
            _ => None,
        };
        lines.extend(hint.map(|hint| row("", &hint)));
    }
    lines.push(row("session", &format!("{} (run {})", receipt.session, receipt.run)));
    if is_current && receipt.last_native_session_id.is_some() {
        lines.push(row("resume", &format!("stockade resume {id}")));
    }
    lines
}

pub fn headline(receipt: &Receipt) -> String {
    let times =
        receipt.started_at.parse::<jiff::Timestamp>().ok().zip(receipt.ended_at.parse().ok());
    let seconds =
        times.map_or(0.0, |(start, end)| start.duration_until(end).as_secs_f64().max(0.0));
    format!("{} after {seconds:.1}s", ending(&receipt.ending))
}

pub fn rows(receipt: &Receipt) -> Vec<Row> {
    let mut rows = Vec::new();
    let mut add = |label: &'static str, text: String| rows.push(Row { label, text });
    let Figures { models, usage, cost_usd, cost_source, cost_assumptions, tool_calls, evidence } =
        &receipt.figures;
    if let Some(models) = models.as_ref().filter(|models| !models.is_empty()) {
        add("model", model_names(models));
    }
    if let Some(usage) = usage {
        add("tokens", tokens(usage));
    }
    let source = match cost_source {
        Some(CostSource::PriceFile) => "the price file",
        _ => "the CLI's own record",
    };
    if let Some(cost) = cost_usd {
        add("cost", format!("${cost:.4}, by {source}"));
    }
    for assumption in cost_assumptions {
        add("assuming", assumption.clone());
    }
    if let Some(count) = tool_calls {
        add("tool calls", count.to_string());
    }
    if let Some(evidence) = evidence.as_ref().filter(|evidence| evidence.status != Status::Complete)
    {
        add("evidence", status(evidence));
    }
    if usage.is_some_and(|usage| usage.responses.is_some())
        && let Some(gateway) = &receipt.gateway
        && let Some(why) = &gateway.reason
    {
        let status = name_of(&gateway.status);
        add("gateway", format!("{status}, since {why}; the figures are the transcript's"));
    }
    if !receipt.readable_secrets.is_empty() {
        add("readable", some_of(receipt.readable_secrets.iter().cloned(), 0));
    }
    changes(&receipt.effects, &mut add);
    other_effects(&receipt.effects, &mut add);
    if !receipt.allowed.is_empty() {
        add("allowed", some_of(receipt.allowed.iter().map(|it| it.rule.to_string()), 0));
    }
    credentials(&receipt.credentials, &mut add);
    if let Some(kept) = &receipt.paths.tmp {
        add("from /tmp", format!("kept in {}", kept.display()));
    }
    if let Some(count @ 1..) = receipt.processes_ended {
        add("ended", format!("{count} leftover process{}", if count == 1 { "" } else { "es" }));
    }
    add("enforcement", enforcement(&receipt.enforcement));
    if receipt.network.mode.is_restricted() {
        add("network", name_of(&receipt.network.mode));
    }
    rows
}

/// The first few of a list, and how many more there are.
fn some_of(items: impl ExactSizeIterator<Item = String>, omitted: u64) -> String {
    let more = items.len().saturating_sub(SHOWN) as u64 + omitted;
    let mut items: Vec<_> = items.take(SHOWN).map(|item| clip(&item, 200)).collect();
    if more > 0 {
        items.push(format!("and {more} more"));
    }
    items.join(", ")
}

/// How to look at the changes and take them back, if undo covers any.
pub fn reviewing(effects: &Effects, id: &str) -> Option<String> {
    // A run that kept no earlier content has no such list.
    let left_out = effects.undo_left_out.as_ref()?;
    let is_covered = |change: &Change| {
        !left_out.iter().any(|it| it.path == Path::new(".") || change.path.starts_with(&it.path))
    };
    if !effects.changes.iter().flatten().any(|it| it.path.is_relative() && is_covered(it)) {
        return None;
    }
    let what = if left_out.is_empty() { "them back" } else { "back all but those under `no undo`" };
    Some(format!("`stockade diff {id}` shows the changes; `stockade undo {id}` takes {what}."))
}

fn changes(effects: &Effects, add: &mut impl FnMut(&'static str, String)) {
    let Some(changes) = &effects.changes else { return };
    let describe = |it: &Change| format!("{} ({})", it.path.display(), name_of(&it.kind));
    let text = some_of(changes.iter().map(describe), effects.changes_omitted.unwrap_or(0));
    add("changed", if changes.is_empty() { "nothing".into() } else { text });
    // What was there before the run matters most.
    let mut left_out: Vec<_> = effects.undo_left_out.iter().flatten().collect();
    left_out.sort_by_key(|it| it.originals == 0);
    if !left_out.is_empty() {
        add("no undo", some_of(left_out.into_iter().map(LeftOut::describe), 0));
    }
}

fn credentials(uses: &[CredentialUse], add: &mut impl FnMut(&'static str, String)) {
    let mut pushed = BTreeSet::new();
    for used in uses {
        for update in used.refs.iter().filter(|update| update.accepted != Some(false)) {
            let branch = update.name.trim_start_matches("refs/heads/");
            let doubt = if update.accepted.is_none() { " (with no answer)" } else { "" };
            pushed
                .insert(format!("{branch} to {}{doubt}", used.host.as_deref().unwrap_or_default()));
        }
    }
    if !pushed.is_empty() {
        add("pushed", some_of(pushed.into_iter(), 0));
    }
    let describe = |used: &CredentialUse| {
        let place = used.host.as_ref().map(|host| format!(" at {host}")).unwrap_or_default();
        format!("{} {}{place}", used.name, used.operation)
    };
    let others: Vec<_> = uses.iter().filter(|used| used.refs.is_empty()).map(describe).collect();
    if !others.is_empty() {
        add("credentials", some_of(others.into_iter(), 0));
    }
}

fn other_effects(effects: &Effects, add: &mut impl FnMut(&'static str, String)) {
    if let Some(denials) = effects.denials.as_ref().filter(|denials| !denials.is_empty()) {
        add("refused", some_of(denials.iter().map(denial), effects.denials_omitted.unwrap_or(0)));
    }
    // A clone's own remote is no news.
    let is_new = |config: &Path| {
        effects.new_repositories.iter().flatten().any(|dir| dir == "." || config.starts_with(dir))
    };
    let configs = effects.checked_writes.iter().flatten().filter(|write| !is_new(&write.path));
    let remotes = configs.flat_map(|write| &write.remotes);
    let remotes: Vec<_> = remotes.map(|it| format!("{} ({})", it.name, it.url)).collect();
    if !remotes.is_empty() {
        add("new remote", some_of(remotes.into_iter(), 0));
    }
    for (label, paths, note) in [
        ("removed", &effects.scratch_removed, "(scratch files that may not remain)"),
        ("new repo", &effects.new_repositories, "(read its settings files before you work in it)"),
    ] {
        if let Some(paths) = paths.as_ref().filter(|paths| !paths.is_empty()) {
            add(
                label,
                format!(
                    "{} {note}",
                    some_of(paths.iter().map(|path| path.display().to_string()), 0)
                ),
            );
        }
    }
}

pub fn denial(denial: &Denial) -> String {
    let times = if denial.count > 1 { format!(" ({} times)", denial.count) } else { String::new() };
    let reason = denial.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
    format!("{} {}{times}{reason}", name_of(&denial.operation), denial.target.display())
}

pub fn ending(ending: &Ending) -> String {
    let status = ending.http_status.map(|status| format!("HTTP {status}"));
    let details: Vec<_> = status.into_iter().chain(ending.message.clone()).collect();
    let kind = name_of(&ending.kind);
    if details.is_empty() { kind } else { format!("{kind} ({})", details.join(": ")) }
}

pub fn model_names(models: &[Model]) -> String {
    let name = |model: &Model| match (model.source == ModelSource::Requested, model.usage.responses)
    {
        (true, 0) => format!("{} (requested for side calls)", model.name),
        (true, _) => format!("{} (requested; the served model is unknown)", model.name),
        (false, _) => model.name.clone(),
    };
    some_of(models.iter().map(name), 0)
}

/// The sum of all four kinds of token, marked if it is a lower bound.
pub fn total(usage: &Usage) -> String {
    let mark = if usage.accuracy == Accuracy::LowerBound { "at least " } else { "" };
    usage.counts().map_or("unknown".into(), |counts| format!("{mark}{}", counts.tokens.total()))
}

pub fn tokens(usage: &Usage) -> String {
    let Some(tokens) = usage.counts().map(|counts| counts.tokens) else { return total(usage) };
    let (input, read, write, output) =
        (tokens.input, tokens.cache_read, tokens.cache_write, tokens.output);
    format!("{}: {input} in, {read} cache read, {write} cache write, {output} out", total(usage))
}

pub fn status(evidence: &Evidence) -> String {
    let mut codes: Vec<_> =
        evidence.problems.iter().map(|problem| name_of(&problem.code)).collect();
    codes.sort();
    codes.dedup();
    let status = name_of(&evidence.status);
    if codes.is_empty() { status } else { format!("{status} ({})", codes.join(", ")) }
}

pub fn problem(problem: &Problem) -> String {
    let file = problem.file.as_ref().map(|file| format!(" in {file}"));
    let offset = problem.offset.map(|offset| format!(" at byte {offset}"));
    let message = problem.message.as_ref().map(|message| format!(": {message}"));
    [Some(name_of(&problem.code)), file, offset, message].into_iter().flatten().collect()
}

/// A line for each cause: its first problem, and how many there are like it.
pub fn causes<'a>(problems: impl IntoIterator<Item = &'a Problem>) -> Vec<String> {
    // A parser's message says where in the line it stopped, which is no other cause.
    let cause = |it: &'a Problem| match it.code {
        ProblemCode::DamagedLine => (it.code, None),
        _ => (it.code, it.message.as_deref()),
    };
    let mut groups: Vec<Vec<&Problem>> = Vec::new();
    for problem in problems {
        match groups.iter_mut().find(|group| cause(group[0]) == cause(problem)) {
            Some(group) => group.push(problem),
            None => groups.push(vec![problem]),
        }
    }
    let line = |group: &Vec<&Problem>| {
        let files: BTreeSet<_> = group.iter().flat_map(|it| &it.file).collect();
        let (first, count) = (problem(group[0]), group.len());
        match (count, files.len()) {
            (1, _) => first,
            (_, 0 | 1) => format!("{first} ({count} times)"),
            (_, files) => format!("{first} ({count} times, in {files} files)"),
        }
    };
    groups.iter().map(line).collect()
}

pub fn enforcement(enforcement: &Enforcement) -> String {
    let gaps: Vec<_> = enforcement.not_enforced.iter().map(name_of).collect();
    let mode = name_of(&enforcement.mode);
    if gaps.is_empty() { mode } else { format!("{mode}; not enforced: {}", gaps.join(", ")) }
}
