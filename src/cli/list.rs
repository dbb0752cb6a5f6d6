//! `list`: every session, with the state of its latest run.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{output, summary};
use crate::error::{Error, Result};
use crate::evidence::receipt::{Ending, Receipt};
use crate::evidence::usage::Usage;
use crate::plan::host::Host;
use crate::session::id::SessionId;
use crate::session::state::State;
use crate::session::{Session, stored};
use crate::supervisor::finish::RunRecord;
use crate::supervisor::recover;
use crate::text::name_of;

#[derive(clap::Args)]
pub struct List {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Default, Serialize)]
struct Latest {
    runs: u32,
    running: bool,
    started_at: Option<String>,
    harness: Option<String>,
    workspace: Option<String>,
    labels: BTreeMap<String, String>,
    native_session_ids: Vec<String>,
    ending: Option<Ending>,
    usage: Option<Usage>,
    /// Why the session cannot be read.
    error: Option<Error>,
}

#[derive(Serialize)]
struct Row {
    session: SessionId,
    #[serde(flatten)]
    latest: Latest,
}

impl List {
    pub fn execute(self, host: &Host) -> Result<()> {
        let state = State::new(&host.state_dir);
        let row = |session: Session| {
            let unreadable = |error| Latest { error: Some(error), ..Latest::default() };
            Row { latest: latest(&session, &state).unwrap_or_else(unreadable), session: session.id }
        };
        let mut rows: Vec<Row> = state.sessions()?.into_iter().map(row).collect();
        rows.sort_by(|a, b| b.latest.started_at.cmp(&a.latest.started_at));
        if self.json {
            return output::json(&rows);
        }
        let heading = [
            "SESSION",
            "STARTED (UTC)",
            "HARNESS",
            "RUNS",
            "ENDING",
            "TOKENS",
            "NATIVE ID",
            "WORKSPACE",
        ];
        let table: Vec<_> = [heading.map(String::from).to_vec()]
            .into_iter()
            .chain(rows.into_iter().map(cells))
            .collect();
        output::table(&table)
    }
}

fn latest(session: &Session, state: &State) -> Result<Latest> {
    let run = recover::look(session, state)?;
    let known = Latest { runs: run.number, ..Latest::default() };
    if let Some(receipt) = stored::read::<Receipt>(&run.receipt())? {
        return Ok(Latest {
            started_at: Some(receipt.started_at),
            harness: receipt.harness.map(|harness| harness.name),
            workspace: Some(receipt.workspace.display().to_string()),
            labels: receipt.labels,
            native_session_ids: receipt.native_session_ids,
            ending: Some(receipt.ending),
            usage: receipt.figures.usage,
            ..known
        });
    }
    let Some(record) = stored::read::<RunRecord>(&run.record())? else { return Ok(known) };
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

fn cells(Row { session, mut latest }: Row) -> Vec<String> {
    let state = match (&latest.error, &latest.ending) {
        (Some(error), _) => error.code.to_string(),
        (_, Some(ending)) => name_of(&ending.kind),
        _ => "running".into(),
    };
    let cells = [
        Some(session.to_string()),
        latest.started_at.and_then(|time| Some(time.get(..16)?.replace('T', " "))),
        latest.harness,
        Some(latest.runs.to_string()),
        Some(state),
        latest.usage.as_ref().map(summary::total),
        latest.native_session_ids.pop(),
        latest.workspace,
    ];
    cells.into_iter().map(|cell| cell.unwrap_or("-".into())).collect()
}
