//! Whether this stockade can continue a stored session. Assessing changes nothing on disk, and a
//! version that is not known is a diagnosis, never a failure to parse.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Session;
use super::stored::{EVIDENCE_VERSION, VERSION};
use crate::error::{Code, Result};

#[derive(Serialize)]
pub struct Report {
    session_version: Value,
    current_session_version: u32,
    status: Status,
    history_readable: bool,
    pub execution_allowed: bool,
    pub conflicts: Vec<Conflict>,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Status {
    Compatible,
    /// It has no stamp, and is read as version 1.
    LegacyCompatible,
    Imported,
    Conflict,
}

#[derive(Serialize)]
pub struct Conflict {
    code: &'static str,
    pub message: String,
}

#[derive(Default, Deserialize)]
struct Stamps {
    version: Option<Value>,
    /// In a run's record, the session's version when it ran.
    session_version: Option<Value>,
    /// In a run's record, the layout of its evidence.
    evidence_version: Option<Value>,
}

/// A file that is damaged has no stamp, and is reported by whatever needs it.
fn stamps(path: &Path) -> Stamps {
    std::fs::read(path)
        .ok()
        .and_then(|bytes| serde_json::from_slice(&bytes).ok())
        .unwrap_or_default()
}

impl Session {
    pub fn compatibility(&self) -> Report {
        let stamped = stamps(&self.record_path()).version;
        let is_imported = self.is_imported();
        let status = match stamped {
            _ if is_imported => Status::Imported,
            Some(_) => Status::Compatible,
            None => Status::LegacyCompatible,
        };
        let or_first = |version: Option<Value>| version.unwrap_or(1.into());
        let session_version = or_first(stamped);
        let unknown = |code, part: &str, version: &Value| {
            let message =
                format!("{part} has version {version}, and this stockade knows {VERSION}");
            (*version != VERSION).then_some(Conflict { code, message })
        };
        let mut conflicts = Vec::new();
        conflicts.extend(unknown("unsupported_session_version", "the session", &session_version));
        if let Some(run) = self.latest_run() {
            let stamps = stamps(&run.record());
            let ran_under = or_first(stamps.session_version);
            if session_version == VERSION {
                let part = "the latest run's session";
                conflicts.extend(unknown("unsupported_session_version", part, &ran_under));
            }
            if ran_under != session_version {
                let message = format!(
                    "the session has version {session_version}, and its latest run had {ran_under}"
                );
                conflicts.push(Conflict { code: "session_version_mismatch", message });
            }
            let (part, version) = ("the latest run's record", or_first(stamps.version));
            conflicts.extend(unknown("unsupported_runtime_state_version", part, &version));
            let layout = or_first(stamps.evidence_version);
            if !(1..=EVIDENCE_VERSION).any(|known| layout == known) {
                let message = format!(
                    "the latest run's evidence has version {layout}, and this stockade knows {EVIDENCE_VERSION}"
                );
                conflicts.push(Conflict { code: "unsupported_runtime_state_version", message });
            }
        }
        let version = or_first(stamps(&self.context_path()).version);
        conflicts.extend(unknown("unsupported_model_context_version", "the context", &version));
        Report {
            session_version,
            current_session_version: VERSION,
            status: if conflicts.is_empty() { status } else { Status::Conflict },
            history_readable: true,
            execution_allowed: conflicts.is_empty() && !is_imported,
            conflicts,
        }
    }

    pub fn check_compatible(&self) -> Result<()> {
        if self.is_imported() {
            return Err(Code::SessionExecutionIncompatible.error(
                format!("{} was imported, and can only be read", self.id),
                "Continue it on the machine that ran it, or start a new run.",
            ));
        }
        let why: Vec<_> = self.compatibility().conflicts.into_iter().map(|it| it.message).collect();
        if why.is_empty() {
            return Ok(());
        }
        let remedy = "Continue it with the stockade that wrote it, or start a new run. `show` and `logs` still read it.";
        Err(Code::SessionExecutionIncompatible.error(why.join("; "), remedy))
    }
}
