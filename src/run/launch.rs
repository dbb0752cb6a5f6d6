//! Carries a planned run out: the launch, the watch while the agent runs, and the shutdown.

use std::fs::File;
use std::io;
use std::os::unix::net::UnixListener;
use std::sync::Arc;

use tokio::runtime::Runtime;
use tracing::{debug, info, info_span};

use super::desk::{Desk, Inbox};
use super::ending::{self, Observed};
use super::finish::Recording;
use super::link::Link;
use super::notes::Notes;
use super::pause::Pause;
use super::record::RunRecord;
use super::resources::Monitor;
use super::sealing::{Closer, Sealed};
use super::services::Services;
use super::setup::{Committed, Directories, SetUp};
use super::shared_tmp::remove_spares_during;
use super::signals::{Received, Signals};
use super::signing::Signer;
use super::terminal::Terminal;
use super::watch::Watch;
use super::{Job, arguments, finish, logins, mirror, share, stdin};
use crate::changes::committed;
use crate::error::{Context, Result};
use crate::gateway::keyring;
use crate::harness::invocation::{Invocation, Mode};
use crate::plan::host::Host;
use crate::receipt::Receipt;
use crate::session::login::HeldLogin;
use crate::session::state::State;
use crate::session::token::Token;
use crate::session::{RunDir, Session, continuity};
use crate::transcript::event_log::EventLog;

/// A shorter key would match parts of other arguments.
const MIN_BLANKED_KEY: usize = 4;

/// A run whose agent has started, and the way by which that reaches its supervisor.
pub struct Started {
    pub session: Session,
    pub run: RunDir,
    pub listener: UnixListener,
    pub token: Token,
    pub pause: Pause,
    /// `None` if the model is to be told nothing.
    pub notes: Option<Notes>,
}

pub struct Finished {
    pub receipt: Receipt,
    pub exit_code: u8,
    pub sealed: Sealed,
    /// How many things the run left for `stockade trust`.
    pub waiting: usize,
    /// Dropping it waits for the caller to take the rest of the agent's output.
    pub output: Option<mirror::Draining>,
}

/// A run whose agent has started, with all that the supervisor holds for it.
struct Supervised {
    /// The signals that came before the agent could get them from the terminal.
    early_signals: Vec<Received>,
    signer: Option<Signer>,
    stdin: Option<Arc<stdin::Progress>>,
    output: Option<mirror::Draining>,
    terminal: Option<Terminal>,
    signals: Signals,
    link: Link,
    monitor: Monitor,
    pause: Pause,
    inbox: Inbox,
    run: Committed,
}

/// A receipt that is not stored yet, and the event log that is still to be closed.
struct Gathered {
    receipt: Receipt,
    log: Option<EventLog>,
    waiting: usize,
}

impl Job {
    /// Runs a job from [`Job::prepare`]. An error means that the agent never started, and that
    /// nothing is left of it.
    pub fn run(
        mut self,
        host: &Host,
        events: Option<File>,
        warn: &dyn Fn(&str),
        on_start: impl FnOnce(Started),
    ) -> Result<Finished> {
        let runtime = crate::runtime::event_loop().step("start the event loop")?;
        let mut supervised = match self.launch(&runtime, host, events, warn, on_start) {
            Ok(supervised) => supervised,
            Err(error) => {
                // The message may quote an argument.
                info!(session = %self.session.id, code = %error.code, "the launch failed");
                return Err(error);
            }
        };
        let observed = runtime.block_on(self.watch(&mut supervised, host));
        // A name that is still being looked up must not hold the receipt back.
        runtime.shutdown_background();
        Ok(self.shut_down(supervised, &observed, host, warn))
    }

    fn launch(
        &mut self,
        runtime: &Runtime,
        host: &Host,
        events: Option<File>,
        warn: &dyn Fn(&str),
        on_start: impl FnOnce(Started),
    ) -> Result<Supervised> {
        let _span =
            info_span!("launch", session = %self.session.id, run = self.run.number).entered();
        let _runtime = runtime.enter();
        let state = State::new(&host.state_dir);
        if self.plan.needs_listener() && self.listener.is_none() {
            return Err(io::Error::other("it was planned without a port")).step("start the run");
        }

        // These run other programs, which Ctrl-C must still be able to end along with this one.
        self.secure_keys()?;
        self.load_logins(host, warn);
        let signer = match self.sign_key.take() {
            Some(key) => Some(key.prove()?),
            None => None,
        };
        let token = Token::mint()?;
        self.plan.launch.env.insert("STOCKADE_TOKEN".into(), token.0.clone().into());

        // Before any thread exists, so that every thread has these blocked.
        let signals = Signals::take_over()?;
        let terminal = Terminal::current();
        let stdin = stdin::Relay::if_needed(self.harness.as_ref(), self.mode)
            .step("relay standard input")?;
        let output = mirror::Relay::if_needed(self, host).step("relay standard output")?;
        let mut link = Link::open(
            stdin.as_ref().map(stdin::Relay::agent_end),
            output.as_ref().map(mirror::Relay::agent_end),
            &self.plan.launch.descriptors,
        )?;
        debug!(
            keeper = link.keeper.as_raw(),
            has_terminal = terminal.is_some(),
            relays_stdin = stdin.is_some(),
            signs = signer.is_some(),
            "the keeper is ready"
        );

        // The keeper builds the sandbox while the HOME is filled and the run is put on record.
        let mut directories = Directories::make(self, &state)?;
        let (inbox, asker) = Inbox::open(&self.run)?;
        let claims = directories.add_pools(self);
        runtime.block_on(link.assign(&self.plan.launch, &self.run, claims, host))?;
        let mut set_up = SetUp::new(directories, self, &state, host, events, warn)?;
        debug!("the run is on record");
        if let Some((meter, tracker)) = set_up.services.meter.as_ref().zip(link.tracker.as_ref()) {
            meter.announce_requests_to(Box::new(tracker.on_request()));
        }

        let early_signals = std::iter::from_fn(|| signals.pending()).collect();
        let names = self.session.tmp_names(self.run.number);
        let monitor = Monitor::new(&self.plan, names, link.keeper)?;
        let confine = monitor.before_exec(&self.plan.launch);
        runtime.block_on(link.start(&self.plan.launch, &self.run, confine, |warning| {
            warn(&warning);
            set_up.record.warnings.push(warning);
        }))?;
        info!("the agent has started");

        // Nothing may fail from here on: the run is owed a receipt.
        let (run, listener) = set_up.commit(self, &state);
        let (session, pause) = (self.session.clone(), Pause::new(link.keeper));
        let notes = self.plan.notes.then(|| Notes::new(asker, &session, &self.run, host));
        on_start(Started {
            session,
            run: self.run.clone(),
            listener,
            token,
            pause: pause.clone(),
            notes,
        });
        let stdin = stdin.map(stdin::Relay::start);
        let output = output.map(mirror::Relay::start);
        Ok(Supervised {
            early_signals,
            signer,
            stdin,
            output,
            terminal,
            signals,
            link,
            monitor,
            pause,
            inbox,
            run,
        })
    }

    /// Takes the keys and the proxies' passwords out of this process's arguments, and fetches the
    /// keys that a helper gives.
    fn secure_keys(&mut self) -> Result<()> {
        let model = &mut self.plan.model;
        let mut secrets = model.keys.proxy_logins();
        secrets.extend(model.keys.keys.iter().map(|key| key.value.0.clone()));
        if secrets.is_empty() {
            return Ok(());
        }
        let secrets = secrets.iter().map(String::as_bytes);
        arguments::blank_arguments(secrets.filter(|key| key.len() >= MIN_BLANKED_KEY))
            .step("take the key out of the arguments")?;
        keyring::fetch(model)
    }

    fn load_logins(&mut self, host: &Host, warn: &dyn Fn(&str)) {
        let Some(harness) = &self.harness else { return };
        for login in HeldLogin::load_all(&self.plan, harness, host) {
            if let Some(warning) = login.warning() {
                warn(&warning);
                self.plan.warnings.push(warning);
            }
            self.logins.push(Arc::new(login));
        }
    }

    async fn watch(&self, supervised: &mut Supervised, host: &Host) -> Observed {
        let Supervised {
            early_signals,
            stdin,
            terminal,
            signals,
            link,
            monitor,
            pause,
            inbox,
            run,
            ..
        } = supervised;
        let (live, meter) = (run.recording.live(), run.services.meter.as_deref());
        let desk = Desk::new(self, host, inbox, &run.services, &mut run.record);
        let watch = Watch::new(self, live, meter, stdin.as_ref(), terminal.as_ref(), pause);
        watch.until_ended(link, desk, signals, monitor, std::mem::take(early_signals)).await
    }

    fn shut_down(
        &self,
        supervised: Supervised,
        observed: &Observed,
        host: &Host,
        warn: &dyn Fn(&str),
    ) -> Finished {
        let _span =
            info_span!("shutdown", session = %self.session.id, run = self.run.number).entered();
        let state = State::new(&host.state_dir);
        let Supervised { signer, output, terminal, mut link, run, .. } = supervised;
        let Committed { mut record, recording, services, redactor, hold } = run;

        // An agent that was killed had no chance to put the terminal back.
        if let Some(terminal) = terminal
            && observed.outcome.exit.code.is_none()
        {
            terminal.restore();
        }
        let already_shown = record.warnings.len();
        let (dirs, place) = (&self.plan.launch.contract.shared_dirs, &self.plan.place);
        let Gathered { mut receipt, log, waiting } = remove_spares_during(dirs, place, || {
            if let Some(tracker) = link.tracker.take() {
                tracker.finish();
            }
            self.gather(&mut record, recording, services, observed, host)
        });
        let closer = Closer::Supervisor(signer.as_ref());
        let mut sealed = finish::store(&mut receipt, &record, log, &self.session, &state, closer);
        sealed.redact(&receipt, &redactor, signer.as_ref());

        // This waits for the keeper, so the session is free only once nothing of the run is left.
        drop(link);
        drop(hold);
        for warning in &receipt.warnings[already_shown..] {
            warn(warning);
        }
        let exit_code = ending::exit_code(&receipt, observed, self.is_one_turn(), self.plan.strict);
        info!(exit_code, strict = self.plan.strict, "the run is over");
        Finished { receipt, exit_code, sealed, waiting, output }
    }

    /// Stops all that ran beside the agent, and makes the receipt from what it recorded.
    fn gather(
        &self,
        record: &mut RunRecord,
        recording: Recording,
        services: Services,
        observed: &Observed,
        host: &Host,
    ) -> Gathered {
        let meter = services.stop(record);
        let waiting =
            continuity::collect(&self.session, &self.run, &host.state_dir, &mut record.warnings);
        logins::close(record, &self.session);
        let (summary, mut log) = recording.finish(record);
        let mut receipt =
            finish::receipt(record, &self.run, summary, observed, meter.as_deref(), &mut log);
        if let Some(before_receipt) = &self.before_receipt {
            before_receipt();
        }
        let base = receipt.git.take().and_then(|git| git.base);
        receipt.git =
            committed::at_end(&record.workspace, &record.contract, base, &receipt.effects, host);
        receipt.warnings.extend(share::transcripts(self, &receipt.native_session_ids, host));
        Gathered { receipt, log, waiting }
    }

    fn is_one_turn(&self) -> bool {
        let is_streamed = |harness| Invocation::new(harness, &self.options.command).is_streamed();
        self.mode == Some(Mode::Headless) && !self.harness().is_some_and(is_streamed)
    }
}
