//! `rm`: removes sessions that are not running.

use std::path::PathBuf;

use serde_json::json;

use super::args::Target;
use super::output;
use crate::error::Result;
use crate::plan::host::Host;
use crate::service::sessions;

#[derive(clap::Args)]
pub struct Rm {
    /// Sessions' ids or unique prefixes [default: this workspace's latest]
    #[arg(value_name = "SESSION")]
    sessions: Vec<String>,
    /// The workspace [default: the current directory]
    #[arg(short = 'C', value_name = "DIR")]
    workspace: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Rm {
    pub fn execute(self, host: &Host) -> Result<()> {
        let names = if self.sessions.is_empty() {
            vec![None]
        } else {
            self.sessions.into_iter().map(Some).collect()
        };
        let targets =
            names.into_iter().map(|session| Target { session, workspace: self.workspace.clone() });
        // Every name is checked before anything is removed.
        let mut found = targets.map(|target| target.find(host)).collect::<Result<Vec<_>>>()?;
        found.sort_by(|a, b| a.0.id.cmp(&b.0.id));
        found.dedup_by(|a, b| a.0.id == b.0.id);
        found.iter().try_for_each(|(session, state)| sessions::remove(session, state))?;
        let ids: Vec<_> = found.iter().map(|(session, _)| &session.id).collect();
        if self.json {
            output::json(&json!({"removed": ids}))
        } else {
            output::lines(ids.iter().map(|id| format!("removed {id}")))
        }
    }
}
