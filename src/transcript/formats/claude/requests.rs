//! Pairs a transcript's `api-request` lines with their responses. Either can be written first.

use crate::files::id_set::Key;

/// How many unpaired lines of each kind are remembered.
const WINDOW: usize = 64;

#[derive(Default)]
pub struct Requests {
    /// Requests with no response yet, and their offsets.
    unanswered: Vec<(Option<Key>, u64)>,
    /// How many requests the provider refused. Those lines do not say which.
    refused: usize,
    /// What the latest request held, unless it is known to have been refused.
    latest: Option<Key>,
    /// Responses with no request yet. A fork's copied history never gets any.
    unrequested: Vec<Key>,
    /// The latest responses, each of which may take several lines.
    answered: Vec<Key>,
}

fn remember(keys: &mut Vec<Key>, key: Key) {
    keys.truncate(WINDOW);
    keys.insert(0, key);
}

impl Requests {
    /// Returns the offset of an older request that is now given up as lost.
    pub fn request(&mut self, id: Option<Key>, content: Option<Key>, offset: u64) -> Option<u64> {
        // After some refusals the CLI sends the same request again and writes no error line.
        let is_repeat =
            std::mem::replace(&mut self.latest, content) == content && content.is_some();
        self.refused += usize::from(is_repeat && !self.unanswered.is_empty());
        match self.unrequested.iter().position(|&known| Some(known) == id) {
            Some(at) => _ = self.unrequested.remove(at),
            None => self.unanswered.push((id, offset)),
        }
        if self.unanswered.len() <= WINDOW {
            return None;
        }
        let (_, oldest_offset) = self.unanswered.remove(0);
        if self.refused > 0 {
            self.refused -= 1;
            return None;
        }
        Some(oldest_offset)
    }

    /// Returns whether this is the response's first line.
    pub fn response(&mut self, response: Key, request: Option<Key>) -> bool {
        if self.answered.contains(&response) {
            return false;
        }
        remember(&mut self.answered, response);
        match self.unanswered.iter().rposition(|&(id, _)| id == request || request.is_none()) {
            Some(at) => _ = self.unanswered.remove(at),
            None => {
                if let Some(request) = request {
                    remember(&mut self.unrequested, request);
                }
            }
        }
        true
    }

    pub fn refusal(&mut self) {
        self.refused += 1;
        self.latest = None;
    }

    /// Whether any response since the last call was copied from another session.
    pub fn take_copied(&mut self) -> bool {
        !std::mem::take(&mut self.unrequested).is_empty()
    }

    /// The offsets of the requests that got no answer of any kind.
    pub fn take_lost(&mut self) -> Vec<u64> {
        let refused = std::mem::take(&mut self.refused);
        self.unanswered.drain(..).skip(refused).map(|(_, offset)| offset).collect()
    }
}
