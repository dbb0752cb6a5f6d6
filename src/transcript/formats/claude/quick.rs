//! Parses an ordinary line in one pass instead of three, when nobody wants its texts. It accepts
//! only what the full parser does, and leaves every other line to that, damaged ones included.

use std::fmt;

use serde::de::value::MapAccessDeserializer;
use serde::de::{Deserialize, Deserializer, Error, MapAccess, SeqAccess, Visitor};

use super::rows::{Content, Message, Row};

const MAX_BLOCKS: usize = 1000;

/// A message that is a JSON object. serde would also accept an array.
pub struct Object<'a>(Message<'a>);

pub fn row(line: &[u8]) -> Option<Row<'_, Object<'_>>> {
    let line = str::from_utf8(line).ok().filter(|line| line.starts_with('{'))?;
    // An error's text is part of the ending.
    serde_json::from_str(line).ok().filter(|row: &Row<_>| row.is_api_error_message != Some(true))
}

pub fn message(object: Option<Object>) -> serde_json::Result<Message> {
    object.map_or_else(|| Message::parse(None), |object| Ok(object.0))
}

impl<'de: 'a, 'a> Deserialize<'de> for Object<'a> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_map(Fields)
    }
}

struct Fields;

impl<'de> Visitor<'de> for Fields {
    type Value = Object<'de>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a message")
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
        Message::deserialize(MapAccessDeserializer::new(map)).map(Object)
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for Content<'a> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(Blocks)
    }
}

struct Blocks;

impl<'de> Visitor<'de> for Blocks {
    type Value = Content<'de>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a list")
    }

    /// serde's own error would quote the whole of it.
    fn visit_str<E: Error>(self, _: &str) -> Result<Self::Value, E> {
        Err(E::custom("a text"))
    }

    /// serde refuses a list that is not read to its end.
    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self::Value, A::Error> {
        let blocks = std::iter::from_fn(|| list.next_element().transpose()).take(MAX_BLOCKS);
        Ok(Content { json: None, blocks: blocks.collect::<Result<_, _>>()? })
    }
}
