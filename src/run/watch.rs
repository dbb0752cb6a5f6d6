//! The supervisor while the agent runs: it relays signals, follows stops, and keeps the
//! deadlines that depend on evidence. With nothing due, it does not wake.

use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use super::desk::Desk;
use super::ending::Observed;
use super::link::Link;
use super::pause::Pause;
use super::resources::Monitor;
use super::signals::{Received, Signals};
use super::stdin::{self, Progress};
use super::terminal::Terminal;
use super::{Job, activity};
use crate::gateway::meter::Meter;
use crate::harness::invocation::Mode;
use crate::transcript::live::Live;
use stockade_keeper::protocol::{Cause, GRACE, Order, Outcome, Report};

/// How long a CLI may wait for the first byte of its standard input, unless there is a timeout.
const STDIN_TIMEOUT: Duration = Duration::from_secs(20);
const SAMPLES_PER_IDLE_TIMEOUT: u32 = 8;

pub struct Watch<'a> {
    live: Option<&'a Live>,
    meter: Option<&'a Meter>,
    stdin: Option<&'a Progress>,
    terminal: Option<&'a Terminal>,
    pause: &'a Pause,
    has_resource_limits: bool,
    started: Instant,
    timeout: Option<Duration>,
    idle_timeout: Option<Duration>,
    /// How long the CLI has to start its native session.
    session_deadline: Option<Duration>,
    active_at: Instant,
    bytes_written: u64,
    interrupted_at: Option<Instant>,
    ending: Option<(Cause, Instant)>,
}

impl<'a> Watch<'a> {
    pub fn new(
        job: &Job,
        live: Option<&'a Live>,
        meter: Option<&'a Meter>,
        stdin: Option<&'a std::sync::Arc<Progress>>,
        terminal: Option<&'a Terminal>,
        pause: &'a Pause,
    ) -> Self {
        let deadline = match job.harness() {
            Some(harness) if job.mode == Some(Mode::Headless) => harness.identity.deadline_ms,
            _ => None,
        };
        let deadline = deadline.and_then(|milliseconds| u64::try_from(milliseconds).ok());
        Self {
            live,
            meter,
            stdin: stdin.map(|progress| &**progress),
            terminal,
            pause,
            has_resource_limits: job.plan.limits.bounds_resources(),
            started: Instant::now(),
            timeout: job.plan.launch.timeout_ms.map(Duration::from_millis),
            idle_timeout: job.plan.idle_timeout_ms.map(Duration::from_millis),
            session_deadline: deadline.map(Duration::from_millis),
            active_at: Instant::now(),
            bytes_written: 0,
            interrupted_at: None,
            ending: None,
        }
    }

    /// `early` came before the agent could get them from the terminal.
    pub async fn until_ended(
        mut self,
        link: &mut Link,
        mut desk: Desk<'_>,
        signals: &Signals,
        monitor: &mut Monitor,
        early: Vec<Received>,
    ) -> Observed {
        for received in early {
            self.on_signal(Received { from_terminal: false, ..received }, link).await;
        }
        monitor.start();
        let outcome = loop {
            if let Some(cause) = monitor.cause() {
                self.end(cause, link).await;
            }
            let wake_at = self.check(link).await;
            let alarm =
                async { tokio::time::sleep_until(wake_at.unwrap_or(self.started).into()).await };
            let meter = self.meter;
            let passed = async {
                meter?.alarm.notified().await;
                Some(())
            };
            tokio::select! {
                biased;
                received = signals.next() => self.on_signal(received, link).await,
                report = link.receive() => match report {
                    Some(Report::Ended(outcome)) => break outcome,
                    // This is stale if the whole group was stopped, and has been continued since.
                    Some(Report::Stopped) => link.send(&Order::ConfirmStop).await,
                    Some(Report::StillStopped(signal)) => self.on_stop(signal, link, &desk).await,
                    Some(Report::Widened) => desk.on_widened(),
                    Some(Report::Refused(refusals)) => desk.on_refusals(refusals),
                    _ => break link.take_over(),
                },
                Some(()) = passed => {}
                request = desk.next(), if self.ending.is_none() => desk.serve(request, link).await,
                () = monitor.passed() => {}
                () = alarm, if wake_at.is_some() => {
                    if let Some((cause, _)) = self.ending {
                        // The keeper is overdue: it was stopped, or is stuck.
                        break Outcome { cause: Some(cause), ..link.take_over() };
                    }
                }
            }
        };
        // A signal to the whole group can end the agent before the keeper hears of it.
        let cancelled =
            self.ending.map(|(cause, _)| cause).filter(|cause| matches!(cause, Cause::Signal(_)));
        let silent =
            self.stdin.map_or_else(stdin::is_silent, |stdin| stdin.closed_at.get().is_none());
        Observed {
            outcome: Outcome { cause: outcome.cause.or(cancelled), ..outcome },
            interrupted: self.interrupted_at.map(|at| at.elapsed()),
            awaited_stdin: silent && self.live.is_none_or(|live| live.last_growth().is_none()),
            measured: monitor.finish(),
        }
    }

    async fn end(&mut self, cause: Cause, link: &mut Link) {
        if self.ending.is_none() {
            tracing::info!(?cause, "ending the run");
            self.ending = Some((cause, Instant::now()));
            link.send(&Order::End(cause)).await;
        }
    }

    async fn on_signal(&mut self, Received { signal, from_terminal }: Received, link: &mut Link) {
        match signal {
            // The agent has it too, and may well carry on, as a REPL does.
            Signal::SIGINT | Signal::SIGQUIT if from_terminal => {
                self.interrupted_at = Some(Instant::now())
            }
            Signal::SIGHUP | Signal::SIGINT | Signal::SIGQUIT | Signal::SIGTERM => {
                self.end(Cause::Signal(signal as i32), link).await;
            }
            Signal::SIGUSR1 | Signal::SIGUSR2 | Signal::SIGTSTP if !from_terminal => {
                link.send(&Order::Signal(signal as i32)).await;
            }
            _ => {}
        }
    }

    async fn on_stop(&mut self, signal: i32, link: &mut Link, desk: &Desk<'_>) {
        let (Some(terminal), Ok(signal)) = (self.terminal, Signal::try_from(signal)) else {
            return;
        };
        if self.ending.is_none() {
            // The sampler stops with this process, and a detached child would not.
            if self.has_resource_limits {
                self.pause.begin();
            }
            desk.while_away(|| terminal.suspend(signal));
            self.pause.end();
            self.active_at = Instant::now();
            link.send(&Order::Continue).await;
        }
    }

    fn stdin_is_silent(&self) -> bool {
        self.stdin.is_some_and(|stdin| {
            stdin.first_byte.get().is_none() && stdin.closed_at.get().is_none()
        })
    }

    /// Ends the run if a deadline has passed, and returns when to look again.
    async fn check(&mut self, link: &mut Link) -> Option<Instant> {
        let now = Instant::now();
        let idle = self.idle_deadline(link);
        let deadlines = [
            // The keeper keeps this one; here it only bounds the wait for the keeper.
            (self.timeout.map(|timeout| self.started + timeout), Cause::Timeout),
            (idle, Cause::IdleTimeout),
            (self.meter.and_then(Meter::deadline), Cause::Budget),
            (self.session_deadline(now), Cause::NoSession),
        ];
        if let Some((_, cause)) = deadlines.iter().find(|(at, _)| at.is_some_and(|at| at <= now)) {
            self.end(*cause, link).await;
        }
        if let Some((_, since)) = self.ending {
            return Some(since + 3 * GRACE);
        }
        // Without a transcript nothing announces activity, so it has to be sampled.
        let sample = match (self.idle_timeout, self.live) {
            (Some(idle), None) => Some(now + idle / SAMPLES_PER_IDLE_TIMEOUT),
            _ => None,
        };
        deadlines.into_iter().filter_map(|(at, _)| at).chain(sample).min()
    }

    /// A CLI is active while its store grows; any other command, while it writes anything.
    fn idle_deadline(&mut self, link: &Link) -> Option<Instant> {
        let idle = self.idle_timeout?;
        if let Some(live) = self.live {
            self.active_at = self.active_at.max(live.last_growth().unwrap_or(self.started));
        } else {
            let written = activity::bytes_written(link.keeper);
            if std::mem::replace(&mut self.bytes_written, written) != written {
                self.active_at = Instant::now();
            }
        }
        Some(self.not_before_pause(self.active_at) + idle)
    }

    fn session_deadline(&self, now: Instant) -> Option<Instant> {
        let deadline = self.session_deadline?;
        if self.live?.last_growth().is_some() {
            return None;
        }
        if self.stdin_is_silent() && self.timeout.is_none() {
            return Some(self.started + STDIN_TIMEOUT);
        }
        // The clock starts when the CLI has all of its input.
        let start =
            self.stdin.map_or(self.started, |stdin| stdin.closed_at.get().copied().unwrap_or(now));
        Some(self.not_before_pause(start) + deadline)
    }

    /// An agent that was paused could not show any life, so its clocks start again afterwards.
    fn not_before_pause(&self, start: Instant) -> Instant {
        self.pause.latest().map_or(start, |paused| paused.max(start))
    }
}
