//! Thin wrappers over system calls.
//! This is the only module that may use `unsafe`.

pub mod dir;
pub mod fd;
pub mod files;
pub(crate) mod held;
pub(crate) mod ipc;
pub mod net;
pub(crate) mod notify;
pub mod process;
pub mod ptrace;
pub mod security;
pub mod shield;
pub mod signals;

use std::sync::{Mutex, MutexGuard, PoisonError};

use nix::errno::Errno;

/// A thread's panic leaves these locks usable, so that one fault does not spread.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Repeats a call that a signal interrupted.
pub fn retry<T>(mut call: impl FnMut() -> nix::Result<T>) -> nix::Result<T> {
    loop {
        match call() {
            Err(Errno::EINTR) => {}
            other => return other,
        }
    }
}

pub fn errno_of(error: std::io::Error) -> Errno {
    error.raw_os_error().map_or(Errno::EIO, Errno::from_raw)
}
