//! A CLI saves its settings by writing a new file and moving that over the old one. This sees what
//! it meant to save where it may not, and lets it save its preferences in a file that is frozen.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use serde_json::Value;
use stockade_keeper::protocol::Act;
use stockade_keeper::rules::covers_in_any_case;

use super::{Judged, files, refuse};
use crate::contract::checked::{Draft, Saved};
use crate::harness::{Object, settings};
use crate::plan::sources::entries_at;

/// Of all that one run's drafts hold.
const MAX_DRAFTED: usize = 8 << 20;
const FROZEN: &str = "on a login, a run can save only its choice of model in your settings";
pub const DRAFTED: &str =
    "the answers in it hold for this session, and `stockade trust` keeps them";

pub struct Drafts {
    log: PathBuf,
    bytes: usize,
}

fn read_settings(path: &Path) -> Option<Object> {
    serde_json::from_slice(&files::read(path).ok()?).ok()
}

impl Drafts {
    pub fn new(log: PathBuf) -> Self {
        Self { log, bytes: 0 }
    }

    /// Keeps the settings that were to be moved to `to`. Returns whether it did.
    pub fn keep(&mut self, from: &Path, to: &Path) -> bool {
        let draft = read_settings(from).map(|settings| Draft { path: to.to_owned(), settings });
        let Some(Ok(line)) = draft.as_ref().map(serde_json::to_string) else { return false };
        self.bytes += line.len();
        let append = || {
            let mut log = File::options().create(true).append(true).mode(0o600).open(&self.log)?;
            log.write_all(format!("\n{line}\n").as_bytes())
        };
        self.bytes <= MAX_DRAFTED && append().is_ok()
    }
}

/// Whether the act touches the directory of the frozen file.
pub fn concerns(saved: &Saved, path: &Path, act: &Act) -> bool {
    let is_inside = |path: &Path| covers_in_any_case(saved.dir(), path);
    is_inside(path) || matches!(act, Act::Move(to) | Act::Link(to) if is_inside(to))
}

/// The other names in that directory mean nothing to the CLI, and are only plain files.
pub fn judge(saved: &Saved, path: &Path, act: &Act) -> Judged {
    let is_scratch = path.parent() == Some(saved.dir()) && !covers_in_any_case(&saved.path, path);
    match act {
        Act::Create | Act::Open { .. } | Act::Remove | Act::ChangeAttributes if is_scratch => {
            Ok(())
        }
        Act::Move(to) if is_scratch && *to == saved.path => install(saved, path),
        _ => refuse(&saved.path, FROZEN),
    }
}

/// The run may still have the new file open, so a copy of what was judged takes its place.
fn install(saved: &Saved, from: &Path) -> Judged {
    let (Some(before), Some(after)) = (read_settings(&saved.path), read_settings(from)) else {
        return refuse(&saved.path, FROZEN);
    };
    let after = Value::Object(after);
    if without_preferences(before.into(), saved) != without_preferences(after.clone(), saved) {
        return refuse(&saved.path, FROZEN);
    }
    Ok(files::replace(from, after.to_string().as_bytes())?)
}

fn without_preferences(mut document: Value, saved: &Saved) -> Value {
    for key in &saved.keys {
        for (at, _) in entries_at(&document, key).into_iter().filter(|it| it.1.is_string()) {
            settings::remove(&mut document, &at);
        }
    }
    document
}
