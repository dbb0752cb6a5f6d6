//! A known secret never survives, and redacted JSON stays JSON.
//! Input: the secret, then a text in which each `@` stands for it.

use serde_json::{Value, json};

use crate::redact::Redactor;
use crate::redact::known::Known;

pub fn check(data: &[u8]) {
    let Some((secret, around)) = super::heading(data) else { return };
    // This makes it long enough to be known, and tells it from the text around it.
    let secret = format!("Z9q{secret}7Xw4Lm");
    let mut known = Known::default();
    known.add(secret.as_bytes()).expect("a salt");
    let redactor = Redactor::knowing(known);
    let copied = |input: &[u8]| {
        let mut out = Vec::new();
        redactor.copy(input, &mut out).expect("a copy in memory");
        out
    };
    copied(around);

    let text = String::from_utf8_lossy(around).replacen('@', &format!(" {secret}"), 4);
    let quoted = json!({"text": text}).to_string();
    let is_whole = !secret.contains('…');
    assert!(!(is_whole && redactor.text(&text).contains(&secret)));
    for json in [&text, &quoted, &json!([quoted]).to_string()] {
        let Ok(mut value @ (Value::Object(_) | Value::Array(_))) = serde_json::from_str(json)
        else {
            continue;
        };
        let copy: Value = serde_json::from_slice(&copied(json.as_bytes())).expect("JSON");
        assert!(!(is_whole && copy["text"].as_str().is_some_and(|it| it.contains(&secret))));
        redactor.json(&mut value);
        assert!(!value.is_string(), "the whole value was given up");
    }
}
