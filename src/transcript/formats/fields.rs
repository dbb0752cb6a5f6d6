//! A JSON object whose values are parsed only when they are asked for, which bounds the memory
//! that a record can take. A count that is asked for must be there, so none turns into zero.

use std::fmt;
use std::path::PathBuf;

use serde::de::{Deserialize, Deserializer, Error, MapAccess, Visitor};
use serde_json::Result;
use serde_json::value::RawValue;

use super::{Text, list, readable};
use crate::receipt::usage::Tokens;

const MAX_FIELDS: usize = 1000;
const MAX_PATH: usize = 1024;

#[derive(Default)]
pub struct Fields<'a>(Vec<(Text<'a>, &'a RawValue)>);

impl<'de> Deserialize<'de> for Fields<'de> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> std::result::Result<Self, D::Error> {
        input.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Fields<'de> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a JSON object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> std::result::Result<Self, A::Error> {
        while let Some(entry) = map.next_entry()? {
            if self.0.len() == MAX_FIELDS {
                return Err(Error::custom("an object has too many fields"));
            }
            self.0.push(entry);
        }
        Ok(self)
    }
}

pub fn damage(what: impl fmt::Display) -> serde_json::Error {
    Error::custom(what)
}

impl<'a> Fields<'a> {
    pub fn parse(json: &'a [u8]) -> Result<Self> {
        serde_json::from_slice(json)
    }

    /// A value other than null.
    pub fn raw(&self, key: &str) -> Option<&'a RawValue> {
        let (_, value) = self.0.iter().rfind(|(name, _)| name.0 == key)?;
        Some(*value).filter(|value| value.get() != "null")
    }

    pub fn has(&self, key: &str) -> bool {
        self.raw(key).is_some()
    }

    /// Whether any value is a list of objects.
    pub fn has_list(&self) -> bool {
        let items = self.0.iter().filter_map(|(_, value)| value.get().strip_prefix('['));
        items.into_iter().any(|items| items.trim_start().starts_with('{'))
    }

    pub fn get<T: Deserialize<'a>>(&self, key: &str) -> Option<T> {
        serde_json::from_str(self.raw(key)?.get()).ok()
    }

    /// A string or a number that names something, or else nothing.
    pub fn name(&self, key: &str) -> String {
        match self.get::<Text>(key) {
            Some(text) => crate::text::clip(&text.0, 200),
            None => self.get::<serde_json::Number>(key).map(|n| n.to_string()).unwrap_or_default(),
        }
    }

    /// The first of these names that is given, or else `fallback`.
    pub fn name_or(&self, keys: &[&str], fallback: &str) -> String {
        let mut names = keys.iter().map(|key| self.name(key));
        names.find(|name| !name.is_empty()).unwrap_or_else(|| fallback.to_owned())
    }

    pub fn path(&self, key: &str) -> Option<PathBuf> {
        self.raw(key).filter(|value| value.get().len() <= MAX_PATH).and_then(|_| self.get(key))
    }

    pub fn text(&self, key: &str) -> String {
        readable(self.raw(key))
    }

    /// A time, given as text or as seconds or milliseconds since 1970.
    pub fn time(&self, key: &str) -> Option<String> {
        let from_number = |count: f64| {
            let ms = if count < 1e11 { count * 1000.0 } else { count };
            jiff::Timestamp::from_millisecond(ms as i64).ok()
        };
        let time = self.get(key).and_then(from_number).or_else(|| self.get(key))?;
        Some(format!("{time:.3}"))
    }

    pub fn object(&self, key: &str) -> Result<Self> {
        let value = self.raw(key).ok_or_else(|| damage(format!("`{key}` is missing")))?;
        serde_json::from_str(value.get())
    }

    /// An object that need not be there.
    pub fn inner(&self, key: &str) -> Self {
        self.object(key).unwrap_or_default()
    }

    /// The objects in a list that need not be there.
    pub fn each(&self, key: &str) -> Result<impl Iterator<Item = Result<Self>> + use<'a>> {
        let items: Vec<&RawValue> = self.raw(key).map_or(Ok(Vec::new()), |it| list(it.get()))?;
        Ok(items.into_iter().map(|item| serde_json::from_str(item.get())))
    }

    /// A count. One whose key ends in `?` may be left out.
    pub fn count(&self, key: &str) -> Result<u64> {
        let name = key.trim_end_matches('?');
        match self.raw(name) {
            None if name != key => Ok(0),
            _ => self.get(name).ok_or_else(|| damage(format!("`{name}` is not a count"))),
        }
    }

    /// The counts of input, cache reads, cache writes, output and reasoning, as they are stated.
    pub fn tokens(&self, keys: [&str; 5]) -> Result<Tokens> {
        let [input, cache_read, cache_write, output, reasoning] = keys.map(|key| self.count(key));
        Ok(Tokens {
            input: input?,
            cache_read: cache_read?,
            cache_write: cache_write?,
            output: output?,
            reasoning: reasoning?,
        })
    }
}
