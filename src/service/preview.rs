//! What a request or a bound contract would allow, worked out without a run.

use serde_json::Value;

use crate::contract::json::Document;
use crate::error::{Code, Result};
use crate::plan::Plan;
use crate::plan::host::Host;
use crate::plan::options::{Options, Request, parse_contract};
use crate::run::{Job, SessionChoice};

/// The plan of a run that asks for this and has no command of note, and its warnings.
pub fn plan_of(request: Request, host: &Host) -> Result<(Plan, Vec<String>)> {
    // The plan needs a command, and this one adds nothing to it.
    let mut options = Options::new(vec!["/bin/sh".into()], host);
    let mut warnings = options.apply(request, host)?;
    let plan = Job::plan(options, SessionChoice::New, host)?.plan;
    warnings.extend(plan.warnings.clone());
    Ok((plan, warnings))
}

pub fn plan_of_contract(contract: &str, host: &Host) -> Result<Plan> {
    let request = Request {
        contract_text: Some(contract.into()),
        contract_is_bound: true,
        ..Request::default()
    };
    plan_of(request, host).map(|(plan, _)| plan)
}

/// Parses a contract that was resolved when it was bound. An agent may have run since, so a path
/// that now leads elsewhere is refused.
pub fn parse_bound(text: &str, host: &Host) -> Result<Document> {
    let document = parse_contract(text.as_bytes(), "the bound contract", host)?;
    let (then, now) =
        (serde_json::from_str::<Value>(text).unwrap_or_default(), document.resolved());
    match ["execution_root", "allowed_prefixes", "read_roots"]
        .into_iter()
        .find(|key| then[key] != now[key])
    {
        Some(key) => Err(Code::InvalidWriteContract.error(
            format!("a path in the bound contract's {key} now goes through a link"),
            "Remove the link, or bind again.",
        )),
        None => Ok(document),
    }
}
