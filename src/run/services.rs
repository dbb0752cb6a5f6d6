//! What the supervisor runs beside the agent: the meter, the gateway, the egress proxy and the
//! following of logins.

use std::fs::OpenOptions;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;

use super::Job;
use super::logins::Following;
use super::record::RunRecord;
use crate::error::{Context, Result};
use crate::files::dir::Dir;
use crate::gateway::Server;
use crate::gateway::meter::Meter;
use crate::plan::policy::Network;
use crate::receipt::Operation;
use crate::sandbox::journal::Journal;
use crate::session::state::State;

pub struct Services {
    pub meter: Option<Arc<Meter>>,
    refusals: Option<Arc<Journal>>,
    logins: Option<Following>,
}

impl Services {
    pub fn start(job: &mut Job, record: &RunRecord, home: &Dir, state: &State) -> Result<Self> {
        let (plan, wire, egress) = (&job.plan, job.run.wire(), job.run.egress());
        let meter = job
            .harness
            .as_ref()
            .map(|_| Meter::open(&wire, plan.limits.clone(), job.prices.take()));
        let meter = meter.transpose().store("open", &wire)?.map(Arc::new);
        let open = || OpenOptions::new().create(true).append(true).mode(0o600).open(&egress);
        let refusals = (plan.launch.network != Network::Open)
            .then(open)
            .transpose()
            .store("create", &egress)?;
        let refusals = refusals.map(|file| Arc::new(Journal::new(file, None)));
        if let Some(listener) = job.listener.take() {
            let journal = refusals.clone();
            let note = move |target: &str| {
                journal.iter().for_each(|it| it.deny(Operation::Network, target.as_ref()))
            };
            Server::new(plan, meter.clone(), Box::new(note))?.start(listener)?;
        }
        let follow = || {
            let home = home.subdir("".as_ref()).store("open", &plan.place.home)?;
            Following::start(record.logins.clone(), home, &job.session, state)
        };
        let logins = (!record.logins.is_empty()).then(follow).transpose()?;
        Ok(Self { meter, refusals, logins })
    }

    /// Leaves `record` with the logins as they now stand.
    pub fn stop(self, record: &mut RunRecord) -> Option<Arc<Meter>> {
        self.refusals.inspect(|journal| journal.settle());
        if let Some(logins) = self.logins.and_then(Following::stop) {
            record.logins = logins;
        }
        self.meter
    }
}
