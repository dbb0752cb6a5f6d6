//! The file calls that `nix` lacks.

use std::ffi::CStr;
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;

use nix::NixPath;
use nix::errno::Errno;

/// The kernel's limit on an extended attribute, and on the list of a file's.
pub const MAX_ATTRIBUTE: usize = 65_536;

pub fn set_attribute(path: &Path, name: &CStr, value: &[u8], flags: i32) -> nix::Result<()> {
    // SAFETY: both strings end in NUL, and the kernel reads `value.len()` bytes of `value`.
    let call = |path: &CStr| unsafe {
        libc::setxattr(path.as_ptr(), name.as_ptr(), value.as_ptr().cast(), value.len(), flags)
    };
    Errno::result(path.with_nix_path(call)?).map(drop)
}

/// Whether this is the only way in which its file is open or mapped, in any process.
pub fn is_only_opening(file: &impl AsFd) -> bool {
    try_lease(file, libc::F_WRLCK).is_ok()
}

/// The kernel refuses a read lease with `EAGAIN` while the file is open or mapped for writing.
pub fn try_lease(file: &impl AsFd, kind: i32) -> nix::Result<()> {
    const F_SETSIG: i32 = 10;
    let fd = file.as_fd().as_raw_fd();
    // SAFETY: these commands take no pointer.
    let set = |command, value: i32| Errno::result(unsafe { libc::fcntl(fd, command, value) });
    // Breaking a lease sends a signal, which must be a harmless one.
    set(F_SETSIG, libc::SIGURG)?;
    set(libc::F_SETLEASE, kind)?;
    set(libc::F_SETLEASE, libc::F_UNLCK).map(drop)
}

pub fn remove_attribute(path: &Path, name: &CStr) -> nix::Result<()> {
    // SAFETY: both strings end in NUL.
    let call = |path: &CStr| unsafe { libc::removexattr(path.as_ptr(), name.as_ptr()) };
    Errno::result(path.with_nix_path(call)?).map(drop)
}

pub fn has_attribute(path: &Path, name: &CStr) -> bool {
    // SAFETY: both strings end in NUL, and with a size of 0 nothing is written.
    let call = |path: &CStr| unsafe {
        libc::getxattr(path.as_ptr(), name.as_ptr(), std::ptr::null_mut(), 0)
    };
    path.with_nix_path(call).is_ok_and(|size| size > 0)
}

/// Gives `to` the extended attributes of `from`, its ACL among them, and no other ACL.
pub fn copy_attributes(from: &Path, to: &Path) -> nix::Result<()> {
    // The directory may have given it one.
    let _ = remove_attribute(to, c"system.posix_acl_access");
    let (mut names, mut value) = (vec![0u8; MAX_ATTRIBUTE], vec![0u8; MAX_ATTRIBUTE]);
    // SAFETY: the path ends in NUL, and the kernel writes at most `names.len()` bytes.
    let list = |path: &CStr| unsafe {
        libc::listxattr(path.as_ptr(), names.as_mut_ptr().cast(), names.len())
    };
    let length = match Errno::result(from.with_nix_path(list)?) {
        Err(Errno::EOPNOTSUPP) => 0,
        length => length? as usize,
    };
    for name in names[..length].split_inclusive(|&byte| byte == 0) {
        let name = CStr::from_bytes_with_nul(name).map_err(|_| Errno::EINVAL)?;
        // The kernel labels a new file itself, and drops capabilities at the first write.
        if !name.to_bytes().starts_with(b"security.") {
            // SAFETY: both strings end in NUL, and the kernel writes at most `value.len()` bytes.
            let get = |path: &CStr| unsafe {
                libc::getxattr(path.as_ptr(), name.as_ptr(), value.as_mut_ptr().cast(), value.len())
            };
            let size = Errno::result(from.with_nix_path(get)?)? as usize;
            set_attribute(to, name, &value[..size], 0)?;
        }
    }
    Ok(())
}

/// `renameat2`, which `nix` offers with glibc only.
pub fn rename(
    from_dir: impl AsFd,
    from: &Path,
    to_dir: impl AsFd,
    to: &Path,
    flags: u32,
) -> nix::Result<()> {
    let (from_dir, to_dir) = (from_dir.as_fd().as_raw_fd(), to_dir.as_fd().as_raw_fd());
    let result = from.with_nix_path(|from| {
        // SAFETY: both strings end in NUL.
        to.with_nix_path(|to| unsafe {
            libc::syscall(libc::SYS_renameat2, from_dir, from.as_ptr(), to_dir, to.as_ptr(), flags)
        })
    });
    Errno::result(result??).map(drop)
}

/// The number of the terminal whose master side this is.
pub fn terminal_number(master: impl AsFd) -> nix::Result<u32> {
    let mut number: libc::c_uint = 0;
    // SAFETY: TIOCGPTN writes one unsigned int.
    Errno::result(unsafe {
        libc::ioctl(master.as_fd().as_raw_fd(), libc::TIOCGPTN, &raw mut number)
    })?;
    Ok(number)
}

/// Has the kernel check the flags of an open, as it does before it looks at the path.
pub fn check_open_flags(flags: i32) -> nix::Result<()> {
    let flags = nix::fcntl::OFlag::from_bits_retain(flags);
    passed_if_not_found(nix::fcntl::open("", flags, nix::sys::stat::Mode::empty()).map(drop))
}

/// As [`check_open_flags`], for the `open_how` of an `openat2`.
pub fn check_open_how(how: &[u8]) -> nix::Result<()> {
    // SAFETY: the path ends in NUL, and the kernel reads `how.len()` bytes of `how`.
    // No file has an empty path, so no descriptor is made.
    let opened =
        unsafe { libc::syscall(libc::SYS_openat2, -1, c"".as_ptr(), how.as_ptr(), how.len()) };
    passed_if_not_found(Errno::result(opened).map(drop))
}

fn passed_if_not_found(opened: nix::Result<()>) -> nix::Result<()> {
    match opened {
        Err(Errno::ENOENT) => Ok(()),
        other => other,
    }
}
