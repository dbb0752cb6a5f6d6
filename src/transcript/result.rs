//! Makes the receipt's `result` of the agent's final answer.

use super::answer::Answer;
use super::event::Event;
use super::replay::replay;
use crate::harness::Store;
use crate::session::RunDir;
use crate::text;

/// The longest answer that a receipt holds whole.
const MAX_RESULT: usize = 1 << 20;

/// Returns the text, and whether it is cut.
pub fn of(mut answer: Answer, run: &RunDir, stores: &[Store]) -> (String, bool) {
    if answer.may_be_cut
        && let Some(whole) = read_again(&answer, run, stores)
    {
        (answer.text, answer.may_be_cut) = (whole, false);
    }
    if answer.text.len() > MAX_RESULT {
        (text::clip(&answer.text, MAX_RESULT), true)
    } else if answer.may_be_cut {
        (answer.text + "…", true)
    } else {
        (answer.text, false)
    }
}

fn read_again(answer: &Answer, run: &RunDir, stores: &[Store]) -> Option<String> {
    let mut whole = None;
    let consider = |event| {
        if let Event::Message { role, text } = event
            && role == "assistant"
            && text.starts_with(&answer.text)
        {
            whole = Some(text);
        }
    };
    replay(run, stores, &answer.conversation.file, consider).ok()?;
    whole
}
