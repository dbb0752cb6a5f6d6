//! Descriptors: inheriting one, closing the rest, and passing them on.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use nix::errno::Errno;
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};

/// The most descriptors that one message brings.
const MAX_RECEIVED: usize = 5;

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

pub fn open_descriptors() -> io::Result<Vec<RawFd>> {
    let entries = std::fs::read_dir("/proc/self/fd")?.flatten();
    Ok(entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect())
}

/// Sends descriptors, as a message of one byte.
pub fn send(socket: &UnixStream, fds: &[RawFd]) -> io::Result<()> {
    Ok(send_with(socket, &[0], fds)?)
}

pub fn send_with(socket: &UnixStream, data: &[u8], fds: &[RawFd]) -> nix::Result<()> {
    let (data, rights) = ([IoSlice::new(data)], [ControlMessage::ScmRights(fds)]);
    sendmsg::<()>(socket.as_raw_fd(), &data, &rights, MsgFlags::MSG_NOSIGNAL, None).map(drop)
}

/// Receives what [`send`] sent.
pub(crate) fn receive(socket: &UnixStream) -> nix::Result<Vec<OwnedFd>> {
    Ok(receive_with(socket, &mut [0])?.1)
}

/// Also returns how much of `data` it filled. Fails with `EPIPE` if the other end is gone.
pub fn receive_with(socket: &UnixStream, data: &mut [u8]) -> nix::Result<(usize, Vec<OwnedFd>)> {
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
