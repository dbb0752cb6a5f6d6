//! Opening a file.

use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::stat::{SFlag, makedev};
use nix::unistd::{AccessFlags, access};

use super::shared::{self, Needs};
use super::{Judge, hidden, refuse};
use crate::broker::action::{Action, Decision, Node, Reply};
use crate::broker::call::{At, Open};
use crate::broker::inspection::is_own_name;
use crate::broker::resolve::{Follow, ResolvedPath};
use crate::confine::trapped::WRITE_INTENT;
use crate::record::denials::Denials;
use crate::record::entry::Operation;
use crate::rules::{Region, TERMINALS};
use crate::sys::{fd::proc_path, held::HeldFile, lock};

/// Programs set these in `/proc` for themselves at start-up, and carry on when they cannot.
/// Refusing one is not worth a line in the receipt.
const SELF_SETTINGS: [&str; 2] = ["coredump_filter", "oom_score_adj"];
/// The device that allocates terminals, `/dev/ptmx`.
const TERMINAL_MASTER: u64 = makedev(5, 2);
const MAX_SHEBANG: usize = 256;
const EXCLUSIVE: OFlag = OFlag::O_CREAT.union(OFlag::O_EXCL);

pub fn open(judge: &Judge, call: &Open) -> Decision {
    if call.flags.contains(OFlag::O_PATH) {
        return Ok(Action::PROCEED);
    }
    match decide(judge, call)? {
        // Another thread could swap the path for a hidden one, so this holds whatever was decided.
        Action::Reply(Reply::Proceed | Reply::ProceedAndBlock { .. })
            if hidden::is_screened(judge, call.flags) =>
        {
            Err(Errno::EACCES.into())
        }
        action => Ok(action),
    }
}

fn decide(judge: &Judge, call: &Open) -> Decision {
    let resolved = judge.resolve(&call.at, follow(call), call.restrictions);
    let only_reads = call.flags.bits() & WRITE_INTENT == 0;
    let decision = match resolved {
        Ok(target) if only_reads => read(judge, target, call.flags),
        Ok(target) => write(judge, target, call),
        Err(_) if only_reads && !judge.rules.hides_files() => Ok(Action::PROCEED),
        Err(errno) => Err(errno.into()),
    };
    // The kernel reserves the descriptor first, so an open that has no room changes nothing.
    if !matches!(decision, Ok(Action::Reply(_))) && judge.caller.is_out_of_descriptors() {
        return Err(Errno::EMFILE.into());
    }
    decision
}

fn follow(call: &Open) -> Follow {
    let stops_at_link = call.flags.contains(OFlag::O_NOFOLLOW) || call.flags.contains(EXCLUSIVE);
    match (call.flags.contains(OFlag::O_CREAT), stops_at_link) {
        (true, true) => Follow::Never,
        (true, false) => Follow::UnlessSlash,
        (false, true) if !call.at.ends_in_slash() => Follow::Never,
        (false, _) => Follow::Always,
    }
}

/// With both bits set a file is opened for neither reading nor writing, and Landlock checks neither.
fn is_for_writing(flags: OFlag) -> bool {
    matches!(flags & OFlag::O_ACCMODE, OFlag::O_WRONLY | OFlag::O_RDWR)
}

/// Whether Landlock can be left to check it. Before Linux 6.2, it lets an open that is not for
/// writing truncate any readable file.
fn landlock_checks(flags: OFlag) -> bool {
    is_for_writing(flags) || !flags.contains(OFlag::O_TRUNC)
}

/// Leaves the call to the kernel, where opening one end of a FIFO waits for the other.
fn proceed(judge: &Judge, target: ResolvedPath, flags: OFlag) -> Decision {
    if hidden::is_screened(judge, flags) {
        return hidden::open(judge, target, flags);
    }
    Ok(Action::Reply(leave_to_kernel(&target, flags)))
}

fn leave_to_kernel(target: &ResolvedPath, flags: OFlag) -> Reply {
    let is_fifo =
        target.existing().is_ok_and(|file| file.is(SFlag::S_IFIFO)) && target.path.is_absolute();
    let may_block = is_fifo && !flags.intersects(OFlag::O_NONBLOCK | OFlag::O_RDWR);
    if may_block { Reply::ProceedAndBlock { socket: None } } else { Reply::Proceed }
}

/// Records a read that only the rules stand in the way of. This decides nothing.
pub fn trace_read(judge: &Judge, call: &Open, executes: bool, denials: &Denials) -> Option<Reply> {
    let target = judge.resolve(&call.at, follow(call), call.restrictions).ok()?;
    let (file, path) = (target.existing().ok()?, &target.path);
    let fails_anyway = file.is(SFlag::S_IFLNK)
        || call.flags.contains(OFlag::O_DIRECTORY) && !file.is_dir()
        || access(&proc_path(&file.fd), AccessFlags::R_OK).is_err();
    // In /proc, it is the kernel that decides whose entries may be read.
    let is_exempt =
        path.starts_with("/proc") || judge.rules.substitutes.iter().any(|it| it.path == *path);
    if !fails_anyway && !is_exempt && hidden::may_read(judge, &target, file) == Ok(false) {
        denials.add(Operation::Read, path);
    } else if executes && let Some(at) = interpreter(file) {
        trace_read(judge, &Open { at, ..*call }, false, denials);
    }
    Some(leave_to_kernel(&target, call.flags))
}

/// The program that a script's first line names, which the kernel opens with no call.
fn interpreter(file: &HeldFile) -> Option<At> {
    let mut head = [0; MAX_SHEBANG];
    let script = file.is(SFlag::S_IFREG).then(|| file.open(OFlag::O_NONBLOCK))?.ok()?;
    let length = nix::unistd::read(script, &mut head).ok()?;
    let line = head[..length].strip_prefix(b"#!")?.trim_ascii_start();
    Some(At::Path(libc::AT_FDCWD, line.split(u8::is_ascii_whitespace).next()?.into()))
}

/// The broker opens for reading only what Landlock cannot hold a rule for: a granted file that is
/// replaced when it is saved, or a granted path that did not exist at launch.
fn read(judge: &Judge, target: ResolvedPath, flags: OFlag) -> Decision {
    if let Some(substitute) = judge.rules.substitutes.iter().find(|it| it.path == target.path) {
        return Ok(Action::OpenInMemory { content: substitute.text.clone(), flags });
    }
    if judge.rules.hides_files() {
        return hidden::open(judge, target, flags);
    }
    let is_plain = target.existing().is_ok_and(|file| file.is(SFlag::S_IFREG) || file.is_dir());
    let is_granted = || {
        judge.rules.files.iter().any(|granted| target.path.starts_with(granted))
            || judge.scratch.contains(&target.path)
    };
    if judge.rules.traps_reads && is_plain && is_granted() {
        return Ok(Action::Open { target, flags, changes: false });
    }
    proceed(judge, target, flags)
}

fn write(judge: &Judge, target: ResolvedPath, call: &Open) -> Decision {
    let flags = call.flags;
    let is_claimed = judge.rules.claimed.covers(&target.path);
    let needs_broker = is_claimed || target.is_translated || hidden::is_screened(judge, flags);
    if judge.rules.is_own(&target.path) && landlock_checks(flags) && !needs_broker {
        return proceed(judge, target, flags);
    }
    if flags.contains(OFlag::O_CREAT) && target.ends_in_slash && target.name().is_some() {
        return Err(Errno::EISDIR.into());
    }
    let errno = match target.occupant()? {
        None if flags.contains(OFlag::O_CREAT) => {
            return judge.create(target, SFlag::S_IFREG, flags.contains(EXCLUSIVE), |dir| {
                Ok(Node::File { flags, mode: judge.new_mode(dir, call.mode)? })
            });
        }
        None => Errno::ENOENT,
        Some(_) if flags.contains(EXCLUSIVE) => Errno::EEXIST,
        Some(file) if flags.contains(OFlag::O_DIRECTORY) && !file.is_dir() => Errno::ENOTDIR,
        Some(_) if flags.contains(OFlag::O_TMPFILE) => return unnamed(judge, target, call),
        Some(file) if file.is(SFlag::S_IFLNK) => Errno::ELOOP,
        Some(file) if file.is_dir() => Errno::EISDIR,
        // `O_CREAT` alone, on a file that is there.
        Some(_) if !is_for_writing(flags) && landlock_checks(flags) => {
            return read(judge, target, flags);
        }
        Some(_) => return existing(judge, target, flags),
    };
    Err(errno.into())
}

fn existing(judge: &Judge, target: ResolvedPath, flags: OFlag) -> Decision {
    let (file, path) = (target.existing()?, &target.path);
    if path.is_absolute() && judge.may_alter(&target, file) {
        // Writing to a FIFO changes nothing that lasts.
        if file.is(SFlag::S_IFREG) && shared::is_shared(judge, path, file) {
            return shared::unshare(target, Needs::WritePermission, Operation::Write);
        }
        return Ok(Action::Open { target, flags, changes: true });
    }
    if landlock_checks(flags) {
        if judge.inventory.outputs.contains(&file.id()) || target.is_nameless() {
            return proceed(judge, target, flags);
        }
        if judge.rules.region(path) == Region::Device {
            return device(judge, target, flags);
        }
    }
    if judge.rules.region(path) == Region::Outside && is_own_name(judge.caller, path)? {
        return Ok(Action::Open { target, flags: flags - OFlag::O_TRUNC, changes: false });
    }
    if path.starts_with("/proc") && SELF_SETTINGS.iter().any(|name| path.ends_with(name)) {
        return Err(Errno::EACCES.into());
    }
    refuse(Operation::Write, path)
}

/// Landlock could only grant all of `/dev/pts`, the user's other terminals included. So the broker
/// allocates the agent's terminals, and opens only those.
fn device(judge: &Judge, target: ResolvedPath, flags: OFlag) -> Decision {
    let file = target.existing()?;
    if file.stat.st_rdev == TERMINAL_MASTER {
        Ok(Action::OpenTerminal { master: target.path, flags })
    } else if !target.path.starts_with(Path::new(TERMINALS)) {
        proceed(judge, target, flags)
    } else if lock(&judge.inventory.terminals).contains(file) {
        Ok(Action::Open { target, flags, changes: false })
    } else {
        refuse(Operation::Write, &target.path)
    }
}

/// `O_TMPFILE` is allowed wherever a temporary file is. Its name is judged when it gets one.
fn unnamed(judge: &Judge, dir: ResolvedPath, call: &Open) -> Decision {
    let is_shared = judge.rules.shared_dirs.contains(&dir.path);
    if !is_shared && judge.lifetime(&dir.path.join("unnamed"), SFlag::S_IFREG, true).is_err() {
        return refuse(Operation::Write, &dir.path);
    }
    let mode = judge.new_mode(&dir.existing()?.fd, call.mode)?;
    Ok(Action::OpenUnnamed { dir, flags: call.flags, mode })
}
