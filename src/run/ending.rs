//! How a run ended, and stockade's exit code. What stockade did itself comes first, then the
//! agent's death, then the CLI's own record; an exit code of 0 alone proves nothing.

use nix::sys::signal::Signal;

use super::watch::Seen;
use crate::error::{Code, Error};
use crate::gateway::meter::Reconciled;
use crate::harness::invocation::Mode;
use crate::receipt::{Ending, EndingKind as Kind, Exit, Receipt, Status};
use crate::sandbox::protocol::{Cause, GRACE};
use crate::transcript::summary::Summary;

const WAITING: &str = "waiting on stdin, which is still open";

pub fn decide(summary: &Summary, seen: &Seen, verdict: &Reconciled) -> (Ending, Option<Error>) {
    let overdue = |limit: &str| match seen.awaited_stdin {
        true => Kind::Timeout.because(format!("the {limit} passed; the agent may be {WAITING}")),
        false => Kind::Timeout.because(format!("the {limit} passed")),
    };
    let ending = match seen.outcome.cause {
        None if verdict.breach.is_none() => with_failure(own_ending(summary, seen), verdict),
        None | Some(Cause::Budget) => {
            Kind::Budget.because(verdict.breach.as_deref().unwrap_or("a limit was passed"))
        }
        Some(Cause::Timeout) => overdue("timeout"),
        Some(Cause::IdleTimeout) => overdue("idle timeout"),
        Some(Cause::Signal(signal)) => {
            Kind::Interrupted.because(format!("stockade got {}", name(signal)))
        }
        Some(Cause::Stop) => Kind::Interrupted.because("ended by `stockade stop`"),
        Some(Cause::SupervisorLost) => Kind::Killed.because("stockade was killed"),
        Some(Cause::KeeperLost) => Kind::Killed.because("the run's keeper was killed"),
        Some(Cause::NoSession) => {
            let (what, remedy) = match seen.awaited_stdin {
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

/// The gateway knows of an error that the CLI left out of its record, or recorded without its status.
fn with_failure(ending: Ending, verdict: &Reconciled) -> Ending {
    match (&verdict.last_failure, ending.kind) {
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

fn own_ending(summary: &Summary, seen: &Seen) -> Ending {
    let recorded = summary.turn.as_ref().and_then(|turn| turn.ending.clone());
    let has_harness = summary.figures.evidence.is_some();
    let by_signal = |signal| match signal {
        libc::SIGINT => Kind::Interrupted.because("the agent got SIGINT"),
        _ => Kind::Killed.because(format!("the agent got {}", name(signal))),
    };
    match (seen.outcome.exit, recorded) {
        (Exit { signal: Some(signal), .. }, _) => by_signal(signal),
        (_, Some(ending)) if ending.kind != Kind::Completed => ending,
        (_, None) if seen.interrupted.is_some_and(|ago| ago < GRACE) => {
            Kind::Interrupted.because("Ctrl-C")
        }
        (Exit { code: Some(0), .. }, Some(completed)) => completed,
        (Exit { code: Some(0), .. }, None) if has_harness => {
            Kind::Unknown.because("the CLI recorded no ending")
        }
        (Exit { code: Some(0), .. }, None) => Kind::Completed.plain(),
        // A CLI that handles a signal, or a wrapper around one that died of it, exits with these.
        (Exit { code: Some(code @ (130 | 137 | 143)), .. }, _) if has_harness => {
            by_signal(code - 128)
        }
        (Exit { code: Some(code), .. }, _) => Kind::Failed.because(format!("exit code {code}")),
        (Exit { code: None, .. }, _) => Kind::Unknown.plain(),
    }
}

fn name(signal: i32) -> String {
    Signal::try_from(signal)
        .map_or_else(|_| format!("signal {signal}"), |signal| signal.to_string())
}

pub fn exit_code(receipt: &Receipt, seen: &Seen, mode: Option<Mode>, strict: bool) -> u8 {
    let whole = receipt
        .figures
        .evidence
        .as_ref()
        .is_none_or(|evidence| evidence.status == Status::Complete);
    let code = match (seen.outcome.cause, receipt.exit) {
        _ if matches!(receipt.ending.kind, Kind::Timeout | Kind::Budget) => 124,
        (Some(Cause::NoSession), _) => 125,
        (Some(Cause::Signal(signal)), _) | (_, Exit { signal: Some(signal), .. })
            if seen.outcome.cause != Some(Cause::Stop) =>
        {
            128 + signal
        }
        (Some(_), _) => 128 + libc::SIGTERM,
        (None, Exit { code: Some(0), .. }) => match receipt.ending.kind {
            // In an interactive CLI, interrupting a turn and then quitting is no cancellation.
            Kind::Interrupted if seen.interrupted.is_some() || mode == Some(Mode::Headless) => {
                128 + libc::SIGINT
            }
            Kind::Completed if whole => 0,
            _ if strict => 123,
            _ => 0,
        },
        (None, Exit { code, .. }) => code.unwrap_or(125),
    };
    // A signature that could not be made is no success.
    if code == 0 && receipt.error.is_some() { 125 } else { code as u8 }
}
