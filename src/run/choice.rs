//! Decides which session a run belongs to: the one that was named, the one that holds the native
//! session which the CLI is asked to continue, or a new one.

use std::time::{Duration, Instant};

use tracing::debug;

use super::native::{self, Earlier};
use super::record::Closing;
use super::recover::{self, Recovery};
use crate::contract::Grant;
use crate::error::{Code, Result};
use crate::harness::invocation::{Invocation, Mode};
use crate::plan::agent::Native;
use crate::plan::host::Host;
use crate::plan::narrowing::Narrowing;
use crate::plan::options::Options;
use crate::session::id::SessionId;
use crate::session::state::State;
use crate::session::{Lock, Session};

/// Claude Code's SDK gives the CLI 5 s to exit before it sends SIGTERM, after which a run has 3 s.
const CLOSING_TIMEOUT: Duration = Duration::from_secs(10);
const RECEIPT_TIMEOUT: Duration = Duration::from_secs(120);

/// Which session the caller asks for.
pub enum SessionChoice {
    /// A new one, unless the command asks to continue an earlier one.
    New,
    /// This one, whose native session must be continued.
    Resumed(Session, Lock),
    /// This one, whose native session is continued if it has one.
    Within(Session, Lock),
}

pub struct Chosen {
    pub session: Session,
    /// `None` for a session that does not exist yet.
    pub lock: Option<Lock>,
    pub native: Native,
    /// A native session to copy in, from the real HOME or from another session's.
    pub import: Option<Earlier>,
    /// The session's options from now on, if it was the CLI's own arguments that led into it.
    pub stored_options: Option<Options>,
    pub warnings: Vec<String>,
}

impl SessionChoice {
    /// Narrows `options` as the session that they continue was narrowed.
    pub(super) fn resolve(
        self,
        call: Option<&Invocation>,
        options: &mut Options,
        recovery: Recovery,
        host: &Host,
    ) -> Result<Chosen> {
        if let Self::Within(session, _) = &self {
            // Its options are given whole, so what was allowed before is not to be added to them.
            options.allowed_until = session.record()?.options.allowed_until;
        }
        let choose_native = |resumed: Option<&Session>| match call {
            Some(call) => native::choose(call, resumed, options, recovery, host),
            None => Ok((Native::default(), None)),
        };
        let (session, lock, continues) = match self {
            Self::New => {
                let (native, earlier) = choose_native(None)?;
                options.names_cli_sandbox = call.is_some_and(|call| {
                    let inner = &call.harness.inner_sandbox;
                    call.args.find(&inner.flags).or(call.args.find(&inner.off)).is_some()
                });
                return new_or_holder(native, earlier, call, options, recovery, host);
            }
            Self::Resumed(session, lock) => (session, lock, true),
            Self::Within(session, lock) => {
                let continues = continues_within(&session, call, options)?;
                (session, lock, continues)
            }
        };
        let (native, earlier) = choose_native(continues.then_some(&session))?;
        if holds_too_much(&session.record()?.options, options) {
            return Err(Code::InvalidArguments.error(
                "the session's HOME holds your CLI settings, which this policy leaves out",
                "Start a new run, with the CLI's own resume arguments.",
            ));
        }
        debug!(session = %session.id, continues, "chose the session that was named");
        let import = if continues { None } else { earlier };
        Ok(Chosen {
            session,
            lock: Some(lock),
            native,
            import,
            stored_options: None,
            warnings: Vec::new(),
        })
    }
}

/// Whether a run that the service puts into `session` continues its native session.
fn continues_within(
    session: &Session,
    call: Option<&Invocation>,
    options: &Options,
) -> Result<bool> {
    let stored = session.record()?.options;
    if has_run(&stored) && stored.workspace != options.workspace {
        return Err(Code::InvalidWriteContract.error(
            format!("the session's workspace is {}", stored.workspace.display()),
            "A session keeps its workspace; create another.",
        ));
    }
    let harness = call.map(|call| call.harness);
    Ok(stored.harness == options.harness && native::left_off_in(session, harness).is_some())
}

/// A session keeps its workspace, its user and what was carried into its HOME. Where this run's
/// differ, the `earlier` native session is copied into a new one. So it is for a fork that would
/// have to wait for its parent, or that a program could want to run beside it.
fn new_or_holder(
    native: Native,
    earlier: Option<Earlier>,
    call: Option<&Invocation>,
    options: &mut Options,
    recovery: Recovery,
    host: &Host,
) -> Result<Chosen> {
    let state = State::new(&host.state_dir);
    let mut warnings = Vec::new();
    let can_part = native.forked && earlier.as_ref().is_some_and(|earlier| !earlier.in_database);
    let is_driven = options.shim.is_some() || call.is_some_and(Invocation::is_streamed);
    let is_headless = call.is_some_and(|call| call.mode() == Mode::Headless);
    if let Some(session) = earlier.as_ref().and_then(|earlier| earlier.holder.clone()) {
        if is_headless && !can_part && recovery == Recovery::Recover {
            await_closing(&session);
        }
        let mut stored = session.record()?.options;
        let added = Narrowing::added_by(options);
        let kept = Narrowing::of(&stored, options).keep_in(options);
        if !kept.is_empty() {
            warnings.push(format!("this run keeps the session's narrowing: {}", kept.join(", ")));
        }
        let same_workspace = stored.workspace == options.workspace;
        let same_user = stored.user == options.user;
        let too_much = holds_too_much(&stored, options);
        let mut lock = None;
        if same_workspace && same_user && !too_much && !(can_part && is_driven) {
            lock = match recovery.lock(&session, &state) {
                Err(error) if can_part && error.code == Code::SessionBusy => None,
                taken => Some(taken?),
            };
        }
        if lock.is_some() {
            debug!(session = %session.id, "chose the session that holds the native session");
            warnings.extend(warn_of_lost_grants(&stored, options));
            added.store_in(&mut stored);
            return Ok(Chosen {
                session,
                lock,
                native,
                import: None,
                stored_options: Some(stored),
                warnings,
            });
        }
        debug!(
            session = %session.id,
            same_workspace,
            same_user,
            has_unwanted_settings = too_much,
            "the session that holds the native session does not fit this run"
        );
    }
    let session = state.session(SessionId::mint()?);
    debug!(session = %session.id, copies_native_session = earlier.is_some(), "chose a new session");
    Ok(Chosen { session, lock: None, native, import: earlier, stored_options: None, warnings })
}

/// An SDK starts a turn without waiting for the last one's process to end, and nothing shows that
/// it has told that process to. So a live run gets a while to close, and one whose agent has ended
/// gets as long as its receipt may take. The lock then decides.
fn await_closing(session: &Session) {
    let Some(run) = session.latest_run() else { return };
    let start = Instant::now();
    // A run whose supervisor was killed holds no lock, and is recovered.
    while !session.has_ended(&run) && session.try_lock().is_ok_and(|lock| lock.is_none()) {
        let limit = if Closing::of(&run).is_some() { RECEIPT_TIMEOUT } else { CLOSING_TIMEOUT };
        let Some(left) = limit.checked_sub(start.elapsed()) else { return };
        recover::await_change(&run, left);
    }
}

fn warn_of_lost_grants(stored: &Options, own: &Options) -> Option<String> {
    let own = own.given_rules().contract;
    let is_kept =
        |grant: &Grant| own.grant_for(&grant.path).is_some_and(|it| it.access >= grant.access);
    if stored.given_rules().contract.grants.iter().all(is_kept) {
        return None;
    }
    Some(format!(
        "this run has its own grants; `stockade resume` would keep the session's, from policy `{}`",
        stored.policy
    ))
}

/// The service makes sessions before their first run, with empty options.
fn has_run(stored: &Options) -> bool {
    !stored.command.is_empty()
}

/// Whether the session's HOME has the user's settings, which a run with `options` must not get.
fn holds_too_much(stored: &Options, options: &Options) -> bool {
    let carries = |options: &Options| options.rules().carry_settings != Some(false);
    has_run(stored) && carries(stored) && !carries(options)
}
