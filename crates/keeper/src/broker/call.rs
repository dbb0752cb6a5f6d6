//! The trapped system calls, and their arguments copied out of the caller once.
//! Everything after this works on the copy, which no other thread can change.

use std::ffi::CString;
use std::os::fd::RawFd;

use libc::{AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW, c_long};
use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::time::TimeSpec;

use super::caller::Caller;

const SYS_FCHMODAT2: c_long = 452;
const MAX_ATTRIBUTE: u64 = 65_536;

/// The calls that are always trapped.
pub const TRAPPED: &[c_long] = &[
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
];

#[cfg(target_arch = "x86_64")]
const SYS_RENAMEAT: c_long = libc::SYS_renameat;
#[cfg(target_arch = "aarch64")]
const SYS_RENAMEAT: c_long = 38;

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

/// A file as a call names it.
pub enum At {
    Descriptor(RawFd),
    Path(RawFd, Vec<u8>),
}

impl At {
    /// Such a path means the directory that a link leads to, and not the link.
    pub fn ends_in_slash(&self) -> bool {
        matches!(self, Self::Path(_, path) if path.ends_with(b"/"))
    }
}

pub enum Call {
    Open {
        at: At,
        flags: OFlag,
        mode: u32,
    },
    MakeDirectory {
        at: At,
        mode: u32,
    },
    MakeNode {
        at: At,
        mode: u32,
    },
    Symlink {
        at: At,
        target: Vec<u8>,
    },
    Remove {
        at: At,
        directory: bool,
    },
    Rename {
        from: At,
        to: At,
        flags: u32,
    },
    Link {
        from: At,
        to: At,
        follow: bool,
    },
    Change {
        at: At,
        follow: bool,
        change: Change,
    },
    Listen(RawFd),
    Socket {
        domain: i32,
        kind: i32,
        protocol: i32,
    },
    /// The address is copied later, and only if the socket is one of the broker's.
    Bind {
        fd: RawFd,
        address: u64,
        length: u32,
    },
    Connect {
        fd: RawFd,
        address: u64,
        length: u32,
    },
}

pub enum Change {
    Length(i64),
    Mode(u32),
    Owner(u32, u32),
    Times([TimeSpec; 2]),
    SetAttribute { name: CString, value: Vec<u8>, flags: i32 },
    RemoveAttribute(CString),
}

struct Arguments<'a> {
    caller: &'a Caller<'a>,
    raw: [u64; 6],
}

impl Arguments<'_> {
    fn int(&self, index: usize) -> i32 {
        self.raw[index] as i32
    }

    fn unsigned(&self, index: usize) -> u32 {
        self.raw[index] as u32
    }

    /// A path relative to the working directory.
    fn path(&self, index: usize) -> nix::Result<At> {
        Ok(At::Path(AT_FDCWD, self.caller.string(self.raw[index])?))
    }

    /// A directory's descriptor, and the path that follows it.
    fn at(&self, index: usize) -> nix::Result<At> {
        Ok(At::Path(self.int(index), self.caller.string(self.raw[index + 1])?))
    }

    /// As [`Self::at`], where `flags` may let an empty path mean the descriptor itself.
    fn at_with(&self, index: usize, flags: i32, known: i32) -> nix::Result<At> {
        match self.at(index)? {
            _ if flags & !(known | AT_EMPTY_PATH) != 0 => Err(Errno::EINVAL),
            At::Path(fd, path) if path.is_empty() && flags & AT_EMPTY_PATH != 0 => {
                Ok(At::Descriptor(fd))
            }
            at => Ok(at),
        }
    }

    fn descriptor(&self) -> nix::Result<At> {
        if self.int(0) < 0 { Err(Errno::EBADF) } else { Ok(At::Descriptor(self.int(0))) }
    }

    /// The target of the calls that set times, where a null path means the descriptor.
    fn timed(&self, flags: i32) -> nix::Result<At> {
        if self.raw[1] == 0 {
            self.descriptor()
        } else {
            self.at_with(0, flags, AT_SYMLINK_NOFOLLOW)
        }
    }

    /// Two times, each of seconds and then, unless `nanoseconds` is 0, of units that long.
    fn times(&self, index: usize, nanoseconds: i64) -> nix::Result<Change> {
        if self.raw[index] == 0 {
            return Ok(Change::Times([TimeSpec::UTIME_NOW; 2]));
        }
        let bytes = self.caller.bytes(self.raw[index], if nanoseconds == 0 { 16 } else { 32 })?;
        let numbers: Vec<i64> =
            bytes.as_chunks().0.iter().map(|word| i64::from_ne_bytes(*word)).collect();
        let time = |at: usize| match nanoseconds {
            0 => TimeSpec::new(numbers[at], 0),
            _ => TimeSpec::new(numbers[2 * at], numbers[2 * at + 1].saturating_mul(nanoseconds)),
        };
        Ok(Change::Times([time(0), time(1)]))
    }

    fn attribute(&self) -> nix::Result<CString> {
        CString::new(self.caller.string(self.raw[1])?).map_err(|_| Errno::EINVAL)
    }

    fn set_attribute(&self) -> nix::Result<Change> {
        if self.raw[3] > MAX_ATTRIBUTE {
            return Err(Errno::E2BIG);
        }
        let value = self.caller.bytes(self.raw[2], self.raw[3] as usize)?;
        Ok(Change::SetAttribute { name: self.attribute()?, value, flags: self.int(4) })
    }

    fn owner(&self, index: usize) -> Change {
        Change::Owner(self.unsigned(index), self.unsigned(index + 1))
    }
}

fn change(at: At, change: Change) -> Call {
    Call::Change { at, follow: true, change }
}

fn change_with(at: At, flags: i32, change: Change) -> Call {
    Call::Change { at, follow: flags & AT_SYMLINK_NOFOLLOW == 0, change }
}

fn open(at: At, flags: i32, mode: u32) -> Call {
    Call::Open { at, flags: OFlag::from_bits_retain(flags), mode }
}

pub fn decode(caller: &Caller, data: &libc::seccomp_data) -> nix::Result<Call> {
    const NOFOLLOW: i32 = AT_SYMLINK_NOFOLLOW;
    let a = Arguments { caller, raw: data.args };
    Ok(match c_long::from(data.nr) {
        libc::SYS_openat => open(a.at(0)?, a.int(2), a.unsigned(3)),
        libc::SYS_mkdirat => Call::MakeDirectory { at: a.at(0)?, mode: a.unsigned(2) },
        libc::SYS_mknodat => Call::MakeNode { at: a.at(0)?, mode: a.unsigned(2) },
        libc::SYS_symlinkat => Call::Symlink { at: a.at(1)?, target: caller.string(a.raw[0])? },
        libc::SYS_unlinkat if a.int(2) & !libc::AT_REMOVEDIR != 0 => return Err(Errno::EINVAL),
        libc::SYS_unlinkat => Call::Remove { at: a.at(0)?, directory: a.int(2) != 0 },
        SYS_RENAMEAT => Call::Rename { from: a.at(0)?, to: a.at(2)?, flags: 0 },
        libc::SYS_renameat2 => Call::Rename { from: a.at(0)?, to: a.at(2)?, flags: a.unsigned(4) },
        libc::SYS_linkat => Call::Link {
            from: a.at_with(0, a.int(4), libc::AT_SYMLINK_FOLLOW)?,
            to: a.at(2)?,
            follow: a.int(4) & libc::AT_SYMLINK_FOLLOW != 0,
        },
        libc::SYS_truncate => change(a.path(0)?, Change::Length(a.raw[1] as i64)),
        libc::SYS_fchmod => change(a.descriptor()?, Change::Mode(a.unsigned(1))),
        libc::SYS_fchmodat => change(a.at(0)?, Change::Mode(a.unsigned(2))),
        SYS_FCHMODAT2 => {
            change_with(a.at_with(0, a.int(3), NOFOLLOW)?, a.int(3), Change::Mode(a.unsigned(2)))
        }
        libc::SYS_fchown => change(a.descriptor()?, a.owner(1)),
        libc::SYS_fchownat => change_with(a.at_with(0, a.int(4), NOFOLLOW)?, a.int(4), a.owner(2)),
        libc::SYS_utimensat => change_with(a.timed(a.int(3))?, a.int(3), a.times(2, 1)?),
        libc::SYS_setxattr => change(a.path(0)?, a.set_attribute()?),
        libc::SYS_lsetxattr => change_with(a.path(0)?, NOFOLLOW, a.set_attribute()?),
        libc::SYS_fsetxattr => change(a.descriptor()?, a.set_attribute()?),
        libc::SYS_removexattr => change(a.path(0)?, Change::RemoveAttribute(a.attribute()?)),
        libc::SYS_lremovexattr => {
            change_with(a.path(0)?, NOFOLLOW, Change::RemoveAttribute(a.attribute()?))
        }
        libc::SYS_fremovexattr => change(a.descriptor()?, Change::RemoveAttribute(a.attribute()?)),
        libc::SYS_socket => Call::Socket { domain: a.int(0), kind: a.int(1), protocol: a.int(2) },
        libc::SYS_listen => Call::Listen(a.int(0)),
        libc::SYS_bind => Call::Bind { fd: a.int(0), address: a.raw[1], length: a.unsigned(2) },
        libc::SYS_connect => {
            Call::Connect { fd: a.int(0), address: a.raw[1], length: a.unsigned(2) }
        }
        number => return decode_legacy(number, &a),
    })
}

#[cfg(target_arch = "x86_64")]
fn decode_legacy(number: c_long, a: &Arguments) -> nix::Result<Call> {
    Ok(match number {
        libc::SYS_open => open(a.path(0)?, a.int(1), a.unsigned(2)),
        libc::SYS_creat => {
            open(a.path(0)?, libc::O_CREAT | libc::O_WRONLY | libc::O_TRUNC, a.unsigned(1))
        }
        libc::SYS_mkdir => Call::MakeDirectory { at: a.path(0)?, mode: a.unsigned(1) },
        libc::SYS_mknod => Call::MakeNode { at: a.path(0)?, mode: a.unsigned(1) },
        libc::SYS_symlink => Call::Symlink { at: a.path(1)?, target: a.caller.string(a.raw[0])? },
        libc::SYS_unlink => Call::Remove { at: a.path(0)?, directory: false },
        libc::SYS_rmdir => Call::Remove { at: a.path(0)?, directory: true },
        libc::SYS_rename => Call::Rename { from: a.path(0)?, to: a.path(1)?, flags: 0 },
        libc::SYS_link => Call::Link { from: a.path(0)?, to: a.path(1)?, follow: false },
        libc::SYS_chmod => change(a.path(0)?, Change::Mode(a.unsigned(1))),
        libc::SYS_chown => change(a.path(0)?, a.owner(1)),
        libc::SYS_lchown => change_with(a.path(0)?, AT_SYMLINK_NOFOLLOW, a.owner(1)),
        libc::SYS_utime => change(a.path(0)?, a.times(1, 0)?),
        libc::SYS_utimes => change(a.path(0)?, a.times(1, 1000)?),
        libc::SYS_futimesat => change(a.timed(0)?, a.times(2, 1000)?),
        _ => return Err(Errno::ENOSYS),
    })
}

#[cfg(not(target_arch = "x86_64"))]
fn decode_legacy(_: c_long, _: &Arguments) -> nix::Result<Call> {
    Err(Errno::ENOSYS)
}
