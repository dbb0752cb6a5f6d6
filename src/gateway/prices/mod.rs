//! Prices from a file in LiteLLM's JSON form. A price that the file lacks is never guessed.

mod calendar;
mod entry;
mod sellers;
mod terms;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;
use serde_json::value::RawValue;

use crate::error::{Code, Result};
use crate::input;
use crate::receipt::usage::Tokens;
pub use terms::{Billing, Terms};

const MAX_FILE: u64 = 32 << 20;
const INPUT: &str = "input_cost_per_token";
const TIERED: &str = "tiered_pricing";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cost {
    pub usd: f64,
    /// What was taken to be so, because neither the response nor the file says.
    pub assumptions: Vec<String>,
}

/// Each model's entry stays unparsed until it is needed, since a real file has thousands.
pub struct Prices(BTreeMap<String, Box<RawValue>>);

type Rates = serde_json::Map<String, Value>;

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
        if !prices.0.keys().any(|name| prices.entry(name).is_some()) {
            return Err(invalid(format!("no model has a number for `{INPUT}`")));
        }
        Ok(prices)
    }

    /// `None` also for an entry that only describes its model.
    fn entry(&self, name: &str) -> Option<Rates> {
        let entry: Rates = serde_json::from_str(self.0.get(name)?.get()).ok()?;
        let has_price = entry.get(INPUT).and_then(Value::as_f64).is_some_and(|rate| rate >= 0.0);
        (has_price || entry.contains_key(TIERED)).then_some(entry)
    }

    /// The entry of the seller that was asked, or else the model's own, or else every reseller's.
    fn entries(&self, model: &str, sellers: &[String]) -> Vec<Rates> {
        let sold = sellers.iter().find_map(|seller| self.entry(&format!("{seller}/{model}")));
        if let Some(entry) = sold.or_else(|| self.entry(model)) {
            return vec![entry];
        }
        let suffix = format!("/{model}");
        let names = self.0.keys().filter(|name| name.ends_with(&suffix));
        names.filter_map(|name| self.entry(name)).collect()
    }

    /// The cost of one response, or which price is missing.
    pub fn cost(&self, model: &str, tokens: Tokens, terms: &Terms) -> Result<Cost, String> {
        if terms.billing == Billing::Free {
            return Ok(Cost::default());
        }
        let missing = |what: &str| format!("the price file has no {what} for `{model}`");
        let sellers = terms.host().map(sellers::names).unwrap_or_default();
        let entries = self.entries(model, &sellers);
        let first = entries.first().ok_or_else(|| missing("entry"))?;
        let cost = entry::cost(first.clone(), tokens, terms);
        if entries[1..].iter().any(|other| entry::cost(other.clone(), tokens, terms) != cost) {
            return Err(missing("single price"));
        }
        let mut cost = cost.map_err(|what| missing(&what))?;
        // Some names have a family after them, as in `vertex_ai-anthropic_models`.
        let listed = first.get("litellm_provider").and_then(Value::as_str);
        if let Some(listed) = listed.and_then(|name| name.split('-').next())
            && !sellers.iter().any(|seller| seller == listed)
        {
            let host = terms.host().unwrap_or("the endpoint");
            cost.assumptions.push(format!("{host} charges what `{listed}` does"));
        }
        Ok(cost)
    }
}
