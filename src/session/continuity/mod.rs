//! Gives a run what the workspace's earlier sessions left, and takes what it leaves in turn.
//!
//! A run gets copies, and never sees the records themselves. At its end the copies are compared with
//! what it was given, and only the differences are kept, so runs at the same time lose nothing.

mod answers;
mod documents;
mod history;
mod memory;
mod merge;
mod preferences;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{RunDir, Session, stored};
use crate::error::{Code, Context, Result};
use crate::files::dir::{Dir, remove_tree};
use crate::harness::Harness;
use crate::harness::remember::Remember;
use crate::os_text;
use crate::plan::Plan;
use crate::plan::continuity::Continuity;
use crate::plan::options::User;
use documents::Documents;

pub use answers::forget as forget_answers;

/// One of the files in `remembered/`.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Record {
    memory: memory::Edits,
    preferences: Vec<preferences::Choice>,
    /// The lines of each file, oldest first.
    history: BTreeMap<String, Vec<String>>,
}

/// What a run was given. It is on disk, so that a run that is recovered is treated like any other.
#[derive(Serialize, Deserialize)]
struct Given {
    harness: String,
    remember: Remember,
    #[serde(with = "os_text")]
    workspace: PathBuf,
    user: Option<User>,
    plan: Continuity,
    memory: memory::Given,
    preferences: preferences::Given,
    answers: answers::Given,
}

/// The run that is being set up.
pub struct Arrival<'a> {
    pub plan: &'a Plan,
    pub harness: &'a Harness,
    pub session: &'a Session,
    pub run: &'a RunDir,
    pub state_dir: &'a Path,
    pub is_interactive: bool,
}

fn read_record(path: &Path) -> Result<Record> {
    stored::read(path).map(Option::unwrap_or_default).map_err(|mut error| {
        if error.code == Code::StoreFailure {
            error.remedy = "Restore it, or delete it. `--remember off` runs without it.".into();
        }
        error
    })
}

/// Comes after the user's settings have been copied into `home`, and before any is frozen.
/// Returns the warnings.
pub fn deliver(arrival: &Arrival, home: &Dir) -> Result<Vec<String>> {
    let Arrival { plan, harness, session, .. } = arrival;
    let (remember, continuity) = (&harness.remember, &plan.continuity);
    let records: Vec<_> =
        continuity.records.iter().map(|path| read_record(path)).collect::<Result<_>>()?;
    let documents = Documents::before_run(home);
    let mut warnings = Vec::new();
    let mut given = Given {
        harness: harness.name.clone(),
        remember: remember.clone(),
        workspace: plan.launch.workspace.clone(),
        user: plan.launch.user,
        plan: continuity.clone(),
        memory: memory::Given::default(),
        preferences: preferences::Given::default(),
        answers: answers::Given::default(),
    };
    if let Some(place) = &continuity.memory {
        let edits: Vec<_> = records.iter().map(|record| &record.memory).collect();
        given.memory = memory::deliver(place, &edits, plan, session, &mut warnings)
            .store("bring the memory into", &place.dir)?;
    }
    if !records.is_empty() {
        let choices: Vec<_> = records.iter().flat_map(|record| &record.preferences).collect();
        given.preferences = preferences::deliver(remember, &choices, &plan.carried, &documents)
            .store("set the remembered model in", &plan.place.home)?;
    }
    for file in remember.history.iter().filter(|_| arrival.is_interactive) {
        let lines = records.iter().filter_map(|record| record.history.get(file)).flatten();
        history::deliver(file, lines, home).store("write", &plan.place.home.join(file))?;
    }
    if continuity.keeps_answers {
        given.answers = answers::deliver(arrival, &documents)?;
    }
    stored::write(&arrival.run.given(), &given)?;
    Ok(warnings)
}

/// Keeps what the run left, and takes the copies out of the session, where they would grow stale.
/// Comes before the files with credentials go. Returns how many of its answers wait for the user.
pub fn collect(
    session: &Session,
    run: &RunDir,
    state_dir: &Path,
    warnings: &mut Vec<String>,
) -> usize {
    let mut waiting = 0;
    let mut attempt = || -> Result<()> {
        let Some(given) = stored::read::<Given>(&run.given())? else { return Ok(()) };
        let home = Dir::open(&session.home()).store("open", &session.home())?;
        let home = home.owned_by(given.user.map(|user| (user.uid.into(), user.gid.into())));
        let documents = Documents::after_run(&home, session, &given.plan);
        let remembered = remember(&given, session, &home, &documents, warnings);
        let answered = answers::collect(&given, session, run, state_dir, &documents);
        // First, or a second attempt would take the missing copies for notes that were deleted.
        for path in [run.given(), run.drafts()] {
            remove_tree(&path).store("remove", &path)?;
        }
        waiting = *answered.as_ref().unwrap_or(&0);
        let root = Dir::open(&session.dir).store("open", &session.dir)?;
        for copy in remembered? {
            // One that stays is merged with what the next run is given.
            let _ = root.remove_path(copy.strip_prefix(&session.dir).unwrap_or(&copy));
        }
        answered.map(drop)
    };
    if let Err(error) = attempt() {
        warnings.push(format!("not all that the run left is remembered: {}", error.message));
    }
    waiting
}

/// Returns the copies whose content is on record now.
fn remember(
    given: &Given,
    session: &Session,
    home: &Dir,
    documents: &Documents,
    warnings: &mut Vec<String>,
) -> Result<Vec<PathBuf>> {
    let Some(path) = given.plan.records.last() else { return Ok(Vec::new()) };
    let before = read_record(path)?;
    let mut record = before.clone();
    let copies = add_to(&mut record, given, session, home, documents, warnings);
    // Most runs leave nothing, and so need no turn.
    if record != before {
        let _turn = stored::take_turn_beside(path)?;
        let mut record = read_record(path)?;
        add_to(&mut record, given, session, home, documents, &mut Vec::new());
        stored::write_synced(path, &record)?;
    }
    Ok(copies)
}

fn add_to(
    record: &mut Record,
    given: &Given,
    session: &Session,
    home: &Dir,
    documents: &Documents,
    warnings: &mut Vec<String>,
) -> Vec<PathBuf> {
    let mut copies = Vec::new();
    if let Some(place) = &given.plan.memory {
        copies = memory::collect(place, &given.memory, session, &mut record.memory, warnings);
    }
    preferences::collect(&given.preferences, documents, &mut record.preferences);
    for file in &given.remember.history {
        let lines = history::read(file, home);
        if !lines.is_empty() {
            history::add(lines, record.history.entry(file.clone()).or_default());
            copies.push(session.home().join(file));
        }
    }
    copies
}
