//! The system calls that go to the broker.

use libc::c_long;
use stockade_keeper::protocol::Trap;
use stockade_keeper::rules::Rules;
use stockade_keeper::trapped::{STAGED_DESCRIPTOR, SYS_FCHMODAT2, SYS_RENAMEAT, WRITE_INTENT};

/// The calls that go there whatever their arguments.
pub const ALWAYS: &[c_long] = &[
    libc::SYS_mkdirat,
    libc::SYS_mknodat,
    libc::SYS_unlinkat,
    SYS_RENAMEAT,
    libc::SYS_renameat2,
    libc::SYS_linkat,
    libc::SYS_symlinkat,
    libc::SYS_truncate,
    libc::SYS_fchmod,
    libc::SYS_fchmodat,
    SYS_FCHMODAT2,
    libc::SYS_fchown,
    libc::SYS_fchownat,
    libc::SYS_utimensat,
    libc::SYS_setxattr,
    libc::SYS_lsetxattr,
    libc::SYS_fsetxattr,
    libc::SYS_removexattr,
    libc::SYS_lremovexattr,
    libc::SYS_fremovexattr,
    libc::SYS_bind,
    libc::SYS_connect,
    // Its flags are in memory, where a filter cannot see whether it writes.
    libc::SYS_openat2,
];

/// The older forms of those calls, which newer architectures never had.
#[cfg(target_arch = "x86_64")]
pub const LEGACY: &[c_long] = &[
    libc::SYS_creat,
    libc::SYS_mkdir,
    libc::SYS_mknod,
    libc::SYS_unlink,
    libc::SYS_rmdir,
    libc::SYS_rename,
    libc::SYS_link,
    libc::SYS_symlink,
    libc::SYS_chmod,
    libc::SYS_chown,
    libc::SYS_lchown,
    libc::SYS_utime,
    libc::SYS_utimes,
    libc::SYS_futimesat,
];
#[cfg(not(target_arch = "x86_64"))]
pub const LEGACY: &[c_long] = &[];

/// The calls that open a file, each with the index of its flags.
pub const OPENS: &[(c_long, u8)] = &[
    (libc::SYS_openat, 2),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_open, 1),
];

/// Git and Droid open their settings with none of these flags, and most other reads have one. Only
/// those without go to the broker for the sake of a substitute.
pub const NOT_BY_GIT: i32 = libc::O_CLOEXEC | libc::O_DIRECTORY | libc::O_NOCTTY;

/// The calls on System V objects.
pub const IPC: &[c_long] = &[
    libc::SYS_shmget,
    libc::SYS_shmat,
    libc::SYS_shmctl,
    libc::SYS_semget,
    libc::SYS_semop,
    libc::SYS_semtimedop,
    libc::SYS_semctl,
    libc::SYS_msgget,
    libc::SYS_msgsnd,
    libc::SYS_msgrcv,
    libc::SYS_msgctl,
];

/// The calls that set the priority of a process, a group or a user.
pub const PRIORITIES: &[c_long] = &[libc::SYS_setpriority, libc::SYS_ioprio_set];

/// These go there unless their first argument is 0, which means the caller.
pub const SCHEDULING: &[c_long] = &[
    libc::SYS_sched_setaffinity,
    libc::SYS_sched_setattr,
    libc::SYS_sched_setparam,
    libc::SYS_sched_setscheduler,
];

/// These go there if Landlock cannot keep signals inside the run.
pub const SIGNALS: &[c_long] = &[
    libc::SYS_kill,
    libc::SYS_tkill,
    libc::SYS_tgkill,
    libc::SYS_rt_sigqueueinfo,
    libc::SYS_rt_tgsigqueueinfo,
];

/// The calls that go there for some arguments or networks, and that never block in the kernel.
const SOMETIMES: &[c_long] = &[
    libc::SYS_socket,
    libc::SYS_listen,
    libc::SYS_ptrace,
    libc::SYS_rt_sigaction,
    libc::SYS_prlimit64,
];

/// A handler for any other signal goes there, so that the tracer learns of it. A program raises most
/// of these itself, outside any trapped call. The rest are keys at the terminal, and every Python
/// has a handler for the first of them.
pub const UNTRACED_SIGNALS: &[i32] = &[
    libc::SIGABRT,
    libc::SIGBUS,
    libc::SIGFPE,
    libc::SIGILL,
    libc::SIGPIPE,
    libc::SIGSEGV,
    libc::SIGSYS,
    libc::SIGTRAP,
    libc::SIGTTIN,
    libc::SIGTTOU,
    libc::SIGXFSZ,
    libc::SIGINT,
    libc::SIGQUIT,
    libc::SIGTSTP,
];

/// The calls that go there to be watched, if refused reads are traced.
pub fn reads() -> Vec<c_long> {
    let opens = OPENS.iter().map(|&(call, _)| call);
    opens.chain([libc::SYS_execve, libc::SYS_execveat]).collect()
}

fn any(call: c_long) -> Trap {
    Trap { call, argument: 0, mask: 0, value: 0 }
}

pub fn with_reads(mut traps: Vec<Trap>) -> Vec<Trap> {
    traps.extend(reads().into_iter().map(any));
    traps
}

/// The calls that the filter may send to the broker, for the tracer to know them by.
pub fn traps(rules: &Rules) -> Vec<Trap> {
    let lists = [ALWAYS, LEGACY, IPC, PRIORITIES, SCHEDULING, SIGNALS, SOMETIMES];
    let mut traps: Vec<_> = lists.concat().into_iter().map(any).collect();
    traps.push(Trap { call: libc::SYS_fcntl, argument: 1, mask: !0, value: libc::F_SETOWN });
    traps.push(Trap { call: libc::SYS_write, argument: 0, mask: !0, value: STAGED_DESCRIPTOR });
    for &(call, flags) in OPENS {
        if rules.traps_reads {
            traps.push(any(call));
            continue;
        }
        if !rules.substitutes.is_empty() {
            traps.push(Trap { call, argument: flags.into(), mask: NOT_BY_GIT, value: 0 });
        }
        for bit in (0..i32::BITS).map(|shift| 1 << shift).filter(|bit| WRITE_INTENT & bit != 0) {
            traps.push(Trap { call, argument: flags.into(), mask: bit, value: bit });
        }
    }
    traps
}
