//! Brings in what the CLI's settings refer to: hooks' scripts, servers' programs, imports, plugins.
//!
//! First each such file is listed as a need, and granted if that is safe. Once the contract is
//! whole, each need is checked against it. A guard that could not run refuses the launch.

mod mentions;
mod needs;
pub mod private;
mod reading;
mod urls;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use self::needs::{Need, Needs, Weight};
use self::urls::GuardUrl;
use super::carry::{Carried, How};
use super::environment::Env;
use super::model::Model;
use super::not_carried::{NotCarried, Omissions};
use super::pins::{Given, profile_file};
use super::policy::Rules;
use super::resolved::Launch;
use super::sources::Sources;
use super::trust::Trust;
use crate::contract::Contract;
use crate::contract::path::covers;
use crate::error::{Code, Error, Result};
use crate::harness::Harness;
use crate::harness::invocation::{Invocation, Mode};

/// What is known of a run before its grants are derived.
pub struct Run<'a> {
    pub command: &'a [OsString],
    pub rules: &'a Rules,
    pub trust: &'a Trust<'a>,
    pub carried: &'a [Carried],
    pub env: &'a Env,
    pub private_home: &'a Path,
}

#[derive(Default)]
pub struct Referred {
    pub reads: BTreeSet<PathBuf>,
    needs: Vec<Need>,
    /// Relative to HOME: where the CLI looks for an import, whether or not there is one.
    imports: Vec<PathBuf>,
    guard_urls: Vec<GuardUrl>,
    has_json_contract: bool,
}

pub fn find(harness: Option<&Harness>, run: &Run, model: &mut Model) -> Result<Referred> {
    let Some(harness) = harness else { return Ok(Referred::default()) };
    let mut call = Invocation::new(harness, run.command);
    if let Some(args) = run.rules.args.get(&harness.name) {
        call.args.push(&harness.syntax, args);
    }
    if call.mode() == Mode::Utility {
        return Ok(Referred::default());
    }
    let (host, workspace) = (run.trust.host, run.trust.workspace);
    let given = Given::read(&call, host.base(workspace))?;
    let sources = Sources::new(&call, workspace, run.env, &given, profile_file(&call), run.carried);

    let mut needs = Needs::new(harness, run, model);
    let guard_urls = reading::read(&call, run, &sources, &mut needs)?;
    let Needs { reads, all, imports, .. } = needs;
    for (field, table) in reading::rekeyed(harness, host, &sources, run.private_home) {
        model.keys.edit(field, table);
    }
    Ok(Referred {
        reads,
        needs: all,
        imports,
        guard_urls,
        has_json_contract: run.rules.has_json_contract(),
    })
}

impl Referred {
    /// Links into the private HOME what the run can read, and accounts for the rest. `contract`
    /// must be whole.
    pub fn complete(
        &self,
        contract: &mut Contract,
        confined: bool,
        carried: &mut Vec<Carried>,
        omissions: &mut Omissions,
    ) -> Result<()> {
        for need in &self.needs {
            let hides_part =
                contract.hidden.iter().any(|it| covers(&need.real, &it.path) && !it.path.is_file());
            if need.is_listed && !hides_part && !contract.listable.contains(&need.real) {
                contract.listable.push(need.real.clone());
            }
            let holder = need.link.as_ref().and_then(|link| {
                carried.iter().find(|file| file.how != How::Login && covers(&file.path, link))
            });
            if holder.is_some_and(|file| file.how == How::Copy) {
                continue;
            }
            let is_there = holder.is_some();
            if confined && let Some((why, remedy)) = self.obstacle(need, contract) {
                let what = need.real.display();
                if need.weight == Weight::Guard {
                    let what = format!("needs {what}, which stays outside: {why}");
                    return Err(cannot_guard(&need.named_by, &what, &remedy));
                }
                let why = format!("{} names it, and {why}", need.named_by);
                omissions.announce(NotCarried::new(what, why, remedy));
            } else if let Some(link) = &need.link
                && !is_there
            {
                // A link in place of a directory would push out what else is carried into it.
                if carried.iter().any(|file| covers(link, &file.path) && !file.is_referred) {
                    continue;
                }
                carried.retain(|file| !covers(link, &file.path));
                carried.push(Carried::referred(link.clone(), need.link_target.clone()));
            }
        }
        Ok(())
    }

    pub fn check_network(&self, launch: &Launch) -> Result<()> {
        self.guard_urls.iter().try_for_each(|guard| guard.check(launch))
    }

    /// Why the run cannot read what is needed, and the remedy.
    fn obstacle(&self, need: &Need, contract: &Contract) -> Option<(String, String)> {
        if let Some(rule) = contract.hiding_of(&need.real) {
            return Some(("it is hidden".into(), format!("Do not hide {}.", rule.path.display())));
        }
        if contract.grant_for(&need.real).is_some() || contract.listable.contains(&need.real) {
            return None;
        }
        let path = need.real.display();
        let remedy = if need.withheld == Some(needs::CROWDED) {
            "Move the script and its modules to a directory of their own.".into()
        } else if self.has_json_contract {
            format!("To let the agent read it, add {path} to the contract's `read_roots`.")
        } else {
            format!("To let the agent read it, add `-r {path}`.")
        };
        Some((need.withheld.unwrap_or("no grant covers it").into(), remedy))
    }

    /// What a run on a shielded login must not replace, relative to HOME. The CLI itself reads
    /// some of these, and would follow a link from there to its token.
    pub fn frozen(&self, carried: &[Carried]) -> Vec<PathBuf> {
        let links = carried.iter().filter(|file| file.is_referred).map(|file| &file.path);
        links.chain(&self.imports).cloned().collect()
    }
}

fn cannot_guard(named_by: &str, what: &str, remedy: &str) -> Error {
    Code::GuardUnavailable.error(
        format!("the guard hook of {named_by} {what}"),
        format!("Without its guard, the CLI would let every tool call pass. {remedy}"),
    )
}
