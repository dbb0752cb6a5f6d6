//! The arguments that several commands share.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::output;
use crate::error::{Code, Result};
use crate::input;
use crate::plan::host::Host;
use crate::plan::policy::milliseconds;
use crate::redact::Redactor;
use crate::run::mend::mend;
use crate::service::batch;
use crate::service::history::choose_run;
use crate::session::state::State;
use crate::session::{RunDir, Session};
use crate::text::shell_quote;

// Chooses a stored session. A doc comment here would become each command's description.
#[derive(clap::Args)]
pub struct Target {
    /// A session's id, a unique prefix of one, or a job's id [default: this workspace's latest]
    pub session: Option<String>,
    /// The workspace [default: the current directory]
    #[arg(short = 'C', value_name = "DIR")]
    pub workspace: Option<PathBuf>,
}

impl Target {
    pub fn find(&self, host: &Host) -> Result<(Session, State)> {
        let state = State::new(&host.state_dir);
        let session = match &self.session {
            Some(name) => {
                let here = host.workspace(self.workspace.as_deref()).unwrap_or_default();
                batch::find::session(name, &state, &here)?
            }
            None => latest_in(&host.workspace(self.workspace.as_deref())?, &state)?,
        };
        Ok((session, state))
    }
}

/// A session of a directory above is named and not taken, since `undo` or `rm` may be about to follow.
fn latest_in(workspace: &Path, state: &State) -> Result<Session> {
    state.latest(workspace).map_err(|mut error| {
        let above = workspace.ancestors().skip(1).find(|dir| state.history(dir).next().is_some());
        if let Some(dir) = above.filter(|_| error.code == Code::SessionNotFound) {
            let dir = shell_quote(&dir.to_string_lossy());
            error.remedy = format!("One has run in a directory above it: add `-C {dir}`.");
        }
        error
    })
}

/// For the commands that widen runs. A run cannot reach the state directory in any case, so this
/// only says why they fail there.
pub fn refuse_inside_run(command: &str, host: &Host) -> Result<()> {
    if host.var("STOCKADE_SESSION").is_none() {
        return Ok(());
    }
    let what = format!("`{command}` does not work inside a run");
    Err(Code::Unauthorized.error(what, "Run it yourself, in another terminal."))
}

#[derive(clap::Args)]
pub struct Secrets {
    /// Leave secrets in
    #[arg(long)]
    pub unredacted: bool,
}

impl Secrets {
    pub fn redactor(&self, session: &Session) -> Redactor {
        if self.unredacted { Redactor::none() } else { redactor_for(session) }
    }
}

/// If the session's secrets are no longer known, it says so and withholds whatever could be one.
pub fn redactor_for(session: &Session) -> Redactor {
    Redactor::of(session).unwrap_or_else(|error| {
        output::warning(&format!(
            "{}, so any text that could be a secret is withheld. {}",
            error.message, error.remedy
        ));
        Redactor::withholding()
    })
}

// Chooses a run, which may still be going on.
#[derive(clap::Args)]
pub struct AnyRun {
    #[command(flatten)]
    target: Target,
    /// Which run [default: the latest]
    #[arg(long, value_name = "N")]
    run: Option<u32>,
}

impl AnyRun {
    pub fn find(&self, host: &Host) -> Result<(Session, RunDir)> {
        let (session, state) = self.target.find(host)?;
        mend(&session, self.run).iter().for_each(|warning| output::warning(warning));
        let run = choose_run(&session, &state, self.run)?;
        Ok((session, run))
    }
}

// Chooses a run that has its receipt.
#[derive(clap::Args)]
pub struct EndedRun {
    #[command(flatten)]
    target: Target,
    /// Which run [default: the latest that has ended]
    #[arg(long, value_name = "N")]
    pub run: Option<u32>,
}

impl EndedRun {
    pub fn find(&self, host: &Host) -> Result<(Session, RunDir)> {
        let (session, state) = self.target.find(host)?;
        let run = self.find_in(&session, &state)?;
        Ok((session, run))
    }

    pub fn find_in(&self, session: &Session, state: &State) -> Result<RunDir> {
        mend(session, self.run).iter().for_each(|warning| output::warning(warning));
        let run = choose_run(session, state, self.run)?;
        if run.receipt().exists() {
            return Ok(run);
        }
        if self.run.is_none() && run.number > 1 {
            return choose_run(session, state, Some(run.number - 1));
        }
        Err(Code::SessionBusy.error(
            format!("{} is running and has no receipt yet", session.id),
            format!("Follow it with `stockade logs -f {}`.", session.id),
        ))
    }
}

/// A number with no unit is too likely to be meant as days, unless it is 0.
pub fn age(text: &str) -> Result<Duration, &'static str> {
    const EXPECTED: &str = "expected a duration such as 12h or 30d";
    if text.trim_end_matches(char::is_alphabetic) == "0" {
        return Ok(Duration::ZERO);
    } else if text.parse::<f64>().is_ok() {
        return Err(EXPECTED);
    }
    milliseconds(text).map(Duration::from_millis).ok_or(EXPECTED)
}

pub fn size(text: &str) -> Result<u64, &'static str> {
    input::parse_size(text).ok_or("expected a size such as 500M or 10G")
}
