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
    replace(path, to_json(&stamp(value)).store("write", path)?.as_bytes(), false)
}

/// For what has been promised to someone: it is on the disk when this returns.
pub fn write_bytes(path: &Path, bytes: &[u8]) -> Result<()> {
    replace(path, bytes, true)
}

fn replace(path: &Path, bytes: &[u8], synced: bool) -> Result<()> {
    let dir = path.parent().unwrap_or(path);
    let attempt = || -> io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(dir)?;
        file.write_all(bytes)?;
        synced.then(|| file.as_file().sync_all()).transpose()?;
        file.persist(path).map_err(|failure| failure.error)?;
        synced.then(|| fs::File::open(dir)?.sync_all()).transpose().map(drop)
    };
    attempt().store("write", path)
}

/// `None` if the file does not exist.
pub fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    #[derive(Deserialize)]
    struct Stamp {
        version: Option<u32>,
    }
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        other => other.store("read", path)?,
    };
    let damaged = |error| {
        let remedy = "Restore the file, or remove the session with `stockade rm`.";
        Code::StoreFailure.error(format!("{} is damaged: {error}", path.display()), remedy)
    };
    match serde_json::from_slice::<Stamp>(&bytes).map_err(damaged)?.version {
        None | Some(VERSION) => serde_json::from_slice(&bytes).map(Some).map_err(damaged),
        Some(version) => Err(Code::SessionExecutionIncompatible.error(
            format!("{} has version {version}, and this stockade knows {VERSION}", path.display()),
            "Use the newer stockade that wrote it.",
        )),
    }
}

/// Creates a directory, and those above it, that only this user can enter.
pub fn make_dirs(path: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).store("create", path)
}
