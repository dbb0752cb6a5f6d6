//! Adds a bundle's session to those here. It is unpacked and verified out of sight, and then
//! renamed into place.

use std::fs::{self, File};
use std::io::{BufReader, Read};

use serde::Serialize;

use super::invalid;
use super::manifest::{self, Manifest, in_run};
use super::verify::{self, Checked, Demand, Report, Unpacked};
use crate::error::{Code, Context, Result};
use crate::receipt::seal::RECEIPT;
use crate::receipt::seal::report::Status;
use crate::session::id::SessionId;
use crate::session::state::State;
use crate::session::{RunDir, Session, stored};

/// The session that is here may have what no bundle does: a HOME, and what `undo` needs.
const KEEP_BOTH: &str = "To have both, import it with STOCKADE_HOME set to another directory.";

#[derive(Serialize)]
pub struct Imported {
    pub session: SessionId,
    pub runs: u32,
    pub runs_added: u32,
    /// `intact`, or `unsealed` for runs that this stockade has no means to check.
    pub status: Status,
    pub checked: Checked,
}

pub fn import(input: impl Read, state: &State, limit: u64, demand: &Demand) -> Result<Imported> {
    let parent = state.incoming();
    stored::make_dirs(&parent)?;
    // Imports take turns, so whatever is found here was left by one that was killed.
    let turn =
        File::open(&parent).and_then(|dir| dir.lock().map(|()| dir)).store("lock", &parent)?;
    for left in fs::read_dir(&parent).store("list", &parent)?.flatten() {
        crate::files::dir::remove_tree(&left.path()).store("remove", &left.path())?;
    }
    let unpacked = Unpacked::read(input, &parent, limit)?;
    let mut report = verify::session(&unpacked.session, demand)?;
    accept(&report, "it", "`stockade verify` on it lists all that differs.")?;
    let (new, here) = (&unpacked.session, state.session(report.session.clone()));
    // A crash of the host must not leave a session whose files are empty.
    nix::unistd::syncfs(&turn).store("sync", &parent)?;
    let runs = report.runs.len() as u32;
    let runs_added = if here.dir.symlink_metadata().is_ok() {
        // The runs that are here stay, so it is they that the report must be true of.
        if here.is_imported() {
            let kept = verify::session(&here, demand)?;
            accept(&kept, "the copy that was imported before", KEEP_BOTH)?;
            report.status = report.status.max(kept.status);
            report.checked = report.checked.max(kept.checked);
        }
        extend(&here, new)?
    } else {
        stored::make_dirs(here.dir.parent().unwrap_or(&here.dir))?;
        fs::rename(&new.dir, &here.dir).store("create", &here.dir).map(|()| runs)?
    };
    Ok(Imported {
        session: here.id,
        runs,
        runs_added,
        status: report.status,
        checked: report.checked,
    })
}

fn accept(report: &Report, subject: &str, remedy: &str) -> Result<()> {
    let refused = report.runs.iter().filter(|run| run.status > Status::Unsealed);
    let Some(run) = refused.max_by_key(|run| run.status) else { return Ok(()) };
    let problems: Vec<_> = run.problems.iter().take(3).map(|it| it.message.as_str()).collect();
    let what = format!("{subject} does not verify: in run {}, {}", run.run, problems.join("; "));
    Err(Code::InvalidBundle.error(what, remedy))
}

/// Adds the runs that `here` lacks, earliest first, so that it is a whole session at every step.
fn extend(here: &Session, new: &Session) -> Result<u32> {
    if !here.is_imported() || !here.exists() {
        return Err(Code::InvalidBundle
            .error(format!("{} is a session of this machine's", here.id), KEEP_BOTH));
    }
    let _lock = here.wait_for_lock()?;
    let (known, offered) = (here.runs(), new.runs());
    for (known, offered) in known.iter().zip(&offered) {
        if receipt_digest(known)? != receipt_digest(offered)? {
            let what = format!("its run {} is not the one that {} has here", known.number, here.id);
            return Err(Code::InvalidBundle.error(what, KEEP_BOTH));
        }
    }
    let later = offered.get(known.len()..).unwrap_or_default();
    for run in later {
        let place = here.run(run.number).path;
        fs::rename(&run.path, &place).store("create", &place)?;
        here.count_run(run.number)?;
    }
    Ok(later.len() as u32)
}

/// That of the original, which is the same in a redacted bundle and in one that is not.
fn receipt_digest(run: &RunDir) -> Result<String> {
    let path = run.path.join(manifest::NAME);
    let mut list = Manifest::read(BufReader::new(File::open(&path).store("open", &path)?))?;
    let entry = list.entries.remove(&in_run(run.number, RECEIPT));
    entry.and_then(|it| it.original_sha256).ok_or_else(|| invalid("a receipt has no digest"))
}
