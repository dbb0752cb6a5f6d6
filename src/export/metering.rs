//! Makes the steps' token counts agree with the receipt: the gateway's record stands where the
//! receipt rests on it, and what belongs to no step is stated apart.

use std::collections::{BTreeMap, HashMap, VecDeque};

use super::conversation::Thread;
use crate::error::{Context, Result};
use crate::gateway::meter::Exchange;
use crate::receipt::usage::Tokens;
use crate::receipt::{GatewayStatus, Receipt, SideCall};
use crate::redact::Redactor;
use crate::session::RunDir;
use crate::transcript::event;

/// The receipt's tokens that are in no step.
#[derive(Default)]
pub struct Rest {
    /// Responses that only the gateway saw.
    pub side_calls: Vec<SideCall>,
    /// Known only as part of a total.
    pub unitemised: Tokens,
}

impl Rest {
    fn tokens(&self) -> Tokens {
        self.side_calls.iter().fold(self.unitemised, |sum, call| sum.plus(call.usage.tokens))
    }
}

pub fn reconcile(
    threads: &mut [Thread],
    receipt: &Receipt,
    dir: &RunDir,
    redactor: &Redactor,
    notes: &mut Vec<String>,
) -> Result<Rest> {
    let gateway = receipt.gateway.as_ref();
    let witness = gateway.filter(|it| it.status == GatewayStatus::Used && it.reason.is_none());
    let mut wire = if witness.is_some() { wire(dir)? } else { HashMap::new() };
    let tells_ids = !wire.is_empty() && !wire.contains_key("");
    let mut itemised = Tokens::default();
    let steps = threads.iter_mut().flat_map(|thread| &mut thread.steps);
    for response in steps.filter_map(|step| step.response.as_mut()) {
        if tells_ids && !response.id.is_empty() {
            // The receipt does not count a response that the gateway never saw.
            let seen = wire.get_mut(&response.id).and_then(VecDeque::pop_front).unwrap_or_default();
            response.tokens = seen.tokens;
            if let Some(model) = seen.model {
                (response.model, response.is_requested) = (redactor.text(&model).into(), false);
            }
        }
        itemised = itemised.plus(response.tokens.unwrap_or_default());
    }
    let side_calls = gateway.and_then(|it| it.side_calls.clone()).unwrap_or_default();
    let mut rest = Rest { side_calls, ..Rest::default() };
    if let Some(total) = receipt.figures.counts() {
        let listed = itemised.plus(rest.tokens());
        rest.unitemised = total.tokens.beyond(listed);
        if listed.total() > total.tokens.total() {
            notes.push("The transcript's steps claim more tokens than the totals, which are the receipt's.".into());
        }
        // The two witnesses may split the same tokens differently.
        if listed.total() >= total.tokens.total() {
            rest.unitemised = Tokens::default();
        }
    }
    Ok(rest)
}

/// The gateway's responses by id. Some proxies give them all the same one.
fn wire(dir: &RunDir) -> Result<HashMap<String, VecDeque<Exchange>>> {
    let mut latest = BTreeMap::new();
    let keep = |line: Option<Exchange>| latest.extend(line.map(|it| (it.request, it)));
    event::each(&dir.wire(), keep).store("read", &dir.wire())?;
    let mut by_id = HashMap::<_, VecDeque<_>>::new();
    for exchange in latest.into_values().filter(Exchange::is_response) {
        by_id.entry(exchange.id.clone().unwrap_or_default()).or_default().push_back(exchange);
    }
    Ok(by_id)
}
