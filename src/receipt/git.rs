//! Where a run left its repository.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Where the run left the checkout that holds its workspace.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Git {
    /// The branch that is checked out; `null` if `HEAD` is detached.
    pub branch: Option<String>,
    /// The commit that `HEAD` was at launch, or from which a job's branch began; `null` if there was none.
    pub base: Option<String>,
    /// The commit that `HEAD` is at the end; `null` if there is none, or the supervisor was killed.
    pub head: Option<String>,
    /// Whether a file that the run changed, and that git does not ignore, differs from `head`;
    /// `null` if that is not known.
    pub dirty: Option<bool>,
}
