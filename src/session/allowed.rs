//! What `stockade allow` has added to a session. It is apart from the session's record, since it
//! is written while a run holds the session.

use std::path::PathBuf;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::{Session, stored};
use crate::contract::Source;
use crate::error::Result;
use crate::plan::allowance::Allowance;
use crate::plan::options::Options;

#[derive(Clone, Serialize, Deserialize)]
pub struct Added {
    #[serde(flatten)]
    pub rule: Allowance,
    /// Later than that of every earlier call, so that it tells which ones a reader has seen.
    pub at: Timestamp,
}

/// The content of `allowed.json`.
#[derive(Default, Serialize, Deserialize)]
struct List {
    rules: Vec<Added>,
}

impl Added {
    /// It becomes one of the session's flags.
    pub fn add_to(&self, options: &mut Options) {
        self.rule.add_to(&mut options.flag_rules, Source::Flag);
        options.allowed_until = Some(self.at);
    }
}

impl Session {
    fn allowed_path(&self) -> PathBuf {
        self.dir.join("allowed.json")
    }

    /// Returns the time that the rules got.
    pub fn allow(&self, rules: &[Allowance]) -> Result<Timestamp> {
        let _turn = self.take_turn()?;
        let mut list: List = stored::read(&self.allowed_path())?.unwrap_or_default();
        let mut at = Timestamp::now();
        if let Some(last) = self.record()?.options.allowed_until {
            at = at.max(last + SignedDuration::from_nanos(1));
        }
        list.rules.extend(rules.iter().map(|rule| Added { rule: rule.clone(), at }));
        stored::write_synced(&self.allowed_path(), &list)?;
        Ok(at)
    }

    pub fn allowed_after(&self, time: Option<Timestamp>) -> Result<Vec<Added>> {
        let mut list: List = stored::read(&self.allowed_path())?.unwrap_or_default();
        list.rules.retain(|added| Some(added.at) > time);
        Ok(list.rules)
    }

    pub(super) fn add_allowed_to(&self, options: &mut Options) -> Result<()> {
        for added in self.allowed_after(options.allowed_until)? {
            added.add_to(options);
        }
        Ok(())
    }
}
