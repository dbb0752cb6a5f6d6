//! Sessions: a private HOME, the options it was started with, and a numbered series of runs.
//! Each is a directory of plain files, locked with `flock` while a run is live.

pub mod allowed;
pub mod binding;
mod canonical;
pub mod compatibility;
pub mod context;
pub mod continuity;
pub mod copy;
mod frozen;
mod git_settings;
pub mod guarded;
pub mod handover;
pub mod home;
pub mod id;
pub mod login;
pub mod outside;
mod refresh;
mod runs;
pub mod state;
pub mod stored;
pub mod tmp_names;
pub mod token;
mod tool_files;
pub mod waiting;

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::error::{Code, Context, Result};
use crate::files::dir::remove_tree;
use crate::plan::options::Options;
use id::SessionId;

#[derive(Clone, Debug)]
pub struct Session {
    pub id: SessionId,
    pub dir: PathBuf,
}

/// The content of `session.json`.
#[derive(Serialize, Deserialize)]
pub struct Record {
    pub session: SessionId,
    pub created_at: Timestamp,
    pub options: Options,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub forked_from: Option<Parent>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Parent {
    pub session: SessionId,
    /// The native session that the fork goes on with.
    pub native_session_id: Option<String>,
}

/// The right to change a session, held until it is dropped or the process dies.
pub struct Lock {
    _dir: File,
}

#[derive(Clone, Debug)]
pub struct RunDir {
    pub number: u32,
    pub path: PathBuf,
}

impl Session {
    pub fn home(&self) -> PathBuf {
        self.dir.join("home")
    }

    /// Where `undo` keeps what it overwrote.
    pub fn undone(&self) -> PathBuf {
        self.dir.join("undone")
    }

    /// Second copies of some of the runs' files.
    pub fn spares(&self) -> PathBuf {
        self.dir.join("spare")
    }

    /// Where the second copy of a run's file is, if it has one.
    pub fn spare_of(&self, run: &RunDir, file: &Path) -> PathBuf {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        self.spares().join(format!("{}.{name}", run.number))
    }

    fn record_path(&self) -> PathBuf {
        self.dir.join("session.json")
    }

    fn context_path(&self) -> PathBuf {
        self.dir.join("context.json")
    }

    /// Waits for the right to change the context or the binding, which a live run does not hold.
    fn take_turn(&self) -> Result<File> {
        let path = self.dir.join("lock");
        let file = File::options().create(true).append(true).mode(0o600).open(&path);
        file.and_then(|file| file.lock().map(|()| file)).store("lock", &path)
    }

    /// A session exists once its record does, which is written after its first run's.
    pub fn exists(&self) -> bool {
        self.record_path().exists()
    }

    fn removal_mark(&self) -> PathBuf {
        self.dir.join("removed.json")
    }

    /// It exists, or it did and has only lost its record. Any other directory is half made or
    /// half removed.
    pub fn is_stored(&self) -> bool {
        // A first run is put on record before its session is, and starts only after.
        let has_started = |run: &RunDir| run.receipt().exists() || run.started().exists();
        self.exists() || (!self.removal_mark().exists() && self.runs().iter().any(has_started))
    }

    pub fn import_mark(&self) -> PathBuf {
        self.dir.join("imported.json")
    }

    /// It came from a bundle, so its paths and options are a stranger's and must never be acted on.
    pub fn is_imported(&self) -> bool {
        // The manifest shows it too, in case the mark is lost.
        let marks = [self.import_mark(), self.run(1).manifest()];
        marks.iter().any(|mark| mark.symlink_metadata().is_ok())
    }

    pub fn record(&self) -> Result<Record> {
        let path = self.record_path();
        match stored::read::<Record>(&path)? {
            Some(mut record) => self.add_allowed_to(&mut record.options).map(|()| record),
            None if self.is_stored() => Err(Code::StoreFailure.error(
                format!("{} is gone", path.display()),
                "Restore it, or start a new run. `show`, `diff` and `undo` still work.",
            )),
            None => Err(state::not_found(self.id.as_str())),
        }
    }

    pub fn save(&self, record: &Record) -> Result<()> {
        stored::write(&self.record_path(), record)
    }

    /// Makes a session that has no run yet exist, for good.
    pub fn establish(&self, record: &Record) -> Result<()> {
        stored::write_synced(&self.record_path(), record)?;
        let parent = self.dir.parent().unwrap_or(&self.dir);
        File::open(parent).and_then(|dir| dir.sync_all()).store("sync", parent)
    }

    pub fn try_lock(&self) -> Result<Option<Lock>> {
        let dir = File::open(&self.dir).store("open", &self.dir)?;
        match dir.try_lock() {
            Ok(()) => Ok(Some(Lock { _dir: dir })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error).store("lock", &self.dir),
        }
    }

    pub fn lock(&self) -> Result<Lock> {
        self.try_lock()?.ok_or_else(|| {
            let remedy = format!("Wait for it, or end it with `stockade stop {}`.", self.id);
            Code::SessionBusy.error(format!("{} has a run in progress", self.id), remedy)
        })
    }

    /// Blocks until whoever holds the lock lets go.
    pub fn wait_for_lock(&self) -> Result<Lock> {
        let dir = File::open(&self.dir).store("open", &self.dir)?;
        dir.lock().store("lock", &self.dir)?;
        Ok(Lock { _dir: dir })
    }

    pub fn remove(&self, _lock: &Lock) -> Result<()> {
        // The record goes first, so that an interrupted removal leaves no half of a session. Its
        // new name tells the rest from a session that has lost its record, until no run is left.
        let _ = fs::rename(self.record_path(), self.removal_mark());
        remove_tree(&self.runs_dir()).store("remove", &self.runs_dir())?;
        remove_tree(&self.dir).store("remove", &self.dir)
    }
}

impl RunDir {
    fn file(&self, name: impl AsRef<Path>) -> PathBuf {
        self.path.join(name)
    }

    pub fn record(&self) -> PathBuf {
        self.file("run.json")
    }

    pub fn receipt(&self) -> PathBuf {
        self.file("receipt.json")
    }

    pub fn events(&self) -> PathBuf {
        self.file("events.jsonl")
    }

    pub fn evidence(&self) -> PathBuf {
        self.file("evidence")
    }

    /// What the stores that change in place held before the run. It is there until the receipt is.
    pub fn stores_before(&self) -> PathBuf {
        self.file("stores-before")
    }

    /// An imported run's part of its bundle's list of files.
    pub fn manifest(&self) -> PathBuf {
        self.file("manifest.jsonl")
    }

    pub fn cli_settings(&self) -> PathBuf {
        self.file("cli-settings.json")
    }

    /// The fingerprints of the secrets that this run and those before it had.
    pub fn secrets(&self) -> PathBuf {
        self.file("secrets.json")
    }

    /// What the keeper writes down, for whoever makes the receipt.
    pub fn journal(&self) -> PathBuf {
        self.file("journal.jsonl")
    }

    /// A file that is there from the agent's start to the receipt. It is empty, unless the
    /// supervisor saw the run end and could not store that.
    pub fn started(&self) -> PathBuf {
        self.file("started")
    }

    /// What the gateway saw of each model request.
    pub fn wire(&self) -> PathBuf {
        self.file("wire.jsonl")
    }

    /// The checked writes, and why some were refused. The receipt has the same.
    pub fn checked(&self) -> PathBuf {
        self.file("checked.jsonl")
    }

    /// While the run lasts, what it was given of the workspace's earlier sessions.
    pub fn given(&self) -> PathBuf {
        self.file("given.json")
    }

    /// While the run lasts, the settings that the CLI was not allowed to save.
    pub fn drafts(&self) -> PathBuf {
        self.file("drafts.jsonl")
    }

    /// What the user's credentials were used for. The receipt has the same.
    pub fn credentials(&self) -> PathBuf {
        self.file("credentials.json")
    }

    /// What the egress proxy and the routes of credentials refused, in the form of the journal.
    pub fn egress(&self) -> PathBuf {
        self.file("egress.jsonl")
    }

    /// A FIFO on which the supervisor hears that `stockade allow` has added to the session.
    pub fn doorbell(&self) -> PathBuf {
        self.file("doorbell")
    }

    /// A FIFO that the keeper and the supervisor hold for as long as they live. A byte on it ends the run.
    pub fn keeper(&self) -> PathBuf {
        self.file("keeper")
    }
}
