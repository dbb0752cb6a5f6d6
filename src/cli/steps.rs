//! `steps`: each round of tool calls, with what it changed.

use super::args::{AnyRun, Secrets};
use super::{output, summary};
use crate::changes::diff::steps_of;
use crate::changes::steps::Step;
use crate::error::Result;
use crate::plan::host::Host;
use crate::redact::Redactor;
use crate::service::history::redacted;
use crate::text::{clip, gist, name_of};

const MAX_SHOWN: usize = 10;

#[derive(clap::Args)]
pub struct Steps {
    #[command(flatten)]
    choice: AnyRun,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    secrets: Secrets,
}

impl Steps {
    pub fn execute(self, host: &Host) -> Result<()> {
        let (session, run) = self.choice.find(host)?;
        let redactor = self.secrets.redactor(&session);
        let steps = steps_of(&run)?;
        if self.json {
            return output::json(&redacted(&steps, &redactor)?);
        }
        let lines = steps.iter().flat_map(|step| describe(step, &redactor));
        output::lines(summary::redacted(lines.collect(), &redactor))
    }
}

fn describe(step: &Step, redactor: &Redactor) -> Vec<String> {
    let overlap = if step.overlaps { ", while an earlier step was still at work" } else { "" };
    let mut lines = vec![format!("step {} (turn {}{overlap})", step.step, step.turn)];
    let mut add = |label: &str, text: String| lines.push(format!("  {label:<10} {text}"));
    for call in &step.tool_calls {
        // Half of a secret would not be recognised, so this comes before the cut.
        let arguments = serde_json::from_str(&call.input).unwrap_or_default();
        let said = redactor.text(gist(&arguments).unwrap_or(&call.input));
        add(&call.name, clip(said.trim().lines().next().unwrap_or_default(), 100));
    }
    let (gits, files): (Vec<_>, Vec<_>) =
        step.changes.iter().partition(|change| change.is_gits_own());
    for change in files.iter().take(MAX_SHOWN) {
        add(&name_of(&change.kind), change.path.display().to_string());
    }
    if let more @ 1.. = files.len().saturating_sub(MAX_SHOWN) as u64 + step.changes_omitted {
        add("", format!("and {more} more"));
    }
    if !gits.is_empty() {
        add("changed", "git's own files".into());
    }
    for denial in step.denials.iter().take(MAX_SHOWN) {
        add("refused", summary::denial(denial));
    }
    lines
}
