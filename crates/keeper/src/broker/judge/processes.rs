//! Other processes and System V objects. The kernel lets a user reach all of their own, so the
//! broker narrows that to the run's.

use std::path::Path;

use nix::errno::Errno;
use nix::sys::signal::kill;
use nix::unistd::{Pid, getpgid};

use super::{Judge, refuse};
use crate::broker::action::{Action, Decision, Reply};
use crate::broker::call::{ProcessCall, Processes};
use crate::record::entry::Operation;
use crate::sys::ipc::Object;
use crate::sys::lock;
use crate::tree;

pub fn decide(judge: &Judge, call: &ProcessCall) -> Decision {
    match *call {
        // Signal 0 only asks whether a process is there, which is not worth a line in the receipt.
        ProcessCall::Signal { to: Processes::One(pid), signal: 0 } if is_outside(pid) => {
            Err(Errno::EPERM.into())
        }
        ProcessCall::Adjust(Processes::One(pid))
        | ProcessCall::Signal { to: Processes::One(pid), .. } => one(pid),
        ProcessCall::Adjust(many) => match members(judge, many)? {
            Members { has_others: false, .. } => Ok(Action::PROCEED),
            _ => refuse_many(many),
        },
        // The agent is in the caller's process group, and a shell's `kill 0` has to reach the rest.
        ProcessCall::Signal { to, signal } => match members(judge, to)? {
            Members { has_others: false, .. } => Ok(Action::PROCEED),
            Members { own, .. } if own.is_empty() => refuse_many(to),
            Members { own, .. } => Ok(Action::Signal { to: own, signal }),
        },
        ProcessCall::GetIpc(request) => Ok(Action::GetIpc(request)),
        ProcessCall::UseIpc(object) => use_ipc(judge, object),
        ProcessCall::AskLimits => Ok(Action::PROCEED),
    }
}

fn is_outside(pid: Pid) -> bool {
    pid.as_raw() > 0 && !tree::is_descendant(pid) && kill(pid, None) != Err(Errno::ESRCH)
}

fn one(pid: Pid) -> Decision {
    // 0 means the caller, and the kernel rejects a negative id.
    if pid.as_raw() <= 0 || tree::is_descendant(pid) {
        Ok(Action::PROCEED)
    } else if is_outside(pid) {
        refuse(Operation::Process, Path::new(&format!("process {pid}")))
    } else {
        // Left to the kernel, the call could meet a process that has started since.
        Err(Errno::ESRCH.into())
    }
}

fn refuse_many(many: Processes) -> Decision {
    let target = match many {
        Processes::Group(group) => format!("process group {group}"),
        _ => "every process".into(),
    };
    refuse(Operation::Process, Path::new(&target))
}

struct Members {
    own: Vec<Pid>,
    has_others: bool,
}

fn members(judge: &Judge, many: Processes) -> nix::Result<Members> {
    let mut all = tree::all_pids();
    let Processes::Group(mut group) = many else {
        let caller = judge.caller.process()?;
        all.retain(|&pid| pid != caller && tree::is_descendant(pid));
        return Ok(Members { own: all, has_others: true });
    };
    if group.as_raw() == 0 {
        group = getpgid(Some(judge.caller.thread))?;
    }
    all.retain(|&pid| getpgid(Some(pid)) == Ok(group));
    if all.is_empty() {
        return Err(Errno::ESRCH);
    }
    let (own, others): (Vec<_>, Vec<_>) =
        all.into_iter().partition(|&pid| tree::is_descendant(pid));
    Ok(Members { own, has_others: !others.is_empty() })
}

fn use_ipc(judge: &Judge, object: Object) -> Decision {
    if lock(&judge.inventory.ipc).contains(&object) {
        Ok(Action::Reply(Reply::ProceedAndBlock { socket: None }))
    } else if object.exists() {
        refuse(Operation::Ipc, Path::new(&format!("System V {:?} {}", object.kind, object.id)))
    } else {
        Err(Errno::EINVAL.into())
    }
}
