//! Tells whether a command that keeps no transcript is doing anything, for the idle timeout.

use std::collections::BTreeSet;

use nix::unistd::Pid;
use stockade_keeper::tree;

/// How many bytes the descendants of `root` have written, to anything.
pub fn bytes_written(root: Pid) -> u64 {
    let with_parent = |pid| Some((pid, tree::parent_of(pid)?));
    let mut others: Vec<_> = tree::all_pids().into_iter().filter_map(with_parent).collect();
    let mut family = BTreeSet::from([root]);
    loop {
        let found: Vec<_> = others.extract_if(.., |(_, parent)| family.contains(parent)).collect();
        if found.is_empty() {
            break;
        }
        family.extend(found.into_iter().map(|(pid, _)| pid));
    }
    let written = |pid: &Pid| {
        let counters = std::fs::read_to_string(format!("/proc/{pid}/io")).ok()?;
        counters.lines().find_map(|line| line.strip_prefix("wchar: ")?.parse::<u64>().ok())
    };
    family.iter().filter_map(written).fold(0, u64::wrapping_add)
}
