//! Prices from a file in LiteLLM's JSON form. A price that the file lacks is never guessed.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::error::{Code, Result};
use crate::input;
use crate::receipt::usage::Tokens;

const MAX_FILE: u64 = 32 << 20;
const SEARCH: &str = "search_context_cost_per_query";
const INPUT: &str = "input_cost_per_token";

/// What a response says of its price, beyond its counts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Terms {
    /// How many of the cache writes are kept for an hour.
    pub long_cache_write: u64,
    pub searches: u64,
    /// A service tier other than the standard one.
    pub tier: Option<String>,
    /// The counts are of several responses, so they say nothing of a prompt's length.
    #[serde(skip)]
    pub is_total: bool,
}

/// Each model's entry stays unparsed until it is needed, since a real file has thousands.
pub struct Prices(BTreeMap<String, Box<RawValue>>);

type Rates = BTreeMap<String, Value>;

impl Prices {
    pub fn load(path: &Path) -> Result<Self> {
        let source = input::read_file_up_to(path, Code::InvalidPriceFile, MAX_FILE)?;
        let invalid = |why: String| {
            let remedy = format!(
                r#"Give JSON such as {{"MODEL": {{"{INPUT}": 3e-6, "output_cost_per_token": 1.5e-5}}}}."#
            );
            Code::InvalidPriceFile.error(format!("{}: {why}", path.display()), remedy)
        };
        let prices =
            Self(serde_json::from_str(&source).map_err(|error| invalid(error.to_string()))?);
        let is_priced =
            |name: &String| prices.entry(name).is_some_and(|entry| rate(&entry, INPUT).is_some());
        if !prices.0.keys().any(is_priced) {
            return Err(invalid(format!("no model has a number for `{INPUT}`")));
        }
        Ok(prices)
    }

    fn entry(&self, name: &str) -> Option<Rates> {
        serde_json::from_str(self.0.get(name)?.get()).ok()
    }

    /// The cost of one response, or which price is missing.
    pub fn cost(&self, model: &str, tokens: Tokens, terms: &Terms) -> Result<f64, String> {
        let missing = |what: &str| format!("the price file has no {what} for `{model}`");
        if let Some(entry) = self.entry(model) {
            return cost(&entry, tokens, terms).map_err(|key| missing(&key));
        }
        // Entries such as `provider/model` serve if they all agree.
        let suffix = format!("/{model}");
        let entries =
            self.0.keys().filter(|name| name.ends_with(&suffix)).filter_map(|it| self.entry(it));
        let costs: Vec<_> = entries.map(|entry| cost(&entry, tokens, terms)).collect();
        match costs.first().filter(|first| costs.iter().all(|other| other == *first)) {
            Some(agreed) => agreed.clone().map_err(|key| missing(&key)),
            None => Err(missing(if costs.is_empty() { "entry" } else { "single price" })),
        }
    }
}

fn rate(entry: &Rates, key: &str) -> Option<f64> {
    entry.get(key)?.as_f64().filter(|rate| *rate >= 0.0)
}

/// Fails with the key that is missing.
fn cost(entry: &Rates, tokens: Tokens, terms: &Terms) -> Result<f64, String> {
    let threshold = |key: &String| {
        let thousands =
            key.strip_prefix(INPUT)?.strip_prefix("_above_")?.strip_suffix("k_tokens")?;
        thousands.parse::<u64>().ok().filter(|limit| tokens.prompt() > limit.saturating_mul(1000))
    };
    let mut suffix = String::new();
    // A total of several responses says nothing of a prompt's length, so it gets the price for short ones.
    if !terms.is_total
        && let Some(limit) = entry.keys().filter_map(threshold).max()
    {
        suffix += &format!("_above_{limit}k_tokens");
    }
    if let Some(tier) = &terms.tier {
        suffix += &format!("_{tier}");
    }
    let long_write = terms.long_cache_write.min(tokens.cache_write);
    let own_rate = rate(entry, &format!("output_cost_per_reasoning_token{suffix}"));
    let reasoning = own_rate.map_or(0, |_| tokens.reasoning.min(tokens.output));
    let parts = [
        (INPUT, tokens.input),
        ("cache_read_input_token_cost", tokens.cache_read),
        ("cache_creation_input_token_cost", tokens.cache_write - long_write),
        ("cache_creation_input_token_cost_above_1hr", long_write),
        ("output_cost_per_token", tokens.output - reasoning),
        ("output_cost_per_reasoning_token", reasoning),
    ];
    let mut usd = 0.0;
    if terms.searches > 0 {
        let per_search =
            entry.get(SEARCH).and_then(|sizes| sizes["search_context_size_medium"].as_f64());
        usd += per_search.ok_or(SEARCH)? * terms.searches as f64;
    }
    for (key, count) in parts {
        if count > 0 {
            let key = format!("{key}{suffix}");
            usd += rate(entry, &key).ok_or(key)? * count as f64;
        }
    }
    Ok(usd)
}
