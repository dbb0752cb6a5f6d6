//! Finds and ends a subreaper's descendants. Only direct children are signalled: the pid of a
//! child that has not been reaped cannot be reused. Their children become direct in turn.

use std::collections::BTreeSet;
use std::fs;

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;

use crate::files::dir;
use stockade_keeper::sys::process::{self, Change};

/// How far past the newest listed process to look for one that has been forked since.
const CHASE: i32 = 64;
const PID_LIMIT: i32 = 1 << 22;

fn peek(id: Id) -> bool {
    let flags =
        WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT | WaitPidFlag::__WALL;
    waitid(id, flags) != Err(nix::errno::Errno::ECHILD)
}

pub fn has_children() -> bool {
    peek(Id::All)
}

fn all_pids() -> Vec<i32> {
    let entries = dir::entries("/proc".as_ref());
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// Not every kernel has these lists.
pub fn children_of(pid: i32) -> Vec<i32> {
    let tasks = dir::entries(format!("/proc/{pid}/task").as_ref());
    let lists = tasks.filter_map(|task| fs::read_to_string(task.path().join("children")).ok());
    lists.collect::<String>().split_whitespace().filter_map(|pid| pid.parse().ok()).collect()
}

/// This process's children. Each is checked just before it is yielded, so that a process that
/// keeps forking and exiting is caught up with.
pub fn children() -> impl Iterator<Item = Pid> {
    let listed = has_children().then(all_pids);
    let unlisted = match listed.as_ref().map(|pids| pids.iter().max()) {
        None => 0..0,
        Some(Some(newest)) => newest + 1..newest + CHASE,
        // With no descriptor to spare, every pid is tried.
        Some(None) => 1..PID_LIMIT,
    };
    // With `hidepid`, /proc leaves out a child that is not dumpable.
    let hidden = listed.iter().flat_map(|listed| {
        children_of(std::process::id() as i32).into_iter().filter(|pid| !listed.contains(pid))
    });
    let hidden: Vec<_> = hidden.collect();
    let pids = listed.into_iter().flatten().chain(unlisted).chain(hidden);
    pids.map(Pid::from_raw).filter(|&pid| peek(Id::Pid(pid)))
}

/// Kills and reaps every descendant but the `spared` children, and reports each.
pub fn kill_all(spared: &BTreeSet<Pid>, mut reaped: impl FnMut(Pid, Change)) {
    loop {
        let doomed = children().filter(|pid| !spared.contains(pid));
        let killed: Vec<Pid> = doomed.filter(|&pid| kill(pid, Signal::SIGKILL).is_ok()).collect();
        if killed.is_empty() && (!spared.is_empty() || !has_children()) {
            return;
        }
        for pid in killed {
            if let Ok(Some((pid, change))) = process::wait(Some(pid), 0) {
                reaped(pid, change);
            }
        }
    }
}

/// The fields of `/proc/PID/stat` that follow the command's name.
fn stat(pid: i32) -> Option<Vec<String>> {
    let line = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let rest = &line[memchr::memrchr(b')', &line)? + 1..];
    Some(String::from_utf8_lossy(rest).split_whitespace().take(7).map(Into::into).collect())
}

pub fn is_stopped(pid: i32) -> bool {
    stat(pid).is_some_and(|fields| fields.first().is_some_and(|state| state == "T"))
}

pub fn is_exiting(pid: Pid) -> bool {
    let flags = stat(pid.as_raw()).and_then(|fields| fields.get(6)?.parse::<i64>().ok());
    flags.is_some_and(|flags| flags & i64::from(libc::PF_EXITING) != 0)
}

/// How many bytes the descendants of `root` have written, to anything.
pub fn bytes_written(root: Pid) -> u64 {
    let parent = |pid| Some((pid, stat(pid)?.get(1)?.parse().ok()?));
    let mut others: Vec<(i32, i32)> = all_pids().into_iter().filter_map(parent).collect();
    let mut family = BTreeSet::from([root.as_raw()]);
    loop {
        let found: Vec<_> = others.extract_if(.., |(_, parent)| family.contains(parent)).collect();
        if found.is_empty() {
            break;
        }
        family.extend(found.into_iter().map(|(pid, _)| pid));
    }
    let written = |pid: &i32| {
        let counters = fs::read_to_string(format!("/proc/{pid}/io")).ok()?;
        counters.lines().find_map(|line| line.strip_prefix("wchar: ")?.parse::<u64>().ok())
    };
    family.iter().filter_map(written).fold(0, u64::wrapping_add)
}
