//! Descriptors: inheriting them, closing the rest, and passing them on.

use std::fs;
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use nix::errno::Errno;
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};

/// The one descriptor beyond the standard three that a helper process is started with.
pub const INHERITED: RawFd = 3;

/// The path that reopens whatever `fd` refers to.
pub fn proc_path(fd: &impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd()).into()
}

/// Takes [`INHERITED`] and closes every descriptor after it.
/// Call it once, before the process opens anything.
pub fn take_inherited() -> io::Result<OwnedFd> {
    // SAFETY: nothing in this process owns a descriptor above 2 yet.
    if unsafe { libc::syscall(libc::SYS_close_range, INHERITED + 1, u32::MAX, 0) } != 0 {
        for fd in open_descriptors()?.into_iter().filter(|&fd| fd > INHERITED) {
            // SAFETY: as above. The listing's own descriptor is closed already and gives EBADF.
            unsafe { libc::close(fd) };
        }
    }
    // SAFETY: F_SETFD touches no memory, and fails if the descriptor is not open.
    Errno::result(unsafe { libc::fcntl(INHERITED, libc::F_SETFD, libc::FD_CLOEXEC) })?;
    // SAFETY: the descriptor is open and has no other owner.
    Ok(unsafe { OwnedFd::from_raw_fd(INHERITED) })
}

pub fn open_descriptors() -> io::Result<Vec<RawFd>> {
    let entries = fs::read_dir("/proc/self/fd")?.flatten();
    Ok(entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect())
}

pub fn send(socket: &UnixStream, fds: &[RawFd]) -> io::Result<()> {
    let (data, rights) = ([IoSlice::new(&[0])], [ControlMessage::ScmRights(fds)]);
    sendmsg::<()>(socket.as_raw_fd(), &data, &rights, MsgFlags::MSG_NOSIGNAL, None)?;
    Ok(())
}

/// Receives the descriptor that [`send`] sent. Other data is returned as its first byte.
pub fn receive(socket: &UnixStream) -> io::Result<Result<OwnedFd, Vec<u8>>> {
    let (mut byte, mut space) = ([0], nix::cmsg_space!(RawFd));
    let mut data = [IoSliceMut::new(&mut byte)];
    let message =
        recvmsg::<()>(socket.as_raw_fd(), &mut data, Some(&mut space), MsgFlags::MSG_CMSG_CLOEXEC)?;
    let length = message.bytes;
    let fd = message.cmsgs()?.find_map(|control| match control {
        ControlMessageOwned::ScmRights(fds) => fds.first().copied(),
        _ => None,
    });
    // SAFETY: the kernel has just installed the descriptor, so it has no other owner.
    Ok(fd.map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }).ok_or_else(|| byte[..length].to_vec()))
}
