//! The several attempts behind one response of Anthropic's: a model may refuse and hand over to
//! another, and the provider may make further calls of its own.

use serde::Deserialize;
use serde_json::Value;

use super::MAX_NAME;
use crate::gateway::meter::{Beside, Exchange};
use crate::gateway::prices::{Billing, Terms};
use crate::receipt::usage::Tokens;
use crate::text;
use crate::transcript::iterations::{self, Iteration, Role};

/// Anthropic's price list says in which categories a refusal before any output is billed.
const BILLED: [&str; 3] = ["bio", "frontier_llm", "reasoning_extraction"];
const FREE: [&str; 3] = ["cyber", "cryptanalysis", "general_harms"];
const MAX_HANDOVERS: usize = 16;

#[derive(Default)]
pub struct Attempts {
    /// For each model that refused, in order, how that is billed if it had put out nothing.
    refusals: Vec<Billing>,
    /// The model that the response began with and its speed, if it handed over in mid-stream.
    opening: Option<(Option<String>, Option<String>)>,
}

/// How a refusal that came before any output is billed.
pub fn billing(category: &Value) -> Billing {
    match category.as_str() {
        None => Billing::Free,
        Some(name) if FREE.contains(&name) => Billing::Free,
        Some(name) if BILLED.contains(&name) => Billing::Billed,
        Some(_) => Billing::Unknown,
    }
}

/// The terms that hold for every call within the response.
fn shared(terms: &Terms) -> Terms {
    let Terms { tier, region, endpoint, at, .. } = terms.clone();
    Terms { tier, region, endpoint, at, ..Terms::default() }
}

impl Attempts {
    /// Takes in a content block of the type `fallback`.
    pub fn hand_over(&mut self, block: &Value, exchange: &mut Exchange) {
        let next = block["to"]["model"].as_str().map(|it| text::clip(it, MAX_NAME));
        let earlier = std::mem::replace(&mut exchange.model, next);
        if self.refusals.len() >= MAX_HANDOVERS {
            return;
        }
        self.refusals.push(billing(&block["trigger"]["category"]));
        if earlier == exchange.model {
            return;
        }
        // The counts so far were the earlier model's. They stand until the final usage has them.
        self.opening.get_or_insert((earlier.clone(), exchange.terms.speed.clone()));
        if let Some(tokens) = exchange.tokens.take() {
            let terms = exchange.terms.clone();
            exchange.terms = Terms { speed: terms.speed.clone(), ..shared(&terms) };
            exchange.beside.push(Beside { model: earlier, tokens, terms });
        }
    }

    /// Takes in `usage.iterations`, after the counts at the top. Returns whether it was understood.
    pub fn itemise(&self, list: &Value, exchange: &mut Exchange) -> bool {
        let Ok(list) = Option::<Vec<Iteration>>::deserialize(list) else { return false };
        let Some(list) = list.filter(|list| !list.is_empty()) else { return true };
        let top = exchange.tokens.unwrap_or_default();
        let (opening_model, opening_speed) = match &self.opening {
            Some(opening) => opening.clone(),
            None => (None, exchange.terms.speed.clone()),
        };
        let (mut answered, mut hour_cache_write) = (Tokens::default(), 0u64);
        let mut declining = Vec::new();
        exchange.beside.clear();
        for (role, iteration) in iterations::roles(&list, top) {
            let mut model = iteration.model.as_deref().map(|it| text::clip(it, MAX_NAME));
            let tokens = iteration.tokens();
            let mut terms =
                Terms { long_cache_write: iteration.hour_cache_write(), ..shared(&exchange.terms) };
            match role {
                Role::Answer => {
                    answered = answered.plus(tokens);
                    hour_cache_write = hour_cache_write.saturating_add(terms.long_cache_write);
                    let longest = &mut exchange.terms.longest_prompt;
                    *longest = Some(tokens.prompt()).max(*longest);
                    continue;
                }
                Role::Declined => {
                    model = model.or(opening_model.clone());
                    if declining.last() != Some(&model) {
                        declining.push(model.clone());
                    }
                    if tokens.output == 0 {
                        let refusal = self.refusals.get(declining.len() - 1);
                        terms.billing = refusal.copied().unwrap_or(Billing::Unknown);
                    }
                    terms.speed.clone_from(&opening_speed);
                }
                // A call that names no model is the answering model's own, at its speed.
                Role::Aside if model.is_none() => terms.speed.clone_from(&exchange.terms.speed),
                Role::Aside => {}
            }
            exchange.beside.push(Beside { model, tokens, terms });
        }
        let terms = &mut exchange.terms;
        terms.long_cache_write = terms.long_cache_write.max(hour_cache_write);
        if let Some(model) = iterations::fallback_model(&list) {
            exchange.model = Some(text::clip(model, MAX_NAME));
            exchange.tokens = Some(top.plus(answered.beyond(top)));
        }
        true
    }
}
