//! What the supervisor is asked while the agent runs: by the user, to allow more, and by the hook,
//! what was refused. Each takes one order to the keeper, and only one is under way at a time.

use std::fs::File;
use std::sync::mpsc::SyncSender;

use stockade_keeper::protocol::{Order, Refusal, Terms};
use stockade_keeper::sys::lock;
use tokio::sync::mpsc;
use tracing::{info, warn};

use super::Job;
use super::doorbell::Doorbell;
use super::link::Link;
use super::record::RunRecord;
use super::services::Services;
use crate::error::{Context, Result};
use crate::plan::allowance::{Allowance, Allowed};
use crate::plan::enforcement::Mode;
use crate::plan::host::Host;
use crate::plan::options::Options;
use crate::plan::policy::Network;
use crate::plan::{self, Launch, fence, private_files, widening};
use crate::receipt::NetworkUsed;
use crate::session::state::State;
use crate::session::{RunDir, stored};

type Reply = SyncSender<Vec<Refusal>>;

pub struct Inbox {
    doorbell: Doorbell,
    questions: mpsc::UnboundedReceiver<Reply>,
}

/// Lets another thread ask for the latest refusals.
pub struct Asker(mpsc::UnboundedSender<Reply>);

pub enum Request {
    Allow,
    Refusals(Reply),
}

pub struct Desk<'a> {
    job: &'a Job,
    host: &'a Host,
    inbox: &'a mut Inbox,
    services: &'a Services,
    record: &'a mut RunRecord,
    /// With all that has been allowed. `None` until something is.
    widened: Option<(Launch, Options)>,
    /// Held from the first rule to the end of the run.
    reservation: Option<File>,
    /// The request whose order the keeper has yet to answer.
    pending: Option<Request>,
}

impl Inbox {
    pub fn open(run: &RunDir) -> Result<(Self, Asker)> {
        let doorbell = Doorbell::create(&run.doorbell()).store("create", &run.doorbell())?;
        let (asker, questions) = mpsc::unbounded_channel();
        Ok((Self { doorbell, questions }, Asker(asker)))
    }
}

impl Asker {
    /// The refusals since this was last called. A run that is ending has none.
    pub fn take_refusals(&self) -> Vec<Refusal> {
        let (reply, answer) = std::sync::mpsc::sync_channel(1);
        let _ = self.0.send(reply);
        answer.recv().unwrap_or_default()
    }
}

impl<'a> Desk<'a> {
    pub fn new(
        job: &'a Job,
        host: &'a Host,
        inbox: &'a mut Inbox,
        services: &'a Services,
        record: &'a mut RunRecord,
    ) -> Self {
        Self { job, host, inbox, services, record, widened: None, reservation: None, pending: None }
    }

    /// Takes no request until the keeper has answered the last order. Otherwise each process could
    /// block on writing a long message that the other is not reading.
    pub async fn next(&mut self) -> Request {
        let (Inbox { doorbell, questions }, is_free) = (&mut *self.inbox, self.pending.is_none());
        tokio::select! {
            biased;
            Ok(()) = doorbell.rung(), if is_free => Request::Allow,
            Some(reply) = questions.recv(), if is_free => Request::Refusals(reply),
            else => std::future::pending().await,
        }
    }

    pub fn while_away(&self, suspend: impl FnOnce()) {
        self.inbox.doorbell.while_away(suspend);
    }

    pub async fn serve(&mut self, request: Request, link: &mut Link) {
        let order = match request {
            Request::Refusals(_) => Order::TellRefusals,
            Request::Allow => match self.take_up_rules(link) {
                Ok(Some(terms)) => Order::Widen(terms.into()),
                Ok(None) => return,
                Err(error) => return warn!(error = error.message, "cannot read what was allowed"),
            },
        };
        self.pending = Some(request);
        link.send(&order).await;
    }

    pub fn on_refusals(&mut self, mut refusals: Vec<Refusal>) {
        refusals.extend(self.services.refusals.iter().flat_map(|own| own.take_recent()));
        if let Some(Request::Refusals(reply)) = self.pending.take() {
            let _ = reply.send(refusals);
        }
    }

    /// `allow` waits for the record, so it returns only once the rules hold.
    pub fn on_widened(&mut self) {
        self.pending = None;
        if let Err(error) = stored::write(&self.job.run.record(), self.record) {
            warn!(error = error.message, "cannot record what was allowed");
        }
    }

    /// Applies the session's new rules to all but the keeper, and returns the keeper's new terms.
    fn take_up_rules(&mut self, link: &Link) -> Result<Option<Terms>> {
        let Job { plan, options, stored_options, session, .. } = self.job;
        let at_launch = stored_options.as_ref().unwrap_or(options).allowed_until;
        let new =
            session.allowed_after(self.record.allowed.last().map(|it| it.at).or(at_launch))?;
        if new.is_empty() {
            return Ok(None);
        }
        let cache = &plan.place.cache;
        self.reservation = Some(State::reserve_cache(cache).store("reserve", cache)?);
        let (mut launch, mut options) =
            self.widened.take().unwrap_or_else(|| (plan.launch.clone(), options.clone()));
        for added in new {
            let mut wider = options.clone();
            added.add_to(&mut wider);
            let applied = self.apply(&added.rule, &mut launch, &wider, link);
            info!(rule = %added.rule, applied, "the user has allowed more");
            if applied {
                options = wider;
            }
            self.record.allowed.push(Allowed { rule: added.rule, at: added.at, applied });
        }
        self.services.permits.follow_network_of(&launch);
        self.record.contract = launch.contract.clone();
        self.record.network = NetworkUsed::of(&launch);
        let mut rules = private_files::rules_of(&launch.contract);
        if let Some(checker) = &link.checker {
            rules.watched = lock(checker).contract().checks.watched();
        }
        let terms = Terms { rules, fence: fence::of(&launch) };
        self.widened = Some((launch, options));
        Ok(Some(terms))
    }

    /// Returns whether the rule holds from now on. `options` include it.
    fn apply(&self, rule: &Allowance, launch: &mut Launch, options: &Options, link: &Link) -> bool {
        match rule {
            Allowance::Host(host) => {
                launch.allow_hosts.push(host.clone());
                if launch.network == Network::None {
                    launch.network = Network::Allowlist;
                }
            }
            Allowance::Local(service) => launch.allow_local.push(*service),
            Allowance::Push(glob) => self.services.permits.add_branches(glob),
            Allowance::Read(_) => return false,
            Allowance::Write(_) | Allowance::Unprotect(_) => {
                let (Mode::Full, Some(checker)) = (launch.enforcement.mode, &link.checker) else {
                    return false;
                };
                let (job, plan) = (self.job, &self.job.plan);
                let (native, place) = (plan.native.clone(), plan.place.clone());
                let planned = match plan::build(options, job.harness(), native, place, self.host) {
                    Ok(planned) => planned.launch.contract,
                    Err(error) => {
                        warn!(code = %error.code, "a run could not start with this rule");
                        return false;
                    }
                };
                let Some(contract) = widening::widened(launch, &planned, rule) else {
                    return false;
                };
                if lock(checker).adopt(contract.clone()).is_err() {
                    return false;
                }
                launch.contract = contract;
            }
        }
        true
    }
}
