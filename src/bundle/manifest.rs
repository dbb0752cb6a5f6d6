//! A bundle's list of files: a header line, then one line a file. It is checked whole before any
//! file is unpacked, and an imported run keeps its part.

use std::collections::BTreeMap;
use std::io::{self, BufRead};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::invalid;
use crate::changes::diff::RENDERED;
use crate::error::{Code, Error, Result};
use crate::os_text;
use crate::receipt::seal::{self, files};
use crate::session::id::SessionId;
use crate::session::stored;

pub const NAME: &str = "manifest.jsonl";
pub const SESSION: &str = "session.json";
const RECORD: &str = "run.json";
const MAX_ENTRIES: usize = 200_000;
/// For a manifest, and for each file that is read whole.
pub const MAX_DOCUMENT: u64 = 64 << 20;
pub const MAX_NAME: usize = 4000;
/// Deeper than a capture goes.
const MAX_DEPTH: usize = 80;

#[derive(Clone, Serialize, Deserialize)]
pub struct Header {
    pub version: u32,
    pub session: SessionId,
    pub runs: u32,
    pub redacted: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ListedFile {
    /// Relative to the session's directory.
    #[serde(with = "os_text")]
    pub path: PathBuf,
    /// Of the file as the run left it. What was made for the bundle has none.
    pub original_sha256: Option<String>,
    /// Of the file as the bundle holds it, if it does.
    pub sha256: Option<String>,
    pub size: u64,
    /// Why the bundle does not hold it.
    pub left_out: Option<String>,
}

pub struct Manifest {
    pub header: Header,
    pub entries: BTreeMap<PathBuf, ListedFile>,
}

/// Whether a file of a run's may be in a bundle.
#[derive(Clone, Copy, PartialEq)]
pub enum Admission {
    Always,
    /// It cannot be redacted.
    Unredacted,
    Never,
}

/// The allowlist, by a path in the run's directory.
pub fn admission(path: &Path) -> Admission {
    let mut names = path.iter().map(|name| name.to_str().unwrap_or_default());
    match (names.next().unwrap_or_default(), names.next().is_some()) {
        ("evidence", true) => Admission::Always,
        ("undo", true) | ("secrets.json", false) => Admission::Unredacted,
        (RECORD | RENDERED | "journal.jsonl" | "wire.jsonl" | "egress.jsonl", false)
        | (
            seal::RECEIPT | seal::CHECKSUM | seal::SIGNATURE | seal::OVERFLOW | seal::EVENTS,
            false,
        )
        | ("stdout" | "stderr", false) => Admission::Always,
        _ => Admission::Never,
    }
}

pub fn fits(path: &Path) -> bool {
    path.as_os_str().len() <= MAX_NAME && path.iter().count() <= MAX_DEPTH
}

pub fn in_run(number: u32, path: impl AsRef<Path>) -> PathBuf {
    Path::new("runs").join(number.to_string()).join(path)
}

/// The reverse of [`in_run`].
pub fn split(path: &Path) -> Option<(u32, &Path)> {
    let name = path.strip_prefix("runs").ok()?.iter().next()?.to_str()?;
    let number = name.parse().ok()?;
    Some((number, path.strip_prefix(in_run(number, "")).ok()?))
}

pub fn too_large(what: impl std::fmt::Display) -> Error {
    Code::LimitExceeded.error(what, "Check that it is the right file.")
}

impl Manifest {
    pub fn read(mut input: impl BufRead) -> Result<Self> {
        let damaged = |error: io::Error| invalid(format!("its manifest is damaged: {error}"));
        let header: Option<Header> = files::next_line(&mut input).map_err(damaged)?;
        let header = header.ok_or_else(|| invalid("its manifest is empty"))?;
        if header.version != stored::VERSION {
            let what = format!("its manifest has version {}", header.version);
            return Err(Code::InvalidBundle.error(what, "Use the newer stockade that wrote it."));
        }
        let mut manifest = Self { header, entries: BTreeMap::new() };
        while let Some(entry) = files::next_line::<ListedFile>(&mut input).map_err(damaged)? {
            if manifest.entries.len() == MAX_ENTRIES {
                return Err(too_large(format!("it lists over {MAX_ENTRIES} files")));
            }
            manifest.admit(&entry)?;
            if let Some(twice) = manifest.entries.insert(entry.path.clone(), entry) {
                return Err(invalid(format!("it lists {} twice", twice.path.display())));
            }
        }
        Ok(manifest)
    }

    fn admit(&self, entry: &ListedFile) -> Result<()> {
        let (path, name) = (&entry.path, entry.path.as_os_str().as_bytes());
        let is_plain = |part: &[u8]| !matches!(part, b"" | b"." | b"..") && part.len() <= 255;
        let is_inside =
            fits(path) && !name.contains(&0) && name.split(|&byte| byte == b'/').all(is_plain);
        if !is_inside {
            return Err(invalid(format!("{} is no plain path inside the bundle", path.display())));
        }
        let is_derived = entry.original_sha256.is_none();
        let is_allowed = match split(path).filter(|it| (1..=self.header.runs).contains(&it.0)) {
            None => path == Path::new(SESSION),
            Some((_, inner)) if is_derived => inner == Path::new(RENDERED),
            Some((_, inner)) => entry.sha256.is_none() || admission(inner) != Admission::Never,
        };
        let is_document = path.iter().count() <= 3 && name.ends_with(b".json");
        if !is_allowed {
            Err(invalid(format!("{} has no place in a bundle", path.display())))
        } else if is_document && entry.size > MAX_DOCUMENT {
            Err(too_large(format!("{} is larger than {} MiB", path.display(), MAX_DOCUMENT >> 20)))
        } else {
            Ok(())
        }
    }

    /// The files that the archive holds, in its order.
    pub fn held(&self) -> impl Iterator<Item = &ListedFile> {
        self.entries.values().filter(|entry| entry.sha256.is_some())
    }

    /// Checks that these files make a session, of at most `limit` bytes.
    pub fn check_whole(&self, limit: u64) -> Result<()> {
        let runs = (1..=self.header.runs.max(1))
            .flat_map(|number| [in_run(number, RECORD), in_run(number, seal::RECEIPT)]);
        let is_absent =
            |path: &PathBuf| self.entries.get(path).is_none_or(|it| it.sha256.is_none());
        if let Some(path) = [SESSION.into()].into_iter().chain(runs).find(is_absent) {
            return Err(invalid(format!("it has no {}", path.display())));
        }
        let (mut size, mut names, mut before) = (0u64, 0, Path::new("/"));
        for entry in self.held() {
            if entry.path.starts_with(before) {
                return Err(invalid(format!("{} is a file and a directory", before.display())));
            }
            // Directories count too, or long paths would make millions of them.
            let shared = entry.path.iter().zip(before).take_while(|(a, b)| a == b).count();
            names += entry.path.iter().count() - shared;
            (size, before) = (size.saturating_add(entry.size), &entry.path);
        }
        if names > MAX_ENTRIES {
            return Err(too_large(format!("it holds over {MAX_ENTRIES} files and directories")));
        } else if size > limit {
            let what = format!("it holds {size} bytes, and the limit is {limit}");
            return Err(Code::LimitExceeded.error(what, "If you trust it, raise --max-size."));
        }
        Ok(())
    }

    /// The lines about what lies under `dir`.
    pub fn text(&self, dir: &Path) -> io::Result<String> {
        let mut text = serde_json::to_string(&self.header)? + "\n";
        let entries = self.entries.range(dir.to_owned()..);
        for (_, entry) in entries.take_while(|(path, _)| path.starts_with(dir)) {
            text += &stored::to_line(entry)?;
        }
        Ok(text)
    }
}
