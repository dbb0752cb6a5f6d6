//! The fields of Codex's rollout lines that the reader uses. `quick.rs` names those of a row and of a
//! payload too, so a new one goes there as well.

use std::path::PathBuf;

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::receipt::usage::Tokens;
use crate::transcript::formats::quick::Scanned;
use crate::transcript::formats::{Header, Text, part, record, small, text};

#[derive(Default, Deserialize)]
pub struct Row<'a> {
    #[serde(borrow, rename = "type")]
    pub kind: Option<Text<'a>>,
    pub timestamp: Option<Text<'a>>,
    pub ordinal: Option<u64>,
    pub payload: Option<&'a RawValue>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Meta {
    pub id: Option<String>,
    pub session_id: Option<String>,
    pub parent_thread_id: Option<String>,
    pub forked_from_id: Option<String>,
    pub subagent_history_start_ordinal: Option<u64>,
    pub history_base: Option<HistoryBase>,
    pub cwd: Option<PathBuf>,
    pub cli_version: Option<String>,
    #[serde(deserialize_with = "small_value")]
    pub source: Value,
}

#[derive(Deserialize)]
pub struct HistoryBase {
    pub thread_id: String,
}

fn small_value<'de, D: serde::Deserializer<'de>>(field: D) -> Result<Value, D::Error> {
    small(<&RawValue>::deserialize(field)?.get().as_bytes()).map_err(serde::de::Error::custom)
}

impl Meta {
    /// `None` unless the line is a sound `session_meta`. Most of one is instructions to the model.
    pub fn of(line: &[u8]) -> Option<Self> {
        let abridged = Scanned::new(line, &mut Vec::new()).map(|line| line.abridged());
        abridged.and_then(|line| Self::parse(line.as_bytes())).or_else(|| Self::parse(line))
    }

    pub fn parse(line: &[u8]) -> Option<Self> {
        let row = record::<Row>(line).ok().filter(|row| text(&row.kind) == Some("session_meta"))?;
        part(row.payload).ok()
    }

    fn parent(&self) -> Option<&str> {
        let spawned = self.source.pointer("/subagent/thread_spawn/parent_thread_id");
        self.parent_thread_id.as_deref().or(spawned.and_then(Value::as_str))
    }

    pub fn describe(&self, header: &mut Header) {
        let root = self.session_id.as_deref().or(self.parent()).or(self.id.as_deref());
        header.is_main =
            self.parent().is_none() && (root == self.id.as_deref() || self.id.is_none());
        header.session = root.unwrap_or(&header.session).to_owned();
        header.cwd.clone_from(&self.cwd);
        header.builds_on = self.history_base.as_ref().map(|base| base.thread_id.clone());
        header.thread.clone_from(&self.id);
        header.forked_from = self.forked_from_id.as_deref().or(self.parent()).map(Into::into);
    }
}

#[derive(Default, Deserialize)]
pub struct Payload<'a> {
    #[serde(borrow, rename = "type")]
    pub kind: Option<Text<'a>>,
    pub id: Option<Text<'a>>,
    pub role: Option<Text<'a>>,
    pub name: Option<Text<'a>>,
    pub model: Option<Text<'a>>,
    pub call_id: Option<Text<'a>>,
    pub response_id: Option<Text<'a>>,
    pub content: Option<&'a RawValue>,
    pub arguments: Option<&'a RawValue>,
    pub input: Option<&'a RawValue>,
    pub output: Option<&'a RawValue>,
    pub usage: Option<Json<'a>>,
    pub info: Option<Json<'a>>,
    pub error: Option<Json<'a>>,
    pub item: Option<&'a RawValue>,
    pub message: Option<Json<'a>>,
}

/// A value that is yet to be parsed. Unlike a `RawValue`, it can be made without serde.
#[derive(Clone, Copy, Default)]
pub struct Json<'a>(pub &'a str);

impl<'de: 'a, 'a> Deserialize<'de> for Json<'a> {
    fn deserialize<D: serde::Deserializer<'de>>(field: D) -> Result<Self, D::Error> {
        <&RawValue>::deserialize(field).map(|json| Self(json.get()))
    }
}

/// What a sub-agent did. When it starts, `id` is the call's.
#[derive(Deserialize)]
pub struct Activity {
    pub id: String,
    pub kind: String,
    pub agent_thread_id: String,
}

#[derive(Clone, Copy, Deserialize)]
pub struct Usage {
    pub input_tokens: u64,
    pub output_tokens: u64,
    pub cached_input_tokens: Option<u64>,
    pub cache_write_input_tokens: Option<u64>,
    pub reasoning_output_tokens: Option<u64>,
}

impl Usage {
    pub fn tokens(self) -> Tokens {
        let cache_read = self.cached_input_tokens.unwrap_or(0);
        let cache_write = self.cache_write_input_tokens.unwrap_or(0);
        let input = self.input_tokens.saturating_sub(cache_read).saturating_sub(cache_write);
        let reasoning = self.reasoning_output_tokens.unwrap_or(0);
        Tokens { input, cache_read, cache_write, output: self.output_tokens, reasoning }
    }
}

#[derive(Deserialize)]
pub struct RunningTotals {
    pub total_token_usage: Usage,
    pub last_token_usage: Option<Usage>,
}
