//! One reader per native format. A reader turns a transcript's lines into calls on an [`Out`].

mod amp;
mod claude;
mod codex;
mod common;
mod droid;
mod fields;
mod forge;
mod gemini;
mod hermes;
mod kimi;
mod opencode;
mod pi;
mod quick;
pub mod rows;
mod sidecar;

use std::borrow::Cow;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::dedup::Out;

const SMALL: usize = 64 << 10;
const MAX_ITEMS: usize = 20_000;

pub struct Format {
    pub id: &'static str,
    /// A reader for the file at this path within the store, if it is a transcript.
    pub reader: fn(&Path) -> Option<Box<dyn Reader>>,
    /// What a file's path says of it.
    pub header: fn(&Path) -> Header,
    /// Adds what one of its first lines says. Returns whether to look at more.
    pub refine: fn(&mut Header, &[u8]) -> bool,
    /// The sets of tables in which a database of this format may keep its sessions.
    pub layouts: &'static [rows::Layout],
}

pub trait Reader: Send {
    /// Returns whether the line is a kind of record that the reader knows.
    fn line(&mut self, line: &[u8], out: &mut Out) -> serde_json::Result<bool>;
    /// Does what `line` does in less time, when nobody wants the texts. `room` is for [`quick::Scanned`].
    /// `None` leaves the line to `line`, with nothing counted, and is the answer to any damage.
    fn quick_line(&mut self, _line: &[u8], _room: &mut Vec<u64>, _out: &mut Out) -> Option<bool> {
        None
    }
    /// Reports what was left unfinished, and is then ready for a later run's lines.
    fn end_reading(&mut self, out: &mut Out);
    fn is_sub_agent(&self) -> bool;
}

/// Which session a file belongs to.
#[derive(Clone, Debug, Default)]
pub struct Header {
    /// The top-level session, also for a sub-agent's file.
    pub session: String,
    /// Whether this is that session's own transcript.
    pub is_main: bool,
    pub cwd: Option<PathBuf>,
    /// A session whose files this one needs in order to resume.
    pub builds_on: Option<String>,
    /// The conversation's own id, which for a sub-agent is not its session's.
    pub thread: Option<String>,
    /// The conversation whose records this one may start by repeating.
    pub forked_from: Option<String>,
}

pub fn by_id(id: &str) -> Option<&'static Format> {
    let formats = [
        &amp::FORMAT,
        &claude::FORMAT,
        &codex::FORMAT,
        &droid::FORMAT,
        &forge::FORMAT,
        &gemini::FORMAT,
        &hermes::FORMAT,
        &kimi::FORMAT,
        &opencode::FORMAT,
        &pi::OPENCLAW,
        &pi::PI,
        &pi::PRIME,
        &sidecar::MESSAGES,
        &sidecar::SESSION,
    ];
    formats.into_iter().find(|format| format.id == id)
}

/// A JSON string that borrows from the line unless it has escapes.
#[derive(Deserialize)]
pub struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

fn text<'a>(field: &'a Option<Text>) -> Option<&'a str> {
    field.as_ref().map(|text| &*text.0)
}

/// The readable text of a value: a string, or the `text` of each block in a list.
/// Anything else, such as a string with half a surrogate pair, is given as its JSON.
fn readable(value: Option<&RawValue>) -> String {
    #[derive(Deserialize)]
    struct Block {
        text: Option<String>,
    }
    let json = value.map_or("", RawValue::get);
    let blocks = || {
        let blocks = list::<Block>(json).ok()?;
        Some(blocks.into_iter().filter_map(|block| block.text).collect::<Vec<_>>().join("\n"))
    };
    serde_json::from_str(json).ok().or_else(blocks).unwrap_or_else(|| json.to_owned())
}

/// Parses a list, unless its items are so many that they would take far more memory than their text.
fn list<'a, T: Deserialize<'a>>(json: &'a str) -> serde_json::Result<Vec<T>> {
    if json.len() > SMALL && serde_json::from_str::<Vec<IgnoredAny>>(json)?.len() > MAX_ITEMS {
        return Err(serde::de::Error::custom("a list is too long"));
    }
    serde_json::from_str(json)
}

/// Parses a value that is held whole, and that is small in any real transcript.
fn small<'a, T: Deserialize<'a>>(json: &'a [u8]) -> serde_json::Result<T> {
    if json.len() > SMALL {
        return Err(serde::de::Error::custom("a value is too large"));
    }
    serde_json::from_slice(json)
}

/// Parses a record. serde would also accept an array for a struct, which here is damage.
fn record<'a, T: Deserialize<'a>>(json: &'a [u8]) -> serde_json::Result<T> {
    if json.starts_with(b"{") { serde_json::from_slice(json) } else { Err(not_an_object()) }
}

/// Parses a field that a record of this kind must have.
fn part<'a, T: Deserialize<'a>>(value: Option<&'a RawValue>) -> serde_json::Result<T> {
    text_record(value.map_or("", RawValue::get))
}

/// As [`record`], and faster, since serde need not check that each string is UTF-8.
fn text_record<'a, T: Deserialize<'a>>(json: &'a str) -> serde_json::Result<T> {
    if json.starts_with('{') { serde_json::from_str(json) } else { Err(not_an_object()) }
}

fn not_an_object() -> serde_json::Error {
    serde::de::Error::custom("not a JSON object")
}
