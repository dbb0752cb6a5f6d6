//! Parses a policy's or a config file's TOML so that a mistake names its line and the nearest known key.

use serde::de::DeserializeOwned;
use toml::de::{DeTable, Deserializer};

use crate::input::toml_problem;
use crate::text::clip;

/// A key that only the first release's files have.
const RETIRED: &str = "login_writeback";

/// `alias` is a second name that a key may have, and that key.
pub fn parse<T: DeserializeOwned>(text: &str, alias: Option<(&str, &str)>) -> Result<T, String> {
    let mut table = DeTable::parse(text).map_err(|error| toml_problem(text, &error))?;
    if let Some((alias, key)) = alias
        && let Some((mut name, value)) = table.get_mut().remove_entry(alias)
    {
        let line = line_at(text, name.span().start);
        *name.get_mut() = key.to_owned().into();
        if table.get_mut().insert(name, value).is_some() {
            return Err(format!("line {line}: `{alias}` and `{key}` mean the same; give one"));
        }
    }
    T::deserialize(Deserializer::from(table)).map_err(|error| {
        let problem = toml_problem(text, &error);
        match nearest_key(error.message(), alias.map(|(alias, _)| alias)) {
            Some(advice) => problem.replace(error.message(), &advice),
            None => problem,
        }
    })
}

/// Rewords serde's message for an unknown key, which lists all the known ones.
fn nearest_key(message: &str, also_known: Option<&str>) -> Option<String> {
    let (written, listed) =
        message.strip_prefix("unknown field `")?.rsplit_once("`, expected one of ")?;
    let written = clip(written, 80);
    let folded = written.to_lowercase().replace('-', "_");
    let known = listed.split(", ").map(|key| key.trim_matches('`')).chain(also_known);
    let distance = |key: &&str| strsim::osa_distance(&folded, key);
    let nearest = known.filter(|key| *key != RETIRED).min_by_key(distance)?;
    Some(format!("unknown field `{written}`; the nearest known key is `{nearest}`"))
}

/// Puts the line in front of a message that starts with `ORIGIN: KEY`. In a list, it is the line of
/// the entry that the message quotes.
pub fn with_line(message: &str, origin: &str, text: &str) -> String {
    match line_of(message, origin, text) {
        Some(line) => format!("line {line} of {message}"),
        None => message.to_owned(),
    }
}

pub fn line_of(message: &str, origin: &str, text: &str) -> Option<usize> {
    let rest = message.strip_prefix(origin)?.strip_prefix(": ")?;
    let key = rest.split([':', ' ']).next()?;
    let table = DeTable::parse(text).ok()?;
    let (name, value) = table.get_ref().get_key_value(key)?;
    let entries = value.get_ref().as_array().into_iter().flatten();
    let mut quoted = entries.filter(|entry| {
        entry.get_ref().as_str().is_some_and(|entry| rest.contains(&format!("`{entry}`")))
    });
    Some(line_at(text, quoted.next().map_or(name.span(), |entry| entry.span()).start))
}

fn line_at(text: &str, offset: usize) -> usize {
    text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1
}
