//! Finds and ends a subreaper's descendants. Only direct children are signalled: the pid of a
//! child that has not been reaped cannot be reused. Their children become direct in turn.

use std::collections::BTreeSet;
use std::fs;

use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::{Pid, getpid};

use crate::sys::process::{self, Status};
use crate::sys::{dir, signals};

/// How far past the newest listed process to look for one that has been forked since.
const CHASE: i32 = 64;
const PID_LIMIT: i32 = 1 << 22;

/// The letters that `/proc` has for a process's state.
pub(crate) const ZOMBIE: char = 'Z';
pub(crate) const STOPPED: char = 'T';
pub(crate) const TRAPPED: char = 't';

/// What `/proc/PID/stat` says of a process.
struct ProcessStatus {
    state: char,
    parent: Pid,
    flags: i64,
    /// A bit for each of the first 31 signals that has a handler.
    handled_signals: u64,
}

impl ProcessStatus {
    fn of(pid: Pid) -> Option<Self> {
        let line = fs::read(format!("/proc/{pid}/stat")).ok()?;
        // The command's name comes first, in brackets, and may hold anything.
        let after_name = str::from_utf8(line.rsplit(|&byte| byte == b')').next()?).ok()?;
        let fields: Vec<_> = after_name.split_whitespace().collect();
        // By their numbers in proc(5), where the name is the second.
        let field = |number: usize| fields.get(number - 3);
        Some(Self {
            state: field(3)?.chars().next()?,
            parent: Pid::from_raw(field(4)?.parse().ok()?),
            flags: field(9)?.parse().ok()?,
            handled_signals: field(34)?.parse().ok()?,
        })
    }
}

pub(crate) fn state_of(pid: Pid) -> Option<char> {
    Some(ProcessStatus::of(pid)?.state)
}

pub fn parent_of(pid: Pid) -> Option<Pid> {
    Some(ProcessStatus::of(pid)?.parent)
}

pub(crate) fn is_exiting(pid: Pid) -> bool {
    ProcessStatus::of(pid).is_some_and(|status| status.flags & i64::from(libc::PF_EXITING) != 0)
}

/// False only if the process is known to have no handler for `signal`.
pub(crate) fn may_handle(pid: Pid, signal: i32) -> bool {
    signal > libc::SIGSYS
        || ProcessStatus::of(pid).is_none_or(|it| it.handled_signals >> (signal - 1) & 1 != 0)
}

/// Has the keeper's first thread look at its children, and at whatever else it has been asked to.
pub(crate) fn wake_reaper() {
    // A process can always signal itself.
    let _ = kill(getpid(), Signal::SIGCHLD);
}

/// Whether `id` stands for a child of this process, or for a thread that it traces.
fn can_wait_for(id: Id) -> bool {
    let flags =
        WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT | WaitPidFlag::__WALL;
    waitid(id, flags) != Err(Errno::ECHILD)
}

pub(crate) fn has_children() -> bool {
    can_wait_for(Id::All)
}

/// A traced descendant whose parent cannot be read counts too. Its pid cannot be reused either.
fn is_child(pid: Pid) -> bool {
    let is_thread = || signals::send_to_thread(pid, pid, None) == Err(Errno::ESRCH);
    can_wait_for(Id::Pid(pid))
        && !is_thread()
        && parent_of(pid).is_none_or(|parent| parent == getpid())
}

/// Whether a process or a thread is one of the run's. Orphans come to the keeper, so all that the
/// agent started have it for an ancestor.
pub(crate) fn is_descendant(pid: Pid) -> bool {
    // The first test settles it for a thread that is traced.
    can_wait_for(Id::Pid(pid))
        || std::iter::successors(parent_of(pid), |&pid| parent_of(pid)).any(|it| it == getpid())
}

pub fn all_pids() -> Vec<Pid> {
    ids_in("/proc").collect()
}

/// The threads of the process that `thread` belongs to.
pub(crate) fn threads_of(thread: Pid) -> impl Iterator<Item = Pid> {
    ids_in(&format!("/proc/{thread}/task"))
}

fn ids_in(dir: &str) -> impl Iterator<Item = Pid> + use<> {
    let entries = dir::entries(dir.as_ref());
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).map(Pid::from_raw)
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
    let (mut listed, mut unlisted, mut hidden) = (Vec::new(), 0..0, Vec::new());
    if has_children() {
        listed = all_pids();
        unlisted = match listed.iter().max() {
            Some(newest) => newest.as_raw() + 1..newest.as_raw() + CHASE,
            // With no descriptor to spare for a listing, every pid is tried.
            None => 1..PID_LIMIT,
        };
        // With `hidepid`, /proc leaves out a child that is not dumpable.
        hidden = children_of(getpid().as_raw());
        hidden.retain(|&pid| !listed.contains(&Pid::from_raw(pid)));
    }
    let others = unlisted.chain(hidden).map(Pid::from_raw);
    listed.into_iter().chain(others).filter(|&pid| is_child(pid))
}

/// Kills and reaps every descendant but the `spared` children, and reports each.
pub fn kill_all(spared: &BTreeSet<Pid>, mut on_reaped: impl FnMut(Pid, Status)) {
    loop {
        let doomed = children().filter(|pid| !spared.contains(pid));
        let mut killed: BTreeSet<_> =
            doomed.filter(|&pid| kill(pid, Signal::SIGKILL).is_ok()).collect();
        if killed.is_empty() && (!spared.is_empty() || !has_children()) {
            return;
        }
        if killed.is_empty()
            && let Ok(Some((pid, status))) = process::wait(None, WaitPidFlag::WNOHANG)
            && status.is_end()
        {
            // It had ended by itself, and was missed.
            on_reaped(pid, status);
        }
        while let Some(&first) = killed.first() {
            // A traced process can be reaped only after its threads, so the keeper waits for any.
            let awaited = if spared.is_empty() { None } else { Some(first) };
            match process::wait(awaited, WaitPidFlag::empty()) {
                Ok(Some((pid, status))) if status.is_end() && killed.remove(&pid) => {
                    on_reaped(pid, status);
                }
                // Left as it is, a debugger would keep what it debugs from being reaped.
                Ok(Some((pid, Status::Trapped { .. }))) => _ = kill(pid, Signal::SIGKILL),
                Ok(_) => {}
                Err(_) => _ = killed.remove(&first),
            }
        }
    }
}
