//! Blocking connections that wait for their host's answer. They hold none of the broker's threads:
//! the keeper's first thread answers them, so no number of slow hosts delays another call.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::epoll::{EpollEvent, EpollFlags};
use nix::sys::socket::{getsockopt, sockopt};
use nix::sys::time::TimeValLike;
use nix::unistd::Pid;

use super::Broker;
use super::blocking::{CHECK_INTERVAL, must_yield};
use crate::sys::ptrace::{ERESTARTSYS, SystemCall};
use crate::sys::{lock, net};
use crate::tracer::BlockedCall;
use crate::tree;

pub struct Attempt {
    pub id: u64,
    pub thread: Pid,
    pub call: SystemCall,
    pub socket: OwnedFd,
    pub since: Instant,
}

impl Broker {
    pub(super) fn wait_for_host(&self, attempt: Attempt) {
        let mut attempts = lock(&self.attempts);
        match self.answers.add(&attempt.socket, EpollEvent::new(EpollFlags::EPOLLOUT, 0)) {
            Ok(()) => attempts.push(attempt),
            Err(errno) => self.callers.listener.fail(attempt.id, errno as i32),
        }
        tree::wake_reaper();
    }

    /// This is readable when a host has answered.
    pub fn answers(&self) -> BorrowedFd<'_> {
        self.answers.0.as_fd()
    }

    /// Ends the attempts that are over. Returns when to look again, if any is left.
    pub fn end_attempts(&self, looks_at_callers: bool) -> Option<Instant> {
        let (mut attempts, listener) = (lock(&self.attempts), &self.callers.listener);
        for attempt in std::mem::take(&mut *attempts) {
            let Some(errno) = self.outcome(&attempt, looks_at_callers) else {
                attempts.push(attempt);
                continue;
            };
            let Attempt { id, thread, call, socket, .. } = attempt;
            let _ = self.answers.delete(&socket);
            if errno == ERESTARTSYS {
                lock(&self.inventory.tcp).keep(socket);
                self.tracer.note_blocked(thread, BlockedCall { call, socket: None });
            }
            if errno == 0 { listener.succeed(id, 0) } else { listener.fail(id, errno) }
        }
        (!attempts.is_empty()).then(|| Instant::now() + CHECK_INTERVAL)
    }

    /// The call's errno, or 0 for success. `None` while it would still be waiting.
    fn outcome(&self, attempt: &Attempt, looks_at_caller: bool) -> Option<i32> {
        let Attempt { id, thread, socket, since, .. } = attempt;
        let limit = getsockopt(socket, sockopt::SendTimeout).map_or(0, |it| it.num_microseconds());
        if poll(&mut [PollFd::new(socket.as_fd(), PollFlags::POLLOUT)], PollTimeout::ZERO) == Ok(1)
        {
            Some(conclude(socket))
        } else if looks_at_caller && must_yield(&self.callers.get(*id, *thread), &self.tracer) {
            Some(ERESTARTSYS)
        } else if limit > 0 && since.elapsed() >= Duration::from_micros(limit as u64) {
            Some(libc::EINPROGRESS)
        } else {
            None
        }
    }
}

/// The errno of an attempt that is over. The kernel takes the socket to be connecting until it sees
/// another `connect`, and would give the caller's next one this attempt's result.
fn conclude(socket: &OwnedFd) -> i32 {
    let errno = getsockopt(socket, sockopt::SocketError).unwrap_or(libc::EIO);
    // The second disconnects. Neither can start a connection, since no address follows it.
    let family = if errno == 0 { libc::AF_INET } else { libc::AF_UNSPEC };
    let _ = net::connect_at_once(socket, &(family as libc::sa_family_t).to_ne_bytes());
    errno
}
