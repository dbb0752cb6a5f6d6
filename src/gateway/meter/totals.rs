//! The meter's arithmetic: pairs the transcript's responses with the wire's by id, and adds up
//! what counts against a budget.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::{Exchange, State, shared};
use crate::gateway::prices::{Cost, Prices, Terms};
use crate::plan::budget::Limits;
use crate::plan::model::Outline;
use crate::receipt::usage::{Counts, Tokens, round_usd};
use crate::receipt::{Limit, ModelSource, Problem, ProblemCode};
use crate::transcript::event_log::Claim;
use crate::transcript::summary::UNKNOWN;

const MAX_PROBLEMS: usize = 20;
/// How many responses in a row may break off before their usage, under a budget.
const MAX_UNCOUNTED: u32 = 5;
const MAX_RECENT: usize = 8192;
const MAX_ASSUMPTIONS: usize = 20;
const REQUESTED_MODEL: &str = "the model that was asked for is the one that answered";
const STANDARD_TERMS: &str = "the tier, the speed, the region and the cache's lifetime were the standard ones, no tool had a fee, and every refusal was billed";

/// What the transcript says of one id that the wire had.
#[derive(Default)]
pub struct Claimed {
    pub counts: Counts,
    /// Set if the transcript means the served model.
    pub model: Option<String>,
    pub place: Option<(String, u64)>,
}

#[derive(Default)]
pub struct Totals {
    pub limits: Limits,
    pub prices: Option<Prices>,
    /// Where the transcript's responses came from, if the CLI has only one endpoint.
    endpoint: Option<String>,
    pub exchanges: BTreeMap<u64, Exchange>,
    pub by_id: HashMap<String, Claimed>,
    /// Claims that can be compared only in total, since one witness has no id for them.
    pub anonymous: Counts,
    /// How many of their tokens the wire's total had room for.
    covered: u64,
    /// The tokens in and out of the wire's responses that none of those claims has equalled yet.
    unmatched: HashMap<(u64, u64), u32>,
    /// Whether one of those claims equalled no response.
    pub has_stray_claim: bool,
    wire_lacks_ids: bool,
    /// Claims of responses that never passed the gateway.
    pub unwitnessed: Counts,
    pub unwitnessed_problems: Vec<Problem>,
    /// The latest of those by id and model, which a later record may raise.
    recent: HashMap<(String, String), Tokens>,
    pub wire: Spent,
    pub beside: Spent,
    uncounted: u32,
    /// This run's part in a shared budget's total.
    reported: shared::Spent,
    /// A breach that no total shows.
    fault: Option<(Limit, String)>,
}

#[derive(Default)]
pub struct Spent {
    pub tokens: u64,
    pub usd: f64,
    /// Why the cost is not known, if it is not.
    pub unpriced: Option<String>,
    pub assumptions: BTreeSet<String>,
}

/// Some tokens, with their cost or the reason why that is not known.
pub struct Priced {
    pub tokens: Tokens,
    pub cost: Result<Cost, String>,
}

impl Spent {
    /// Replaces one response's part in the total.
    fn change(&mut self, from: Priced, to: Priced) {
        self.tokens =
            self.tokens.saturating_sub(from.tokens.total()).saturating_add(to.tokens.total());
        self.usd -= from.cost.map_or(0.0, |cost| cost.usd);
        self.add_cost(to.cost);
    }

    pub fn add_cost(&mut self, cost: Result<Cost, String>) {
        match cost {
            Ok(Cost { usd, assumptions }) => {
                self.usd += usd;
                if self.assumptions.len() < MAX_ASSUMPTIONS {
                    self.assumptions.extend(assumptions);
                }
            }
            Err(why) => _ = self.unpriced.get_or_insert(why),
        }
    }
}

/// What one model used within a response.
pub struct Part<'a> {
    pub model: &'a str,
    pub source: ModelSource,
    pub counts: Counts,
    terms: &'a Terms,
}

impl Exchange {
    pub fn is_response(&self) -> bool {
        let has_begun = self.id.is_some() || self.model.is_some() || self.tokens.is_some();
        has_begun && self.state != State::Refused
    }

    fn named_model(&self) -> Option<&str> {
        let requested = self.requested.as_deref().filter(|_| self.is_response());
        self.model.as_deref().or(requested)
    }

    pub fn model_name(&self) -> &str {
        self.named_model().unwrap_or(UNKNOWN)
    }

    pub fn counts(&self) -> Counts {
        Counts { responses: self.is_response().into(), tokens: self.tokens.unwrap_or_default() }
    }

    /// With what was used beside the response.
    pub fn all_counts(&self) -> Counts {
        self.parts().map(|part| part.counts).sum()
    }

    /// The response itself, and then what was used beside it.
    pub fn parts(&self) -> impl Iterator<Item = Part<'_>> {
        let is_assumed = self.model.is_none() && self.requested.is_some();
        let source =
            if is_assumed { ModelSource::Requested } else { ModelSource::ProviderResponse };
        let own =
            Part { model: self.model_name(), source, counts: self.counts(), terms: &self.terms };
        let beside = self.beside.iter().map(move |call| Part {
            model: call.model.as_deref().unwrap_or(self.model_name()),
            source,
            counts: Counts { responses: 0, tokens: call.tokens },
            terms: &call.terms,
        });
        [own].into_iter().chain(beside)
    }
}

impl Totals {
    pub fn new(limits: Limits, prices: Option<Prices>, outline: &Outline) -> Self {
        let endpoint = match &outline.endpoints[..] {
            [only] => Some(only.clone()),
            _ => None,
        };
        Self { limits, prices, endpoint, ..Self::default() }
    }

    pub fn requests(&self) -> u64 {
        self.exchanges.last_key_value().map_or(0, |(last, _)| *last)
    }

    fn priced(&self, part: &Part, assumption: Option<&str>) -> Priced {
        let tokens = part.counts.tokens;
        let Some(prices) = self.prices.as_ref().filter(|_| !tokens.is_zero()) else {
            return Priced { tokens, cost: Ok(Cost::default()) };
        };
        let mut cost = prices.cost(part.model, tokens, part.terms);
        if let Ok(Cost { assumptions, .. }) = &mut cost {
            assumptions.extend(assumption.map(Into::into));
            if part.source == ModelSource::Requested {
                assumptions.push(REQUESTED_MODEL.into());
            }
        }
        Priced { tokens, cost }
    }

    /// Prices counts that only the transcript has. `is_total` says that they are of several responses.
    pub fn priced_from_transcript(
        &self,
        model: &str,
        source: ModelSource,
        tokens: Tokens,
        is_total: bool,
    ) -> Priced {
        let terms = &Terms { is_total, endpoint: self.endpoint.clone(), ..Terms::default() };
        let counts = Counts { responses: 0, tokens };
        self.priced(&Part { model, source, counts, terms }, Some(STANDARD_TERMS))
    }

    /// The model in a response that the run must not use; `Some(None)` if it names none.
    pub fn barred<'a>(&self, exchange: &'a Exchange) -> Option<Option<&'a str>> {
        let is_whole = matches!(exchange.state, State::Finished | State::Unread);
        if exchange.named_model().is_none() {
            return (is_whole && !self.limits.require_model.is_empty()).then_some(None);
        }
        let mut models = exchange.parts().map(|part| part.model);
        models.find(|model| !self.limits.admits_model(model)).map(Some)
    }

    fn spent_on(&self, exchange: &Exchange) -> Priced {
        let mut sum = Priced { tokens: Tokens::default(), cost: Ok(Cost::default()) };
        for part in exchange.parts() {
            let more = self.priced(&part, None);
            sum.tokens = sum.tokens.plus(more.tokens);
            sum.cost = sum.cost.and_then(|cost| {
                let more = more.cost?;
                let assumptions = [cost.assumptions, more.assumptions].concat();
                Ok(Cost { usd: cost.usd + more.usd, assumptions })
            });
        }
        sum
    }

    /// The limit that needs each response's usage, if there is one.
    fn limit_on_usage(&self) -> Option<Limit> {
        if self.limits.max_tokens.is_some() {
            Some(Limit::Tokens)
        } else if self.limits.max_cost_usd.is_some() {
            Some(Limit::Cost)
        } else {
            None
        }
    }

    fn wrong_model(&mut self, model: Option<&str>) {
        let wanted = self.limits.require_model.join("` or `");
        let why = match model {
            Some(model) => format!("`{model}` answered, and `{wanted}` is required"),
            None => format!("the served model is unknown, and `{wanted}` is required"),
        };
        self.fault.get_or_insert((Limit::Model, why));
    }

    pub fn witness(&mut self, exchange: Exchange) {
        let before =
            self.spent_on(self.exchanges.get(&exchange.request).unwrap_or(&Exchange::default()));
        self.wire.change(before, self.spent_on(&exchange));
        if let Some(model) = self.barred(&exchange) {
            self.wrong_model(model);
        }
        match exchange.state {
            State::Finished => self.uncounted = 0,
            State::Unread => self.uncounted = MAX_UNCOUNTED,
            State::Cut if exchange.is_response() && exchange.tokens.is_none() => {
                self.uncounted += 1
            }
            _ => {}
        }
        if self.uncounted >= MAX_UNCOUNTED
            && let Some(limit) = self.limit_on_usage()
        {
            let why = "a response gave no usage, so the budget cannot be held";
            self.fault.get_or_insert((limit, why.into()));
        }
        match &exchange.id {
            Some(id) => _ = self.by_id.entry(id.clone()).or_default(),
            None => {
                self.wire_lacks_ids |= exchange.is_response() || exchange.state == State::Unread
            }
        }
        let was_finished =
            self.exchanges.get(&exchange.request).is_some_and(|it| it.state == State::Finished);
        if exchange.state == State::Finished
            && !was_finished
            && let Some(tokens) = exchange.tokens
        {
            *self.unmatched.entry((tokens.prompt(), tokens.output)).or_default() += 1;
        }
        self.exchanges.insert(exchange.request, exchange);
    }

    /// Returns whether the gateway saw the response too, as far as can be told yet.
    pub fn claim(&mut self, claim: &Claim) -> bool {
        let served = (claim.source != ModelSource::Requested && claim.model != UNKNOWN)
            .then_some(claim.model);
        if let Some(claimed) = self.by_id.get_mut(claim.id) {
            claimed.counts.add(claim.counts);
            claimed.model = served.map(Into::into);
            claimed.place = claim.origin.map(|origin| (origin.file.clone(), origin.offset));
            return true;
        } else if self.requests() > 0 && (claim.id.is_empty() || self.wire_lacks_ids) {
            self.anonymous.add(claim.counts);
            let tokens = claim.counts.tokens;
            match self.unmatched.get_mut(&(tokens.prompt(), tokens.output)) {
                Some(left @ 1..) => *left -= 1,
                _ => self.has_stray_claim |= !tokens.is_zero(),
            }
            // What the gateway could not read, or never saw, is still priced from the transcript.
            let covered = self.covered.saturating_add(tokens.total());
            if self.wire.tokens > 0 && covered <= self.wire.tokens {
                self.covered = covered;
                return true;
            }
        } else {
            self.unwitnessed.add(claim.counts);
            if claim.counts.responses > 0 && self.unwitnessed_problems.len() < MAX_PROBLEMS {
                let why = format!("the gateway never saw the response `{}`", claim.id);
                let place = claim.origin.map(|origin| (origin.file.clone(), origin.offset));
                self.unwitnessed_problems.push(problem(
                    ProblemCode::ResponseUnwitnessed,
                    place,
                    why,
                ));
            }
        }
        self.spend_beside(claim);
        if !self.limits.require_model.is_empty()
            && served.is_none_or(|it| !self.limits.admits_model(it))
        {
            self.wrong_model(served);
        }
        false
    }

    fn spend_beside(&mut self, claim: &Claim) {
        let key = (claim.id.to_owned(), claim.model.to_owned());
        let before = match self.recent.get(&key) {
            Some(&earlier) if claim.counts.responses == 0 => earlier,
            _ => Tokens::default(),
        };
        let after = before.plus(claim.counts.tokens);
        if self.prices.is_some() && !claim.id.is_empty() {
            if self.recent.len() >= MAX_RECENT {
                self.recent.clear();
            }
            self.recent.insert(key, after);
        }
        let is_total = claim.id.is_empty() && claim.counts.responses != 1;
        let [before, after] = [before, after]
            .map(|it| self.priced_from_transcript(claim.model, claim.source, it, is_total));
        self.beside.change(before, after);
    }

    /// The tokens and the dollars that count against the limits.
    pub fn spent(&self) -> (u64, f64) {
        (
            self.wire.tokens.saturating_add(self.beside.tokens),
            round_usd(self.wire.usd + self.beside.usd),
        )
    }

    /// Adds what the run has spent to a shared budget's total, and notes if that is passed.
    pub fn share(&mut self) {
        let (Some(budget), spent) = (&self.limits.shared, self.spent()) else { return };
        let breach = match shared::change(budget, self.reported, spent) {
            Ok(total) => shared::breach(budget, total),
            Err(error) => {
                self.limit_on_usage().zip(Some(format!("the batch's total is lost: {error}")))
            }
        };
        self.reported = spent;
        self.fault = self.fault.take().or(breach);
    }

    /// The limit that the run has passed, and how.
    pub fn breach(&self) -> Option<(Limit, String)> {
        let (tokens, usd) = self.spent();
        if self.fault.is_some() {
            return self.fault.clone();
        }
        if let Some(limit) = self.limits.max_tokens
            && tokens > limit
        {
            let why =
                format!("{tokens} tokens were used, {} over the limit of {limit}", tokens - limit);
            return Some((Limit::Tokens, why));
        }
        let limit = self.limits.max_cost_usd?;
        if usd > limit {
            let why =
                format!("${usd} was spent, ${} over the limit of ${limit}", round_usd(usd - limit));
            return Some((Limit::Cost, why));
        }
        let unpriced = self.wire.unpriced.as_ref().or(self.beside.unpriced.as_ref())?;
        Some((Limit::Cost, format!("{unpriced}, so the budget cannot be held")))
    }
}

pub fn problem(code: ProblemCode, place: Option<(String, u64)>, why: String) -> Problem {
    let (file, offset) = place.unzip();
    Problem { file, offset, ..code.plain().because(why) }
}
