//! Batches: many runs from one file, some at a time. What has finished is remembered, so that
//! running the file again goes on where it stopped.

pub mod jobs;
mod worktree;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use serde::{Deserialize, Serialize};

use super::order::Order;
use super::runner::Ended;
use super::{Service, lock};
use crate::error::{Code, Context, Error, Result};
use crate::receipt::usage::Usage;
use crate::receipt::{Ending, EndingKind, Receipt, Status};
use crate::run::recover;
use crate::session::id::SessionId;
use crate::session::stored;
use jobs::Job;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Outcome {
    pub id: String,
    pub line: usize,
    /// It had finished in an earlier run of the batch.
    pub skipped: bool,
    pub session: Option<SessionId>,
    pub run: Option<u32>,
    pub workspace: Option<String>,
    pub stdout: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub exit_code: Option<u8>,
    pub ending: Option<Ending>,
    /// The agent's final answer.
    pub result: Option<String>,
    pub usage: Option<Usage>,
    pub cost_usd: Option<f64>,
    /// Why stockade refused the job, or failed it.
    pub error: Option<Error>,
}

impl Outcome {
    pub fn succeeded(&self) -> bool {
        self.exit_code == Some(0)
            && self.error.is_none()
            && self
                .ending
                .as_ref()
                .is_some_and(|it| matches!(it.kind, EndingKind::Completed | EndingKind::Unknown))
    }

    fn is_finished(&self) -> bool {
        self.ending
            .as_ref()
            .is_some_and(|it| !matches!(it.kind, EndingKind::Interrupted | EndingKind::Killed))
    }

    fn take(&mut self, receipt: Receipt, exit_code: Option<u8>) {
        (self.exit_code, self.ending, self.labels) =
            (exit_code, Some(receipt.ending), receipt.labels);
        self.result = receipt.result;
        (self.usage, self.cost_usd) = (receipt.figures.usage, receipt.figures.cost_usd);
        self.workspace = Some(receipt.workspace.display().to_string());
    }
}

pub struct Batch<'a> {
    service: &'a Service,
    /// Holds each job's outcome, under its key.
    dir: PathBuf,
    file: PathBuf,
    /// The jobs file and the files that it names, which no job may change for a later one.
    protect: BTreeSet<PathBuf>,
    pub retry_failed: bool,
    pub worktree_dir: Option<PathBuf>,
    /// Git cannot add two worktrees at once.
    git: Mutex<()>,
    warn: fn(&str),
    /// A shared lock on `dir`, which keeps `gc` away.
    _in_use: File,
}

impl<'a> Batch<'a> {
    /// A batch is known by its file and the directory that it is run in.
    pub fn open(service: &'a Service, file: &Path, warn: fn(&str)) -> Result<Self> {
        let Service { host, state, .. } = service;
        let real = file.canonicalize().ok().filter(|it| it.is_file());
        let dir =
            state.batches().join(crate::session::state::digest(format!("{real:?} {:?}", host.cwd)));
        let in_use = loop {
            stored::make_dirs(&dir)?;
            let held = File::open(&dir).and_then(|held| held.lock_shared().map(|()| held));
            // `gc` may have removed it meanwhile.
            if dir.exists() {
                break held.store("lock", &dir)?;
            }
        };
        // Running a batch again is a use of its record, even if every job is skipped.
        let _ = in_use.set_modified(std::time::SystemTime::now());
        let (file, protect) =
            (file.to_owned(), real.map(|_| host.cwd.join(file)).into_iter().collect());
        Ok(Self {
            service,
            dir,
            file,
            protect,
            retry_failed: false,
            worktree_dir: None,
            git: Mutex::default(),
            warn,
            _in_use: in_use,
        })
    }

    /// Checks every job but those that are done with, whose workspace may be gone by now.
    pub fn check(&mut self, jobs: &[Job]) -> Result<()> {
        for job in jobs {
            match jobs::check(job, &self.service.host) {
                Ok(files) => self.protect.extend(files),
                Err(_) if self.finished(job)?.is_some() => {}
                Err(error) => return Err(jobs::on_line(&self.file, job.line, error)),
            }
        }
        Ok(())
    }

    fn record(&self, job: &Job) -> PathBuf {
        self.dir.join(format!("{}.json", job.key))
    }

    /// The job's earlier outcome, if that stands.
    fn finished(&self, job: &Job) -> Result<Option<Outcome>> {
        let Some(mut earlier) = stored::read::<Outcome>(&self.record(job))? else {
            return Ok(None);
        };
        self.catch_up(&mut earlier);
        let stands = earlier.is_finished() && (earlier.succeeded() || !self.retry_failed);
        Ok(stands.then_some(earlier))
    }

    /// Runs the jobs, `width` at a time, and returns their outcomes in the file's order.
    pub fn run(
        &self,
        jobs: &[Job],
        width: usize,
        on_end: &(dyn Fn(&Outcome) + Sync),
    ) -> Vec<Outcome> {
        let blank =
            |job: &Job| Outcome { id: job.id.clone(), line: job.line, ..Outcome::default() };
        let mut outcomes: Vec<_> = jobs.iter().map(blank).collect();
        let queue = Mutex::new(jobs.iter().zip(&mut outcomes));
        let next = || if self.service.runs.is_stopping() { None } else { lock(&queue).next() };
        std::thread::scope(|scope| {
            for _ in 0..width.min(jobs.len()) {
                scope.spawn(|| {
                    while let Some((job, outcome)) = next() {
                        outcome.error = self.run_one(job, outcome).err();
                        on_end(outcome);
                    }
                });
            }
        });
        outcomes
    }

    fn run_one(&self, job: &Job, outcome: &mut Outcome) -> Result<()> {
        let (path, claim) = (self.record(job), self.record(job).with_extension("lock"));
        let claim = File::create(&claim).store("create", &claim)?;
        claim.try_lock().map_err(|_| {
            Code::SessionBusy.error("another batch is running this job", "Wait for it.")
        })?;
        if let Some(earlier) = self.finished(job)? {
            *outcome = Outcome { line: job.line, skipped: true, ..earlier };
            return Ok(());
        }
        let mut spec = job.spec.clone();
        if job.worktree {
            spec.insert("workspace".into(), self.worktree(job)?.into());
        }
        let mut noted = Ok(());
        let order =
            Order { spec, protect: self.protect.iter().cloned().collect(), ..Order::default() };
        let ended = self.service.runs.run(&order, |ticket| {
            (outcome.session, outcome.run) = (Some(ticket.session), Some(ticket.run));
            outcome.stdout = Some(ticket.stdout.display().to_string());
            noted = stored::write(&path, outcome);
        });
        let Ended { exit_code, receipt } = ended.inspect_err(|_| self.catch_up(outcome))?;
        outcome.take(serde_json::from_value(receipt).step("read the receipt")?, Some(exit_code));
        noted.and(stored::write(&path, outcome))
    }

    /// A job may have ended without the batch hearing of it.
    fn catch_up(&self, outcome: &mut Outcome) {
        if outcome.ending.is_some() {
            return;
        }
        let (Some(id), Some(run)) = (outcome.session.clone(), outcome.run) else { return };
        let session = self.service.state.session(id);
        let _ = recover::look(&session, &self.service.state);
        if let Ok(Some(receipt)) = stored::read::<Receipt>(&session.run(run).receipt()) {
            // Unless all went well, stockade's own exit code may not have been the agent's.
            let is_whole = receipt.error.is_none()
                && receipt.figures.evidence.as_ref().is_none_or(|it| it.status == Status::Complete);
            let exit_code = (is_whole && receipt.ending.kind == EndingKind::Completed).then_some(0);
            outcome.take(receipt, exit_code);
        }
    }
}
