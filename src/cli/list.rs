//! `list`: every session, with the state of its latest run.

use super::{output, summary};
use crate::error::Result;
use crate::plan::host::Host;
use crate::service::history::{self, Row};
use crate::session::state::State;
use crate::text::name_of;

#[derive(clap::Args)]
pub struct List {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl List {
    pub fn execute(self, host: &Host) -> Result<()> {
        let rows = history::list(&State::new(&host.state_dir))?;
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

fn cells(Row { session, mut latest, .. }: Row) -> Vec<String> {
    let state = match (&latest.error, &latest.ending) {
        (Some(error), _) => error.code.to_string(),
        (_, Some(ending)) => name_of(&ending.kind),
        _ if latest.running => "running".into(),
        _ => "-".into(),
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
