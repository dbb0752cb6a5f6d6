//! Collects what killed processes and removed sessions have left behind.

use std::path::{Path, PathBuf};

use super::{ABANDONED_AFTER, Collector, Kind, idle_for, try_lock};
use crate::error::Result;
use crate::files::dir;
use crate::service::mcp::spill;
use crate::session::state::HISTORY;
use crate::session::stored::UNPLACED_PREFIX;

fn paths_in(dir: &Path) -> Vec<PathBuf> {
    dir::entries(dir).map(|entry| entry.path()).collect()
}

fn name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

impl Collector<'_> {
    pub(super) fn leftovers(&mut self) -> Result<()> {
        // Imports take turns, so what is there while none runs is a killed one's.
        if let Some(_turn) = try_lock(&self.state.incoming()) {
            for path in paths_in(&self.state.incoming()) {
                self.remove_path(&path, Kind::Leftover)?;
            }
        }
        let mut left = paths_in(self.state.root());
        left.retain(|path| name(path).starts_with(UNPLACED_PREFIX));
        left.extend(self.state.stale_pointers());
        left.retain(|path| idle_for([path.clone()]) > ABANDONED_AFTER);
        let spills = paths_in(&self.state.root().join(spill::DIR));
        left.extend(spills.into_iter().filter(|path| spill::abandoned_by(name(path)).is_some()));
        left.iter().try_for_each(|path| self.remove_path(path, Kind::Leftover))
    }

    /// A workspace's folder stays if it holds anything else, such as what the user accepted.
    pub(super) fn unused_workspaces(&mut self) -> Result<()> {
        for folder in self.state.unused_workspaces(|session| self.stays(session)) {
            let history = folder.join(HISTORY);
            let is_all =
                paths_in(&folder).iter().all(|it| *it == history || self.space.is_released(it));
            // Removing a cache has just changed the folder's own time.
            let latest_use = if history.exists() { history } else { folder.clone() };
            if is_all && idle_for([latest_use]) > ABANDONED_AFTER {
                let _launches = self.state.hold_back_launches()?;
                // A launch may have come in between, and has then made its cache.
                if self.request.dry_run || paths_in(&folder).iter().all(|it| it.ends_with(HISTORY))
                {
                    self.remove_path(&folder, Kind::Leftover)?;
                }
            }
        }
        Ok(())
    }
}
