//! Parses an abridged line in one pass instead of three, when nobody wants its texts. It accepts
//! only what the full parser does, and leaves every other line to that, damaged ones included.

use std::fmt;

use serde::de::value::MapAccessDeserializer;
use serde::de::{Deserialize, Deserializer, Error, MapAccess, SeqAccess, Visitor};

use super::rows::{Content, Message, Row};
use crate::transcript::formats::{text, text_record};

const MAX_BLOCKS: usize = 1000;

/// A message that is a JSON object. serde would also accept an array.
pub struct Object<'a>(Message<'a>);

/// Which form of a line is being read.
#[derive(Clone, Copy)]
pub enum Form {
    Whole,
    Abridged,
}

impl Form {
    /// For a field that may have another shape, which is no damage. In an abridged line, a dropped
    /// string may be why it did not parse, so there the error stands and the whole line is read.
    pub fn optional<T>(self, parsed: serde_json::Result<T>) -> serde_json::Result<Option<T>> {
        match self {
            Self::Whole => Ok(parsed.ok()),
            Self::Abridged => parsed.map(Some),
        }
    }
}

pub fn row(abridged: &str) -> Option<Row<'_, Object<'_>>> {
    let row: Row<_> = text_record(abridged).ok()?;
    // An error's text is part of the ending, and the size of a `cost-state` has a limit.
    let needs_whole =
        row.is_api_error_message == Some(true) || text(&row.kind) == Some("cost-state");
    (!needs_whole).then_some(row)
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
