//! The agent's final answer: the last thing that it said in a turn, with no tool call after it.

use std::collections::VecDeque;
use std::path::PathBuf;

/// A tool may start another CLI, whose conversation is read in between the agent's own.
const MAX_CONVERSATIONS: usize = 8;

/// A captured file, and the thread within it if it holds several.
#[derive(Clone, Debug, PartialEq)]
pub struct Conversation {
    pub file: PathBuf,
    pub thread: Option<String>,
}

pub struct Answer {
    pub conversation: Conversation,
    pub text: String,
    /// The reader shortened its record, so `text` may be only the start.
    pub may_be_cut: bool,
}

/// The latest answer in each of the conversations that last had one.
#[derive(Default)]
pub struct Answers(VecDeque<Answer>);

impl Answers {
    pub fn set(&mut self, conversation: Conversation, text: &str, may_be_cut: bool) {
        self.take(&conversation);
        self.0.truncate(MAX_CONVERSATIONS - 1);
        self.0.push_front(Answer { conversation, text: text.to_owned(), may_be_cut });
    }

    pub fn take(&mut self, conversation: &Conversation) -> Option<Answer> {
        self.0.remove(self.0.iter().position(|it| it.conversation == *conversation)?)
    }
}
