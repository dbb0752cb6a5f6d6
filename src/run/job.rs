//! Plans a run: its session, its number, where its files will be, and its Plan.

use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};

use nix::unistd::{self, AccessFlags};

use super::native::{self, Earlier};
use super::{recover, signing};
use crate::contract::path::covers;
use crate::error::{Code, Context, Result};
use crate::gateway::prices::Prices;
use crate::harness::Harness;
use crate::harness::invocation::{Invocation, Mode};
use crate::plan::agent::Native;
use crate::plan::host::Host;
use crate::plan::options::Options;
use crate::plan::policy::Network;
use crate::plan::{self, Place, Plan};
use crate::session::id::SessionId;
use crate::session::state::State;
use crate::session::{Lock, RunDir, Session};
use crate::{random, text};

/// A run that is planned, and has made nothing of its own. Planning may finish a run that crashed.
pub struct Job {
    pub plan: Plan,
    pub(super) options: Options,
    /// False when the CLI's own arguments led into an existing session.
    pub(super) saves_options: bool,
    pub(super) harness: Option<Harness>,
    pub(super) mode: Option<Mode>,
    pub(super) session: Session,
    /// Held from the start for a session that exists.
    pub(super) lock: Option<Lock>,
    pub(super) run: RunDir,
    /// A native session to copy in, from the real HOME or from another session's.
    pub(super) import: Option<Earlier>,
    /// For the gateway and the egress proxy, whose port the plan names.
    pub(super) listener: Option<TcpListener>,
    pub(super) prices: Option<Prices>,
    pub(super) sign_key: Option<signing::Key>,
}

/// Which session a run belongs to.
pub enum SessionChoice {
    /// A new one, unless the command asks to continue an earlier one.
    New,
    /// This one, whose native session must be continued.
    Resumed(Session, Lock),
    /// This one, whose native session is continued if it has one.
    Within(Session, Lock),
}

impl Job {
    pub fn plan(mut options: Options, choice: SessionChoice, host: &Host) -> Result<Self> {
        let state = State::new(&host.state_dir);
        let harness = options.load_harness(host)?;
        if harness.as_ref().is_some_and(|harness| !harness.gateway.logins.is_empty()) {
            recover::recover_others(&state);
        }
        let call = harness.as_ref().map(|harness| Invocation::new(harness, &options.command));
        let (session, lock, continues) = match choice {
            SessionChoice::New => (None, None, false),
            SessionChoice::Resumed(session, lock) => (Some(session), Some(lock), true),
            SessionChoice::Within(session, lock) => {
                let old = session.record()?.options;
                if !old.command.is_empty() && old.workspace != options.workspace {
                    let what = format!("the session's workspace is {}", old.workspace.display());
                    return Err(Code::InvalidWriteContract
                        .error(what, "A session keeps its workspace; create another."));
                }
                let continues = old.harness == options.harness
                    && native::left_off_in(&session, harness.as_ref()).is_some();
                (Some(session), Some(lock), continues)
            }
        };
        let resumed = session.as_ref().filter(|_| continues);
        let (native, earlier) = match &call {
            Some(call) => native::choose(call, resumed, &options.workspace, host)?,
            None => (Native::default(), None),
        };
        let held_with = adoptable(&options, session.as_ref(), earlier.as_ref())?;
        let holder = held_with.as_ref().and_then(|_| earlier.as_ref()?.holder.clone());
        let import = earlier.filter(|_| holder.is_none() && !continues);
        let lock = match (lock, &holder) {
            (None, Some(holder)) => Some(recover::lock(holder, &state)?),
            (lock, _) => lock,
        };
        let session = match session.or(holder) {
            Some(session) => session,
            None => state.session(SessionId::mint()?),
        };
        let run = session.next_run()?;

        let listens = harness.is_some() || options.rules().restricts_network();
        let listener = listens.then(|| TcpListener::bind((Ipv4Addr::LOCALHOST, 0))).transpose();
        let address =
            listener.as_ref().ok().and_then(|listener| listener.as_ref()?.local_addr().ok());
        let place = Place {
            session: session.id.to_string(),
            home: session.home(),
            tmp: temp_dir(host, &options.workspace)?,
            cache: state.cache_dir(
                &options.workspace,
                options.uid(),
                options.enforcement.unwrap_or(plan::enforcement::Mode::Full),
            ),
            settings_file: run.cli_settings(),
            port: address.map_or(0, |address| address.port()),
        };
        let mode = call.map(|call| call.mode());
        let mut plan = plan::build(&options, harness.as_ref(), native, place, host)?;
        if let Some(old) = held_with
            .as_ref()
            .filter(|old| old.rules().contract.grants != options.rules().contract.grants)
        {
            plan.warnings.push(format!("this run has its own grants; `stockade resume` would keep the session's, from policy `{}`", old.policy));
        }
        let needs_listener = !plan.model.routes.is_empty() || plan.launch.network != Network::Open;
        let listener = if needs_listener { listener.step("listen on 127.0.0.1")? } else { None };
        let prices = plan.limits.prices.as_deref().map(Prices::load).transpose()?;
        let sign_key = options.sign_key.as_deref();
        let sign_key =
            sign_key.map(|key| signing::Key::plan(key, &plan.launch, host)).transpose()?;
        options.forget(plan.model.found_keys());
        if plan.read_only {
            options.policy_rules.contract.make_read_only();
            options.flag_rules.contract.make_read_only();
        }
        Ok(Self {
            plan,
            options,
            saves_options: held_with.is_none(),
            harness,
            mode,
            session,
            lock,
            run,
            import,
            listener,
            prices,
            sign_key,
        })
    }

    pub fn signs(&self) -> bool {
        self.sign_key.is_some()
    }

    pub fn harness(&self) -> Option<&Harness> {
        self.harness.as_ref()
    }
}

/// The options of the session that holds `earlier`, if a run with `options` can be its next.
/// A session keeps its workspace, its user and what was carried into its HOME; where those differ,
/// the native session is copied into a new one, and a `resumed` session is refused.
fn adoptable(
    options: &Options,
    resumed: Option<&Session>,
    earlier: Option<&Earlier>,
) -> Result<Option<Options>> {
    let Some(session) = resumed.or(earlier.and_then(|earlier| earlier.holder.as_ref())) else {
        return Ok(None);
    };
    let old = session.record()?.options;
    let carries = |options: &Options| options.rules().carry_settings != Some(false);
    let holds_too_much = !old.command.is_empty() && carries(&old) && !carries(options);
    if resumed.is_some() && holds_too_much {
        let what = "the session's HOME holds your CLI settings, which this policy leaves out";
        return Err(Code::InvalidArguments
            .error(what, "Start a new run, with the CLI's own resume arguments."));
    }
    let fits = old.workspace == options.workspace && old.user == options.user && !holds_too_much;
    Ok((fits && resumed.is_none()).then_some(old))
}

/// Sockets are made under TMPDIR, and a socket's path has room for 107 bytes.
const MAX_TEMP_PARENT: usize = 32;

/// Names a private temporary directory, without making it.
fn temp_dir(host: &Host, workspace: &Path) -> Result<PathBuf> {
    let usable = |dir: &PathBuf| unistd::access(dir, AccessFlags::W_OK | AccessFlags::X_OK).is_ok();
    let parents =
        [host.dir("TMPDIR"), Some("/tmp".into()), Some("/var/tmp".into()), Some("/dev/shm".into())];
    let parents = parents.iter().flatten().filter_map(|dir| dir.canonicalize().ok()).filter(usable);
    let faults = |dir: &PathBuf| (covers(workspace, dir), dir.as_os_str().len() > MAX_TEMP_PARENT);
    let faultless = parents.clone().find(|dir| faults(dir) == (false, false));
    let parent = faultless.or_else(|| parents.min_by_key(faults));
    let parent = parent.ok_or_else(|| {
        Code::StoreFailure.error("there is no writable temporary directory", "Set TMPDIR to one.")
    })?;
    Ok(parent.join(format!("stk-{}", text::hex(&random::bytes::<6>().step("get random bytes")?))))
}
