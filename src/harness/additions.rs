//! The arguments, settings and variables that a harness contract adds to a launch.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::settings::Object;

/// What stockade adds to a launch under some condition.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Additions {
    pub args: Vec<String>,
    pub headless_args: Vec<String>,
    pub settings: Object,
    pub env: BTreeMap<String, String>,
}
