//! The thread that made a trapped call: its memory, its descriptors and its umask.

use std::fs::File;
use std::io::{IoSliceMut, Read};
use std::os::fd::{OwnedFd, RawFd};
use std::os::unix::fs::FileExt;

use nix::errno::Errno;
use nix::fcntl::{self, OFlag};
use nix::sys::stat::Mode;
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;

use crate::sys::errno_of;
use crate::sys::notify::Listener;

/// Reads stop at multiples of this, since the next page may not be mapped.
const PAGE: u64 = 4096;

pub struct Caller<'a> {
    pub tid: Pid,
    pub id: u64,
    pub listener: &'a Listener,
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

    /// What one of the caller's descriptors, or its working directory, refers to.
    pub fn open(&self, fd: RawFd) -> nix::Result<OwnedFd> {
        let tid = self.tid;
        let link = if fd == libc::AT_FDCWD {
            format!("/proc/{tid}/cwd")
        } else {
            format!("/proc/{tid}/fd/{fd}")
        };
        let opened = fcntl::open(link.as_str(), OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty());
        opened.map_err(|errno| if errno == Errno::ENOENT { Errno::EBADF } else { errno })
    }

    /// Numbers from one of the caller's files in `/proc`, by their labels.
    fn numbers<const N: usize>(
        &self,
        file: &str,
        fields: [(&str, u32); N],
    ) -> nix::Result<[u64; N]> {
        // The kernel gives such a file in one read, and this is on the path of every new file.
        let mut buffer = [0; 8192];
        let read = File::open(format!("/proc/{}/{file}", self.tid))
            .and_then(|mut file| file.read(&mut buffer));
        let text = String::from_utf8_lossy(&buffer[..read.map_err(errno_of)?]);
        let mut numbers = [0; N];
        for (number, (label, radix)) in numbers.iter_mut().zip(fields) {
            let field =
                text.lines().find_map(|line| line.strip_prefix(label)).ok_or(Errno::ESRCH)?;
            *number = u64::from_str_radix(field.trim(), radix).map_err(|_| Errno::ESRCH)?;
        }
        Ok(numbers)
    }

    pub fn umask(&self) -> nix::Result<u32> {
        self.numbers("status", [("Umask:", 8)]).map(|[mask]| mask as u32)
    }

    pub fn flags_of(&self, fd: RawFd) -> nix::Result<OFlag> {
        self.numbers(&format!("fdinfo/{fd}"), [("flags:", 8)])
            .map(|[flags]| OFlag::from_bits_retain(flags as i32))
    }

    /// Whether a signal is waiting for this thread. The kernel offers the process's to its first.
    pub fn is_signalled(&self) -> bool {
        let fields = [("SigPnd:", 16), ("ShdPnd:", 16), ("SigBlk:", 16), ("Tgid:", 10)];
        self.numbers("status", fields).is_ok_and(|[own, shared, blocked, process]| {
            let is_first = process == self.tid.as_raw() as u64;
            (own | if is_first { shared } else { 0 }) & !blocked != 0
        })
    }
}
