//! The files that a caller names for a receipt, events or output. They often lie in the workspace,
//! where the agent can put a link in their place, so they are made anew and never opened through one.

use std::collections::BTreeMap;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use nix::fcntl::renameat;
use nix::sys::stat::{Mode, mkdirat};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::contract::path::covers;
use crate::error::{Code, Error, Result};
use crate::files::dir::Dir;
use crate::files::ranges::beside;
use crate::plan::host::Host;
use crate::redact::Redactor;
use crate::redact::given::Given;
use crate::redact::known::Known;
use crate::run::sealing::Sealed;
use crate::session::state::State;
use crate::session::stored;
use crate::{random, text};

pub struct OutputFile {
    path: PathBuf,
    flag: &'static str,
    /// A device, a pipe or a mounted file, which is written where it is.
    stream: Option<File>,
}

fn is_descriptor(path: &Path) -> bool {
    path.starts_with("/dev/fd")
        || path.starts_with("/proc")
        || path.parent() == Some(Path::new("/dev"))
}

/// A launch that is refused may not know its workspace, so the links in any known one are suspect.
pub(super) fn real_location(
    flag: &str,
    path: &Path,
    workspace: &Path,
    host: &Host,
) -> Result<PathBuf> {
    let (state, links) =
        (State::new(&host.state_dir), host.base(workspace).resolve(path, flag)?.links);
    for dir in links.iter().flat_map(|link| link.ancestors()).filter(|dir| state.has_run_in(dir)) {
        host.base(dir).grant(path, flag)?;
    }
    host.base(workspace).grant(path, flag)
}

/// Writes the caller's copy of the receipt, and the signature of those very bytes.
pub fn hand_over(
    sealed: Sealed,
    receipt: Option<OutputFile>,
    signature: Option<OutputFile>,
) -> Result<()> {
    if let Some(file) = receipt {
        file.write(&sealed.text)?;
    }
    if let Some(file) = signature
        && let Some(text) = &sealed.signature
    {
        file.write(text)?;
    }
    sealed.unstored.map_or(Ok(()), Err)
}

/// What a launch that was refused leaves in place of its receipt.
#[derive(Serialize, Deserialize)]
pub struct Refusal {
    pub error: Option<Error>,
}

/// A launch that is refused has no session to say what its secrets are, and its error may quote
/// what it was given: this process's arguments and environment, or a run as JSON in `request`.
pub fn without_secrets(error: Error, request: &Value) -> Error {
    let mut known = Known::default();
    // These name a file and a variable, which an error has to be able to quote.
    let exempt = ["sign*key".into(), "secret".into(), "not*secret".into()];
    let mut given = Given::new(&mut known, &exempt);
    let variables = std::env::vars_os().map(|(name, value)| (name.display().to_string(), value));
    let found = given
        .environment(&variables.collect::<BTreeMap<_, _>>())
        .and_then(|()| given.arguments(&std::env::args_os().collect::<Vec<_>>()))
        .and_then(|()| given.request(request));
    let redactor = if found.is_ok() { Redactor::knowing(known) } else { Redactor::withholding() };
    error.code.error(redactor.text(&error.message), redactor.text(&error.remedy))
}

/// Writes the error in place of a receipt, and hands it back.
pub fn write_refusal(error: Error, file: Option<OutputFile>) -> Error {
    let error = without_secrets(error, &Value::Null);
    let refusal = stored::to_json(&stored::stamp(&Refusal { error: Some(error.clone()) }));
    match file.zip(refusal.ok()).map(|(file, text)| file.write(&text)) {
        Some(Err(failure)) => Error { remedy: format!("{}\n{failure}", error.remedy), ..error },
        _ => error,
    }
}

impl OutputFile {
    /// Checks that the file can be written, and removes an earlier one.
    pub fn claim(flag: &'static str, path: &Path, workspace: &Path, host: &Host) -> Result<Self> {
        let path = host.cwd.join(path);
        let is_descriptor = is_descriptor(&path);
        let path = if is_descriptor { path } else { real_location(flag, &path, workspace, host)? };
        let mut file = Self { path, flag, stream: None };
        let existing = file.path.metadata().ok();
        let special = existing
            .as_ref()
            .is_some_and(|found| !found.is_file() && !covers(workspace, &file.path));
        if is_descriptor || special || existing.is_some() && fs::remove_file(&file.path).is_err() {
            let mut options = OpenOptions::new();
            let stream =
                options.write(true).append(is_descriptor).truncate(!is_descriptor).open(&file.path);
            file.stream = Some(stream.map_err(|error| file.failure(&error))?);
        } else {
            let (dir, name, _) = file.scratch().map_err(|error| file.failure(&error))?;
            dir.remove(name.as_os_str()).map_err(|error| file.failure(&error))?;
        }
        Ok(file)
    }

    /// Claims `FILE.sig`, unless this is a device or a pipe, which has nothing beside it.
    pub fn claim_signature(&self, workspace: &Path, host: &Host) -> Result<Option<Self>> {
        let has_place =
            !is_descriptor(&self.path) && (self.stream.is_none() || self.path.is_file());
        if !has_place {
            return Ok(None);
        }
        Self::claim(self.flag, &beside(&self.path, ".sig"), workspace, host).map(Some)
    }

    fn failure(&self, error: &io::Error) -> Error {
        let what = format!("{}: cannot write {}: {error}", self.flag, self.path.display());
        Code::InvalidArguments
            .error(what, "Name a file in a directory that exists and is writable.")
    }

    /// The agent may have removed the file's directory, as a clean-up of build output does.
    fn restore_directory(&self) -> io::Result<()> {
        let missing: Vec<_> = self
            .path
            .ancestors()
            .skip(1)
            .take_while(|dir| dir.symlink_metadata().is_err())
            .collect();
        for (parent, name) in
            missing.iter().rev().filter_map(|dir| dir.parent().zip(dir.file_name()))
        {
            mkdirat(Dir::open_exactly(parent)?, name, Mode::from_bits_truncate(0o777))?;
        }
        Ok(())
    }

    fn scratch(&self) -> io::Result<(Dir, PathBuf, File)> {
        let dir = Dir::open_exactly(self.path.parent().ok_or(io::ErrorKind::IsADirectory)?)?;
        let name = PathBuf::from(format!(".stockade-{}", text::hex(&random::bytes::<6>()?)));
        let file = dir.create_file(&name, 0o666)?;
        Ok((dir, name, file))
    }

    /// Puts the file in place with this content, and returns it for more.
    pub fn write(mut self, content: &str) -> Result<File> {
        let written = match self.stream.take() {
            Some(mut stream) => stream.write_all(content.as_bytes()).map(|()| stream),
            None => self.restore_directory().and_then(|()| self.scratch()).and_then(
                |(dir, name, mut file)| {
                    let target = self.path.file_name().unwrap_or_default();
                    let placed = file
                        .write_all(content.as_bytes())
                        .and_then(|()| Ok(renameat(&dir, &name, &dir, target)?));
                    dir.remove(name.as_os_str()).and(placed).map(|()| file)
                },
            ),
        };
        written.map_err(|error| Error { code: Code::StoreFailure, ..self.failure(&error) })
    }
}
