//! What a run leaves on disk for whoever makes its receipt: its record, and its journal's last line.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::loans::Loan;
use crate::contract::{Contract, Grant};
use crate::error::{Context, Result};
use crate::harness::Harness;
use crate::harness::invocation::Mode;
use crate::os_text;
use crate::plan::RunPaths;
use crate::plan::agent::Native;
use crate::plan::allowance::Allowed;
use crate::plan::budget::Limits;
use crate::plan::enforcement::Enforcement;
use crate::plan::explain::Terms;
use crate::plan::model::Outline;
use crate::plan::not_carried::NotCarried;
use crate::receipt::NetworkUsed;
use crate::receipt::git::Git;
use crate::session::id::SessionId;
use crate::session::{RunDir, Session, stored};
use crate::transcript::capture::Baseline;
use stockade_keeper::protocol::Outcome;

/// The content of `run.json`. It holds no environment, and so no key.
#[derive(Serialize, Deserialize)]
pub struct RunRecord {
    pub session: SessionId,
    /// The session's version when this run began.
    pub session_version: Option<u32>,
    /// The layout of `evidence/`. A record without it has version 1.
    pub evidence_version: Option<u32>,
    pub run: u32,
    pub started_at: String,
    pub place: RunPaths,
    #[serde(with = "os_text")]
    pub workspace: PathBuf,
    #[serde(with = "os_text")]
    pub command: Vec<OsString>,
    pub policy: String,
    pub labels: BTreeMap<String, String>,
    pub contract: Contract,
    pub enforcement: Enforcement,
    #[serde(default, deserialize_with = "crate::plan::migration::harness")]
    pub harness: Option<Harness>,
    pub mode: Option<Mode>,
    pub native: Native,
    pub baseline: Vec<Baseline>,
    /// `baseline` has only the files that the run changed.
    #[serde(default)]
    pub is_baseline_trimmed: bool,
    pub carried_in: Vec<String>,
    #[serde(default)]
    pub not_carried: Vec<NotCarried>,
    pub warnings: Vec<String>,
    #[serde(default)]
    pub network: NetworkUsed,
    #[serde(default)]
    pub gateway: Outline,
    #[serde(default)]
    pub limits: Limits,
    #[serde(default)]
    pub trace_reads: bool,
    /// The files in HOME that do not outlast the run.
    #[serde(default)]
    pub credentials: Vec<String>,
    /// Whether the index has to leave out what git ignores.
    #[serde(default)]
    pub applies_ignore_rules: bool,
    /// The transcripts of other sessions that the HOME has for the CLI's picker.
    #[serde(default)]
    pub loans: Vec<Loan>,
    /// `contract` and `network` include those of these that were applied.
    #[serde(default)]
    pub allowed: Vec<Allowed>,
    /// Whether stockade has a credential for a remote that the repository pushes to.
    #[serde(default)]
    pub takes_pushes: bool,
    /// The checkout as it was at launch.
    #[serde(default)]
    pub git: Option<Git>,
}

impl RunRecord {
    /// Of a live run, with the names that it has in /tmp among its grants.
    pub fn of_live(session: &Session, run: &RunDir) -> Result<Self> {
        let mut record = stored::read::<Self>(&run.record())?
            .ok_or_else(|| session.missing_from_run(run, &run.record()))?;
        let names = session.tmp_names(run.number);
        let own = |name: &Path| record.contract.grants.push(Grant::own(name.into()));
        names.each_current(own).store("read", &names.list)?;
        Ok(record)
    }

    pub fn terms(&self) -> Terms<'_> {
        let Self { workspace, contract, enforcement, .. } = self;
        Terms { workspace, contract, enforcement }
    }

    /// The native session that must have records. The user may have left it unused, for one that
    /// they picked.
    pub fn expected_session(&self) -> Option<&str> {
        let has_picked = self.loans.iter().any(|loan| loan.has_grown(&self.place.home));
        if has_picked { None } else { self.native.expected() }
    }
}

/// Takes the files that a run left alone out of its stored record, or each run of a long session
/// would list all that the earlier ones wrote. It is for a run whose evidence has every change.
pub fn trim_baseline(run: &RunDir, record: &RunRecord) -> Result<()> {
    let Some(harness) = &record.harness else { return Ok(()) };
    let mut baseline = record.baseline.clone();
    baseline.retain(|file| file.was_copied(harness, run));
    if baseline.len() == record.baseline.len() {
        return Ok(());
    }
    // The record in memory has gained warnings, which recovery would give twice.
    let Some(stored) = stored::read::<RunRecord>(&run.record())? else { return Ok(()) };
    stored::write(&run.record(), &RunRecord { baseline, is_baseline_trimmed: true, ..stored })
}

/// The journal's last line.
#[derive(Serialize, Deserialize)]
pub struct Closing {
    #[serde(flatten)]
    pub outcome: Outcome,
    /// The supervisor wrote it, so the keeper's final counts are missing.
    #[serde(default)]
    for_keeper: bool,
}

impl Closing {
    pub fn of(run: &RunDir) -> Option<Self> {
        let mut journal = File::open(run.journal()).ok()?;
        let mut tail = Vec::new();
        journal.seek(SeekFrom::Start(journal.metadata().ok()?.len().saturating_sub(1024))).ok()?;
        journal.read_to_end(&mut tail).ok()?;
        serde_json::from_slice(tail.trim_ascii_end().rsplit(|&byte| byte == b'\n').next()?).ok()
    }
}

/// Closes a journal that the keeper left open, and returns whether it holds the final counts.
/// Undo takes the journal's last change for the run's end, and whatever is newer for someone
/// else's work; so it is closed only by one who saw the last process die.
pub fn close_journal(run: &RunDir, outcome: &Outcome) -> bool {
    if let Some(closing) = Closing::of(run) {
        return !closing.for_keeper;
    } else if outcome.processes_ended.is_some() {
        // If this fails, undo asks for --force. The keeper may have left half a line.
        let _ = File::options().append(true).open(run.journal()).and_then(|mut journal| {
            let line = stored::to_line(&Closing { outcome: outcome.clone(), for_keeper: true })?;
            journal.write_all(format!("\n{line}").as_bytes())
        });
    }
    !run.journal().exists()
}
