//! The parts of the receipt that come from the meter: what the gateway saw, and the budget.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::usage::Counts;

/// What the model gateway saw.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct GatewayReport {
    pub status: GatewayStatus,
    /// Why the figures come from the transcript, if they do.
    pub reason: Option<String>,
    pub endpoints: Vec<String>,
    pub requests: u64,
    /// The kinds of failed request.
    pub errors: Vec<ModelError>,
    /// How many more requests failed, in ways that are not listed.
    #[serde(default)]
    pub errors_omitted: u64,
    /// The responses that no transcript holds; `null` if they cannot be told from the rest.
    pub side_calls: Option<Vec<SideCall>>,
    /// How many more side calls there were than are listed.
    pub side_calls_omitted: u64,
}

/// The figures are the gateway's if it was `used`, and otherwise the transcript's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum GatewayStatus {
    Used,
    Unused,
    Off,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ModelError {
    pub http_status: Option<u16>,
    pub message: String,
    pub count: u64,
}

/// A response that the CLI asked for itself, such as a title.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct SideCall {
    pub id: Option<String>,
    pub model: String,
    pub usage: Counts,
}

/// The run's limits, and how far it went past them.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Budget {
    pub max_tokens: Option<u64>,
    pub max_cost_usd: Option<f64>,
    pub require_model: Vec<String>,
    /// The limit that was passed, if one was.
    pub exceeded: Option<Limit>,
    pub overshoot_tokens: Option<u64>,
    pub overshoot_usd: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Limit {
    Tokens,
    Cost,
    Model,
}
