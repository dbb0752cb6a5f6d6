//! Token counts in one form for every provider: `input` excludes cached tokens,
//! and `output` includes reasoning.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Tokens {
    pub input: u64,
    pub cache_read: u64,
    pub cache_write: u64,
    pub output: u64,
    pub reasoning: u64,
}

impl Tokens {
    fn zip(self, other: Self, combine: fn(u64, u64) -> u64) -> Self {
        Self {
            input: combine(self.input, other.input),
            cache_read: combine(self.cache_read, other.cache_read),
            cache_write: combine(self.cache_write, other.cache_write),
            output: combine(self.output, other.output),
            reasoning: combine(self.reasoning, other.reasoning),
        }
    }

    pub fn plus(self, other: Self) -> Self {
        self.zip(other, u64::saturating_add)
    }

    /// How far each count exceeds `other`'s.
    pub fn beyond(self, other: Self) -> Self {
        self.zip(other, u64::saturating_sub)
    }

    pub fn total(self) -> u64 {
        [self.cache_read, self.cache_write, self.output]
            .into_iter()
            .fold(self.input, u64::saturating_add)
    }

    /// All that the model read, cached or not.
    pub fn prompt(self) -> u64 {
        Self { output: 0, ..self }.total()
    }

    pub fn is_zero(self) -> bool {
        self == Self::default()
    }
}

/// Responses and their tokens. `input` excludes cached tokens, and `output` includes reasoning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Counts {
    pub responses: u64,
    #[serde(flatten)]
    pub tokens: Tokens,
}

impl Counts {
    pub fn add(&mut self, more: Self) {
        self.responses = self.responses.saturating_add(more.responses);
        self.tokens = self.tokens.plus(more.tokens);
    }
}

impl std::iter::Sum for Counts {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        let mut total = Self::default();
        for part in parts {
            total.add(part);
        }
        total
    }
}

/// How far the counts can be relied on.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Accuracy {
    #[default]
    Exact,
    LowerBound,
    Unknown,
}

/// Calls that the CLI makes for itself, such as titles and compaction.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum SideCalls {
    #[default]
    None,
    /// Seen by the gateway, and counted like any other response.
    Listed,
    /// In the tokens but not in `responses`, since the CLI records only their total.
    Included,
    /// Likely made, and recorded nowhere.
    Unrecorded,
}

/// The run's responses and tokens. `input` excludes cached tokens, and `output` includes reasoning.
/// A count that is not known is `null`, never 0.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Usage {
    pub responses: Option<u64>,
    pub input: Option<u64>,
    pub cache_read: Option<u64>,
    pub cache_write: Option<u64>,
    pub output: Option<u64>,
    pub reasoning: Option<u64>,
    pub accuracy: Accuracy,
    pub side_calls: SideCalls,
}

impl Usage {
    pub fn new(counts: Counts, accuracy: Accuracy, side_calls: SideCalls) -> Self {
        let known = |count| (accuracy != Accuracy::Unknown).then_some(count);
        let Counts { responses, tokens } = counts;
        Self {
            responses: known(responses),
            input: known(tokens.input),
            cache_read: known(tokens.cache_read),
            cache_write: known(tokens.cache_write),
            output: known(tokens.output),
            reasoning: known(tokens.reasoning),
            accuracy,
            side_calls,
        }
    }

    pub fn counts(&self) -> Option<Counts> {
        let tokens = Tokens {
            input: self.input?,
            cache_read: self.cache_read?,
            cache_write: self.cache_write?,
            output: self.output?,
            reasoning: self.reasoning?,
        };
        Some(Counts { responses: self.responses?, tokens })
    }

    /// The total of several usages: a lower bound if any is unknown, and unknown if all are.
    pub fn sum(parts: &[Self]) -> Self {
        let counts = parts.iter().filter_map(Self::counts).sum();
        let accuracies = parts.iter().map(|part| part.accuracy);
        let accuracy = match (accuracies.clone().min(), accuracies.max()) {
            (Some(best), Some(worst)) if best != worst => Accuracy::LowerBound,
            (_, worst) => worst.unwrap_or_default(),
        };
        Self::new(
            counts,
            accuracy,
            parts.iter().map(|part| part.side_calls).max().unwrap_or_default(),
        )
    }
}

/// The usage of several runs, and their cost if each that has a usage has one.
pub fn total(
    runs: impl Iterator<Item = (Option<Usage>, Option<f64>)>,
) -> (Option<Usage>, Option<f64>) {
    let (usages, costs): (Vec<_>, Vec<_>) =
        runs.filter_map(|(usage, cost)| Some((usage?, cost))).unzip();
    if usages.is_empty() {
        return (None, None);
    }
    let cost: Option<f64> = costs.into_iter().sum();
    (Some(Usage::sum(&usages)), cost.map(round_usd))
}

/// Rounds to a billionth of a dollar, so that a sum of floats prints as the figure it stands for.
pub fn round_usd(usd: f64) -> f64 {
    // An empty sum is -0.0, and adding zero drops the sign.
    (usd * 1e9).round() / 1e9 + 0.0
}
