//! Writes the keeper's journal. An entry goes down before the act that it describes,
//! so that whoever makes the receipt can trust it after any crash.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::hash::{BuildHasher, Hash, RandomState};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};

use nix::errno::Errno;
use nix::sys::stat::FileStat;

use super::originals::{Act, Held, Originals};
use crate::changes::journal::{self, Entry};
use crate::receipt::{Denial, Operation};
use crate::session::stored;
use crate::text;
use stockade_keeper::sys::errno_of;

const MAX_DENIALS: usize = 1000;
const MAX_SCRATCH: usize = 10_000;
/// Past this many the set starts again, and the reader keeps each path's first entry.
const MAX_REMEMBERED: usize = 400_000;

pub struct Journal {
    hasher: RandomState,
    state: Mutex<State>,
}

struct State {
    file: File,
    /// A failed write may have left half a line.
    torn: bool,
    /// Some write failed, so no count is known to be there.
    has_failed: bool,
    written: HashSet<u64>,
    has_forgotten: bool,
    scratch: HashSet<PathBuf>,
    denials: BTreeMap<(Operation, PathBuf), Denial>,
    denials_omitted: u64,
    originals: Option<Originals>,
}

impl State {
    fn write(&mut self, entry: &impl serde::Serialize) -> nix::Result<()> {
        let line =
            stored::to_line(entry).map(|line| if self.torn { format!("\n{line}") } else { line });
        let written = line.and_then(|line| self.file.write_all(line.as_bytes()));
        self.torn = written.is_err();
        self.has_failed |= self.torn;
        written.map_err(errno_of)
    }

    fn write_denial(&mut self, denial: Denial) {
        // The call is refused whether or not that can be written down.
        let _ = self.write(&Entry::Denied(denial));
    }

    fn forget_scratch(&mut self, path: &Path) {
        if self.scratch.remove(path) {
            let _ = self.write(&Entry::ScratchGone(path.to_owned()));
        }
    }
}

impl Journal {
    pub fn new(file: File, originals: Option<Originals>) -> Self {
        let (written, scratch, denials) = Default::default();
        let mut state = State {
            file,
            torn: false,
            has_failed: false,
            written,
            has_forgotten: false,
            scratch,
            denials,
            denials_omitted: 0,
            originals,
        };
        // If this fails, so will the first entry that matters.
        if let Some(limit) = state.originals.as_ref().map(Originals::limit) {
            let _ = state.write(&Entry::UndoLimit(limit));
        }
        Self { hasher: RandomState::new(), state: Mutex::new(state) }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        stockade_keeper::sys::lock(&self.state)
    }

    fn once(
        &self,
        key: impl Hash,
        entry: impl FnOnce(&mut State) -> io::Result<Entry>,
    ) -> nix::Result<()> {
        let (key, mut state) = (self.hasher.hash_one(key), self.state());
        if !state.written.contains(&key) {
            let entry = entry(&mut state).map_err(errno_of)?;
            state.write(&entry)?;
            if state.written.len() >= MAX_REMEMBERED {
                state.written.clear();
                state.has_forgotten = true;
            }
            state.written.insert(key);
        }
        Ok(())
    }

    /// Notes and saves what `path` held before the run first changed it. The lock is held
    /// meanwhile, so no other call changes a file that is still being copied.
    pub fn touch(&self, path: &Path, before: Option<Held>, act: Act) -> nix::Result<()> {
        self.once(path.as_os_str(), |state| {
            state.written.extend(before.map(|(_, file)| self.original(file)));
            let saved = state.originals.as_mut().map(|it| it.save(path, before, act));
            let (before, saved) = saved.transpose()?.unwrap_or_default();
            Ok(Entry::Touched { path: path.to_owned(), before, saved })
        })
    }

    fn original(&self, file: &FileStat) -> u64 {
        self.hasher.hash_one(("original", file.st_dev, file.st_ino))
    }

    /// Notes that a file could be written, and so may differ whatever its size and times say.
    /// That is of no interest for one that the run made.
    pub fn soil(&self, file: &FileStat) -> nix::Result<()> {
        let is_new =
            |state: &State| !state.has_forgotten && !state.written.contains(&self.original(file));
        if is_new(&self.state()) {
            return Ok(());
        }
        self.once((file.st_dev, file.st_ino), |_| Ok(Entry::Soiled(file.st_ino)))
    }

    pub fn deny(&self, operation: Operation, target: &Path) {
        let mut state = self.state();
        let key = (operation, target.to_owned());
        // Counts go down each time they double, and exactly at the end.
        if state.denials.len() < MAX_DENIALS || state.denials.contains_key(&key) {
            let denial = state.denials.entry(key).or_insert_with(|| Denial {
                operation,
                target: target.to_owned(),
                count: 0,
                first_at: Some(text::now()),
            });
            denial.count += 1;
            if denial.count.is_power_of_two() {
                let denial = denial.clone();
                state.write_denial(denial);
            }
        } else {
            state.denials_omitted += 1;
            if state.denials_omitted.is_power_of_two() {
                let entry = Entry::DenialsOmitted(state.denials_omitted);
                let _ = state.write(&entry);
            }
        }
    }

    pub fn is_scratch(&self, path: &Path) -> bool {
        self.state().scratch.contains(path)
    }

    /// Runs `make`, which gives a file the name `path`.
    pub fn making<T>(
        &self,
        path: &Path,
        scratch: bool,
        make: impl FnOnce() -> nix::Result<T>,
    ) -> nix::Result<T> {
        if !scratch {
            return make();
        }
        // Held throughout, so that the set and the directory never disagree.
        let mut state = self.state();
        if state.scratch.contains(path) {
            return make();
        } else if state.scratch.len() >= MAX_SCRATCH {
            return Err(Errno::EDQUOT);
        }
        state.write(&Entry::Scratch(path.to_owned()))?;
        state.scratch.insert(path.to_owned());
        make().inspect_err(|_| state.forget_scratch(path))
    }

    /// Runs `remove`, which takes the name `path` away.
    pub fn removing(
        &self,
        path: &Path,
        remove: impl FnOnce() -> nix::Result<()>,
    ) -> nix::Result<()> {
        let mut state = self.state();
        if !state.scratch.contains(path) {
            drop(state);
            return remove();
        }
        remove().inspect(|()| state.forget_scratch(path))
    }

    pub fn close(&self, outcome: &impl serde::Serialize) {
        self.settle();
        let mut state = self.state();
        let _ = state.write(outcome);
        // The journal is about to be sealed, so a thread that is still at work may add nothing.
        std::mem::forget(state);
    }

    /// Removes the scratch files that are left, and writes the final counts.
    pub fn settle(&self) {
        let mut state = self.state();
        for path in std::mem::take(&mut state.scratch) {
            // What cannot be removed here is tried again, and reported, with the receipt.
            if let Ok(removed) = journal::remove_scratch(&path) {
                let _ = state.write(&if removed {
                    Entry::Swept(path)
                } else {
                    Entry::ScratchGone(path)
                });
            }
        }
        for denial in std::mem::take(&mut state.denials).into_values() {
            if state.has_failed || !denial.count.is_power_of_two() {
                state.write_denial(denial);
            }
        }
        if state.denials_omitted > 0 {
            let entry = Entry::DenialsOmitted(state.denials_omitted);
            let _ = state.write(&entry);
        }
    }
}
