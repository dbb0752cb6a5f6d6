//! Looks at a session from outside a run: whether one is live, stopping it, and giving a run
//! whose supervisor was killed the receipt that it never got.

use std::fs::{self, File};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::ending::Observed;
use super::finish;
use super::logins;
use super::record::{Closing, RunRecord};
use super::sealing::Closer;
use super::stop_fifo::Writer;
use crate::error::{Code, Context, Result};
use crate::files::dir::{Dir, remove_tree};
use crate::gateway::meter::Meter;
use crate::gateway::prices::Prices;
use crate::harness::invocation::Mode;
use crate::plan::policy::Network;
use crate::receipt::Exit;
use crate::receipt::seal::CHECKSUM;
use crate::sandbox::protocol::{Cause, GRACE, Outcome};
use crate::session::state::{State, not_found};
use crate::session::{Lock, RunDir, Session, stored};
use crate::text;
use crate::transcript::capture::Capture;
use crate::transcript::log::Log;
use crate::transcript::tally::Summary;

/// The pause between two looks, where nothing would announce the change.
const RETRY: Duration = Duration::from_millis(3);
/// How long a keeper whose supervisor is gone may take to end the tree.
const KEEPER_TIMEOUT: Duration = GRACE.saturating_mul(3);

/// The session's latest run. It has its receipt, unless it is live, lost or another version's.
pub fn look(session: &Session, state: &State) -> Result<RunDir> {
    let run = session.latest_run().ok_or_else(|| match session.exists() {
        true => Code::SessionNotFound.error(format!("{} has had no run", session.id), "Start one."),
        false => not_found(session.id.as_str()),
    })?;
    if !run.receipt().exists()
        && let Some(lock) = session.try_lock()?
        && session.compatibility().execution_allowed
    {
        recover_crashed_run(session, state, &lock)?;
    }
    Ok(run)
}

/// A run that was killed may hold the only token that is still good.
pub fn recover_others(state: &State) {
    for session in state.login_holders() {
        if !session.dir.exists() {
            let _ = fs::remove_file(state.login_mark(&session));
        }
        // A session that is damaged is reported when it is asked for.
        let _ = look(&session, state);
    }
}

/// Takes a session for a new run.
pub fn lock(session: &Session, state: &State) -> Result<Lock> {
    // A supervisor holds on for a moment after it has written the receipt.
    let (is_over, deadline) =
        (|| session.latest_run().is_some_and(|run| run.receipt().exists()), Instant::now() + GRACE);
    let lock = loop {
        match session.lock() {
            Err(_) if is_over() && Instant::now() < deadline => std::thread::sleep(RETRY),
            lock => break lock?,
        }
    };
    session.check_compatible()?;
    recover_crashed_run(session, state, &lock).map(|()| lock)
}

/// Asks a run to end. One that is over, or whose processes are dead, needs no telling.
pub fn ask_to_stop(run: &RunDir) {
    if let Some(fifo) = Writer::open(&run.keeper()) {
        fifo.ask_to_stop();
    }
}

/// Waits until a run that has no receipt is worth another look, and for at most `timeout`.
pub fn await_change(run: &RunDir, timeout: Duration) {
    match Writer::open(&run.keeper()) {
        Some(fifo) => _ = fifo.await_readers(timeout),
        // The run is being sealed or recovered, and only its receipt will show that that is done.
        None => std::thread::sleep(timeout.min(RETRY)),
    }
}

/// Ends the session's live run and waits for its receipt. Returns whether there was one.
pub fn stop(session: &Session, state: &State) -> Result<bool> {
    let run = look(session, state)?;
    if session.has_ended(&run) {
        return Ok(false);
    }
    ask_to_stop(&run);
    // Waiting for the lock itself could mean waiting for the session's next run. A launch that
    // fails takes the run's directory away.
    while run.path.exists() && !session.has_ended(&run) {
        if let Some(lock) = session.try_lock()? {
            recover_crashed_run(session, state, &lock)?;
            break;
        }
        await_change(&run, GRACE);
    }
    Ok(true)
}

/// Waits for the keeper of a run whose supervisor is gone to finish killing the tree.
fn await_keeper(session: &Session, run: &RunDir) -> Result<()> {
    // A keeper that is still starting must not find the FIFO after this, or it would launch the
    // agent of a run that is being sealed. An earlier look may have moved it already.
    let moved = run.keeper().with_extension("awaited");
    let _ = fs::rename(run.keeper(), &moved);
    if let Some(fifo) = Writer::open(&moved)
        && !fifo.await_readers(KEEPER_TIMEOUT)
    {
        return Err(Code::SessionBusy.error(
            format!("the processes of {} are still being ended", session.id),
            "Try again.",
        ));
    }
    remove_tree(&moved).store("remove", &moved)
}

fn recover_crashed_run(session: &Session, state: &State, _lock: &Lock) -> Result<()> {
    let is_due = |run: &RunDir| !run.receipt().exists() && !session.is_imported();
    let Some(run) = session.latest_run().filter(is_due) else { return Ok(()) };
    await_keeper(session, &run)?;
    // Without its record the run is lost, and what is left of it stays as it is.
    let Some(mut record) = stored::read::<RunRecord>(&run.record())? else { return Ok(()) };
    // The log is made before the record, so only a later removal takes it away.
    let has_lost_log = !run.events().exists();
    logins::close(&mut record, session, state);
    let outcome = last_outcome(&run, &mut record);
    let mut log = Log::open(&run.events(), None).store("open", &run.events())?;
    // The mark goes only once the receipt is there. Without this, removing a receipt would have
    // the run sealed anew, whatever was done to it.
    let logged_ending = log.ending.take();
    let had_ended = logged_ending.is_some() || has_lost_log || run.path.join(CHECKSUM).exists();
    let replaces_receipt = had_ended && !run.started().exists();
    if !had_ended && !run.started().exists() {
        File::create(run.started()).store("create", &run.started())?;
    }
    // The supervisor may have died before it counted the run.
    if let Err(error) = session.count_run(run.number) {
        record.warnings.push(error.message);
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
    log.meter = meter.clone();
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
    let observed = Observed { outcome, interrupted: None, awaited_stdin: false };
    let mut receipt =
        finish::receipt(&record, &run, summary, &observed, meter.as_deref(), &mut log);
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
