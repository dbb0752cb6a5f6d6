//! The rows of a database as lines: `{"table", "session", "key", "row"}`. A row comes again each
//! time that it changes, and the rows of each session go to a reader of their own.

use std::collections::BTreeMap;

use serde_json::Result;

use super::Reader;
use super::fields::{Fields, damage};
use crate::transcript::dedup::Out;

const MAX_SESSIONS: usize = 10_000;

/// The tables of one schema, in the order in which they are read. The first lists the sessions.
pub type Layout = &'static [Table];

pub struct Table {
    pub name: &'static str,
    /// The column that names a row's session.
    pub session: &'static str,
    /// The columns that tell a session's rows apart.
    pub key: &'static [&'static str],
    pub order: &'static [&'static str],
    /// The columns that hold JSON, as text or compressed.
    pub json: &'static [&'static str],
    /// Some versions of the schema lack it.
    pub optional: bool,
    /// The CLI deletes its rows in the ordinary course.
    pub transient: bool,
    /// One row holds all of a session's messages.
    pub holds_messages: bool,
}

impl Table {
    /// What most tables are like.
    pub const USUAL: Self = Self {
        name: "",
        session: "session_id",
        key: &["id"],
        order: &["id"],
        json: &[],
        optional: false,
        transient: false,
        holds_messages: false,
    };

    pub fn lists_sessions(&self, layouts: &[Layout]) -> bool {
        layouts.iter().any(|layout| layout.first().is_some_and(|first| first.name == self.name))
    }
}

/// The start of a line, which is the same for each version of its row.
pub fn identity(line: &[u8]) -> &[u8] {
    &line[..memchr::memmem::find(line, br#","row":"#).unwrap_or(line.len())]
}

pub fn is_transient(layouts: &[Layout], line: &[u8]) -> bool {
    let name = line.split(|&byte| byte == b'"').nth(3).unwrap_or_default();
    layouts.iter().copied().flatten().any(|table| table.transient && table.name.as_bytes() == name)
}

/// The columns in a line, or none if it is not a row.
pub fn columns(line: &[u8]) -> Fields<'_> {
    Fields::parse(line).map(|line| line.inner("row")).unwrap_or_default()
}

pub trait SessionReader: Send {
    fn new(session: &str) -> Self;
    /// Returns whether the row is of a kind that the reader knows.
    fn row(&mut self, table: &str, row: &Fields, out: &mut Out) -> Result<bool>;
    fn end_reading(&mut self, _: &mut Out) {}
    fn is_sub_agent(&self) -> bool;
}

/// Each session's reader, and whether it has had rows since its reading last ended.
struct Sessions<R>(BTreeMap<String, (R, bool)>);

pub fn reader<R: SessionReader + 'static>() -> Option<Box<dyn Reader>> {
    Some(Box::new(Sessions::<R>(BTreeMap::new())))
}

impl<R: SessionReader> Reader for Sessions<R> {
    fn line(&mut self, line: &[u8], out: &mut Out) -> Result<bool> {
        let line = Fields::parse(line)?;
        let session = line.name("session");
        if self.0.len() >= MAX_SESSIONS && !self.0.contains_key(&session) {
            return Err(damage("there are too many sessions"));
        }
        out.thread = Some(session.clone());
        let (reader, fed) = self.0.entry(session).or_insert_with_key(|id| (R::new(id), false));
        (*fed, out.sub_agent) = (true, reader.is_sub_agent());
        reader.row(&line.name("table"), &line.object("row")?, out)
    }

    fn end_reading(&mut self, out: &mut Out) {
        for (session, (reader, fed)) in &mut self.0 {
            if std::mem::take(fed) {
                (out.thread, out.sub_agent) = (Some(session.clone()), reader.is_sub_agent());
                reader.end_reading(out);
            }
        }
    }

    fn is_sub_agent(&self) -> bool {
        false
    }
}
