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

impl Additions {
    /// These additions with each placeholder replaced by its value, in keys too.
    pub fn with(&self, values: &[(&str, &str)]) -> serde_json::Result<Self> {
        let mut json = serde_json::to_string(self)?;
        for (placeholder, value) in values {
            let quoted = serde_json::to_string(value)?;
            json = json.replace(placeholder, &quoted[1..quoted.len() - 1]);
        }
        serde_json::from_str(&json)
    }
}
