//! `show`: a run's receipt.

use super::args::{EndedRun, Secrets};
use super::{output, summary};
use crate::error::{Context, Result};
use crate::plan::host::Host;
use crate::receipt::Receipt;
use crate::session::stored;

#[derive(clap::Args)]
pub struct Show {
    #[command(flatten)]
    choice: EndedRun,
    /// Print the receipt as JSON, unredacted
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    secrets: Secrets,
}

impl Show {
    pub fn execute(self, host: &Host) -> Result<()> {
        let (session, run) = self.choice.find(host)?;
        let (path, compatibility) = (run.receipt(), session.compatibility());
        if self.json {
            // As it was stored, so that a receipt from any version comes out whole.
            let stored = std::fs::read_to_string(&path).store("read", &path)?;
            stored::read_history::<serde_json::Map<_, _>>(&path)?;
            let added = stored::to_json(&serde_json::json!({"compatibility": compatibility}))
                .step("write JSON")?;
            let members = stored.trim_end().strip_suffix('}').unwrap_or_default().trim_end();
            let comma = if members.ends_with('{') { "" } else { "," };
            return output::json_text(&format!("{members}{comma}{}", &added[1..]));
        }
        for conflict in &compatibility.conflicts {
            output::warning(&conflict.message);
        }
        let Some(receipt) = stored::read_history::<Receipt>(&path)? else { return Ok(()) };
        let redactor = self.secrets.redactor(&session);
        if redactor.is_withholding() {
            return output::lines(summary::without_text(&receipt));
        }
        let is_latest = session.latest_run().is_some_and(|latest| latest.number == run.number);
        let is_current = is_latest && !session.is_imported();
        let mut lines = summary::unredacted(&receipt, is_current);
        let mut add = |label: &str, text: String| lines.push(format!("  {label:<12}{text}"));
        if let Some(used) = &receipt.resources
            && let (Some(bytes), Some(count), Some(seconds)) =
                (used.peak_memory_bytes, used.peak_processes, used.cpu_seconds)
        {
            let plural = if count == 1 { "" } else { "es" };
            let peaks = format!("{} MiB and {count} process{plural} at once", bytes >> 20);
            add("resources", format!("at least {peaks}, and {seconds:.1}s of CPU"));
        }
        add("started", receipt.started_at.clone());
        add("workspace", receipt.workspace.display().to_string());
        if let Some(harness) = &receipt.harness {
            add(
                "harness",
                format!("{} {}", harness.name, harness.cli_version.as_deref().unwrap_or_default()),
            );
            let note = if session.is_imported() { "as its bundle had it" } else { "unredacted" };
            add("captured in", format!("{} ({note})", run.evidence().display()));
        }
        for id in &receipt.native_session_ids {
            add("native id", id.clone());
        }
        for (key, value) in &receipt.labels {
            add("label", format!("{key}={value}"));
        }
        if let Some(evidence) = &receipt.figures.evidence {
            for cause in summary::causes(&evidence.problems) {
                add("problem", cause);
            }
        }
        for warning in &receipt.warnings {
            add("warning", warning.clone());
        }
        output::lines(summary::redacted(lines, &redactor))
    }
}
