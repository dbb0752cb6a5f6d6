//! Descriptors: inheriting one, closing the rest, and passing them on.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};

/// The most descriptors that one message brings: a launch's five, and 32 that its arguments name.
const MAX_RECEIVED: usize = 37;

/// The path that reopens whatever `fd` refers to.
pub fn proc_path(fd: &impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd()).into()
}

/// Closes every descriptor but the standard three and `kept`, which it returns under a new number.
///
/// # Safety
/// Whatever owns one of the closed descriptors, `kept` included, must never use or drop it.
pub(super) unsafe fn close_all_but(kept: RawFd) -> io::Result<OwnedFd> {
    const FIRST_FREE: RawFd = 3;
    // SAFETY: the caller gives up every descriptor that these calls replace or close.
    unsafe {
        Errno::result(libc::dup2(kept, FIRST_FREE))?;
        Errno::result(libc::fcntl(FIRST_FREE, libc::F_SETFD, libc::FD_CLOEXEC))?;
        // Some container profiles refuse this call.
        if libc::syscall(libc::SYS_close_range, FIRST_FREE + 1, u32::MAX, 0) != 0 {
            for fd in open_descriptors()?.into_iter().filter(|&fd| fd > FIRST_FREE) {
                libc::close(fd);
            }
        }
    }
    // SAFETY: `dup2` has just opened the descriptor, and it has no other owner.
    Ok(unsafe { OwnedFd::from_raw_fd(FIRST_FREE) })
}

/// Gives each of `fds` its number, for the program that this process is about to execute. `kept`
/// moves out of their way. Any other descriptor may be replaced, and must not be used again.
pub(crate) fn renumber(fds: &[OwnedFd], numbers: &[RawFd], kept: &mut UnixStream) -> Result<()> {
    let free = numbers.iter().max().map_or(0, |highest| highest + 1);
    let lift = |fd: BorrowedFd| fcntl(fd, FcntlArg::F_DUPFD_CLOEXEC(free));
    // SAFETY: `fcntl` has just opened the descriptor, and it has no other owner.
    *kept = unsafe { UnixStream::from_raw_fd(lift(kept.as_fd())?) };
    let lifted: Vec<_> = fds.iter().map(|fd| lift(fd.as_fd())).collect::<Result<_>>()?;
    for (&fd, &number) in lifted.iter().zip(numbers) {
        // SAFETY: the process executes or exits before it uses a descriptor that this replaces.
        Errno::result(unsafe { libc::dup2(fd, number) })?;
    }
    Ok(())
}

pub fn open_descriptors() -> io::Result<Vec<RawFd>> {
    let entries = std::fs::read_dir("/proc/self/fd")?.flatten();
    Ok(entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect())
}

/// Sends descriptors, as a message of one byte.
pub fn send(socket: &UnixStream, fds: &[RawFd]) -> io::Result<()> {
    Ok(send_with(socket, &[0], fds)?)
}

pub fn send_with(socket: &UnixStream, data: &[u8], fds: &[RawFd]) -> Result<()> {
    let (data, rights) = ([IoSlice::new(data)], [ControlMessage::ScmRights(fds)]);
    sendmsg::<()>(socket.as_raw_fd(), &data, &rights, MsgFlags::MSG_NOSIGNAL, None).map(drop)
}

/// Receives what [`send`] sent.
pub(crate) fn receive(socket: &UnixStream) -> Result<Vec<OwnedFd>> {
    Ok(receive_with(socket, &mut [0])?.1)
}

/// Also returns how much of `data` it filled. Fails with `EPIPE` if the other end is gone.
pub fn receive_with(socket: &UnixStream, data: &mut [u8]) -> Result<(usize, Vec<OwnedFd>)> {
    let (mut data, mut space) = ([IoSliceMut::new(data)], nix::cmsg_space!([RawFd; MAX_RECEIVED]));
    let message =
        recvmsg::<()>(socket.as_raw_fd(), &mut data, Some(&mut space), MsgFlags::MSG_CMSG_CLOEXEC)?;
    if message.bytes == 0 {
        return Err(Errno::EPIPE);
    }
    let mut received = Vec::new();
    for control in message.cmsgs()? {
        if let ControlMessageOwned::ScmRights(fds) = control {
            // SAFETY: the kernel has just installed each descriptor, so it has no other owner.
            received.extend(fds.into_iter().map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }));
        }
    }
    Ok((message.bytes, received))
}
