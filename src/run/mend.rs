//! Mends a run's damaged files, as a power cut leaves them: from their spares, or for the latest
//! run's receipt by having it made again.

use std::fs;

use serde_json::{Map, Value};

use super::record::RunRecord;
use crate::error::{Context, Result};
use crate::receipt::{seal, spare};
use crate::session::{Lock, RunDir, Session, stored};

/// Mends the latest run, and the one with this number or else the
/// latest that has ended. Returns a warning for each thing that it did or could not do.
pub fn mend(session: &Session, number: Option<u32>) -> Vec<String> {
    let Some(latest) = session.latest_run() else { return Vec::new() };
    let mut warnings = Vec::new();
    let before_live = (!latest.receipt().exists()).then(|| latest.number.saturating_sub(1));
    let earlier = number.or(before_live).filter(|number| (1..latest.number).contains(number));
    for run in earlier.map(|number| session.run(number)).into_iter().chain([latest]) {
        if let Err(error) = mend_run(session, &run, None, &mut warnings) {
            warnings.push(format!("run {} cannot be mended: {}", run.number, error.message));
        }
    }
    warnings
}

/// `held` is the session's lock, if the caller has it.
pub(super) fn mend_run(
    session: &Session,
    run: &RunDir,
    held: Option<&Lock>,
    warnings: &mut Vec<String>,
) -> Result<()> {
    let is_latest = session.latest_run().is_some_and(|latest| latest.number == run.number);
    if session.is_imported() {
        return Ok(());
    }
    for path in spare::restore(session, run)? {
        warnings.push(format!(
            "{} was damaged or gone, and is restored from its spare",
            path.display()
        ));
    }
    if is_latest && needs_new_receipt(session, run) {
        let taken = session.try_lock()?;
        // Someone else may have mended it before the lock was taken.
        if held.or(taken.as_ref()).is_some() && needs_new_receipt(session, run) {
            spare::keep_damaged(session, run, seal::RECEIPT.as_ref())?;
            fs::remove_file(run.receipt()).store("remove", &run.receipt())?;
            warnings.push(format!("{} was damaged, and is made again", run.receipt().display()));
        }
    }
    Ok(())
}

/// Whether its receipt is no JSON object, and recovery could make another.
fn needs_new_receipt(session: &Session, run: &RunDir) -> bool {
    let is_damaged = |bytes: Vec<u8>| serde_json::from_slice::<Map<_, Value>>(&bytes).is_err();
    fs::read(run.receipt()).is_ok_and(is_damaged)
        && matches!(stored::read::<RunRecord>(&run.record()), Ok(Some(_)))
        && session.compatibility().execution_allowed
}
