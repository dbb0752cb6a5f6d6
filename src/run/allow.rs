//! `allow`, as it runs outside the run: it adds rules to the session, and learns from the
//! supervisor which of them hold at once.

use std::path::Path;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde::Serialize;

use super::doorbell::{self, Supervisor};
use super::record::RunRecord;
use super::recover;
use crate::contract::{Grant, Source};
use crate::error::Result;
use crate::plan::allowance::Allowance;
use crate::plan::asked::{Asked, Resolved, Standing};
use crate::plan::host::Host;
use crate::plan::options::Request;
use crate::plan::{self, Launch, Plan};
use crate::session::state::State;
use crate::session::{RunDir, Session, stored, waiting};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);
const RETRY: Duration = Duration::from_millis(5);

#[derive(Default, Serialize)]
pub struct Outcome {
    pub applied: Vec<Allowance>,
    pub at_next_run: Vec<Allowance>,
    /// What the run could do before.
    pub already_allowed: Vec<Allowance>,
    /// What every later run in the workspace gets too.
    pub saved: Vec<Allowance>,
    /// The run takes what it can of `at_next_run` when it is continued.
    pub suspended: bool,
}

/// A session's latest run, which may have ended.
pub struct Latest {
    pub session: Session,
    pub run: RunDir,
    pub record: RunRecord,
}

impl Latest {
    pub fn of(session: Session, state: &State) -> Result<Self> {
        session.check_compatible()?;
        let run = recover::look(&session, state)?;
        let record = stored::read(&run.record())?
            .ok_or_else(|| session.missing_from_run(&run, &run.record()))?;
        Ok(Self { session, run, record })
    }

    pub fn allow(&self, asked: Asked, saves: bool, host: &Host) -> Result<Outcome> {
        let record = &self.record;
        let (network, takes_pushes) = (record.network.mode, record.takes_pushes);
        let mut rules = Standing { terms: record.terms(), network, takes_pushes }
            .resolve(asked.clone(), host)?;
        // Planning can fail whatever the rules are, as when this terminal's PATH lacks the CLI.
        // The rules are then judged by the latest run alone.
        let mut with_rules = None;
        if let Ok(next) = self.next_run(&[], host) {
            // The config files may have changed since the latest run began.
            let standing = Standing { terms: next.terms(), network: next.network, takes_pushes };
            for rule in standing.resolve(asked, host)?.needed {
                rules.needless.retain(|other| *other != rule);
                if !rules.needed.contains(&rule) {
                    rules.needed.push(rule);
                }
            }
            with_rules = Some(self.next_run(&rules.needed, host)?);
        }

        let saved = if saves { save(&rules, &record.workspace, host)? } else { Vec::new() };
        let mut outcome = self.add(rules.needed)?;
        if outcome.applied.iter().any(|rule| matches!(rule, Allowance::Write(_))) {
            // A writable checkout brings its git directory, which may lie out of the broker's reach.
            let grants = with_rules.into_iter().flat_map(|next| next.contract.grants);
            for grant in grants.filter(|it| it.source == Source::Git && it.writes()) {
                if !record.contract.grant_for(&grant.path).is_some_and(Grant::writes) {
                    outcome.at_next_run.push(Allowance::Write(grant.path));
                }
            }
        }
        Ok(Outcome { already_allowed: rules.needless, saved, ..outcome })
    }

    /// What `resume` would plan with these rules. A push needs the credentials of the terminal that
    /// resumes, which this one may lack.
    fn next_run(&self, rules: &[Allowance], host: &Host) -> Result<Launch> {
        let mut options = self.session.record()?.options;
        for rule in rules.iter().filter(|rule| !matches!(rule, Allowance::Push(_))) {
            rule.add_to(&mut options.flag_rules, Source::Flag);
        }
        options.apply(Request::default(), host)?;
        options.layers = plan::config::read(&options, host)?;
        let RunRecord { native, place, .. } = &self.record;
        let harness = options.load_harness(host)?;
        Ok(plan::build(&options, harness.as_ref(), native.clone(), place.clone(), host)?.launch)
    }

    fn add(&self, rules: Vec<Allowance>) -> Result<Outcome> {
        let mut outcome = Outcome::default();
        if rules.is_empty() {
            return Ok(outcome);
        }
        let at = self.session.allow(&rules)?;
        let deadline = Instant::now() + ANSWER_TIMEOUT;
        loop {
            // The supervisor may end just after it has answered, so the record is read last.
            let supervisor = doorbell::ring(&self.run.doorbell());
            if let Some(applied) = self.applied_of(at)? {
                outcome.applied = applied;
                break;
            } else if supervisor != Supervisor::Listening || deadline <= Instant::now() {
                outcome.suspended = supervisor != Supervisor::Gone;
                break;
            }
            std::thread::sleep(RETRY);
        }
        outcome.at_next_run = rules;
        outcome.at_next_run.retain(|rule| !outcome.applied.contains(rule));
        Ok(outcome)
    }

    /// `None` until the supervisor has dealt with the rules of that time.
    fn applied_of(&self, at: Timestamp) -> Result<Option<Vec<Allowance>>> {
        let record: Option<RunRecord> = stored::read(&self.run.record())?;
        let mut allowed = record.map(|record| record.allowed).unwrap_or_default();
        allowed.retain(|it| it.at == at);
        if allowed.is_empty() {
            return Ok(None);
        }
        Ok(Some(allowed.into_iter().filter(|it| it.applied).map(|it| it.rule).collect()))
    }
}

/// For a workspace that has had no run. `plan` is what one would get.
pub fn save_only(asked: Asked, plan: &Plan, host: &Host) -> Result<Outcome> {
    let (launch, takes_pushes) = (&plan.launch, plan.credentials.takes_pushes());
    let standing = Standing { terms: launch.terms(), network: launch.network, takes_pushes };
    let saved = save(&standing.resolve(asked, host)?, &launch.workspace, host)?;
    Ok(Outcome { saved, ..Outcome::default() })
}

/// A later run may need a rule that this one does not.
fn save(rules: &Resolved, workspace: &Path, host: &Host) -> Result<Vec<Allowance>> {
    let all = [&rules.needed[..], &rules.needless].concat();
    for rule in &all {
        waiting::accept(&host.state_dir, workspace, &rule.to_saved())?;
    }
    Ok(all)
}
