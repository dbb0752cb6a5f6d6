//! The Landlock and seccomp calls that no crate of the keeper's offers.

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
