//! Works out one response's cost from one model's entry. Each step fails with what the entry lacks.

use serde_json::Value;

use super::{Billing, Cost, INPUT, Rates, TIERED, Terms, calendar, sellers};
use crate::receipt::usage::Tokens;

const SEARCH: &str = "search_context_cost_per_query";
const CACHE_READ: &str = "cache_read_input_token_cost";
const EXPLICIT_CACHE_READ: &str = "explicit_cache_read_input_token_cost";
const FACTORS: &str = "provider_specific_entry";

struct Pricing<'a> {
    entry: Rates,
    terms: &'a Terms,
    assumptions: Vec<String>,
}

pub fn cost(entry: Rates, tokens: Tokens, terms: &Terms) -> Result<Cost, String> {
    let mut pricing = Pricing { entry, terms, assumptions: Vec::new() };
    if let Some(tool) = &terms.paid_tool {
        return Err(format!("price of the provider's tool `{tool}`"));
    }
    if terms.billing == Billing::Unknown {
        pricing.assume("a refusal in a category that is not known is billed");
    }
    if terms.at.is_none() && calendar::matters(&pricing.entry) {
        pricing.assume("the prices are those of the time at which the transcript was read");
    }
    calendar::apply(&mut pricing.entry, terms.time())?;
    let tier = pricing.tier_suffix();
    let length = pricing.choose_length(terms.longest_prompt.unwrap_or(tokens.prompt()), &tier)?;
    let usd = pricing.of_tokens(tokens, &format!("{length}{tier}"))? * pricing.factor()?
        + pricing.of_searches()?
        + pricing.rate("input_cost_per_request").unwrap_or(0.0);
    Ok(Cost { usd, assumptions: pricing.assumptions })
}

fn number(value: &Value) -> Option<f64> {
    value.as_f64().filter(|number| *number >= 0.0)
}

impl Pricing<'_> {
    fn assume(&mut self, what: &str) {
        self.assumptions.push(what.into());
    }

    fn rate(&self, key: &str) -> Option<f64> {
        number(self.entry.get(key)?)
    }

    fn tier_suffix(&self) -> String {
        match self.terms.tier.as_deref() {
            None => String::new(),
            Some("batch") => "_batches".into(),
            // OpenAI has two names for this tier.
            Some("fast") if self.rate(&format!("{INPUT}_fast")).is_none() => "_priority".into(),
            Some(tier) => format!("_{tier}"),
        }
    }

    /// Takes the prices for a prompt of this length. Returns the suffix that their keys have.
    fn choose_length(&mut self, mut prompt: u64, tier: &str) -> Result<String, String> {
        let threshold = |key: &String| {
            let key = key.strip_suffix(tier).unwrap_or(key);
            let thousands =
                key.strip_prefix(INPUT)?.strip_prefix("_above_")?.strip_suffix("k_tokens")?;
            thousands.parse::<u64>().ok()
        };
        let thresholds: Vec<_> = self.entry.keys().filter_map(threshold).collect();
        let table = self.entry.remove(TIERED);
        if self.terms.is_total && (table.is_some() || !thresholds.is_empty()) {
            self.assume("the transcript gives only a total, so each prompt is taken to be short");
            prompt = 0;
        }
        if let Some(table) = table {
            // The ranges ascend, and each includes its end.
            let fits =
                |row: &&Value| number(&row["range"][1]).is_some_and(|end| prompt as f64 <= end);
            let row = table.as_array().and_then(|rows| rows.iter().find(fits)?.as_object());
            let row = row.ok_or(format!("range in {TIERED} that holds {prompt} tokens"))?;
            self.entry.retain(|key, _| !key.contains("token"));
            self.entry.extend(row.clone());
            return Ok(String::new());
        }
        // xAI's higher price starts at the threshold, and the others' just past it.
        if self.entry.get("litellm_provider").is_some_and(|name| name == "xai") {
            prompt = prompt.saturating_add(1);
        }
        let passed = thresholds.into_iter().filter(|it| prompt > it.saturating_mul(1000)).max();
        Ok(passed.map(|thousands| format!("_above_{thousands}k_tokens")).unwrap_or_default())
    }

    fn of_tokens(&self, tokens: Tokens, suffix: &str) -> Result<f64, String> {
        let terms = self.terms;
        let Tokens { mut input, cache_read, mut cache_write, mut output, reasoning } = tokens;
        let take = |from: &mut u64, count: u64| {
            let taken = count.min(*from);
            *from -= taken;
            taken
        };
        if terms.is_grounding {
            take(&mut input, terms.fetched_input);
        }
        // These kinds cost what text does, unless the entry has a price for them.
        let apart = |key: &'static str, from: &mut u64, count: u64| {
            let has_price = self.rate(key).or(self.rate(&format!("{key}{suffix}"))).is_some();
            (key, if has_price { take(from, count) } else { 0 })
        };
        // Many entries repeat the output's price for reasoning, and for the standard tier only.
        let reasoning_key = "output_cost_per_reasoning_token";
        let is_repeated = self.rate(reasoning_key) == self.rate("output_cost_per_token")
            && self.rate(&format!("{reasoning_key}{suffix}")).is_none();
        let is_explicit = terms.is_explicit_cache && self.rate(EXPLICIT_CACHE_READ).is_some();
        let parts = [
            apart("input_cost_per_audio_token", &mut input, terms.audio_input),
            apart("input_cost_per_image_token", &mut input, terms.image_input),
            (INPUT, input),
            (if is_explicit { EXPLICIT_CACHE_READ } else { CACHE_READ }, cache_read),
            (
                "cache_creation_input_token_cost_above_1hr",
                take(&mut cache_write, terms.long_cache_write),
            ),
            (
                "cache_creation_input_token_cost_above_12hr",
                take(&mut cache_write, terms.half_day_cache_write),
            ),
            ("cache_creation_input_token_cost", cache_write),
            apart(reasoning_key, &mut output, if is_repeated { 0 } else { reasoning }),
            apart("output_cost_per_audio_token", &mut output, terms.audio_output),
            apart("output_cost_per_image_token", &mut output, terms.image_output),
            ("output_cost_per_token", output),
        ];
        let mut usd = 0.0;
        for (key, count) in parts.into_iter().filter(|(_, count)| *count > 0) {
            let key = format!("{key}{suffix}");
            usd += self.rate(&key).ok_or(key)? * count as f64;
        }
        Ok(usd)
    }

    /// How many times dearer the speed and the region make each token.
    fn factor(&mut self) -> Result<f64, String> {
        let mut factor = 1.0;
        for name in [&self.terms.speed, &self.terms.region].into_iter().flatten() {
            let stated = self.entry.get(FACTORS).and_then(|factors| number(&factors[name]));
            factor *= stated.ok_or(format!("{FACTORS}.{name}"))?;
        }
        if let Some(key) = self.terms.host().and_then(sellers::uplift_key) {
            let has_others = self.entry.keys().any(|it| it.starts_with("regional_"));
            match self.rate(&key) {
                Some(uplift) => factor *= uplift,
                None if has_others => return Err(key),
                // Only newer models cost more in a region.
                None => self.assume("a model with no regional price costs the same in each region"),
            }
        }
        Ok(factor)
    }

    fn of_searches(&mut self) -> Result<f64, String> {
        let mut searches = self.terms.searches;
        if searches == 0 {
            return Ok(0.0);
        }
        let unit = self.entry.get("web_search_billing_unit");
        if self.terms.is_grounding && unit.is_none_or(|unit| unit != "per_query") {
            searches = 1;
        }
        let sizes = self.entry.get(SEARCH).and_then(Value::as_object).ok_or(SEARCH)?;
        let medium = sizes.get("search_context_size_medium").and_then(number).ok_or(SEARCH)?;
        if sizes.values().any(|price| number(price) != Some(medium)) {
            self.assume("web searches had the medium context size");
        }
        Ok(medium * searches as f64)
    }
}
