//! An unfinished rebase or cherry-pick holds commands, which the user's `--continue` would run
//! unconfined. They work while the run lasts, and are taken out when it ends.

use std::io;
use std::path::Path;

use super::files::{self, Kind};
use crate::changes::journal;
use crate::contract::Contract;
use crate::plan::git::rebase::{DIRECTORIES, disarmed, may_hold_commands};

/// Returns a warning for each file that had to be changed, or could not be.
pub fn disarm(journal: &Path, contract: &Contract) -> io::Result<Vec<String>> {
    let mut warnings = Vec::new();
    journal::each_touched_in(journal, &DIRECTORIES, |path| {
        if contract.checks.lifts(path) {
            return;
        }
        match disarm_file(path) {
            Ok(None) => {}
            Ok(Some(done)) => warnings.push(format!(
                "{} {done}, since `--continue` would have run a command outside the sandbox",
                path.display()
            )),
            Err(error) => warnings.push(format!(
                "cannot check {}: {error}. Read it before you continue that rebase",
                path.display()
            )),
        }
    })?;
    Ok(warnings)
}

fn disarm_file(path: &Path) -> io::Result<Option<&'static str>> {
    if !may_hold_commands(path) || files::kind(path)? != Some(Kind::File) {
        return Ok(None);
    }
    let Ok(content) = files::read(path) else {
        return files::remove(path).map(|()| Some("could not be read and was removed"));
    };
    match disarmed(path, &content) {
        None => files::remove(path).map(|()| Some("was removed")),
        Some(disarmed) if disarmed == content => Ok(None),
        Some(disarmed) => {
            files::replace(path, &disarmed)?;
            Ok(Some("had its `exec` lines made into comments"))
        }
    }
}
