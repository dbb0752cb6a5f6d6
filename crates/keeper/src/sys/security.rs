//! The Landlock and seccomp calls that their crates do not offer.

use nix::errno::Errno;
use seccompiler::sock_filter;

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
pub fn install_filter(program: &[sock_filter], flags: libc::c_ulong) -> nix::Result<i32> {
    let len = u16::try_from(program.len()).map_err(|_| Errno::E2BIG)?;
    let program = libc::sock_fprog { len, filter: program.as_ptr().cast_mut().cast() };
    // SAFETY: seccompiler's `sock_filter` has the kernel's layout, and the kernel only reads
    // the `len` instructions, during the call.
    let result =
        unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) };
    Errno::result(result).map(|result| result as i32)
}
