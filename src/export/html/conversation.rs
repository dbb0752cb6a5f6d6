//! The page's conversation: messages, calls that open, and sub-agents inside their calls.

use super::{Safe, changes, counted, put, refusal};
use crate::export::conversation::{Call, CallPosition, Source, Step, Text};
use crate::export::{Run, duration, grouped};
use crate::text;

/// A longer message is folded.
const LONG: usize = 1500;

pub fn anchor(place: CallPosition) -> String {
    format!("c{}-{}-{}", place.thread, place.step, place.call)
}

pub fn render(out: &mut String, run: &Run) {
    *out += "<section id=conversation><h2>Conversation</h2>\
             <input type=checkbox id=trouble><label for=trouble>Only failed and refused calls</label>\
             <div class='card talk'>\n";
    if run.steps().next().is_none() {
        *out += "<p class=quiet>None was recorded.</p>";
    }
    steps(out, run, 0);
    for thread in (1..run.threads.len()).filter(|&thread| run.threads[thread].parent.is_none()) {
        sub_agent(out, run, thread);
    }
    *out += "</div></section>\n";
}

/// Whether a call failed or was refused, or one of its sub-agents' did.
fn has_trouble(run: &Run, call: &Call) -> bool {
    let nested =
        call.agents.iter().any(|&thread| calls_in(run, thread).any(|it| has_trouble(run, it)));
    call.is_error == Some(true) || !call.refusals.is_empty() || nested
}

fn calls_in(run: &Run, thread: usize) -> impl Iterator<Item = &Call> {
    run.threads[thread].steps.iter().flat_map(|step| &step.calls)
}

fn steps(out: &mut String, run: &Run, thread: usize) {
    for (index, step) in run.threads[thread].steps.iter().enumerate() {
        let (class, who) = match step.source {
            Source::User if thread > 0 => ("user", "Task"),
            Source::User => ("user", "User"),
            Source::Agent => ("agent", "Agent"),
            Source::System => ("system", "System"),
        };
        let calm = if step.calls.iter().any(|call| has_trouble(run, call)) { "" } else { " calm" };
        put!(
            out,
            "<div class='step {class}{calm}' id=s{thread}-{index}><div class=who><b>{who}</b>"
        );
        margin(out, run, step);
        *out += "</div><div class=what>";
        message(out, &step.text);
        for (position, it) in step.calls.iter().enumerate() {
            call(out, run, CallPosition { thread, step: index, call: position }, it);
            if let Some(step) = run.step_diffs.get(&it.id) {
                changes::of_step(out, step);
            }
        }
        if step.text.text.is_empty() && step.calls.is_empty() {
            *out += "<p class=quiet>No text.</p>";
        }
        *out += "</div></div>\n";
    }
}

fn margin(out: &mut String, run: &Run, step: &Step) {
    let Some(at) = step.at else { return };
    let seconds = run.started().duration_until(at).as_secs().max(0);
    let used = step.response.as_ref().and_then(|it| Some((&it.model, it.tokens?)));
    let used = used.map_or(String::new(), |(model, tokens)| {
        let (input, output) = (grouped(tokens.prompt()), grouped(tokens.output));
        format!("&#10;{}: {input} in, {output} out", Safe(model))
    });
    put!(out, "<time title='{at:.3}{used}'>{}:{:02}</time>", seconds / 60, seconds % 60);
}

fn cut_mark(text: &Text) -> &'static str {
    if text.is_cut { "<small class=cut>cut short</small>" } else { "" }
}

fn message(out: &mut String, said: &Text) {
    let (text, mark) = (said.text.trim(), cut_mark(said));
    if text.len() > LONG {
        let start = Safe(text::clip(text, LONG / 3));
        put!(
            out,
            "<details class=long><summary><p>{start}</p></summary><p>{}{mark}</p></details>",
            Safe(text)
        );
    } else if !text.is_empty() {
        put!(out, "<p>{}{mark}</p>", Safe(text));
    }
}

fn call(out: &mut String, run: &Run, place: CallPosition, call: &Call) {
    let arguments = call.arguments();
    let gist = text::gist(&arguments).unwrap_or_default().trim();
    let workspace = format!("{}/", run.receipt.workspace.display());
    let gist = text::clip(gist.strip_prefix(&workspace).unwrap_or(gist), 200);
    let badge = match (call.refusals.is_empty(), call.is_error, &call.result) {
        (false, ..) => "<em class=bad>refused</em>",
        (_, Some(true), _) => "<em class=warn>failed</em>",
        (_, _, None) => "<em>no result</em>",
        _ => "",
    };
    let took = call.at.zip(call.ended_at).map(|(start, end)| duration(start, end));
    put!(
        out,
        "<div class=call id={}><details><summary><b>{}</b><code>{}</code>{badge}<small>{}</small></summary><dl>",
        anchor(place),
        Safe(&call.name),
        Safe(gist),
        took.unwrap_or_default(),
    );
    for (name, value) in &arguments {
        let value = value.as_str().map_or_else(|| format!("{value:#}"), Into::into);
        put!(out, "<dt>{}<dd><pre>{}</pre>{}", Safe(name), Safe(value), cut_mark(&call.input));
    }
    if let Some(result) = &call.result {
        put!(out, "<dt>→ result<dd><pre>{}</pre>{}", Safe(&result.text), cut_mark(result));
    }
    *out += "</dl></details>";
    for &at in &call.refusals {
        let basis = run.causes[at].map_or("", |cause| cause.basis());
        put!(
            out,
            "<p class=refusal><span><b>Refused</b> {}</span><small>inferred from {basis}</small></p>",
            refusal(run, at)
        );
    }
    for &thread in &call.agents {
        sub_agent(out, run, thread);
    }
    *out += "</div>";
}

fn sub_agent(out: &mut String, run: &Run, index: usize) {
    let thread = &run.threads[index];
    let link = match (thread.parent, thread.is_parent_inferred) {
        (None, _) => " · the call that started it is not known",
        (_, true) => " · matched to this call by its prompt",
        _ => "",
    };
    let open = if calls_in(run, index).any(|call| has_trouble(run, call)) { " open" } else { "" };
    let calls = counted(calls_in(run, index).count() as u64, "call");
    put!(
        out,
        "<details class=sub{open}><summary><b>Sub-agent</b><small>{calls}{link}</small></summary>"
    );
    steps(out, run, index);
    *out += "</details>";
}
