//! Batches: many runs from one file, some at a time. What has finished is remembered, so that
//! running the file again goes on where it stopped.

pub mod find;
mod fingerprint;
pub mod jobs;
mod named;
mod outcome;
mod records;

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use serde_json::Value;

use super::order::Order;
use super::runner::Ended;
use super::spec::Spec;
use super::worktree::Worktree;
use super::{Service, lock};
use crate::error::{Code, Context, Result};
use crate::gateway::meter::shared;
use crate::plan::budget::Shared;
use crate::receipt::{EndingKind, Receipt, Status};
use crate::run::recover;
use crate::session::state::digest;
use crate::session::stored;
use jobs::Job;
pub use outcome::Outcome;
use records::{Left, Record, Records, States};

/// What the user chose for the whole batch.
#[derive(Default)]
pub struct Choices {
    pub retry_failed: bool,
    pub fresh: bool,
    pub worktree_dir: Option<PathBuf>,
    pub budget: Option<Shared>,
}

/// What a job depended on before any had started.
struct Dependencies {
    fingerprint: String,
    inputs: States,
}

/// What is to be done with a job, in view of its record.
enum Standing {
    Stands(Box<Outcome>),
    /// The same job was interrupted, or is tried again.
    GoesOn,
    /// With the reason, if it had an earlier result.
    Starts(Option<String>),
}

pub struct Batch<'a> {
    service: &'a Service,
    records: Records,
    salt: Vec<u8>,
    file: PathBuf,
    /// The jobs file and the files that it names, which no job may change for a later one.
    pub protect: BTreeSet<PathBuf>,
    choices: Choices,
    /// By the job's id.
    dependencies: HashMap<String, Dependencies>,
    /// A shared lock on the records' directory, which keeps `gc` away.
    _in_use: File,
}

impl<'a> Batch<'a> {
    /// A batch is known by its file and the directory that it is run in.
    pub fn open(service: &'a Service, file: &Path, choices: Choices) -> Result<Self> {
        let Service { host, state, .. } = service;
        let real = file.canonicalize().ok().filter(|it| it.is_file());
        let dir = state.batches().join(digest(format!("{real:?} {:?}", host.cwd)));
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
        let mut protect: BTreeSet<_> = real.map(|_| host.cwd.join(file)).into_iter().collect();
        protect.extend(choices.budget.as_ref().and_then(|budget| budget.prices.clone()));
        let records = Records { dir };
        Ok(Self {
            service,
            salt: records.salt()?,
            records,
            file: file.to_owned(),
            protect,
            choices,
            dependencies: HashMap::new(),
            _in_use: in_use,
        })
    }

    /// Checks every job of the file, and notes which earlier results are lost. That comes before
    /// any job starts, since afterwards a job's changes could not be told from someone else's.
    pub fn check(&mut self, jobs: &[Job]) -> Result<()> {
        let mut unplanned = Vec::new();
        for job in jobs {
            match self.resolve(job) {
                Ok(spec) => unplanned
                    .extend(jobs::check(&spec, &self.service.host).err().map(|it| (job, it))),
                Err(error) => return Err(jobs::on_line(&self.file, job.line, error)),
            }
        }
        self.records.forget_all_but(jobs)?;
        for job in jobs {
            self.catch_up(job)?;
        }
        let left = self.records.left()?;
        for job in jobs {
            self.note_loss(job, &left)?;
        }
        // A job that will be skipped needs no key, for one.
        for (job, error) in unplanned {
            if !matches!(self.standing(job), Ok(Standing::Stands(_))) {
                return Err(jobs::on_line(&self.file, job.line, error));
            }
        }
        Ok(())
    }

    /// Notes what a job depends on, and returns it as it would run.
    fn resolve(&mut self, job: &Job) -> Result<Spec> {
        let host = &self.service.host;
        let order = Order { spec: job.spec.clone(), ..Order::default() };
        let (options, _) = Spec::parse(&order, host)?.options(host)?;
        let protected = options.rules().contract.protected.into_iter();
        self.protect.extend(protected.filter(|it| !it.source.is_explicit()).map(|rule| rule.path));
        let worktree = self.worktree(job)?;
        if let Some(worktree) = &worktree {
            worktree.base()?;
        }
        let inputs = records::states_of(self.named_files(job));
        let path = worktree.as_ref().map(|worktree| worktree.path.as_path());
        let fingerprint = fingerprint::of(job, options, path, &self.salt, host)?;
        self.dependencies.insert(job.id.clone(), Dependencies { fingerprint, inputs });
        Spec::parse(&Order { budget: self.choices.budget.clone(), ..order }, host)
    }

    /// The files that the job names and that are there now.
    fn named_files(&self, job: &Job) -> BTreeSet<PathBuf> {
        let host = &self.service.host;
        let order = Order { spec: job.spec.clone(), ..Order::default() };
        let files = Spec::parse(&order, host).and_then(|spec| {
            let (options, _) = spec.options(host)?;
            Ok(named::files(job, &options, &spec.stdin, host))
        });
        // A job whose options do not resolve cannot start either.
        files.unwrap_or_default()
    }

    fn worktree(&self, job: &Job) -> Result<Option<Worktree<'a>>> {
        if !job.worktree {
            return Ok(None);
        }
        let workspace = job.spec.get("workspace").and_then(Value::as_str).map(Path::new);
        Worktree::new(self.service, workspace, self.choices.worktree_dir.as_deref(), &job.id)
            .map(Some)
    }

    /// Names this job of this batch, as it is now, from this base.
    fn owner(&self, job: &Job, base: &str) -> String {
        digest(format!("{:?} {} {base}", self.records.dir, self.dependencies[&job.id].fingerprint))
    }

    fn receipt_of(&self, outcome: &Outcome) -> Option<Receipt> {
        let session = self.service.state.session(outcome.session.clone()?);
        let _ = recover::look(&session, &self.service.state);
        stored::read(&session.run(outcome.run?).receipt()).ok()?
    }

    /// A job may have ended without the batch hearing of it.
    fn catch_up(&self, job: &Job) -> Result<()> {
        let Some(mut record) = self.records.read(job)? else { return Ok(()) };
        if record.outcome.ending.is_some() || self.claim(job).is_err() {
            return Ok(());
        }
        let Some(receipt) = self.receipt_of(&record.outcome) else { return Ok(()) };
        // Unless all went well, stockade's own exit code may not have been the agent's.
        let is_whole = receipt.error.is_none()
            && receipt.figures.evidence.as_ref().is_none_or(|it| it.status == Status::Complete);
        let exit_code = (is_whole && receipt.ending.kind == EndingKind::Completed).then_some(0);
        self.finish(job, &mut record, &receipt, exit_code)
    }

    fn finish(
        &self,
        job: &Job,
        record: &mut Record,
        receipt: &Receipt,
        exit_code: Option<u8>,
    ) -> Result<()> {
        record.outcome.take(receipt, exit_code);
        if !record.has_worktree {
            record.outcome.report.git.clone_from(&receipt.git);
        }
        record.named_at_end = self.named_files(job).iter().map(|it| records::key(it)).collect();
        self.records.note_left(record, receipt)?;
        record.is_cut_short =
            receipt.ending.kind == EndingKind::Budget && self.spent_budget().is_some();
        self.records.write(job, record)
    }

    fn note_loss(&self, job: &Job, left: &Left) -> Result<()> {
        let Some(mut record) = self.records.read(job)? else { return Ok(()) };
        if record.lost.is_some() || record.outcome.ending.is_none() {
            return Ok(());
        }
        let inputs = &self.dependencies[&job.id].inputs;
        let has_output = record.outcome.stdout.as_ref().is_none_or(|it| Path::new(it).exists());
        record.lost = match self.receipt_of(&record.outcome) {
            None => Some("its session is gone".into()),
            Some(_) if !has_output => Some("its output is gone".into()),
            Some(receipt) => left.change(&record, &receipt, inputs),
        };
        if record.lost.is_some() { self.records.write(job, &record) } else { Ok(()) }
    }

    fn standing(&self, job: &Job) -> Result<Standing> {
        let Some(record) = self.records.read(job)? else { return Ok(Standing::Starts(None)) };
        let stale = |why: &str| Ok(Standing::Starts(Some(why.into())));
        let Dependencies { fingerprint, inputs } = &self.dependencies[&job.id];
        if self.choices.fresh {
            return Ok(Standing::Starts(None));
        } else if record.fingerprint != *fingerprint {
            return stale("its line or its rules have changed");
        } else if let Some(why) = &record.lost {
            return stale(why);
        } else if records::states_of(inputs.keys().map(Into::into)) != *inputs {
            return stale("another job has changed a file that it names");
        }
        let (worktree, git) =
            (self.worktree(job)?, record.outcome.report.git.clone().unwrap_or_default());
        let base = worktree.as_ref().map(Worktree::base).transpose()?;
        if base.is_some() && base != git.base {
            return stale("HEAD has moved");
        }
        let is_done =
            record.outcome.is_finished() && !record.is_cut_short && record.outcome.error.is_none();
        if !is_done || self.choices.retry_failed && !record.outcome.succeeded() {
            return Ok(Standing::GoesOn);
        }
        if let Some((worktree, base)) = worktree.zip(base)
            && !git.head.is_some_and(|head| worktree.holds(&self.owner(job, &base), &head))
        {
            return stale("its worktree or its branch is gone");
        }
        Ok(Standing::Stands(Box::new(record.outcome)))
    }

    /// How the batch's budget has been passed, if it has.
    pub fn spent_budget(&self) -> Option<String> {
        let budget = self.choices.budget.as_ref()?;
        match shared::change(budget, (0, 0.0), (0, 0.0)) {
            Ok(total) => shared::breach(budget, total).map(|(_, why)| why),
            Err(error) => Some(format!("the batch's total cannot be read: {error}")),
        }
    }

    /// Runs the jobs, `width` at a time, and returns their outcomes in the file's order.
    pub fn run(
        &self,
        jobs: &[Job],
        width: usize,
        on_end: &(dyn Fn(&mut Outcome) + Sync),
    ) -> Result<Vec<Outcome>> {
        if let Some(budget) = &self.choices.budget {
            self.count_earlier(jobs, budget)?;
        }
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
        Ok(outcomes)
    }

    /// The results that stand are part of the batch's total, and so of its budget.
    fn count_earlier(&self, jobs: &[Job], budget: &Shared) -> Result<()> {
        for job in jobs {
            if let Ok(Standing::Stands(earlier)) = self.standing(job) {
                let counts = earlier.usage.and_then(|usage| usage.counts()).unwrap_or_default();
                let spent = (counts.tokens.total(), earlier.cost_usd.unwrap_or(0.0));
                shared::change(budget, (0, 0.0), spent).store("write", &budget.file)?;
            }
        }
        Ok(())
    }

    fn claim(&self, job: &Job) -> Result<File> {
        let path = self.records.lock_file(job);
        let claim = File::create(&path).store("create", &path)?;
        claim.try_lock().map_err(|_| {
            Code::SessionBusy.error("another batch is running this job", "Wait for it.")
        })?;
        Ok(claim)
    }

    fn run_one(&self, job: &Job, outcome: &mut Outcome) -> Result<()> {
        let _claim = self.claim(job)?;
        let goes_on = match self.standing(job)? {
            Standing::Stands(earlier) => {
                *outcome = Outcome { line: job.line, skipped: true, stale: None, ..*earlier };
                return Ok(());
            }
            _ if self.spent_budget().is_some() => return Ok(()),
            Standing::GoesOn => true,
            Standing::Starts(why) => {
                outcome.stale = why;
                false
            }
        };
        let mut record = Record {
            outcome: outcome.clone(),
            fingerprint: self.dependencies[&job.id].fingerprint.clone(),
            has_worktree: job.worktree,
            ..Record::default()
        };
        let ran = self.carry_out(job, goes_on, &mut record);
        *outcome = record.outcome;
        ran
    }

    fn carry_out(&self, job: &Job, goes_on: bool, record: &mut Record) -> Result<()> {
        let mut order = Order { spec: job.spec.clone(), ..Order::default() };
        // An earlier job may have made one of the files.
        record.inputs = records::states_of(self.named_files(job));
        order.protect = self.protect.iter().cloned().collect();
        order.budget.clone_from(&self.choices.budget);
        let Some(worktree) = self.worktree(job)? else {
            return self.run_order(job, &order, None, record);
        };

        let base = worktree.base()?;
        let _held =
            worktree.open(&self.owner(job, &base), &base, goes_on, &mut record.outcome.report)?;
        order.spec.insert("workspace".into(), worktree.path.to_string_lossy().into());
        order.waits_before_receipt = true;
        self.run_order(job, &order, Some(&worktree), record)
    }

    fn run_order(
        &self,
        job: &Job,
        order: &Order,
        worktree: Option<&Worktree>,
        record: &mut Record,
    ) -> Result<()> {
        let close = |record: &mut Record| match worktree {
            Some(worktree) => worktree.close(&mut record.outcome.report),
            None => Ok(()),
        };
        // The receipt waits for the worktree to be closed, so that it names the branch's last commit.
        let (mut noted, mut closed) = (Ok(()), None);
        let shared = Mutex::new(&mut *record);
        let ended = self.service.runs.run_in_steps(
            order,
            |ticket| {
                let record = &mut **lock(&shared);
                (record.outcome.session, record.outcome.run) =
                    (Some(ticket.session), Some(ticket.run));
                record.outcome.stdout = Some(ticket.stdout.display().to_string());
                noted = self.records.write(job, record);
            },
            || {
                let record = &mut **lock(&shared);
                closed = Some(close(record).and_then(|()| self.records.write(job, record)));
            },
        );
        let (receipt, exit_code, failure) = match ended {
            Ok(Ended { exit_code, receipt }) => (
                Some(serde_json::from_value(receipt).step("read the receipt")?),
                Some(exit_code),
                None,
            ),
            // This waits until no process of the run is left.
            Err(error) => (self.receipt_of(&record.outcome), None, Some(error)),
        };
        let closed = closed.unwrap_or_else(|| close(record));
        record.outcome.error = failure.or(closed.err()).or(noted.err());
        if let Some(receipt) = receipt {
            self.finish(job, record, &receipt, exit_code)?;
        }
        record.outcome.error.clone().map_or(Ok(()), Err)
    }
}
