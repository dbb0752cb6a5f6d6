//! Paths and arguments in JSON, which need not be UTF-8. Use as `#[serde(with = "os_text")]`.

use schemars::JsonSchema;
use serde::Deserialize;
pub use stockade_keeper::os_text::{deserialize, serialize};

/// A path or other text: a string, or its `bytes` if it is not UTF-8.
#[derive(JsonSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "it only describes the stored form to schemas")]
pub enum Text {
    Utf8(String),
    Raw { bytes: Vec<u8> },
}

/// Turns each list of bytes in `value` into the nearest text, if `wanted` holds for that text.
pub fn spell_out(value: &mut serde_json::Value, wanted: &dyn Fn(&str) -> bool) {
    use serde_json::Value;
    match value {
        Value::Object(fields) if fields.get("bytes").is_some_and(Value::is_array) => {
            let bytes = Vec::<u8>::deserialize(&fields["bytes"]);
            let text = bytes.map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
            text.into_iter().filter(|text| wanted(text)).for_each(|text| *value = text.into());
        }
        Value::Object(fields) => fields.values_mut().for_each(|inner| spell_out(inner, wanted)),
        Value::Array(items) => items.iter_mut().for_each(|inner| spell_out(inner, wanted)),
        _ => {}
    }
}
