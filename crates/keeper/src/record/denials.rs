//! Counts refusals. A count is journalled each time that it doubles, and exactly at the end, so
//! that a flood of refusals cannot fill the disk.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::{Arc, Mutex};

use super::entry::{Denial, Entry, Operation};
use super::journal::Journal;
use crate::protocol::{self, Refusal};
use crate::sys::lock;

const MAX_TARGETS: usize = 1000;

pub struct Denials {
    journal: Arc<Journal>,
    counts: Mutex<Counts>,
}

#[derive(Default)]
struct Counts {
    listed: BTreeMap<Refusal, Denial>,
    /// The refusals whose targets came after the limit.
    omitted: u64,
    /// Those that the model has not been told of.
    recent: BTreeSet<Refusal>,
}

impl Denials {
    pub fn new(journal: Arc<Journal>) -> Self {
        Self { journal, counts: Mutex::default() }
    }

    pub fn add(&self, operation: Operation, target: &Path) {
        let mut counts = lock(&self.counts);
        let key = Refusal(operation, target.to_owned());
        if counts.recent.len() < MAX_TARGETS {
            counts.recent.insert(key.clone());
        }
        // Reads have a limit of their own, so that tracing them crowds no other refusal out.
        let is_alike = |it: &&Refusal| (it.0 == Operation::Read) == (operation == Operation::Read);
        let is_full = || counts.listed.keys().filter(is_alike).count() >= MAX_TARGETS;
        if !counts.listed.contains_key(&key) && is_full() {
            counts.omitted += 1;
            if counts.omitted.is_power_of_two() {
                self.write(Entry::DenialsOmitted(counts.omitted));
            }
            return;
        }
        let denial = counts.listed.entry(key).or_insert_with(|| Denial {
            operation,
            target: target.to_owned(),
            count: 0,
            first_at: protocol::now(),
        });
        denial.count += 1;
        if denial.count.is_power_of_two() {
            self.write(Entry::Denied(denial.clone()));
        }
    }

    pub fn take_recent(&self) -> Vec<Refusal> {
        std::mem::take(&mut lock(&self.counts).recent).into_iter().collect()
    }

    pub fn write_final_counts(&self) {
        let Counts { listed, omitted, .. } = std::mem::take(&mut *lock(&self.counts));
        for denial in listed.into_values() {
            if self.journal.has_failed() || !denial.count.is_power_of_two() {
                self.write(Entry::Denied(denial));
            }
        }
        if omitted > 0 {
            self.write(Entry::DenialsOmitted(omitted));
        }
    }

    fn write(&self, entry: Entry) {
        // A call is refused whether or not that can be written down.
        let _ = self.journal.write(&entry);
    }
}
