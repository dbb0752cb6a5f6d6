//! Copies a trapped call's arguments out of the caller, once. Arguments that the kernel would
//! reject before it looked at any path are rejected here, with the same errno.

mod processes;

use std::ffi::CString;

use libc::{AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_FOLLOW, AT_SYMLINK_NOFOLLOW, c_long};
use nix::errno::Errno;
use nix::fcntl::{OFlag, ResolveFlag};
use nix::sys::time::TimeSpec;
use nix::unistd::Pid;

use super::call::{Addressed, At, Call, Change, Open};
use super::caller::Caller;
use crate::confine::trapped::{SYS_FCHMODAT2, SYS_RENAMEAT, WRITE_INTENT};
use crate::sys::files;
use crate::sys::ptrace::SystemCall;
use crate::tracer::Task;

const MAX_ATTRIBUTE_NAME: usize = 255;
const MAX_OPEN_HOW: u64 = 4096;
const OPEN_HOW_WORDS: usize = 3;

/// How a call gives its two times.
#[derive(Clone, Copy)]
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only older calls use some"))]
enum TimeUnit {
    Seconds,
    Microseconds,
    Nanoseconds,
}

pub fn decode(caller: &Caller, call: &SystemCall) -> nix::Result<Call> {
    if let Some(call) = processes::decode(call) {
        return Ok(Call::Process(call));
    }
    let a = Arguments { caller, raw: call.arguments };
    Ok(match call.number {
        libc::SYS_openat => open(a.int(2), a.unsigned(3), a.at(0)?)?,
        libc::SYS_openat2 => a.openat2()?,
        libc::SYS_mkdirat => Call::MakeDirectory { at: a.at(0)?, mode: a.unsigned(2) },
        libc::SYS_mknodat => Call::MakeNode { at: a.at(0)?, mode: a.unsigned(2) },
        libc::SYS_symlinkat => Call::Symlink { target: a.string(0)?, at: a.at(1)? },
        libc::SYS_unlinkat if a.int(2) & !libc::AT_REMOVEDIR != 0 => return Err(Errno::EINVAL),
        libc::SYS_unlinkat => Call::Remove { at: a.at(0)?, directory: a.int(2) != 0 },
        SYS_RENAMEAT => Call::Rename { from: a.at(0)?, to: a.at(2)?, flags: 0 },
        libc::SYS_renameat2 => match a.unsigned(4) {
            flags @ (0 | libc::RENAME_NOREPLACE | libc::RENAME_EXCHANGE) => {
                Call::Rename { from: a.at(0)?, to: a.at(2)?, flags }
            }
            _ => return Err(Errno::EINVAL),
        },
        libc::SYS_linkat => Call::Link {
            from: a.at_or_descriptor(a.int(4), AT_SYMLINK_FOLLOW)?,
            to: a.at(2)?,
            follow: a.int(4) & AT_SYMLINK_FOLLOW != 0,
        },
        libc::SYS_truncate if (a.raw[1] as i64) < 0 => return Err(Errno::EINVAL),
        libc::SYS_truncate => change(Change::Length(a.raw[1] as i64), a.path(0)?),
        libc::SYS_fchmod => change(a.mode(1), a.descriptor()?),
        libc::SYS_fchmodat => change(a.mode(2), a.at(0)?),
        SYS_FCHMODAT2 => a.change_with_flags(a.mode(2), 3)?,
        libc::SYS_fchown => change(a.owner(1), a.descriptor()?),
        libc::SYS_fchownat => a.change_with_flags(a.owner(2), 4)?,
        libc::SYS_utimensat => match (a.times(2, TimeUnit::Nanoseconds)?, a.raw[1]) {
            (Change::Times(times), _)
                if times.iter().all(|it| it.tv_nsec() == libc::UTIME_OMIT) =>
            {
                Call::Nothing
            }
            (_, 0) if a.int(3) != 0 && a.int(0) != AT_FDCWD => return Err(Errno::EINVAL),
            (times, 0) => change(times, a.descriptor_for_null_path()?),
            (times, _) => a.change_with_flags(times, 3)?,
        },
        libc::SYS_setxattr => change(a.set_attribute()?, a.path(0)?),
        libc::SYS_lsetxattr => change_link(a.set_attribute()?, a.path(0)?),
        libc::SYS_fsetxattr => change(a.set_attribute()?, a.descriptor()?),
        libc::SYS_removexattr => change(a.remove_attribute()?, a.path(0)?),
        libc::SYS_lremovexattr => change_link(a.remove_attribute()?, a.path(0)?),
        libc::SYS_fremovexattr => change(a.remove_attribute()?, a.descriptor()?),
        libc::SYS_write => Call::Write { address: a.raw[1], length: a.raw[2] as usize },
        libc::SYS_socket => Call::Socket { domain: a.int(0), kind: a.int(1), protocol: a.int(2) },
        libc::SYS_listen => Call::Listen(a.int(0)),
        libc::SYS_bind => Call::Bind(a.addressed()),
        libc::SYS_connect => Call::Connect(a.addressed()),
        libc::SYS_ptrace if a.int(0) == libc::PTRACE_TRACEME as i32 => {
            Call::Trace(Some(Task::Release(caller.thread)))
        }
        libc::SYS_ptrace => Call::Trace(Some(Task::Release(Pid::from_raw(a.int(1))))),
        libc::SYS_rt_sigaction => Call::Trace(a.interrupts_calls().then_some(Task::Follow)),
        number => decode_legacy(number, &a)?,
    })
}

/// The open of a call that only reads. Executing a file counts.
pub fn decode_read(caller: &Caller, call: &SystemCall) -> Option<Open> {
    let a = Arguments { caller, raw: call.arguments };
    let decoded = match call.number {
        libc::SYS_execve => open(libc::O_RDONLY, 0, a.path(0).ok()?),
        libc::SYS_execveat => open(libc::O_RDONLY, 0, a.at_or_descriptor(a.int(4), !0).ok()?),
        _ => decode(caller, call),
    };
    let Ok(Call::Open(open)) = decoded else { return None };
    (open.flags.bits() & (WRITE_INTENT | libc::O_PATH) == 0).then_some(open)
}

#[cfg(target_arch = "x86_64")]
fn decode_legacy(number: c_long, a: &Arguments) -> nix::Result<Call> {
    const CREAT: i32 = libc::O_CREAT | libc::O_WRONLY | libc::O_TRUNC;
    Ok(match number {
        libc::SYS_open => open(a.int(1), a.unsigned(2), a.path(0)?)?,
        libc::SYS_creat => open(CREAT, a.unsigned(1), a.path(0)?)?,
        libc::SYS_mkdir => Call::MakeDirectory { at: a.path(0)?, mode: a.unsigned(1) },
        libc::SYS_mknod => Call::MakeNode { at: a.path(0)?, mode: a.unsigned(1) },
        libc::SYS_symlink => Call::Symlink { target: a.string(0)?, at: a.path(1)? },
        libc::SYS_unlink => Call::Remove { at: a.path(0)?, directory: false },
        libc::SYS_rmdir => Call::Remove { at: a.path(0)?, directory: true },
        libc::SYS_rename => Call::Rename { from: a.path(0)?, to: a.path(1)?, flags: 0 },
        libc::SYS_link => Call::Link { from: a.path(0)?, to: a.path(1)?, follow: false },
        libc::SYS_chmod => change(a.mode(1), a.path(0)?),
        libc::SYS_chown => change(a.owner(1), a.path(0)?),
        libc::SYS_lchown => change_link(a.owner(1), a.path(0)?),
        libc::SYS_utime => change(a.times(1, TimeUnit::Seconds)?, a.path(0)?),
        libc::SYS_utimes => change(a.times(1, TimeUnit::Microseconds)?, a.path(0)?),
        libc::SYS_futimesat if a.raw[1] == 0 => {
            change(a.times(2, TimeUnit::Microseconds)?, a.descriptor_for_null_path()?)
        }
        libc::SYS_futimesat => change(a.times(2, TimeUnit::Microseconds)?, a.at(0)?),
        _ => return Err(Errno::ENOSYS),
    })
}

#[cfg(not(target_arch = "x86_64"))]
fn decode_legacy(_: c_long, _: &Arguments) -> nix::Result<Call> {
    Err(Errno::ENOSYS)
}

fn open(flags: i32, mode: u32, at: At) -> nix::Result<Call> {
    // Every combination of flags that the kernel rejects has this one, as `O_TMPFILE` does.
    if flags & libc::O_DIRECTORY != 0 {
        files::check_open_flags(flags)?;
    }
    let (flags, restrictions) = (OFlag::from_bits_retain(flags), ResolveFlag::empty());
    Ok(Call::Open(Open { at, flags, mode, restrictions }))
}

fn change(change: Change, at: At) -> Call {
    Call::Change { at, follow: true, change }
}

/// As [`change`], where a link is changed itself.
fn change_link(change: Change, at: At) -> Call {
    Call::Change { at, follow: false, change }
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

    fn string(&self, index: usize) -> nix::Result<Vec<u8>> {
        self.caller.string(self.raw[index])
    }

    fn words(&self, index: usize, count: usize) -> nix::Result<Vec<i64>> {
        Ok(words_of(&self.caller.bytes(self.raw[index], count * size_of::<i64>())?))
    }

    /// A path from the working directory.
    fn path(&self, index: usize) -> nix::Result<At> {
        self.path_from(AT_FDCWD, index)
    }

    /// A directory's descriptor, and the path that follows it.
    fn at(&self, index: usize) -> nix::Result<At> {
        self.path_from(self.int(index), index + 1)
    }

    fn path_from(&self, dir: i32, index: usize) -> nix::Result<At> {
        match self.string(index) {
            Ok(path) => Ok(At::Path(dir, path)),
            Err(errno @ (Errno::ENAMETOOLONG | Errno::EFAULT)) => Ok(At::Unreadable(errno)),
            Err(errno) => Err(errno),
        }
    }

    /// The first two arguments, where `flags` may let an empty path mean the descriptor itself.
    fn at_or_descriptor(&self, flags: i32, other_flags: i32) -> nix::Result<At> {
        if flags & !(other_flags | AT_EMPTY_PATH) != 0 {
            return Err(Errno::EINVAL);
        }
        Ok(match self.at(0)? {
            At::Path(fd, path) if path.is_empty() && flags & AT_EMPTY_PATH != 0 => {
                At::Descriptor(fd)
            }
            at => at,
        })
    }

    fn change_with_flags(&self, change: Change, flags_index: usize) -> nix::Result<Call> {
        let flags = self.int(flags_index);
        let at = self.at_or_descriptor(flags, AT_SYMLINK_NOFOLLOW)?;
        Ok(Call::Change { at, follow: flags & AT_SYMLINK_NOFOLLOW == 0, change })
    }

    fn descriptor(&self) -> nix::Result<At> {
        let fd = self.int(0);
        if self.caller.is_open_for_use(fd)? { Ok(At::Descriptor(fd)) } else { Err(Errno::EBADF) }
    }

    /// For the calls that set times, a null path means the descriptor.
    fn descriptor_for_null_path(&self) -> nix::Result<At> {
        if self.int(0) == AT_FDCWD { Err(Errno::EFAULT) } else { self.descriptor() }
    }

    fn mode(&self, index: usize) -> Change {
        Change::Mode(self.unsigned(index))
    }

    fn owner(&self, index: usize) -> Change {
        Change::Owner(self.unsigned(index), self.unsigned(index + 1))
    }

    fn times(&self, index: usize, unit: TimeUnit) -> nix::Result<Change> {
        if self.raw[index] == 0 {
            return Ok(Change::Times([TimeSpec::UTIME_NOW; 2]));
        }
        let words = self.words(index, if matches!(unit, TimeUnit::Seconds) { 2 } else { 4 })?;
        let time = |which: usize| match unit {
            TimeUnit::Seconds => TimeSpec::new(words[which], 0),
            TimeUnit::Microseconds => {
                TimeSpec::new(words[2 * which], words[2 * which + 1].saturating_mul(1000))
            }
            TimeUnit::Nanoseconds => TimeSpec::new(words[2 * which], words[2 * which + 1]),
        };
        Ok(Change::Times([time(0), time(1)]))
    }

    fn attribute_name(&self) -> nix::Result<CString> {
        match self.string(1) {
            Ok(name) if (1..=MAX_ATTRIBUTE_NAME).contains(&name.len()) => {
                CString::new(name).map_err(|_| Errno::EINVAL)
            }
            Ok(_) | Err(Errno::ENAMETOOLONG) => Err(Errno::ERANGE),
            Err(errno) => Err(errno),
        }
    }

    fn set_attribute(&self) -> nix::Result<Change> {
        let (length, flags) = (self.raw[3], self.int(4));
        if flags & !(libc::XATTR_CREATE | libc::XATTR_REPLACE) != 0 {
            return Err(Errno::EINVAL);
        }
        let name = self.attribute_name()?;
        if length > files::MAX_ATTRIBUTE as u64 {
            return Err(Errno::E2BIG);
        }
        let value = self.caller.bytes(self.raw[2], length as usize)?;
        Ok(Change::SetAttribute { name, value, flags })
    }

    fn remove_attribute(&self) -> nix::Result<Change> {
        self.attribute_name().map(Change::RemoveAttribute)
    }

    fn addressed(&self) -> Addressed {
        Addressed { fd: self.int(0), address: self.raw[1], length: self.unsigned(2) as usize }
    }

    /// Whether a `sigaction` installs a handler after which an interrupted call is not restarted.
    fn interrupts_calls(&self) -> bool {
        let Ok(&[handler, flags]) = self.words(1, 2).as_deref() else { return false };
        ![libc::SIG_DFL, libc::SIG_IGN].contains(&(handler as usize))
            && flags & i64::from(libc::SA_RESTART) == 0
    }

    fn openat2(&self) -> nix::Result<Call> {
        if self.raw[3] > MAX_OPEN_HOW {
            return Err(Errno::E2BIG);
        }
        let how = match self.caller.bytes(self.raw[2], self.raw[3] as usize) {
            // A process that cannot be inspected can still read files, through the older call.
            Err(Errno::EPERM) => return Err(Errno::ENOSYS),
            read => read?,
        };
        files::check_open_how(&how)?;
        let words = words_of(&how);
        let (known, later) = words.split_first_chunk::<OPEN_HOW_WORDS>().ok_or(Errno::EINVAL)?;
        // A newer kernel may have given a meaning to more, which would be lost here.
        if later.iter().any(|&word| word != 0) {
            return Err(Errno::E2BIG);
        }
        let &[flags, mode, restrictions] = known;
        Ok(Call::Open(Open {
            at: self.at(0)?,
            flags: OFlag::from_bits_retain(flags as i32),
            mode: mode as u32,
            restrictions: ResolveFlag::from_bits_retain(restrictions as u64),
        }))
    }
}

fn words_of(bytes: &[u8]) -> Vec<i64> {
    bytes.as_chunks().0.iter().map(|word| i64::from_ne_bytes(*word)).collect()
}
