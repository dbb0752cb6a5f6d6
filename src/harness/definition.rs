//! The keys of a harness contract. Their comments become the descriptions in its JSON Schema.

use std::collections::BTreeMap;
use std::path::Path;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::additions::Additions;
use super::inner_sandbox::InnerSandbox;
use super::notes::Notes;
use super::refers::Refers;
use super::remember::Remember;
use super::settings::{self, Object};
use super::{gateway, glob, verify};

/// What a CLI promises about its native session. The keys in camel case are those of the version 1
/// JSON form. `stockade harness check` also checks the values.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(extend("required" = ["version", "stores", "identity", "resume", "evidence"]))]
pub struct Harness {
    #[schemars(range(min = 1, max = 1))]
    pub version: i64,
    /// By default, the name of the contract's file.
    pub name: String,
    /// The SHA-256 of the contract's text, unless it is built in.
    #[serde(skip)]
    pub digest: Option<String>,
    /// File and package names that mean this CLI.
    pub commands: Vec<String>,
    /// The CLI version that the contract was checked against.
    #[serde(alias = "cliVersion")]
    pub cli_version: String,
    /// Why the CLI cannot be run under this contract, which then serves only `read`.
    pub unavailable: Option<String>,
    #[schemars(length(min = 1))]
    pub stores: Vec<Store>,
    /// Where else the CLI has kept sessions. Only `read` looks there.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub other_stores: Vec<OtherStore>,
    pub identity: Identity,
    pub resume: Resume,
    /// Tokens to refuse, also as `TOKEN=value`.
    #[serde(alias = "forbiddenArgs")]
    pub forbidden_args: Vec<String>,
    /// Subcommands to refuse.
    pub forbidden_commands: Vec<String>,
    /// Variables to refuse.
    pub forbidden_env: Vec<String>,
    /// Variables and `--flags` that move the store, each with the one path under HOME that it may
    /// take.
    #[serde(alias = "storeEnv")]
    pub store_env: BTreeMap<String, String>,
    /// Directories that the CLI must write and that no variable moves, as `/tmp/NAME-{uid}`.
    pub fixed_temp_dirs: Vec<String>,
    pub evidence: Evidence,
    pub syntax: Syntax,
    pub files: Files,
    /// The limits that the CLI's own arguments can choose.
    pub choices: Vec<Choice>,
    pub mirror: Mirror,
    pub settings: settings::Channel,
    /// Added to every run.
    pub always: Additions,
    /// Added to an interactive run.
    pub interactive: Additions,
    /// Turns the CLI's own sandbox off; added only when stockade's is on.
    pub confined: Additions,
    /// Turns the CLI's permission prompts off, for `--unattended`.
    pub unattended: Additions,
    /// Registers the agent's MCP tools, for `--mcp`.
    pub mcp: Additions,
    /// The hook through which the model hears of refusals.
    pub notes: Notes,
    pub inner_sandbox: InnerSandbox,
    pub environment: Environment,
    pub gateway: gateway::Gateway,
    pub carry: Carry,
    /// What passes from one session of a workspace to the next.
    pub remember: Remember,
    pub seeds: Vec<Seed>,
    pub verify: verify::Verify,
    pub workspace: Workspace,
}

/// Where and how the CLI keeps its sessions.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(extend("required" = ["root", "files", "write", "format"]))]
pub struct Store {
    /// A normalised path under HOME.
    pub root: String,
    /// Globs under the root, in which `{id}` is the native id.
    pub files: Vec<String>,
    /// `jsonl-append`, `json-rewrite` or `sqlite-wal`.
    pub write: String,
    /// One store holds every session.
    pub shared: bool,
    /// A file's first record names its session, since its path does not.
    pub by_header: bool,
    /// The CLI rewrites a log's first line, which is then no alteration.
    pub revises_header: bool,
    /// In a private HOME the CLI looks only in the root, so that is where a session is copied to.
    pub flat: bool,
    /// A path starts with a folder that is named after the workspace, as Claude Code names it.
    pub by_workspace: bool,
    /// The reader for its files. `stockade harness list` shows the formats.
    pub format: String,
}

impl Store {
    pub fn is_appended(&self) -> bool {
        self.write == "jsonl-append"
    }

    pub fn is_document(&self) -> bool {
        !self.is_appended() && !self.is_database()
    }

    pub fn is_database(&self) -> bool {
        self.write == "sqlite-wal"
    }

    /// Whether the store holds `path`, which is relative to HOME, for session `id` or for any.
    pub fn holds(&self, path: &Path, id: Option<&str>) -> bool {
        let id = if self.shared { None } else { id };
        let inner = path.strip_prefix(&self.root);
        inner.is_ok_and(|inner| self.files.iter().any(|pattern| glob::matches(pattern, inner, id)))
    }
}

/// A place in which other versions or modes of the CLI keep sessions.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(extend("required" = ["root"]))]
pub struct OtherStore {
    /// A normalised path under HOME, or under a variable's directory, as in `$NAME/sessions`.
    pub root: String,
    /// The root of the stores that have the same layout, if there are any.
    pub like: Option<String>,
    /// Without `like`, globs for the files that hold usage. No reader knows them, so `read`
    /// reports them.
    pub files: Vec<String>,
}

/// How a session gets its native id.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(extend("required" = ["kind"]))]
pub struct Identity {
    /// `pre-minted` with `args`, `first-event` with `event` and a deadline, `api-created` with
    /// `call`, or `in-store`.
    pub kind: String,
    /// What gives the CLI the `{id}` that stockade minted.
    pub args: Vec<String>,
    /// What the CLI wants before a minted UUID.
    pub prefix: String,
    /// Only a headless run takes `args`; any other's id is found in the store.
    pub headless_only: bool,
    pub call: Option<String>,
    pub event: Option<String>,
    /// How long a headless run may take to record its session.
    #[serde(alias = "deadlineMs")]
    pub deadline_ms: Option<i64>,
}

impl Identity {
    pub fn is_pre_minted(&self) -> bool {
        self.kind == "pre-minted"
    }
}

/// How a session is continued.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(extend("required" = ["kind"]))]
pub struct Resume {
    /// `args` or `api`.
    pub kind: String,
    /// What continues the session `{id}`.
    pub args: Vec<String>,
    /// In place of `args`, where an interactive run needs others.
    pub interactive_args: Vec<String>,
    /// The flags or subcommands with which a user names an earlier session.
    pub by_id: Vec<String>,
    pub latest: Vec<String>,
    /// What stands for the latest session in place of an id. An empty one is an id left out.
    pub latest_ids: Vec<String>,
    pub fork: Vec<String>,
    /// Added when the session began in another directory.
    pub elsewhere: Vec<String>,
    /// Globs of files in HOME that name that HOME's own path, and that the CLI can make again.
    pub not_forked: Vec<String>,
}

/// What the store records.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Evidence {
    /// `provider-response`, `session-record`, or `turn-context` for only the requested model.
    #[serde(alias = "servedModel")]
    pub served_model: String,
    /// `per-response`, `cumulative` or `session-total`.
    pub usage: String,
    /// `session-record` or `none`.
    #[serde(alias = "endingError")]
    pub ending_error: String,
    /// A resumed session's records name the CLI version that wrote them.
    pub restates_version: bool,
}

/// Enough of the CLI's grammar to tell a flag from a value, and a subcommand from a prompt.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Syntax {
    pub value_flags: Vec<String>,
    pub optional_value_flags: Vec<String>,
    pub list_flags: Vec<String>,
    /// Whether `-ab` is one flag rather than two.
    pub whole_flags: bool,
    /// The flags or subcommands of a run that takes no input from a person.
    pub headless: Vec<String>,
    /// The flags of a headless run that takes any number of turns on standard input.
    pub streamed: Vec<String>,
    /// Whether a headless run reads standard input to its end before it starts.
    pub reads_stdin: bool,
    /// Those of a run that a client drives.
    pub served: Vec<String>,
    /// Those of a run that has no session.
    pub utility: Vec<String>,
}

/// The flags whose values are files.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "ArgumentFiles")]
pub struct Files {
    /// The CLI reads these files.
    pub read_flags: Vec<String>,
    /// It writes these.
    pub write_flags: Vec<String>,
    /// Those among them of which one value may list several files, with commas between them.
    pub comma_flags: Vec<String>,
    /// A relative path starts where the CLI was started, even with one of `workspace.dir_flags`.
    pub start_at_caller: bool,
}

/// One limit. If the CLI's own arguments choose a value, nothing that stockade adds may loosen it.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(extend("required" = ["set_by", "values"]))]
pub struct Choice {
    /// The flags and the settings that take its value, strongest first.
    pub set_by: Vec<String>,
    /// From the strictest to the loosest.
    pub values: Vec<String>,
    /// Other flags and settings, as `NAME` or `NAME=VALUE`, each with the value that it stands for.
    pub implied_by: BTreeMap<String, String>,
}

/// How the CLI copies its transcript to standard output, for an SDK's session store.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Mirror {
    /// The flags that ask for it.
    pub flags: Vec<String>,
    /// How each such line starts, up to the transcript's path in a JSON string.
    pub line_start: String,
}

/// The variables that the CLI gets from the caller, and those that it must not.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Environment {
    pub pass: Vec<String>,
    pub drop: Vec<String>,
    /// Variables that pass, whatever `drop` says, if their value matches the pattern beside them.
    pub pass_with_value: BTreeMap<String, String>,
    /// Settings whose values name further variables to pass.
    pub named_by: Vec<String>,
}

/// What comes from the user's HOME: files to `copy`, directories whose entries to `link`, and
/// `login` files.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Carry {
    /// The store variable that, in the caller's environment, says where the real files are.
    pub moved_by: Option<String>,
    pub copy: Vec<String>,
    pub link: Vec<String>,
    pub login: Vec<String>,
    pub refers: Refers,
}

/// An edit to a JSON or TOML file in the private HOME, which skips a first-run dialog.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Seed {
    pub file: String,
    pub interactive: bool,
    /// A table keyed by directory, from which other projects' entries are dropped.
    pub per_workspace: Option<String>,
    pub set: Object,
    pub default: Object,
    /// The whole content, if the file does not exist.
    pub create: Object,
}

/// The CLI's files in and above the workspace.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Workspace {
    /// Project files from which the CLI would later run commands outside the sandbox.
    pub protect: Vec<String>,
    /// Files that the CLI looks for in the workspace's ancestors.
    pub instructions: Vec<String>,
    /// JSON files that the CLI must be able to open in the workspace's ancestors. It finds them empty.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub settings_above: Vec<String>,
    /// The flags that give the CLI its working directory, which becomes the workspace.
    pub dir_flags: Vec<String>,
    /// The flags with which a user gives the CLI another directory to work in.
    pub add_flags: Vec<String>,
    /// Whether one value of those may list several, with commas between them.
    pub adds_by_comma: bool,
}

impl Harness {
    /// The store that holds `path`, which is relative to HOME.
    pub fn store_of(&self, path: &Path) -> Option<&Store> {
        self.stores.iter().find(|store| store.holds(path, None))
    }

    pub fn roots(&self) -> Vec<&Path> {
        distinct(self.stores.iter().map(|store| Path::new(&store.root)))
    }

    pub fn formats(&self) -> Vec<&str> {
        distinct(self.stores.iter().map(|store| store.format.as_str()))
    }
}

pub(super) fn distinct<T: Ord>(items: impl Iterator<Item = T>) -> Vec<T> {
    items.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}
