//! Adds up the memory that the tree holds and the kernel cannot take back, each page once.
//! Files' pages do not count, since they can be read again, and nor does unused address space.

use std::io::{BufRead, BufReader, ErrorKind};

use nix::sys::stat::makedev;
use nix::unistd::Pid;

use super::processes::Process;
use super::shared_memory::{Held, Object, Places};
use super::{number_after, read_lossy};

const KIB: u64 = 1024;
/// The lines of `/proc/PID/status` that add up to all of a process's memory but its files'.
const RESIDENT: [&str; 3] = ["RssAnon:", "RssShmem:", "VmSwap:"];

pub fn of(tree: &[Process], keeper: Pid, places: &Places) -> u64 {
    let held = Held::find(tree, keeper, places);
    let with_own_memory = tree.iter().filter(|process| !borrows_memory(process));
    held.bytes() + with_own_memory.map(|process| kib_of(process, &held)).sum::<u64>() * KIB
}

/// What the kernel's counters say of a tree. Unlike [`of`], reading them walks no page table, which
/// takes milliseconds and keeps the process from mapping memory meanwhile.
pub struct Counted {
    /// [`of`] cannot be more than this, which counts a shared page for each process.
    pub at_most: u64,
    /// The most that any one of the processes has had resident.
    pub largest: u64,
}

pub fn counted(tree: &[Process], keeper: Pid, places: &Places) -> Counted {
    let mut counted = Counted { at_most: Held::find(tree, keeper, places).bytes(), largest: 0 };
    for process in tree {
        let status = read_lossy(format!("{}/status", process.dir())).unwrap_or_default();
        counted.at_most += sum(&status, &RESIDENT) * KIB;
        counted.largest = counted.largest.max(sum(&status, &["VmHWM:"]) * KIB);
    }
    counted
}

fn sum(text: &str, labels: &[&str]) -> u64 {
    labels.iter().filter_map(|label| number_after(text, label)).sum()
}

/// A page that several processes map is divided among them.
fn kib_of(process: &Process, held: &Held) -> u64 {
    let dir = process.dir();
    match read_lossy(format!("{dir}/smaps_rollup")) {
        Ok(totals) => {
            let mut shared = sum(&totals, &["Pss_Shmem:"]);
            if shared > 0 && held.bytes() > 0 {
                shared = shared.saturating_sub(kib_mapped_of(&dir, held).unwrap_or(shared));
            }
            sum(&totals, &["Pss_Anon:", "SwapPss:"]) + shared
        }
        // A process that is not dumpable does not show which pages it shares, so all of them count.
        Err(error) if matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::NotFound) => {
            let status = read_lossy(format!("{dir}/status")).unwrap_or_default();
            sum(&status, &RESIDENT)
        }
        Err(_) => 0,
    }
}

/// The process's share of the objects that are counted whole.
fn kib_mapped_of(dir: &str, held: &Held) -> Option<u64> {
    let mappings = BufReader::new(std::fs::File::open(format!("{dir}/smaps")).ok()?);
    let (mut total, mut share, mut is_held) = (0, 0, false);
    for line in mappings.split(b'\n') {
        let line = line.ok()?;
        let line = String::from_utf8_lossy(&line);
        if let Some(object) = mapped_object(&line) {
            is_held = held.contains(object);
        } else if let Some(kib) = number_after(&line, "Pss:") {
            share = kib;
        } else if is_held && let Some(copied) = number_after(&line, "Anonymous:") {
            // What a private mapping has changed is no longer the object's.
            total += share.saturating_sub(copied);
        }
    }
    Some(total)
}

/// From the first line of a mapping: its addresses, mode, offset, device, inode and name.
fn mapped_object(line: &str) -> Option<Object> {
    let mut words = line.split_whitespace().skip(3);
    let (major, minor) = words.next()?.split_once(':')?;
    let hex = |digits| u64::from_str_radix(digits, 16).ok();
    let (device, inode) = (makedev(hex(major)?, hex(minor)?), words.next()?.parse().ok()?);
    if words.next().is_some_and(|name| name.starts_with("/SYSV")) {
        return Some(Object::Segment(inode));
    }
    Some(Object::File { device, inode })
}

/// Between `vfork` and `exec`, a child runs in its parent's memory and shows all of it as its own.
/// It shows the very same sizes too, while a real fork starts with few of its files' pages mapped.
fn borrows_memory(process: &Process) -> bool {
    let Some(parent) = process.forked_from else { return false };
    let sizes = |pid: Pid| -> Option<Vec<u64>> {
        let line = read_lossy(format!("/proc/{pid}/statm")).ok()?;
        line.split_whitespace().map(|size| size.parse().ok()).collect()
    };
    // The parent's other threads may change the sizes meanwhile.
    let (Some(before), Some(own), Some(after)) = (sizes(parent), sizes(process.pid), sizes(parent))
    else {
        return false;
    };
    let is_between = |(own, (a, b)): (&u64, (&u64, &u64))| (a.min(b)..=a.max(b)).contains(&own);
    own.iter().any(|&size| size > 0) && own.iter().zip(before.iter().zip(&after)).all(is_between)
}
