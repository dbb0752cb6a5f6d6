//! Opening a file for reading, in a run that hides something inside a grant.
//!
//! Landlock cannot take a file out of a grant. Rules on its neighbours would follow their inodes,
//! and would leave no new program beside it executable. So Landlock lets such a run read hidden
//! files, and no open that can read is left to the kernel: the broker holds it to the grants.

use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::stat::{SFlag, makedev};
use nix::sys::statfs::{PROC_SUPER_MAGIC, fstatfs};
use nix::unistd::getsid;

use super::Judge;
use crate::broker::action::{Action, Decision, Rejection};
use crate::broker::inspection::{is_shielded, may_inspect};
use crate::broker::resolve::{End, ResolvedPath};
use crate::rules::{TERMINALS, covers, covers_in_any_case};
use crate::sys::dir::{self, open_exactly};
use crate::sys::held::HeldFile;
use crate::sys::{errno_of, lock};

/// `/dev/tty`, which stands for the terminal of whoever opens it.
const CONTROLLING_TERMINAL: u64 = makedev(5, 0);
/// The place of `tty_nr` among the fields that follow the name in `/proc/PID/stat`.
const TERMINAL_FIELD: usize = 4;
/// What `ps` and its kin read of every process, the keeper included.
const PUBLIC_IN_PROC: [&str; 7] =
    ["cgroup", "children", "cmdline", "comm", "stat", "statm", "status"];

/// Whether an open with these flags must not be left to the kernel.
pub fn is_screened(judge: &Judge, flags: OFlag) -> bool {
    judge.rules.hides_files() && flags & OFlag::O_ACCMODE != OFlag::O_WRONLY
}

/// Whether this is a hidden file, under whichever of its names.
pub fn is_linked(judge: &Judge, file: &HeldFile) -> bool {
    judge.inventory.hidden.contains_key(&file.id())
}

/// Whether a directory holds another name of a hidden file. One that cannot be searched may.
pub fn holds_link(judge: &Judge, root: &Path) -> bool {
    !judge.inventory.hidden.is_empty()
        && dir::walk(root).any(|inner| match inner.and_then(|it| HeldFile::at(&root.join(it))) {
            Ok(found) => found.is_some_and(|file| is_linked(judge, &file)),
            Err(_) => true,
        })
}

/// Opens in the kernel's place what would otherwise be left to it.
pub fn open(judge: &Judge, mut target: ResolvedPath, flags: OFlag) -> Decision {
    let file = target.existing()?;
    if file.is(SFlag::S_IFLNK) {
        let wants_directory = flags.contains(OFlag::O_DIRECTORY);
        return Err(if wants_directory { Errno::ENOTDIR } else { Errno::ELOOP }.into());
    }
    if !may_read(judge, &target, file)? {
        return Err(Errno::EACCES.into());
    }
    let is_terminal = file.is(SFlag::S_IFCHR) && file.stat.st_rdev == CONTROLLING_TERMINAL;
    if is_terminal && getsid(Some(judge.caller.thread))? != getsid(None)? {
        target = terminal_of_caller(judge)?;
    }
    Ok(Action::Open { target, flags, changes: false })
}

pub fn may_read(judge: &Judge, target: &ResolvedPath, file: &HeldFile) -> nix::Result<bool> {
    let (rules, path) = (judge.rules, &target.path);
    if is_linked(judge, file) || rules.hidden.iter().any(|it| covers_in_any_case(it, path)) {
        return Ok(false);
    }
    if rules.shielded.iter().any(|dir| covers(dir, path)) {
        let is_command = is_shielded(judge.caller.thread)?;
        return judge.caller.check().map(|()| !is_command);
    }
    if fstatfs(&file.fd)?.filesystem_type() == PROC_SUPER_MAGIC {
        let is_public = file.is_dir() || PUBLIC_IN_PROC.iter().any(|name| path.ends_with(name));
        if path.ends_with("mem") || !is_public && !may_inspect(judge.caller, &file.fd)? {
            return Ok(false);
        }
    }
    let is_in_memory = matches!(target.end, End::Unnamed)
        && file.stat.st_nlink == 0
        && path.as_os_str().as_encoded_bytes().starts_with(b"/memfd:");
    if !path.is_absolute() || is_in_memory || judge.inventory.inputs.contains(&file.id()) {
        return Ok(true);
    }
    if path.starts_with(TERMINALS) {
        return Ok(lock(&judge.inventory.terminals).contains(file));
    }
    let is_granted = rules.grants.iter().any(|grant| covers(&grant.path, path));
    let is_listable = file.is_dir() && rules.listable.iter().any(|dir| covers(dir, path));
    Ok(is_granted || is_listable || judge.scratch.contains(path) || rules.claimed.covers(path))
}

/// A caller in a session of its own has no terminal, or one that the run allocated.
fn terminal_of_caller(judge: &Judge) -> Result<ResolvedPath, Rejection> {
    let status = std::fs::read(format!("/proc/{}/stat", judge.caller.thread)).map_err(errno_of)?;
    let status = String::from_utf8_lossy(&status);
    let (_, fields) = status.rsplit_once(')').ok_or(Errno::ENXIO)?;
    let device = fields.split_whitespace().nth(TERMINAL_FIELD).and_then(|it| it.parse().ok());
    let device: u64 = device.ok_or(Errno::ENXIO)?;
    let terminals = open_exactly(Path::new(TERMINALS), OFlag::O_DIRECTORY)?;
    let found = ResolvedPath::named(terminals, libc::minor(device).to_string().into())?;
    let is_own = |file: &HeldFile| {
        file.stat.st_rdev == device && lock(&judge.inventory.terminals).contains(file)
    };
    if found.existing().is_ok_and(is_own) { Ok(found) } else { Err(Errno::ENXIO.into()) }
}
