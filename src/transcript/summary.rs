//! Adds up what the readers found, for one run or one native session, in bounded memory.

use std::collections::{BTreeMap, HashMap};

use tracing::{debug, info};

use super::answer::{Answer, Answers, Conversation};
use crate::files::id_set::Key;
use crate::receipt::usage::{Accuracy, Counts, SideCalls, Tokens, Usage, round_usd};
use crate::receipt::{
    CostSource, Ending, EndingKind, Evidence, Figures, Model, ModelSource, Problem, ProblemCode,
    Status,
};
use crate::text;

const MAX_PROBLEMS: usize = 100;
const MAX_NAMES: usize = 1000;
const MAX_AWAITED: usize = 10_000;

/// The name of a model that the store does not give, or of those past the limit.
pub const UNKNOWN: &str = "unknown";

/// The CLI's own running totals, by requested model.
#[derive(Clone, Debug, Default)]
pub struct CliTotals {
    pub models: BTreeMap<String, Tokens>,
    pub cost_usd: Option<f64>,
}

/// The latest turn of a top-level session.
#[derive(Clone, Debug)]
pub struct Turn {
    pub at: String,
    pub session: String,
    /// `None` while the turn is open.
    pub ending: Option<Ending>,
    pub conversation: Conversation,
}

#[derive(Default)]
pub struct SummaryBuilder {
    /// By name and source.
    served: BTreeMap<(String, ModelSource), Counts>,
    requested: BTreeMap<String, Tokens>,
    totals: Option<CliTotals>,
    /// Top-level native sessions, each with the time of its first record and its latest turn.
    sessions: BTreeMap<String, (String, Turn)>,
    problems: Vec<Problem>,
    problems_omitted: u64,
    /// Records that another file should hold, each with the problem to report if none does.
    awaited: HashMap<Key, Problem>,
    status: Status,
    pub turn: Option<Turn>,
    pub answers: Answers,
    pub tool_calls: u64,
    pub cli_version: Option<String>,
    /// Whether any transcript was found, and whether any record in one was understood.
    pub found: bool,
    pub understood: bool,
    pub side_calls: SideCalls,
    /// Some responses are in none of the CLI's totals, so those cannot give the cost.
    pub totals_incomplete: bool,
}

/// A run's or a native session's figures, as its transcript gives them.
#[derive(Default)]
pub struct Summary {
    pub figures: Figures,
    pub sessions: Vec<String>,
    pub turn: Option<Turn>,
    /// What the agent said last in that turn, if the turn was completed.
    pub answer: Option<Answer>,
    pub cli_version: Option<String>,
}

/// `name`, unless it would take `map` past its limit.
fn bounded<K: Ord, V>(map: &BTreeMap<K, V>, name: &str, key: impl Fn(String) -> K) -> K {
    let wanted = key(text::clip(name, 200));
    if map.len() < MAX_NAMES || map.contains_key(&wanted) { wanted } else { key(UNKNOWN.into()) }
}

fn add_tokens(map: &mut BTreeMap<String, Tokens>, name: &str, tokens: Tokens) {
    let total = map.entry(bounded(map, name, |name| name)).or_default();
    *total = total.plus(tokens);
}

fn sum<'a>(tokens: impl Iterator<Item = &'a Tokens>) -> Tokens {
    tokens.fold(Tokens::default(), |sum, more| sum.plus(*more))
}

impl SummaryBuilder {
    pub fn response(&mut self, model: &str, source: ModelSource, requested: &str, counts: Counts) {
        let key = bounded(&self.served, model, |name| (name, source));
        self.served.entry(key).or_default().add(counts);
        add_tokens(&mut self.requested, requested, counts.tokens);
    }

    /// Notes that the CLI's totals lack some tokens that were counted, and so lack their cost too.
    pub fn leave_out_of_totals(&mut self, requested: &str, tokens: Tokens) {
        if let Some(itemised) = self.requested.get_mut(requested) {
            *itemised = itemised.beyond(tokens);
        }
        self.totals_incomplete = true;
    }

    /// Adds the growth of the CLI's running totals.
    pub fn totals(&mut self, before: &CliTotals, now: &CliTotals) {
        let zero = || CliTotals { cost_usd: Some(0.0), ..CliTotals::default() };
        let totals = self.totals.get_or_insert_with(zero);
        for (name, tokens) in &now.models {
            let earlier = before.models.get(name).copied().unwrap_or_default();
            add_tokens(&mut totals.models, name, tokens.beyond(earlier));
        }
        let growth = now.cost_usd.map(|cost| (cost - before.cost_usd.unwrap_or(0.0)).max(0.0));
        totals.cost_usd = totals.cost_usd.zip(growth).map(|(cost, growth)| cost + growth);
    }

    pub fn turn(&mut self, turn: Turn) {
        if let Some((_, latest)) = self.sessions.get_mut(&turn.session) {
            latest.clone_from(&turn);
        } else if self.sessions.len() < MAX_NAMES {
            self.sessions.insert(turn.session.clone(), (turn.at.clone(), turn.clone()));
        }
        // Within a file the order of the lines decides; between files, the time.
        if self.turn.as_ref().is_none_or(|last| last.session == turn.session || last.at <= turn.at)
        {
            self.turn = Some(turn);
        }
    }

    pub fn has_session(&self, id: &str) -> bool {
        self.sessions.keys().any(|known| known.eq_ignore_ascii_case(id))
    }

    pub fn await_record(&mut self, key: Key, otherwise: Problem) {
        if self.awaited.len() < MAX_AWAITED {
            self.awaited.entry(key).or_insert(otherwise);
        } else {
            self.problem(otherwise);
        }
    }

    pub fn record_came(&mut self, key: Key) {
        self.awaited.remove(&key);
    }

    /// Whether there was neither a record nor a problem.
    pub fn is_empty(&self) -> bool {
        !self.found && self.problems.is_empty()
    }

    /// Returns whether the problem is listed, rather than repeated or only counted.
    pub fn problem(&mut self, problem: Problem) -> bool {
        // The first of each kind is listed even past the limit, so that no cause hides another.
        let is_new_kind = self.problems.iter().all(|listed| listed.code != problem.code);
        self.status = self.status.max(problem.code.status());
        if self.problems.contains(&problem) {
            return false;
        } else if self.problems.len() >= MAX_PROBLEMS && !is_new_kind {
            self.problems_omitted += 1;
            return false;
        }
        // A parser's message about a damaged line may quote the line.
        let why = if problem.code == ProblemCode::DamagedLine {
            None
        } else {
            problem.message.as_deref()
        };
        let Problem { code, file, offset, .. } = &problem;
        info!(?code, file, offset, why, "the transcript has a problem");
        self.problems.push(problem);
        true
    }

    /// Counts what the CLI's totals hold beyond the responses, and returns its figure for the cost.
    fn count_side_calls(&mut self) -> Option<f64> {
        // CliTotals that were read twice, from two versions of a file, would count twice.
        if self.status == Status::Altered {
            return None;
        }
        let totals = self.totals.take()?;
        let (total, itemised) = (sum(totals.models.values()), sum(self.requested.values()));
        let side = total.beyond(itemised);
        let whole = itemised.beyond(total).total() == 0 && !self.totals_incomplete;
        if side.total() > 0 && whole {
            let rest = |(name, tokens): (String, Tokens)| {
                let rest = tokens.beyond(self.requested.get(&name).copied().unwrap_or_default());
                (rest.total() > 0).then_some((name, rest))
            };
            let mut by_model: BTreeMap<_, _> = totals.models.into_iter().filter_map(rest).collect();
            if sum(by_model.values()) != side {
                by_model = BTreeMap::from([(UNKNOWN.to_owned(), side)]);
            }
            for (name, tokens) in by_model {
                self.response(
                    &name,
                    ModelSource::Requested,
                    &name,
                    Counts { responses: 0, tokens },
                );
            }
            self.side_calls = self.side_calls.max(SideCalls::Included);
        } else if side.total() > 0 {
            self.side_calls = SideCalls::Unrecorded;
        }
        if whole { totals.cost_usd.map(round_usd) } else { None }
    }

    pub fn build(mut self) -> Summary {
        let cost_usd = self.count_side_calls();
        let mut absent: Vec<_> = std::mem::take(&mut self.awaited).into_values().collect();
        absent.sort_by(|a, b| (&a.file, a.offset).cmp(&(&b.file, b.offset)));
        for problem in absent {
            self.problem(problem);
        }
        let mut sessions: Vec<_> = std::mem::take(&mut self.sessions).into_values().collect();
        sessions.sort_by(|a, b| a.0.cmp(&b.0));
        if sessions.iter().any(|(_, turn)| turn.ending.is_none()) {
            self.problem(ProblemCode::TurnUnfinished.plain());
        }
        // A session that began while the first one's turn was open is a CLI that a tool started.
        let first_open =
            sessions.first().map(|(_, turn)| turn).filter(|turn| turn.ending.is_none());
        self.turn = first_open.cloned().or(self.turn);
        let answer = match &self.turn {
            Some(Turn { ending: Some(ending), conversation, .. })
                if ending.kind == EndingKind::Completed =>
            {
                self.answers.take(conversation)
            }
            _ => None,
        };
        if !self.found {
            if self.problems.is_empty() {
                self.problem(ProblemCode::StoreMissing.plain());
            }
            self.status = self.status.max(Status::Missing);
        }
        let accuracy = match self.status {
            _ if !self.understood => Accuracy::Unknown,
            Status::Complete if self.side_calls != SideCalls::Unrecorded => Accuracy::Exact,
            _ => Accuracy::LowerBound,
        };
        debug!(
            ?accuracy,
            status = ?self.status,
            understood = self.understood,
            side_calls = ?self.side_calls,
            "added up the transcript"
        );
        let counts: Counts = self.served.values().copied().sum();
        let models =
            self.served.into_iter().map(|((name, source), usage)| Model { name, source, usage });
        let mut models: Vec<_> = models.collect();
        models.sort_by_key(|model| model.usage.responses == 0);
        let Self { status, problems, problems_omitted, .. } = self;
        Summary {
            figures: Figures {
                models: Some(models),
                usage: Some(Usage::new(counts, accuracy, self.side_calls)),
                cost_usd,
                cost_source: cost_usd.map(|_| CostSource::CliRecord),
                cost_assumptions: Vec::new(),
                tool_calls: self.understood.then_some(self.tool_calls),
                evidence: Some(Evidence { status, problems, problems_omitted }),
            },
            sessions: sessions.into_iter().map(|(_, turn)| turn.session).collect(),
            turn: self.turn,
            answer,
            cli_version: self.cli_version,
        }
    }
}
