//! A session's fingerprints on disk. A run's `secrets.json` has those that are new in it, and names
//! the earlier run whose file it continues.

use std::fs::File;
use std::io::{BufRead, BufReader};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::known::Known;
use crate::error::Result;
use crate::session::{RunDir, Session, stored};

#[derive(Serialize, Deserialize)]
struct SecretsFile {
    fingerprints: Known,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    continues: Option<u32>,
    /// Some of those from before were lost by the time that it was written.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_partial: bool,
}

/// What a session's runs knew.
#[derive(Default)]
pub struct Stored {
    pub known: Known,
    /// A file is damaged or gone, so some are missing.
    pub is_partial: bool,
    /// The latest run that added any.
    latest: Option<u32>,
}

impl Stored {
    pub fn of(session: &Session) -> Self {
        let mut all = Self::default();
        let mut next = latest_with_file(session);
        while let Some(run) = next.take() {
            let read = |path| stored::read::<SecretsFile>(path).ok().flatten();
            let (own, spare) = (run.secrets(), session.spare_of(&run, &run.secrets()));
            let Some(file) = read(&own).or_else(|| read(&spare)) else {
                all.is_partial = true;
                break;
            };
            if !file.fingerprints.is_empty() {
                all.latest.get_or_insert(run.number);
            }
            all.known.extend(file.fingerprints);
            all.is_partial |= file.is_partial || file.continues >= Some(run.number);
            next = file.continues.filter(|&it| it < run.number).map(|it| session.run(it));
        }
        all
    }

    /// Writes the file of the session's next run, which has `known` in all.
    pub fn save_next(&self, run: &RunDir, known: &Known) -> Result<()> {
        if known.is_empty() && !self.is_partial {
            return Ok(());
        }
        let fingerprints = known.without(&self.known);
        let file =
            SecretsFile { fingerprints, continues: self.latest, is_partial: self.is_partial };
        stored::write(&run.secrets(), &file)
    }
}

/// The latest run that has the file, or had it.
fn latest_with_file(session: &Session) -> Option<RunDir> {
    let runs = session.runs();
    // Once a run has the file, all the later ones do, so one receipt is enough to ask.
    let ended = runs.iter().rfind(|run| run.receipt().exists()).map(|run| run.number);
    runs.into_iter().rfind(|run| {
        run.secrets().exists()
            || session.spare_of(run, &run.secrets()).exists()
            || (Some(run.number) == ended && was_sealed_with_file(run) && !is_redacted(run))
    })
}

fn was_sealed_with_file(run: &RunDir) -> bool {
    #[derive(Deserialize)]
    struct Receipt {
        seal: Value,
    }
    let Ok(Some(Receipt { seal })) = stored::read_history(&run.receipt()) else { return false };
    let paths = seal["files"].as_array().into_iter().flatten().filter_map(|it| it["path"].as_str());
    paths.map(|path| run.path.join(path)).any(|path| path == run.secrets())
}

/// A run from a redacted bundle has no fingerprints, and needs none.
fn is_redacted(run: &RunDir) -> bool {
    let header =
        File::open(run.manifest()).ok().and_then(|it| BufReader::new(it).lines().next()?.ok());
    let header = header.and_then(|line| serde_json::from_str::<Value>(&line).ok());
    header.is_some_and(|header| header["redacted"] == true)
}
