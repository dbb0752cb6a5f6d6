//! What the supervisor runs beside the agent: the meter, the gateway, the egress proxy, the
//! routes of credentials and the following of logins.

use std::sync::Arc;

use super::Job;
use super::logins::Following;
use super::record::RunRecord;
use crate::error::{Context, Result};
use crate::gateway::credentials::Records;
use crate::gateway::credentials::uses::Uses;
use crate::gateway::meter::Meter;
use crate::gateway::{OnRefusal, Permits, Server};
use stockade_keeper::record::denials::Denials;
use stockade_keeper::record::journal::Journal;

pub struct Services {
    pub meter: Option<Arc<Meter>>,
    pub permits: Permits,
    /// Of the proxy and the routes of credentials.
    pub refusals: Option<Arc<Denials>>,
    uses: Option<Arc<Uses>>,
    logins: Option<Following>,
}

impl Services {
    pub fn start(job: &mut Job) -> Result<Self> {
        let (plan, wire, egress) = (&job.plan, job.run.wire(), job.run.egress());
        let mut meter = None;
        if job.harness.is_some() {
            let opened =
                Meter::open(&wire, plan.limits.clone(), job.prices.take(), &plan.model.outline);
            meter = Some(Arc::new(opened.store("open", &wire)?));
        }
        let mut refusals = None;
        if plan.has_egress_proxy() || plan.model.vendor.is_some() || !plan.credentials.is_empty() {
            let journal = Journal::open(&egress).store("create", &egress)?;
            refusals = Some(Arc::new(Denials::new(Arc::new(journal))));
        }
        let permits = Permits::of(plan);
        let mut uses = None;
        if let Some(listener) = job.listener.take() {
            let refusals = refusals.clone();
            let on_refusal: OnRefusal = Arc::new(move |operation, target: &str| {
                if let Some(refusals) = &refusals {
                    refusals.add(operation, target.as_ref());
                }
            });
            if !plan.credentials.is_empty() {
                uses = Some(Arc::new(Uses::new(job.run.credentials(), on_refusal.clone())));
            }
            let records =
                uses.clone().map(|uses| Records { uses, scratch: job.session.dir.clone() });
            Server::new(plan, &job.logins, meter.clone(), records, &permits, on_refusal)?
                .start(listener)?;
        }
        let logins = Following::start(&job.logins)?;
        Ok(Self { meter, permits, refusals, uses, logins })
    }

    pub fn stop(self, record: &mut RunRecord) -> Option<Arc<Meter>> {
        if let Some(Err(error)) = self.uses.map(|uses| uses.close()) {
            record.warnings.push(error.message);
        }
        if let Some(refusals) = self.refusals {
            refusals.write_final_counts();
        }
        if let Some(logins) = self.logins {
            logins.stop(&mut record.warnings);
        }
        self.meter
    }
}
