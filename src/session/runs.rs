//! Which runs a session has had. A run's number is its own for good: a file or a directory that
//! is gone makes that run damaged, and never makes another run take its place.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{RunDir, Session, stored};
use crate::error::{Code, Error, Result};
use crate::files::dir::{self, Dir};

/// The content of `runs.json`. It lies outside the runs' directories, so that it outlives them.
#[derive(Serialize, Deserialize)]
struct Counter {
    latest: u32,
}

fn numbers_in(runs: &Path) -> BTreeSet<u32> {
    dir::entries(runs).filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

impl Session {
    pub(super) fn runs_dir(&self) -> PathBuf {
        self.dir.join("runs")
    }

    fn counter_path(&self) -> PathBuf {
        self.dir.join("runs.json")
    }

    /// 0 if the counter is missing or damaged, which leaves only the directories to go by.
    fn counted_runs(&self) -> u32 {
        match stored::read_history::<Counter>(&self.counter_path()) {
            Ok(Some(counter)) => counter.latest,
            Ok(None) | Err(_) => 0,
        }
    }

    /// Puts on record that the run with this number has started.
    pub fn count_run(&self, number: u32) -> Result<()> {
        stored::write(&self.counter_path(), &Counter { latest: number })
    }

    /// The run with this number, whether or not there is one.
    pub fn run(&self, number: u32) -> RunDir {
        RunDir { number, path: self.runs_dir().join(number.to_string()) }
    }

    /// The numbers of the runs that have a directory, and that of the latest.
    fn run_numbers(&self) -> BTreeSet<u32> {
        let counted = self.counted_runs();
        let mut numbers = numbers_in(&self.runs_dir());
        while let Some(&last) = numbers.last()
            && last > counted
            && !self.run(last).has_begun()
        {
            numbers.pop_last();
        }
        if counted > 0 {
            numbers.insert(counted);
        }
        numbers
    }

    /// The runs that were started, oldest first, the damaged ones included. Of several in a row
    /// that are gone it has only the first, and the latest, so that a wild number costs nothing.
    pub fn runs(&self) -> Vec<RunDir> {
        let mut runs = Vec::new();
        let mut expected = 1;
        for number in self.run_numbers() {
            if number > expected {
                runs.push(self.run(expected));
            }
            runs.push(self.run(number));
            expected = number.saturating_add(1);
        }
        runs
    }

    /// The run that was started last, even if nothing is left of it.
    pub fn latest_run(&self) -> Option<RunDir> {
        self.run_numbers().last().map(|&number| self.run(number))
    }

    /// Where the next run goes. Whatever is there already is left from a launch that never began.
    pub fn next_run(&self) -> Result<RunDir> {
        let latest = self.latest_run().map_or(0, |run| run.number);
        match latest.checked_add(1) {
            Some(number) => Ok(self.run(number)),
            None => Err(Code::LimitExceeded
                .error(format!("{} has no run number left", self.id), "Start a new session.")),
        }
    }

    /// Whether nothing more will be added to a run, which its receipt shows unless that is gone.
    pub fn has_ended(&self, run: &RunDir) -> bool {
        if run.receipt().exists() {
            return true;
        }
        let latest = self.latest_run().map_or(0, |latest| latest.number);
        run.number < latest || (run.number == latest && run.is_lost() && !run.keeper().exists())
    }

    /// The error for a run that lacks a `file` that it once had.
    pub fn missing_from_run(&self, run: &RunDir, file: &Path) -> Error {
        let gone = if run.path.exists() { file } else { &run.path };
        Code::StoreFailure.error(
            format!("run {} of {} is damaged: {} is gone", run.number, self.id, gone.display()),
            format!(
                "Restore it, or name another run. `stockade verify {}` lists all that is missing.",
                self.id
            ),
        )
    }
}

impl RunDir {
    /// The runs before it that have a directory, oldest first.
    pub fn earlier(&self) -> Vec<RunDir> {
        let runs = self.path.parent().unwrap_or(&self.path);
        let run = |&number: &u32| RunDir { number, path: runs.join(number.to_string()) };
        numbers_in(runs).range(..self.number).map(run).collect()
    }

    /// It has no receipt, and not the record from which one could be made.
    pub fn is_lost(&self) -> bool {
        !self.receipt().exists() && !self.record().exists()
    }

    /// False only for what a launch makes before the run's record: empty files, the CLI's
    /// settings and the fingerprints. Anything else, or anything unreadable, is taken for a run.
    fn has_begun(&self) -> bool {
        if self.record().exists() || self.receipt().exists() || self.started().exists() {
            return true;
        }
        let dir = match Dir::open(&self.path) {
            Ok(dir) => dir,
            Err(error) => return error.kind() != std::io::ErrorKind::NotFound,
        };
        let mut holds_data = false;
        dir.walk(Path::new(""), &mut |inner, listed| {
            let path = self.path.join(&inner);
            let is_preparation = path == self.cli_settings()
                || inner.starts_with(crate::plan::WRAPPERS)
                || path == self.secrets()
                || inner.to_string_lossy().starts_with(stored::UNPLACED_PREFIX);
            let has_content = path.symlink_metadata().is_ok_and(|found| found.len() > 0);
            holds_data |= listed.is_err() || (has_content && !is_preparation);
        });
        holds_data
    }
}
