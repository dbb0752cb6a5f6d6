//! A run's refusals in the order that they happened. The event log has them only at its end.

use std::collections::BTreeMap;
use std::path::PathBuf;

use jiff::Timestamp;

use crate::changes::journal;
use crate::error::Result;
use crate::receipt::{Denial, Operation, Receipt};
use crate::service::tail::Lines;
use crate::session::{RunDir, stored};
use crate::transcript::event::{Event, LoggedEvent};

type Key = (Operation, PathBuf);

#[derive(Default)]
pub struct Refusals {
    journals: Vec<Lines>,
    waiting: BTreeMap<(Timestamp, Key), Denial>,
    /// With the count that each was shown with.
    shown: BTreeMap<Key, u64>,
}

fn key(denial: &Denial) -> Key {
    (denial.operation, denial.target.clone())
}

impl Refusals {
    pub fn of(run: &RunDir) -> Result<Self> {
        let mut refusals = Self::default();
        match stored::read_history::<Receipt>(&run.receipt()).ok().flatten() {
            Some(receipt) => {
                receipt.effects.denials.into_iter().flatten().for_each(|it| refusals.add(it))
            }
            None => {
                refusals.journals = vec![Lines::open(&run.journal())?, Lines::open(&run.egress())?]
            }
        }
        Ok(refusals)
    }

    fn add(&mut self, denial: Denial) {
        let at = denial.first_at.as_ref().and_then(|at| at.parse().ok());
        if let Some(at) = at
            && !self.shown.contains_key(&key(&denial))
        {
            self.waiting.insert((at, key(&denial)), denial);
        }
    }

    /// Takes in what the journals have gained.
    pub fn read(&mut self) -> Result<()> {
        for index in 0..self.journals.len() {
            while let Some(line) = self.journals[index].next_line()? {
                if let Ok(stored::Stamped { body: journal::Entry::Denied(denial), .. }) =
                    serde_json::from_slice(&line)
                {
                    self.add(denial);
                }
            }
        }
        Ok(())
    }

    /// Those from up to that time which have not been shown, and now count as shown.
    pub fn until(&mut self, time: Timestamp) -> Vec<LoggedEvent> {
        let mut due = Vec::new();
        while let Some(first) = self.waiting.first_entry().filter(|first| first.key().0 <= time) {
            let ((at, key), denial) = first.remove_entry();
            self.shown.insert(key, denial.count);
            due.push(LoggedEvent {
                at: at.to_string(),
                event: Event::Denial { denial },
                origin: None,
            });
        }
        due
    }

    /// False if it has been refused more often since.
    pub fn was_shown(&self, denial: &Denial) -> bool {
        self.shown.get(&key(denial)) == Some(&denial.count)
    }
}
