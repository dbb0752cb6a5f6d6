//! `batch`: a file of jobs, with a progress bar and a closing table.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use indicatif::{ProgressBar, ProgressStyle};
use nix::sys::signal::{SigSet, Signal, raise};
use serde_json::json;
use stockade_keeper::sys::signals::is_ignored;

use super::{output, summary};
use crate::error::{Context, Result};
use crate::plan::host::Host;
use crate::receipt::usage;
use crate::service::Service;
use crate::service::batch::{self, Outcome, jobs};
use crate::service::output_file::OutputFile;
use crate::service::runner::Runs;
use crate::session::stored::VERSION;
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
    /// Sign every job's receipt with this SSH key
    #[arg(long, value_name = "FILE")]
    sign_key: Option<String>,
    /// Write the JSON summary to FILE
    #[arg(long, value_name = "FILE")]
    summary: Option<PathBuf>,
    /// Print the JSON summary in place of the table
    #[arg(long)]
    json: bool,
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

impl Batch {
    pub fn execute(self, host: &Host) -> Result<u8> {
        let mut jobs = jobs::read(&self.file, self.worktrees)?;
        if let Some(key) = &self.sign_key {
            for job in &mut jobs {
                job.spec.insert("sign_key".into(), json!(key));
            }
        }
        let service = Service::new(host)?;
        let mut batch = batch::Batch::open(&service, &self.file, output::warning)?;
        (batch.retry_failed, batch.worktree_dir) = (self.retry_failed, self.worktree_dir);
        batch.check(&jobs)?;
        if let Some((index, count)) = self.shard {
            jobs = (1..)
                .zip(jobs)
                .filter(|(place, _)| place % count == index % count)
                .map(|(_, job)| job)
                .collect();
        }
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
            bar.inc(1);
            let why = outcome
                .error
                .as_ref()
                .map(|error| format!(": {}", error.message))
                .unwrap_or_default();
            let line = format!(
                "stockade: [{}/{}] {} {}{why}",
                bar.position(),
                jobs.len(),
                outcome.id,
                state(outcome)
            );
            bar.suspend(|| output::note([line]));
        });
        bar.finish_and_clear();

        let count = |holds: fn(&Outcome) -> bool| outcomes.iter().filter(|it| holds(it)).count();
        let (succeeded, not_started) =
            (count(Outcome::succeeded), count(|it| it.session.is_none() && it.error.is_none()));
        let (failed, skipped) = (outcomes.len() - succeeded - not_started, count(|it| it.skipped));
        let (usage, cost_usd) = usage::total(outcomes.iter().map(|it| (it.usage, it.cost_usd)));
        let summary = json!({
            "version": VERSION, "total": outcomes.len(), "succeeded": succeeded, "failed": failed, "not_started": not_started,
            "skipped": skipped, "usage": usage, "cost_usd": cost_usd, "jobs": outcomes,
        });
        if let Some(file) = file {
            file.write(&format!("{summary:#}\n"))?;
        }
        if self.json {
            output::json(&summary)?;
        } else {
            let heading =
                ["JOB", "ENDING", "EXIT", "TOKENS", "COST", "SESSION"].map(String::from).to_vec();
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
    ];
    cells.into_iter().map(|cell| cell.unwrap_or("-".into())).collect()
}
