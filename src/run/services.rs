//! What the supervisor runs beside the agent: the meter, the gateway, the egress proxy and the
//! following of logins.

use std::sync::Arc;

use super::Job;
use super::logins::Following;
use super::record::RunRecord;
use crate::error::{Context, Result};
use crate::gateway::Server;
use crate::gateway::meter::Meter;
use stockade_keeper::record::denials::Denials;
use stockade_keeper::record::entry::Operation;
use stockade_keeper::record::journal::Journal;

pub struct Services {
    pub meter: Option<Arc<Meter>>,
    refusals: Option<Arc<Denials>>,
    logins: Option<Following>,
}

impl Services {
    pub fn start(job: &mut Job) -> Result<Self> {
        let (plan, wire, egress) = (&job.plan, job.run.wire(), job.run.egress());
        let mut meter = None;
        if job.harness.is_some() {
            let opened = Meter::open(&wire, plan.limits.clone(), job.prices.take());
            meter = Some(Arc::new(opened.store("open", &wire)?));
        }
        let mut refusals = None;
        if plan.has_egress_proxy() {
            let journal = Journal::open(&egress).store("create", &egress)?;
            refusals = Some(Arc::new(Denials::new(Arc::new(journal))));
        }
        if let Some(listener) = job.listener.take() {
            let refusals = refusals.clone();
            let note_refusal = move |target: &str| {
                if let Some(refusals) = &refusals {
                    refusals.add(Operation::Network, target.as_ref());
                }
            };
            Server::new(plan, &job.logins, meter.clone(), Box::new(note_refusal))?
                .start(listener)?;
        }
        let logins = Following::start(&job.logins)?;
        Ok(Self { meter, refusals, logins })
    }

    pub fn stop(self, record: &mut RunRecord) -> Option<Arc<Meter>> {
        if let Some(refusals) = self.refusals {
            refusals.write_final_counts();
        }
        if let Some(logins) = self.logins {
            logins.stop(&mut record.warnings);
        }
        self.meter
    }
}
