//! `undo`: takes a run's changes back.

use std::path::PathBuf;

use super::args::EndedRun;
use super::{diff, output};
use crate::changes::restore::{self, Report};
use crate::error::{Code, Result};
use crate::plan::host::Host;
use crate::run::recover;
use crate::session::state::State;
use crate::text::printable;

const MAX_LISTED: usize = 20;

#[derive(clap::Args)]
pub struct Undo {
    #[command(flatten)]
    choice: EndedRun,
    /// Overwrite what changed after the run, too
    #[arg(short, long)]
    force: bool,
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
        if session.is_imported() {
            let what = format!("{} was imported, so its workspace is elsewhere", session.id);
            return Err(Code::UndoUnavailable.error(what, "Undo it where it ran."));
        }
        let state = State::new(&host.state_dir);
        let _lock = recover::lock(&session, &state)?;
        // Again, since a run that was live a moment ago was passed over for the one before it.
        let run = self.choice.find_in(&session, &state)?;
        let undo = restore::Undo::plan(&run)?.ok_or_else(|| diff::unobserved(&run))?;
        let (conflicts, redactor) = (&undo.report.conflicts, super::args::redactor_for(&session));
        if !conflicts.is_empty() && !self.force && !self.dry_run {
            let what =
                format!("{} changed after the run, so nothing was undone", count(conflicts.len()));
            let mut remedy: Vec<_> =
                listed("changed", conflicts).map(|line| printable(&redactor.text(&line))).collect();
            remedy.push(
                "Undo any later run first. --force overwrites them, and keeps a copy.".into(),
            );
            return Err(Code::UndoConflict.error(what, remedy.join("\n")));
        }
        let aside = session.dir.join(format!(
            "undone/{}-{}",
            run.number,
            jiff::Timestamp::now().as_millisecond()
        ));
        let report = if self.dry_run { undo.report } else { undo.apply(&aside)? };
        if self.json {
            return output::json(&report);
        }
        let mut lines = self.describe(&report);
        if report.restored.is_empty() && report.removed.is_empty() && run.number > 1 {
            lines.push(format!("For the run before it, add --run {}.", run.number - 1));
        }
        output::lines(lines.iter().map(|line| redactor.text(line)))
    }

    fn describe(&self, report: &Report) -> Vec<String> {
        let [restored, removed, conflict] = match self.dry_run {
            true => ["would restore", "would remove", "needs --force"],
            false => ["restored", "removed", "overwrote"],
        };
        let lists = [
            (restored, &report.restored),
            (removed, &report.removed),
            (conflict, &report.conflicts),
            ("not empty", &report.not_empty),
        ];
        let mut lines: Vec<_> =
            lists.into_iter().flat_map(|(label, paths)| listed(label, paths)).collect();
        lines.extend(
            report.left_out.iter().map(|it| format!("  {:<14}{}", "left out", it.describe())),
        );
        lines.extend(
            report
                .set_aside
                .iter()
                .map(|dir| format!("  {:<14}{}", "copies are in", dir.display())),
        );
        lines.push(match (report.restored.len(), report.removed.len()) {
            (0, 0) => "Nothing to undo.".into(),
            (back, gone) => {
                format!("In all: {restored} {}, {removed} {}.", count(back), count(gone))
            }
        });
        lines
    }
}

fn count(paths: usize) -> String {
    format!("{paths} path{}", if paths == 1 { "" } else { "s" })
}

fn listed<'a>(label: &'a str, paths: &'a [PathBuf]) -> impl Iterator<Item = String> + 'a {
    let more = paths.len().checked_sub(MAX_LISTED + 1).map(|more| format!("and {} more", more + 1));
    let names = paths.iter().take(MAX_LISTED).map(|path| path.display().to_string());
    names.chain(more).map(move |name| format!("  {label:<14}{name}"))
}
