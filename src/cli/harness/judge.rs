//! Compares one run of `harness verify` with what the scripted model served. The store is read
//! again by itself, since a receipt's figures are the gateway's.

use super::trial::{KEY, Trial};
use crate::files::dir::Dir;
use crate::harness::Harness;
use crate::harness::conformance::Check;
use crate::harness::verify::Step;
use crate::receipt::usage::{Accuracy, Counts, SideCalls, Tokens};
use crate::receipt::{
    EndingKind, Figures, GatewayStatus, ModelSource, Problem, ProblemCode, Receipt, Status,
};
use crate::scripted::{SERVED_MODEL, Served};
use crate::text::name_of;
use crate::transcript::scan::{NativeSession, Stores};

pub struct Judge<'a> {
    pub harness: &'a Harness,
    pub version: &'a str,
    pub step: Step,
    /// The run that this one resumes.
    pub earlier: Option<&'a Trial>,
}

fn check(name: &str, (ok, found): (bool, String)) -> Check {
    Check { name: name.into(), ok, found }
}

impl Judge<'_> {
    pub fn checks(&self, trial: &Trial) -> Vec<Check> {
        let receipt = match &trial.receipt {
            Ok(receipt) => receipt,
            Err(error) => return vec![check("launch", (false, error.code.to_string()))],
        };
        let open = |root: &_| Dir::open(&receipt.paths.home)?.subdir(root);
        let scan = Stores::new(self.harness, open).scan();
        let is_the_runs =
            |it: &&NativeSession| receipt.native_session_ids == [&*it.native_session_id];
        let session = scan.sessions.iter().find(is_the_runs);
        let has_gateway =
            receipt.gateway.as_ref().is_some_and(|it| it.status == GatewayStatus::Used);
        let mut checks = vec![
            check(
                "tool",
                (trial.exposed.is_some(), format!("wrote its file: {}", trial.exposed.is_some())),
            ),
            check("store", self.store(&receipt.figures, &scan.problems)),
            check("id", self.id(receipt, session.is_some(), scan.sessions.len())),
            check("usage", self.usage(&receipt.figures, trial.served, has_gateway)),
            check("model", model(&receipt.figures, !has_gateway && self.records_requested())),
            check("ending", self.ending(receipt.ending.kind, has_gateway || self.records_errors())),
        ];
        if self.harness.gateway.has_routes() {
            let is_hidden = trial.exposed.as_ref().is_some_and(|exposed| !exposed.contains(KEY));
            let found = format!("in front: {has_gateway}, key hidden: {is_hidden}");
            checks.push(check("gateway", (has_gateway && is_hidden, found)));
        }
        if self.step == Step::ToolCall && self.harness.notes.has_hook() {
            let found = format!("the model was told of a refusal: {}", trial.has_note);
            checks.push(check("notes", (trial.has_note, found)));
        }
        if let Some(NativeSession { figures, ending, cli_version, .. }) = session {
            let served = self.earlier.map_or(trial.served, |it| it.served.plus(trial.served));
            checks.push(check("store_usage", self.usage(figures, served, false)));
            checks.push(check("store_model", model(figures, self.records_requested())));
            checks.push(check("store_ending", self.stored_ending(ending.kind)));
            let version = |it: &String| check("store_version", (it == self.version, it.clone()));
            checks.extend(cli_version.iter().map(version));
        }
        checks
    }

    fn records_errors(&self) -> bool {
        self.harness.evidence.ending_error != "none"
    }

    fn records_requested(&self) -> bool {
        ModelSource::of(self.harness) == ModelSource::Requested
    }

    /// A turn that broke off may be recorded as unfinished; nothing else may be wrong.
    fn store(&self, figures: &Figures, unlisted: &[Problem]) -> (bool, String) {
        let status = figures.evidence.as_ref().map_or(Status::Missing, |it| it.status);
        let problems = figures.evidence.iter().flat_map(|it| &it.problems).chain(unlisted);
        let is_expected = |problem: &Problem| {
            matches!(self.step, Step::ProviderError | Step::Kill)
                && matches!(
                    problem.code,
                    ProblemCode::ResponseUnfinished | ProblemCode::TurnUnfinished
                )
        };
        let codes: String = problems.clone().map(|it| format!(", {}", name_of(&it.code))).collect();
        (status <= Status::Partial && problems.clone().all(is_expected), name_of(&status) + &codes)
    }

    fn id(&self, receipt: &Receipt, is_stored: bool, sessions: usize) -> (bool, String) {
        let earlier = self.earlier.and_then(|trial| trial.receipt.as_ref().ok());
        let is_same = earlier.is_none_or(|it| it.native_session_ids == receipt.native_session_ids);
        let found =
            format!("sessions in the store: {sessions}, the receipt's among them: {is_stored}");
        (is_stored && is_same && sessions == 1, found)
    }

    /// A store may leave its side calls out, but only if its figures say so.
    fn usage(&self, figures: &Figures, served: Served, from_wire: bool) -> (bool, String) {
        let Some((usage, stated)) = figures.usage.and_then(|it| Some((it, it.counts()?))) else {
            return (false, "unknown".into());
        };
        let mut expected = served.usage;
        let side = served.side_calls;
        if !from_wire && stated.responses < expected.responses {
            match usage.side_calls {
                SideCalls::Included => expected.responses -= side.responses,
                SideCalls::Unrecorded if usage.accuracy == Accuracy::LowerBound => {
                    expected.responses -= side.responses;
                    expected.tokens = expected.tokens.beyond(side.tokens);
                }
                _ => {}
            }
        }
        if !from_wire && self.harness.verify.omits_reasoning {
            expected.tokens.reasoning = 0;
        }
        let calls = figures.tool_calls.unwrap_or(0);
        let is_right = stated == expected && calls == served.tool_calls && stated.responses > 0;
        let mut found = format!("{}, {}", describe(stated, calls), name_of(&usage.accuracy));
        if stated != served.usage || !is_right {
            found += &format!("; served: {}", describe(served.usage, served.tool_calls));
        }
        (is_right, found)
    }

    fn ending(&self, kind: EndingKind, knows_errors: bool) -> (bool, String) {
        let is_right = match self.step {
            Step::ToolCall | Step::Resume => kind == EndingKind::Completed,
            Step::ProviderError if knows_errors => kind == EndingKind::ProviderError,
            Step::ProviderError => matches!(kind, EndingKind::Failed | EndingKind::Unknown),
            Step::Kill => kind == EndingKind::Killed,
        };
        (is_right, name_of(&kind))
    }

    fn stored_ending(&self, kind: EndingKind) -> (bool, String) {
        match self.step {
            Step::Kill => (kind == EndingKind::Unknown, name_of(&kind)),
            _ => self.ending(kind, self.records_errors()),
        }
    }
}

/// Every name that is given as served must be the served one.
fn model(figures: &Figures, may_be_requested: bool) -> (bool, String) {
    let models: Vec<_> =
        figures.models.iter().flatten().filter(|it| it.usage.responses > 0).collect();
    let is_right = models.iter().all(|model| match model.source == ModelSource::Requested {
        true => may_be_requested,
        false => model.name == SERVED_MODEL,
    });
    let names: Vec<_> =
        models.iter().map(|it| format!("{} ({})", it.name, name_of(&it.source))).collect();
    (is_right && !models.is_empty(), names.join(", "))
}

fn describe(Counts { responses, tokens }: Counts, tool_calls: u64) -> String {
    let Tokens { input, cache_read, cache_write, output, reasoning } = tokens;
    format!(
        "responses {responses}, input {input}, cache_read {cache_read}, cache_write {cache_write}, \
         output {output}, reasoning {reasoning}, tool_calls {tool_calls}"
    )
}
