//! How a run ended, and stockade's exit code. What stockade did itself comes first, then the
//! agent's death, then the CLI's own record; an exit code of 0 alone proves nothing.

use std::time::Duration;

use nix::sys::signal::Signal;

use super::resources::{self, Measured};
use crate::error::{Code, Error};
use crate::gateway::meter::Reconciled;
use crate::harness::invocation::Mode;
use crate::receipt::resources::Resources;
use crate::receipt::{Ending, EndingKind as Kind, Exit, ProblemCode, Receipt, Status};
use crate::transcript::summary::Summary;
use stockade_keeper::protocol::{Cause, ExitStatus, GRACE, Outcome};

const WAITING: &str = "waiting on stdin, which is still open";

/// What the supervisor saw of a run.
pub struct Observed {
    pub outcome: Outcome,
    /// How long before the end Ctrl-C was last typed.
    pub interrupted: Option<Duration>,
    /// The agent had recorded nothing, and its standard input was open and empty.
    pub awaited_stdin: bool,
    pub measured: Measured,
}

const EXIT_STRICT: i32 = 123;
const EXIT_LIMIT: i32 = 124;
const EXIT_OWN_FAILURE: i32 = 125;
/// As in a shell, a death by a signal gives this plus the signal's number.
const EXIT_SIGNAL: i32 = 128;

pub fn decide(
    summary: &Summary,
    observed: &Observed,
    metered: &Reconciled,
    used: &Resources,
    mode: Option<Mode>,
) -> (Ending, Option<Error>) {
    let overdue = |limit: &str| match observed.awaited_stdin {
        true => Kind::Timeout.because(format!("the {limit} passed; the agent may be {WAITING}")),
        false => Kind::Timeout.because(format!("the {limit} passed")),
    };
    let ending = match observed.outcome.cause {
        // The kernel may have killed the tree before the keeper was told to.
        None if used.exceeded.is_some() => Kind::Budget.because(resources::breach(used)),
        Some(Cause::Memory | Cause::Processes) => Kind::Budget.because(resources::breach(used)),
        None if metered.breach.is_none() => with_failure(own_ending(summary, observed), metered),
        None | Some(Cause::Budget) => {
            Kind::Budget.because(metered.breach.as_deref().unwrap_or("a limit was passed"))
        }
        Some(Cause::Timeout) => overdue("timeout"),
        Some(Cause::IdleTimeout) => overdue("idle timeout"),
        Some(Cause::Signal(signal)) => match finished_turn(summary) {
            // An SDK ends the process as soon as it has read the turn's last event.
            Some(own) if signal == libc::SIGTERM && mode == Some(Mode::Headless) => metered
                .breach
                .as_ref()
                .map_or(with_failure(own, metered), |it| Kind::Budget.because(it)),
            _ => Kind::Interrupted.because(format!("stockade got {}", name(signal))),
        },
        Some(Cause::Stop) => Kind::Interrupted.because("ended by `stockade stop`"),
        Some(Cause::SupervisorLost) => Kind::Killed.because("stockade was killed"),
        Some(Cause::KeeperLost) => Kind::Killed.because("the run's keeper was killed"),
        Some(Cause::JournalFull) => {
            let what = "the journal reached its limit, so no further file could be changed";
            let remedy = "`diff` and `undo` still work. To go on, resume the session. To allow one \
                          run more changes, raise --journal-limit.";
            return (Kind::Failed.because(what), Some(Code::LimitExceeded.error(what, remedy)));
        }
        Some(Cause::NoSession) => {
            let (what, remedy) = match observed.awaited_stdin {
                true => (
                    format!("the CLI is {WAITING}"),
                    "Add `< /dev/null`. If the input is just slow, set --timeout to wait that long for it.",
                ),
                false => (
                    "the CLI recorded no session before its deadline".into(),
                    "Check its output above.",
                ),
            };
            return (
                Kind::Failed.because(&what),
                Some(Code::NativeSessionIdUnobserved.error(what, remedy)),
            );
        }
    };
    (ending, None)
}

/// How the last turn ended by itself, unless the signal cut something short, such as a sub-agent.
fn finished_turn(summary: &Summary) -> Option<Ending> {
    let ending = summary.turn.as_ref()?.ending.clone()?;
    let mut problems = summary.figures.evidence.iter().flat_map(|evidence| &evidence.problems);
    let is_cut_short = ending.kind == Kind::Completed
        && problems.any(|it| {
            matches!(it.code, ProblemCode::TurnUnfinished | ProblemCode::ResponseUnfinished)
        });
    (ending.kind != Kind::Interrupted && !is_cut_short).then_some(ending)
}

/// The gateway knows of an error that the CLI left out of its record, or recorded without its status.
fn with_failure(ending: Ending, metered: &Reconciled) -> Ending {
    match (&metered.last_failure, ending.kind) {
        (Some(failure), Kind::ProviderError) => {
            Ending { http_status: ending.http_status.or(failure.http_status), ..ending }
        }
        (Some(failure), Kind::Failed | Kind::Unknown) => Ending {
            http_status: failure.http_status,
            ..Kind::ProviderError.because(&failure.message)
        },
        _ => ending,
    }
}

fn own_ending(summary: &Summary, observed: &Observed) -> Ending {
    let recorded = summary.turn.as_ref().and_then(|turn| turn.ending.clone());
    let has_harness = summary.figures.evidence.is_some();
    let by_signal = |signal| match signal {
        libc::SIGINT => Kind::Interrupted.because("the agent got SIGINT"),
        _ => Kind::Killed.because(format!("the agent got {}", name(signal))),
    };
    match (observed.outcome.exit, recorded) {
        (ExitStatus { signal: Some(signal), .. }, _) => by_signal(signal),
        (_, Some(ending)) if ending.kind != Kind::Completed => ending,
        (_, None) if observed.interrupted.is_some_and(|ago| ago < GRACE) => {
            Kind::Interrupted.because("Ctrl-C")
        }
        (ExitStatus { code: Some(0), .. }, Some(completed)) => completed,
        (ExitStatus { code: Some(0), .. }, None) if has_harness => {
            Kind::Unknown.because("the CLI recorded no ending")
        }
        (ExitStatus { code: Some(0), .. }, None) => Kind::Completed.plain(),
        // A CLI that handles a signal, or a wrapper around one that died of it, exits with these.
        (ExitStatus { code: Some(code), .. }, _)
            if has_harness
                && matches!(code - EXIT_SIGNAL, libc::SIGINT | libc::SIGKILL | libc::SIGTERM) =>
        {
            by_signal(code - EXIT_SIGNAL)
        }
        (ExitStatus { code: Some(code), .. }, _) => {
            Kind::Failed.because(format!("exit code {code}"))
        }
        (ExitStatus { code: None, .. }, _) => Kind::Unknown.plain(),
    }
}

fn name(signal: i32) -> String {
    Signal::try_from(signal)
        .map_or_else(|_| format!("signal {signal}"), |signal| signal.to_string())
}

pub fn exit_code(receipt: &Receipt, observed: &Observed, is_one_turn: bool, strict: bool) -> u8 {
    let whole = receipt
        .figures
        .evidence
        .as_ref()
        .is_none_or(|evidence| evidence.status == Status::Complete);
    let code = match (observed.outcome.cause, receipt.exit) {
        _ if matches!(receipt.ending.kind, Kind::Timeout | Kind::Budget) => EXIT_LIMIT,
        (Some(Cause::NoSession | Cause::JournalFull), _) => EXIT_OWN_FAILURE,
        (Some(Cause::Signal(signal)), _) | (_, Exit { signal: Some(signal), .. })
            if observed.outcome.cause != Some(Cause::Stop) =>
        {
            EXIT_SIGNAL + signal
        }
        (Some(_), _) => EXIT_SIGNAL + libc::SIGTERM,
        (None, Exit { code: Some(0), .. }) => match receipt.ending.kind {
            // With more turns to come, interrupting one and then quitting is no cancellation.
            Kind::Interrupted if observed.interrupted.is_some() || is_one_turn => {
                EXIT_SIGNAL + libc::SIGINT
            }
            Kind::Completed if whole => 0,
            _ if strict => EXIT_STRICT,
            _ => 0,
        },
        (None, Exit { code, .. }) => code.unwrap_or(EXIT_OWN_FAILURE),
    };
    // A signature that could not be made is no success.
    if code == 0 && receipt.error.is_some() { EXIT_OWN_FAILURE as u8 } else { code as u8 }
}
