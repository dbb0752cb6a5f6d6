//! One run, from its options to its receipt: plan, set up, launch, watch, and account.

mod ending;
pub mod finish;
mod link;
mod native;
pub mod recover;
mod setup;
mod signals;
mod stdin;
mod terminal;
mod watch;

use std::fs::File;

use crate::error::{Context, Result};
use crate::evidence::receipt::Receipt;
use crate::harness::Harness;
use crate::harness::invocation::{Invocation, Mode};
use crate::plan::agent::Native;
use crate::plan::host::Host;
use crate::plan::options::Options;
use crate::plan::{self, Place, Plan};
use crate::session::id::SessionId;
use crate::session::state::State;
use crate::session::{Lock, RunDir, Session};
use link::Link;
use native::Earlier;
use setup::SetUp;
use signals::Signals;
use terminal::Terminal;

/// A run that is planned and has changed nothing yet.
pub struct Job {
    pub plan: Plan,
    options: Options,
    harness: Option<Harness>,
    mode: Option<Mode>,
    session: Session,
    /// Held from the start for a session that exists.
    lock: Option<Lock>,
    run: RunDir,
    /// A native session to copy in from the real HOME.
    import: Option<Earlier>,
}

pub struct Finished {
    pub receipt: Receipt,
    pub exit_code: u8,
    /// Set if the receipt could not be stored with its session.
    pub unstored: Option<crate::error::Error>,
}

impl Job {
    /// Plans a run of `resumed`, or of the session that the command asks to continue, or of a new one.
    pub fn plan(options: Options, resumed: Option<(Session, Lock)>, host: &Host) -> Result<Self> {
        let state = State::new(&host.state_dir);
        let harness = options.load_harness(host)?;
        let call = harness.as_ref().map(|harness| Invocation::new(harness, &options.command));
        let (session, lock) = resumed.unzip();
        let (native, earlier) = match &call {
            Some(call) => native::choose(call, session.as_ref(), &options.workspace, host)?,
            None => (Native::default(), None),
        };
        let holder = earlier.as_ref().and_then(|earlier| earlier.holder.clone());
        let import = earlier.filter(|_| holder.is_none());
        let lock = match (lock, &holder) {
            (None, Some(holder)) => Some(recover::lock(holder, &state)?),
            (lock, _) => lock,
        };
        let session = match session.or(holder) {
            Some(session) => session,
            None => state.session(SessionId::mint()?),
        };
        let run = session.run(session.runs().len() as u32 + 1);
        let uid = options.user.map_or_else(|| nix::unistd::geteuid().as_raw(), |user| user.uid);
        let place = Place {
            session: session.id.to_string(),
            home: session.home(),
            tmp: setup::temp_dir(host, &options.workspace)?,
            cache: state.cache_dir(&options.workspace, uid),
            settings_file: run.cli_settings(),
        };
        let mode = call.map(|call| call.mode());
        let plan = plan::build(&options, harness.as_ref(), native, place, host)?;
        Ok(Self { plan, options, harness, mode, session, lock, run, import })
    }

    pub fn harness(&self) -> Option<&Harness> {
        self.harness.as_ref()
    }

    /// Runs the job. An error means that the agent never started, and that nothing is left of it.
    pub fn run(
        mut self,
        host: &Host,
        events: Option<File>,
        warn: &dyn Fn(&str),
    ) -> Result<Finished> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.step("start the event loop")?;
        let _entered = runtime.enter();
        // Before any thread exists, so that every thread has these blocked.
        let signals = Signals::take_over()?;
        let terminal = Terminal::current();
        let stdin = stdin::Relay::if_needed(self.harness.as_ref(), self.mode)
            .step("relay standard input")?;
        // The keeper loads while the session is set up, and does nothing until it gets the plan.
        let mut link = Link::spawn(stdin.as_ref().map(stdin::Relay::agent_end))?;

        let state = State::new(&host.state_dir);
        let mut set_up = SetUp::new(&mut self, &state, host, events)?;
        let agent = runtime.block_on(link.start(&self.plan.launch, &self.run, |warning| {
            warn(&warning);
            set_up.record.warnings.push(warning);
        }))?;
        let (record, capture, _lock) = set_up.commit(&self, &state);

        let stdin = stdin.map(stdin::Relay::start);
        let watch =
            watch::Watch::new(&self, agent, capture.live(), stdin.as_ref(), terminal.as_ref());
        let seen = runtime.block_on(watch.until_ended(&mut link, &signals));
        if seen.outcome.exit.code.is_none() {
            terminal.inspect(Terminal::restore);
        }
        let (summary, log) = capture.finish(&record);
        let mut receipt = finish::receipt(&record, &self.run, summary, &seen);
        let unstored = finish::store(&mut receipt, &record, log, &self.session, &state).err();
        let exit_code = ending::exit_code(&receipt, &seen, self.plan.strict);
        Ok(Finished { receipt, exit_code, unstored })
    }
}
