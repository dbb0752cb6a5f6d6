//! The running account of a run's model use, from two witnesses: what the gateway saw on the wire,
//! and what the transcript claims. It holds the budgets, and the agent cannot touch its record.

mod reconcile;
pub mod shared;
mod totals;

use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tracing::{debug, info, warn};

use super::prices::{Prices, Terms};
use crate::files::lines;
use crate::plan::budget::Limits;
use crate::plan::model::Outline;
use crate::receipt::Limit;
use crate::receipt::usage::{Counts, Tokens};
use crate::session::stored::{self, Stamped};
use crate::transcript::event_log::{Claim, ClaimListener};
pub use reconcile::Reconciled;
use totals::Totals;

const MAX_REQUESTS: u64 = 100_000;
/// How long a CLI that is past its budget has to finish without another request.
const LAST_WORD: Duration = Duration::from_secs(3);

/// One model request, as far as it has got. The record holds a line for each change.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Exchange {
    pub request: u64,
    pub state: State,
    pub id: Option<String>,
    pub model: Option<String>,
    /// The model that was asked for, in a kind of call whose response names none.
    pub requested: Option<String>,
    pub tokens: Option<Tokens>,
    pub terms: Terms,
    pub beside: Vec<Beside>,
    pub error: Option<Failure>,
}

/// A call within a response that its counts leave out: to an advisor, for compaction, or to a
/// model that refused. Older records hold the first two fields as a list, so their order matters.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Beside {
    /// `None` for the response's own model.
    pub model: Option<String>,
    pub tokens: Tokens,
    #[serde(default)]
    pub terms: Terms,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    #[default]
    Open,
    /// The request never reached the provider, or was turned down, so nothing was used.
    Refused,
    /// It broke off, so more may have been used than was seen.
    Cut,
    /// It was answered in a form that gave no final usage.
    Unread,
    Finished,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Failure {
    pub http_status: Option<u16>,
    pub message: String,
}

pub struct Meter {
    inner: Mutex<Inner>,
    /// Wakes the supervisor when the deadline changes.
    pub alarm: Notify,
    on_request: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

struct Inner {
    totals: Totals,
    path: PathBuf,
    record: Option<File>,
    deadline: Option<Instant>,
}

impl Inner {
    fn write(&mut self, exchange: &Exchange) -> io::Result<()> {
        let mut file = match self.record.take() {
            Some(file) => file,
            None => {
                let mut file =
                    OpenOptions::new().create(true).append(true).mode(0o600).open(&self.path)?;
                // A failed write may have left half a line.
                if file.metadata()?.len() > 0 {
                    file.write_all(b"\n")?;
                }
                file
            }
        };
        file.write_all(stored::to_line(exchange)?.as_bytes())?;
        self.record = Some(file);
        Ok(())
    }
}

impl Meter {
    /// Starts an account, or continues from the record that a killed supervisor left.
    pub fn open(
        path: &Path,
        limits: Limits,
        prices: Option<Prices>,
        outline: &Outline,
    ) -> io::Result<Self> {
        let mut totals = Totals::new(limits, prices, outline);
        match File::open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            file => lines::each(file?, |_, line| {
                if let Some(line) = line
                    && let Ok(exchange) = serde_json::from_slice::<Stamped<_>>(line)
                {
                    totals.witness(exchange.body);
                }
                true
            })?,
        }
        let inner = Inner { totals, path: path.to_owned(), record: None, deadline: None };
        Ok(Self { inner: Mutex::new(inner), alarm: Notify::new(), on_request: OnceLock::new() })
    }

    /// Each request ends a step of the run.
    pub fn announce_requests_to(&self, listener: Box<dyn Fn() + Send + Sync>) {
        let _ = self.on_request.set(listener);
    }

    fn lock(&self) -> MutexGuard<'_, Inner> {
        stockade_keeper::sys::lock(&self.inner)
    }

    /// When the run must be ended, if a limit is passed.
    pub fn deadline(&self) -> Option<Instant> {
        self.lock().deadline
    }

    fn end_within(&self, inner: &mut Inner, time: Duration) {
        if inner.deadline.is_none()
            && let Some((limit, why)) = inner.totals.breach()
        {
            info!(?limit, why, within = ?time, "a limit is passed, so the run must end");
        }
        let due = Instant::now() + time;
        inner.deadline = Some(inner.deadline.map_or(due, |earlier| earlier.min(due)));
        self.alarm.notify_one();
    }

    /// What the gateway has seen.
    pub fn witnessed(&self) -> Counts {
        self.lock().totals.exchanges.values().map(Exchange::all_counts).sum()
    }

    pub fn requires_model(&self) -> bool {
        !self.lock().totals.limits.require_model.is_empty()
    }

    /// Records a new request, or says why there may be no more.
    pub fn admit(&self, endpoint: String, requested: Option<String>) -> Result<Exchange, String> {
        let mut inner = self.lock();
        inner.totals.share();
        if let Some((_, why)) = inner.totals.breach() {
            self.end_within(&mut inner, Duration::ZERO);
            return Err(why);
        }
        let at = Some(jiff::Timestamp::now().as_second());
        let terms = Terms { endpoint: Some(endpoint), at, ..Terms::default() };
        let request = inner.totals.requests() + 1;
        let exchange = Exchange { request, requested, terms, ..Exchange::default() };
        if exchange.request > MAX_REQUESTS {
            return Err(format!("limit_exceeded: a run may make {MAX_REQUESTS} model requests"));
        }
        inner.write(&exchange).map_err(|error| format!("store_failure: {error}"))?;
        inner.totals.witness(exchange.clone());
        if let Some(on_request) = self.on_request.get() {
            on_request();
        }
        Ok(exchange)
    }

    /// Notes how far a request has got. Returns whether the agent may have its response.
    pub fn update(&self, exchange: &Exchange) -> bool {
        let mut inner = self.lock();
        // After a crash, a line that could not be written makes the figures a lower bound.
        if let Err(error) = inner.write(exchange) {
            warn!(%error, "cannot write the meter's record");
        }
        inner.totals.witness(exchange.clone());
        inner.totals.share();
        let is_open = exchange.state == State::Open;
        let is_barred = inner.totals.barred(exchange).is_some();
        match inner.totals.breach() {
            Some((Limit::Model, _)) if is_barred && !is_open => {
                self.end_within(&mut inner, Duration::ZERO)
            }
            Some(_) if is_barred || !is_open => self.end_within(&mut inner, LAST_WORD),
            _ => {}
        }
        !is_barred
    }
}

impl ClaimListener for Meter {
    fn claim(&self, claim: &Claim) {
        let mut inner = self.lock();
        let witnessed = inner.totals.claim(claim);
        inner.totals.share();
        debug!(id = claim.id, model = claim.model, witnessed, "the transcript has a response");
        if !witnessed && inner.totals.breach().is_some() {
            self.end_within(&mut inner, Duration::ZERO);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_that_holds_its_further_calls_as_lists_still_opens() {
        let line = r#"{"tokens": {"input": 1}, "beside": [["big", {"input": 900}], [null, {"output": 9}]]}"#;
        let exchange: Exchange = serde_json::from_str(line).unwrap();
        assert_eq!(exchange.all_counts().tokens.total(), 910);
    }
}
