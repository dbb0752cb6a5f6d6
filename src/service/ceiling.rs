//! A contract that no run of an MCP session may exceed, whatever its options say.

mod network;

use std::ffi::OsString;

use serde_json::{Map, Value};

use super::preview::{parse_bound, plan_of_contract};
use crate::contract::json::Document;
use crate::contract::path::{covers, resolve};
use crate::contract::{Contract, Grant};
use crate::error::{Code, Error, Result};
use crate::harness::invocation::Invocation;
use crate::harness::settings::Style;
use crate::plan::environment;
use crate::plan::host::Host;
use crate::plan::options::Options;
use crate::run::Job;

/// The keys through which a run could reach past a contract.
const BEYOND: [&str; 16] = [
    "allow_credentials",
    "allow_push",
    "allow_sockets",
    "args",
    "enforcement",
    "events",
    "no_config",
    "prices",
    "receipt",
    "receipt_dir",
    "share_transcripts",
    "sign_key",
    "stderr",
    "stdout",
    "unprotect",
    "user",
];

pub struct Ceiling {
    document: Document,
    /// What a run under this very contract gets, the defaults included.
    planned: Contract,
}

fn refuse_if(exceeds: bool, what: impl std::fmt::Display) -> Result<(), Error> {
    let error = || {
        Code::InvalidWriteContract.error(
            format!("{what} would exceed the contract that this MCP session is bound to"),
            "Leave it out.",
        )
    };
    if exceeds { Err(error()) } else { Ok(()) }
}

impl Ceiling {
    pub fn new(text: &str, fields: &Map<String, Value>, host: &Host) -> Result<Self> {
        for (key, value) in fields {
            let names_file = ["harness", "policy"].contains(&&**key)
                && value.as_str().is_some_and(|it| it.contains(['/', '.']));
            let is_file = names_file || key == "contract" && value.is_string();
            refuse_if(is_file || BEYOND.contains(&&**key), format_args!("`{key}`"))?;
        }
        let document = parse_bound(text, host)?;
        let mut planned = plan_of_contract(text, host)?.launch.contract;
        // A run has the same root, and so finds these itself. Given to it, they would shut git out.
        planned.protected.retain(|rule| !planned.checks.paths.contains(&rule.path));
        Ok(Self { document, planned })
    }

    /// Git's grants and what a launch trusts follow from the root, so that stays as it is.
    pub fn hold(&self, options: &mut Options, host: &Host) -> Result<()> {
        let (rules, Document { root, contract, environments, .. }) =
            (options.rules(), &self.document);
        refuse_if(
            options.workspace != *root,
            format_args!("the root {}", options.workspace.display()),
        )?;
        for grant in &rules.contract.grants {
            let is_wider =
                contract.grant_for(&grant.path).is_none_or(|limit| limit.access < grant.access);
            refuse_if(is_wider, format_args!("the grant on {}", grant.path.display()))?;
        }
        refuse_if(
            !rules.unprotect.is_empty()
                || !rules.contract.sockets.is_empty()
                || !rules.allow_push.is_empty()
                || !rules.allow_credentials.is_empty(),
            "that policy",
        )?;
        refuse_if(
            !options.environments.iter().all(|it| environments.contains(it)),
            "a Python environment",
        )?;
        let widens = |rule: &OsString| {
            environment::split(rule)
                .is_some_and(|(name, value)| value.is_some() && environment::grants_reads(name))
        };
        refuse_if(rules.env.iter().any(widens), "a variable whose paths become readable")?;
        if let Some(harness) =
            options.load_harness(host)?.filter(|it| it.settings.style == Style::Json)
        {
            let given =
                Invocation::new(&harness, &options.command).args.take(&harness.settings.flags);
            let files = given
                .iter()
                .filter_map(|it| it.text())
                .filter(|it| !it.trim_start().starts_with('{'));
            let is_readable = |file: &str| {
                resolve(&host.base(root).absolute(file.as_ref()))
                    .is_ok_and(|it| contract.grant_for(&it.real).is_some())
            };
            refuse_if(!files.into_iter().all(is_readable), "that settings file")?;
        }
        // A launch's warnings tell whether git's history has the same content as a hidden file.
        for rule in &options.flag_rules.contract.hidden {
            let is_outside = self.planned.grant_for(&rule.path).is_none();
            refuse_if(is_outside, format_args!("hiding {}", rule.path.display()))?;
        }
        options.flag_rules.contract.protected.extend(self.planned.protected.iter().cloned());
        Ok(())
    }

    pub fn check(&self, job: &Job, options: &Options, host: &Host) -> Result<()> {
        network::check(&job.plan, options, host)?;
        refuse_if(job.plan.model.has_helper_in_arguments(), "a key helper in the arguments")?;
        // What lies around a program earns it reads, and only the root is distrusted by every run.
        let (launch, Document { root, contract, .. }) = (&job.plan.launch, &self.document);
        let found = resolve(&launch.program)
            .map(|it| [it.links, vec![it.real]].concat())
            .unwrap_or_default();
        let is_planted = |path: &std::path::PathBuf| {
            !covers(root, path) && contract.grant_for(path).is_some_and(Grant::writes)
        };
        refuse_if(found.iter().any(is_planted), "a program that another run could write")
    }
}
