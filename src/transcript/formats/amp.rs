//! The threads that Amp used to keep locally: one document each, with usage on the assistant's
//! messages, in a ledger of events, or in both.

use std::collections::HashMap;
use std::path::Path;

use serde_json::Result;

use super::common::{self, named_by_file, no_refinement};
use super::fields::Fields;
use super::{Format, Reader};
use crate::receipt::EndingKind;
use crate::transcript::dedup::{Out, Response};
use crate::transcript::summary::UNKNOWN;

pub static FORMAT: Format = Format {
    id: "amp.thread-json",
    reader,
    header: named_by_file,
    refine: no_refinement,
    layouts: &[],
};

const READ: &str = "cacheReadInputTokens?";
const WRITE: &str = "cacheCreationInputTokens?";

fn reader(path: &Path) -> Option<Box<dyn Reader>> {
    Some(Box::new(Thread { id: named_by_file(path).session }))
}

struct Thread {
    id: String,
}

impl Reader for Thread {
    fn line(&mut self, line: &[u8], out: &mut Out) -> Result<bool> {
        let thread = Fields::parse(line)?;
        if !thread.has("messages") {
            return Ok(false);
        }
        // For each of the assistant's messages, whether its usage has been found.
        let (mut paid, mut ending) = (HashMap::new(), None);
        for (index, message) in thread.each("messages")?.enumerate() {
            let message = message?;
            let (id, role) =
                (message.name_or(&["messageId"], &index.to_string()), message.name("role"));
            common::content(&message, &role, (&self.id, &id), out)?;
            if message.has("usage") {
                let usage = message.object("usage")?;
                let tokens = usage.tokens(["inputTokens", READ, WRITE, "outputTokens", "?"])?;
                let model = &usage.name_or(&["model"], UNKNOWN);
                out.response(out.key((&self.id, &id)), Response::new("", model, tokens));
            }
            if role == "assistant" || message.has("usage") {
                paid.insert(id, message.has("usage"));
            }
            let state = message.inner("state");
            ending = match (&*state.name("type"), &*state.name("stopReason")) {
                ("cancelled", _) => Some(EndingKind::Interrupted.plain()),
                ("streaming", _) | (_, "tool_use") => None,
                _ => (role == "assistant").then(|| EndingKind::Completed.plain()),
            };
        }
        for (index, event) in thread.inner("usageLedger").each("events")?.enumerate() {
            let event = event?;
            let id = event.name("toMessageId");
            // A title's event may point at a message too, and is another response.
            let is_side_call = event.name("operationType").starts_with("title");
            if !is_side_call && let Some(is_paid) = paid.get_mut(&id) {
                if *is_paid {
                    continue;
                }
                *is_paid = true;
            }
            let tokens = event.object("tokens")?.tokens(["input", READ, WRITE, "output", "?"])?;
            let model = &event.name_or(&["model"], UNKNOWN);
            out.response(out.key((&self.id, index)), Response::new("", model, tokens));
        }
        if paid.values().any(|paid| !paid) {
            common::unpaid(out);
        }
        out.turn(&self.id, ending);
        Ok(true)
    }

    fn end_reading(&mut self, _: &mut Out) {}

    fn is_sub_agent(&self) -> bool {
        false
    }
}
