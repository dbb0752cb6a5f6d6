//! Notes a run's secrets before its agent starts, so that whatever shows the run can hide them.

use std::ffi::OsString;

use super::Job;
use crate::error::Result;
use crate::plan::host::Host;
use crate::plan::{environment, secrets};
use crate::redact::Redactor;
use crate::redact::given::Given;
use crate::redact::known::Known;
use crate::redact::stored::Stored;
use crate::session::Session;
use crate::session::state::State;

/// Stores the fingerprints of the run's secrets, with those of the runs whose transcript it
/// continues. Returns the redactor for the files that the caller named.
pub fn note(job: &Job, mut sources: Vec<Session>, state: &State, host: &Host) -> Result<Redactor> {
    let Job { session, run, .. } = job;
    let mut earlier = Stored::of(session);
    let mut known = earlier.known.clone();
    // Only a fork, or a session that the service made, exists before its first run.
    if run.number == 1
        && session.exists()
        && let Some(parent) = session.record()?.forked_from
    {
        sources.push(state.session(parent.session));
    }
    sources.extend(job.import.as_ref().and_then(|earlier| earlier.holder.clone()));
    for source in sources.iter().map(Stored::of) {
        earlier.is_partial |= source.is_partial;
        known.extend(source.known);
    }
    add_held(job, &mut known)?;
    add_given(job, host, &mut known)?;
    earlier.save_next(run, &known)?;
    crate::diagnostics::hide(known.clone());
    Ok(if job.unredacted {
        Redactor::none()
    } else if earlier.is_partial {
        Redactor::withholding()
    } else {
        Redactor::knowing(known)
    })
}

/// What the supervisor holds for the agent.
fn add_held(job: &Job, known: &mut Known) -> Result<()> {
    let model = &job.plan.model;
    for key in model.keys.keys.iter().chain(&model.found_keys().keys) {
        known.add(key.value.0.as_bytes())?;
    }
    for token in job.logins.iter().flat_map(|login| login.secrets()) {
        known.add(token.as_bytes())?;
    }
    for secret in job.plan.credentials.secrets() {
        known.add(secret.as_bytes())?;
    }
    Ok(())
}

/// A variable that the agent does not get counts too: its value may be in a file.
fn add_given(job: &Job, host: &Host, known: &mut Known) -> Result<()> {
    let (plan, rules) = (&job.plan, job.options.rules());
    let mut given = Given::new(known, &rules.not_secret);
    // The run's own tokens die with it, and would cost every run a file of fingerprints.
    let is_own_token = |name: &str, value: &OsString| {
        let mut tokens = plan.model.keys.keys.iter().map(|key| key.token.0.as_str());
        name == "STOCKADE_TOKEN" || tokens.any(|token| value == token)
    };
    let passed = plan.launch.env.iter().filter(|(name, value)| !is_own_token(name, value));
    given.environment(host.env.iter().chain(passed))?;
    for (name, value) in environment::asked_for(&rules.env, host) {
        if value != job.session.id.as_str() {
            given.passed(&name, &value)?;
        }
    }
    for (name, value) in rules.secret.iter().flat_map(|it| secrets::values_of(it, &rules.env, host))
    {
        given.declared(&name, &value)?;
    }
    given.arguments(&job.options.command)?;
    rules.args.values().try_for_each(|arguments| given.arguments(arguments))
}
