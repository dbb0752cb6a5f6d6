//! Counts a response together with the calls within it that the top of its usage leaves out.

use crate::files::id_set::Key;
use crate::transcript::dedup::{Out, Response};
use crate::transcript::iterations::{self, Iteration, Role};

/// For a response whose opening counts were read in another file than its final ones may be.
pub fn note_opening(key: Key, out: &mut Out) {
    out.mark_seen(out.key(("opening", key)));
}

/// `is_open` says that an earlier line had the response's opening counts. Returns whether this is
/// the first sight of the response.
pub fn count(key: Key, line: Response, calls: &[Iteration], is_open: bool, out: &mut Out) -> bool {
    // After a fallback, the line still names the model that began the response.
    let model = iterations::fallback_model(calls).unwrap_or(line.model);
    let answer = Response { model, ..line };
    let mut others: Vec<_> = iterations::roles(calls, line.tokens).enumerate().collect();
    others.retain(|(_, (role, _))| *role != Role::Answer);
    let declined = others.iter().position(|(_, (role, _))| *role == Role::Declined);

    let has_opened =
        || ["opening", "opened"].iter().any(|mark| out.has_seen(out.key((*mark, key))));
    let first = match declined {
        // The opening counts were the declined attempt's, so that one carries on from them.
        Some(at) if model != line.model && (is_open || has_opened()) => {
            let (_, (_, attempt)) = others.remove(at);
            out.response(key, Response { tokens: attempt.tokens(), ..line });
            if out.is_new(out.key(("opened", key))) {
                out.summary().leave_out_of_totals(line.requested, attempt.tokens());
            }
            out.beside(out.key(("answer", key)), answer, true);
            false
        }
        _ => out.response(key, answer),
    };
    for (at, (_, call)) in others {
        let counted = Response::new(line.id, call.model.as_deref().unwrap_or(model), call.tokens());
        // Of these calls, the CLI's running totals have only an advisor's.
        out.beside(out.key((key, at)), counted, call.is("advisor_message"));
    }
    first
}
