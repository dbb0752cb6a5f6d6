//! `undo` and `redo`: take a run's changes back, and bring them back.

use std::path::PathBuf;

use super::args::{EndedRun, Target, redactor_for};
use super::output;
use crate::changes::undo::{Manner, OnConflict, Report, Start};
use crate::error::Result;
use crate::plan::host::Host;
use crate::redact::Redactor;
use crate::service::undo::{conflict, count, hold, listed, orphans, pruned, undoing};
use crate::session::state::State;

#[derive(clap::Args)]
pub struct Undo {
    #[command(flatten)]
    choice: EndedRun,
    /// Take back only step N and all after it
    #[arg(long, value_name = "N", group = "start")]
    from_step: Option<usize>,
    /// Take back only what was done for the last prompt
    #[arg(long, group = "start")]
    last_turn: bool,
    #[command(flatten)]
    options: Options,
    /// Only these files and directories, relative to the workspace
    #[arg(last = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
}

#[derive(clap::Args)]
pub struct Redo {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
struct Options {
    /// Overwrite someone else's changes where they cannot be merged, and keep a copy
    #[arg(short, long, group = "conflicts")]
    force: bool,
    /// Leave such files as they are, and do the rest
    #[arg(long, group = "conflicts")]
    skip_conflicts: bool,
    /// Say what would be done
    #[arg(long)]
    dry_run: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Undo {
    pub fn execute(self, host: &Host) -> Result<()> {
        let (session, _) = self.choice.find(host)?;
        let state = State::new(&host.state_dir);
        let lock = hold(&session, &state)?;
        // Again, since a run that was live a moment ago was passed over for the one before it.
        let run = self.choice.find_in(&session, &state)?;
        let redactor = redactor_for(&session);
        let start = Start::of(self.from_step, self.last_turn);
        let report =
            undoing(&session, &lock, self.options.manner(), host).undo(&run, start, &self.paths)?;
        let next = match report.is_empty() {
            true if run.number > 1 => {
                Some(format!("For the run before it, add --run {}.", run.number - 1))
            }
            false if !self.options.dry_run => Some("`stockade redo` takes this back.".into()),
            _ => None,
        };
        self.options.print(&report, "undo", next, &redactor)
    }
}

impl Redo {
    pub fn execute(self, host: &Host) -> Result<()> {
        let (session, state) = self.target.find(host)?;
        let lock = hold(&session, &state)?;
        let redactor = redactor_for(&session);
        let report = undoing(&session, &lock, self.options.manner(), host).redo()?;
        self.options.print(&report, "redo", None, &redactor)
    }
}

impl Options {
    fn manner(&self) -> Manner {
        Manner {
            on_conflict: OnConflict::of(self.force, self.skip_conflicts),
            is_dry_run: self.dry_run,
        }
    }

    fn print(
        &self,
        report: &Report,
        verb: &str,
        next: Option<String>,
        redactor: &Redactor,
    ) -> Result<()> {
        if report.is_stopped {
            return Err(conflict(report, redactor));
        } else if self.json {
            return output::json(report);
        }
        let [restored, removed, merged, overwrote, orphaned] = match self.dry_run {
            true => {
                ["would restore", "would remove", "would merge", "needs --force", "would orphan"]
            }
            false => ["restored", "removed", "merged", "overwrote", "orphaned"],
        };
        let lists = [
            (restored, &report.restored),
            (removed, &report.removed),
            (merged, &report.merged),
            (if self.skip_conflicts { "skipped" } else { overwrote }, &report.conflicts),
            ("not empty", &report.not_empty),
        ];
        let mut lines: Vec<_> =
            lists.into_iter().flat_map(|(label, paths)| listed(label, paths)).collect();
        lines.extend(orphans(report, orphaned).chain(pruned(report)));
        for left_out in &report.left_out {
            lines.push(format!("  {:<14}{}", "left out", left_out.describe()));
        }
        if let Some(dir) = &report.set_aside {
            lines.push(format!("  {:<14}{}", "copies are in", dir.display()));
        }
        let (back, gone) = (count(report.restored.len()), count(report.removed.len()));
        lines.push(match report.is_empty() {
            true => format!("Nothing to {verb}."),
            false => format!("In all: {restored} {back}, {removed} {gone}."),
        });
        output::lines(lines.iter().chain(&next).map(|line| redactor.text(line)))
    }
}
