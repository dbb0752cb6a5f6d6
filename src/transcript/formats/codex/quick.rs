//! Picks a line's fields in one walk, when nobody wants its texts. Codex's records are many and short,
//! and serde takes several times as long over them. It accepts only what serde does, with the same values.

use std::borrow::Cow;

use super::rows::{Json, Payload, Row};
use crate::transcript::formats::Text;
use crate::transcript::formats::quick::{Scanned, Walk};

/// Fills in a row without its raw payload, and a payload without the fields that only the log needs.
pub fn parse<'a>(line: &'a Scanned, row: &mut Row<'a>, payload: &mut Payload<'a>) -> Option<()> {
    let (mut walk, mut keys) = (Walk::new(line), Keys::default());
    let mut has_payload = false;
    walk.object(|walk, key| {
        match key {
            b"type" => row.kind = text(keys.once(0, walk)?)?,
            b"timestamp" => row.timestamp = text(keys.once(1, walk)?)?,
            b"ordinal" => row.ordinal = Some(keys.once(2, walk)?.parse().ok()?),
            b"payload" if has_payload => return None,
            b"payload" => {
                has_payload = true;
                parse_payload(walk, payload)?;
            }
            _ => pass_over(key, walk)?,
        }
        Some(())
    })?;
    (has_payload && walk.is_at_end()).then_some(())
}

fn parse_payload<'a>(walk: &mut Walk<'a>, payload: &mut Payload<'a>) -> Option<()> {
    let mut keys = Keys::default();
    walk.object(|walk, key| {
        match key {
            b"type" => payload.kind = text(keys.once(0, walk)?)?,
            b"id" => payload.id = text(keys.once(1, walk)?)?,
            b"role" => payload.role = text(keys.once(2, walk)?)?,
            b"name" => payload.name = text(keys.once(3, walk)?)?,
            b"model" => payload.model = text(keys.once(4, walk)?)?,
            b"call_id" => payload.call_id = text(keys.once(5, walk)?)?,
            b"response_id" => payload.response_id = text(keys.once(6, walk)?)?,
            b"usage" => payload.usage = json(keys.once(7, walk)?),
            b"info" => payload.info = json(keys.once(8, walk)?),
            b"error" => payload.error = json(keys.once(9, walk)?),
            b"message" => payload.message = json(keys.once(10, walk)?),
            b"content" => _ = keys.once(11, walk)?,
            b"arguments" => _ = keys.once(12, walk)?,
            b"input" => _ = keys.once(13, walk)?,
            b"output" => _ = keys.once(14, walk)?,
            b"item" => _ = keys.once(15, walk)?,
            _ => pass_over(key, walk)?,
        }
        Some(())
    })
}

/// The known keys that an object has had so far, each as a bit. One that comes twice is damage.
#[derive(Default)]
struct Keys(u16);

impl Keys {
    fn once<'a>(&mut self, number: u8, walk: &mut Walk<'a>) -> Option<&'a str> {
        if self.0 & (1 << number) != 0 {
            return None;
        }
        self.0 |= 1 << number;
        walk.value()
    }
}

fn pass_over(key: &[u8], walk: &mut Walk) -> Option<()> {
    // With an escape in it, it may spell a known key.
    if has_escape(key) { None } else { walk.value().map(drop) }
}

/// `None` unless the value is null or a string with no escape.
fn text(value: &str) -> Option<Option<Text<'_>>> {
    match value.as_bytes() {
        b"null" => Some(None),
        [b'"', inner @ .., b'"'] if !has_escape(inner) => {
            Some(Some(Text(Cow::Borrowed(&value[1..=inner.len()]))))
        }
        _ => None,
    }
}

fn has_escape(string: &[u8]) -> bool {
    string.contains(&b'\\')
}

fn json(value: &str) -> Option<Json<'_>> {
    (value != "null").then_some(Json(value))
}
