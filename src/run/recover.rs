//! Looks at a session from outside a run: whether one is live, stopping it, and giving a run
//! whose supervisor was killed the receipt that it never got.

use std::fs::{self, File, OpenOptions};
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;
use std::time::Instant;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::finish;
use super::logins;
use super::record::{Closing, RunRecord};
use super::sealing::Closer;
use super::watch::Seen;
use crate::error::{Code, Context, Result};
use crate::files::dir::{Dir, remove_tree};
use crate::gateway::meter::Meter;
use crate::gateway::prices::Prices;
use crate::harness::invocation::Mode;
use crate::plan::policy::Network;
use crate::receipt::seal::CHECKSUM;
use crate::receipt::{Exit, Receipt};
use crate::sandbox::protocol::{Cause, GRACE, Outcome};
use crate::session::state::{State, not_found};
use crate::session::{Lock, RunDir, Session, stored};
use crate::text;
use crate::transcript::capture::Capture;
use crate::transcript::event_log::EventLog;
use crate::transcript::summary::Summary;
use stockade_keeper::sys;

/// The session's latest run. It has its receipt, unless it is live or another version's.
pub fn look(session: &Session, state: &State) -> Result<RunDir> {
    let run = session.runs().pop().ok_or_else(|| match session.exists() {
        true => Code::SessionNotFound.error(format!("{} has had no run", session.id), "Start one."),
        false => not_found(session.id.as_str()),
    })?;
    if !run.receipt().exists()
        && let Some(lock) = session.try_lock()?
        && session.compatibility().execution_allowed
    {
        settle(session, state, &lock)?;
    }
    Ok(run)
}

/// Takes a session for a new run.
pub fn lock(session: &Session, state: &State) -> Result<Lock> {
    // A supervisor holds on for a moment after it has written the receipt.
    let (is_over, deadline) =
        (|| session.runs().pop().is_some_and(|run| run.receipt().exists()), Instant::now() + GRACE);
    let lock = loop {
        match session.lock() {
            Err(_) if is_over() && Instant::now() < deadline => std::thread::sleep(GRACE / 1000),
            lock => break lock?,
        }
    };
    session.check_compatible()?;
    settle(session, state, &lock).map(|()| lock)
}

/// While the result is held, the FIFO keeps the byte for a keeper that is still starting.
pub fn ask_to_stop(run: &RunDir) -> Option<File> {
    let mut fifo = OpenOptions::new().read(true).write(true).open(run.keeper()).ok()?;
    fifo.write_all(&[0]).ok().map(|()| fifo)
}

/// Ends the session's live run and waits for its receipt. Returns whether there was one.
pub fn stop(session: &Session, state: &State) -> Result<bool> {
    let run = look(session, state)?;
    if run.receipt().exists() {
        return Ok(false);
    }
    let _held = ask_to_stop(&run);
    let lock = session.wait_for_lock()?;
    drop(_held);
    settle(session, state, &lock).map(|()| true)
}

/// The native session that a run left off in.
pub fn native_id_of(run: &RunDir) -> Option<String> {
    match stored::read::<Receipt>(&run.receipt()).ok()? {
        Some(receipt) => {
            receipt.last_native_session_id.or(receipt.native_session_ids.into_iter().next_back())
        }
        None => stored::read::<RunRecord>(&run.record()).ok()??.native.expected().map(Into::into),
    }
}

/// The latest native session that a session is known to have recorded, its own or its parent's.
pub fn left_off_in(session: &Session) -> Option<String> {
    let own = |run: RunDir| stored::read::<Receipt>(&run.receipt()).ok()??.last_native_session_id;
    session
        .runs()
        .into_iter()
        .rev()
        .find_map(own)
        .or_else(|| session.record().ok()?.forked_from?.native_session_id)
}

/// Waits for the keeper of a run whose supervisor is gone to finish killing the tree.
fn await_keeper(session: &Session, run: &RunDir) -> Result<()> {
    // A keeper that is still starting must not find the FIFO after this, or it would launch the
    // agent of a run that is being sealed. An earlier look may have moved it already.
    let moved = run.keeper().with_extension("awaited");
    let _ = fs::rename(run.keeper(), &moved);
    let patience = PollTimeout::try_from(3 * GRACE).unwrap_or(PollTimeout::MAX);
    // Opening fails if nobody reads the FIFO, and it reports an error when the reader goes.
    let waited =
        OpenOptions::new().write(true).custom_flags(libc::O_NONBLOCK).open(&moved).map(|fifo| {
            sys::retry(|| poll(&mut [PollFd::new(fifo.as_fd(), PollFlags::empty())], patience))
        });
    if let Ok(Ok(0) | Err(_)) = waited {
        return Err(Code::SessionBusy.error(
            format!("the processes of {} are still being ended", session.id),
            "Try again.",
        ));
    }
    remove_tree(&moved).store("remove", &moved)
}

fn settle(session: &Session, state: &State, _lock: &Lock) -> Result<()> {
    let is_due = |run: &RunDir| !run.receipt().exists() && !session.is_imported();
    let Some(run) = session.runs().pop().filter(is_due) else { return Ok(()) };
    let Some(mut record) = stored::read::<RunRecord>(&run.record())? else { return Ok(()) };
    await_keeper(session, &run)?;
    logins::close(&mut record, session, state);
    let outcome = last_outcome(&run, &mut record);
    let mut log = EventLog::open(&run.events(), None).store("open", &run.events())?;
    // The mark goes only once the receipt is there. Without this, removing a receipt would have
    // the run sealed anew, whatever was done to it.
    let logged_ending = log.ending.take();
    let had_ended = logged_ending.is_some() || run.path.join(CHECKSUM).exists();
    let replaces_receipt = had_ended && !run.started().exists();
    if !had_ended && !run.started().exists() {
        File::create(run.started()).store("create", &run.started())?;
    }
    if session.record().is_ok_and(|it| it.options.sign_key.is_some()) {
        record.warnings.push("the receipt is not signed, since it was made after a crash".into());
    }
    let prices = record.limits.prices.as_deref().map(Prices::load).transpose();
    let prices = prices.inspect_err(|error| record.warnings.push(error.message.clone()));
    let meter = record
        .harness
        .as_ref()
        .map(|_| Meter::open(&run.wire(), record.limits.clone(), prices.ok().flatten()));
    let meter = meter.transpose().store("read", &run.wire())?.map(Arc::new);
    if let Some(meter) = &meter {
        log.send_claims_to(meter.clone());
    }
    let (summary, mut log) =
        match record.harness.as_ref().filter(|_| record.mode != Some(Mode::Utility)) {
            None => (Summary::default(), Some(log)),
            Some(harness) => {
                let captured = Dir::open(&session.home()).and_then(|home| {
                    let mut capture = Capture::new(harness, home, &run.evidence(), log);
                    capture.prime(&record.baseline);
                    capture.adopt_copies()?;
                    Ok(capture.finish(record.native.expected()))
                });
                captured.unwrap_or_else(|error| (finish::failed_capture(&error), None))
            }
        };
    let seen = Seen { outcome, interrupted: None, awaited_stdin: false };
    let mut receipt = finish::receipt(&record, &run, summary, &seen, meter.as_deref(), &mut log);
    // A supervisor that got so far knew more than is known now.
    receipt.ending = logged_ending.unwrap_or(receipt.ending);
    let closer = Closer::Recovery { replaces_receipt };
    finish::store(&mut receipt, &record, log, session, state, closer).unstored.map_or(Ok(()), Err)
}

/// What was written down of the run's end, or else the last time that it is known to have lived.
/// Warns of what was lost.
fn last_outcome(run: &RunDir, record: &mut RunRecord) -> Outcome {
    let mut warn = |warning: &str| record.warnings.push(warning.into());
    let was_unstored = run.started().metadata().is_ok_and(|mark| mark.len() > 0);
    if was_unstored {
        warn("the receipt could not be stored when the run ended, and was made again later");
    }
    if record.network.mode != Network::Open {
        warn("the network refusals are a lower bound, since the receipt was made later");
    }
    if let Some(closing) = Closing::of(run) {
        return closing.outcome;
    }
    // The keeper makes the journal before it starts the agent.
    let was_launched = run.journal().exists();
    if was_launched && !was_unstored {
        warn("the keeper died with stockade, so detached processes may have survived");
    }
    let modified = File::open(run.events()).and_then(|log| log.metadata()?.modified()).ok();
    let at = modified.and_then(|time| jiff::Timestamp::try_from(time).ok());
    Outcome {
        exit: Exit::default(),
        cause: (!was_unstored).then_some(Cause::SupervisorLost),
        processes_ended: (!was_launched).then_some(0),
        at: at.map_or_else(text::now, |at| format!("{at:.3}")),
    }
}
