//! What the broker and the filter have to agree on. The supervisor compiles the filter.

use libc::c_long;

pub const SYS_FCHMODAT2: c_long = 452;
#[cfg(target_arch = "x86_64")]
pub const SYS_RENAMEAT: c_long = libc::SYS_renameat;
#[cfg(target_arch = "aarch64")]
pub const SYS_RENAMEAT: c_long = 38;

/// An open with any of these flags could change something.
pub const WRITE_INTENT: i32 = libc::O_WRONLY | libc::O_RDWR | libc::O_CREAT | libc::O_TRUNC;

/// A `write` to this descriptor goes to the broker, since a checked file is opened under this number.
/// It is the last that the usual limit allows, so few programs have another use for it.
pub const STAGED_DESCRIPTOR: i32 = 1023;
