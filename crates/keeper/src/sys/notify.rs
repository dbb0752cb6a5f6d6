//! Seccomp user notification: receiving a process's trapped calls, and answering them.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::security::{Instruction, install_filter};

pub use libc::seccomp_notif as Notification;

pub struct Listener(OwnedFd);

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Listener {
    /// Installs a filter on the calling thread.
    pub fn install(program: &[Instruction]) -> nix::Result<Self> {
        // Without the second flag, a signal restarts a call that the broker has already performed.
        let flags =
            libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
        let fd = install_filter(program, flags)?;
        // SAFETY: with NEW_LISTENER the result is a new descriptor, which nothing else owns.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd) }))
    }

    pub fn adopt(fd: OwnedFd) -> Self {
        const SYNC_WAKE_UP: libc::c_ulong = 1;
        // SAFETY: this request takes its flags by value. Older kernels refuse it, and are only slower.
        unsafe { libc::ioctl(fd.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, SYNC_WAKE_UP) };
        Self(fd)
    }

    /// # Safety
    /// `T` must be the type that `request` reads or writes.
    unsafe fn control<T>(&self, request: libc::Ioctl, argument: &mut T) -> nix::Result<i32> {
        super::retry(|| {
            // SAFETY: the caller matches the type to the request, and the reference is valid.
            Errno::result(unsafe { libc::ioctl(self.0.as_raw_fd(), request, &raw mut *argument) })
        })
    }

    /// The next trapped call, or `None` once no process has the filter.
    pub fn receive(&self) -> Option<Notification> {
        loop {
            // SAFETY: the struct is plain integers, and the kernel wants it zeroed.
            let mut call: Notification = unsafe { std::mem::zeroed() };
            // SAFETY: RECV writes a `seccomp_notif`.
            match unsafe { self.control(libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call) } {
                Ok(_) => return Some(call),
                // That call was interrupted, or its caller has died.
                Err(Errno::ENOENT) if self.has_users() => {}
                Err(_) => return None,
            }
        }
    }

    /// The listener hangs up when the last process that has the filter is gone.
    fn has_users(&self) -> bool {
        let mut fds = [PollFd::new(self.as_fd(), PollFlags::empty())];
        let _ = super::retry(|| poll(&mut fds, PollTimeout::ZERO));
        !fds[0].revents().is_some_and(|events| events.contains(PollFlags::POLLHUP))
    }

    /// Succeeds while the caller still waits, which means that its pid has not been reused.
    pub fn check(&self, mut id: u64) -> nix::Result<()> {
        // SAFETY: ID_VALID reads a `u64`.
        unsafe { self.control(libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &mut id) }.map(drop)
    }

    fn send(&self, mut response: libc::seccomp_notif_resp) {
        // SAFETY: SEND reads a `seccomp_notif_resp`. It fails only if the caller has died.
        let _ = unsafe { self.control(libc::SECCOMP_IOCTL_NOTIF_SEND, &mut response) };
    }

    pub fn succeed(&self, id: u64, value: i32) {
        self.send(libc::seccomp_notif_resp { id, val: value.into(), error: 0, flags: 0 });
    }

    pub fn fail(&self, id: u64, errno: i32) {
        self.send(libc::seccomp_notif_resp { id, val: 0, error: -errno, flags: 0 });
    }

    /// Lets the kernel perform the call, on arguments that the caller may have changed meanwhile.
    pub fn proceed(&self, id: u64) {
        let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
        self.send(libc::seccomp_notif_resp { id, val: 0, error: 0, flags });
    }

    /// Gives the caller `fd`, as a new descriptor or in place of `replaced`, and returns its number.
    ///
    /// The caller still waits for its answer. The kernel could send that in the same step, but the
    /// caller would then run while `fd` is open here: its locks would outlast its `close`, and the
    /// file could not be executed.
    pub fn add_descriptor(
        &self,
        id: u64,
        fd: BorrowedFd,
        replaced: Option<RawFd>,
        cloexec: bool,
    ) -> nix::Result<RawFd> {
        let mut request = libc::seccomp_notif_addfd {
            id,
            flags: if replaced.is_some() { libc::SECCOMP_ADDFD_FLAG_SETFD as u32 } else { 0 },
            srcfd: fd.as_raw_fd() as u32,
            newfd: replaced.unwrap_or(0) as u32,
            newfd_flags: if cloexec { libc::O_CLOEXEC as u32 } else { 0 },
        };
        // SAFETY: ADDFD reads a `seccomp_notif_addfd`.
        unsafe { self.control(libc::SECCOMP_IOCTL_NOTIF_ADDFD, &mut request) }
    }
}
