//! `fork`: a copy of a session that goes on by itself.

use serde_json::json;

use super::args::Target;
use super::output;
use crate::error::Result;
use crate::plan::host::Host;
use crate::service::Service;

#[derive(clap::Args)]
pub struct Fork {
    #[command(flatten)]
    target: Target,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Fork {
    pub fn execute(self, host: &Host) -> Result<()> {
        let (parent, _) = self.target.find(host)?;
        let fork = Service::new(host)?.fork(&parent)?;
        if self.json {
            output::json(&json!({"session": fork.id, "forked_from": parent.id}))
        } else {
            output::lines([fork.id.as_str()])
        }
    }
}
