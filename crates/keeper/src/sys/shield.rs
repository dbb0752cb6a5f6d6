//! The one Landlock layer that is added inside a run: it keeps a CLI's login from its commands.
//! It limits only reads, which the kernel performs itself unless the run hides files. The broker
//! then performs them, and knows a command that has this layer by a mark.

use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::stat::{SFlag, fstat};

use super::dir::file_type;
use super::security::add_landlock_rule;

/// The filter lets `landlock_create_ruleset` through if this is in its unused fourth argument.
/// It is no secret: Landlock is disabled only so that no program trusts it to limit writes.
pub const READS_ONLY: u64 = 0x7374_6f63;

/// The mark is a hard limit of 0 on this, which Linux no longer enforces. Like the layer, it is
/// inherited, and cannot be taken off without a capability.
pub const MARK: Resource = Resource::RLIMIT_LOCKS;

const READ_FILE: u64 = 1 << 2;
/// A layer that does not grant this forbids moving a file to another directory.
const REFER: u64 = 1 << 13;
const ABI_REFER: libc::c_long = 2;
const CREATE_RULESET_VERSION: u32 = 1;

fn create_ruleset(handled: Option<&u64>, flags: u32) -> nix::Result<libc::c_long> {
    let size = handled.map_or(0, size_of_val);
    let handled = handled.map_or(std::ptr::null(), std::ptr::from_ref);
    // SAFETY: the kernel reads `size` bytes, which are the first field of its attribute.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_landlock_create_ruleset, handled, size, flags, READS_ONLY)
    })
}

/// From now on, this thread and its children can read only these files and what is beneath them.
pub fn limit_reads_to(files: impl Iterator<Item = OwnedFd>) -> nix::Result<()> {
    setrlimit(MARK, 0, 0)?;
    let abi = create_ruleset(None, CREATE_RULESET_VERSION)?;
    let handled = if abi >= ABI_REFER { READ_FILE | REFER } else { READ_FILE };
    let created = create_ruleset(Some(&handled), 0)?;
    // SAFETY: with no flags the result is a new descriptor, which nothing else owns.
    let ruleset = unsafe { OwnedFd::from_raw_fd(created as i32) };
    for fd in files {
        let is_dir = file_type(&fstat(&fd)?) == SFlag::S_IFDIR;
        let rights = if is_dir { handled } else { READ_FILE };
        add_landlock_rule(ruleset.as_fd(), fd.as_fd(), rights)?;
    }
    // SAFETY: this call takes no pointer.
    let result = unsafe { libc::syscall(libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0) };
    Errno::result(result).map(drop)
}
