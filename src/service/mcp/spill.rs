//! Spill files. A CLI turns a large tool result into an error, and cannot page through one long
//! line, so such a result is written out indented, where the agent can read it.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::PathBuf;
use std::sync::Mutex;

use nix::errno::Errno;
use nix::sys::signal::kill;
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::error::{Code, Context, Result};
use crate::files::dir;
use crate::service::lock;
use crate::session::stored;
use crate::{random, text};

/// The directory's name.
pub const DIR: &str = "spill";
const MAX_LINE: usize = 24_000;

pub struct Spills {
    dir: PathBuf,
    /// Tells this store's files from another's in the same directory.
    key: String,
    threshold: usize,
    /// By tool.
    written: Mutex<Vec<(&'static str, PathBuf)>>,
}

/// The innermost record around a value whose line would be too long, and that line's length.
fn too_long(value: &Value, depth: usize, around: usize) -> Option<(Option<String>, usize)> {
    let (count, members): (_, Box<dyn Iterator<Item = (usize, &Value)>>) = match value {
        Value::Array(items) => (items.len(), Box::new(items.iter().map(|item| (0, item)))),
        Value::Object(members) => (
            members.len(),
            Box::new(members.iter().map(|(key, item)| (json!(key).to_string().len() + 2, item))),
        ),
        scalar => {
            return Some((None, 2 * depth + around + scalar.to_string().len()))
                .filter(|(_, length)| *length > MAX_LINE);
        }
    };
    let opening = Some((None, 2 * depth + around + 2)).filter(|(_, length)| *length > MAX_LINE);
    let inner = |(at, (key, item))| too_long(item, depth + 1, key + usize::from(at + 1 < count));
    let (record, length) = opening.or_else(|| members.enumerate().find_map(inner))?;
    let name = match (
        value["namespace"].as_str().zip(value["key"].as_str()),
        value["position"].as_u64(),
    ) {
        (Some((namespace, key)), _) if value.get("updated_at").is_some() => {
            Some(format!("the entry {namespace}/{key}"))
        }
        (_, Some(position)) if value.get("event").is_some() => {
            Some(format!("the event at position {position}"))
        }
        _ => None,
    };
    Some((name.or(record), length))
}

/// The key in the name of a spill file whose writer is dead.
pub fn abandoned_by(name: &str) -> Option<&str> {
    let parts: Vec<_> = name.strip_suffix(".json")?.split('-').collect();
    let [key, _tool, pid, random] = parts[..] else { return None };
    let pid = pid.parse().ok()?;
    let is_ours = pid > 0 && random.bytes().all(|it| it.is_ascii_hexdigit());
    (is_ours && kill(Pid::from_raw(pid), None) == Err(Errno::ESRCH)).then_some(key)
}

impl Spills {
    /// Sweeps this store's files whose writer is dead.
    pub fn open(dir: PathBuf, key: &str, threshold: usize) -> Self {
        for entry in dir::entries(&dir) {
            let name = entry.file_name().into_string().unwrap_or_default();
            if abandoned_by(&name) == Some(key) {
                let _ = fs::remove_file(entry.path());
            }
        }
        Self { dir, key: key.into(), threshold, written: Mutex::default() }
    }

    /// A result as it is, or else where it was put.
    pub fn pass(&self, tool: &'static str, compact: &str) -> Result<String> {
        if compact.len() <= self.threshold {
            return Ok(compact.into());
        }
        let value: Value = serde_json::from_str(compact).step("read the result")?;
        if let Some((record, length)) = too_long(&value, 0, 0) {
            let what = format!(
                "{} has a line of {length} bytes, and at most {MAX_LINE} can be read",
                record.unwrap_or("the result".into())
            );
            return Err(Code::PayloadLineTooLong
                .error(what, "Store a long text as a list of shorter ones."));
        }
        let random = text::hex(&random::bytes::<6>().step("get random bytes")?);
        let path =
            self.dir.join(format!("{}-{tool}-{}-{random}.json", self.key, std::process::id()));
        stored::make_dirs(&self.dir)?;
        fs::set_permissions(&self.dir, PermissionsExt::from_mode(0o700))
            .store("protect", &self.dir)?;
        let mut file = OpenOptions::new()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&path)
            .store("create", &path)?;
        file.write_all(format!("{value:#}\n").as_bytes())
            .inspect_err(|_| drop(fs::remove_file(&path)))
            .store("write", &path)?;
        lock(&self.written).push((tool, path.clone()));
        let note = "The result is large, so it is in this file. Read it in pages, to its end.";
        Ok(json!({"spilled": true, "path": path.to_string_lossy(), "bytes": compact.len(), "note": note}).to_string())
    }

    /// Removes one tool's files, or all.
    pub fn release(&self, tool: Option<&str>) {
        lock(&self.written).retain(|(own, path)| {
            tool.is_some_and(|tool| tool != *own) || fs::remove_file(path).is_err()
        });
    }
}
