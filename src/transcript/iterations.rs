//! Anthropic's `usage.iterations`: the calls that the provider made for one response. The counts
//! at the top of the usage leave some of them out, on the wire and in Claude Code's transcripts.

use serde::Deserialize;

use crate::receipt::usage::Tokens;

/// A response has a few. The limit bounds what a hostile record can make a reader keep.
const MAX_ITERATIONS: usize = 256;

#[derive(Deserialize)]
pub struct Iteration {
    #[serde(rename = "type")]
    kind: Option<String>,
    pub model: Option<String>,
    input_tokens: Option<u64>,
    output_tokens: Option<u64>,
    cache_read_input_tokens: Option<u64>,
    cache_creation_input_tokens: Option<u64>,
    cache_creation: Option<CacheWrites>,
}

#[derive(Deserialize)]
struct CacheWrites {
    ephemeral_1h_input_tokens: Option<u64>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// A turn of the model that answered. The counts at the top include it.
    Answer,
    /// An attempt by a model that refused, after which another took over.
    Declined,
    /// A call to an advisor, a compaction, or the like.
    Aside,
}

impl Iteration {
    pub fn tokens(&self) -> Tokens {
        Tokens {
            input: self.input_tokens.unwrap_or(0),
            cache_read: self.cache_read_input_tokens.unwrap_or(0),
            cache_write: self.cache_creation_input_tokens.unwrap_or(0),
            output: self.output_tokens.unwrap_or(0),
            reasoning: 0,
        }
    }

    pub fn hour_cache_write(&self) -> u64 {
        self.cache_creation.as_ref().and_then(|it| it.ephemeral_1h_input_tokens).unwrap_or(0)
    }

    pub fn is(&self, kind: &str) -> bool {
        self.kind.as_deref() == Some(kind)
    }

    fn is_turn(&self) -> bool {
        self.is("message") || self.is("fallback_message")
    }
}

/// The model that took over from the one that was asked for, if one did.
pub fn fallback_model(iterations: &[Iteration]) -> Option<&str> {
    iterations.iter().rfind(|it| it.is("fallback_message"))?.model.as_deref()
}

/// What each iteration was for. `top` is the counts at the top of the usage.
pub fn roles(iterations: &[Iteration], top: Tokens) -> impl Iterator<Item = (Role, &Iteration)> {
    let fallback = fallback_model(iterations);
    let is_declined = move |it: &Iteration| fallback.is_some() && it.model.as_deref() != fallback;
    let answers = iterations.iter().filter(|it| it.is_turn() && !is_declined(it));
    let answered = answers.fold(Tokens::default(), |sum, it| sum.plus(it.tokens()));
    // A kind that is not known is left out of the top if the model's turns account for all of that.
    let is_top_explained = top.total() <= answered.total();
    iterations.iter().take(MAX_ITERATIONS).map(move |it| {
        let role = if it.is_turn() {
            if is_declined(it) { Role::Declined } else { Role::Answer }
        } else if it.is("compaction") || it.is("advisor_message") || is_top_explained {
            Role::Aside
        } else {
            Role::Answer
        };
        (role, it)
    })
}
