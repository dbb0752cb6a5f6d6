//! The keeper's first thread while the agent runs: it reaps, follows orders, keeps the deadlines,
//! and in the end kills whatever is left. With nothing due, it does not wake.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::{Signal, kill};
use nix::sys::time::TimeValLike;
use nix::sys::wait::WaitPidFlag;
use nix::unistd::{self, Pid};

use super::launch::Launched;
use crate::protocol::{self, Cause, ExitStatus, GRACE, Order, Outcome, Report};
use crate::sys::process::{self, Status};
use crate::{sys, tree};

/// How long the processes that outlive the agent get. They hold the caller's pipes meanwhile.
const LEFTOVER_GRACE: Duration = Duration::from_millis(250);
/// A tree that is past a limit would use any grace to grow.
const NOW: Duration = Duration::ZERO;
/// A storm of exits or signals must not keep the keeper from its deadlines.
const MAX_REAPED_AT_ONCE: usize = 1024;

struct Watch<'a> {
    run: Launched<'a>,
    exit: Option<ExitStatus>,
    /// The signal that has stopped the agent, until it is seen to run again.
    stopped_by: Option<i32>,
    /// When the broker's blocked calls are next to be looked at, if it has any.
    check_blocked_at: Option<Instant>,
    ending: Option<Ending>,
    /// A process has ended since the children were last listed, and may have left orphans.
    may_have_new_children: bool,
    signalled: BTreeSet<Pid>,
}

/// The tree has been asked to exit.
#[derive(Clone, Copy)]
struct Ending {
    /// `None` if the agent exited by itself.
    cause: Option<Cause>,
    kill_at: Instant,
}

/// Returns when no process of the run is left.
pub fn watch(run: Launched) -> Outcome {
    let mut watch = Watch {
        run,
        exit: None,
        stopped_by: None,
        check_blocked_at: None,
        ending: None,
        may_have_new_children: true,
        signalled: BTreeSet::new(),
    };
    let cause = match watch.until_over() {
        Ok(()) => watch.ending.and_then(|ending| ending.cause),
        Err(_) => Some(Cause::SupervisorLost),
    };
    watch.finish(cause)
}

/// A supervisor that is suspended has a receipt to write.
pub fn wake_supervisor() {
    let _ = kill(unistd::getppid(), Signal::SIGCONT);
}

/// Waits until a source is readable or `deadline` has passed, and says which are.
fn readable<const N: usize>(
    sources: [BorrowedFd; N],
    deadline: Option<Instant>,
) -> nix::Result<[bool; N]> {
    let timeout = deadline.map_or(PollTimeout::NONE, |deadline| {
        let left = deadline.saturating_duration_since(Instant::now());
        PollTimeout::try_from(left.as_micros().div_ceil(1000)).unwrap_or(PollTimeout::MAX)
    });
    let mut fds = sources.map(|fd| PollFd::new(fd, PollFlags::POLLIN));
    sys::retry(|| poll(&mut fds, timeout))?;
    Ok(fds.map(|fd| fd.any().unwrap_or(true)))
}

impl Watch<'_> {
    /// An error means that the supervisor is gone.
    fn until_over(&mut self) -> io::Result<()> {
        self.report(&Report::Started)?;
        loop {
            if self.run.journal.is_full() {
                self.end(Some(Cause::JournalFull), GRACE);
            } else if self.exit.is_some() {
                self.end(None, LEFTOVER_GRACE);
            } else if self.run.timeout_at.is_some_and(|at| at <= Instant::now()) {
                self.end(Some(Cause::Timeout), GRACE);
            }
            if let Some(ending) = self.ending {
                if !tree::has_children() || ending.kill_at <= Instant::now() {
                    return Ok(());
                }
                self.ask_to_exit(ending.cause);
            }
            self.handle_next_event()?;
        }
    }

    fn handle_next_event(&mut self) -> io::Result<()> {
        let has_buffered_order = !self.run.supervisor.buffer().is_empty();
        let deadlines = [
            self.ending.map(|ending| ending.kill_at).or(self.run.timeout_at),
            self.check_blocked_at,
            has_buffered_order.then(Instant::now),
        ];
        let Launched { supervisor, signals, stop_fifo, broker, .. } = &self.run;
        // With no broker, any other source will do in the place of its own.
        let answers = broker.as_ref().map_or(signals.as_fd(), |broker| broker.answers());
        let sources = [supervisor.get_ref().as_fd(), signals.as_fd(), stop_fifo.as_fd(), answers];
        let [has_order, has_signal, has_stop, has_answer] =
            readable(sources, deadlines.into_iter().flatten().min())?;

        if has_order || has_buffered_order {
            self.on_order()?;
        }
        if has_signal {
            self.on_signal()?;
        }
        if has_stop && self.run.stop_fifo.read(&mut [0; 64]).is_ok() {
            self.end(Some(Cause::Stop), GRACE);
        }
        if let Some(broker) = &self.run.broker {
            broker.tracer.serve_requests();
            if self.check_blocked_at.is_none_or(|at| at <= Instant::now()) {
                self.check_blocked_at = broker.check_blocked_calls();
            } else if has_answer {
                broker.end_attempts(false);
            }
        }
        Ok(())
    }

    fn on_order(&mut self) -> io::Result<()> {
        match protocol::receive(&mut self.run.supervisor)? {
            Order::End(cause @ (Cause::Memory | Cause::Processes)) => self.end(Some(cause), NOW),
            Order::End(cause) => self.end(Some(cause), GRACE),
            Order::Signal(number) => self.signal_agent(Signal::try_from(number).ok()),
            Order::Widen(terms) => {
                if let Some(broker) = &self.run.broker {
                    broker.widen(*terms);
                }
                self.report(&Report::Widened)?;
            }
            Order::TellRefusals => {
                let refusals = self.run.broker.as_ref().map(|broker| broker.take_refusals());
                self.report(&Report::Refused(refusals.unwrap_or_default()))?;
            }
            Order::ConfirmStop => {
                if let Some(signal) = self.stop_in_force()? {
                    self.report(&Report::StillStopped(signal))?;
                }
            }
            Order::Continue => {
                if self.stop_in_force()?.is_some() {
                    self.signal_agent(Some(Signal::SIGCONT));
                }
            }
        }
        Ok(())
    }

    fn on_signal(&mut self) -> io::Result<()> {
        if let Some(info) = self.run.signals.read_signal()?
            && info.ssi_signo != libc::SIGCHLD as u32
        {
            self.end(Some(Cause::Signal(info.ssi_signo as i32)), GRACE);
        }
        self.reap()
    }

    fn signal_agent(&self, signal: Option<Signal>) {
        // Once the agent has been reaped, its pid may be another's.
        if self.exit.is_none() {
            let _ = kill(self.run.agent, signal);
        }
    }

    /// The signal that keeps the agent stopped at this moment, if one does.
    fn stop_in_force(&mut self) -> io::Result<Option<i32>> {
        let state = tree::state_of(self.run.agent);
        // A traced process looks the same while it waits for the keeper. Reaping tells the two apart.
        self.reap()?;
        let looks_stopped = matches!(state, Some(tree::STOPPED | tree::TRAPPED));
        Ok(if looks_stopped { self.stopped_by } else { None })
    }

    fn reap(&mut self) -> io::Result<()> {
        for _ in 0..MAX_REAPED_AT_ONCE {
            let changed = process::wait(None, WaitPidFlag::WNOHANG | WaitPidFlag::WSTOPPED);
            let Ok(Some((pid, status))) = changed else { return Ok(()) };
            self.on_change(pid, status)?;
        }
        tree::wake_reaper();
        Ok(())
    }

    fn on_change(&mut self, pid: Pid, status: Status) -> io::Result<()> {
        let tracer = self.run.broker.as_ref().map(|broker| &broker.tracer);
        let stopped_by = match status {
            Status::Stopped(signal) => Some(signal),
            Status::Trapped { signal, event } => {
                tracer.is_some_and(|tracer| tracer.on_trap(pid, signal, event)).then_some(signal)
            }
            Status::Exited(_) | Status::Killed(_) => {
                if let Some(tracer) = tracer {
                    tracer.on_end(pid);
                }
                self.may_have_new_children = true;
                None
            }
        };
        if pid == self.run.agent && self.exit.is_none() {
            self.exit = exit_status(status);
            self.stopped_by = stopped_by;
            if stopped_by.is_some() && self.ending.is_none() {
                self.report(&Report::Stopped)?;
            }
        }
        Ok(())
    }

    fn report(&self, report: &Report) -> io::Result<()> {
        protocol::send(*self.run.supervisor.get_ref(), report)
    }

    /// Starts ending the tree. The first cause stands.
    fn end(&mut self, cause: Option<Cause>, grace: Duration) {
        self.ending.get_or_insert(Ending { cause, kill_at: Instant::now() + grace });
    }

    fn ask_to_exit(&mut self, cause: Option<Cause>) {
        if !std::mem::take(&mut self.may_have_new_children) {
            return;
        }
        for pid in tree::children() {
            if !self.signalled.insert(pid) {
                continue;
            }
            let signal = match cause {
                Some(Cause::Signal(number)) if pid == self.run.agent => {
                    Signal::try_from(number).ok()
                }
                _ => Some(Signal::SIGTERM),
            };
            // A stopped process acts on nothing until it is continued.
            let _ = kill(pid, signal).and(kill(pid, Signal::SIGCONT));
        }
    }

    fn finish(mut self, mut cause: Option<Cause>) -> Outcome {
        let agent = self.run.agent;
        tree::kill_all(&BTreeSet::new(), |pid, status| {
            self.signalled.insert(pid);
            if pid == agent && self.exit.is_none() {
                self.exit = exit_status(status);
            }
        });
        self.signalled.remove(&agent);
        // A dying supervisor's gateway can close, and so fail the agent, before its socket here does.
        let supervisor = self.run.supervisor_pid;
        if cause.is_none()
            && self.exit.is_some_and(|exit| exit.code != Some(0))
            && (unistd::getppid() != supervisor || tree::is_exiting(supervisor))
        {
            cause = Some(Cause::SupervisorLost);
        }
        let used = getrusage(UsageWho::RUSAGE_CHILDREN).ok();
        let outcome = Outcome {
            exit: self.exit.unwrap_or_default(),
            cause,
            processes_ended: Some(self.signalled.len() as u64),
            cpu_us: used.map(|it| (it.user_time() + it.system_time()).num_microseconds()),
            max_rss_kib: used.map(|it| it.max_rss()),
            at: protocol::now(),
        };
        if let Some(broker) = &self.run.broker {
            broker.stop();
        }
        self.run.journal.close(&outcome);
        outcome
    }
}

fn exit_status(status: Status) -> Option<ExitStatus> {
    match status {
        Status::Exited(code) => Some(ExitStatus { code: Some(code), signal: None }),
        Status::Killed(signal) => Some(ExitStatus { code: None, signal: Some(signal) }),
        Status::Stopped(_) | Status::Trapped { .. } => None,
    }
}
