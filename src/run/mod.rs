//! One run, from its options to its receipt: plan, set up, launch, watch, and account.

mod arguments;
mod conformance;
mod ending;
pub mod finish;
mod link;
mod logins;
mod native;
pub mod record;
pub mod recover;
pub mod sealing;
mod services;
mod setup;
mod signals;
mod signing;
mod stdin;
mod terminal;
mod watch;

use std::fs::File;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::net::UnixListener;

use crate::error::{Code, Context, Result};
use crate::gateway::prices::Prices;
use crate::harness::Harness;
use crate::harness::invocation::{Invocation, Mode};
use crate::plan::agent::Native;
use crate::plan::host::Host;
use crate::plan::options::Options;
use crate::plan::policy::Network;
use crate::plan::{self, Plan, RunPaths};
use crate::receipt::Receipt;
use crate::session::id::SessionId;
use crate::session::state::State;
use crate::session::token::Token;
use crate::session::{Lock, RunDir, Session};
use link::Link;
pub use link::Spare;
use native::Earlier;
use sealing::{Closer, Sealed};
use setup::{Places, SetUp};
use signals::Signals;
use terminal::Terminal;

/// A run that is planned, and has made nothing of its own. Planning may finish a run that crashed.
pub struct Job {
    pub plan: Plan,
    options: Options,
    /// False when the CLI's own arguments led into an existing session.
    saves_options: bool,
    harness: Option<Harness>,
    mode: Option<Mode>,
    session: Session,
    /// Held from the start for a session that exists.
    lock: Option<Lock>,
    run: RunDir,
    /// A native session to copy in, from the real HOME or from another session's.
    import: Option<Earlier>,
    /// For the gateway and the egress proxy, whose port the plan names.
    listener: Option<TcpListener>,
    prices: Option<Prices>,
    sign_key: Option<signing::Key>,
}

/// Which session a run belongs to.
pub enum Seat {
    /// A new one, unless the command asks to continue an earlier one.
    New,
    /// This one, whose native session must be continued.
    Resumed(Session, Lock),
    /// This one, whose native session is continued if it has one.
    Within(Session, Lock),
}

/// A run whose agent has started, and the way by which that reaches its supervisor.
pub struct Started {
    pub session: Session,
    pub run: RunDir,
    pub listener: UnixListener,
    pub token: Token,
}

pub struct Finished {
    pub receipt: Receipt,
    pub exit_code: u8,
    pub sealed: Sealed,
}

impl Job {
    pub fn plan(mut options: Options, seat: Seat, host: &Host) -> Result<Self> {
        let state = State::new(&host.state_dir);
        let harness = options.load_harness(host)?;
        if harness.as_ref().is_some_and(|harness| !harness.gateway.logins.is_empty()) {
            logins::recover_others(&state);
        }
        let call = harness.as_ref().map(|harness| Invocation::new(harness, &options.command));
        let (session, lock, continues) = match seat {
            Seat::New => (None, None, false),
            Seat::Resumed(session, lock) => (Some(session), Some(lock), true),
            Seat::Within(session, lock) => {
                let old = session.record()?.options;
                if !old.command.is_empty() && old.workspace != options.workspace {
                    let what = format!("the session's workspace is {}", old.workspace.display());
                    return Err(Code::InvalidWriteContract
                        .error(what, "A session keeps its workspace; create another."));
                }
                let continues =
                    old.harness == options.harness && recover::left_off_in(&session).is_some();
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
        let run = session.run(session.runs().len() as u32 + 1);

        let listens = harness.is_some() || options.rules().restricts_network();
        let listener = listens.then(|| TcpListener::bind((Ipv4Addr::LOCALHOST, 0))).transpose();
        let address =
            listener.as_ref().ok().and_then(|listener| listener.as_ref()?.local_addr().ok());
        let place = RunPaths {
            session: session.id.to_string(),
            home: session.home(),
            tmp: setup::temp_dir(host, &options.workspace)?,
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

    fn secure_keys(&mut self) -> Result<()> {
        let model = &mut self.plan.model;
        if !model.keys.keys.is_empty() {
            let keys = model
                .keys
                .keys
                .iter()
                .map(|key| key.value.0.as_bytes())
                .filter(|key| key.len() > 3);
            arguments::blank_arguments(keys).step("take the key out of the arguments")?;
            crate::gateway::keyring::fetch(model)?;
        }
        Ok(())
    }

    /// Runs the job. An error means that the agent never started, and that nothing is left of it.
    pub fn run(
        mut self,
        host: &Host,
        events: Option<File>,
        warn: &dyn Fn(&str),
        on_start: impl FnOnce(Started),
    ) -> Result<Finished> {
        let state = State::new(&host.state_dir);
        self.secure_keys()?;
        let signer = self.sign_key.take().map(signing::Key::prove).transpose()?;
        let token = Token::mint()?;
        self.plan.launch.env.insert("STOCKADE_TOKEN".into(), token.0.clone().into());
        let runtime = crate::runtime::event_loop().step("start the event loop")?;
        let entered = runtime.enter();
        // Before any thread exists, so that every thread has these blocked.
        let signals = Signals::take_over()?;
        let terminal = Terminal::current();
        let stdin = stdin::Relay::if_needed(self.harness.as_ref(), self.mode)
            .step("relay standard input")?;
        let mut link = Link::spawn(stdin.as_ref().map(stdin::Relay::agent_end))?;

        let places = Places::make(&mut self, &state)?;
        // The keeper builds the sandbox while the HOME is filled and the run is put on record.
        runtime.block_on(link.assign(&self.plan.launch, &self.run));
        let mut set_up = SetUp::new(places, &mut self, &state, host, events)?;
        let early = std::iter::from_fn(|| signals.pending()).collect();
        let agent = runtime.block_on(link.start(&self.run, |warning| {
            warn(&warning);
            set_up.record.warnings.push(warning);
        }))?;
        let (mut record, capture, services, listener, _lock) = set_up.commit(&self, &state);
        on_start(Started { session: self.session.clone(), run: self.run.clone(), listener, token });

        let stdin = stdin.map(stdin::Relay::start);
        let watch = watch::Watch::new(
            &self,
            agent,
            capture.live(),
            services.meter.as_deref(),
            stdin.as_ref(),
            terminal.as_ref(),
        );
        let seen = runtime.block_on(watch.until_ended(&mut link, &signals, early));
        if seen.outcome.exit.code.is_none() {
            terminal.inspect(Terminal::restore);
        }
        // A name that is still being looked up must not hold the receipt back.
        drop(entered);
        runtime.shutdown_background();
        let warned = record.warnings.len();
        let meter = services.stop(&mut record);
        logins::close(&mut record, &self.session, &state);
        let (summary, mut log) = capture.finish(&record);
        let mut receipt =
            finish::receipt(&record, &self.run, summary, &seen, meter.as_deref(), &mut log);
        let closer = Closer::Supervisor(signer.as_ref());
        let sealed = finish::store(&mut receipt, &record, log, &self.session, &state, closer);
        drop(link);
        receipt.warnings[warned..].iter().for_each(|warning| warn(warning));
        let exit_code = ending::exit_code(&receipt, &seen, self.mode, self.plan.strict);
        Ok(Finished { receipt, exit_code, sealed })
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
