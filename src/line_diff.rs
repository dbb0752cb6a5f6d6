//! Finds which lines differ between two texts.

use std::ops::Range;
use std::time::{Duration, Instant};

use similar::DiffTag;
use similar::algorithms::{Capture, Compact, Replace, myers};

/// Each stretch of old lines that is gone, with the stretch of new lines in its place.
/// After `timeout` the answer is still right, though no longer the shortest.
pub fn differences(
    old: &[&str],
    new: &[&str],
    timeout: Duration,
) -> Vec<(Range<usize>, Range<usize>)> {
    // Naming the algorithm keeps the crate's five others, a megabyte of code, out of the build.
    let mut capture = Compact::new(Replace::new(Capture::new()), old, new);
    let deadline = Some(Instant::now() + timeout);
    let Ok(()) = myers::diff_deadline(&mut capture, old, 0..old.len(), new, 0..new.len(), deadline);
    let operations = capture.into_inner().into_inner().into_ops();
    let kept = operations.iter().filter(|op| op.tag() == DiffTag::Equal);
    let kept = kept.map(|op| (op.old_range(), op.new_range()));
    let (mut found, mut old_end, mut new_end) = (Vec::new(), 0, 0);
    for (in_old, in_new) in kept.chain([(old.len()..old.len(), new.len()..new.len())]) {
        if old_end < in_old.start || new_end < in_new.start {
            found.push((old_end..in_old.start, new_end..in_new.start));
        }
        (old_end, new_end) = (in_old.end, in_new.end);
    }
    found
}
