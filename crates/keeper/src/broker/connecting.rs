//! Blocking connections that wait for their host's answer. One of the broker's threads watches them
//! all, so no number of slow hosts delays another call.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::socket::{getsockopt, sockopt};
use nix::sys::time::TimeValLike;
use nix::unistd::Pid;

use super::caller::Callers;
use crate::sys::ptrace::SystemCall;
use crate::sys::{lock, net};

/// The kernel does not tell a broker that its caller has a signal or has died, so it looks.
const CHECK_INTERVAL_MS: u8 = 50;

pub struct Connecting {
    ready: Epoll,
    /// By the id of their notification. While there are any, a thread is watching them.
    attempts: Mutex<HashMap<u64, Attempt>>,
}

pub struct Attempt {
    pub id: u64,
    pub thread: Pid,
    pub call: SystemCall,
    pub socket: OwnedFd,
    pub address: Vec<u8>,
    pub since: Instant,
}

impl Connecting {
    pub fn new() -> nix::Result<Self> {
        Ok(Self { ready: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?, attempts: Mutex::default() })
    }

    /// Has `end` called for each attempt, with `EINTR` if its caller has a signal. This returns at
    /// once if another thread is watching.
    pub fn watch(
        &self,
        attempt: Attempt,
        callers: &Callers,
        end: impl Fn(Attempt, nix::Result<()>),
    ) {
        let mut attempts = lock(&self.attempts);
        let event = EpollEvent::new(EpollFlags::EPOLLOUT, attempt.id);
        if let Err(errno) = self.ready.add(&attempt.socket, event) {
            return end(attempt, Err(errno));
        }
        attempts.insert(attempt.id, attempt);
        if attempts.len() > 1 {
            return;
        }
        let mut checked = Instant::now();
        while !attempts.is_empty() {
            drop(attempts);
            let mut events = [EpollEvent::empty(); 64];
            let count = self.ready.wait(&mut events, CHECK_INTERVAL_MS).unwrap_or(0);
            attempts = lock(&self.attempts);
            let mut due: Vec<_> = events[..count].iter().map(EpollEvent::data).collect();
            if checked.elapsed().as_millis() >= CHECK_INTERVAL_MS.into() {
                (due, checked) = (attempts.keys().copied().collect(), Instant::now());
            }
            for id in due {
                if let Some(result) = attempts[&id].result(callers)
                    && let Some(attempt) = attempts.remove(&id)
                {
                    let _ = self.ready.delete(&attempt.socket);
                    end(attempt, result);
                }
            }
        }
    }
}

impl Attempt {
    /// `None` while the call would still be waiting.
    fn result(&self, callers: &Callers) -> Option<nix::Result<()>> {
        let caller = callers.get(self.id, self.thread);
        let limit =
            getsockopt(&self.socket, sockopt::SendTimeout).map_or(0, |it| it.num_microseconds());
        if net::is_writable(&self.socket) {
            Some(net::connect_at_once(&self.socket, &self.address))
        } else if let Err(errno) = caller.check() {
            Some(Err(errno))
        } else if caller.is_signalled() {
            Some(Err(Errno::EINTR))
        } else if limit > 0 && self.since.elapsed() >= Duration::from_micros(limit as u64) {
            Some(Err(Errno::EINPROGRESS))
        } else {
            None
        }
    }
}
