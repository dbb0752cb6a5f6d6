//! Keeps the user's real login files from a run whose grants cover them. That holds for every
//! built-in CLI's files, whichever CLI runs and whether or not it uses its login.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::base::DEFAULTS;
use super::carry::{self, Carried, How};
use super::enforcement::Mode;
use super::host::Host;
use super::trust::Trust;
use crate::contract::path::resolve;
use crate::contract::{Contract, Grant, Protection, Source};
use crate::error::{Code, Error, Result};
use crate::harness::Harness;

/// The login files of the built-in harnesses and of this one, relative to a HOME.
pub fn in_home(harness: Option<&Harness>) -> impl Iterator<Item = &Path> {
    let built_in = DEFAULTS.harness_logins.iter().filter_map(|file| file.strip_prefix("~/"));
    let own = harness.into_iter().flat_map(|harness| &harness.carry.login);
    built_in.chain(own.map(String::as_str)).map(Path::new)
}

/// Where the user's own would be, whether or not they exist.
pub fn real_files(harness: Option<&Harness>, host: &Host) -> BTreeSet<PathBuf> {
    let mut files: BTreeSet<_> = in_home(harness).map(|file| host.home.join(file)).collect();
    for moved in DEFAULTS.harness_logins.iter().filter_map(|file| file.strip_prefix('$')) {
        if let Some((variable, inner)) = moved.split_once('/')
            && let Some(dir) = host.var(variable)
        {
            files.insert(host.cwd.join(dir).join(inner));
        }
    }
    if let Some(harness) = harness {
        let own = harness.carry.login.iter();
        files.extend(own.map(|file| carry::original(harness, host, file.as_ref())));
    }
    files
}

/// Refuses a run that could change a login, and hides those that it could read.
/// The grants and the protections must be whole.
pub fn guard(
    contract: &mut Contract,
    harness: Option<&Harness>,
    carried: &[Carried],
    trust: &Trust,
    mode: Mode,
) -> Result<()> {
    let mut missing = Vec::new();
    for file in real_files(harness, trust.host) {
        // The CLI cannot read a file whose path does not resolve either.
        let Ok(resolved) = resolve(&file) else { continue };
        let real = resolved.real.clone();
        let exists = real.exists();
        // An earlier run in this workspace could have written a login that this run is to use.
        let is_used = carried.iter().any(|it| it.how == How::Login && it.from == real);
        let is_writable = |path: &PathBuf| {
            let is_granted = contract.grant_for(path).is_some_and(Grant::writes);
            let is_guarded = contract.protection_of(path).or(contract.hiding_of(path)).is_some();
            (is_granted || is_used && trust.is_writable(path)) && !is_guarded
        };
        let writable: Vec<_> = resolved.locations().into_iter().filter(is_writable).collect();
        if exists && !writable.is_empty() {
            return Err(refusal(&file, "an agent could change it"));
        }
        missing.extend(writable);

        if mode == Mode::None || contract.hiding_of(&real).is_some() {
            continue;
        }
        let Some(grant) = contract.grant_for(&real) else { continue };
        if exists && grant.path == real {
            return Err(refusal(&file, "a grant names it"));
        } else if exists && mode != Mode::Full {
            return Err(refusal(&file, "only `full` enforcement can keep it out of a grant"));
        }
        // Hiding slows every read, so a log-in during the run is expected only for a CLI in use.
        if mode == Mode::Full && real.parent().is_some_and(Path::exists) {
            contract.hidden.push(by_default(real));
        }
    }
    // A login that a run made would be the user's afterwards.
    contract.protected.extend(missing.into_iter().map(by_default));
    Ok(())
}

fn by_default(path: PathBuf) -> Protection {
    Protection { path, source: Source::Default }
}

fn refusal(file: &Path, why: &str) -> Error {
    let file = file.display();
    Code::InvalidWriteContract.error(
        format!("{file} holds your login, and {why}"),
        format!("Grant less, or add `--hide {file}` under `full` enforcement."),
    )
}
