//! Closes the account. The wire's figures stand where there are any, and the transcript is
//! checked against them.

use std::collections::BTreeMap;

use tracing::info;

use super::totals::{Part, Totals, problem};
use super::{Exchange, Failure, Meter, State};
use crate::plan::model::Outline;
use crate::receipt::usage::{Accuracy, Counts, SideCalls, Usage, round_usd};
use crate::receipt::{
    Budget, CostSource, Figures, GatewayReport, GatewayStatus, Model, ModelError, Problem,
    ProblemCode, SideCall,
};
use crate::transcript::summary::UNKNOWN;

const MAX_LISTED: usize = 100;

#[derive(Default)]
pub struct Reconciled {
    pub gateway: Option<GatewayReport>,
    pub budget: Option<Budget>,
    /// How a limit was passed.
    pub breach: Option<String>,
    /// How the run's last model request failed.
    pub last_failure: Option<Failure>,
    pub problems: Vec<Problem>,
    pub warnings: Vec<String>,
}

impl Meter {
    /// Corrects `figures`, which are the transcript's. A gateway that `is_partial` may be passed by.
    pub fn reconcile(
        &self,
        figures: &mut Figures,
        outline: &Outline,
        is_partial: bool,
    ) -> Reconciled {
        let totals = &mut self.lock().totals;
        let mut reconciled = Reconciled::default();
        let mut report = report(totals, outline);
        let is_mixed =
            is_partial && report.status == GatewayStatus::Used && has_unrouted(totals, figures);
        if is_mixed {
            report.reason =
                Some("some responses may have come from a provider that has no route".into());
            take_larger(totals, figures);
        } else if report.status == GatewayStatus::Used {
            prefer_wire(totals, figures, &mut report, &mut reconciled.problems);
        } else {
            spend_side_calls(totals, figures);
        }
        info!(
            gateway = ?report.status,
            why = report.reason,
            requests = report.requests,
            problems = reconciled.problems.len(),
            "compared the gateway's figures with the transcript's"
        );
        if totals.prices.is_some() && !is_mixed {
            let spent =
                if report.status == GatewayStatus::Used { &totals.wire } else { &totals.beside };
            if let Some(why) = &spent.unpriced {
                reconciled.warnings.push(why.clone());
            } else if figures
                .usage
                .is_some_and(|usage| usage.accuracy == Accuracy::Exact || spent.tokens > 0)
            {
                (figures.cost_usd, figures.cost_source) =
                    (Some(round_usd(spent.usd)), Some(CostSource::PriceFile));
                figures.cost_assumptions = spent.assumptions.iter().cloned().collect();
            }
        }
        let (exceeded, breach) = totals.breach().unzip();
        let ((tokens, usd), limits) = (totals.spent(), &totals.limits);
        let is_priced = totals.wire.unpriced.is_none() && totals.beside.unpriced.is_none();
        let budget = limits.any().then(|| Budget {
            max_tokens: limits.max_tokens,
            max_cost_usd: limits.max_cost_usd,
            require_model: limits.require_model.clone(),
            exceeded,
            overshoot_tokens: limits.max_tokens.map(|limit| tokens.saturating_sub(limit)),
            overshoot_usd: match limits.max_cost_usd {
                Some(limit) if is_priced => Some(round_usd((usd - limit).max(0.0))),
                _ => None,
            },
        });
        let last_failure =
            totals.exchanges.values().next_back().and_then(|last| last.error.clone());
        Reconciled { gateway: Some(report), budget, breach, last_failure, ..reconciled }
    }
}

fn report(totals: &Totals, outline: &Outline) -> GatewayReport {
    let exchanges = || totals.exchanges.values();
    let is_unreadable = exchanges().any(|it| it.state == State::Unread)
        && exchanges().all(|it| it.tokens.is_none());
    let (status, reason) = match &outline.off {
        Some(why) => (GatewayStatus::Off, Some(why.as_str())),
        None if totals.requests() == 0 => {
            (GatewayStatus::Unused, Some("no model request reached it"))
        }
        None if is_unreadable => {
            (GatewayStatus::Unused, Some("it could read no usage from the responses"))
        }
        None => (GatewayStatus::Used, None),
    };
    let mut errors = BTreeMap::<&Failure, u64>::new();
    let mut errors_omitted = 0;
    for failure in exchanges().filter_map(|it| it.error.as_ref()) {
        if errors.len() < MAX_LISTED || errors.contains_key(failure) {
            *errors.entry(failure).or_default() += 1;
        } else {
            errors_omitted += 1;
        }
    }
    // An account's region may have led requests elsewhere than was planned.
    let mut endpoints = outline.endpoints.clone();
    for endpoint in exchanges().filter_map(|it| it.terms.endpoint.as_ref()) {
        if !endpoints.contains(endpoint) {
            endpoints.push(endpoint.clone());
        }
    }
    let error = |(failure, count): (&Failure, u64)| ModelError {
        http_status: failure.http_status,
        message: failure.message.clone(),
        count,
    };
    GatewayReport {
        status,
        reason: reason.map(Into::into),
        endpoints,
        requests: totals.requests(),
        errors: errors.into_iter().map(error).collect(),
        errors_omitted,
        side_calls: None,
        side_calls_omitted: 0,
    }
}

/// Without the wire, the calls that a CLI records only in its totals are known at the very end.
fn spend_side_calls(totals: &mut Totals, figures: &Figures) {
    let total = figures.counts().map_or(0, |it| it.tokens.total());
    let mut rest = total.saturating_sub(totals.beside.tokens);
    totals.beside.tokens += rest;
    for model in figures.models.iter().flatten().rev().filter(|it| it.usage.responses == 0) {
        if let Some(left) = rest.checked_sub(model.usage.tokens.total()) {
            rest = left;
            let priced =
                totals.priced_from_transcript(&model.name, model.source, model.usage.tokens, true);
            totals.beside.add_cost(priced.cost);
        }
    }
    if rest > 0 {
        totals
            .beside
            .unpriced
            .get_or_insert("the model of the CLI's side calls is not known".into());
    }
}

fn sum<'a>(exchanges: impl IntoIterator<Item = &'a &'a Exchange>) -> Counts {
    exchanges.into_iter().map(|exchange| exchange.all_counts()).sum()
}

/// Whether the transcript has use, or tells of side calls, that the wire does not explain.
fn has_unrouted(totals: &Totals, figures: &Figures) -> bool {
    let lacks_side_calls = figures.usage.is_some_and(|usage| {
        usage.side_calls == SideCalls::Unrecorded
            && usage.counts().is_some_and(|it| it.tokens.total() >= totals.wire.tokens)
    });
    let is_explained =
        !totals.has_stray_claim || totals.anonymous.tokens.total() == totals.wire.tokens;
    totals.unwitnessed != Counts::default() || !is_explained || lacks_side_calls
}

/// Each witness may have missed some responses, so neither gives more than a lower bound.
fn take_larger(totals: &Totals, figures: &mut Figures) {
    let recorded = figures.counts().unwrap_or_default();
    let mut total = recorded;
    if recorded.tokens.total() < totals.wire.tokens {
        let responses: Vec<_> = totals.exchanges.values().filter(|it| it.is_response()).collect();
        let models = figures.models.insert(models(&responses));
        total = models.iter().map(|model| model.usage).sum();
    }
    info!(why = "a provider with no route may have been used", "the usage is a lower bound");
    figures.usage = Some(Usage::new(total, Accuracy::LowerBound, SideCalls::Unrecorded));
    (figures.cost_usd, figures.cost_source) = (None, None);
}

fn prefer_wire(
    totals: &Totals,
    figures: &mut Figures,
    report: &mut GatewayReport,
    problems: &mut Vec<Problem>,
) {
    let responses: Vec<_> = totals.exchanges.values().filter(|it| it.is_response()).collect();
    let is_whole =
        totals.exchanges.values().all(|it| matches!(it.state, State::Finished | State::Refused));
    let (claimed, mut unclaimed): (Vec<_>, Vec<_>) = responses.iter().partition(|exchange| {
        let claimed = exchange.id.as_ref().and_then(|id| totals.by_id.get(id));
        claimed.is_some_and(|claimed| claimed.counts != Counts::default())
    });
    problems.extend(totals.unwitnessed_problems.iter().cloned());
    problems.extend(contradictions(totals, &claimed, figures).take(MAX_LISTED));

    let (rest, anonymous) = (sum(&unclaimed).tokens.total(), totals.anonymous.tokens.total());
    if anonymous > rest && is_whole {
        let why =
            format!("the transcript has {} tokens more than the gateway saw", anonymous - rest);
        problems.push(problem(ProblemCode::ResponseContradicted, None, why));
    } else if anonymous > 0 && anonymous >= rest {
        unclaimed.clear();
    }
    if anonymous == 0 || unclaimed.is_empty() {
        let call = |it: &&Exchange| SideCall {
            id: it.id.clone(),
            model: it.model_name().into(),
            usage: it.all_counts(),
        };
        report.side_calls = Some(unclaimed.iter().take(MAX_LISTED).map(call).collect());
        report.side_calls_omitted = unclaimed.len().saturating_sub(MAX_LISTED) as u64;
    }

    let models = models(&responses);
    let total: Counts = models.iter().map(|model| model.usage).sum();
    // The CLI's own cost stands only for the very tokens that it counted.
    let recorded = figures.counts();
    if recorded.is_none_or(|it| it.tokens.total() != total.tokens.total()) || !problems.is_empty() {
        (figures.cost_usd, figures.cost_source) = (None, None);
    }
    // A CLI's totals may know of use that the gateway could not read.
    let has_more =
        problems.is_empty() && recorded.is_some_and(|it| it.tokens.total() > total.tokens.total());
    let shortfall = if !is_whole {
        Some("a response broke off or gave no usage")
    } else if totals.unwitnessed != Counts::default() {
        Some("the transcript has responses that never passed the gateway")
    } else if anonymous > rest || has_more {
        Some("the transcript has more tokens than the gateway saw")
    } else {
        None
    };
    let mut accuracy = Accuracy::Exact;
    if let Some(why) = shortfall {
        info!(why, "the usage is a lower bound");
        accuracy = Accuracy::LowerBound;
    }
    let side_calls = if unclaimed.is_empty() { SideCalls::None } else { SideCalls::Listed };
    figures.usage = Some(Usage::new(total, accuracy, side_calls));
    figures.models = Some(models);
    if let Some(evidence) = &mut figures.evidence {
        evidence.status =
            problems.iter().map(|it| it.code.status()).fold(evidence.status, Ord::max);
        evidence.problems.extend(problems.iter().cloned());
    }
}

/// In the order in which they first answered.
fn models(responses: &[&Exchange]) -> Vec<Model> {
    let mut models: Vec<Model> = Vec::new();
    for Part { model: name, source, counts: usage, .. } in
        responses.iter().flat_map(|it| it.parts())
    {
        let is_known = models.iter().any(|model| model.name == name);
        let name = if is_known || models.len() < MAX_LISTED { name } else { UNKNOWN };
        match models.iter_mut().find(|model| model.name == name && model.source == source) {
            Some(model) => model.usage.add(usage),
            None => models.push(Model { name: name.into(), source, usage }),
        }
    }
    models
}

fn contradictions<'a>(
    totals: &'a Totals,
    claimed: &[&'a Exchange],
    figures: &Figures,
) -> impl Iterator<Item = Problem> + use<'a> {
    // Some proxies give every response the same id.
    let mut by_id = BTreeMap::<&str, Vec<&Exchange>>::new();
    for exchange in claimed {
        by_id.entry(exchange.id.as_deref().unwrap_or_default()).or_default().push(exchange);
    }
    // A transcript that is known to be partial may fall short of the wire.
    let may_lag = figures.evidence.as_ref().is_none_or(|it| !it.problems.is_empty());
    by_id.into_iter().filter_map(move |(id, group)| {
        let (claim, wire) = (totals.by_id.get(id)?, sum(&group));
        // Some CLIs record only the counts at the top of a response.
        let top: Counts = group.iter().map(|it| it.counts()).sum();
        let [said, seen, top] =
            [claim.counts, wire, top].map(|it| (it.tokens.prompt(), it.tokens.output));
        let is_final = group.iter().all(|it| it.state == State::Finished);
        let exceeds = said.0 > seen.0 || said.1 > seen.1;
        let lags =
            said != seen && said != top && !may_lag && claim.counts.responses >= wire.responses;
        let other_model = claim.model.as_ref().filter(|model| {
            group.iter().all(|it| it.model.is_some() && it.parts().all(|part| part.model != *model))
        });
        let why = match other_model {
            Some(model) => format!("`{id}` came from `{}`, not `{model}`", group[0].model_name()),
            None if is_final && (exceeds || lags) => {
                format!(
                    "`{id}` had {} tokens in and {} out, not {} and {}",
                    seen.0, seen.1, said.0, said.1
                )
            }
            None => return None,
        };
        Some(problem(ProblemCode::ResponseContradicted, claim.place.clone(), why))
    })
}
