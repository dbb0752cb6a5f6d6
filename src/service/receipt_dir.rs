//! `--receipt-dir`: a file for each run's receipt, in a directory that no run can write.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use serde_json::json;

use super::output_file::{self, OutputFile, real_location, write_refusal};
use crate::error::{Code, Context, Error, Result};
use crate::plan::guarded::Guarded;
use crate::plan::host::Host;
use crate::run::Job;
use crate::run::sealing::Sealed;
use crate::session::guarded;
use crate::{random, text};

const FLAG: &str = "--receipt-dir";

/// The place of one run's receipt.
pub struct ReceiptSlot {
    receipt: OutputFile,
    signature: Option<OutputFile>,
    _running: Running,
}

/// Tells whoever looks for a receipt that one is to come. It is locked until the receipt is there,
/// and stays behind unlocked if stockade is killed.
struct Running {
    path: PathBuf,
    _lock: File,
}

impl Drop for Running {
    fn drop(&mut self) {
        // One that stays has its receipt beside it.
        let _ = fs::remove_file(&self.path);
    }
}

/// Makes the directory, and returns its real location.
fn prepare(dir: &Path, workspace: &Path, host: &Host) -> Result<PathBuf> {
    let real = real_location(FLAG, dir, workspace, host)?;
    fs::create_dir_all(&real).map_err(|error| {
        let what = format!("{FLAG}: cannot create {}: {error}", real.display());
        Code::InvalidArguments.error(what, "Name a directory that you can write.")
    })?;
    Ok(real)
}

/// As [`prepare`], and has every later run protect it.
pub fn reserve(dir: &Path, workspace: &Path, host: &Host) -> Result<PathBuf> {
    let real = prepare(dir, workspace, host)?;
    guarded::note(Guarded::directory(dir), host)?;
    Ok(real)
}

impl ReceiptSlot {
    pub fn claim(job: &Job, host: &Host) -> Result<Option<Self>> {
        let Some(named) = &job.plan.receipt_dir else { return Ok(None) };
        let workspace = &job.plan.launch.workspace;
        let dir = reserve(named, workspace, host)?;

        let (session, run) = (&job.plan.place.session, job.run_number());
        let file = dir.join(format!("{session}.{run}.json"));
        let receipt = OutputFile::claim(FLAG, &file, workspace, host)?;
        let signature = if job.signs() { receipt.claim_signature(workspace, host)? } else { None };

        let path = dir.join(format!(".{session}.{run}.running"));
        let native = job.plan.native.expected();
        let content = json!({"session": session, "run": run, "native_session_id": native});
        let lock = OutputFile::claim(FLAG, &path, workspace, host)?.write(&content.to_string())?;
        lock.lock().store("lock", &path)?;
        Ok(Some(Self { receipt, signature, _running: Running { path, _lock: lock } }))
    }

    pub fn hand_over(self, sealed: &Sealed) -> Result<()> {
        output_file::hand_over(sealed.clone(), Some(self.receipt), self.signature)
    }
}

/// Leaves the error of a launch that was refused, which has no session to be named after.
pub fn refuse(error: Error, dir: Option<&Path>, workspace: &Path, host: &Host) -> Error {
    let claim = |dir| {
        let unique = text::hex(&random::bytes::<8>().ok()?);
        let file = prepare(dir, workspace, host).ok()?.join(format!("refused-{unique}.json"));
        OutputFile::claim(FLAG, &file, workspace, host).ok()
    };
    write_refusal(error, dir.and_then(claim))
}
