//! Signals the run's part of a process group, and makes the run's System V objects.

use nix::errno::Errno;
use nix::unistd::Pid;

use super::{Actor, DONE, Progress};
use crate::broker::action::Reply;
use crate::sys::ipc::Request;
use crate::sys::{lock, signals};

const MAX_IPC_OBJECTS: usize = 65_536;

pub fn signal(to: &[Pid], signal: i32) -> nix::Result<Progress> {
    for &pid in to {
        // A process that has ended meanwhile is no failure.
        if signals::send_by_number(pid, signal) == Err(Errno::EINVAL) {
            return Err(Errno::EINVAL);
        }
    }
    Ok(DONE)
}

/// The broker makes each new object itself, which is how it knows that the object is the run's.
/// Anyone may learn an id. Only using one is checked.
pub fn get_ipc(actor: &Actor, request: Request) -> nix::Result<Progress> {
    let found = |id| Ok(Progress::Done(Reply::Return(id)));
    if request.key != libc::IPC_PRIVATE && request.flags & libc::IPC_CREAT == 0 {
        return found(request.get()?.id);
    }
    let mut own = lock(&actor.inventory.ipc);
    if own.len() >= MAX_IPC_OBJECTS {
        own.retain(|object| object.exists());
    }
    match (Request { flags: request.flags | libc::IPC_EXCL, ..request }).get() {
        Ok(made) => {
            own.insert(made);
            found(made.id)
        }
        Err(Errno::EEXIST) if request.flags & libc::IPC_EXCL == 0 => {
            match (Request { flags: request.flags & !libc::IPC_CREAT, ..request }).get() {
                Err(Errno::ENOENT) => Ok(Progress::Again),
                existing => found(existing?.id),
            }
        }
        Err(errno) => Err(errno),
    }
}
