//! How stockade's hook is added to a CLI, so that the model hears what a tool call was refused.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::additions::Additions;
use super::settings::{self, Object};

/// Settings that run `stockade notes-hook` after each tool call.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Notes {
    pub settings: Object,
    /// The file in HOME that gets them. Without it, they go on the command line.
    pub file: Option<String>,
    /// Lists among the settings. `{NAME}` is the place that the hook gets in the list NAME, after
    /// the entries that the user gave on the command line.
    pub indexed: Vec<String>,
}

impl Notes {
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
