//! The thread that made a trapped call: its memory, its descriptors, its umask and its limits.

use std::fs::File;
use std::io::IoSliceMut;
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use nix::errno::Errno;
use nix::fcntl::{self, AtFlags, OFlag};
use nix::sys::resource::Resource;
use nix::sys::signal::Signal;
use nix::sys::stat::{FileStat, Mode, SFlag, fstatat};
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;

use crate::sys::dir::{self, PATH_MAX, file_type};
use crate::sys::held::FileId;
use crate::sys::notify::Listener;
use crate::sys::{errno_of, lock, net, process, signals};

/// Reads stop at multiples of this, since the next page may not be mapped.
const PAGE: u64 = 4096;
/// Most paths are shorter, so a string's first read takes no more.
const USUAL_PATH: u64 = 256;
const REMEMBERED_CALLERS: usize = 4;
pub const UNINSPECTABLE: &str = "(a process that cannot be inspected)";
const HOLD: OFlag = OFlag::O_PATH.union(OFlag::O_CLOEXEC);

pub struct Callers {
    pub listener: Arc<Listener>,
    /// The latest callers' directories in `/proc`, which are slow to look up for every call.
    recent: [Mutex<Option<Arc<ProcDir>>>; REMEMBERED_CALLERS],
}

pub struct Caller<'a> {
    /// Of the notification.
    pub id: u64,
    pub thread: Pid,
    callers: &'a Callers,
}

/// It never leads to another thread: it stops working when its own is gone.
struct ProcDir {
    thread: Pid,
    dir: OwnedFd,
    status: File,
}

/// Whether a thread has a signal to take. The kernel offers most of a process's to its first thread.
#[derive(Clone, Copy, PartialEq)]
pub enum Pending {
    None,
    Possibly,
    Likely,
}

/// A number in a `/proc` file: its label, and its base.
type Field = (&'static str, u32);

const UMASK: Field = ("Umask:", 8);
const OPEN_FLAGS: Field = ("flags:", 8);
const PROCESS: Field = ("Tgid:", 10);
const THREAD_SIGNALS: Field = ("SigPnd:", 16);
const PROCESS_SIGNALS: Field = ("ShdPnd:", 16);
const BLOCKED_SIGNALS: Field = ("SigBlk:", 16);

impl Callers {
    pub fn new(listener: Arc<Listener>) -> Self {
        Self { listener, recent: Default::default() }
    }

    pub fn get(&self, id: u64, thread: Pid) -> Caller<'_> {
        Caller { id, thread, callers: self }
    }
}

/// Reads another process's memory. `EPERM` means that it cannot be inspected at all.
pub fn read_memory(pid: Pid, address: u64, buffer: &mut [u8]) -> nix::Result<()> {
    let remote = [RemoteIoVec { base: address as usize, len: buffer.len() }];
    match process_vm_readv(pid, &mut [IoSliceMut::new(buffer)], &remote) {
        Ok(read) if read == remote[0].len => Ok(()),
        Ok(_) => Err(Errno::EFAULT),
        // Some container profiles refuse the call and allow the file.
        Err(Errno::EPERM | Errno::ENOSYS) => {
            let memory = match File::open(format!("/proc/{pid}/mem")).map_err(errno_of) {
                Err(Errno::EACCES | Errno::ENOENT) => return Err(Errno::EPERM),
                opened => opened?,
            };
            memory.read_exact_at(buffer, address).map_err(|_| Errno::EFAULT)
        }
        Err(errno) => Err(errno),
    }
}

impl Caller<'_> {
    /// Confirms that everything read so far came from the caller, and not from a reused pid.
    pub fn check(&self) -> nix::Result<()> {
        self.callers.listener.check(self.id)
    }

    pub fn bytes(&self, address: u64, length: usize) -> nix::Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        read_memory(self.thread, address, &mut bytes)?;
        Ok(bytes)
    }

    /// A NUL-terminated string, without the NUL.
    pub fn string(&self, mut address: u64) -> nix::Result<Vec<u8>> {
        let mut string = Vec::new();
        while string.len() < PATH_MAX {
            let wanted =
                if string.is_empty() { USUAL_PATH } else { (PATH_MAX - string.len()) as u64 };
            let length = wanted.min(PAGE - address % PAGE);
            let part = self.bytes(address, length as usize)?;
            if let Some(end) = part.iter().position(|&byte| byte == 0) {
                string.extend(&part[..end]);
                return Ok(string);
            }
            string.extend(part);
            address = address.wrapping_add(length);
        }
        Err(Errno::ENAMETOOLONG)
    }

    /// What one of the caller's descriptors, or its working directory, refers to.
    pub fn file(&self, fd: RawFd) -> nix::Result<OwnedFd> {
        let link = if fd == libc::AT_FDCWD { "cwd".into() } else { format!("fd/{fd}") };
        match self.in_proc(|it| fcntl::openat(&it.dir, link.as_str(), HOLD, Mode::empty())) {
            Err(Errno::ENOENT) => Err(Errno::EBADF),
            opened => opened,
        }
    }

    /// `None` unless `fd` is a socket.
    pub fn socket(&self, fd: RawFd) -> Option<FileId> {
        let stat = self.stat_descriptor(fd, AtFlags::empty()).ok()?;
        (file_type(&stat) == SFlag::S_IFSOCK).then(|| FileId::of(&stat))
    }

    /// The very file that `fd` is, which for a socket cannot be had through `/proc`.
    pub fn copy_descriptor(&self, fd: RawFd) -> nix::Result<OwnedFd> {
        match net::copy_descriptor(self.thread, libc::PIDFD_THREAD, fd) {
            // Before Linux 6.9, only a whole process can be named.
            Err(Errno::EINVAL) => net::copy_descriptor(self.process()?, 0, fd),
            copied => copied,
        }
    }

    /// Whether `fd` is open, and not with `O_PATH`.
    pub fn is_open_for_use(&self, fd: RawFd) -> nix::Result<bool> {
        match self.stat_descriptor(fd, AtFlags::AT_SYMLINK_NOFOLLOW) {
            // The link's own mode shows reading and writing, and is quicker to get than the flags.
            Ok(link) if link.st_mode & libc::S_IRWXU != 0 => Ok(true),
            Ok(_) => Ok(!self.flags_of(fd)?.contains(OFlag::O_PATH)),
            Err(Errno::ENOENT) => Ok(false),
            Err(errno) => Err(errno),
        }
    }

    pub fn writes_to(&self, fd: RawFd) -> bool {
        let link = self.stat_descriptor(fd, AtFlags::AT_SYMLINK_NOFOLLOW);
        link.is_ok_and(|link| link.st_mode & libc::S_IWUSR != 0)
    }

    pub fn flags_of(&self, fd: RawFd) -> nix::Result<OFlag> {
        let info = File::open(format!("/proc/{}/fdinfo/{fd}", self.thread)).map_err(errno_of)?;
        let [flags] = read_fields(&info, [OPEN_FLAGS])?;
        Ok(OFlag::from_bits_retain(flags as i32))
    }

    pub fn umask(&self) -> nix::Result<u32> {
        let [mask] = self.in_proc(|it| read_fields(&it.status, [UMASK]))?;
        Ok(mask as u32)
    }

    /// The limit, or none if this host does not let it be read.
    pub fn limit(&self, resource: Resource) -> u64 {
        process::soft_limit(self.thread, resource).unwrap_or(u64::MAX)
    }

    /// Whether every descriptor that the caller may have is in use.
    pub fn is_out_of_descriptors(&self) -> bool {
        let limit = self.limit(Resource::RLIMIT_NOFILE);
        let are_all_in_use = |it: &ProcDir| {
            // The last is taken last, so nearly always this one look settles it.
            let last = format!("fd/{}", limit - 1);
            if fstatat(&it.dir, last.as_str(), AtFlags::AT_SYMLINK_NOFOLLOW).is_err() {
                return Ok(false);
            }
            let open = dir::children(dir::open_from(&it.dir, Path::new("fd"), OFlag::empty())?)?;
            let numbers = open.flatten().filter_map(|fd| fd.name.to_str()?.parse::<u64>().ok());
            Ok(numbers.filter(|&number| number < limit).count() as u64 == limit)
        };
        limit == 0 || self.in_proc(are_all_in_use) == Ok(true)
    }

    pub fn pending_signals(&self) -> Pending {
        let fields = [THREAD_SIGNALS, PROCESS_SIGNALS, BLOCKED_SIGNALS, PROCESS];
        let Ok([own, shared, blocked, process]) =
            self.in_proc(|it| read_fields(&it.status, fields))
        else {
            return Pending::None;
        };
        let is_first_thread = process == self.thread.as_raw() as u64;
        if own & !blocked != 0 || is_first_thread && shared & !blocked != 0 {
            Pending::Likely
        } else if shared & !blocked != 0 {
            Pending::Possibly
        } else {
            Pending::None
        }
    }

    pub fn process(&self) -> nix::Result<Pid> {
        let [process] = self.in_proc(|it| read_fields(&it.status, [PROCESS]))?;
        self.check()?;
        Ok(Pid::from_raw(process as i32))
    }

    /// Sends the caller a signal that its call would have raised.
    pub fn raise(&self, signal: Signal) -> nix::Result<()> {
        signals::send_to_thread(self.process()?, self.thread, Some(signal))
    }

    /// Gives the caller a new descriptor, and returns its number.
    pub fn give(&self, fd: &OwnedFd, cloexec: bool) -> nix::Result<RawFd> {
        self.callers.listener.add_descriptor(self.id, fd.as_fd(), None, cloexec)
    }

    /// Puts `fd` in the place of one of the caller's descriptors.
    pub fn replace(&self, replaced: RawFd, fd: &OwnedFd, cloexec: bool) -> nix::Result<()> {
        self.callers.listener.add_descriptor(self.id, fd.as_fd(), Some(replaced), cloexec).map(drop)
    }

    fn stat_descriptor(&self, fd: RawFd, flags: AtFlags) -> nix::Result<FileStat> {
        self.in_proc(|it| fstatat(&it.dir, format!("fd/{fd}").as_str(), flags))
    }

    fn in_proc<T>(&self, ask: impl Fn(&ProcDir) -> nix::Result<T>) -> nix::Result<T> {
        let slot = &self.callers.recent[self.thread.as_raw() as usize % REMEMBERED_CALLERS];
        let remembered = lock(slot).clone();
        // A failure may be that of an earlier thread with this id, so it is tried afresh.
        if let Some(known) = remembered
            && known.thread == self.thread
            && let Ok(answer) = ask(&known)
        {
            return Ok(answer);
        }
        let dir = fcntl::open(format!("/proc/{}", self.thread).as_str(), HOLD, Mode::empty())?;
        let status = fcntl::openat(&dir, "status", OFlag::O_CLOEXEC, Mode::empty())?.into();
        let fresh = Arc::new(ProcDir { thread: self.thread, dir, status });
        *lock(slot) = Some(Arc::clone(&fresh));
        ask(&fresh)
    }
}

fn read_fields<const N: usize>(file: &File, fields: [Field; N]) -> nix::Result<[u64; N]> {
    // The kernel gives such a file in one read, and this is on the path of every new file.
    let mut buffer = [0; 8192];
    let read = file.read_at(&mut buffer, 0).map_err(errno_of)?;
    let mut numbers = [0; N];
    for (number, (label, base)) in numbers.iter_mut().zip(fields) {
        let mut lines = buffer[..read].split(|&byte| byte == b'\n');
        let text = lines.find_map(|line| str::from_utf8(line.strip_prefix(label.as_bytes())?).ok());
        // A thread that is exiting has lost some of its fields.
        *number =
            text.and_then(|it| u64::from_str_radix(it.trim(), base).ok()).ok_or(Errno::ESRCH)?;
    }
    Ok(numbers)
}
