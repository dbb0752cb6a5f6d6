//! The JSON files of the state directory: each carries a version, and is replaced atomically.
//! A run syncs none, to keep the disk off the launch path; they survive a crash of stockade, not of the host.

use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{Code, Context, Result};

pub const VERSION: u32 = 1;
/// The layout of a run's evidence. In version 1, a run has the whole of each log that it added to.
pub const EVIDENCE_VERSION: u32 = 2;
/// How `tempfile` names a file that is not in its place yet.
pub const UNPLACED_PREFIX: &str = ".tmp";

#[derive(Serialize, Deserialize)]
pub struct Stamped<T> {
    version: u32,
    #[serde(flatten)]
    pub body: T,
}

pub fn stamp<T>(body: &T) -> Stamped<&T> {
    Stamped { version: VERSION, body }
}

pub fn to_json(value: &impl Serialize) -> io::Result<String> {
    Ok(serde_json::to_string_pretty(value)? + "\n")
}

/// `value` with its stamp, as one line of a log.
pub fn to_line(value: &impl Serialize) -> io::Result<String> {
    Ok(serde_json::to_string(&stamp(value))? + "\n")
}

pub fn write(path: &Path, value: &impl Serialize) -> Result<()> {
    write_text(path, &to_json(&stamp(value)).store("write", path)?)
}

pub fn write_text(path: &Path, text: &str) -> Result<()> {
    replace(path, text.as_bytes(), false)
}

/// For what is promised to someone: it is on the disk when this returns.
pub fn write_synced(path: &Path, value: &impl Serialize) -> Result<()> {
    write_bytes(path, to_line(value).store("write", path)?.as_bytes())
}

pub fn write_bytes(path: &Path, bytes: &[u8]) -> Result<()> {
    replace(path, bytes, true)
}

fn replace(path: &Path, bytes: &[u8], synced: bool) -> Result<()> {
    let dir = path.parent().unwrap_or(path);
    let attempt = || -> io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(dir)?;
        file.write_all(bytes)?;
        if synced {
            file.as_file().sync_all()?;
        }
        file.persist(path).map_err(|failure| failure.error)?;
        if synced {
            fs::File::open(dir)?.sync_all()?;
        }
        Ok(())
    };
    attempt().store("write", path)
}

fn read_with<T>(path: &Path, parse: impl FnOnce(&[u8]) -> Result<T>) -> Result<Option<T>> {
    match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        bytes => parse(&bytes.store("read", path)?).map(Some),
    }
}

/// `None` if the file does not exist.
pub fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    read_with(path, |bytes| parse(path, bytes))
}

/// For looking only: a file of any version is taken if it has the fields that are needed.
pub fn read_history<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    read_with(path, |bytes| serde_json::from_slice(bytes).or_else(|_| parse(path, bytes)))
}

pub fn parse<T: DeserializeOwned>(path: &Path, bytes: &[u8]) -> Result<T> {
    #[derive(Deserialize)]
    struct Stamp {
        version: Option<serde_json::Value>,
    }
    let damaged = |error| {
        let remedy = "Restore the file, or move it to another directory and try again.";
        Code::StoreFailure.error(format!("{} is damaged: {error}", path.display()), remedy)
    };
    match serde_json::from_slice::<Stamp>(bytes)
        .map_err(damaged)?
        .version
        .filter(|it| *it != VERSION)
    {
        None => serde_json::from_slice(bytes).map_err(damaged),
        Some(version) => Err(Code::SessionExecutionIncompatible.error(
            format!("{} has version {version}, and this stockade knows {VERSION}", path.display()),
            "Use the newer stockade that wrote it.",
        )),
    }
}

/// Waits for the right to change `path`, which others share. It lasts until the file is dropped.
pub fn take_turn_beside(path: &Path) -> Result<fs::File> {
    let dir = path.parent().unwrap_or(path);
    make_dirs(dir)?;
    fs::File::open(dir).and_then(|file| file.lock().map(|()| file)).store("lock", dir)
}

/// Creates a directory, and those above it, that only this user can enter.
pub fn make_dirs(path: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).store("create", path)
}
