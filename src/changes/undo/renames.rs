//! A renamed file of which there is no copy keeps the name that it has until it is back under the
//! other. Else a staged file, which looks like litter, would for a moment be all that is left of it.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use super::history::Operation;
use crate::changes::version::{MAX_SMALL, is_dir};

#[derive(Default)]
pub struct Renames {
    /// The moves that take such a name away, in the order in which they follow all the others.
    pub late: Vec<usize>,
    /// The names that cannot wait, as when two files were swapped. Those files need a copy.
    pub early: HashSet<PathBuf>,
}

impl Renames {
    pub fn of(operation: &Operation, pending: &BTreeSet<usize>, run: &Path) -> Self {
        let is_in_the_way = |path: &Path| {
            let planned = operation.move_at(path);
            planned.is_some_and(|it| {
                it.target.is_some() && is_dir(it.target.as_ref()) != is_dir(it.now.as_ref())
            })
        };
        let mut renames = Self::default();
        // For each move that brings such a file back, the one that takes its other name.
        let mut followers = BTreeMap::new();
        for &at in pending {
            let planned = &operation.moves[at];
            let (Some(twin), Some(target)) = (&planned.twin, &planned.target) else { continue };
            if target.length <= MAX_SMALL || !target.lacks_copy(run) {
                continue;
            }
            let follower = operation.moves.binary_search_by(|it| it.path.cmp(twin));
            if twin.ancestors().any(is_in_the_way) {
                renames.early.insert(twin.clone());
            } else {
                followers.extend(follower.map(|follower| (at, follower)));
            }
        }
        let mut waiting: BTreeSet<_> = followers.values().copied().collect();
        let first: Vec<_> = followers.keys().filter(|at| !waiting.contains(at)).collect();
        for mut at in first {
            while let Some(next) = followers.get(at).filter(|next| waiting.remove(next)) {
                renames.late.push(*next);
                at = next;
            }
        }
        renames.early.extend(waiting.into_iter().map(|at| operation.moves[at].path.clone()));
        renames
    }
}
