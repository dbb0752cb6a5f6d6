//! The receipt's account of the credentials that were used on the agent's behalf.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The uses of one credential for one operation at one host.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct CredentialUse {
    /// `git`, a package manager's name, or what `--allow-credential` named.
    pub name: String,
    /// `null` for signing.
    pub host: Option<String>,
    /// `read`, `fetch`, `push`, `sign commit`, `sign tag`, or the HTTP method for a named credential.
    pub operation: String,
    /// HTTP requests, ssh connections or signatures.
    pub count: u64,
    /// For a push: each update that went to the server.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub refs: Vec<PushedRef>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct PushedRef {
    /// Its path at the host.
    pub repository: String,
    /// Such as `refs/heads/fix`.
    #[serde(rename = "ref")]
    pub name: String,
    /// The commit that the branch was at; all zeros for a new branch.
    pub old: String,
    pub new: String,
    /// Whether the server made the update; `null` if its answer did not come.
    pub accepted: Option<bool>,
}
