//! Reads a SQLite store as hostile input. SQLite sees only a private copy of the database and
//! its write-ahead log, and only the rows of sessions come out, since the rest holds credentials.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use base64::Engine;
use nix::unistd::{Whence, lseek};
use rusqlite::config::DbConfig;
use rusqlite::limits::Limit;
use rusqlite::types::ValueRef;
use rusqlite::{Connection, OpenFlags};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::copies::Stamp;
use super::formats::rows::{Layout, Table};
use crate::files::dir::Dir;
use crate::files::ranges;
use crate::files::ranges::beside;

const MAX_FILE: u64 = 16 << 30;
const MAX_ROW: usize = 32 << 20;
const MAX_HEAP: u64 = 256 << 20;
/// A read may take this long, and a second more for each `BYTES_PER_SECOND` of the database.
const READ_TIMEOUT: Duration = Duration::from_secs(20);
const BYTES_PER_SECOND: u64 = 4 << 20;
/// How many times its own size a database may come to as rows, beyond the first few rows.
const MAX_EXPANSION: u64 = 32;
const ATTEMPTS: usize = 5;

pub struct Database {
    connection: Connection,
    deadline: Instant,
    size: u64,
    /// Last, so that it outlives the connection.
    _scratch: tempfile::TempDir,
}

impl Database {
    /// Copies the database at `path` into a new directory under `scratch`, and opens the copy.
    /// Fails with `WouldBlock` if it never held still.
    pub fn open(dir: &Dir, path: &Path, scratch: &Path) -> io::Result<Self> {
        let private = fs::Permissions::from_mode(0o700);
        let scratch = tempfile::Builder::new().permissions(private).tempdir_in(scratch)?;
        let copy = scratch.path().join("db");
        let size = (0..ATTEMPTS).find_map(|_| snapshot(dir, path, &copy).transpose());
        let unfinished = || io::Error::new(ErrorKind::WouldBlock, "a transaction is unfinished");
        let size = size.ok_or_else(unfinished)??;
        let deadline = Instant::now() + READ_TIMEOUT + Duration::from_secs(size / BYTES_PER_SECOND);
        let connection = connect(&copy, deadline).map_err(io::Error::other)?;
        Ok(Self { connection, deadline, size, _scratch: scratch })
    }

    /// The tables of each layout that the database has. None means that its layout is unknown.
    pub fn tables(&self, layouts: &[Layout]) -> io::Result<Vec<&'static Table>> {
        let mut tables = Vec::new();
        for layout in layouts {
            let (mut present, mut whole) = (Vec::new(), true);
            for table in *layout {
                let columns = self.columns(table).map_err(io::Error::other)?;
                let has = |name: &&str| columns.iter().any(|column| column == name);
                if has(&table.session) && table.order.iter().all(has) {
                    present.push(table);
                } else {
                    whole &= table.optional;
                }
            }
            if whole {
                tables.extend(present);
            }
        }
        Ok(tables)
    }

    /// The stored columns of an ordinary table. A view or a virtual table has none.
    fn columns(&self, table: &Table) -> rusqlite::Result<Vec<String>> {
        let list = format!("PRAGMA main.table_list({})", table.name);
        let mut list = self.connection.prepare(&list)?;
        let kind = list.query_map([], |row| row.get::<_, String>("type"))?.next().transpose()?;
        if kind.as_deref() != Some("table") {
            return Ok(Vec::new());
        }
        let mut info = self.connection.prepare(&format!("PRAGMA table_info({})", table.name))?;
        info.query_map([], |row| row.get("name"))?.collect()
    }

    /// Fails if a table is damaged in a way that could hide rows.
    pub fn check(&self, tables: &[&Table]) -> io::Result<()> {
        for table in tables {
            let check = format!("PRAGMA integrity_check({})", table.name);
            match self.connection.query_row(&check, [], |row| row.get::<_, String>(0)) {
                Ok(finding) if finding == "ok" => {}
                Ok(finding) => return Err(io::Error::other(finding)),
                Err(error) => return Err(io::Error::other(error)),
            }
        }
        Ok(())
    }

    /// Calls `visit` with each row's session and its line, in the form that `formats::rows` reads.
    pub fn export(
        &self,
        tables: &[&Table],
        mut visit: impl FnMut(&str, &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut room = MAX_EXPANSION * self.size + 8 * MAX_ROW as u64;
        for table in tables {
            let columns = self.columns(table).map_err(io::Error::other)?;
            let quoted = columns.iter().map(|name| format!("\"{}\"", name.replace('"', "\"\"")));
            let (list, order) = (quoted.collect::<Vec<_>>().join(", "), table.order.join(", "));
            let query = format!("SELECT {list} FROM {} ORDER BY {order}", table.name);
            let mut query = self.connection.prepare(&query).map_err(io::Error::other)?;
            let mut rows = query.query([]).map_err(io::Error::other)?;
            while let Some(row) = rows.next().map_err(io::Error::other)? {
                let (session, line) = line_of(table, &columns, row)?;
                room = room.saturating_sub(line.len() as u64);
                if room == 0 || Instant::now() > self.deadline {
                    return Err(io::Error::other("the rows are too many or too large to read"));
                }
                visit(&session, &line)?;
            }
        }
        Ok(())
    }
}

/// Copies the database and its log, and returns their size if the two are consistent.
fn snapshot(dir: &Dir, path: &Path, copy: &Path) -> io::Result<Option<u64>> {
    let open = |suffix| match dir.open_file(&beside(path, suffix)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        file => file.map(Some),
    };
    let head = |suffix| {
        let mut head = Vec::new();
        if let Some(file) = open(suffix)? {
            file.take(32).read_to_end(&mut head)?;
        }
        io::Result::Ok(head)
    };
    let main = dir.open_file(path)?;
    let (stamp, log_head) = (Stamp::of(&main.metadata()?), head("-wal")?);
    let mut size = copy_data(Some(&main), copy)?;
    size += copy_data(open("-wal")?.as_ref(), &beside(copy, "-wal"))?;
    // While a log keeps its header, whatever a checkpoint changes in the database is in that log.
    let steady = !log_head.is_empty() || stamp == Stamp::of(&main.metadata()?);
    // A rollback journal is never given to SQLite, which would delete a file that it names.
    let committed = head("-journal")?.first().is_none_or(|&byte| byte == 0);
    Ok((steady && committed && log_head == head("-wal")?).then_some(size))
}

/// Copies a file without filling its holes, and returns how much data it has.
fn copy_data(source: Option<&File>, to: &Path) -> io::Result<u64> {
    let (copy, mut size) = (File::create(to)?, 0);
    let Some(source) = source else { return Ok(0) };
    let (mut at, length) = (0, source.metadata()?.len());
    if length > MAX_FILE {
        return Err(io::Error::other("the database is too large"));
    }
    while let Some(start) = lseek(source, at, Whence::SeekData).ok().filter(|&at| at < length as _)
    {
        at = lseek(source, start, Whence::SeekHole)?.max(start + 1);
        ranges::chunks(source, start as u64..length.min(at as u64), |offset, bytes| {
            size += bytes.len() as u64;
            copy.write_all_at(bytes, offset)
        })?;
    }
    copy.set_len(length).map(|()| size)
}

fn connect(path: &Path, deadline: Instant) -> rusqlite::Result<Connection> {
    let mut connection = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
    for (setting, on) in [
        (DbConfig::SQLITE_DBCONFIG_DEFENSIVE, true),
        (DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true),
        (DbConfig::SQLITE_DBCONFIG_TRUSTED_SCHEMA, false),
        (DbConfig::SQLITE_DBCONFIG_ENABLE_TRIGGER, false),
        (DbConfig::SQLITE_DBCONFIG_ENABLE_VIEW, false),
    ] {
        connection.set_db_config(setting, on)?;
    }
    connection.set_limit(Limit::SQLITE_LIMIT_LENGTH, MAX_ROW as i32)?;
    connection.set_limit(Limit::SQLITE_LIMIT_ATTACHED, 0)?;
    connection.progress_handler(100, Some(move || Instant::now() > deadline))?;
    connection.execute_batch(&format!(
        "PRAGMA hard_heap_limit = {MAX_HEAP}; PRAGMA locking_mode = EXCLUSIVE;
         PRAGMA query_only = 1; PRAGMA cell_size_check = 1; PRAGMA ignore_check_constraints = 1;
         PRAGMA cache_size = -2000"
    ))?;
    Ok(connection)
}

fn line_of(
    table: &Table,
    columns: &[String],
    row: &rusqlite::Row,
) -> io::Result<(String, Vec<u8>)> {
    let name = |column: &str| match row.get_ref(column) {
        Ok(ValueRef::Text(text)) => crate::text::clip(&String::from_utf8_lossy(text), 200),
        Ok(ValueRef::Integer(number)) => number.to_string(),
        _ => String::new(),
    };
    let session = name(table.session);
    let key: Value = table.key.iter().map(|column| name(column)).collect();
    let start =
        format!(r#"{{"table":"{}","session":{},"key":{key},"row":{{"#, table.name, json!(session));
    let mut line = start.into_bytes();
    for (index, column) in columns.iter().enumerate() {
        line.extend(format!("{}{}:", if index == 0 { "" } else { "," }, json!(column)).bytes());
        let is_json = table.json.contains(&column.as_str());
        match row.get_ref(index).map_err(io::Error::other)? {
            ValueRef::Null => line.extend(b"null"),
            ValueRef::Integer(number) => serde_json::to_writer(&mut line, &number)?,
            ValueRef::Real(number) => serde_json::to_writer(&mut line, &number)?,
            ValueRef::Text(text) => write_text(&mut line, text, is_json)?,
            ValueRef::Blob(bytes) => {
                if is_json && let Ok(text) = unpack(bytes) {
                    write_text(&mut line, &text, true)?;
                } else {
                    let encoded = base64::engine::general_purpose::STANDARD.encode(bytes);
                    serde_json::to_writer(&mut line, &encoded)?;
                }
            }
        }
        if line.len() > MAX_ROW {
            return Err(io::Error::other("a row is too large"));
        }
    }
    line.extend(b"}}\n");
    Ok((session, line))
}

fn unpack(frame: &[u8]) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    ranges::unpacked(frame)?.take(MAX_ROW as u64 + 1).read_to_end(&mut text).map(|_| text)
}

fn write_text(line: &mut Vec<u8>, text: &[u8], is_json: bool) -> io::Result<()> {
    if is_json && serde_json::from_slice::<&RawValue>(text).is_ok() {
        return ranges::OneLine(text).read_to_end(line).map(drop);
    }
    Ok(serde_json::to_writer(line, &String::from_utf8_lossy(text))?)
}
