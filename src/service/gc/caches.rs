//! Collects the workspaces' caches. A run fills one again, so they go before any session does.

use std::collections::HashSet;
use std::fs;
use std::path::PathBuf;

use serde::Deserialize;

use super::{ABANDONED_AFTER, Collector, Kind, Reason, idle_for};
use crate::error::{Context, Result};
use crate::files::dir::remove_tree;
use crate::files::ranges::beside;
use crate::plan::RunPaths;
use crate::session::{Session, stored};

impl Collector<'_> {
    pub(super) fn caches(&mut self) -> Result<()> {
        let caches = self.state.caches();
        if caches.is_empty() {
            return Ok(());
        }
        let mut used = HashSet::new();
        for session in self.state.session_dirs()?.iter().filter(|session| self.stays(session)) {
            used.extend(latest_cache(session));
        }

        // Launches wait while this is held, so each cache is only renamed under it.
        let launches = self.state.hold_back_launches()?;
        let (live, is_any_unknown) = self.live_caches()?;
        let mut caches: Vec<_> =
            caches.into_iter().map(|it| (idle_for([it.clone()]), it)).collect();
        caches.sort_by_key(|(idle, cache)| (used.contains(cache), std::cmp::Reverse(*idle)));
        let mut moved = Vec::new();
        let mut passing_bytes = 0;
        for (idle, cache) in caches {
            // Each change of a run's grants or keys makes another cache, so a workspace gathers them.
            let is_unused = !used.contains(&cache) && idle > ABANDONED_AFTER;
            if !(is_unused || self.is_old(idle) || self.is_over_size()) {
                continue;
            }
            if is_any_unknown || live.contains(&cache) {
                passing_bytes += self.space.of(&cache);
                self.spare(&cache, Reason::InUse);
                continue;
            }
            if !self.request.dry_run {
                // It keeps a cache's prefix, so that the next `gc` finishes what this one could not.
                let aside = beside(&cache, &format!(".removed-{}", std::process::id()));
                fs::rename(&cache, &aside).store("remove", &cache)?;
                moved.push(aside);
            }
            self.count_removed(&cache, Kind::Cache);
        }
        drop(launches);
        self.passing_bytes = passing_bytes;
        moved.iter().try_for_each(|aside| remove_tree(aside).store("remove", aside))
    }

    /// The caches of the runs that are going on, and whether one's record does not say.
    fn live_caches(&self) -> Result<(HashSet<PathBuf>, bool)> {
        let (mut live, mut is_any_unknown) = (HashSet::new(), false);
        for session in self.state.session_dirs()? {
            let is_open = session.latest_run().is_some_and(|run| !session.has_ended(&run));
            if is_open && matches!(session.try_lock(), Ok(None)) {
                let cache = latest_cache(&session);
                is_any_unknown |= cache.is_none();
                live.extend(cache);
            }
        }
        Ok((live, is_any_unknown))
    }
}

fn latest_cache(session: &Session) -> Option<PathBuf> {
    #[derive(Deserialize)]
    struct Record {
        place: RunPaths,
    }
    let record: Record = stored::read_history(&session.latest_run()?.record()).ok()??;
    Some(record.place.cache)
}
