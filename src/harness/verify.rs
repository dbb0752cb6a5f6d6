//! The part of a harness contract that says how to point the CLI at a scripted model.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How to point the CLI at a scripted model. Every text may hold `{url}`, the model's address with
/// no path, `{key}`, a dummy key, and `{workspace}`. A contract with no `args` cannot be verified.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Verify {
    /// What follows the command in a headless, unattended run of `{prompt}`, new or resumed.
    pub args: Vec<String>,
    /// The caller's environment.
    pub env: BTreeMap<String, String>,
    /// The content of files in the caller's HOME.
    pub files: BTreeMap<String, String>,
    /// The steps that the CLI will not take without an account with its vendor.
    pub needs_account: Vec<Step>,
    /// The store does not say how much of the output was reasoning.
    pub omits_reasoning: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    ToolCall,
    Resume,
    ProviderError,
    Kill,
}

impl Step {
    pub const ALL: [Self; 4] = [Self::ToolCall, Self::Resume, Self::ProviderError, Self::Kill];
}
