//! Plans a run: its session, its number, where its files will be, and its Plan.

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::unistd::{self, AccessFlags};

use super::choice::{Chosen, SessionChoice};
use super::native::Earlier;
use super::recover::Recovery;
use super::signing;
use crate::contract::Access;
use crate::contract::path::covers;
use crate::error::{Code, Context, Result};
use crate::gateway::prices::Prices;
use crate::harness::Harness;
use crate::harness::invocation::{Invocation, Mode};
use crate::plan::authority::Authority;
use crate::plan::host::Host;
use crate::plan::options::Options;
use crate::plan::{self, Plan, RunPaths};
use crate::session::handover::Handover;
use crate::session::login::HeldLogin;
use crate::session::state::State;
use crate::session::{Lock, RunDir, Session};
use crate::{random, text};

const NO_PORT: u16 = 0;
const UNCHOSEN_CACHE: &str = "unchosen";
/// Sockets are made under TMPDIR, and a socket's path has room for 107 bytes.
const MAX_TEMP_PARENT: usize = 32;

/// A run that is planned, and has made nothing of its own.
pub struct Job {
    pub plan: Plan,
    /// Called once no process of the run is left. The receipt's `git` is read afterwards.
    pub before_receipt: Option<Box<dyn Fn() + Send>>,
    /// The caller's copies of the receipt and the events keep their secrets.
    pub unredacted: bool,
    pub(super) options: Options,
    /// What is stored in place of `options`, when the CLI's own arguments led into a session.
    pub(super) stored_options: Option<Options>,
    pub(super) harness: Option<Harness>,
    pub(super) mode: Option<Mode>,
    pub(super) session: Session,
    /// Held from the start for a session that exists.
    pub(super) lock: Option<Lock>,
    pub(super) run: RunDir,
    /// A native session to copy in, from the real HOME or from another session's.
    pub(super) import: Option<Earlier>,
    pub(super) handover: Handover,
    /// For the gateway and the egress proxy, whose port the plan names.
    pub(super) listener: Option<TcpListener>,
    /// Empty until the launch has read them.
    pub(super) logins: Vec<Arc<HeldLogin>>,
    pub(super) prices: Option<Prices>,
    pub(super) sign_key: Option<signing::Key>,
}

impl Job {
    /// Plans a run that will only be looked at. This binds no port, for which the plan has 0, and
    /// changes nothing that is stored.
    pub fn plan(options: Options, choice: SessionChoice, host: &Host) -> Result<Self> {
        let harness = options.load_harness(host)?;
        Self::build(options, harness, choice, Recovery::Skip, NO_PORT, host)
    }

    /// Plans a run that is about to start, after binding the port that its plan names.
    pub fn prepare(options: Options, choice: SessionChoice, host: &Host) -> Result<Self> {
        let harness = options.load_harness(host)?;
        // The plan names the port, and only the plan tells whether the run needs it. Until then,
        // a failure to bind is no error.
        let bound = listen();
        let port = bound.as_ref().map_or(NO_PORT, |(_, port)| *port);

        let mut job = Self::build(options, harness, choice, Recovery::Recover, port, host)?;
        if job.plan.needs_listener() {
            let (listener, _) = bound.step("listen on 127.0.0.1")?;
            job.listener = Some(listener);
        }
        Ok(job)
    }

    fn build(
        mut options: Options,
        harness: Option<Harness>,
        choice: SessionChoice,
        recovery: Recovery,
        port: u16,
        host: &Host,
    ) -> Result<Self> {
        let call = harness.as_ref().map(|harness| Invocation::new(harness, &options.command));
        let mode = call.as_ref().map(Invocation::mode);
        options.layers = plan::config::read(&options, host)?;
        let had_contract = options.policy_rules.has_json_contract();
        let Chosen { session, lock, native, import, mut stored_options, warnings } =
            choice.resolve(call.as_ref(), &mut options, recovery, host)?;
        // The session that the CLI continues may have brought its contract along.
        if options.policy_rules.has_json_contract() && !had_contract {
            options.layers = plan::config::read(&options, host)?;
        }
        let run = session.next_run()?;
        let place = paths_of(&session, &run, &options, port, host)?;
        let mut plan = plan::build(&options, harness.as_ref(), native, place, host)?;
        plan.warnings.extend(warnings);
        let (named, rules) = (&options.named_secrets, options.rules());
        plan.warnings.extend(plan::secrets::check_set(named, &rules.secret, &rules.env, host)?);
        let prices = match &plan.limits.prices {
            Some(file) => Some(Prices::load(file)?),
            None => None,
        };
        let sign_key = match &options.sign_key {
            Some(file) => Some(signing::Key::plan(file, &plan.launch, host)?),
            None => None,
        };
        let authority = choose_cache(&mut plan, &options, harness.as_ref(), recovery, host)?;
        let handover = Handover::plan(&session, &run, authority, &options)?;
        plan.warnings.extend(handover.warning());
        plan.warnings.extend(session.tmp_names(run.number - 1).resume_warning());
        let is_wide = writes_workspace(&options);
        fit_for_storing(&mut options, &plan, is_wide);
        if let Some(stored) = &mut stored_options {
            fit_for_storing(stored, &plan, is_wide);
        }
        Ok(Self {
            plan,
            before_receipt: None,
            unredacted: false,
            options,
            stored_options,
            harness,
            mode,
            session,
            lock,
            run,
            import,
            handover,
            listener: None,
            logins: Vec::new(),
            prices,
            sign_key,
        })
    }

    pub fn run_number(&self) -> u32 {
        self.run.number
    }

    /// Whether the command has no session, as `--version` has none.
    pub fn is_utility(&self) -> bool {
        self.mode == Some(Mode::Utility)
    }

    pub fn signs(&self) -> bool {
        self.sign_key.is_some()
    }

    /// The harness, if a person is at the CLI.
    pub fn harness_at_terminal(&self) -> Option<&Harness> {
        if self.mode == Some(Mode::Interactive) { self.harness() } else { None }
    }

    pub fn harness(&self) -> Option<&Harness> {
        self.harness.as_ref()
    }
}

fn listen() -> io::Result<(TcpListener, u16)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let port = listener.local_addr()?.port();
    Ok((listener, port))
}

fn paths_of(
    session: &Session,
    run: &RunDir,
    options: &Options,
    port: u16,
    host: &Host,
) -> Result<RunPaths> {
    let state = State::new(&host.state_dir);
    Ok(RunPaths {
        session: session.id.to_string(),
        home: session.home(),
        tmp: temp_dir(host, &options.workspace)?,
        cache: state.cache_dir(&options.workspace, UNCHOSEN_CACHE),
        settings_file: run.cli_settings(),
        port,
    })
}

/// Gives the plan the cache of the runs that have the same authority, and returns that.
fn choose_cache(
    plan: &mut Plan,
    options: &Options,
    harness: Option<&Harness>,
    recovery: Recovery,
    host: &Host,
) -> Result<Authority> {
    let state = State::new(&host.state_dir);
    let salt = || match state.salt()? {
        Some(salt) => Ok(salt),
        None if recovery == Recovery::Skip => Ok(String::new()),
        None => state.make_salt(),
    };
    let authority = Authority::of(plan, options, harness, host, salt)?;
    plan.move_cache(state.free_cache(&options.workspace, &authority.digest()?));
    tracing::debug!(cache = ?plan.place.cache, "chose the cache of the runs with this authority");
    Ok(authority)
}

fn writes_workspace(options: &Options) -> bool {
    let contract = options.rules().contract;
    contract.grant_for(&options.workspace).is_some_and(|grant| grant.access == Access::Write)
}

/// `resume` starts from the stored options, which must hold no key and be no wider than this run.
/// `is_wide` says whether this run's own options would let it write the whole workspace.
fn fit_for_storing(options: &mut Options, plan: &Plan, is_wide: bool) {
    let becomes_read_only = plan.read_only && writes_workspace(options);
    options.is_read_only_by_cli = is_wide && (options.is_read_only_by_cli || becomes_read_only);
    options.forget(plan.model.found_keys());
    if plan.read_only {
        options.is_read_only = true;
        options.policy_rules.contract.make_read_only();
        options.flag_rules.contract.make_read_only();
    }
}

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
