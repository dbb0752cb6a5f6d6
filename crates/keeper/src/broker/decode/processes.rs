//! The calls that reach another process or a System V object. Each names its target in a register,
//! which no other thread can change.

use nix::unistd::Pid;

use crate::broker::call::{ProcessCall, Processes};
use crate::sys::ipc::{Kind, Object, Request};
use crate::sys::ptrace::SystemCall;

/// `ioprio_set` counts these from 1, where `setpriority` counts from 0.
const WHO_PROCESS: i32 = 0;
const WHO_GROUP: i32 = 1;

pub fn decode(call: &SystemCall) -> Option<ProcessCall> {
    let [first, second, third, ..] = call.arguments.map(|argument| argument as i32);
    let one = |id| Processes::One(Pid::from_raw(id));
    let get = |kind, size, flags| ProcessCall::GetIpc(Request { kind, key: first, size, flags });
    let ipc = |kind| ProcessCall::UseIpc(Object { kind, id: first });
    Some(match call.number {
        libc::SYS_setpriority => ProcessCall::Adjust(by_kind(first, second)),
        libc::SYS_ioprio_set => ProcessCall::Adjust(by_kind(first.wrapping_sub(1), second)),
        libc::SYS_sched_setaffinity
        | libc::SYS_sched_setattr
        | libc::SYS_sched_setparam
        | libc::SYS_sched_setscheduler
        | libc::SYS_prlimit64 => ProcessCall::Adjust(one(first)),

        libc::SYS_kill => ProcessCall::Signal { to: by_sign(first), signal: second },
        libc::SYS_tkill | libc::SYS_rt_sigqueueinfo => {
            ProcessCall::Signal { to: one(first), signal: second }
        }
        libc::SYS_tgkill | libc::SYS_rt_tgsigqueueinfo => {
            ProcessCall::Signal { to: one(second), signal: third }
        }
        // `F_SETOWN` chooses who gets a descriptor's signals. With 0, nobody does.
        libc::SYS_fcntl if third >= 0 => ProcessCall::Adjust(one(third)),
        libc::SYS_fcntl => {
            ProcessCall::Adjust(Processes::Group(Pid::from_raw(third.wrapping_neg())))
        }

        libc::SYS_shmget => get(Kind::Memory, call.arguments[1], third),
        libc::SYS_semget => get(Kind::Semaphores, call.arguments[1], third),
        libc::SYS_msgget => get(Kind::Queue, 0, second),
        libc::SYS_shmctl | libc::SYS_msgctl if second == libc::IPC_INFO => ProcessCall::AskLimits,
        libc::SYS_semctl if third == libc::IPC_INFO => ProcessCall::AskLimits,
        libc::SYS_shmat | libc::SYS_shmctl => ipc(Kind::Memory),
        libc::SYS_semop | libc::SYS_semtimedop | libc::SYS_semctl => ipc(Kind::Semaphores),
        libc::SYS_msgsnd | libc::SYS_msgrcv | libc::SYS_msgctl => ipc(Kind::Queue),
        _ => return None,
    })
}

fn by_kind(kind: i32, id: i32) -> Processes {
    match kind {
        WHO_PROCESS => Processes::One(Pid::from_raw(id)),
        WHO_GROUP => Processes::Group(Pid::from_raw(id)),
        _ => Processes::All,
    }
}

/// As `kill` reads its first argument.
fn by_sign(id: i32) -> Processes {
    match id {
        1.. => Processes::One(Pid::from_raw(id)),
        -1 => Processes::All,
        _ => Processes::Group(Pid::from_raw(id.wrapping_neg())),
    }
}
