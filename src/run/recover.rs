//! Looks at a session from outside a run: whether one is live, stopping it, and giving a run
//! whose supervisor was killed the receipt that it never got.

use std::fs::{self, File};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tracing::{debug, info, info_span, warn};

use super::ending::Observed;
use super::finish;
use super::logins;
use super::mend::mend_run;
use super::record::{Closing, RunRecord};
use super::sealing::Closer;
use super::stop_fifo::Writer;
use crate::error::{Code, Context, Result};
use crate::files::dir::{Dir, remove_tree};
use crate::gateway::meter::Meter;
use crate::gateway::prices::Prices;
use crate::harness::invocation::Mode;
use crate::receipt::seal::CHECKSUM;
use crate::session::state::{State, not_found};
use crate::session::{Lock, RunDir, Session, continuity, stored};
use crate::text;
use crate::transcript::capture::{Baseline, Capture};
use crate::transcript::event_log::EventLog;
use crate::transcript::summary::Summary;
use stockade_keeper::protocol::{Cause, ExitStatus, GRACE, Outcome};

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

/// Whether a crashed run that is met on the way gets its receipt.
#[derive(Clone, Copy, PartialEq)]
pub enum Recovery {
    Recover,
    /// For a plan that is only looked at, which leaves what is stored as it is.
    Skip,
}

impl Recovery {
    /// Takes a session that can be continued.
    pub fn lock(self, session: &Session, state: &State) -> Result<Lock> {
        let lock = await_idle(session)?;
        session.check_compatible()?;
        if self == Self::Recover {
            if let Some(run) = session.latest_run() {
                let mut mended = Vec::new();
                mend_run(session, &run, Some(&lock), &mut mended)?;
                mended.iter().for_each(|what| warn!("{what}"));
            }
            recover_crashed_run(session, state, &lock)?;
        }
        Ok(lock)
    }
}

/// Takes a session to change it.
pub fn lock(session: &Session, state: &State) -> Result<Lock> {
    Recovery::Recover.lock(session, state)
}

/// A supervisor holds on for a moment after it has written the receipt. This tries again, since a
/// blocking `flock` could not give up when another run takes the session first.
fn await_idle(session: &Session) -> Result<Lock> {
    let deadline = Instant::now() + GRACE;
    let is_over = || session.latest_run().is_some_and(|run| session.has_ended(&run));
    loop {
        match session.lock() {
            Err(_) if is_over() && Instant::now() < deadline => std::thread::sleep(RETRY),
            lock => return lock,
        }
    }
}

/// Asks a run to end. One that is over, or whose processes are dead, needs no telling.
pub fn ask_to_stop(run: &RunDir) {
    match Writer::open(&run.keeper()) {
        Some(fifo) => {
            debug!(run = run.number, "asking the run to stop");
            fifo.ask_to_stop();
        }
        None => debug!(run = run.number, "the run has no process left to stop"),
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

/// Gives the session's latest run the receipt that its supervisor did not live to write.
fn recover_crashed_run(session: &Session, state: &State, _lock: &Lock) -> Result<()> {
    let Some(run) = session.latest_run() else { return Ok(()) };
    if run.receipt().exists() || session.is_imported() {
        return Ok(());
    }
    let _span = info_span!("recovery", session = %session.id, run = run.number).entered();
    await_keeper(session, &run)?;
    let Some(mut record) = stored::read::<RunRecord>(&run.record())? else {
        warn!("the run has neither a receipt nor a record, so it stays as it is");
        return Ok(());
    };
    continuity::collect(session, &run, state.root(), &mut record.warnings);
    logins::close(&mut record, session);
    let outcome = last_outcome(&run, &mut record);

    // The log is made before the record, so only a later removal takes it away.
    let has_lost_log = !run.events().exists();
    let mut log = EventLog::open(&run.events(), None).store("open", &run.events())?;
    let logged_ending = log.ending.take();
    let had_ended = logged_ending.is_some() || has_lost_log || run.path.join(CHECKSUM).exists();
    // `started` goes only once the receipt is there. Without this test, removing a receipt would
    // have the run sealed anew, whatever was done to it.
    let replaces_receipt = had_ended && !run.started().exists();
    info!(had_ended, replaces_receipt, "the run has no receipt and no supervisor");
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

    let meter = reopen_meter(&run, &mut record)?;
    if let Some(meter) = &meter {
        log.send_claims_to(meter.clone());
    }
    let (summary, mut log) = capture_again(session, &run, &record, log);
    let measured = Default::default();
    let observed = Observed { outcome, interrupted: None, awaited_stdin: false, measured };
    let mut receipt =
        finish::receipt(&record, &run, summary, &observed, meter.as_deref(), &mut log);
    if let Some(ending) = logged_ending {
        // A supervisor that got so far knew more than is known now.
        receipt.ending = ending;
    }
    let closer = Closer::Recovery { replaces_receipt };
    match finish::store(&mut receipt, &record, log, session, state, closer).unstored {
        Some(error) => Err(error),
        None => Ok(()),
    }
}

/// The meter with what the gateway had seen. A run with no harness has none.
fn reopen_meter(run: &RunDir, record: &mut RunRecord) -> Result<Option<Arc<Meter>>> {
    let mut prices = None;
    if let Some(file) = &record.limits.prices {
        match Prices::load(file) {
            Ok(loaded) => prices = Some(loaded),
            Err(error) => record.warnings.push(error.message),
        }
    }
    if record.harness.is_none() {
        return Ok(None);
    }
    let meter = Meter::open(&run.wire(), record.limits.clone(), prices, &record.gateway);
    Ok(Some(Arc::new(meter.store("read", &run.wire())?)))
}

/// Takes the capture up where it stopped, and finishes it.
fn capture_again(
    session: &Session,
    run: &RunDir,
    record: &RunRecord,
    log: EventLog,
) -> (Summary, Option<EventLog>) {
    let harness = match &record.harness {
        Some(harness) if record.mode != Some(Mode::Utility) => harness,
        _ => return (Summary::default(), Some(log)),
    };
    let captured = Dir::open(&session.home()).and_then(|home| {
        let baseline = match record.is_baseline_trimmed {
            true => Baseline::complete(&record.baseline, harness, &home, run),
            false => record.baseline.clone(),
        };
        let mut capture = Capture::new(harness, home, run, log);
        capture.prime(&baseline);
        capture.adopt_copies()?;
        Ok(capture.finish(record.expected_session()))
    });
    captured.unwrap_or_else(|error| (finish::failed_capture(&error), None))
}

/// What was written down of the run's end, or else the last time that it is known to have lived.
/// Warns of what was lost.
fn last_outcome(run: &RunDir, record: &mut RunRecord) -> Outcome {
    let mut warn = |warning: &str| record.warnings.push(warning.into());
    let was_unstored = run.started().metadata().is_ok_and(|mark| mark.len() > 0);
    if was_unstored {
        warn("the receipt could not be stored when the run ended, and was made again later");
    }
    if record.network.mode.is_restricted() || run.egress().exists() {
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
        exit: ExitStatus::default(),
        cause: (!was_unstored).then_some(Cause::SupervisorLost),
        processes_ended: (!was_launched).then_some(0),
        cpu_us: None,
        max_rss_kib: None,
        at: at.map_or_else(text::now, |at| format!("{at:.3}")),
    }
}
