//! An edit: what the run did to one path, with nobody else's change in between.
//!
//! Model requests cut a run into *intervals*, which are numbered from 0. An edit lies within one,
//! unless its file could not be saved when that ended.

use serde::{Deserialize, Serialize};

use super::version::{self, Version};
use crate::receipt::left_out::Reason;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Edit {
    pub interval: u32,
    pub last_interval: u32,
    pub before: Option<Version>,
    pub after: Option<Version>,
    /// Why the content of `before` was not saved.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure: Option<Reason>,
    /// It is still going on, so `after` says nothing.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_open: bool,
    /// More than the file's attributes, or its name, could change.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub may_rewrite: bool,
    /// Someone else wrote the file at the same time.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_mixed: bool,
    /// It was made through a descriptor or a link from an earlier interval.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_carried_over: bool,
}

impl Edit {
    pub fn between(before: Option<Version>, after: Option<Version>) -> Self {
        Self { before, after, ..Self::default() }
    }

    pub fn open(before: Option<Version>, interval: u32) -> Self {
        Self { before, interval, last_interval: interval, is_open: true, ..Self::default() }
    }

    pub fn is_void(&self) -> bool {
        let (before, after) = (self.before.as_ref(), self.after.as_ref());
        !self.is_open && version::same(before, after) && !version::differs_otherwise(before, after)
    }

    /// Whether nobody else changed the path between the two.
    pub fn leads_to(&self, next: &Self) -> bool {
        version::same(self.after.as_ref(), next.before.as_ref())
    }
}
