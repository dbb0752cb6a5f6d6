//! `gc`: removes sessions by age and by size.

use std::time::Duration;

use super::args::{age, size};
use super::output;
use crate::error::Result;
use crate::plan::host::Host;
use crate::service::gc;
use crate::session::state::State;

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("limit").required(true).multiple(true)))]
pub struct Gc {
    /// Remove the sessions that have been idle for longer, such as 30d
    #[arg(long, group = "limit", value_name = "DURATION", value_parser = age)]
    older_than: Option<Duration>,
    /// Remove the idlest sessions until the rest fit, such as 500M or 10G
    #[arg(long, group = "limit", value_name = "SIZE", value_parser = size)]
    max_size: Option<u64>,
    /// Say what would be removed
    #[arg(long)]
    dry_run: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Gc {
    pub fn execute(self, host: &Host) -> Result<()> {
        let collected = gc::collect(
            &State::new(&host.state_dir),
            self.older_than,
            self.max_size,
            self.dry_run,
        )?;
        if self.json {
            return output::json(&collected);
        }
        let (verb, mib) = (if self.dry_run { "would remove" } else { "removed" }, |bytes| {
            bytes as f64 / f64::from(1 << 20)
        });
        let total = format!(
            "{verb} {} ({:.1} MiB); {} kept ({:.1} MiB)",
            collected.removed.len(),
            mib(collected.freed_bytes),
            collected.kept,
            mib(collected.kept_bytes)
        );
        output::lines(collected.removed.iter().map(|id| format!("{verb} {id}")).chain([total]))
    }
}
