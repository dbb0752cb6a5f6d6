//! Each undo and redo of a session, as it is stored: what it does to each path, and what it keeps.
//! It is stored before anything changes, so that one that is interrupted can be finished.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::changes::version::{Version, is_dir};
use crate::changes::{database, git, relative};
use crate::error::{Context, Result};
use crate::files::dir::entries;
use crate::os_text;
use crate::session::{Session, stored};

const PLAN: &str = "plan.json";
const DONE: &str = "done";

/// What is done to one path.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Move {
    #[serde(with = "os_text")]
    pub path: PathBuf,
    pub now: Option<Version>,
    pub target: Option<Version>,
    /// `now` lay behind a closed directory, and is read once that has been opened.
    pub is_unread: bool,
    /// A database's file that stays as it is. A redo has to find it so.
    pub is_idle: bool,
    /// It is not made, because of something that changed after it was planned.
    pub is_left: bool,
    pub is_conflict: bool,
    /// What someone else made of the file during the run, and the run then changed again.
    #[serde(skip)]
    pub overwritten: Vec<Version>,
    /// The target has someone else's changes in it.
    pub is_merged: bool,
    #[serde(with = "os_text")]
    pub git_dir: Option<PathBuf>,
    /// The main file of the database that it is part of.
    #[serde(with = "os_text")]
    pub database: Option<PathBuf>,
    /// The path's edits from this interval on are taken back by it.
    pub undoes_from: Option<u32>,
    /// Another name of the very file that is to be put here.
    #[serde(with = "os_text")]
    pub twin: Option<PathBuf>,
    /// A file with the target's content, if that is not in the run's pack.
    #[serde(with = "os_text")]
    pub copy_of: Option<PathBuf>,
    /// The directory in which the target is made ready.
    #[serde(with = "os_text")]
    pub staged_in: PathBuf,
}

impl Move {
    /// Whether only the mode, the owner or the attributes of a file change.
    pub fn is_in_place(&self) -> bool {
        self.now.as_ref().zip(self.target.as_ref()).is_some_and(|(now, target)| {
            let are_files = now.is(libc::S_IFREG) && target.is(libc::S_IFREG);
            are_files && now.has_content_of(target) && (now.names, target.names) == (1, 1)
        })
    }

    /// Whether something other than a directory has to be made.
    pub fn needs_staging(&self) -> bool {
        self.target.is_some()
            && !is_dir(self.target.as_ref())
            && !self.is_in_place()
            && !self.is_idle
    }

    /// Whether nobody's work is in the file, so that its group can go back without it.
    pub fn is_incidental(&self) -> bool {
        git::name_in(self.git_dir.as_deref(), &self.path).is_some_and(|it| git::is_incidental(&it))
            || self.database.is_some() && database::is_derived(&self.path)
    }

    /// What it goes together with, or not at all.
    pub fn group(&self) -> &Path {
        self.git_dir.as_ref().or(self.database.as_ref()).unwrap_or(&self.path)
    }
}

/// A directory that had to be opened, and the mode that it had.
#[derive(Serialize, Deserialize)]
pub struct Opened {
    #[serde(with = "os_text")]
    pub path: PathBuf,
    pub mode: u32,
}

#[derive(Serialize, Deserialize)]
pub struct Operation {
    #[serde(skip)]
    pub dir: PathBuf,
    pub number: u32,
    /// For a redo, the undo that it takes back.
    pub redoes: Option<u32>,
    pub run: u32,
    pub run_started_at: String,
    pub at: String,
    #[serde(with = "os_text")]
    pub workspace: PathBuf,
    /// Part of the names of its staged files, which a run must not be able to guess.
    pub token: String,
    /// In the order of their paths.
    pub moves: Vec<Move>,
    pub opened: Vec<Opened>,
    /// The commits that `--force` takes a ref away from.
    pub orphaned: Vec<Orphaned>,
    /// Until then, nothing has been removed or replaced.
    pub has_begun: bool,
    /// The paths that someone changed after it was planned.
    #[serde(with = "os_text")]
    pub overtaken: Vec<PathBuf>,
    /// Nothing that it keeps is someone else's work, or may be all that is left of an original.
    #[serde(default)]
    pub is_expendable: bool,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Orphaned {
    /// The ref's file.
    #[serde(with = "os_text")]
    pub path: PathBuf,
    pub commit: String,
}

impl Operation {
    pub fn save(&self) -> Result<()> {
        stored::make_dirs(&self.dir)?;
        stored::write_synced(&self.dir.join(PLAN), self)
    }

    pub fn is_done(&self) -> bool {
        self.dir.join(DONE).exists()
    }

    pub fn mark_done(&self) -> Result<()> {
        File::create(self.dir.join(DONE)).map(drop).store("write in", &self.dir)
    }

    /// The directory that keeps what is replaced or removed.
    pub fn kept_dir(&self) -> PathBuf {
        self.dir.join("files")
    }

    pub fn kept(&self, path: &Path) -> PathBuf {
        self.kept_dir().join(self.kept_name(path))
    }

    /// Where one of a move's `overwritten` versions is kept. They are numbered from 1.
    pub fn kept_overwritten(&self, path: &Path, number: usize) -> PathBuf {
        let dir = format!("overwritten-{}/{number}", self.token);
        self.kept_dir().join(dir).join(self.kept_name(path))
    }

    fn kept_name(&self, path: &Path) -> PathBuf {
        let name = relative(path, &self.workspace);
        name.strip_prefix("/").unwrap_or(&name).into()
    }

    /// Where the result of a merge is stored.
    pub fn merged(&self, at: usize) -> PathBuf {
        self.dir.join(format!("merged-{at}"))
    }

    pub fn staged(&self, at: usize) -> PathBuf {
        self.moves[at].staged_in.join(format!(".stockade-undo-{}-{at}", self.token))
    }

    pub fn move_at(&self, path: &Path) -> Option<&Move> {
        let found = self.moves.binary_search_by(|it| it.path.as_path().cmp(path));
        found.ok().map(|at| &self.moves[at])
    }
}

pub struct History {
    root: PathBuf,
    last_number: u32,
    /// Oldest first.
    pub operations: Vec<Operation>,
}

impl History {
    /// An operation whose plan is damaged is passed over. What it kept is still in its directory.
    pub fn of(session: &Session) -> Self {
        let root = session.undone();
        let numbers = entries(&root).filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let mut numbers: Vec<u32> = numbers.collect();
        numbers.sort_unstable();
        let read = |number: &u32| {
            let dir = root.join(number.to_string());
            Some(Operation { dir: dir.clone(), ..stored::read(&dir.join(PLAN)).ok()?? })
        };
        let operations = numbers.iter().filter_map(read).collect();
        Self { last_number: numbers.last().copied().unwrap_or(0), root, operations }
    }

    /// The number and the directory of the next operation.
    pub fn next(&self) -> (u32, PathBuf) {
        (self.last_number + 1, self.root.join((self.last_number + 1).to_string()))
    }

    /// The undos that have not been taken back whole, oldest first.
    pub fn in_force(&self) -> impl Iterator<Item = &Operation> {
        let whole = self.operations.iter().filter(|it| it.overtaken.is_empty());
        let redone: HashSet<_> = whole.filter_map(|it| it.redoes).collect();
        self.operations.iter().filter(move |it| it.redoes.is_none() && !redone.contains(&it.number))
    }

    /// For each path of a run, the interval from which its edits are taken back already.
    pub fn undone_in(&self, run: u32) -> HashMap<&Path, u32> {
        let mut undone = HashMap::new();
        for undo in self.in_force().filter(|it| it.run == run) {
            let redos = self.operations.iter().filter(|it| it.redoes == Some(undo.number));
            let redone = redos.flat_map(|it| &it.moves).filter(|it| !it.is_left);
            let redone: HashSet<_> = redone.map(|it| &it.path).collect();
            for it in undo.moves.iter().filter(|it| !it.is_left && !redone.contains(&it.path)) {
                if let Some(from) = it.undoes_from {
                    let known = undone.entry(it.path.as_path()).or_insert(from);
                    *known = from.min(*known);
                }
            }
        }
        undone
    }
}

/// Whether what the session's undos have kept may be the only copy of something that no run made.
pub fn may_hold_only_copy(session: &Session) -> bool {
    let operations = History::of(session).operations;
    let is_expendable = |it: &Operation| {
        let is_whole = it.is_done() && it.moves.iter().all(|it| !it.is_left);
        is_whole && it.is_expendable || !it.has_begun
    };
    // An entry that is no operation has lost its plan, or is from before there were plans.
    entries(&session.undone()).count() > operations.len() || !operations.iter().all(is_expendable)
}

/// A stored time, to compare with those of files.
pub fn system_time(stored: &str) -> SystemTime {
    let milliseconds = stored.parse::<jiff::Timestamp>().map_or(0, |at| at.as_millisecond());
    SystemTime::UNIX_EPOCH + Duration::from_millis(milliseconds.max(0) as u64)
}
