//! A receipt in a few lines, for the end of a run and for `show`.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::Path;

use crate::harness::Harness;
use crate::plan::enforcement::Enforcement;
use crate::plan::local::Service;
use crate::plan::policy::Network;
use crate::receipt::credentials::CredentialUse;
use crate::receipt::left_out::LeftOut;
use crate::receipt::usage::{Accuracy, Usage};
use crate::receipt::{
    Change, CostSource, Denial, Effects, Ending, Evidence, Figures, Model, ModelSource, Operation,
    Problem, ProblemCode, Receipt, Status,
};
use crate::redact::Redactor;
use crate::session::Session;
use crate::text::{clip, name_of, shell_quote};

const SHOWN: usize = 4;

/// For a run that has just ended here, with its secrets taken out.
pub fn lines(receipt: &Receipt, prefix: &str) -> Vec<String> {
    let above = |levels| receipt.paths.events.ancestors().nth(levels).unwrap_or("".as_ref());
    let session = Session { id: receipt.session.clone(), dir: above(3).into() };
    match Redactor::of(&session) {
        Ok(redactor) => redacted(unredacted(receipt, prefix, true), &redactor),
        Err(error) => {
            let kind = name_of(&receipt.ending.kind);
            vec![format!("{prefix}{kind}; the rest cannot be redacted: {}", error.message)]
        }
    }
}

/// Goes on from [`lines`]. `at_terminal` is the CLI if a person was at it: it has just printed a
/// resume command of its own, which would look in the real HOME.
pub fn next_steps(receipt: &Receipt, at_terminal: Option<&Harness>, waiting: usize) -> Vec<String> {
    let mut lines = Vec::new();
    if let (Some(harness), Some(id)) = (at_terminal, &receipt.last_native_session_id)
        && harness.remember.picker
    {
        let args = harness.resume.args.join(" ").replace("{id}", &shell_quote(&clip(id, 100)));
        lines.push(row("", &format!("stockade {} {args}", harness.name)));
        lines.push(row(
            "",
            "The CLI's own command finds the session only with `stockade` in front.",
        ));
    }
    if waiting > 0 {
        let what =
            if waiting == 1 { "1 answer holds".into() } else { format!("{waiting} answers hold") };
        lines.push(row("waiting", &format!("{what} for this session only; see `stockade trust`")));
    }
    lines
}

fn row(label: &str, text: &str) -> String {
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
    if let Some(changes) = &receipt.effects.changes {
        let count = changes.len() as u64 + receipt.effects.changes_omitted.unwrap_or(0);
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
pub fn unredacted(receipt: &Receipt, prefix: &str, is_current: bool) -> Vec<String> {
    let times =
        receipt.started_at.parse::<jiff::Timestamp>().ok().zip(receipt.ended_at.parse().ok());
    let seconds =
        times.map_or(0.0, |(start, end)| start.duration_until(end).as_secs_f64().max(0.0));
    let mut lines = vec![format!("{prefix}{} after {seconds:.1}s", ending(&receipt.ending))];
    let mut add = |label: &str, text: String| lines.push(row(label, &text));
    let Figures { models, usage, cost_usd, cost_source, tool_calls, evidence } = &receipt.figures;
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
    let id = &receipt.session.as_str()[..12];
    changes(&receipt.effects, is_current.then_some(id), &mut add);
    other_effects(&receipt.effects, receipt.network.mode, &mut add);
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
    add("session", format!("{} (run {})", receipt.session, receipt.run));
    if is_current && receipt.last_native_session_id.is_some() {
        add("resume", format!("stockade resume {id}"));
    }
    lines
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

fn changes(effects: &Effects, id: Option<&str>, add: &mut impl FnMut(&str, String)) {
    let Some(changes) = &effects.changes else { return };
    let describe = |it: &Change| format!("{} ({})", it.path.display(), name_of(&it.kind));
    let text = some_of(changes.iter().map(describe), effects.changes_omitted.unwrap_or(0));
    add("changed", if changes.is_empty() { "nothing".into() } else { text });
    // A run that kept no earlier content has no such list.
    let Some(left_out) = &effects.undo_left_out else { return };
    let is_covered = |change: &Change| {
        !left_out.iter().any(|it| it.path == Path::new(".") || change.path.starts_with(&it.path))
    };
    if let Some(id) = id
        && changes.iter().any(|change| change.path.is_relative() && is_covered(change))
    {
        let what = if left_out.is_empty() { "them back" } else { "back what is not listed next" };
        add(
            "",
            format!("`stockade diff {id}` shows the changes; `stockade undo {id}` takes {what}."),
        );
    }
    // What was there before the run matters most.
    let mut left_out: Vec<_> = left_out.iter().collect();
    left_out.sort_by_key(|it| it.originals == 0);
    if !left_out.is_empty() {
        add("no undo", some_of(left_out.into_iter().map(LeftOut::describe), 0));
    }
}

fn credentials(uses: &[CredentialUse], add: &mut impl FnMut(&str, String)) {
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

fn other_effects(effects: &Effects, network: Network, add: &mut impl FnMut(&str, String)) {
    if let Some(denials) = effects.denials.as_ref().filter(|denials| !denials.is_empty()) {
        add("refused", some_of(denials.iter().map(denial), effects.denials_omitted.unwrap_or(0)));
        let services: BTreeSet<_> =
            denials.iter().filter_map(|it| local_service(it, network)).collect();
        if !services.is_empty() {
            let flags = services.iter().map(|service| format!("`--allow-local {service}`"));
            add("", format!("Local services have to be asked for: {}.", some_of(flags, 0)));
        }
        add("", "`stockade suggest` says what would allow these. Refused reads are not observed: ask `stockade explain`.".into());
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

/// What `--allow-local` would have to name to lift this refusal, if that is the flag for it.
pub fn local_service(denial: &Denial, network: Network) -> Option<Service> {
    let to: SocketAddr = denial.target.to_str()?.parse().ok()?;
    let is_local = network == Network::External || to.ip().is_loopback();
    if denial.operation == Operation::Network && is_local { Some(Service::at(to)) } else { None }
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
