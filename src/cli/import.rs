//! `import`: adds the sessions in bundles to those here.

use std::path::PathBuf;

use serde_json::json;

use super::output;
use super::verify::{Demands, about, open};
use crate::bundle::import::{Imported, import};
use crate::error::Result;
use crate::plan::host::Host;
use crate::receipt::seal::report::Status;
use crate::session::state::State;

#[derive(clap::Args)]
pub struct Import {
    /// Files from `stockade export --format bundle`
    #[arg(required = true, value_name = "BUNDLE")]
    bundles: Vec<PathBuf>,
    #[command(flatten)]
    demands: Demands,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Import {
    /// One shard's bad bundle does not keep the others out.
    pub fn execute(self, host: &Host) -> Result<()> {
        let (state, demand) = (State::new(&host.state_dir), self.demands.read()?);
        let (mut imported, mut refused) = (Vec::new(), Vec::new());
        for path in &self.bundles {
            let one = |file| import(file, &state, self.demands.max_size, &demand);
            match open(path).and_then(|file| one(file).map_err(|error| about(path, error))) {
                Ok(one) => imported.push(one),
                Err(error) => refused.push(error),
            }
        }
        for one in imported.iter().filter(|one| one.status != Status::Intact) {
            output::warning(&format!("{} has runs whose evidence cannot be checked", one.session));
        }
        let lines: Vec<_> = imported.iter().map(describe).collect();
        output::either(self.json, &json!({"imported": imported, "refused": refused}), &lines)?;
        let last = refused.pop();
        refused.iter().for_each(output::error);
        last.map_or(Ok(()), Err)
    }
}

fn describe(Imported { session, runs, runs_added, .. }: &Imported) -> String {
    match (runs - runs_added + 1, runs_added) {
        (_, 0) => format!("{session} is here already"),
        (_, 1) => format!("imported {session}, run {runs}"),
        (first, _) => format!("imported {session}, runs {first} to {runs}"),
    }
}
