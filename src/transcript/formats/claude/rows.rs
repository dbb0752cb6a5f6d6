//! The fields of Claude Code's transcript lines that the reader uses.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::receipt::usage::Tokens;
use crate::transcript::formats::{self, Text};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Row<'a, M = &'a RawValue> {
    #[serde(borrow, rename = "type")]
    pub kind: Option<Text<'a>>,
    pub subtype: Option<Text<'a>>,
    pub id: Option<Text<'a>>,
    pub uuid: Option<Text<'a>>,
    pub timestamp: Option<Text<'a>>,
    pub version: Option<&'a RawValue>,
    pub entrypoint: Option<Text<'a>>,
    pub message: Option<M>,
    pub data: Option<&'a RawValue>,
    pub attachment: Option<&'a RawValue>,
    pub request_id: Option<Text<'a>>,
    pub request_digest: Option<Text<'a>>,
    pub request_ref: Option<Text<'a>>,
    pub requested_model: Option<Text<'a>>,
    pub api_error_status: Option<u16>,
    pub is_api_error_message: Option<bool>,
    pub is_sidechain: Option<bool>,
    pub is_meta: Option<bool>,
    pub is_compact_summary: Option<bool>,
    pub tool_ends_turn: Option<bool>,
    pub tool_use_result: Option<&'a RawValue>,
}

/// The result of a call that started a sub-agent.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Delegation {
    pub agent_id: String,
}

#[derive(Deserialize)]
pub struct Message<'a, C = Content<'a>> {
    #[serde(borrow)]
    pub id: Option<Text<'a>>,
    pub model: Option<Text<'a>>,
    pub content: Option<C>,
    /// `Some(None)` is an explicit null: the stream had not ended when the line was written.
    #[serde(default, deserialize_with = "present")]
    pub stop_reason: Option<Option<String>>,
    pub usage: Option<Usage>,
}

pub struct Content<'a> {
    /// Left out by the quick parser, whose lines need no text.
    pub json: Option<&'a RawValue>,
    pub blocks: Vec<Block<'a>>,
}

fn present<'de, D: serde::Deserializer<'de>>(field: D) -> Result<Option<Option<String>>, D::Error> {
    Option::deserialize(field).map(Some)
}

#[derive(Deserialize)]
pub struct Usage {
    pub input_tokens: u64,
    pub output_tokens: u64,
    pub cache_read_input_tokens: Option<u64>,
    pub cache_creation_input_tokens: Option<u64>,
    pub output_tokens_details: Option<OutputDetails>,
}

#[derive(Deserialize)]
pub struct OutputDetails {
    pub thinking_tokens: Option<u64>,
}

#[derive(Deserialize)]
pub struct Block<'a> {
    #[serde(borrow, rename = "type")]
    pub kind: Text<'a>,
    pub id: Option<Text<'a>>,
    pub name: Option<Text<'a>>,
    pub text: Option<&'a RawValue>,
    pub input: Option<&'a RawValue>,
    pub tool_use_id: Option<Text<'a>>,
    pub content: Option<&'a RawValue>,
    pub is_error: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CostState {
    pub model_usage: BTreeMap<String, ModelTotals>,
    #[serde(rename = "totalCostUSD")]
    pub cost: Option<f64>,
    pub has_unknown_model_cost: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ModelTotals {
    pub input_tokens: u64,
    pub output_tokens: u64,
    pub thinking_tokens: u64,
    pub cache_read_input_tokens: u64,
    pub cache_creation_input_tokens: u64,
}

impl<'a> Message<'a> {
    pub fn parse(json: Option<&'a RawValue>) -> serde_json::Result<Self> {
        let Message::<&RawValue> { id, model, content: json, stop_reason, usage } =
            formats::part(json)?;
        let list = json.map(RawValue::get).filter(|json| json.starts_with('['));
        let content = Some(Content { json, blocks: list.map_or(Ok(Vec::new()), formats::list)? });
        Ok(Self { id, model, content, stop_reason, usage })
    }

    pub fn blocks(&self) -> &[Block<'a>] {
        self.content.as_ref().map_or(&[], |content| &content.blocks)
    }

    /// A cut stream keeps the opening count of 1, whatever stop reason the CLI then gives it.
    pub fn is_finished(&self) -> bool {
        self.tokens().output > 1 && self.stop_reason != Some(None)
    }

    pub fn json(&self) -> Option<&'a RawValue> {
        self.content.as_ref()?.json
    }

    pub fn tokens(&self) -> Tokens {
        self.usage.as_ref().map_or_else(Tokens::default, |usage| Tokens {
            input: usage.input_tokens,
            cache_read: usage.cache_read_input_tokens.unwrap_or(0),
            cache_write: usage.cache_creation_input_tokens.unwrap_or(0),
            output: usage.output_tokens,
            reasoning: usage
                .output_tokens_details
                .as_ref()
                .and_then(|d| d.thinking_tokens)
                .unwrap_or(0),
        })
    }
}
