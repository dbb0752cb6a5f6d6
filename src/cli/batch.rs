//! `batch`: a file of jobs, with a progress bar and a closing table.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use indicatif::{ProgressBar, ProgressStyle};
use nix::sys::signal::{SigSet, Signal, raise};
use serde_json::json;
use stockade_keeper::sys::signals::is_ignored;
use tempfile::{NamedTempFile, TempPath};

use super::save::{save, written};
use super::{output, summary};
use crate::bundle;
use crate::error::{Code, Context, Result};
use crate::plan::budget::{Limits, Shared};
use crate::plan::host::Host;
use crate::receipt::usage;
use crate::service::Service;
use crate::service::batch::jobs::{self, Job};
use crate::service::batch::{self, Choices, Outcome};
use crate::service::output_file::OutputFile;
use crate::service::runner::Runs;
use crate::service::worktree::Kept;
use crate::session::state::State;
use crate::session::stored::{self, VERSION};
use crate::text::name_of;

#[derive(clap::Args)]
pub struct Batch {
    /// JSON Lines, a job on each
    file: PathBuf,
    /// How many jobs run at once
    #[arg(short, long, value_name = "N", default_value = "1")]
    jobs: NonZeroUsize,
    /// Run only this share of the jobs, counting from 0 or from 1
    #[arg(long, value_name = "I/N", value_parser = shard)]
    shard: Option<(usize, usize)>,
    /// Give each job a git worktree and a branch, unless it says otherwise
    #[arg(long)]
    worktrees: bool,
    /// Where worktrees go [default: REPOSITORY.worktrees]
    #[arg(long, value_name = "DIR")]
    worktree_dir: Option<PathBuf>,
    /// Run again the jobs that finished without success
    #[arg(long)]
    retry_failed: bool,
    /// Run again the jobs that have finished, each from a clean worktree
    #[arg(long)]
    fresh: bool,
    /// Run only the job with this id; repeatable
    #[arg(long, value_name = "ID")]
    only: Vec<String>,
    /// End the jobs once they have used this many tokens together
    #[arg(long, value_name = "N")]
    max_tokens: Option<u64>,
    /// End the jobs once they have spent this many US dollars together
    #[arg(long, value_name = "USD")]
    max_cost: Option<f64>,
    /// Prices per token in LiteLLM's JSON form, for the jobs that name none
    #[arg(long, value_name = "FILE")]
    prices: Option<PathBuf>,
    /// Write each job's bundle to DIR/ID.tar.zst as that job ends
    #[arg(long, value_name = "DIR")]
    bundle_dir: Option<PathBuf>,
    /// Sign every job's receipt with this SSH key
    #[arg(long, value_name = "FILE")]
    sign_key: Option<String>,
    /// Write the JSON summary to FILE
    #[arg(long, value_name = "FILE")]
    summary: Option<PathBuf>,
    /// Print the JSON summary in place of the table
    #[arg(long)]
    json: bool,
    /// Leave secrets in the JSON summary
    #[arg(long)]
    unredacted: bool,
}

/// Shard N is shard 0, so that either way of counting covers each job once.
fn shard(text: &str) -> Result<(usize, usize), &'static str> {
    let numbers =
        text.split_once('/').and_then(|(index, count)| index.parse().ok().zip(count.parse().ok()));
    numbers
        .filter(|&(index, count)| count > 0 && index <= count)
        .ok_or("expected I/N, with I from 0 to N")
}

fn state(outcome: &Outcome) -> String {
    let ending = outcome.ending.as_ref().map(|ending| name_of(&ending.kind));
    let state = ending
        .or(outcome.error.as_ref().map(|error| error.code.to_string()))
        .unwrap_or("not started".into());
    if outcome.skipped { format!("{state} (earlier)") } else { state }
}

/// The jobs are no part of the terminal, so Ctrl-Z reaches them only through this process.
fn pause_on_suspend(runs: Runs) -> Result<()> {
    if is_ignored(Signal::SIGTSTP) {
        return Ok(());
    }
    let suspend = SigSet::from(Signal::SIGTSTP);
    let follow = move || {
        while suspend.wait().is_ok() {
            // The signal stops this process as soon as it is unblocked, until `fg` or `bg`.
            runs.pause_during(|| {
                let _ = raise(Signal::SIGTSTP);
                let _ = suspend.thread_unblock().and(suspend.thread_block());
            });
        }
    };
    std::thread::Builder::new().spawn(follow).step("start a thread").map(drop)
}

/// A job that was skipped gets its bundle too, so that the directory holds the whole batch.
fn write_bundle(outcome: &mut Outcome, dir: &Path, state: &State) {
    let Some(session) = outcome.session.clone().map(|id| state.session(id)) else { return };
    let path = dir.join(format!("{}.tar.zst", outcome.id));
    match save(&path, true, |out| bundle::write(&session, true, out)) {
        Ok(()) => outcome.bundle = Some(path.display().to_string()),
        Err(error) => _ = outcome.error.get_or_insert(error),
    }
}

/// What is said of a job as it ends.
fn progress(outcome: &Outcome, place: u64, total: usize) -> Vec<String> {
    let id = &outcome.id;
    let why = outcome.error.as_ref().map(|error| format!(": {}", error.message));
    let mut lines = vec![format!(
        "stockade: [{place}/{total}] {id} {}{}",
        state(outcome),
        why.unwrap_or_default()
    )];
    if outcome.skipped {
        return lines;
    }
    lines.extend(outcome.stale.iter().map(|why| format!("stockade: {id} ran again, since {why}")));
    for Kept { what, branch, path } in &outcome.report.kept {
        let places: Vec<_> = [branch, path].into_iter().flatten().map(String::as_str).collect();
        lines.push(format!("stockade: {id}: {what} is kept in {}", places.join(" and ")));
    }
    lines.extend(outcome.report.warnings.iter().map(|it| format!("stockade: warning: {id}: {it}")));
    lines
}

impl Batch {
    /// The budget, with the file of its total, which goes when that is dropped.
    fn budget(&self, host: &Host) -> Result<Option<(Shared, TempPath)>> {
        let (max_tokens, max_cost_usd) = (self.max_tokens, self.max_cost);
        let limits = Limits { max_tokens, max_cost_usd, ..Limits::default() };
        if let Some((key, wanted)) = limits.fault() {
            let what = format!("--{} has a value that cannot be used", key.replace('_', "-"));
            return Err(Code::InvalidArguments.error(what, format!("Give {wanted}.")));
        } else if !limits.any() && self.prices.is_none() {
            return Ok(None);
        }
        let prices = self.prices.as_ref().map(|file| host.base(&host.cwd).grant(file, "--prices"));
        let prices = prices.transpose()?;
        stored::make_dirs(&host.state_dir)?;
        let total = NamedTempFile::new_in(&host.state_dir).store("write in", &host.state_dir)?;
        let file = total.path().to_owned();
        Ok(Some((Shared { file, max_tokens, max_cost_usd, prices }, total.into_temp_path())))
    }

    /// The jobs that `--shard` and `--only` leave.
    fn choose(&self, jobs: Vec<Job>) -> Result<Vec<Job>> {
        if let Some(id) = self.only.iter().find(|id| jobs.iter().all(|job| job.id != **id)) {
            let what = format!("--only: {} has no job `{id}`", self.file.display());
            return Err(Code::InvalidArguments.error(what, "Give the `id` of one of its lines."));
        }
        let (index, count) = self.shard.unwrap_or((0, 1));
        let share = (1..).zip(jobs).filter(|(place, _)| place % count == index % count);
        let is_named = |job: &Job| self.only.is_empty() || self.only.contains(&job.id);
        Ok(share.map(|(_, job)| job).filter(is_named).collect())
    }

    fn make_bundle_dir(&self, host: &Host) -> Result<Option<PathBuf>> {
        let Some(dir) = &self.bundle_dir else { return Ok(None) };
        let dir = host.base(&host.cwd).grant(dir, "--bundle-dir")?;
        written(std::fs::create_dir_all(&dir).and_then(|()| tempfile::tempfile_in(&dir)), &dir)?;
        Ok(Some(dir))
    }

    pub fn execute(self, host: &Host) -> Result<u8> {
        let mut jobs = jobs::read(&self.file, self.worktrees)?;
        if let Some(key) = &self.sign_key {
            for job in &mut jobs {
                job.spec.insert("sign_key".into(), json!(key));
            }
        }
        let service = Service::new(host)?;
        let (budget, _total) = self.budget(host)?.unzip();
        let (retry_failed, fresh) = (self.retry_failed, self.fresh);
        let choices =
            Choices { retry_failed, fresh, worktree_dir: self.worktree_dir.clone(), budget };
        let mut batch = batch::Batch::open(&service, &self.file, choices)?;
        batch.check(&jobs)?;
        let jobs = self.choose(jobs)?;
        let bundle_dir = self.make_bundle_dir(host)?;
        batch.protect.extend(bundle_dir.clone());
        let file = self
            .summary
            .as_ref()
            .map(|path| OutputFile::claim("--summary", path, &host.cwd, host))
            .transpose()?;
        let signal = Arc::new(OnceLock::new());
        let (runs, received) = (service.runs.clone(), Arc::clone(&signal));
        // Before any thread exists, so that every thread has it blocked.
        SigSet::from(Signal::SIGTSTP).thread_block().step("block signals")?;
        super::on_signal(move |signal| {
            received.get_or_init(|| signal);
            runs.stop_all();
        })?;
        pause_on_suspend(service.runs.clone())?;

        let style = ProgressStyle::with_template("{bar:30} {pos}/{len} jobs, {elapsed}")
            .unwrap_or(ProgressStyle::default_bar());
        let bar = ProgressBar::new(jobs.len() as u64).with_style(style);
        bar.enable_steady_tick(std::time::Duration::from_secs(1));
        let outcomes = batch.run(&jobs, self.jobs.get(), &|outcome| {
            if let Some(dir) = &bundle_dir {
                write_bundle(outcome, dir, &service.state);
            }
            bar.inc(1);
            let lines = progress(outcome, bar.position(), jobs.len());
            bar.suspend(|| output::note(lines));
        })?;
        bar.finish_and_clear();
        let over_budget = batch.spent_budget();
        output::note(over_budget.iter().map(|why| format!("stockade: {why}")));

        let count = |holds: fn(&Outcome) -> bool| outcomes.iter().filter(|it| holds(it)).count();
        let (succeeded, not_started) = (count(Outcome::succeeded), count(|it| !it.is_started()));
        let (failed, skipped) = (outcomes.len() - succeeded - not_started, count(|it| it.skipped));
        let (usage, cost_usd) = usage::total(outcomes.iter().map(|it| (it.usage, it.cost_usd)));
        let mut summary = json!({
            "version": VERSION, "total": outcomes.len(), "succeeded": succeeded, "failed": failed, "not_started": not_started,
            "skipped": skipped, "usage": usage, "cost_usd": cost_usd, "over_budget": over_budget.is_some(), "jobs": outcomes,
        });
        if !self.unredacted {
            crate::service::history::redact_jobs(&mut summary, &service.state);
        }
        if let Some(file) = file {
            file.write(&format!("{summary:#}\n"))?;
        }
        if self.json {
            output::json(&summary)?;
        } else {
            let heading = ["JOB", "ENDING", "EXIT", "TOKENS", "COST", "SESSION", "HEAD"]
                .map(String::from)
                .to_vec();
            output::table(
                &[heading].into_iter().chain(outcomes.iter().map(cells)).collect::<Vec<_>>(),
            )?;
            output::lines([format!(
                "{succeeded} succeeded, {failed} failed, {not_started} not started; {skipped} of them ran earlier"
            )])?;
        }
        Ok(signal.get().map_or(u8::from(succeeded < outcomes.len()), |signal| 128 + *signal as u8))
    }
}

fn cells(outcome: &Outcome) -> Vec<String> {
    let cells = [
        Some(outcome.id.clone()),
        Some(state(outcome)),
        outcome.exit_code.map(|code| code.to_string()),
        outcome.usage.as_ref().map(summary::total),
        outcome.cost_usd.map(|usd| format!("${usd:.4}")),
        outcome.session.as_ref().map(ToString::to_string),
        outcome.report.git.as_ref().and_then(|git| Some(git.head.as_ref()?.get(..12)?.into())),
    ];
    cells.into_iter().map(|cell| cell.unwrap_or("-".into())).collect()
}
