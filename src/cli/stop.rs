//! `stop`: ends a live run, and returns once it has its receipt.

use serde_json::json;

use super::args::Target;
use super::output;
use crate::error::Result;
use crate::plan::host::Host;
use crate::run::recover;

#[derive(clap::Args)]
pub struct Stop {
    #[command(flatten)]
    target: Target,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Stop {
    pub fn execute(self, host: &Host) -> Result<()> {
        let (session, state) = self.target.find(host)?;
        let stopped = recover::stop(&session, &state)?;
        match (self.json, stopped) {
            (true, _) => output::json(&json!({"session": session.id, "stopped": stopped})),
            (false, true) => output::lines([format!("stopped {}", session.id)]),
            (false, false) => output::lines([format!("{} is not running", session.id)]),
        }
    }
}
