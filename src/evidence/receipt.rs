//! The receipt: one per run, on every ending. `docs/receipts.md` describes each field.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::seal::Seal;
use super::usage::{Counts, Usage};
use crate::error::Error;
use crate::os_text;
use crate::plan::enforcement::Enforcement;
use crate::plan::policy::Network;
use crate::session::id::SessionId;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Receipt {
    pub session: SessionId,
    pub run: u32,
    pub harness: Option<HarnessUsed>,
    pub native_session_ids: Vec<String>,
    /// The native session that `resume` continues.
    pub last_native_session_id: Option<String>,
    #[serde(with = "os_text")]
    pub workspace: PathBuf,
    pub policy: String,
    pub labels: BTreeMap<String, String>,
    pub started_at: String,
    pub ended_at: String,
    pub exit: Exit,
    pub ending: Ending,
    /// Why stockade itself failed the run, if it did.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Error>,
    #[serde(flatten)]
    pub figures: Figures,
    #[serde(default)]
    pub gateway: Option<GatewayReport>,
    #[serde(default)]
    pub budget: Option<Budget>,
    /// Where the agent could read a secret; never the secret itself.
    #[serde(default)]
    pub readable_secrets: Vec<String>,
    #[serde(default)]
    pub network: NetworkUsed,
    pub enforcement: Enforcement,
    #[serde(flatten)]
    pub effects: Effects,
    /// How many processes other than the agent had to be ended.
    pub processes_ended: Option<u64>,
    pub carried_in: Vec<String>,
    pub warnings: Vec<String>,
    pub paths: Paths,
    #[serde(default)]
    pub raw_captures: RawCaptures,
    /// The digests of the run's files.
    #[serde(default)]
    pub seal: Option<Seal>,
}

/// How the files that the run itself stored are kept. Redaction is for what is shown or exported.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RawCaptures {
    #[default]
    Unredacted,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NetworkUsed {
    pub mode: Network,
    pub allowed_hosts: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GatewayReport {
    pub status: GatewayStatus,
    /// Why the figures come from the transcript, if they do.
    pub reason: Option<String>,
    pub endpoints: Vec<String>,
    pub requests: u64,
    pub errors: Vec<ModelError>,
    /// The responses that no transcript holds; `None` if they cannot be told from the rest.
    pub side_calls: Option<Vec<SideCall>>,
    pub side_calls_omitted: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GatewayStatus {
    Used,
    Unused,
    Off,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ModelError {
    pub http_status: Option<u16>,
    pub message: String,
    pub count: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SideCall {
    pub id: Option<String>,
    pub model: String,
    pub usage: Counts,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Budget {
    pub max_tokens: Option<u64>,
    pub max_cost_usd: Option<f64>,
    pub require_model: Vec<String>,
    pub exceeded: Option<Limit>,
    pub overshoot_tokens: Option<u64>,
    pub overshoot_usd: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Limit {
    Tokens,
    Cost,
    Model,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CostSource {
    CliRecord,
    PriceFile,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HarnessUsed {
    pub name: String,
    pub cli_version: Option<String>,
    pub conformance: String,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Exit {
    pub code: Option<i32>,
    pub signal: Option<i32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Paths {
    #[serde(with = "os_text")]
    pub home: PathBuf,
    #[serde(with = "os_text")]
    pub evidence: PathBuf,
    #[serde(with = "os_text")]
    pub events: PathBuf,
}

/// What the broker saw. All of it is `null` when there was no broker.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Effects {
    pub denials: Option<Vec<Denial>>,
    /// How many refused calls had targets beyond those listed.
    pub denials_omitted: Option<u64>,
    pub changes: Option<Vec<Change>>,
    pub changes_omitted: Option<u64>,
    #[serde(with = "os_text")]
    pub scratch_removed: Option<Vec<PathBuf>>,
    /// Repositories that the agent made, whose hooks and config are therefore its own.
    #[serde(with = "os_text")]
    pub new_repositories: Option<Vec<PathBuf>>,
    /// The changes that `undo` cannot take back.
    pub undo_left_out: Option<Vec<super::undo::LeftOut>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Denial {
    pub operation: Operation,
    #[serde(with = "os_text")]
    pub target: PathBuf,
    pub count: u64,
    /// When it was first refused.
    #[serde(default)]
    pub first_at: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    Write,
    Delete,
    Rename,
    Metadata,
    Connect,
    Network,
    Unknown,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Change {
    /// Relative to the workspace, or absolute outside it.
    #[serde(with = "os_text")]
    pub path: PathBuf,
    pub kind: ChangeKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ChangeKind {
    Created,
    Modified,
    Deleted,
}

/// What the gateway and the native store say. All of it is `null` when there is no harness.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Figures {
    pub models: Option<Vec<Model>>,
    pub usage: Option<Usage>,
    pub cost_usd: Option<f64>,
    pub cost_source: Option<CostSource>,
    pub tool_calls: Option<u64>,
    pub evidence: Option<Evidence>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Model {
    pub name: String,
    pub source: String,
    pub usage: Counts,
}

/// The source of a model name that is only the requested one.
pub const REQUESTED: &str = "turn-context";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ending {
    pub kind: EndingKind,
    pub message: Option<String>,
    pub http_status: Option<u16>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EndingKind {
    Completed,
    Failed,
    ProviderError,
    MaxTurns,
    Interrupted,
    Killed,
    Timeout,
    Budget,
    Unknown,
}

impl EndingKind {
    pub fn plain(self) -> Ending {
        Ending { kind: self, message: None, http_status: None }
    }

    pub fn because(self, message: impl AsRef<str>) -> Ending {
        Ending { message: Some(crate::text::clip(message.as_ref(), 500)), ..self.plain() }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Evidence {
    pub status: Status,
    pub problems: Vec<Problem>,
    /// How many more problems there were than are listed.
    pub problems_omitted: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    #[default]
    Complete,
    Partial,
    Missing,
    Altered,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Problem {
    pub code: ProblemCode,
    pub file: Option<String>,
    pub offset: Option<u64>,
    pub message: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ProblemCode {
    StoreMissing,
    FileTruncated,
    FileRewritten,
    FileDeleted,
    FileUnreadable,
    CaptureFailed,
    LimitExceeded,
    UnsupportedFormat,
    DamagedLine,
    ResponseUnfinished,
    TurnUnfinished,
    ResponseUnwitnessed,
    ResponseContradicted,
}

impl ProblemCode {
    pub fn status(self) -> Status {
        match self {
            Self::FileTruncated | Self::FileRewritten | Self::FileDeleted => Status::Altered,
            Self::ResponseUnwitnessed | Self::ResponseContradicted => Status::Altered,
            _ => Status::Partial,
        }
    }

    pub fn plain(self) -> Problem {
        Problem { code: self, file: None, offset: None, message: None }
    }

    pub fn in_file(self, file: &std::path::Path) -> Problem {
        Problem { file: Some(file.to_string_lossy().into_owned()), ..self.plain() }
    }
}

impl Problem {
    pub fn at(self, offset: u64) -> Self {
        Self { offset: Some(offset), ..self }
    }

    pub fn because(self, why: impl ToString) -> Self {
        Self { message: Some(crate::text::clip(&why.to_string(), 200)), ..self }
    }
}
