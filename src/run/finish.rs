//! Turns a run that is over into its receipt. A run that is recovered after a crash takes the
//! same path, from the record that was written before it started.

use std::fs::File;

use tracing::{debug, info, warn};

use super::ending::{self, Observed};
use super::record::{RunRecord, close_journal, trim_baseline};
use super::sealing::{self, Closer, Sealed};
use super::{loans, resources, shared_tmp};
use crate::changes::journal;
use crate::checked;
use crate::files::dir::remove_tree;
use crate::gateway::credentials::uses;
use crate::gateway::meter::Meter;
use crate::harness::{Harness, conformance};
use crate::plan::agent::Native;
use crate::plan::enforcement;
use crate::receipt::{
    Effects, Evidence, Exit, HarnessUsed, Paths, ProblemCode, RawCaptures, Receipt,
};
use crate::session::state::State;
use crate::session::{RunDir, Session};
use crate::transcript::event::Event;
use crate::transcript::event_log::EventLog;
use crate::transcript::live::Live;
use crate::transcript::result;
use crate::transcript::summary::{Summary, SummaryBuilder};

pub enum Recording {
    /// There is no native store, only the run's own events.
    Plain(Box<EventLog>),
    Live(Live),
}

impl Recording {
    pub fn live(&self) -> Option<&Live> {
        match self {
            Self::Plain(_) => None,
            Self::Live(live) => Some(live),
        }
    }

    pub fn finish(self, record: &RunRecord) -> (Summary, Option<EventLog>) {
        match self {
            Self::Plain(log) => (Summary::default(), Some(*log)),
            Self::Live(live) => match live.stop() {
                Ok(capture) => capture.finish(record.expected_session()),
                Err(error) => (failed_capture(&error), None),
            },
        }
    }
}

pub fn failed_capture(error: &std::io::Error) -> Summary {
    let mut summary = SummaryBuilder::default();
    summary.problem(ProblemCode::CaptureFailed.plain().because(error));
    summary.build()
}

pub fn receipt(
    record: &RunRecord,
    run: &RunDir,
    mut summary: Summary,
    observed: &Observed,
    meter: Option<&Meter>,
    log: &mut Option<EventLog>,
) -> Receipt {
    let is_partial = record.harness.as_ref().is_some_and(|harness| harness.gateway.partial);
    let metered =
        meter.map(|meter| meter.reconcile(&mut summary.figures, &record.gateway, is_partial));
    let metered = metered.unwrap_or_default();
    let resources = resources::report(&record.limits, &observed.measured, &observed.outcome);
    let (ending, error) = ending::decide(&summary, observed, &metered, &resources, record.mode);
    // The ending's message is left out, since it may be a provider's or the agent's text.
    info!(
        ending = ?ending.kind,
        cause = ?observed.outcome.cause,
        exit_code = observed.outcome.exit.code,
        signal = observed.outcome.exit.signal,
        recorded_by_cli = ?summary.turn.as_ref().and_then(|turn| Some(turn.ending.as_ref()?.kind)),
        over_budget = metered.breach.is_some(),
        last_request_failed = metered.last_failure.is_some(),
        ctrl_c_ago = ?observed.interrupted,
        awaited_stdin = observed.awaited_stdin,
        "decided the ending"
    );
    if let Some(log) = log {
        for problem in metered.problems {
            log.write(Event::Problem { problem }, None, None);
        }
    }
    let harness = record.harness.as_ref();
    let harness = harness.map(|it| harness_used(it, &record.native, summary.cli_version));
    let mut native_session_ids = summary.sessions;
    if native_session_ids.is_empty() {
        native_session_ids.extend(record.native.expected().map(Into::into));
    }
    let mut warnings = [record.warnings.clone(), metered.warnings].concat();
    let brokered = record.enforcement.mode == enforcement::Mode::Full;
    if !close_journal(run, &observed.outcome) && brokered {
        warnings.push("the refusals are a lower bound, since their final counts were lost".into());
    }
    let mut effects = Effects::default();
    if brokered {
        match read_effects(record, run, &mut warnings) {
            Ok(read) => effects = read,
            Err(error) => warnings.push(format!(
                "changes and refusals are unknown, since the journal cannot be read: {error}"
            )),
        }
    }
    let credentials = uses::read(&run.credentials(), &mut effects, &mut warnings);
    let stores = record.harness.as_ref().map_or(&[][..], |harness| &harness.stores);
    let (result, result_cut) = summary.answer.map(|answer| result::of(answer, run, stores)).unzip();
    Receipt {
        session: record.session.clone(),
        run: record.run,
        harness,
        native_session_ids,
        last_native_session_id: summary.turn.map(|turn| turn.session),
        workspace: record.workspace.clone(),
        policy: record.policy.clone(),
        labels: record.labels.clone(),
        started_at: record.started_at.clone(),
        ended_at: observed.outcome.at.clone(),
        exit: Exit { code: observed.outcome.exit.code, signal: observed.outcome.exit.signal },
        ending,
        result,
        result_cut: result_cut.unwrap_or(false),
        error,
        figures: summary.figures,
        gateway: metered.gateway,
        budget: metered.budget,
        resources: Some(resources),
        trace_reads: record.trace_reads,
        readable_secrets: record.gateway.readable_secrets.clone(),
        network: record.network.clone(),
        enforcement: record.enforcement.clone(),
        effects,
        git: record.git.clone(),
        processes_ended: observed.outcome.processes_ended,
        carried_in: record.carried_in.clone(),
        credentials,
        allowed: record.allowed.clone(),
        not_carried: record.not_carried.clone(),
        warnings,
        paths: Paths {
            home: record.place.home.clone(),
            evidence: run.evidence(),
            events: run.events(),
            tmp: None,
        },
        raw_captures: RawCaptures::Unredacted,
        redacted: false,
        seal: None,
    }
}

/// `recorded` is the version that the store gave.
fn harness_used(harness: &Harness, native: &Native, recorded: Option<String>) -> HarnessUsed {
    // Most stores name only the version that began the session.
    let is_current = native.resumed.is_none() && !native.picks || harness.evidence.restates_version;
    let current = if is_current { recorded.as_ref() } else { None };
    let reported = &native.coverage.reported;
    let known: Vec<_> = current.into_iter().chain(reported).collect();
    let is_verified = !known.is_empty() && known.iter().all(|it| native.coverage.covers(it));
    HarnessUsed {
        name: harness.name.clone(),
        cli_version: known.first().copied().or(recorded.as_ref()).cloned(),
        conformance: conformance::label(is_verified).into(),
    }
}

/// The broker's account, with the egress proxy's refusals.
fn read_effects(
    record: &RunRecord,
    run: &RunDir,
    warnings: &mut Vec<String>,
) -> std::io::Result<Effects> {
    warnings.extend(checked::rebase::disarm(&run.journal(), &record.contract)?);
    let mut effects =
        journal::effects(&run.journal(), &record.workspace, record.applies_ignore_rules, warnings)?;
    checked::log::add_to(&mut effects, &run.checked(), &record.workspace, warnings)?;
    // The broker makes the changes to a shielded login's memory and settings, which are the session's own.
    let is_own = |path: &std::path::Path| path.starts_with(record.place.shield());
    if let Some(changes) = &mut effects.changes {
        changes.retain(|change| !is_own(&change.path));
    }
    if let Some(removed) = &mut effects.scratch_removed {
        removed.retain(|path| !is_own(path));
    }
    if record.network.mode.is_restricted() || run.egress().exists() {
        let proxied = journal::effects(&run.egress(), &record.workspace, false, warnings)?;
        let denials = effects.denials.get_or_insert_default();
        for denial in proxied.denials.into_iter().flatten() {
            match denials
                .iter_mut()
                .find(|it| (it.operation, &it.target) == (denial.operation, &denial.target))
            {
                Some(known) => known.count += denial.count,
                None => denials.push(denial),
            }
        }
        *effects.denials_omitted.get_or_insert(0) += proxied.denials_omitted.unwrap_or(0);
    }
    Ok(effects)
}

/// Whether each change to the stores was copied, though the CLI may have left something unfinished.
fn has_every_change(evidence: &Evidence) -> bool {
    let harmless = [ProblemCode::ResponseUnfinished, ProblemCode::TurnUnfinished];
    evidence.problems_omitted == 0 && evidence.problems.iter().all(|it| harmless.contains(&it.code))
}

/// Clears up after the run and stores its receipt, with a warning for each part that failed.
pub fn store(
    receipt: &mut Receipt,
    record: &RunRecord,
    log: Option<EventLog>,
    session: &Session,
    state: &State,
    closer: Closer,
) -> Sealed {
    let run = session.run(record.run);
    let place = &record.place;
    let wrappers = run.path.join(crate::plan::WRAPPERS);
    let of_run = [wrappers, run.doorbell(), run.keeper(), run.cli_settings()];
    for path in [&place.tmp, &place.socket()].into_iter().chain(&of_run) {
        if let Err(error) = remove_tree(path) {
            receipt.warnings.push(format!("cannot remove {}: {error}", path.display()));
        }
    }
    let (dirs, names) = (&record.contract.shared_dirs, session.tmp_names(record.run));
    receipt.paths.tmp = shared_tmp::clear(dirs, &record.place, &names, &mut receipt.warnings);
    // The first holder keeps an id, so that an agent cannot claim a session that it was not lent.
    let recorded = &receipt.native_session_ids;
    let mut held = loans::take_back(&record.loans, recorded, session);
    held.extend(recorded.iter().map(String::as_str).filter(|id| state.holder_of(id).is_none()));
    for id in held {
        receipt.warnings.extend(state.set_holder(id, session).err().map(|error| error.message));
    }
    let mut head = None;
    if let Some(mut log) = log {
        for denial in receipt.effects.denials.iter().flatten() {
            log.write(Event::Denial { denial: denial.clone() }, None, None);
        }
        log.write(Event::RunEnded { ending: receipt.ending.clone() }, None, None);
        log.flush();
        head = log.head();
        receipt
            .warnings
            .extend(log.failure.map(|error| format!("the event log is incomplete: {error}")));
    }
    if receipt.figures.evidence.as_ref().is_some_and(has_every_change)
        && matches!(closer, Closer::Supervisor(_))
        && let Err(error) = trim_baseline(&run, record)
    {
        debug!(error = error.message, "the record keeps its whole baseline");
    }
    let sealed = sealing::store(receipt, head, session, closer);
    match &sealed.unstored {
        Some(error) => warn!(error = error.message, "cannot store the receipt"),
        None => debug!(
            sealed = receipt.seal.is_some(),
            signed = sealed.signature.is_some(),
            "stored the receipt"
        ),
    }
    if sealed.unstored.is_some() && matches!(closer, Closer::Supervisor(_)) {
        // Recovery must learn that the run ended normally, or it would report a kill. The disk may
        // be full, so this is stored as the length of `started`, which takes no block.
        let _ = File::create(run.started()).and_then(|mark| mark.set_len(1));
    }
    sealed
}
