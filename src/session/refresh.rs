//! Has the user's own CLI work on its login, outside the run. stockade calls no token endpoint.

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use tracing::debug;

use super::outside::Dialogue;
use super::stored;
use crate::harness::login::Call;
use crate::plan::logins::OutsideCli;

/// Longer than the call that another run may be making.
const LOCK_TIMEOUT: Duration = Duration::from_secs(90);
const LOCK_POLL: Duration = Duration::from_millis(10);
const MAX_OUTPUT: usize = 1 << 20;

/// One run's turn with a login. A refresh token works once, so two refreshes at a time would
/// log the user out.
pub struct Turn {
    _lock: File,
}

impl Turn {
    /// Locks the login's directory, since the CLI replaces the file.
    pub fn take(login: &Path) -> Result<Self, String> {
        let failed = |error: io::Error| format!("cannot lock its directory: {error}");
        let real = login.canonicalize().unwrap_or(login.to_owned());
        let dir = File::open(real.parent().unwrap_or(&real)).map_err(failed)?;
        let deadline = Instant::now() + LOCK_TIMEOUT;
        loop {
            match dir.try_lock() {
                Ok(()) => return Ok(Self { _lock: dir }),
                Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                    std::thread::sleep(LOCK_POLL);
                }
                Err(error) => return Err(failed(error.into())),
            }
        }
    }

    /// Returns the line that the call waited for. The CLIs exit 0 even if a refresh is refused,
    /// so only the login itself tells whether it worked.
    pub fn call(&self, cli: &OutsideCli, call: &Call, state_dir: &Path) -> Result<String, String> {
        // The CLI reads settings from its directory and those above, which no run can write here.
        stored::make_dirs(state_dir).map_err(|error| error.message)?;
        let empty = tempfile::tempdir_in(state_dir).map_err(|error| error.to_string())?;
        let mut command = Command::new(&cli.program);
        command.args(&call.args).env_clear().envs(&cli.env).current_dir(&empty);
        // Ctrl-C must not end it between spending a refresh token and saving the next.
        command.process_group(0).stderr(Stdio::null());

        let input: String = call.input.iter().map(|line| format!("{line}\n")).collect();
        let dialogue =
            Dialogue { input: &input, until: call.until.as_deref(), max_output: MAX_OUTPUT };
        let failed = |why| format!("{} failed: {why}", cli.program.display());
        let output = dialogue.run(command).map_err(failed)?;
        debug!(program = ?cli.program, status = %output.status, "the CLI ran outside the run");
        Ok(dialogue.answer(&output.text).unwrap_or_default().to_owned())
    }
}
