//! A run in the forms that other tools and people read. It is loaded and redacted once, into
//! [`Run`], so that no format can show what another hides.

pub mod atif;
mod conversation;
mod events;
pub mod html;
pub mod markdown;
mod metering;
pub mod otlp;
pub mod patch;
mod refusals;

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::path::PathBuf;

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::changes::diff::{ByStep, Diff, FileDiff, StepDiff};
use crate::error::{Context, Result};
use crate::harness::Store;
use crate::os_text;
use crate::receipt::usage::Accuracy;
use crate::receipt::{Change, CostSource, Denial, ModelSource, Receipt};
use crate::redact::Redactor;
use crate::session::{RunDir, Session, stored};
use crate::text;
use conversation::{Source, Step, Thread};
pub use events::Texts;
use metering::Rest;
use refusals::Cause;

const UNREDACTED: &str = "Unredacted: this export may hold secrets.";

pub struct Run {
    pub receipt: Receipt,
    redacted: bool,
    command: String,
    /// The main conversation, and then each sub-agent's, after its parent's.
    threads: Vec<Thread>,
    /// For each of the receipt's denials, the call that seems to have caused it.
    causes: Vec<Option<Cause>>,
    rest: Rest,
    diff: Option<Diff>,
    /// By the id of each step's last tool call.
    step_diffs: HashMap<String, StepDiff>,
    /// What the export lacks.
    notes: Vec<String>,
}

/// Parts of a receipt in the words that `show` has for them.
pub struct Wording {
    pub ending: String,
    pub tokens: Option<String>,
    pub enforcement: String,
    pub problems: Vec<String>,
    pub denials: Vec<String>,
}

/// What is needed of `run.json`.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Launch {
    #[serde(with = "os_text")]
    command: Vec<OsString>,
    harness: Option<Stores>,
}

#[derive(Deserialize)]
struct Stores {
    stores: Vec<Store>,
}

impl Run {
    pub fn load(session: &Session, dir: &RunDir, redacted: bool, texts: Texts) -> Result<Self> {
        let redactor = if redacted { Redactor::of(session)? } else { Redactor::none() };
        let path = dir.receipt();
        let mut receipt: Value = stored::read_history(&path)?.unwrap_or_default();
        os_text::spell_out(&mut receipt, &|_| true);
        redactor.json(&mut receipt);
        let receipt: Receipt = stored::parse(&path, receipt.to_string().as_bytes())?;
        let launch: Launch = stored::read_history(&dir.record())?.unwrap_or_default();
        let word = |word: &OsString| text::shell_quote(&redactor.text(&word.to_string_lossy()));
        let command = launch.command.iter().map(word).collect::<Vec<_>>().join(" ");

        let mut notes = Vec::new();
        let stores = launch.harness.map(|harness| harness.stores).unwrap_or_default();
        let events = events::load(dir, &stores, &redactor, texts, &mut notes)?;
        let mut threads = conversation::threads(events);
        let rest = metering::reconcile(&mut threads, &receipt, dir, &redactor, &mut notes)?;
        let causes = refusals::causes(&mut threads, &receipt);
        let command = redactor.text(&command).into_owned();
        let (diff, step_diffs) = Default::default();
        let mut run =
            Self { receipt, redacted, command, threads, causes, rest, diff, step_diffs, notes };
        if matches!(texts, Texts::FinalMessage | Texts::ForReading) {
            run.load_diff(dir, &redactor)?;
        }
        if texts == Texts::ForReading && run.diff.is_some() {
            run.load_step_diffs(dir, &redactor)?;
        }
        Ok(run)
    }

    fn load_diff(&mut self, dir: &RunDir, redactor: &Redactor) -> Result<()> {
        match Diff::of(dir) {
            Ok(diff) => self.diff = diff.map(|diff| redact(&diff, dir, redactor)).transpose()?,
            Err(error) => self.notes.push(format!("No diff: {}.", redactor.text(&error.message))),
        }
        Ok(())
    }

    /// Without the gateway, nothing says which calls made the changes.
    fn load_step_diffs(&mut self, dir: &RunDir, redactor: &Redactor) -> Result<()> {
        let by_step = match ByStep::of(dir) {
            Ok(by_step) => redact(&by_step, dir, redactor)?,
            Err(error) => {
                self.notes.push(format!("No steps: {}.", redactor.text(&error.message)));
                return Ok(());
            }
        };
        for it in by_step.steps.into_iter().filter(|_| by_step.are_told_apart) {
            let has_files = !it.diff.files.is_empty() || it.diff.files_omitted > 0;
            if let Some(call) = it.step.tool_calls.last().filter(|_| has_files) {
                self.step_diffs.insert(call.id.clone(), it);
            }
        }
        Ok(())
    }

    fn started(&self) -> Timestamp {
        conversation::time(&self.receipt.started_at).unwrap_or_default()
    }

    fn ended(&self) -> Timestamp {
        conversation::time(&self.receipt.ended_at).unwrap_or_default().max(self.started())
    }

    fn steps(&self) -> impl Iterator<Item = &Step> {
        self.threads.iter().flat_map(|thread| &thread.steps)
    }

    fn denials(&self) -> &[Denial] {
        self.receipt.effects.denials.as_deref().unwrap_or_default()
    }

    fn refused_calls(&self) -> Option<u64> {
        let effects = &self.receipt.effects;
        let counts = effects.denials.as_ref()?.iter().map(|denial| denial.count);
        Some(counts.fold(effects.denials_omitted.unwrap_or(0), u64::saturating_add))
    }

    fn final_message(&self) -> Option<&Step> {
        let is_answer = |step: &&Step| step.source == Source::Agent && !step.text.text.is_empty();
        self.threads[0].steps.iter().rfind(is_answer)
    }

    /// The harness and its version.
    fn agent(&self) -> Option<String> {
        let harness = self.receipt.harness.as_ref()?;
        Some(
            [Some(&*harness.name), harness.cli_version.as_deref()]
                .into_iter()
                .flatten()
                .collect::<Vec<_>>()
                .join(" "),
        )
    }

    /// Each model's name, and a caveat if it is not known to have answered.
    fn models(&self) -> impl Iterator<Item = (&str, &'static str)> {
        let caveat = |source| if source == ModelSource::Requested { " (requested)" } else { "" };
        let models = self.receipt.figures.models.iter().flatten();
        models.map(move |model| (model.name.as_str(), caveat(model.source)))
    }

    fn is_lower_bound(&self) -> bool {
        self.receipt.figures.usage.is_some_and(|usage| usage.accuracy == Accuracy::LowerBound)
    }

    /// The cost and where it comes from.
    fn cost(&self) -> Option<(String, &'static str)> {
        let figures = &self.receipt.figures;
        let source = match figures.cost_source {
            Some(CostSource::PriceFile) => "by the price file",
            _ => "by the CLI's own record",
        };
        let bound = if self.is_lower_bound() { "≥ " } else { "" };
        figures.cost_usd.map(|usd| (format!("{bound}${usd:.4}"), source))
    }

    /// What a reader should know of besides the evidence's problems.
    fn cautions(&self) -> impl Iterator<Item = String> {
        let receipt = &self.receipt;
        let omitted = receipt.figures.evidence.as_ref().map_or(0, |it| it.problems_omitted);
        let more = (omitted > 0).then(|| format!("{omitted} more problems are not listed"));
        let error = receipt.error.as_ref().map(ToString::to_string);
        let assumptions = receipt.figures.cost_assumptions.iter();
        let assumed: Vec<_> = assumptions.map(|it| format!("the cost assumes that {it}")).collect();
        more.into_iter()
            .chain(error)
            .chain(assumed)
            .chain(receipt.warnings.clone())
            .chain(self.notes.clone())
    }

    fn diffed(&self) -> &[FileDiff] {
        self.diff.as_ref().map_or(&[], |diff| &diff.files)
    }

    /// The changes that the diff does not show, which are all of them if there is none.
    fn changes_beyond_diff(&self) -> impl Iterator<Item = &Change> {
        let files = self.diffed().iter();
        let paths = files.flat_map(|file| file.renamed_from.iter().chain([&file.path]));
        let shown: HashSet<&PathBuf> = paths.collect();
        self.receipt.effects.changes.iter().flatten().filter(move |it| !shown.contains(&it.path))
    }
}

fn redact<T: Serialize + DeserializeOwned>(
    diff: &T,
    dir: &RunDir,
    redactor: &Redactor,
) -> Result<T> {
    let mut diff = serde_json::to_value(diff).store("read", &dir.path)?;
    os_text::spell_out(&mut diff, &|_| true);
    redactor.json(&mut diff);
    serde_json::from_value(diff).store("read", &dir.path)
}

fn duration(from: Timestamp, to: Timestamp) -> String {
    match from.duration_until(to).as_millis().max(0) {
        ms @ ..1000 => format!("{ms} ms"),
        ms @ ..60_000 => format!("{:.1} s", ms as f64 / 1000.0),
        ms @ ..3_600_000 => format!("{} min {} s", ms / 60_000, ms / 1000 % 60),
        ms => format!("{} h {} min", ms / 3_600_000, ms / 60_000 % 60),
    }
}

/// What to say of a change that the diff does not show.
fn why_no_diff(change: &Change) -> String {
    match change.git_files {
        Some(count) => format!("git's own files: {}", grouped(count)),
        None => "no diff".into(),
    }
}

/// With commas between the thousands.
fn grouped(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}
