//! Conformance receipts: what `harness verify` found for one version of a CLI under one contract.
//! Some are shipped, and the rest lie in the user's config directory, which no agent can write.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::definition::{Harness, distinct};
use super::verify::Step;
use crate::files::dir;

macro_rules! embed {
    ($($name:literal)*) => {
        &[$(($name, include_str!(concat!("../../harnesses/conformance/", $name, ".json")))),*]
    };
}

const SHIPPED: &[(&str, &str)] = embed!(
    "claude" "codex" "droid" "gemini" "hermes" "kimi" "openclaw" "opencode" "opencode2" "pi"
);

#[derive(Debug, Serialize, Deserialize)]
pub struct Conformance {
    pub version: u32,
    pub harness: String,
    pub cli_version: String,
    /// The SHA-256 of the contract's text, or `None` for the built-in contract.
    pub contract: Option<String>,
    pub verified_at: String,
    pub steps: Vec<Outcome>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Outcome {
    pub step: Step,
    pub status: Status,
    /// Why the step was not run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    pub checks: Vec<Check>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Passed,
    Failed,
    NotRun,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Check {
    pub name: String,
    pub ok: bool,
    pub found: String,
}

impl Conformance {
    /// Whether every step passed, but for later ones that the contract says need an account.
    pub fn holds_for(&self, harness: &Harness) -> bool {
        let is_excused =
            |step| step != Step::ToolCall && harness.verify.needs_account.contains(&step);
        let is_good = |outcome: &Outcome| match outcome.status {
            Status::NotRun => is_excused(outcome.step),
            status => status == Status::Passed,
        };
        (self.version, &self.harness, &self.contract) == (1, &harness.name, &harness.digest)
            && self.steps.iter().map(|outcome| outcome.step).eq(Step::ALL)
            && self.steps.iter().all(is_good)
    }

    /// Where later runs find it.
    pub fn place(&self, config_dir: &Path) -> PathBuf {
        let contract = self.contract.as_ref().map(|digest| format!("-{digest:.12}"));
        let name = format!("{}-{}{}", self.harness, self.cli_version, contract.unwrap_or_default());
        own_dir(config_dir).join(name.replace('/', "_") + ".json")
    }
}

fn own_dir(config_dir: &Path) -> PathBuf {
    config_dir.join("conformance")
}

/// The CLI versions that are verified under this contract. One that failed here is not, whatever
/// was shipped.
pub fn covered_versions(harness: &Harness, config_dir: &Path) -> Vec<String> {
    let prefix = harness.name.replace('/', "_");
    let files = dir::entries(&own_dir(config_dir));
    let files = files.filter(|file| file.file_name().to_string_lossy().starts_with(&prefix));
    let own = files.filter_map(|file| crate::input::read_regular(&file.path()));
    let shipped = SHIPPED.iter().filter(|(name, _)| *name == harness.name);
    let texts = own.chain(shipped.map(|(_, text)| (*text).to_owned()));
    let receipts = texts.filter_map(|text| serde_json::from_str::<Conformance>(&text).ok());
    let (good, bad): (Vec<_>, Vec<_>) = receipts
        .filter(|it| it.harness == harness.name && it.contract == harness.digest)
        .partition(|it| it.holds_for(harness));
    let versions = good.into_iter().map(|it| it.cli_version);
    distinct(versions.filter(|version| bad.iter().all(|it| it.cli_version != *version)))
}

/// What a launch knows of its CLI's conformance.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Coverage {
    pub versions: Vec<String>,
    /// What the CLI answered to `--version`, if it was asked.
    pub reported: Option<String>,
}

impl Coverage {
    pub fn covers(&self, version: &str) -> bool {
        self.versions.iter().any(|covered| covered == version)
    }
}

pub fn label(is_verified: bool) -> &'static str {
    if is_verified { "verified" } else { "unverified" }
}
