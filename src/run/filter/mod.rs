//! What the agent's seccomp filter does. It closes the ways around Landlock, sends write-intent
//! calls to the broker if there is one, and leaves the rest alone.
//!
//! It is compiled here, and the keeper installs it as it is given. So this module confines as much
//! as the keeper's crate does, and `docs/audit.md` has it read along with that.

mod bpf;
mod trapped;

use libc::c_long;
use seccompiler::BackendError;
use seccompiler::SeccompCmpOp::{Eq, MaskedEq, Ne};
use stockade_keeper::protocol::{Brokering, Landlock};
use stockade_keeper::rules::Rules;
use stockade_keeper::sys::ptrace::CAN_RESTART_CALLS;
use stockade_keeper::sys::security::Instruction;
use stockade_keeper::sys::shield;
use stockade_keeper::trapped::{STAGED_DESCRIPTOR, WRITE_INTENT};

use bpf::{Stage, Test};
pub use trapped::{traps, with_reads};

/// The first Landlock ABI that governs truncation.
const ABI_TRUNCATE: u32 = 3;
/// The first that governs unix sockets with a path.
const ABI_UNIX_SOCKETS: u32 = 9;

/// The bits of a socket's type that are not flags.
const SOCKET_TYPE_MASK: u64 = 0xf;
/// The bits of an ioctl that give its type and number. The others give its argument's size.
const IOCTL_MASK: u64 = 0xffff;

/// A process id other than 0, and a new limit.
const SETS_ANOTHERS_LIMIT: [Test; 2] = [(0, Ne, 0), (2, Ne, 0)];

/// Like `F_SETOWN`, these choose who gets a descriptor's signals.
const F_SETOWN_EX: u64 = 15;
const FIOSETOWN: u64 = 0x8901;
const SIOCSPGRP: u64 = 0x8902;

const NAMESPACES: i32 = libc::CLONE_NEWUSER
    | libc::CLONE_NEWNS
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWNET
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWUTS
    | libc::CLONE_NEWCGROUP;

const REFUSED: &[c_long] = &[
    // These would give the agent a file system of its own making.
    libc::SYS_mount,
    libc::SYS_umount2,
    libc::SYS_pivot_root,
    libc::SYS_chroot,
    libc::SYS_setns,
    libc::SYS_open_tree,
    libc::SYS_move_mount,
    libc::SYS_fsopen,
    libc::SYS_fspick,
    libc::SYS_mount_setattr,
    libc::SYS_open_by_handle_at,
    // These reach the user's key rings and the kernel's widest interfaces.
    libc::SYS_add_key,
    libc::SYS_request_key,
    libc::SYS_keyctl,
    libc::SYS_bpf,
    libc::SYS_perf_event_open,
    libc::SYS_userfaultfd,
    // Landlock keeps POSIX message queues from being opened, and not from being made or removed.
    libc::SYS_mq_open,
    libc::SYS_mq_unlink,
];

/// A filter cannot see these calls' arguments. Programs fall back when they seem not to exist.
const ABSENT: &[c_long] = &[
    libc::SYS_clone3,
    libc::SYS_io_uring_setup,
    libc::SYS_io_uring_enter,
    libc::SYS_io_uring_register,
];

/// These change a file or a directory through a descriptor that is open only for reading.
const FILE_IOCTLS: [u64; 14] = {
    const fn ioctl(kind: u8, number: u8) -> u64 {
        (kind as u64) << 8 | number as u64
    }
    const BTRFS: u8 = 0x94;
    [
        ioctl(b'f', 2),   // FS_IOC_SETFLAGS
        ioctl(b'f', 4),   // EXT4_IOC_SETVERSION
        ioctl(b'f', 9),   // EXT4_IOC_MIGRATE
        ioctl(b'f', 19),  // FS_IOC_SET_ENCRYPTION_POLICY
        ioctl(b'f', 133), // FS_IOC_ENABLE_VERITY
        ioctl(b'v', 2),   // FS_IOC_SETVERSION
        ioctl(b'X', 32),  // FS_IOC_FSSETXATTR
        ioctl(BTRFS, 1),  // BTRFS_IOC_SNAP_CREATE
        ioctl(BTRFS, 14), // BTRFS_IOC_SUBVOL_CREATE
        ioctl(BTRFS, 15), // BTRFS_IOC_SNAP_DESTROY
        ioctl(BTRFS, 23), // BTRFS_IOC_SNAP_CREATE_V2
        ioctl(BTRFS, 24), // BTRFS_IOC_SUBVOL_CREATE_V2
        ioctl(BTRFS, 26), // BTRFS_IOC_SUBVOL_SETFLAGS
        ioctl(BTRFS, 63), // BTRFS_IOC_SNAP_DESTROY_V2
    ]
};

/// What becomes of a call, in the order in which that is asked.
struct Stages {
    /// These two come first, so that an ordinary `write` is not held up by the rest.
    staged_writes: Stage,
    other_writes: Stage,
    absent: Stage,
    refused: Stage,
    disabled: Stage,
    ignored: Stage,
    trapped: Stage,
}

pub fn program(
    rules: &Rules,
    landlock: Landlock,
    brokering: Option<&Brokering>,
) -> Result<Vec<Instruction>, BackendError> {
    let mut stages = Stages {
        staged_writes: Stage::notifying(),
        other_writes: Stage::allowing(),
        absent: Stage::failing_with(libc::ENOSYS),
        refused: Stage::failing_with(libc::EPERM),
        disabled: Stage::failing_with(libc::EOPNOTSUPP),
        ignored: Stage::succeeding(),
        trapped: Stage::notifying(),
    };
    stages.close_ways_around_landlock();
    if let Some(brokering) = brokering {
        stages.close_ways_around_broker(landlock.abi);
        stages.keep_inspectable();
        stages.trap(rules);
        if brokering.judged.is_some() {
            stages.trapped.always(&trapped::reads());
        }
        if rules.hides_files() {
            // The broker leaves `O_PATH` to the kernel, and this call's flags could change by then.
            stages.absent.always(&[libc::SYS_openat2]);
        }
        if brokering.fence.is_some() {
            stages.fence_network();
        }
        stages.trap_other_processes();
        if !landlock.has_scopes {
            stages.trap_signals();
        }
    } else {
        // A limit on the keeper or the supervisor would kill it where a signal cannot.
        stages.refused.when(libc::SYS_prlimit64, SETS_ANOTHERS_LIMIT);
    }
    let program = bpf::compile([
        stages.staged_writes,
        stages.other_writes,
        stages.absent,
        stages.refused,
        stages.disabled,
        stages.ignored,
        stages.trapped,
    ])?;
    Ok(program.iter().map(|it| (it.code, it.jt, it.jf, it.k)).collect())
}

impl Stages {
    fn close_ways_around_landlock(&mut self) {
        self.absent.always(ABSENT);
        self.refused.always(REFUSED);
        self.refused.with_any(libc::SYS_clone, 0, NAMESPACES);
        self.refused.with_any(libc::SYS_unshare, 0, NAMESPACES);
        // These type into the user's shell.
        for request in [libc::TIOCSTI, libc::TIOCLINUX] {
            self.refused.when(libc::SYS_ioctl, [(1, Eq, request as _)]);
        }
    }

    fn close_ways_around_broker(&mut self, landlock_abi: u32) {
        // The broker writes on the agent's behalf, so a Landlock layer inside would not hold.
        self.disabled.when(libc::SYS_landlock_create_ruleset, [(3, Ne, shield::READS_ONLY)]);
        // If the broker died, a listener of the agent's own could approve its calls.
        self.refused.with_any(libc::SYS_seccomp, 1, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER as i32);
        // A command that gave the CLI the shield's mark would have the broker open the CLI's files.
        let sets_mark = [&SETS_ANOTHERS_LIMIT[..], &[(1, Eq, shield::MARK as u64)]].concat();
        self.refused.when(libc::SYS_prlimit64, sets_mark);
        for request in FILE_IOCTLS {
            self.refused.when(libc::SYS_ioctl, [(1, MaskedEq(IOCTL_MASK), request)]);
        }
        // This errno makes libraries open the terminal by name, which the broker can check.
        self.refused.when(libc::SYS_ioctl, [(1, Eq, libc::TIOCGPTPEER as _)]);
        if landlock_abi < ABI_TRUNCATE {
            // The broker leaves a read to the kernel. Another thread could then add `O_TRUNC` to
            // the flags in memory, and this Landlock would let it empty any readable file.
            self.absent.always(&[libc::SYS_openat2]);
        }
        if landlock_abi < ABI_UNIX_SOCKETS {
            // Such a socket can send to any path, and this Landlock cannot stop it.
            for call in [libc::SYS_socket, libc::SYS_socketpair] {
                self.refused.when(call, unix_socket(libc::SOCK_DGRAM));
                self.refused.when(call, unix_socket(libc::SOCK_RAW));
            }
        }
    }

    /// The broker can do nothing for a process that is not dumpable. Programs that hold keys ask
    /// to be so, and some exit if that fails.
    fn keep_inspectable(&mut self) {
        self.ignored.when(libc::SYS_prctl, [(0, Eq, libc::PR_SET_DUMPABLE as u64), (1, Eq, 0)]);
    }

    fn trap(&mut self, rules: &Rules) {
        self.staged_writes.when(libc::SYS_write, [(0, Eq, STAGED_DESCRIPTOR as u64)]);
        self.other_writes.always(&[libc::SYS_write]);
        self.trapped.always(trapped::ALWAYS);
        self.trapped.always(trapped::LEGACY);
        for &(open, flags) in trapped::OPENS {
            if rules.traps_reads {
                self.trapped.always(&[open]);
            } else {
                self.trapped.with_any(open, flags, WRITE_INTENT);
                if !rules.substitutes.is_empty() {
                    self.trapped.when(open, [(flags, MaskedEq(trapped::NOT_BY_GIT as u64), 0)]);
                }
            }
        }
        for kind in [libc::SOCK_STREAM, libc::SOCK_SEQPACKET] {
            self.trapped.when(libc::SYS_socket, unix_socket(kind));
        }
        if CAN_RESTART_CALLS {
            let others = trapped::UNTRACED_SIGNALS.iter().map(|&signal| (0, Ne, signal as u64));
            let sets_action = (1, Ne, 0);
            self.trapped
                .when(libc::SYS_rt_sigaction, others.chain([sets_action]).collect::<Vec<_>>());
        }
        // A thread has one tracer, so the keeper has to let go before a debugger can attach.
        for request in [libc::PTRACE_TRACEME, libc::PTRACE_ATTACH, libc::PTRACE_SEIZE] {
            self.trapped.when(libc::SYS_ptrace, [(0, Eq, request as _)]);
        }
    }

    fn trap_other_processes(&mut self) {
        self.trapped.always(trapped::IPC);
        self.trapped.always(trapped::PRIORITIES);
        for &call in trapped::SCHEDULING {
            self.trapped.with_any(call, 0, !0);
        }
        self.trapped.when(libc::SYS_prlimit64, SETS_ANOTHERS_LIMIT);
    }

    fn trap_signals(&mut self) {
        self.trapped.always(trapped::SIGNALS);
        self.trapped.when(libc::SYS_fcntl, [(1, Eq, libc::F_SETOWN as u64)]);
        // These name their target where another thread could change it after the check.
        self.absent.always(&[libc::SYS_pidfd_send_signal]);
        self.refused.when(libc::SYS_fcntl, [(1, Eq, F_SETOWN_EX)]);
        for request in [FIOSETOWN, SIOCSPGRP] {
            self.refused.when(libc::SYS_ioctl, [(1, Eq, request)]);
        }
    }

    fn fence_network(&mut self) {
        self.trapped.always(&[libc::SYS_socket, libc::SYS_listen]);
        self.refused.when(libc::SYS_socketpair, [(0, Ne, libc::AF_UNIX as u64)]);
        // With this flag, sending connects. Programs take this errno to mean that it is turned off.
        let sends = [(libc::SYS_sendto, 3), (libc::SYS_sendmsg, 2), (libc::SYS_sendmmsg, 3)];
        for (call, flags) in sends {
            self.disabled.with_any(call, flags, libc::MSG_FASTOPEN);
        }
    }
}

fn unix_socket(kind: i32) -> [Test; 2] {
    [(0, Eq, libc::AF_UNIX as u64), (1, MaskedEq(SOCKET_TYPE_MASK), kind as u64)]
}
