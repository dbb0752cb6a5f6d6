//! `gc`: removes sessions, caches and batches' records by age and by size.

use std::time::Duration;

use super::args::{age, size};
use super::output;
use crate::error::Result;
use crate::plan::host::Host;
use crate::service::gc::{self, Collected, Kind, Reason, Request};
use crate::session::state::State;
use crate::text::mib;

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("limit").required(true).multiple(true)))]
pub struct Gc {
    /// Remove what has been idle for longer, such as 30d
    #[arg(long, group = "limit", value_name = "DURATION", value_parser = age)]
    older_than: Option<Duration>,
    /// Remove caches and then the idlest sessions until the rest fits, such as 500M or 10G
    #[arg(long, group = "limit", value_name = "SIZE", value_parser = size)]
    max_size: Option<u64>,
    /// Also remove the sessions that hold the only copy of your work that `undo` overwrote
    #[arg(short, long)]
    force: bool,
    /// Say what would be removed
    #[arg(long)]
    dry_run: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Gc {
    pub fn execute(self, host: &Host) -> Result<()> {
        let Self { older_than: age, max_size: size, force, dry_run, json } = self;
        let request = Request { age, size, force, dry_run };
        let collected = gc::collect(&State::new(&host.state_dir), &request)?;
        output::either(json, &collected, &describe(&collected, &request))
    }
}

fn describe(collected: &Collected, request: &Request) -> Vec<String> {
    let verb = if request.dry_run { "would remove" } else { "removed" };
    let mut lines: Vec<_> = collected.removed.iter().map(|id| format!("{verb} {id}")).collect();
    for removed in &collected.removed_paths {
        let what = match removed.kind {
            Kind::Cache => "a cache",
            Kind::Batch => "a batch's record",
            Kind::Leftover => "a leftover",
        };
        lines.push(format!("{verb} {} ({what}, {})", removed.path.display(), mib(removed.bytes)));
    }
    for spared in &collected.spared {
        let why = match spared.reason {
            Reason::InUse => "it is in use",
            Reason::OnlyCopy => {
                "its undone/ may have the only copy of what `undo` overwrote; \
                 --force would remove that too"
            }
            Reason::Worktree => "a job's worktree may have work that is not committed",
        };
        lines.push(format!("kept {}: {why}", spared.path.display()));
    }
    let (count, freed) = (collected.removed.len(), mib(collected.freed_bytes));
    let sessions = if count == 1 { "session" } else { "sessions" };
    lines.push(format!(
        "{verb} {count} {sessions}, and {freed} in all; {} kept, and {} in all",
        collected.kept,
        mib(collected.kept_bytes)
    ));
    if request.size.is_some_and(|size| collected.kept_bytes > size) {
        lines.push("That is still over the limit. By its name in the state directory:".into());
        let parts = collected.kept_by_name.iter();
        lines.extend(parts.map(|(name, bytes)| format!("  {:>12}  {name}", mib(*bytes))));
    }
    lines
}
