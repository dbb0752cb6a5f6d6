//! The contract of a live run that is allowed to write more. Landlock's rules cannot change, so it
//! gains only what the broker alone refuses.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::allowance::Allowance;
use super::{Launch, grants};
use crate::contract::path::covers;
use crate::contract::{Access, Contract, Grant, GrantKind};

/// `planned` is the contract of a run that would start now with `rule`. What becomes writable may
/// need protections that nothing needed before, so all of its protections are taken over.
/// `None` if the rule has to wait for the next run.
pub fn widened(live: &Launch, planned: &Contract, rule: &Allowance) -> Option<Contract> {
    let old = &live.contract;
    let is_in_reach = |grant: &Grant| {
        live.widenable().is_some_and(|dir| covers(dir, &grant.path))
            || old.grant_for(&grant.path).is_some_and(|it| it.permit().is_brokered())
    };
    let mut contract = old.clone();
    match rule {
        Allowance::Write(path) => {
            let is_it = |it: &&Grant| it.path == *path && it.access == Access::Write;
            let grant = planned.grants.iter().find(is_it).filter(|it| is_in_reach(it))?;
            contract.grants.push(Grant { kind: GrantKind::Files, ..grant.clone() });
        }
        Allowance::Unprotect(path) if planned.checks.lifted.contains(path) => {
            super::protections::lift(&mut contract, &planned.checks.lifted);
        }
        _ => return None,
    }

    // A path that git may write under one contract and not under the other stays out of its reach.
    let absolute: BTreeSet<_> = unchecked(&contract).chain(unchecked(planned)).cloned().collect();
    add(&mut contract.protected, &planned.protected);
    let (checks, more) = (&mut contract.checks, &planned.checks);
    add(&mut checks.paths, &more.paths);
    add(&mut checks.kept, &more.kept);
    add(&mut checks.held, &more.held);
    checks.paths.retain(|path| !absolute.contains(path));

    grants::classify(&mut contract, &live.workspace);
    // The seccomp filter is fixed too.
    (contract.traps_reads <= old.traps_reads).then_some(contract)
}

fn unchecked(contract: &Contract) -> impl Iterator<Item = &PathBuf> {
    let paths = contract.protected.iter().map(|rule| &rule.path);
    paths.filter(|path| !contract.checks.paths.contains(path))
}

fn add<T: Clone + PartialEq>(known: &mut Vec<T>, more: &[T]) {
    for item in more {
        if !known.contains(item) {
            known.push(item.clone());
        }
    }
}
