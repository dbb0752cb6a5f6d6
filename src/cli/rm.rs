//! `rm`: removes sessions that are not running.

use std::path::PathBuf;

use serde_json::json;

use super::{Target, output};
use crate::error::{Code, Result};
use crate::evidence::receipt::Receipt;
use crate::plan::host::Host;
use crate::session::stored;
use crate::supervisor::recover;

#[derive(clap::Args)]
pub struct Rm {
    /// Sessions' ids or unique prefixes [default: this workspace's latest]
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
        for (session, state) in &found {
            // Recovery clears up after a killed run. A session too damaged for it can still go.
            let lock = match recover::lock(session, state) {
                Err(error) if error.code != Code::SessionBusy => session.lock()?,
                other => other?,
            };
            let receipts = session
                .runs()
                .into_iter()
                .filter_map(|run| stored::read::<Receipt>(&run.receipt()).ok()?);
            receipts
                .flat_map(|receipt| receipt.native_session_ids)
                .for_each(|id| state.forget_holder(&id, session));
            session.remove(&lock)?;
        }
        let ids: Vec<_> = found.iter().map(|(session, _)| &session.id).collect();
        if self.json {
            output::json(&json!({"removed": ids}))
        } else {
            output::lines(ids.iter().map(|id| format!("removed {id}")))
        }
    }
}
