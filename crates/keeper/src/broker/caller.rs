//! The thread that made a trapped call: its memory, its descriptors and its umask.

use std::fs::File;
use std::io::IoSliceMut;
use std::os::fd::{OwnedFd, RawFd};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use nix::errno::Errno;
use nix::fcntl::{self, OFlag};
use nix::sys::stat::Mode;
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;

use stockade_keeper::sys::notify::Listener;
use stockade_keeper::sys::{errno_of, lock};

/// Reads stop at multiples of this, since the next page may not be mapped.
const PAGE: u64 = 4096;
const HOLD: OFlag = OFlag::O_PATH.union(OFlag::O_CLOEXEC);

pub struct Caller<'a> {
    pub tid: Pid,
    pub id: u64,
    pub listener: &'a Listener,
    pub recent: &'a Recent,
}

/// The latest callers' entries in `/proc`, which are slow to look up for every call.
/// One never leads to another thread: it stops working when its own is gone.
#[derive(Default)]
pub struct Recent([Mutex<Option<Arc<Entry>>>; 4]);

struct Entry {
    tid: Pid,
    dir: OwnedFd,
    status: File,
}

impl Entry {
    fn of(tid: Pid) -> nix::Result<Self> {
        let dir = fcntl::open(format!("/proc/{tid}").as_str(), HOLD, Mode::empty())?;
        let status = fcntl::openat(&dir, "status", OFlag::O_CLOEXEC, Mode::empty())?.into();
        Ok(Self { tid, dir, status })
    }
}

/// Numbers from a file in `/proc`, by their labels.
fn numbers<const N: usize>(file: &File, fields: [(&str, u32); N]) -> nix::Result<[u64; N]> {
    // The kernel gives such a file in one read, and this is on the path of every new file.
    let mut buffer = [0; 8192];
    let read = file.read_at(&mut buffer, 0).map_err(errno_of)?;
    let mut numbers = [0; N];
    for (number, (label, radix)) in numbers.iter_mut().zip(fields) {
        let mut lines = buffer[..read].split(|&byte| byte == b'\n');
        let field =
            lines.find_map(|line| str::from_utf8(line.strip_prefix(label.as_bytes())?).ok());
        let field = field.and_then(|field| u64::from_str_radix(field.trim(), radix).ok());
        *number = field.ok_or(Errno::ESRCH)?;
    }
    Ok(numbers)
}

/// Reads another process's memory. `EPERM` means that it cannot be inspected at all.
pub fn read_memory(pid: Pid, address: u64, buffer: &mut [u8]) -> nix::Result<()> {
    let remote = [RemoteIoVec { base: address as usize, len: buffer.len() }];
    match process_vm_readv(pid, &mut [IoSliceMut::new(buffer)], &remote) {
        Ok(read) if read == remote[0].len => Ok(()),
        // Some container profiles refuse the call and allow the file.
        Err(Errno::EPERM | Errno::ENOSYS) => {
            let memory = File::open(format!("/proc/{pid}/mem")).map_err(|_| Errno::EPERM)?;
            memory.read_exact_at(buffer, address).map_err(|_| Errno::EFAULT)
        }
        _ => Err(Errno::EFAULT),
    }
}

impl Caller<'_> {
    /// Confirms that everything read so far came from the caller, and not from a reused pid.
    pub fn check(&self) -> nix::Result<()> {
        self.listener.check(self.id)
    }

    pub fn bytes(&self, address: u64, length: usize) -> nix::Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        read_memory(self.tid, address, &mut bytes).map(|()| bytes)
    }

    /// A NUL-terminated string, without the NUL.
    pub fn string(&self, mut address: u64) -> nix::Result<Vec<u8>> {
        let mut string = Vec::new();
        while string.len() < libc::PATH_MAX as usize {
            let length = (PAGE - address % PAGE).min(if string.is_empty() { 256 } else { PAGE });
            let part = self.bytes(address, length as usize)?;
            let end = memchr::memchr(0, &part);
            string.extend(&part[..end.unwrap_or(part.len())]);
            if end.is_some() && string.len() < libc::PATH_MAX as usize {
                return Ok(string);
            }
            address = address.wrapping_add(length);
        }
        Err(Errno::ENAMETOOLONG)
    }

    fn in_proc<T>(&self, ask: impl Fn(&Entry) -> nix::Result<T>) -> nix::Result<T> {
        let slot = &self.recent.0[self.tid.as_raw() as usize % self.recent.0.len()];
        let known = lock(slot).clone().filter(|entry| entry.tid == self.tid);
        // A failure may be that of an earlier thread with this id.
        known.and_then(|entry| ask(&entry).ok()).map(Ok).unwrap_or_else(|| {
            let entry = Arc::new(Entry::of(self.tid)?);
            *lock(slot) = Some(Arc::clone(&entry));
            ask(&entry)
        })
    }

    /// What one of the caller's descriptors, or its working directory, refers to.
    pub fn open(&self, fd: RawFd) -> nix::Result<OwnedFd> {
        let link = if fd == libc::AT_FDCWD { "cwd".into() } else { format!("fd/{fd}") };
        let opened = self.in_proc(|it| fcntl::openat(&it.dir, link.as_str(), HOLD, Mode::empty()));
        opened.map_err(|errno| if errno == Errno::ENOENT { Errno::EBADF } else { errno })
    }

    pub fn umask(&self) -> nix::Result<u32> {
        self.in_proc(|it| numbers(&it.status, [("Umask:", 8)])).map(|[mask]| mask as u32)
    }

    pub fn flags_of(&self, fd: RawFd) -> nix::Result<OFlag> {
        let info = File::open(format!("/proc/{}/fdinfo/{fd}", self.tid)).map_err(errno_of)?;
        numbers(&info, [("flags:", 8)]).map(|[flags]| OFlag::from_bits_retain(flags as i32))
    }

    /// Whether a signal is waiting for this thread. The kernel offers the process's to its first.
    pub fn is_signalled(&self) -> bool {
        let fields = [("SigPnd:", 16), ("ShdPnd:", 16), ("SigBlk:", 16), ("Tgid:", 10)];
        self.in_proc(|it| numbers(&it.status, fields)).is_ok_and(
            |[own, shared, blocked, process]| {
                let is_first = process == self.tid.as_raw() as u64;
                (own | if is_first { shared } else { 0 }) & !blocked != 0
            },
        )
    }
}
