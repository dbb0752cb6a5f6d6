//! Removes the spares that a run did not use, which is the longest part of a shutdown.
//! This only saves time: [`super::clear`] follows, and deals with whatever is left.

use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::clear::is_ours;
use crate::contract::shared_tmp::SharedDir;
use crate::parallel;
use crate::plan::RunPaths;
use crate::plan::shared_tmp::{self, Kind};

/// Another thread starts on the shelves while this one does `work`, and then both go on.
pub fn remove_spares_during<T>(
    dirs: &[SharedDir],
    paths: &RunPaths,
    work: impl FnOnce() -> T,
) -> T {
    let mut shelves = Vec::new();
    for dir in dirs {
        let pool = shared_tmp::pool(dir, paths);
        if is_ours(&pool) {
            shelves.extend(shared_tmp::shelves(dir).map(|shelf| (dir, pool.clone(), shelf)));
        }
    }
    if shelves.is_empty() {
        return work();
    }
    let next = AtomicUsize::new(0);
    let remove_rest = || {
        while let Some((dir, pool, shelf)) = shelves.get(next.fetch_add(1, Ordering::Relaxed)) {
            remove_shelf(dir, pool, *shelf);
        }
    };
    let ((), result) = parallel::both(remove_rest, || {
        let result = work();
        remove_rest();
        result
    });
    result
}

/// It opens nothing, so it cannot take the last descriptors from the making of the receipt.
fn remove_shelf(dir: &SharedDir, pool: &Path, shelf: usize) {
    for kind in Kind::ALL {
        for spare in kind.on_shelf(shelf, dir).map(|number| pool.join(kind.spare_name(number))) {
            let _ = match kind {
                Kind::Directory => fs::remove_dir(spare),
                Kind::File | Kind::Fifo => fs::remove_file(spare),
            };
        }
    }
    let _ = fs::remove_dir(pool.join(shelf.to_string()));
}
