//! Carries a planned run out: the launch, the watch while the agent runs, and the shutdown.

use std::fs::File;
use std::os::unix::net::UnixListener;

use super::link::Link;
use super::sealing::{Closer, Sealed};
use super::setup::{Directories, SetUp};
use super::signals::Signals;
use super::terminal::Terminal;
use super::{Job, arguments, ending, finish, logins, signing, stdin, watch};
use crate::error::{Context, Result};
use crate::plan::host::Host;
use crate::receipt::Receipt;
use crate::session::state::State;
use crate::session::token::Token;
use crate::session::{RunDir, Session};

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

        let directories = Directories::make(&mut self, &state)?;
        // The keeper builds the sandbox while the HOME is filled and the run is put on record.
        runtime.block_on(link.assign(&self.plan.launch, &self.run));
        let mut set_up = SetUp::new(directories, &mut self, &state, host, events)?;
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
        let observed = runtime.block_on(watch.until_ended(&mut link, &signals, early));
        if observed.outcome.exit.code.is_none() {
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
            finish::receipt(&record, &self.run, summary, &observed, meter.as_deref(), &mut log);
        let closer = Closer::Supervisor(signer.as_ref());
        let sealed = finish::store(&mut receipt, &record, log, &self.session, &state, closer);
        drop(link);
        receipt.warnings[warned..].iter().for_each(|warning| warn(warning));
        let exit_code = ending::exit_code(&receipt, &observed, self.mode, self.plan.strict);
        Ok(Finished { receipt, exit_code, sealed })
    }
}
