//! A run as one page. It has no script, and its policy allows nothing but its own style sheet,
//! so even a mistake in escaping could neither run code nor make a request.

mod changes;
mod conversation;
mod plot;

use std::fmt::{self, Display, Write};

use base64::prelude::{BASE64_STANDARD, Engine};
use sha2::{Digest, Sha256};

use super::{Run, UNREDACTED, Wording, duration, grouped};
use crate::receipt::{EndingKind, Status};
use crate::text::{self, name_of};

const STYLE: &str = include_str!("page.css");

/// Text from outside, as an element's content or an attribute's value. It never starts a line of
/// the file and holds no `[`, so a CI log that is shown the page finds no command in it.
struct Safe<T>(T);

impl<T: Display> Display for Safe<T> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.to_string().replace("\r\n", "\n").chars().try_for_each(|c| match c {
            '<' | '>' | '&' | '"' | '\'' | '[' | '\n' | '\t' => write!(out, "&#{};", c as u32),
            ' '..='~' => out.write_char(c),
            _ => out.write_str(&text::printable(c.encode_utf8(&mut [0; 4]))),
        })
    }
}

/// Appends to a `String`, which cannot fail.
macro_rules! put {
    ($out:expr, $($format:tt)*) => { $out.push_str(&format!($($format)*)) };
}
use put;

pub fn render(run: &Run, wording: &Wording) -> String {
    let (receipt, mut out) = (&run.receipt, String::new());
    let digest = BASE64_STANDARD.encode(Sha256::digest(STYLE));
    put!(
        out,
        "<!doctype html>\n<html lang=en><meta charset=utf-8>\n\
         <meta http-equiv=Content-Security-Policy content=\"default-src 'none'; \
         style-src 'sha256-{digest}'; img-src data:; base-uri 'none'; form-action 'none'\">\n\
         <meta name=viewport content='width=device-width,initial-scale=1'>\n\
         <link rel=icon href='data:,'><title>{} · run {} of {}</title>\n<style>{STYLE}</style>\n",
        name_of(&receipt.ending.kind),
        receipt.run,
        Safe(&receipt.session),
    );
    out += "<nav><div><b>stockade</b><a href=#top>Summary</a>";
    if receipt.harness.is_some() {
        out += "<a href=#conversation>Conversation</a>";
    }
    out += "<a href=#refusals>Refusals</a><a href=#changes>Changes</a></div></nav>\n<main id=top>";
    heading(&mut out, run, wording);
    tiles(&mut out, run);
    if receipt.harness.is_some() {
        plot::render(&mut out, run);
        conversation::render(&mut out, run);
    }
    refusals(&mut out, run);
    changes::render(&mut out, run);
    details(&mut out, run, wording);
    out + "</main></html>\n"
}

fn heading(out: &mut String, run: &Run, wording: &Wording) {
    let (receipt, kind) = (&run.receipt, run.receipt.ending.kind);
    let (tone, mark) = match kind {
        EndingKind::Completed => ("good", "✓"),
        EndingKind::Failed | EndingKind::ProviderError | EndingKind::Killed => ("bad", "✕"),
        _ => ("warn", "!"),
    };
    put!(
        out,
        "<header><i class='mark {tone}' aria-hidden=true>{mark}</i><div><h1>{} <span>after {}</span></h1>\
         <p>{} in <code>{}</code> · {} UTC</p></div></header>\n",
        name_of(&kind).replace('_', " "),
        duration(run.started(), run.ended()),
        Safe(run.agent().unwrap_or_else(|| text::clip(&run.command, 200))),
        Safe(receipt.workspace.display()),
        run.started().strftime("%Y-%m-%d %H:%M"),
    );
    if !run.redacted {
        put!(out, "<p class='notice bad'><b>{UNREDACTED}</b></p>");
    }
    if wording.ending != name_of(&kind) {
        put!(out, "<p class='notice {tone}'>{}</p>", Safe(&wording.ending));
    }
    let status = receipt.figures.evidence.as_ref().map(|evidence| evidence.status);
    let status = status.filter(|status| *status != Status::Complete);
    let lines: Vec<_> = wording.problems.iter().cloned().chain(run.cautions()).collect();
    if status.is_some() || !lines.is_empty() {
        let title = status.map_or("Notes".into(), |it| format!("The evidence is {}", name_of(&it)));
        let open = if lines.len() <= 5 { " open" } else { "" };
        put!(out, "<details class='notice warn'{open}><summary>{title}</summary><ul>");
        for line in &lines {
            put!(out, "<li>{}", Safe(line));
        }
        *out += "</ul></details>\n";
    }
}

fn tiles(out: &mut String, run: &Run) {
    let figures = &run.receipt.figures;
    *out += "<dl class=tiles>";
    let mut tile = |class: &str, label: &str, known: Option<(String, String)>| match known {
        Some((value, note)) => {
            put!(out, "<div class='{class}'><dt>{label}<dd>{value}<small>{note}</small></div>")
        }
        None => put!(out, "<div class='{class} unknown'><dt>{label}<dd>unknown</div>"),
    };
    if run.receipt.harness.is_some() {
        let names = run.models().map(|(name, caveat)| format!("{}{caveat}", Safe(name)));
        let names: Vec<_> = names.take(3).collect();
        let counts = figures.counts();
        let more = match run.models().count() - names.len() {
            0 => counts.map_or(String::new(), |it| counted(it.responses, "response")),
            more => format!("and {more} more"),
        };
        tile("wide", "Model", (!names.is_empty()).then(|| (names.join("<br>"), more)));
        let bound = if run.is_lower_bound() { "≥ " } else { "" };
        let tokens = counts.map(|it| (it.tokens.total(), it.tokens.output));
        tile(
            "",
            "Tokens",
            tokens.map(|(all, output)| {
                (format!("{bound}{}", grouped(all)), format!("{} output", grouped(output)))
            }),
        );
        tile("", "Cost", run.cost().map(|(usd, source)| (usd, source.into())));
        let agents = run.threads.len() as u64 - 1;
        let agents = if agents > 0 { counted(agents, "sub-agent") } else { String::new() };
        tile("", "Tool calls", figures.tool_calls.map(|calls| (grouped(calls), agents)));
    }
    let (files, refused) = (run.receipt.effects.changed_files(), run.refused_calls());
    tile("", "Changed", files.map(|files| (counted(files, "file"), changes::total(run))));
    let more = if run.receipt.effects.denials_omitted > Some(0) { "over " } else { "" };
    let targets = more.to_owned() + &counted(run.denials().len() as u64, "target");
    match refused {
        Some(1..) => tile("alarm", "Refused", refused.map(|calls| (grouped(calls), targets))),
        _ => tile("", "Refused", refused.map(|_| ("0".into(), String::new()))),
    }
    *out += "</dl>\n";
}

fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", grouped(count), if count == 1 { "" } else { "s" })
}

/// A refusal's operation, target and count.
fn refusal(run: &Run, at: usize) -> String {
    let denial = &run.denials()[at];
    let times =
        if denial.count > 1 { format!(" ×{}", grouped(denial.count)) } else { String::new() };
    let inner = denial.target.strip_prefix(&run.receipt.workspace).ok();
    let target = inner.filter(|it| it.iter().next().is_some()).unwrap_or(&denial.target);
    format!("{} <code>{}</code>{times}", name_of(&denial.operation), Safe(target.display()))
}

fn refusals(out: &mut String, run: &Run) {
    *out += "<section id=refusals><h2>Refusals</h2><ul class='card rows'>";
    for (at, cause) in run.causes.iter().enumerate() {
        let cause = cause.map_or("not matched to a call".into(), |cause| {
            format!(
                "<a href=#{}>see the call</a>, inferred from {}",
                conversation::anchor(cause.place),
                cause.basis()
            )
        });
        put!(out, "<li id=r{at}><span>{}</span><small>{cause}</small>\n", refusal(run, at));
    }
    match (&run.receipt.effects.denials, run.receipt.effects.denials_omitted) {
        (None, _) => *out += "<li class=quiet>Unknown: they were not observed in this run.",
        (_, Some(more @ 1..)) => {
            put!(out, "<li class=quiet>And {} on other targets.", grouped(more))
        }
        (Some(denials), _) if denials.is_empty() && run.receipt.trace_reads => {
            *out += "<li class=quiet>None."
        }
        (Some(denials), _) if denials.is_empty() => {
            *out += "<li class=quiet>None. Refused reads are not observed."
        }
        _ => {}
    }
    *out += "</ul></section>\n";
}

fn details(out: &mut String, run: &Run, wording: &Wording) {
    let receipt = &run.receipt;
    *out += "<section><h2>Receipt</h2><dl class='card facts'>";
    let mut row = |label: &str, text: &str| put!(out, "<dt>{label}<dd>{}\n", Safe(text));
    row("Session", &format!("{}, run {}", receipt.session, receipt.run));
    row("Command", &text::clip(&run.command, 2000));
    if let Some(code) = &receipt.exit.code {
        row("Exit code", &code.to_string());
    }
    if let Some(signal) = &receipt.exit.signal {
        row("Signal", &signal.to_string());
    }
    if let Some(tokens) = &wording.tokens {
        row("Tokens", tokens);
    }
    for (model, (name, caveat)) in receipt.figures.models.iter().flatten().zip(run.models()) {
        row("Model", &format!("{name}{caveat}: {}", counted(model.usage.tokens.total(), "token")));
    }
    if let Some(evidence) = &receipt.figures.evidence {
        row("Evidence", &name_of(&evidence.status));
    }
    row("Policy", &receipt.policy);
    row("Enforcement", &wording.enforcement);
    row("Network", &name_of(&receipt.network.mode));
    for (key, value) in &receipt.labels {
        row("Label", &format!("{key}={value}"));
    }
    row("Secrets", if run.redacted { "redacted" } else { "not redacted" });
    *out += "</dl></section>\n";
}
