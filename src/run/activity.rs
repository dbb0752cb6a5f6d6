//! Tells whether a command that keeps no transcript is doing anything, for the idle timeout.

use std::collections::BTreeSet;

use nix::unistd::Pid;
use stockade_keeper::tree;

/// Each comes after its parent.
pub fn descendants(root: Pid) -> Vec<Pid> {
    let with_parent = |pid| Some((pid, tree::parent_of(pid)?));
    let mut others: Vec<_> = tree::all_pids().into_iter().filter_map(with_parent).collect();
    let (mut all, mut parents) = (Vec::new(), BTreeSet::from([root]));
    while !parents.is_empty() {
        let children = others.extract_if(.., |(_, parent)| parents.contains(parent));
        parents = children.map(|(pid, _)| pid).collect();
        all.extend(&parents);
    }
    all
}

/// How many bytes `root` and its descendants have written, to anything.
pub fn bytes_written(root: Pid) -> u64 {
    let written = |pid: &Pid| {
        let counters = std::fs::read_to_string(format!("/proc/{pid}/io")).ok()?;
        counters.lines().find_map(|line| line.strip_prefix("wchar: ")?.parse::<u64>().ok())
    };
    descendants(root).iter().chain([&root]).filter_map(written).fold(0, u64::wrapping_add)
}
