//! The page's diff, and the changes that it does not show.

use super::{Safe, counted, put};
use crate::changes::diff::{FileDiff, StepDiff};
use crate::export::{Run, grouped};
use crate::text::{clip, name_of};

const MAX_LINES: usize = 30_000;
const MAX_FILE_LINES: usize = 3000;
/// Files are open until this many lines are on show.
const OPEN_LINES: usize = 600;
const OPEN_STEP_LINES: usize = 40;
const MAX_STEP_LINES: usize = 300;
const MAX_STEP_FILES: usize = 50;
const MAX_NAMES: usize = 1000;

/// Nothing where there are no lines, as for a binary file.
fn line_counts(added: u64, removed: u64) -> String {
    match (added, removed) {
        (0, 0) => String::new(),
        _ => format!("<ins>+{}</ins> <del>−{}</del>", grouped(added), grouped(removed)),
    }
}

/// The lines that the diff adds and removes.
pub fn total(run: &Run) -> String {
    let files = run.diffed();
    let sum = |count: fn(&FileDiff) -> u64| files.iter().map(count).fold(0, u64::saturating_add);
    line_counts(sum(|it| it.lines_added), sum(|it| it.lines_removed))
}

pub fn render(out: &mut String, run: &Run) {
    *out += "<section id=changes><h2>Changes</h2>";
    let (files, mut shown) = (run.diffed(), 0);
    for changed in files {
        file(out, changed, &mut shown, MAX_LINES);
    }
    let (mut rows, mut rest, effects) =
        (String::new(), run.changes_beyond_diff(), &run.receipt.effects);
    for change in rest.by_ref().take(MAX_NAMES) {
        let (kind, path) = (name_of(&change.kind), Safe(change.path.display()));
        let why = crate::export::why_no_diff(change);
        put!(rows, "<li><span>{kind} <code>{path}</code></span><small>{why}</small>\n");
    }
    if let more @ 1.. = rest.count() as u64 + effects.changes_omitted.unwrap_or(0) {
        put!(rows, "<li class=quiet>And {}.", counted(more, "more file"));
    }
    for left_out in run.diff.iter().flat_map(|diff| &diff.left_out) {
        put!(rows, "<li class=quiet>Left out of the diff: {}\n", Safe(left_out.describe()));
    }
    match &effects.changes {
        None => rows += "<li class=quiet>Unknown: they were not observed in this run.",
        Some(_) if rows.is_empty() && files.is_empty() => rows += "<li class=quiet>None.",
        Some(_) => {}
    }
    if !rows.is_empty() {
        put!(out, "<ul class='card rows'>{rows}</ul>");
    }
    *out += "</section>\n";
}

/// What a step changed, to go beneath its last tool call.
pub fn of_step(out: &mut String, StepDiff { step, diff }: &StepDiff) {
    let number = step.step;
    let overlap = if step.overlaps { ", while an earlier step was still at work" } else { "" };
    let files = counted(diff.files.len() as u64 + diff.files_omitted, "file");
    put!(
        out,
        "<div class=changed id=step{number}><p class=quiet>Step {number} changed {files}{overlap}</p>"
    );
    // A step's files start closed sooner than the run's, and show fewer lines.
    let mut shown = OPEN_LINES - OPEN_STEP_LINES;
    for changed in diff.files.iter().take(MAX_STEP_FILES) {
        file(out, changed, &mut shown, OPEN_LINES + MAX_STEP_LINES);
    }
    if diff.files.len() > MAX_STEP_FILES || diff.files_omitted > 0 {
        put!(out, "<p class=quiet><code>stockade diff --step {number}</code> shows the rest.</p>");
    }
    *out += "</div>";
}

fn file(out: &mut String, file: &FileDiff, shown: &mut usize, limit: usize) {
    let mut lines = file.patch.lines().skip_while(|line| !line.starts_with("@@"));
    let count = lines.clone().count().min(MAX_FILE_LINES).min(limit - *shown);
    *shown += count;
    let from = file.renamed_from.as_ref().map(|from| format!("{} → ", Safe(from.display())));
    put!(
        out,
        "<details class='card file'{}><summary><code>{}{}</code><em>{}</em><small>{}</small></summary><div class=patch>",
        if *shown <= OPEN_LINES { " open" } else { "" },
        from.unwrap_or_default(),
        Safe(file.path.display()),
        name_of(&file.kind),
        line_counts(file.lines_added, file.lines_removed),
    );
    if let Some(note) = &file.note {
        put!(out, "<p class=hunk>{}</p>", Safe(note));
    }
    for line in lines.by_ref().take(count) {
        let class = match line.bytes().next() {
            Some(b'+') => " class=added",
            Some(b'-') => " class=removed",
            Some(b'@' | b'\\') => " class=hunk",
            _ => "",
        };
        put!(out, "<p{class}>{}</p>", Safe(clip(line, 2000)));
    }
    if let more @ 1.. = lines.count() as u64 {
        put!(
            out,
            "<p class=hunk>And {}, which stockade diff shows.</p>",
            counted(more, "more line")
        );
    }
    *out += "</div></details>\n";
}
