//! Where readers report what they find. Each response and tool call is counted once, however
//! many files repeat it, and what is new goes to the summary and the event log.

mod out;

use std::cell::RefCell;
use std::collections::VecDeque;

use super::event::Event;
use super::event_log::EventLog;
use super::summary::{CliTotals, SummaryBuilder};
use crate::files::id_set::{IdSet, Key, KeyMap};
use crate::receipt::usage::Tokens;
use crate::receipt::{ModelSource, Problem};
pub use out::{Out, Response};

/// How many of the latest responses can still be raised by a later record.
const RECENT: usize = 8192;
const MAX_CHECKPOINTS: usize = 10_000;

#[derive(Default)]
pub struct Dedup {
    ids: IdSet,
    recent: KeyMap<Tokens>,
    recent_order: VecDeque<Key>,
    /// The CLI's running totals as of a record, which a fork of that record starts from.
    checkpoints: KeyMap<CliTotals>,
    /// In a draft, the keys that were looked for. An earlier session might have had them.
    asked: Option<RefCell<Vec<Key>>>,
    /// What the harness contract says that model names mean.
    source: ModelSource,
    /// The tokens that the records state, new or not, since this was last reset.
    pub stated: u64,
    /// The long strings in the line that is being read were cut.
    pub is_line_shortened: bool,
    pub summary: SummaryBuilder,
    pub log: Option<EventLog>,
    /// If set, it gets the events in place of a log, with their texts whole.
    pub uncut: Option<Vec<Event>>,
}

impl Dedup {
    pub fn new(source: ModelSource) -> Self {
        Self { source, ..Self::default() }
    }

    /// Makes empty copies, in which other threads can read sessions ahead of their turn.
    pub fn drafts(&self) -> impl Fn() -> Self + Sync + use<> {
        let (ids, source) = (self.ids.sibling(), self.source);
        move || Self { ids: ids.sibling(), asked: Some(RefCell::default()), ..Self::new(source) }
    }

    /// Takes over what a draft has seen, unless reading its session here could have come out
    /// otherwise, as a fork's would. Returns whether it did.
    pub fn adopt(&mut self, draft: Self) -> bool {
        let is_known = |key: &Key| {
            self.checkpoints.contains_key(key) || self.ids.contains(*key).unwrap_or(true)
        };
        if draft.asked.is_none_or(|asked| asked.borrow().iter().any(is_known))
            || self.checkpoints.len() + draft.checkpoints.len() >= MAX_CHECKPOINTS
            || !self.ids.merge(draft.ids)
        {
            return false;
        }
        self.checkpoints.extend(draft.checkpoints);
        for key in &draft.recent_order {
            self.remember(*key, draft.recent[key]);
        }
        true
    }

    fn ask(&self, key: Key) {
        if let Some(asked) = &self.asked {
            asked.borrow_mut().push(key);
        }
    }

    fn remember(&mut self, response: Key, tokens: Tokens) {
        self.recent.insert(response, tokens);
        self.recent_order.push_back(response);
        if self.recent_order.len() > RECENT
            && let Some(oldest) = self.recent_order.pop_front()
        {
            self.recent.remove(&oldest);
        }
    }

    pub fn problem(&mut self, problem: Problem) {
        if self.summary.problem(problem.clone())
            && let Some(log) = &mut self.log
        {
            log.write(Event::Problem { problem }, None, None);
        }
    }
}
