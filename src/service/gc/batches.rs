//! Collects the records of batches. A job's worktree is the user's, and is only named.

use std::path::{Path, PathBuf};

use super::{Collector, Kind, Reason, idle_for, try_lock};
use crate::error::Result;
use crate::files::dir;
use crate::service::batch::Outcome;
use crate::session::stored;

impl Collector<'_> {
    /// Without its record a batch runs every job again, so room is made only with the records
    /// whose sessions are gone already.
    pub(super) fn batches(&mut self) -> Result<()> {
        for batch in dir::entries(&self.state.batches()).map(|entry| entry.path()) {
            if self.space.is_released(&batch) {
                continue;
            }
            let outcomes = outcomes(&batch);
            let sessions = outcomes.iter().filter_map(|outcome| outcome.session.clone());
            let is_alone = !sessions.map(|id| self.state.session(id)).any(|it| self.stays(&it));
            if !(self.is_old(idle_for([batch.clone()])) || (is_alone && self.is_over_size())) {
                continue;
            }
            let Some(_lock) = try_lock(&batch) else {
                self.spare(&batch, Reason::InUse);
                continue;
            };
            self.remove_path(&batch, Kind::Batch)?;
            let workspaces = outcomes.into_iter().filter_map(|it| it.workspace).map(PathBuf::from);
            for worktree in workspaces.filter(|dir| dir.join(".git").is_file()) {
                self.spare(&worktree, Reason::Worktree);
            }
        }
        Ok(())
    }
}

fn outcomes(batch: &Path) -> Vec<Outcome> {
    let files = dir::entries(batch).map(|entry| entry.path());
    let records = files.filter(|path| path.extension().is_some_and(|it| it == "json"));
    records.filter_map(|path| stored::read_history(&path).ok()?).collect()
}
