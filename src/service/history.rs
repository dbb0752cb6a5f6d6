//! Reading what sessions have done, from their files alone, so that no reader can hold a run up.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::Json;
use super::tail::Lines;
use crate::changes::journal::denials_so_far;
use crate::error::{Code, Context, Error, Result};
use crate::gateway::meter::Meter;
use crate::os_text;
use crate::receipt::usage::{Accuracy, Counts, SideCalls, Usage};
use crate::receipt::{Denial, Ending, HarnessUsed, Model, Receipt};
use crate::redact::Redactor;
use crate::run::record::RunRecord;
use crate::run::recover;
use crate::session::compatibility::Report;
use crate::session::id::SessionId;
use crate::session::state::State;
use crate::session::{RunDir, Session, stored};
use crate::transcript::event::{Event, LoggedEvent};

#[derive(Default, Serialize)]
pub struct Latest {
    pub runs: u32,
    pub running: bool,
    pub started_at: Option<String>,
    pub harness: Option<String>,
    pub workspace: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub native_session_ids: Vec<String>,
    pub ending: Option<Ending>,
    pub usage: Option<Usage>,
    /// Why the session cannot be read.
    pub error: Option<Error>,
}

#[derive(Serialize)]
pub struct Row {
    pub session: SessionId,
    #[serde(flatten)]
    pub latest: Latest,
    #[serde(skip_serializing_if = "Option::is_none")]
    compatibility: Option<Report>,
}

fn row(session: Session, state: &State) -> Row {
    let latest = latest(&session, state)
        .unwrap_or_else(|error| Latest { error: Some(error), ..Latest::default() });
    Row { latest, session: session.id, compatibility: None }
}

pub fn describe(session: Session, state: &State) -> Row {
    Row { compatibility: Some(session.compatibility()), ..row(session, state) }
}

/// Every session, latest first.
pub fn list(state: &State) -> Result<Vec<Row>> {
    let row = |session: &Session| session.is_stored().then(|| row(session.clone(), state));
    let mut rows: Vec<_> = in_parallel(&state.session_dirs()?, row).into_iter().flatten().collect();
    rows.sort_by(|a, b| b.latest.started_at.cmp(&a.latest.started_at));
    Ok(rows)
}

/// Reading thousands of sessions is mostly system calls, which every core can make at once.
pub fn in_parallel<T: Sync, R: Send>(items: &[T], read: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let read = |share: &[T]| share.iter().map(&read).collect::<Vec<_>>();
    std::thread::scope(|scope| {
        let shares = items.chunks(items.len().div_ceil(cores).max(256));
        let threads: Vec<_> = shares.map(|share| scope.spawn(move || read(share))).collect();
        let results = threads.into_iter().map(|thread| thread.join());
        results.flat_map(|it| it.unwrap_or_else(|panic| std::panic::resume_unwind(panic))).collect()
    })
}

/// The part of a receipt that a listing needs, which is several times quicker to read.
#[derive(Deserialize)]
pub struct Brief {
    pub started_at: String,
    pub harness: Option<HarnessUsed>,
    #[serde(with = "os_text")]
    workspace: PathBuf,
    labels: BTreeMap<String, String>,
    native_session_ids: Vec<String>,
    ending: Ending,
    pub models: Option<Vec<Model>>,
    pub usage: Option<Usage>,
    pub cost_usd: Option<f64>,
}

fn latest(session: &Session, state: &State) -> Result<Latest> {
    let Some(mut run) = session.latest_run() else { return Ok(Latest::default()) };
    let mut receipt = stored::read_history::<Brief>(&run.receipt())?;
    if receipt.is_none() {
        run = recover::look(session, state)?;
        receipt = stored::read_history(&run.receipt())?;
    }
    let known = Latest { runs: run.number, ..Latest::default() };
    if let Some(receipt) = receipt {
        return Ok(Latest {
            started_at: Some(receipt.started_at),
            harness: receipt.harness.map(|harness| harness.name),
            workspace: Some(receipt.workspace.display().to_string()),
            labels: receipt.labels,
            native_session_ids: receipt.native_session_ids,
            ending: Some(receipt.ending),
            usage: receipt.usage,
            ..known
        });
    }
    let Some(record) = stored::read::<RunRecord>(&run.record())? else {
        return Ok(Latest { error: Some(session.missing_from_run(&run, &run.receipt())), ..known });
    };
    Ok(Latest {
        running: true,
        started_at: Some(record.started_at),
        harness: record.harness.map(|harness| harness.name),
        workspace: Some(record.workspace.display().to_string()),
        labels: record.labels,
        native_session_ids: record.native.expected().map(Into::into).into_iter().collect(),
        ..known
    })
}

/// The run with this number, or the latest, whatever is left of it.
pub fn find_run(session: &Session, state: &State, number: Option<u32>) -> Result<RunDir> {
    let latest = recover::look(session, state)?;
    match number {
        None => Ok(latest),
        Some(number) if (1..=latest.number).contains(&number) => Ok(session.run(number)),
        Some(number) => {
            let what = format!("{} has no run {number}", session.id);
            Err(Code::InvalidArguments.error(what, format!("Its latest is run {}.", latest.number)))
        }
    }
}

/// As [`find_run`], for a run that has its receipt or may yet get it.
pub fn choose_run(session: &Session, state: &State, number: Option<u32>) -> Result<RunDir> {
    let run = find_run(session, state, number)?;
    let has_ended = session.is_imported() || session.has_ended(&run);
    if has_ended && !run.receipt().exists() {
        return Err(session.missing_from_run(&run, &run.receipt()));
    }
    Ok(run)
}

/// A receipt as it was stored, whatever its version, on one line.
pub fn receipt(run: &RunDir) -> Result<Option<Json>> {
    stored::read_history::<serde_json::Value>(&run.receipt())?.as_ref().map(super::json).transpose()
}

pub fn redacted(value: &impl Serialize, redactor: &Redactor) -> Result<serde_json::Value> {
    let mut value = serde_json::to_value(value).step("write JSON")?;
    redactor.json(&mut value);
    Ok(value)
}

pub fn redacted_diff(diff: &impl Serialize, redactor: &Redactor) -> Result<serde_json::Value> {
    let mut diff = serde_json::to_value(diff).step("write JSON")?;
    redactor.diff(&mut diff);
    Ok(diff)
}

/// Redacts each job of a batch's summary by the secrets of its session.
pub fn redact_jobs(summary: &mut serde_json::Value, state: &State) {
    for job in summary["jobs"].as_array_mut().into_iter().flatten() {
        let redactor = match SessionId::deserialize(&job["session"]) {
            Ok(id) if state.session(id.clone()).is_stored() => {
                Redactor::of(&state.session(id)).unwrap_or_else(|_| Redactor::withholding())
            }
            // The session was removed, and with it what is known of the job's secrets.
            Ok(_) => Redactor::withholding(),
            Err(_) => Redactor::knowing(Default::default()),
        };
        // Whoever reads the summary has to know which job it is.
        let id = job["id"].clone();
        redactor.json(job);
        if redactor.is_withholding() {
            job["id"] = id;
        }
    }
}

#[derive(Serialize)]
pub struct Progress {
    run: u32,
    running: bool,
    usage: Option<Usage>,
    denials: Option<Vec<Denial>>,
    receipt: Option<Json>,
}

/// What a run has used and been refused: so far, or in all.
pub fn progress(run: &RunDir) -> Result<Progress> {
    if let Some(Receipt { figures, effects, .. }) = stored::read_history(&run.receipt())? {
        return Ok(Progress {
            run: run.number,
            running: false,
            usage: figures.usage,
            denials: effects.denials,
            receipt: receipt(run)?,
        });
    }
    let record = stored::read::<RunRecord>(&run.record())?;
    let mut counts = Meter::open(&run.wire(), Default::default(), None, &Default::default())
        .store("read", &run.wire())?
        .witnessed();
    if counts == Counts::default() {
        let mut log = Lines::open(&run.events())?;
        while let Some(line) = log.next()? {
            if let Ok(LoggedEvent { event: Event::ModelResponse { usage, .. }, .. }) =
                serde_json::from_str(line.get())
            {
                counts.add(usage);
            }
        }
    }
    let denials =
        [run.journal(), run.egress()].map(|path| denials_so_far(&path).store("read", &path));
    let denials = denials.into_iter().collect::<Result<Vec<_>>>()?.concat();
    let (has_harness, is_brokered) = record.map_or((false, false), |it| {
        (it.harness.is_some(), it.enforcement.mode == crate::plan::enforcement::Mode::Full)
    });
    let usage = has_harness.then(|| Usage::new(counts, Accuracy::LowerBound, SideCalls::None));
    Ok(Progress {
        run: run.number,
        running: true,
        usage,
        denials: is_brokered.then_some(denials),
        receipt: None,
    })
}
