//! `list --usage`: what sessions used, by day and model. A figure is exact only if nothing that
//! could belong to it is missing.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use crate::cli::{output, summary};
use crate::error::Result;
use crate::receipt::usage::{Accuracy, Counts, SideCalls, Usage};
use crate::receipt::{Model, ModelSource};
use crate::redact::Redactor;
use crate::service::history::{self, Brief, Row};
use crate::session::state::State;
use crate::session::stored;

/// What one run used. Without a receipt to read, its usage is unknown.
struct Spent {
    day: Option<String>,
    /// `None` for a run with no harness.
    usage: Option<Usage>,
    models: Vec<Model>,
    cost_usd: Option<f64>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct Key {
    day: Option<String>,
    model: Option<String>,
    /// The name is the one that the CLI asked for; another model may have answered.
    requested_only: bool,
}

#[derive(Serialize)]
struct Line {
    #[serde(flatten)]
    key: Key,
    runs: usize,
    usage: Usage,
}

#[derive(Serialize)]
struct Totals {
    rows: Vec<Line>,
    runs: usize,
    runs_without_harness: usize,
    usage: Option<Usage>,
    cost_usd: Option<f64>,
}

fn day_of(time: &str) -> Option<String> {
    Some(time.parse::<jiff::Timestamp>().ok()?.strftime("%Y-%m-%d").to_string())
}

fn runs_of(Row { session, latest, .. }: &Row, state: &State) -> Vec<Spent> {
    let session = state.session(session.clone());
    let unknown = Usage::new(Counts::default(), Accuracy::Unknown, SideCalls::None);
    let unread = || Spent { day: None, usage: Some(unknown), models: Vec::new(), cost_usd: None };
    let (runs, redactor) = (session.runs(), Redactor::of(&session));
    let spent = runs.iter().map(|run| match stored::read_history::<Brief>(&run.receipt()) {
        Ok(Some(Brief { started_at, harness, models, usage, cost_usd, .. })) => {
            // A name that cannot be redacted is left out, and its tokens go under no model.
            let redact = |model: Model| {
                Some(Model { name: redactor.as_ref().ok()?.text(&model.name).into(), ..model })
            };
            let models = models.into_iter().flatten().filter_map(redact).collect();
            Spent {
                day: day_of(&started_at),
                usage: usage.or(harness.map(|_| unknown)),
                models,
                cost_usd,
            }
        }
        Ok(None) if latest.running && run.number == latest.runs => Spent {
            day: latest.started_at.as_deref().and_then(day_of),
            usage: latest.harness.as_ref().map(|_| unknown),
            ..unread()
        },
        _ => unread(),
    });
    spent.collect()
}

fn add_up(runs: &[Spent]) -> Totals {
    let (mut parts, mut incomplete_days) = (BTreeMap::<Key, Vec<Usage>>::new(), BTreeSet::new());
    for Spent { day, usage, models, .. } in runs {
        let Some(usage) = usage else { continue };
        let key = |model, requested_only| Key { day: day.clone(), model, requested_only };
        let mut shares = BTreeMap::<Key, Counts>::new();
        let mut rest = usage.counts().unwrap_or_default();
        for Model { name, source, usage } in models {
            shares
                .entry(key(Some(name.clone()), *source == ModelSource::Requested))
                .or_default()
                .add(*usage);
            rest.responses = rest.responses.saturating_sub(usage.responses);
            rest.tokens = rest.tokens.beyond(usage.tokens);
        }
        if rest != Counts::default() || shares.is_empty() && usage.accuracy != Accuracy::Exact {
            shares.insert(key(None, false), rest);
        }
        // What is missing from a run, or has no model, may be any model's.
        if usage.accuracy != Accuracy::Exact || rest != Counts::default() {
            incomplete_days.insert(day);
        }
        for (key, counts) in shares {
            parts.entry(key).or_default().push(Usage::new(
                counts,
                usage.accuracy,
                usage.side_calls,
            ));
        }
    }
    let line = |(key, parts): (Key, Vec<Usage>)| {
        let mut usage = Usage::sum(&parts);
        if incomplete_days.contains(&key.day) || incomplete_days.contains(&None) {
            usage.accuracy = usage.accuracy.max(Accuracy::LowerBound);
        }
        Line { key, runs: parts.len(), usage }
    };
    let metered = runs.iter().filter(|run| run.usage.is_some()).count();
    let (usage, cost_usd) =
        crate::receipt::usage::total(runs.iter().map(|run| (run.usage, run.cost_usd)));
    let rows = parts.into_iter().map(line).collect();
    Totals { rows, runs: metered, runs_without_harness: runs.len() - metered, usage, cost_usd }
}

pub fn print(sessions: &[Row], state: &State, json: bool) -> Result<()> {
    let runs = history::in_parallel(sessions, |row| runs_of(row, state));
    let totals = add_up(&runs.into_iter().flatten().collect::<Vec<_>>());
    if json {
        return output::json(&stored::stamp(&totals));
    }
    let heading =
        ["DAY (UTC)", "MODEL", "RUNS", "IN", "CACHE READ", "CACHE WRITE", "OUT", "TOKENS"];
    let mut table = vec![heading.map(String::from).to_vec()];
    for Line { key: Key { day, model, requested_only }, runs, usage } in &totals.rows {
        let [day, model] = [day, model].map(|it| it.as_deref().unwrap_or("unknown"));
        let note = if *requested_only { " (requested)" } else { "" };
        table.push(cells(day, &format!("{model}{note}"), *runs, usage));
    }
    table.extend(totals.usage.map(|usage| cells("total", "", totals.runs, &usage)));
    output::table(&table)?;
    let is_exact = totals.usage.is_some_and(|usage| usage.accuracy == Accuracy::Exact);
    let cost = totals
        .cost_usd
        .map(|usd| format!("cost: {}${usd:.4}", if is_exact { "" } else { "at least " }));
    let left_out = Some(totals.runs_without_harness).filter(|&count| count > 0);
    output::lines(
        cost.into_iter()
            .chain(left_out.map(|count| format!("runs with no harness, not counted: {count}"))),
    )
}

fn cells(day: &str, model: &str, runs: usize, usage: &Usage) -> Vec<String> {
    let mark = if usage.accuracy == Accuracy::LowerBound { "+" } else { "" };
    let counts = [usage.input, usage.cache_read, usage.cache_write, usage.output];
    let counts = counts.map(|count| count.map_or("-".into(), |count| format!("{count}{mark}")));
    [&[day.into(), model.into(), runs.to_string()][..], &counts, &[summary::total(usage)]].concat()
}
