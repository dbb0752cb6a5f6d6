//! What is known of the checkouts that a run touches. The keeper tells of each directory before
//! anything in it changes, so what is found then is what was there at launch.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::time::{ClockId, clock_gettime};
use stockade_keeper::sys::dir::children;

use super::history::{History, Moment, Version};
use crate::contract::path::covers;
use crate::files::dir::open_exactly;
use crate::plan::git;

/// Past this many, a directory that is not known is taken to be from before the run.
const MAX_DIRECTORIES: usize = 1_000_000;

pub struct Checkout {
    /// The git directory that its worktrees share.
    repository: PathBuf,
    /// The run made both the directory and the repository, so the files come from elsewhere.
    pub is_clone: bool,
}

pub struct Checkouts {
    workspace: PathBuf,
    launch: Moment,
    hasher: RandomState,
    /// By the hash of a directory's path: whether it was missing or empty at launch.
    is_new: HashMap<u64, bool>,
    checkouts: HashMap<PathBuf, Checkout>,
    old_repositories: HashSet<PathBuf>,
    histories: HashMap<PathBuf, History>,
}

impl Checkouts {
    /// Call this before the agent starts.
    pub fn new(workspace: &Path) -> nix::Result<Self> {
        // Files get their times from this clock, which is up to a tick behind the other.
        let now = clock_gettime(ClockId::CLOCK_REALTIME_COARSE)?;
        Ok(Self {
            workspace: workspace.to_owned(),
            launch: (now.tv_sec(), now.tv_nsec()),
            hasher: RandomState::new(),
            is_new: HashMap::new(),
            checkouts: HashMap::new(),
            old_repositories: HashSet::new(),
            histories: HashMap::new(),
        })
    }

    /// Looks at `dir` and the directories above it, unless that has been done. Returns the checkouts
    /// that this finds, each with its repository.
    pub fn visit(&mut self, dir: &Path) -> Vec<(PathBuf, PathBuf)> {
        let mut found = Vec::new();
        for dir in dir.ancestors() {
            let key = self.hasher.hash_one(dir);
            if self.is_new.contains_key(&key) {
                break;
            }
            if self.is_new.len() < MAX_DIRECTORIES {
                self.is_new.insert(key, holds_nothing(dir));
            }
            if !self.checkouts.contains_key(dir)
                && let Some(repository) = git::repository_of(dir)
            {
                self.old_repositories.insert(repository.clone());
                let checkout = Checkout { repository: repository.clone(), is_clone: false };
                self.checkouts.insert(dir.to_owned(), checkout);
                found.push((dir.to_owned(), repository));
            }
        }
        found
    }

    /// The checkouts that are known so far, each with its repository.
    pub fn all(&self) -> Vec<(PathBuf, PathBuf)> {
        self.checkouts.iter().map(|(dir, it)| (dir.clone(), it.repository.clone())).collect()
    }

    /// Records a repository's refs, if `dir` is part of one, before the run moves any of them.
    pub fn record_refs_around(&mut self, dir: &Path) {
        if let Some(repository) = dir.ancestors().find(|dir| self.old_repositories.contains(*dir)) {
            self.history_of(repository);
        }
    }

    /// Notes that the run has made `dir` a checkout. In a directory from before the run, that changes
    /// nothing for the files that lie there.
    pub fn add(&mut self, dir: &Path, repository: PathBuf) {
        if self.is_new(dir) {
            let is_clone = !self.old_repositories.contains(&repository);
            self.checkouts.insert(dir.to_owned(), Checkout { repository, is_clone });
        }
    }

    /// The user starts their programs in the workspace, however empty it was.
    pub fn is_new(&self, dir: &Path) -> bool {
        let known = self.is_new.get(&self.hasher.hash_one(dir));
        let is_untouched_and_empty = || self.is_new.len() < MAX_DIRECTORIES && holds_nothing(dir);
        !covers(dir, &self.workspace) && known.copied().unwrap_or_else(is_untouched_and_empty)
    }

    /// The innermost checkout that holds `path`.
    pub fn around<'a>(&self, path: &'a Path) -> Option<(&'a Path, &Checkout)> {
        path.ancestors().skip(1).find_map(|dir| Some((dir, self.checkouts.get(dir)?)))
    }

    /// Whether `accept` takes a version of this file that its repository held at launch.
    pub fn held(&mut self, path: &Path, accept: impl FnMut(Version) -> bool) -> bool {
        let Some((dir, checkout)) = self.around(path) else { return false };
        let (Ok(inner), repository) = (path.strip_prefix(dir), checkout.repository.clone()) else {
            return false;
        };
        self.history_of(&repository).any(inner, accept)
    }

    pub fn history_of(&mut self, repository: &Path) -> &mut History {
        let record = || History::record(repository, self.launch);
        self.histories.entry(repository.to_owned()).or_insert_with(record)
    }
}

fn holds_nothing(dir: &Path) -> bool {
    match open_exactly(dir, OFlag::O_DIRECTORY).and_then(children) {
        Ok(mut entries) => entries.next().is_none(),
        Err(errno) => errno == Errno::ENOENT,
    }
}
