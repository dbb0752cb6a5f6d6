//! The receipt: one per run, on every ending. `docs/receipts.md` describes each field.

mod changes;
pub mod credentials;
mod gateway;
pub mod git;
pub mod left_out;
pub mod resources;
pub mod seal;
pub mod spare;
pub mod usage;

use std::collections::BTreeMap;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::harness::Harness;
use crate::os_text;
use crate::plan::Launch;
use crate::plan::allowance::Allowed;
use crate::plan::enforcement::Enforcement;
use crate::plan::not_carried::NotCarried;
use crate::plan::policy::Network;
use crate::receipt::seal::Seal;
use crate::session::id::SessionId;
pub use changes::{Change, ChangeKind, count_git_file};
use credentials::CredentialUse;
pub use gateway::{Budget, GatewayReport, GatewayStatus, Limit, ModelError, SideCall};
use left_out::LeftOut;
use resources::Resources;
use usage::{Counts, Usage};

/// What one run did and used, its sub-agents included.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Receipt {
    /// The session's id, which starts with `ses_`.
    #[schemars(with = "String")]
    pub session: SessionId,
    /// The run's number in its session, from 1.
    pub run: u32,
    /// `null` for a command that has no harness.
    pub harness: Option<HarnessUsed>,
    /// The CLI's own ids for its sessions, in order.
    pub native_session_ids: Vec<String>,
    /// The native session that `resume` continues.
    pub last_native_session_id: Option<String>,
    #[serde(with = "os_text")]
    #[schemars(with = "os_text::Text")]
    pub workspace: PathBuf,
    /// The policy's name or file.
    pub policy: String,
    pub labels: BTreeMap<String, String>,
    /// An RFC 3339 time in UTC, as is `ended_at`.
    pub started_at: String,
    pub ended_at: String,
    pub exit: Exit,
    pub ending: Ending,
    /// The agent's final answer, up to 1 MiB. `null` if it completed no last turn, or said nothing.
    #[serde(default)]
    pub result: Option<String>,
    /// Present if `result` is only the start of the answer.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub result_cut: bool,
    /// Why stockade itself failed the run, if it did.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Error>,
    #[serde(flatten)]
    pub figures: Figures,
    #[serde(default)]
    pub gateway: Option<GatewayReport>,
    /// `null` if no limit was set.
    #[serde(default)]
    pub budget: Option<Budget>,
    /// `null` only in the receipt of a release that did not measure them.
    #[serde(default)]
    pub resources: Option<Resources>,
    /// Whether refused reads are among the `denials`.
    #[serde(default)]
    pub trace_reads: bool,
    /// Where the agent could read a secret; never the secret itself.
    #[serde(default)]
    pub readable_secrets: Vec<String>,
    #[serde(default)]
    pub network: NetworkUsed,
    pub enforcement: Enforcement,
    #[serde(flatten)]
    pub effects: Effects,
    /// `null` outside a repository.
    #[serde(default)]
    pub git: Option<git::Git>,
    /// How many processes other than the agent had to be ended.
    pub processes_ended: Option<u64>,
    /// What came from the user's HOME.
    pub carried_in: Vec<String>,
    /// The parts of the user's set-up that did not come in.
    #[serde(default)]
    pub not_carried: Vec<NotCarried>,
    /// What the user's credentials were used for, on the agent's behalf.
    #[serde(default)]
    pub credentials: Vec<CredentialUse>,
    /// What `stockade allow` added while the run lasted.
    #[serde(default)]
    pub allowed: Vec<Allowed>,
    pub warnings: Vec<String>,
    pub paths: Paths,
    #[serde(default)]
    pub raw_captures: RawCaptures,
    /// Present in a copy from which secrets were taken out, and never in the stored receipt.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub redacted: bool,
    /// The digests of the run's files.
    #[serde(default)]
    pub seal: Option<Seal>,
}

/// How the files that the run itself stored are kept. Redaction is for what is shown or exported.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum RawCaptures {
    #[default]
    Unredacted,
}

/// What the agent was allowed to reach.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct NetworkUsed {
    pub mode: Network,
    pub allowed_hosts: Vec<String>,
    /// What `--allow-local` named. Absent if it named nothing.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub allowed_local: Vec<String>,
    /// This host's services that the user's own settings name. Absent if there are none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub derived_local: Vec<String>,
}

impl NetworkUsed {
    pub fn of(launch: &Launch) -> Self {
        fn texts(items: &[impl ToString]) -> Vec<String> {
            items.iter().map(ToString::to_string).collect()
        }
        let hosts = if launch.network.is_restricted() { &launch.allow_hosts[..] } else { &[] };
        Self {
            mode: launch.network,
            allowed_hosts: texts(hosts),
            allowed_local: texts(&launch.allow_local),
            derived_local: texts(&launch.derived_local),
        }
    }
}

/// A record that says nothing of the network claims no limit on it.
impl Default for NetworkUsed {
    fn default() -> Self {
        let none = Vec::new;
        Self {
            mode: Network::Open,
            allowed_hosts: none(),
            allowed_local: none(),
            derived_local: none(),
        }
    }
}

/// The CLI's own record is priced by the requested model, and a price file by the counts here.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum CostSource {
    CliRecord,
    PriceFile,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct HarnessUsed {
    pub name: String,
    pub cli_version: Option<String>,
    /// `verified` if a conformance receipt covers this version of the CLI, or `unverified`.
    pub conformance: String,
}

/// The agent's own exit code, or the signal that ended it.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Exit {
    pub code: Option<i32>,
    pub signal: Option<i32>,
}

/// Where the private HOME, the captured files and the event log are.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Paths {
    #[serde(with = "os_text")]
    #[schemars(with = "os_text::Text")]
    pub home: PathBuf,
    #[serde(with = "os_text")]
    #[schemars(with = "os_text::Text")]
    pub evidence: PathBuf,
    #[serde(with = "os_text")]
    #[schemars(with = "os_text::Text")]
    pub events: PathBuf,
    /// Where what the run left in /tmp is kept, or `null` if it left nothing.
    #[serde(default, with = "os_text")]
    #[schemars(with = "Option<os_text::Text>")]
    pub tmp: Option<PathBuf>,
}

/// What the broker saw. All of it is `null` when there was no broker.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Effects {
    /// What was refused; `null`, like `changes` and their kin, outside `full` enforcement.
    pub denials: Option<Vec<Denial>>,
    /// How many refused calls had targets beyond those listed.
    pub denials_omitted: Option<u64>,
    /// The net changes to the project's files, and then one entry for each changed git directory.
    pub changes: Option<Vec<Change>>,
    /// How many more changes there were than are listed.
    pub changes_omitted: Option<u64>,
    /// Scratch files that the contract did not allow to remain.
    #[serde(with = "os_text")]
    #[schemars(with = "Option<Vec<os_text::Text>>")]
    pub scratch_removed: Option<Vec<PathBuf>>,
    /// Repositories that the agent made or cloned. Their settings files are as little known as their source.
    #[serde(with = "os_text")]
    #[schemars(with = "Option<Vec<os_text::Text>>")]
    pub new_repositories: Option<Vec<PathBuf>>,
    /// The protected files that git changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checked_writes: Option<Vec<CheckedWrite>>,
    /// The changes that `undo` cannot take back.
    pub undo_left_out: Option<Vec<LeftOut>>,
}

/// The refused calls of one operation on one target. Reads are listed only with `trace_reads`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Denial {
    pub operation: Operation,
    #[serde(with = "os_text")]
    #[schemars(with = "os_text::Text")]
    pub target: PathBuf,
    pub count: u64,
    /// When it was first refused.
    #[serde(default)]
    pub first_at: Option<String>,
    /// Why a checked write, or the use of a credential, was refused.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

/// A protected file that git changed.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct CheckedWrite {
    #[serde(with = "os_text")]
    #[schemars(with = "os_text::Text")]
    pub path: PathBuf,
    /// In a git config: the remotes that the run added.
    pub remotes: Vec<AddedRemote>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AddedRemote {
    pub name: String,
    /// Without a user or a password, if it is an HTTP URL.
    pub url: String,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    Read,
    Write,
    Delete,
    Rename,
    Metadata,
    Connect,
    Network,
    Process,
    Ipc,
    Credential,
    Unknown,
}

/// What the gateway and the native store say. All of it is `null` when there is no harness.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Figures {
    /// `null`, like `usage`, `tool_calls` and `evidence`, for a command that has no harness.
    pub models: Option<Vec<Model>>,
    pub usage: Option<Usage>,
    /// As accurate as `usage`, and `null` if some of that has no price.
    pub cost_usd: Option<f64>,
    pub cost_source: Option<CostSource>,
    /// What a cost from a price file takes to be so. Absent if it rests on no assumption.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cost_assumptions: Vec<String>,
    /// The number of calls in the transcript.
    pub tool_calls: Option<u64>,
    pub evidence: Option<Evidence>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Model {
    pub name: String,
    /// `session-record` and `provider-response` name the served model, and `turn-context` only the
    /// requested one.
    #[schemars(with = "String")]
    pub source: ModelSource,
    pub usage: Counts,
}

/// Where a model's name was read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ModelSource {
    ProviderResponse,
    SessionRecord,
    /// The name is only the one that was asked for. This claims the least, so it is the default.
    #[default]
    #[serde(rename = "turn-context")]
    Requested,
}

impl ModelSource {
    /// What the model names in this CLI's transcripts mean.
    pub fn of(harness: &Harness) -> Self {
        serde_json::from_value(harness.evidence.served_model.as_str().into()).unwrap_or_default()
    }
}

/// How a run or a turn ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Ending {
    pub kind: EndingKind,
    pub message: Option<String>,
    /// The status of the provider's error.
    pub http_status: Option<u16>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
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

/// Whether the CLI's transcript was captured whole and unaltered.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Evidence {
    pub status: Status,
    pub problems: Vec<Problem>,
    /// How many more problems there were than are listed.
    pub problems_omitted: u64,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    #[default]
    Complete,
    Partial,
    Missing,
    Altered,
}

/// A fault in the transcript or in its capture.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Problem {
    pub code: ProblemCode,
    pub file: Option<String>,
    /// In bytes, from the start of `file`.
    pub offset: Option<u64>,
    pub message: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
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

impl Effects {
    /// How many of the project's files changed. Git's own do not count.
    pub fn changed_files(&self) -> Option<u64> {
        let listed = self.changes.as_ref()?.iter().filter(|change| !change.is_gits_own());
        Some(self.changes_omitted.unwrap_or(0).saturating_add(listed.count() as u64))
    }
}

impl Figures {
    /// `None` unless there is a usage and it is known.
    pub fn counts(&self) -> Option<Counts> {
        self.usage?.counts()
    }
}
