//! What a response's price depends on, beyond its model and its counts.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Terms {
    /// How many of the cache writes are kept for an hour, and how many for twelve.
    pub long_cache_write: u64,
    pub half_day_cache_write: u64,
    /// The cache that was read is one that the request had asked for.
    pub is_explicit_cache: bool,
    /// How many of the tokens are not text.
    pub audio_input: u64,
    pub image_input: u64,
    pub audio_output: u64,
    pub image_output: u64,
    pub searches: u64,
    /// The searches are Gemini's, which some models bill once a response.
    pub is_grounding: bool,
    /// How many of the input tokens Gemini's tools fetched. Those of a search are not billed.
    pub fetched_input: u64,
    /// A tool that the provider ran, and bills in a way that the response does not show.
    pub paid_tool: Option<String>,
    /// Each of these three is `None` where it is the standard one.
    pub tier: Option<String>,
    pub speed: Option<String>,
    pub region: Option<String>,
    /// The origin that the request went to.
    pub endpoint: Option<String>,
    /// When it was sent, in seconds since 1970.
    pub at: Option<i64>,
    /// The longest single prompt, where the counts add up several turns.
    pub longest_prompt: Option<u64>,
    pub billing: Billing,
    /// The counts are of several responses, so they say nothing of a prompt's length.
    #[serde(skip)]
    pub is_total: bool,
}

/// Some refusals report their tokens and cost nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Billing {
    #[default]
    Billed,
    Free,
    Unknown,
}

impl Terms {
    pub fn host(&self) -> Option<&str> {
        self.endpoint.as_deref()?.split_once("://")?.1.split(':').next()
    }

    pub fn time(&self) -> Timestamp {
        self.at.and_then(|at| Timestamp::from_second(at).ok()).unwrap_or_else(Timestamp::now)
    }
}
