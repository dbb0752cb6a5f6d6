//! The record of what the credentials were used for, and of why some uses were refused. A use is on
//! record before it is made, so a run that is recovered after a crash has it too.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use serde::{Deserialize, Serialize};
use stockade_keeper::record::entry::Operation;

use crate::error::Result;
use crate::gateway::{OnRefusal, lock};
use crate::receipt::credentials::{CredentialUse, PushedRef};
use crate::receipt::{self, Effects};
use crate::session::stored;

const MAX_REFS: usize = 1000;
const MAX_REASONS: usize = 200;

#[derive(Default, Serialize, Deserialize)]
struct Record {
    uses: Vec<CredentialUse>,
    /// By the denial's target.
    reasons: BTreeMap<String, String>,
    /// Until the run has ended, a count is stored only each time that it doubles.
    is_final: bool,
}

pub struct Uses {
    path: PathBuf,
    record: Mutex<Record>,
    on_refusal: OnRefusal,
}

impl Record {
    fn entry(&mut self, name: &str, host: Option<&str>, operation: &str) -> &mut CredentialUse {
        let is_it = |it: &CredentialUse| {
            (&*it.name, it.host.as_deref(), &*it.operation) == (name, host, operation)
        };
        let index = self.uses.iter().position(is_it).unwrap_or_else(|| {
            let (name, host, operation) = (name.into(), host.map(Into::into), operation.into());
            self.uses.push(CredentialUse { name, host, operation, count: 0, refs: Vec::new() });
            self.uses.len() - 1
        });
        &mut self.uses[index]
    }
}

impl Uses {
    pub fn new(path: PathBuf, on_refusal: OnRefusal) -> Self {
        Self { path, record: Mutex::default(), on_refusal }
    }

    /// Makes a change, and stores the record if the change asks for that. Nothing changes after the end.
    fn change(
        &self,
        change: impl FnOnce(&mut Record) -> Result<bool, String>,
    ) -> Result<(), String> {
        let mut record = lock(&self.record);
        if record.is_final {
            return Err("the run has ended".into());
        }
        if change(&mut record)? {
            stored::write(&self.path, &*record).map_err(|error| error.message)?;
        }
        Ok(())
    }

    /// If this fails, the use must not be made.
    pub fn add(&self, name: &str, host: Option<&str>, operation: &str) -> Result<(), String> {
        self.change(|record| {
            let entry = record.entry(name, host, operation);
            entry.count += 1;
            Ok(entry.count.is_power_of_two())
        })
    }

    /// Returns the number that the first of these has among the refs that went to `host`.
    pub fn add_refs(&self, name: &str, host: &str, refs: &[PushedRef]) -> Result<usize, String> {
        let mut first = 0;
        self.change(|record| {
            let known = &mut record.entry(name, Some(host), "push").refs;
            first = known.len();
            if first + refs.len() > MAX_REFS {
                return Err(format!("a run may push {MAX_REFS} times to one host"));
            }
            known.extend_from_slice(refs);
            Ok(true)
        })?;
        Ok(first)
    }

    pub fn update_refs(&self, name: &str, host: &str, first: usize, refs: &[PushedRef]) {
        // The receipt then says that the outcome is unknown.
        let _ = self.change(|record| {
            record.entry(name, Some(host), "push").refs[first..][..refs.len()]
                .clone_from_slice(refs);
            Ok(true)
        });
    }

    pub fn refuse(&self, target: &str, why: &str) {
        // A use is refused whether or not that can be written down.
        let _ = self.change(|record| {
            (self.on_refusal)(Operation::Credential, target);
            let is_new = record.reasons.len() < MAX_REASONS && !record.reasons.contains_key(target);
            if is_new {
                record.reasons.insert(target.into(), why.into());
            }
            Ok(is_new)
        });
    }

    pub fn refuse_host(&self, target: &str) {
        (self.on_refusal)(Operation::Network, target);
    }

    pub fn close(&self) -> Result<()> {
        let mut record = lock(&self.record);
        record.is_final = true;
        if record.uses.is_empty() { Ok(()) } else { stored::write(&self.path, &*record) }
    }
}

/// Reads a run's uses, and gives the reasons to its denials.
pub fn read(path: &Path, effects: &mut Effects, warnings: &mut Vec<String>) -> Vec<CredentialUse> {
    let mut record: Record = match stored::read(path) {
        Ok(record) => record.unwrap_or_default(),
        Err(error) => {
            warnings.push(format!("the uses of credentials are unknown: {}", error.message));
            return Vec::new();
        }
    };
    if !record.is_final && !record.uses.is_empty() {
        warnings.push(
            "the counts in `credentials` are a lower bound, since the final ones were lost".into(),
        );
    }
    for denial in effects.denials.iter_mut().flatten() {
        if denial.operation == receipt::Operation::Credential {
            denial.reason = record.reasons.remove(&*denial.target.to_string_lossy());
        }
    }
    record.uses
}
