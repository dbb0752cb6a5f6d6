//! The agent's seccomp filter. It closes the ways around Landlock, sends write-intent calls to the
//! broker if there is one, and leaves the rest alone.

use std::collections::BTreeMap;
use std::io;
use std::mem::offset_of;

use libc::c_long;
use seccompiler::SeccompCmpOp::{Eq, MaskedEq, Ne};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch, sock_filter,
};

use super::broker::call;
use crate::plan::Launch;
use crate::plan::policy::Network;

#[cfg(target_arch = "x86_64")]
const ARCH: (TargetArch, u32) = (TargetArch::x86_64, 0xc000_003e);
#[cfg(target_arch = "aarch64")]
const ARCH: (TargetArch, u32) = (TargetArch::aarch64, 0xc000_00b7);

/// `mseal`. Later calls have not been reviewed, and some of them change file attributes.
const LAST_KNOWN: u32 = 462;

const NUMBER: usize = offset_of!(libc::seccomp_data, nr);
const ARGUMENTS: usize = offset_of!(libc::seccomp_data, args);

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
];

/// A filter cannot see these calls' arguments. Programs fall back when they seem not to exist.
const ABSENT: &[c_long] = &[
    libc::SYS_clone3,
    libc::SYS_io_uring_setup,
    libc::SYS_io_uring_enter,
    libc::SYS_io_uring_register,
];

/// The type and number of each ioctl that changes a file or a directory through a descriptor that
/// is open only for reading: flags, versions, verity, encryption, and Btrfs subvolumes.
const FILE_IOCTLS: [u64; 14] = [
    0x6602, 0x6604, 0x6609, 0x6613, 0x6685, 0x7602, 0x5820, 0x9401, 0x940e, 0x940f, 0x9417, 0x9418,
    0x941a, 0x943f,
];

/// An argument's index, a comparison, and a value.
type Test = (u8, SeccompCmpOp, u64);

/// The calls that get one action.
#[derive(Default)]
struct Stage {
    always: Vec<c_long>,
    /// A call, an argument's index, and bits of which any one is enough.
    flagged: Vec<(c_long, u8, i32)>,
    /// If all the tests of any one rule hold.
    rules: BTreeMap<c_long, Vec<Vec<Test>>>,
}

impl Stage {
    fn always(&mut self, calls: &[c_long]) {
        self.always.extend(calls);
    }

    fn with_any(&mut self, call: c_long, index: u8, bits: i32) {
        self.flagged.push((call, index, bits));
    }

    fn when(&mut self, call: c_long, tests: impl Into<Vec<Test>>) {
        self.rules.entry(call).or_default().push(tests.into());
    }

    /// Code that returns `action` for these calls and runs on past its end for the others.
    /// The kernel compiles it at every launch, so the two simple kinds take few instructions.
    fn compile(self, action: u32) -> Result<BpfProgram, seccompiler::BackendError> {
        let is = |call: c_long, then, or| op(libc::BPF_JMP | libc::BPF_JEQ, call as u32, then, or);
        let mut program = vec![load(NUMBER)];
        for calls in self.always.chunks(u8::MAX.into()) {
            let left = (1..=calls.len() as u8).rev();
            program.extend(
                calls.iter().zip(left).map(|(&call, left)| is(call, left - 1, u8::from(left == 1))),
            );
            program.push(ret(action));
        }
        for (call, index, bits) in self.flagged {
            let has_any = op(libc::BPF_JMP | libc::BPF_JSET, bits as u32, 0, 1);
            // Both architectures put an argument's low half first.
            let argument = load(ARGUMENTS + 8 * usize::from(index));
            program.extend([is(call, 0, 4), argument, has_any, ret(action), load(NUMBER)]);
        }
        if !self.rules.is_empty() {
            program.extend(compile_rules(self.rules, action)?);
        }
        Ok(program)
    }
}

/// seccompiler has one action a filter and no way to notify, so it gets placeholders.
fn compile_rules(
    rules: BTreeMap<c_long, Vec<Vec<Test>>>,
    action: u32,
) -> Result<BpfProgram, seccompiler::BackendError> {
    let condition = |(index, op, value): Test| {
        // The kernel reads most arguments as 32 bits; `Ne` is used where more must not pass.
        let width = if op == Ne { SeccompCmpArgLen::Qword } else { SeccompCmpArgLen::Dword };
        SeccompCondition::new(index, width, op, value)
    };
    let rule = |tests: Vec<Test>| {
        SeccompRule::new(tests.into_iter().map(condition).collect::<Result<_, _>>()?)
    };
    let rules = rules
        .into_iter()
        .map(|(call, rules)| Ok((call, rules.into_iter().map(rule).collect::<Result<_, _>>()?)));
    let (miss, hit) = (SeccompAction::Trace(0), SeccompAction::Trace(1));
    let filter =
        SeccompFilter::new(rules.collect::<Result<_, _>>()?, miss.clone(), hit.clone(), ARCH.0)?;
    let mut program = BpfProgram::try_from(filter)?;
    let length = program.len();
    for (at, instruction) in program.iter_mut().enumerate() {
        if *instruction == ret(miss.clone().into()) {
            *instruction = op(libc::BPF_JMP | libc::BPF_JA, (length - at - 1) as u32, 0, 0);
        } else if *instruction == ret(hit.clone().into()) {
            *instruction = ret(action);
        }
    }
    Ok(program)
}

fn load(offset: usize) -> sock_filter {
    op(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset as u32, 0, 0)
}

fn op(code: u32, k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter { code: code as u16, jt, jf, k }
}

fn ret(action: u32) -> sock_filter {
    op(libc::BPF_RET | libc::BPF_K, action, 0, 0)
}

fn errno(number: i32) -> u32 {
    libc::SECCOMP_RET_ERRNO | number as u32
}

/// Other architectures, x32 and unknown calls have numbers that the stages would not recognise.
fn prelude() -> BpfProgram {
    vec![
        load(offset_of!(libc::seccomp_data, arch)),
        op(libc::BPF_JMP | libc::BPF_JEQ, ARCH.1, 0, 2),
        load(NUMBER),
        op(libc::BPF_JMP | libc::BPF_JGT, LAST_KNOWN, 0, 1),
        ret(errno(libc::ENOSYS)),
    ]
}

/// `broker` is the launch that the broker will hold to its rules, and the kernel's Landlock ABI.
pub fn program(broker: Option<(&Launch, u32)>) -> io::Result<BpfProgram> {
    let [mut absent, mut refused, mut disabled, mut trapped] = [(); 4].map(|()| Stage::default());
    absent.always(ABSENT);
    refused.always(REFUSED);
    refused.with_any(libc::SYS_clone, 0, NAMESPACES);
    refused.with_any(libc::SYS_unshare, 0, NAMESPACES);
    // These type into the user's shell.
    for request in [libc::TIOCSTI, libc::TIOCLINUX] {
        refused.when(libc::SYS_ioctl, [(1, Eq, request as _)]);
    }
    // A limit on the keeper or the supervisor would kill it where a signal cannot.
    refused.when(libc::SYS_prlimit64, [(0, Ne, 0), (2, Ne, 0)]);
    if let Some((launch, abi)) = broker {
        absent.always(&[libc::SYS_openat2]);
        // The broker writes on the agent's behalf, so a Landlock layer inside would not hold.
        disabled.always(&[libc::SYS_landlock_create_ruleset]);
        refuse_around_broker(&mut refused, abi);
        trap(&mut trapped, launch.contract.traps_reads);
        if launch.network != Network::Open {
            fence(&mut refused, &mut trapped);
        }
    }

    let mut program = prelude();
    for (stage, action) in [
        (absent, errno(libc::ENOSYS)),
        (refused, errno(libc::EPERM)),
        (disabled, errno(libc::EOPNOTSUPP)),
        (trapped, libc::SECCOMP_RET_USER_NOTIF),
    ] {
        program.extend(stage.compile(action).map_err(io::Error::other)?);
    }
    program.push(ret(libc::SECCOMP_RET_ALLOW));
    Ok(program)
}

fn unix_socket(kind: i32) -> [Test; 2] {
    [(0, Eq, libc::AF_UNIX as u64), (1, MaskedEq(0xf), kind as u64)]
}

fn refuse_around_broker(refused: &mut Stage, abi: u32) {
    // If the broker died, a listener of the agent's own could approve its calls.
    refused.with_any(libc::SYS_seccomp, 1, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER as i32);
    for request in FILE_IOCTLS {
        refused.when(libc::SYS_ioctl, [(1, MaskedEq(0xffff), request)]);
    }
    // This errno makes libraries open the terminal by name, which the broker can check.
    refused.when(libc::SYS_ioctl, [(1, Eq, libc::TIOCGPTPEER as _)]);
    if abi < 9 {
        // Such a socket can send to any path, and Landlock cannot stop it yet. Raw means the same.
        for call in [libc::SYS_socket, libc::SYS_socketpair] {
            [libc::SOCK_DGRAM, libc::SOCK_RAW]
                .into_iter()
                .for_each(|kind| refused.when(call, unix_socket(kind)));
        }
    }
}

fn fence(refused: &mut Stage, trapped: &mut Stage) {
    trapped.always(&[libc::SYS_socket, libc::SYS_listen]);
    refused.when(libc::SYS_socketpair, [(0, Ne, libc::AF_UNIX as u64)]);
    // With this flag, sending connects.
    for (call, flags) in [(libc::SYS_sendto, 3), (libc::SYS_sendmsg, 2), (libc::SYS_sendmmsg, 3)] {
        refused.with_any(call, flags, libc::MSG_FASTOPEN);
    }
}

fn trap(trapped: &mut Stage, reads_too: bool) {
    trapped.always(call::TRAPPED);
    trapped.always(call::LEGACY);
    for &(open, flags) in call::OPENS {
        trapped.with_any(
            open,
            flags,
            libc::O_WRONLY | libc::O_RDWR | libc::O_CREAT | libc::O_TRUNC,
        );
        if reads_too {
            trapped.always(&[open]);
        }
    }
    for kind in [libc::SOCK_STREAM, libc::SOCK_SEQPACKET] {
        trapped.when(libc::SYS_socket, unix_socket(kind));
    }
}
