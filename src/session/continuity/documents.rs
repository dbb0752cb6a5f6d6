//! The CLI's files in the private HOME, as text or as settings. The agent may have written them.

use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::files::dir::Dir;
use crate::harness::{Object, settings};
use crate::input;
use crate::plan::carry::MAX_SETTINGS;
use crate::plan::continuity::Continuity;
use crate::plan::shield::SAVED_DIR;
use crate::plan::shield_beside;
use crate::session::Session;

pub struct Documents<'a> {
    home: &'a Dir,
    /// A file that is only a link in the HOME, and the directory that really holds it.
    saved: Option<(PathBuf, Dir)>,
}

/// The text of a regular file, unless it is longer than `limit`.
pub fn read_text(dir: &Dir, path: &Path, limit: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    dir.open_file(path)?.take(limit + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit {
        return Err(ErrorKind::FileTooLarge.into());
    }
    input::decode(&bytes).ok_or(ErrorKind::InvalidData.into())
}

impl<'a> Documents<'a> {
    pub fn before_run(home: &'a Dir) -> Self {
        Self { home, saved: None }
    }

    pub fn after_run(home: &'a Dir, session: &Session, plan: &Continuity) -> Self {
        let dir = || Dir::open(&shield_beside(&session.home()).join(SAVED_DIR)).ok();
        Self { home, saved: plan.saved_settings.clone().and_then(|file| Some((file, dir()?))) }
    }

    pub fn text(&self, file: &str) -> io::Result<String> {
        match &self.saved {
            Some((path, dir)) if path == Path::new(file) => {
                read_text(dir, path.file_name().unwrap_or_default().as_ref(), MAX_SETTINGS)
            }
            _ => read_text(self.home, file.as_ref(), MAX_SETTINGS),
        }
    }

    /// `None` if the file is missing or does not parse.
    pub fn settings(&self, file: &str) -> Option<Value> {
        settings::parse(file.as_ref(), &self.text(file).ok()?).ok().map(Value::Object)
    }

    /// A file that cannot be read is left for the CLI to explain.
    pub fn edit_text(&self, file: &str, edit: impl FnOnce(&str) -> String) -> io::Result<()> {
        let before = match read_text(self.home, file.as_ref(), MAX_SETTINGS) {
            Ok(text) => text,
            Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
            Err(_) => return Ok(()),
        };
        let after = edit(&before);
        if after == before {
            Ok(())
        } else {
            self.home.replace_file(file.as_ref(), after.as_bytes())
        }
    }

    /// So is one that does not parse.
    pub fn edit_settings(&self, file: &str, edit: impl FnOnce(&mut Value)) -> io::Result<()> {
        self.edit_text(file, |text| {
            let parsed = match text.trim() {
                "" => Ok(Object::new()),
                _ => settings::parse(file.as_ref(), text),
            };
            let Ok(before) = parsed else { return text.to_owned() };
            let mut after = Value::Object(before.clone());
            edit(&mut after);
            match after {
                Value::Object(after) if after != before => {
                    settings::render(file.as_ref(), &after).unwrap_or_else(|_| text.to_owned())
                }
                _ => text.to_owned(),
            }
        })
    }
}

pub fn get<'a>(document: &'a Value, keys: &[String]) -> Option<&'a Value> {
    keys.iter().try_fold(document, |value, key| value.get(key))
}

/// Sets the value that `keys` lead to, or removes it.
pub fn put(document: &mut Value, keys: &[String], value: Option<Value>) {
    match value {
        Some(value) => {
            let keys: Vec<_> = keys.iter().map(String::as_str).collect();
            settings::set(document, &keys, value);
        }
        None => settings::remove(document, keys),
    }
}
