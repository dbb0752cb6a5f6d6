//! The keeper: one process a run, between the supervisor and the agent.
//! It is the subreaper of the agent's tree, and ends that tree whatever becomes of the supervisor.

mod launch;
mod watch;

use std::collections::BTreeSet;
use std::ffi::CStr;
use std::io;
use std::os::unix::net::UnixStream;

use nix::unistd::Pid;

use crate::protocol::{self, Report};
use crate::sys::process;
use crate::tree;

/// The keeper's name in process lists. It lacks "stockade" on purpose, so that killing stockade by
/// name leaves the keeper to clean up.
const NAME: &CStr = c"agent-keeper";

/// Starts a keeper, and returns its pid and the socket on which it waits for its assignment.
/// It exits if that socket closes first.
///
/// Call this before the process has read its arguments or its environment. The keeper erases the
/// kernel's copy of both, and so holds no secret that the agent is not given.
pub fn fork() -> io::Result<(Pid, UnixStream)> {
    process::fork_clean(NAME, |supervisor| keep(&supervisor))
}

fn keep(supervisor: &UnixStream) {
    let last_report = match launch::launch(supervisor).map(watch::watch) {
        Ok(outcome) => Report::Ended(outcome),
        Err(failure) => {
            tree::kill_all(&BTreeSet::new(), |_, _| ());
            Report::Failed(failure)
        }
    };
    // If the supervisor is gone, the journal has the outcome.
    let _ = protocol::send(supervisor, &last_report);
    if matches!(last_report, Report::Ended(_)) {
        watch::wake_supervisor();
    }
}
