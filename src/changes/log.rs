//! The supervisor's log of a run's edits, and of the model requests that cut it into intervals.
//! An edit is written when it begins and again when it ends, so a crash loses none.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::edit::Edit;
use super::pack;
use crate::os_text;
use crate::session::stored;

const EDITS: &str = "undo/edits.jsonl";
const REQUESTS: &str = "undo/requests.jsonl";

/// What is known of a path, whatever is done to it.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Traits {
    /// Git ignores it. Such a file is often private, so its lines are not shown.
    pub ignored: bool,
    /// The git directory that it is part of.
    #[serde(with = "os_text", skip_serializing_if = "Option::is_none")]
    pub git_dir: Option<PathBuf>,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Line {
    /// How many bytes may be saved.
    Limit(u64),
    Edit(Box<Logged>),
}

#[derive(Serialize, Deserialize)]
pub struct Logged {
    #[serde(with = "os_text")]
    pub path: PathBuf,
    pub traits: Traits,
    /// Its place among the path's edits. It replaces what an earlier line put there.
    pub at: usize,
    pub edit: Edit,
}

/// A [`Line`] as it is read. Taking it by its fields spares a copy of each line in between.
#[derive(Deserialize)]
struct ReadLine {
    limit: Option<u64>,
    edit: Option<Logged>,
}

#[derive(Serialize, Deserialize)]
struct Request {
    at: String,
}

pub struct Writer {
    path: PathBuf,
    file: Option<File>,
}

impl Writer {
    pub fn of_edits(run: &Path) -> Self {
        Self { path: run.join(EDITS), file: None }
    }

    pub fn of_requests(run: &Path) -> Self {
        Self { path: run.join(REQUESTS), file: None }
    }

    pub fn write_request(&mut self, at: String) -> io::Result<()> {
        self.write(&Request { at })
    }

    pub fn write(&mut self, line: &impl Serialize) -> io::Result<()> {
        let (mut file, start) = match self.file.take() {
            Some(file) => (file, ""),
            // A failed write may have left half a line.
            None => (pack::create(&self.path, true)?, "\n"),
        };
        file.write_all(format!("{start}{}", stored::to_line(line)?).as_bytes())?;
        self.file = Some(file);
        Ok(())
    }
}

fn each_line<T: DeserializeOwned>(path: &Path, mut visit: impl FnMut(T)) -> io::Result<()> {
    let file = match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        file => file?,
    };
    for line in BufReader::new(file).split(b'\n') {
        if let Ok(parsed) = serde_json::from_slice(&line?) {
            visit(parsed);
        }
    }
    Ok(())
}

/// When each interval but the first began.
pub fn requests(run: &Path) -> io::Result<Vec<String>> {
    let mut times = Vec::new();
    each_line(&run.join(REQUESTS), |Request { at }| times.push(at))?;
    Ok(times)
}

/// A path's edits, of which there is at least one.
pub struct History {
    pub traits: Traits,
    pub edits: Vec<Edit>,
}

#[derive(Default)]
pub struct Log {
    pub limit: Option<u64>,
    pub paths: HashMap<PathBuf, History>,
}

impl Log {
    pub fn read(run: &Path) -> io::Result<Self> {
        let mut log = Self::default();
        each_line(&run.join(EDITS), |ReadLine { limit, edit }| {
            log.limit = limit.or(log.limit);
            if let Some(Logged { path, traits, at, edit }) = edit {
                let new = || History { traits, edits: Vec::with_capacity(1) };
                let edits = &mut log.paths.entry(path).or_insert_with(new).edits;
                edits.truncate(at);
                // The line that ended this one was lost to a full disk.
                if let Some(open) = edits.last_mut().filter(|last| last.is_open) {
                    (open.after, open.is_open) = (edit.before.clone(), false);
                }
                edits.push(edit);
            }
        })?;
        Ok(log)
    }
}
