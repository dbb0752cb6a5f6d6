//! Pauses a run that has no terminal to do it, as a batch's job. Only the agent's processes stop:
//! the supervisor and the keeper go on, so that the run can still be ended or time out.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use stockade_keeper::sys::lock;

use super::activity::descendants;

#[derive(Clone)]
pub struct Pause {
    keeper: Pid,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    is_paused: bool,
    ended_at: Option<Instant>,
}

impl Pause {
    pub(super) fn new(keeper: Pid) -> Self {
        Self { keeper, state: Arc::default() }
    }

    pub fn begin(&self) {
        lock(&self.state).is_paused = true;
        let mut stopped = BTreeSet::new();
        // A process may have forked between the listing and its signal.
        loop {
            let known = stopped.len();
            // Parents come first, or a shell would see its command stop and go on to the next.
            for pid in descendants(self.keeper) {
                if stopped.insert(pid) {
                    let _ = kill(pid, Signal::SIGSTOP);
                }
            }
            if stopped.len() == known {
                return;
            }
        }
    }

    /// Does nothing to a run that is not paused.
    pub fn end(&self) {
        let mut state = lock(&self.state);
        if state.is_paused {
            for pid in descendants(self.keeper).into_iter().rev() {
                let _ = kill(pid, Signal::SIGCONT);
            }
            *state = State { is_paused: false, ended_at: Some(Instant::now()) };
        }
    }

    /// The latest moment at which the run was paused.
    pub(super) fn latest(&self) -> Option<Instant> {
        let state = lock(&self.state);
        if state.is_paused { Some(Instant::now()) } else { state.ended_at }
    }
}
