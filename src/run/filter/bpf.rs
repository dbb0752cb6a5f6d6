//! Compiles lists of system calls into the BPF code of a seccomp filter.
//! seccompiler gives a filter one action and cannot notify, so several of its filters are joined.

use std::collections::BTreeMap;
use std::mem::offset_of;

use libc::c_long;
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule, TargetArch, sock_filter,
};

/// The architecture as seccompiler names it, and as the kernel's audit constants do.
#[cfg(target_arch = "x86_64")]
const ARCH: (TargetArch, u32) = (TargetArch::x86_64, 0xc000_003e);
#[cfg(target_arch = "aarch64")]
const ARCH: (TargetArch, u32) = (TargetArch::aarch64, 0xc000_00b7);

/// `mseal`. Later calls have not been reviewed, and some of them change file attributes.
const LAST_KNOWN_CALL: u32 = 462;

const NUMBER: usize = offset_of!(libc::seccomp_data, nr);
const ARGUMENTS: usize = offset_of!(libc::seccomp_data, args);

/// An argument's index, a comparison, and a value.
pub type Test = (u8, SeccompCmpOp, u64);

/// The calls that get one action.
pub struct Stage {
    action: u32,
    always: Vec<c_long>,
    flagged: Vec<Flagged>,
    /// A call matches if all the tests of any one of its rules hold.
    rules: BTreeMap<c_long, Vec<Vec<Test>>>,
}

/// A call that matches if its argument has any one of these bits.
struct Flagged {
    call: c_long,
    argument: u8,
    bits: i32,
}

impl Stage {
    pub fn failing_with(errno: i32) -> Self {
        Self::new(fail(errno))
    }

    /// The call returns 0 and does nothing.
    pub fn succeeding() -> Self {
        Self::new(fail(0))
    }

    pub fn allowing() -> Self {
        Self::new(libc::SECCOMP_RET_ALLOW)
    }

    pub fn notifying() -> Self {
        Self::new(libc::SECCOMP_RET_USER_NOTIF)
    }

    fn new(action: u32) -> Self {
        Self { action, always: Vec::new(), flagged: Vec::new(), rules: BTreeMap::new() }
    }

    pub fn always(&mut self, calls: &[c_long]) {
        self.always.extend(calls);
    }

    pub fn with_any(&mut self, call: c_long, argument: u8, bits: i32) {
        self.flagged.push(Flagged { call, argument, bits });
    }

    pub fn when(&mut self, call: c_long, tests: impl Into<Vec<Test>>) {
        self.rules.entry(call).or_default().push(tests.into());
    }

    /// Code that returns the action for these calls, and runs on past its end for the others.
    /// The kernel compiles it at every launch, so the two simple kinds take few instructions.
    fn compile(self) -> Result<BpfProgram, BackendError> {
        let mut program = vec![load(NUMBER)];
        // A jump reaches at most 255 instructions.
        for calls in self.always.chunks(u8::MAX.into()) {
            for (index, &call) in calls.iter().enumerate() {
                // A match jumps to the return after the last test. The last miss jumps over it.
                let tests_left = (calls.len() - index - 1) as u8;
                program.push(jump(
                    libc::BPF_JEQ,
                    call as u32,
                    tests_left,
                    u8::from(tests_left == 0),
                ));
            }
            program.push(ret(self.action));
        }
        for Flagged { call, argument, bits } in self.flagged {
            program.extend([
                jump(libc::BPF_JEQ, call as u32, 0, 4),
                // Both architectures put an argument's low half first.
                load(ARGUMENTS + size_of::<u64>() * usize::from(argument)),
                jump(libc::BPF_JSET, bits as u32, 0, 1),
                ret(self.action),
                load(NUMBER),
            ]);
        }
        if !self.rules.is_empty() {
            program.extend(compile_rules(self.rules, self.action)?);
        }
        Ok(program)
    }
}

/// The first stage that matches a call decides. A call that none matches is allowed.
pub fn compile(stages: impl IntoIterator<Item = Stage>) -> Result<BpfProgram, BackendError> {
    // Other architectures, x32 and unknown calls have numbers that the stages would not recognise.
    let mut program = vec![
        load(offset_of!(libc::seccomp_data, arch)),
        jump(libc::BPF_JEQ, ARCH.1, 0, 2),
        load(NUMBER),
        jump(libc::BPF_JGT, LAST_KNOWN_CALL, 0, 1),
        ret(fail(libc::ENOSYS)),
    ];
    for stage in stages {
        program.extend(stage.compile()?);
    }
    program.push(ret(libc::SECCOMP_RET_ALLOW));
    Ok(program)
}

/// seccompiler is given two placeholder actions, which are then replaced.
fn compile_rules(
    rules: BTreeMap<c_long, Vec<Vec<Test>>>,
    action: u32,
) -> Result<BpfProgram, BackendError> {
    let mut converted = BTreeMap::new();
    for (call, alternatives) in rules {
        converted.insert(call, alternatives.into_iter().map(rule).collect::<Result<_, _>>()?);
    }
    let (miss, hit) = (SeccompAction::Trace(0), SeccompAction::Trace(1));
    let filter = SeccompFilter::new(converted, miss.clone(), hit.clone(), ARCH.0)?;
    let mut program = BpfProgram::try_from(filter)?;
    let length = program.len();
    for (index, instruction) in program.iter_mut().enumerate() {
        if *instruction == ret(miss.clone().into()) {
            *instruction = jump(libc::BPF_JA, (length - index - 1) as u32, 0, 0);
        } else if *instruction == ret(hit.clone().into()) {
            *instruction = ret(action);
        }
    }
    Ok(program)
}

fn rule(tests: Vec<Test>) -> Result<SeccompRule, BackendError> {
    let mut conditions = Vec::new();
    for (argument, comparison, value) in tests {
        // The kernel reads most arguments as 32 bits; `Ne` is used where more must not pass.
        let is_wide = comparison == SeccompCmpOp::Ne;
        let width = if is_wide { SeccompCmpArgLen::Qword } else { SeccompCmpArgLen::Dword };
        conditions.push(SeccompCondition::new(argument, width, comparison, value)?);
    }
    SeccompRule::new(conditions)
}

fn load(offset: usize) -> sock_filter {
    let code = libc::BPF_LD | libc::BPF_W | libc::BPF_ABS;
    sock_filter { code: code as u16, jt: 0, jf: 0, k: offset as u32 }
}

/// Skips `if_true` or `if_false` instructions.
fn jump(test: u32, value: u32, if_true: u8, if_false: u8) -> sock_filter {
    sock_filter { code: (libc::BPF_JMP | test) as u16, jt: if_true, jf: if_false, k: value }
}

fn ret(action: u32) -> sock_filter {
    sock_filter { code: (libc::BPF_RET | libc::BPF_K) as u16, jt: 0, jf: 0, k: action }
}

fn fail(errno: i32) -> u32 {
    libc::SECCOMP_RET_ERRNO | errno as u32
}
