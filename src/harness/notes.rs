//! How stockade's hook is added to a CLI, so that the model hears what a tool call was refused.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::additions::Additions;
use super::settings::{self, Object, Placeholders};

/// Settings, or a plugin, that run `stockade notes-hook` after each tool call.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Notes {
    pub settings: Object,
    /// The file in HOME that gets them. Without it, they go on the command line.
    pub file: Option<String>,
    /// Lists among the settings. `{NAME}` is the place that the hook gets in the list NAME, after
    /// the entries that the user gave on the command line.
    pub indexed: Vec<String>,
    /// The content of a plugin's files in HOME. Each run writes them afresh.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub files: BTreeMap<String, String>,
    /// Variables that lead the CLI to the hook.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<String, String>,
}

impl Notes {
    pub fn has_hook(&self) -> bool {
        !self.settings.is_empty() || !self.files.is_empty()
    }

    pub fn variables(&self, placeholders: &Placeholders) -> Vec<(String, String)> {
        let fill =
            |(name, value): (&String, &String)| Some((name.clone(), placeholders.fill(value)?));
        self.env.iter().filter_map(fill).collect()
    }

    /// The settings for the command line. They repeat the user's own under the same keys, which a
    /// later flag would otherwise replace.
    pub fn pins(&self, given: &Object) -> Object {
        if self.file.is_some() {
            return Object::new();
        }
        let mut pins = given.clone();
        pins.retain(|key, _| self.settings.contains_key(key));
        let theirs = Value::Object(pins.clone());
        let mut ours = Additions { settings: self.settings.clone(), ..Additions::default() };
        for name in &self.indexed {
            let index = settings::get(&theirs, name).and_then(Value::as_array).map_or(0, Vec::len);
            ours = ours.with(&[(&format!("{{{name}}}"), &index.to_string())]).unwrap_or(ours);
        }
        settings::merge(&mut pins, ours.settings);
        pins
    }
}
