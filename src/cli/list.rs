//! `list`: the sessions, with the state of each one's latest run, or what they used.

mod filter;
mod usage;

use super::{output, summary};
use crate::error::Result;
use crate::plan::host::Host;
use crate::redact::Redactor;
use crate::service::history::{self, Row};
use crate::session::state::State;
use crate::text::name_of;

#[derive(clap::Args)]
pub struct List {
    #[command(flatten)]
    filter: filter::Filter,
    /// Total the tokens of all the chosen sessions' runs, by UTC day and model
    #[arg(long)]
    usage: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl List {
    pub fn execute(self, host: &Host) -> Result<()> {
        let state = State::new(&host.state_dir);
        let mut rows = history::list(&state)?;
        // Nothing says that a session which cannot be read is not one of those asked for.
        rows.retain(|row| row.latest.error.is_some() || self.filter.admits(&row.latest));
        if self.usage {
            return usage::print(&rows, &state, self.json);
        } else if self.json {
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
            .chain(history::in_parallel(&rows, |row| cells(row, &state)))
            .collect();
        output::table(&table)
    }
}

fn cells(Row { session, latest, .. }: &Row, state: &State) -> Vec<String> {
    // It is the one cell that the agent can choose.
    let native_id = latest.native_session_ids.last().and_then(|id| {
        let session = state.session(session.clone());
        Some(Redactor::of(&session).ok()?.text(id).into_owned())
    });
    let state = match (&latest.error, &latest.ending) {
        (Some(error), _) => error.code.to_string(),
        (_, Some(ending)) => name_of(&ending.kind),
        _ if latest.running => "running".into(),
        _ => "-".into(),
    };
    let cells = [
        Some(session.to_string()),
        latest.started_at.as_ref().and_then(|time| Some(time.get(..16)?.replace('T', " "))),
        latest.harness.clone(),
        Some(latest.runs.to_string()),
        Some(state),
        latest.usage.as_ref().map(summary::total),
        native_id,
        latest.workspace.clone(),
    ];
    cells.into_iter().map(|cell| cell.unwrap_or("-".into())).collect()
}
