//! The transcripts that a run was lent for the CLI's picker. Those that it leaves untouched go
//! again at its end.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::files::dir::Dir;
use crate::os_text;
use crate::session::Session;

/// The copies of one native session.
#[derive(Clone, Serialize, Deserialize)]
pub struct Loan {
    pub id: String,
    pub files: Vec<LentFile>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct LentFile {
    /// Relative to HOME.
    #[serde(with = "os_text")]
    pub path: PathBuf,
    pub length: u64,
}

impl Loan {
    /// Whether the run has added to it.
    pub fn has_grown(&self, home: &Path) -> bool {
        let has_grown = |file: &LentFile| {
            let found = Dir::open(home).and_then(|home| home.open_file(&file.path)?.metadata());
            found.is_ok_and(|found| found.len() > file.length)
        };
        self.files.iter().any(has_grown)
    }
}

/// Removes the copies of the native sessions that the run did not go on with, and returns the ids
/// of the others. `recorded` has the ids under which the run has records.
pub fn take_back<'a>(loans: &'a [Loan], recorded: &[String], session: &Session) -> Vec<&'a str> {
    let (home, mut continued) = (session.home(), Vec::new());
    for loan in loans {
        if recorded.contains(&loan.id) || loan.has_grown(&home) {
            continued.push(loan.id.as_str());
            continue;
        }
        for file in &loan.files {
            // One that stays only takes room.
            let _ = Dir::open(&home).and_then(|home| home.remove_path(&file.path));
        }
    }
    continued
}
