//! How a user sets a CLI's own sandbox up. That cannot start inside stockade's, so the limits that
//! these keys describe become the run's.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How a user asks for the CLI's own sandbox, and which limits they can give it.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct InnerSandbox {
    /// The flags that choose a mode.
    pub flags: Vec<String>,
    /// The settings that choose one, strongest first.
    pub keys: Vec<String>,
    /// The modes in which nothing is written.
    pub read_only: Vec<String>,
    /// The flags that turn it off.
    pub off: Vec<String>,
    /// The flags that cannot work without it.
    pub needed_by: Vec<String>,
    pub limits: Option<Limits>,
}

/// Where the limits are. A setting is a dotted path, in which `*` is any key or item, and `$mode`
/// is the chosen mode or one that it extends.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "SandboxLimits")]
pub struct Limits {
    /// The setting that turns the sandbox on. Without one, it is on in all but `open_modes`.
    pub enabled_by: Option<String>,
    /// The modes that limit nothing.
    pub open_modes: Vec<String>,
    /// The modes in which the workspace is writable. A user's own mode writes only what it lists,
    /// unless it extends one of these.
    pub workspace_modes: Vec<String>,
    /// The setting in which a user's own mode names the one that it extends.
    pub extends: Option<String>,
    /// The host's files that override the arguments. A file's name may hold a `*`.
    pub managed_files: Vec<String>,
    /// The host's file whose limits join the others, and whose choice of a mode is only a default.
    pub requirements_file: Option<String>,
    /// Sets of conditions, as a route has them. If all of one set hold, the CLI keeps its sandbox
    /// on whatever it is told, so the launch is refused.
    pub kept_on_when: Vec<Vec<String>>,
    /// The project's files, strongest first. They can narrow a run, and never widen it.
    pub project_files: Vec<String>,
    /// The switches that give commands the network.
    pub network_on: Vec<Setting>,
    /// The switches that keep commands to `allowed_hosts` even if there is none.
    pub network_filtered: Vec<Setting>,
    /// The flags that, like `--unattended`, give commands the network if no setting limits it.
    pub network_flags: Vec<String>,
    pub allowed_hosts: Vec<Setting>,
    pub denied_hosts: Vec<Setting>,
    /// The switches with which a managed file makes its own `allowed_hosts` the only ones.
    pub managed_hosts_only: Vec<Setting>,
    /// The settings that limit the network in a way that stockade cannot.
    pub unsupported_network: Vec<Setting>,
    pub denied_reads: Vec<Setting>,
    /// The exceptions to `denied_reads`.
    pub allowed_reads: Vec<Setting>,
    pub denied_writes: Vec<Setting>,
    /// The exceptions to `denied_writes`.
    pub allowed_writes: Vec<Setting>,
    /// The names of variables that commands must not get.
    pub denied_variables: Vec<Setting>,
    /// Names that stand for a path. An empty path is one that needs no rule in stockade.
    pub places: BTreeMap<String, String>,
    /// References to the URLs of the user's MCP servers, which the CLI must still reach.
    pub mcp_urls: Vec<String>,
    /// The flags that take more servers, as JSON or a file, each with the setting of their URLs.
    pub mcp_flags: BTreeMap<String, String>,
}

/// One setting, and how to read it.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "SandboxSetting", extend("required" = ["at"]))]
pub struct Setting {
    /// Its dotted path.
    pub at: String,
    /// It counts only in these modes, if any is given. An empty one stands for no choice of mode.
    pub modes: Vec<String>,
    /// It is a table, and what counts are the keys that have one of these values.
    pub marked: Vec<String>,
    /// Only entries of this form count, and of those the part in place of the `*`.
    pub form: Option<String>,
    /// An absolute path starts with `//`. One with a single `/` starts at the settings' own place.
    pub double_slash: bool,
}
