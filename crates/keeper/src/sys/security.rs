//! The Landlock and seccomp calls that no crate of the keeper's offers.

use std::os::fd::{AsRawFd, BorrowedFd};

use nix::errno::Errno;

/// One instruction of a seccomp filter: its code, its two jumps and its constant.
pub type Instruction = (u16, u8, u8, u32);

/// The kernel's Landlock ABI version.
pub fn landlock_abi() -> nix::Result<u32> {
    const CREATE_RULESET_VERSION: u32 = 1;
    let nothing = std::ptr::null::<u8>();
    // SAFETY: with this flag the kernel reads no attribute and creates nothing.
    let version = unsafe {
        libc::syscall(libc::SYS_landlock_create_ruleset, nothing, 0usize, CREATE_RULESET_VERSION)
    };
    Errno::result(version).map(|version| version as u32)
}

/// Grants `rights` on a file, or beneath a directory. The crate's own call adds an `fstat` to each.
pub fn add_landlock_rule(ruleset: BorrowedFd, file: BorrowedFd, rights: u64) -> nix::Result<()> {
    const RULE_PATH_BENEATH: u32 = 1;
    /// The kernel's `landlock_path_beneath_attr`.
    #[repr(C, packed)]
    struct PathBeneath {
        rights: u64,
        fd: i32,
    }
    let (rule, ruleset) = (PathBeneath { rights, fd: file.as_raw_fd() }, ruleset.as_raw_fd());
    // SAFETY: the kernel only reads the rule, during the call.
    let result =
        unsafe { libc::syscall(libc::SYS_landlock_add_rule, ruleset, RULE_PATH_BENEATH, &rule, 0) };
    Errno::result(result).map(drop)
}

/// Installs a filter on the calling thread, and returns the call's result.
pub fn install_filter(program: &[Instruction], flags: libc::c_ulong) -> nix::Result<i32> {
    let len = u16::try_from(program.len()).map_err(|_| Errno::E2BIG)?;
    let mut instructions: Vec<_> =
        program.iter().map(|&(code, jt, jf, k)| libc::sock_filter { code, jt, jf, k }).collect();
    let program = libc::sock_fprog { len, filter: instructions.as_mut_ptr() };
    // SAFETY: the kernel only reads the `len` instructions, during the call.
    let result =
        unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) };
    Errno::result(result).map(|result| result as i32)
}
