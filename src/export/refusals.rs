//! Matches refusals to tool calls. The kernel knows processes and not calls, so every match is
//! an inference, and a refusal that two calls fit equally well gets neither.

use jiff::Timestamp;

use super::conversation::{self, Call, CallPosition, Thread};
use crate::receipt::{Denial, Receipt};

/// What programs print when they are refused.
const COMPLAINTS: [&str; 5] = ["denied", "not permitted", "EACCES", "EPERM", "403"];
/// Among more calls than this, no match is looked for.
const MAX_CANDIDATES: usize = 1000;

#[derive(Clone, Copy)]
pub struct Cause {
    pub place: CallPosition,
    /// The call was running at the first refusal.
    by_time: bool,
    /// Its input or its result names the target.
    by_name: bool,
}

impl Cause {
    pub fn basis(self) -> &'static str {
        match (self.by_time, self.by_name) {
            (true, true) => "time and name",
            (true, false) => "time",
            (false, _) => "name",
        }
    }
}

/// Also notes each match on its call.
pub fn causes(threads: &mut [Thread], receipt: &Receipt) -> Vec<Option<Cause>> {
    // A call that waits for its sub-agent runs for as long as the sub-agent's own do.
    let calls: Vec<_> =
        conversation::calls(threads).filter(|(_, it)| it.agents.is_empty()).collect();
    let complains = |(_, call): &&(CallPosition, &Call)| {
        call.result.as_ref().is_some_and(|it| COMPLAINTS.iter().any(|word| it.text.contains(word)))
    };
    let complaining: Vec<_> = calls.iter().filter(complains).take(MAX_CANDIDATES + 1).collect();
    let cause = |denial: &Denial| {
        let at = denial.first_at.as_deref().and_then(conversation::time);
        let name = denial.target.file_name().unwrap_or_default().to_string_lossy();
        let name = name.split(':').next().unwrap_or_default();
        let named = |(_, call): &&(CallPosition, &Call)| {
            let mut texts = call.result.iter().chain([&call.input]);
            !name.is_empty() && texts.any(|it| mentions(&it.text, name))
        };
        let running: Vec<_> = calls.iter().filter(|(_, call)| was_running(call, at)).collect();
        if running.len() > MAX_CANDIDATES {
            return None;
        }
        let among = |calls: &[&(CallPosition, &Call)]| only(calls.iter().copied().filter(named));
        let (place, by_time, by_name) = match among(&running) {
            Some(place) => (place, true, true),
            None if !running.is_empty() => (only(running.into_iter())?, true, false),
            None if complaining.len() > MAX_CANDIDATES => return None,
            None => (among(&complaining)?, false, true),
        };
        Some(Cause { place, by_time, by_name })
    };
    let causes: Vec<_> = receipt.effects.denials.iter().flatten().map(cause).collect();
    for (denial, cause) in causes.iter().enumerate() {
        if let Some(cause) = cause {
            cause.place.call_in(threads).refusals.push(denial);
        }
    }
    causes
}

fn mentions(text: &str, name: &str) -> bool {
    text.match_indices(name).any(|(at, _)| {
        let (before, after) = (&text[..at], &text[at + name.len()..]);
        !before.ends_with(char::is_alphanumeric) && !after.starts_with(char::is_alphanumeric)
    })
}

fn was_running(call: &Call, at: Option<Timestamp>) -> bool {
    at.zip(call.at)
        .is_some_and(|(at, start)| start <= at && call.ended_at.is_none_or(|end| at <= end))
}

fn only<'a>(mut calls: impl Iterator<Item = &'a (CallPosition, &'a Call)>) -> Option<CallPosition> {
    match (calls.next(), calls.next()) {
        (Some((place, _)), None) => Some(*place),
        _ => None,
    }
}
