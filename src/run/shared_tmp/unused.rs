//! Removes the spares that a run did not use, which is the longest part of a shutdown.
//! This only saves time: [`super::clear`] follows, and deals with whatever is left.

use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use nix::unistd::{UnlinkatFlags, unlinkat};

use super::clear::is_ours;
use crate::contract::shared_tmp::SharedDir;
use crate::files::dir::{Dir, split};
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
            let _ = remove_shelf(dir, pool, *shelf);
        }
    };
    let ((), result) = parallel::both(remove_rest, || {
        let result = work();
        remove_rest();
        result
    });
    result
}

/// It follows no link, and holds one descriptor at a time, since the receipt may need the rest.
fn remove_shelf(dir: &SharedDir, pool: &Path, shelf: usize) -> io::Result<()> {
    let path = shared_tmp::shelf_path(pool, shelf);
    let held = Dir::open_exactly(&path)?;
    for kind in Kind::ALL {
        let flags = match kind {
            Kind::Directory => UnlinkatFlags::RemoveDir,
            Kind::File | Kind::Fifo => UnlinkatFlags::NoRemoveDir,
        };
        for number in kind.on_shelf(shelf, dir) {
            // One that was used is gone.
            let _ = unlinkat(&held, kind.spare_name(number).as_str(), flags);
        }
    }
    drop(held);
    Ok(unlinkat(Dir::open_exactly(pool)?, split(&path)?.1, UnlinkatFlags::RemoveDir)?)
}
