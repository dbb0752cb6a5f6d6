//! Journals what a path held before the run first changed it, and saves that for `diff` and `undo`.
//!
//! Every call notes a path before it changes it. So a path that has not been noted is still as the
//! run found it, and whoever is first to note it has seen the original.

use std::collections::HashSet;
use std::hash::{BuildHasher, Hash, RandomState};
use std::path::Path;
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use nix::errno::Errno;
use nix::sys::stat::SFlag;

use super::entry::{CopyFailure, Entry, Original, Saved, Stamp};
use super::journal::Journal;
use super::pack::Pack;
use super::questions::Questions;
use crate::failure::{self, During, Step};
use crate::protocol::{Brokering, Wanted};
use crate::sys::held::{FileId, HeldFile};
use crate::sys::lock;

/// Past this many facts, they are forgotten. The journal's reader keeps each path's first entry.
const MAX_REMEMBERED: usize = 400_000;

/// What is about to be done at a path.
#[derive(Clone, Copy, PartialEq)]
pub enum Intent {
    /// The file is altered, or the name is made, removed or given to another file.
    Change,
    /// The name is given to a directory.
    NameDirectory,
    /// The file gets another name, and lives on.
    Move,
}

/// What to do on finding content that has not been saved, or a directory that has not been asked about.
#[derive(Clone, Copy, PartialEq)]
pub enum Copying {
    /// Fail with [`NoteError::WouldWait`], since other calls are waiting.
    Later,
    Now,
    /// Journal the file as unreadable. It can only be one that someone else has just put there.
    Never,
}

pub enum NoteError {
    WouldWait,
    Failed(Errno),
}

impl From<Errno> for NoteError {
    fn from(errno: Errno) -> Self {
        Self::Failed(errno)
    }
}

pub struct Originals {
    journal: Arc<Journal>,
    pub questions: Questions,
    pack: Pack,
    pack_limit: u64,
    hasher: RandomState,
    state: Mutex<State>,
    copy_ended: Condvar,
}

/// What has been journalled. Only its hash is kept.
#[derive(Hash)]
enum Fact<'a> {
    Noted(&'a std::ffi::OsStr),
    Original(FileId),
    Written(FileId),
}

#[derive(Default)]
struct State {
    facts: HashSet<u64>,
    has_forgotten: bool,
    being_copied: HashSet<FileId>,
    is_closed: bool,
}

/// The right to copy one file. Other calls that want that file wait until this is dropped.
struct Claim<'a> {
    originals: &'a Originals,
    file: FileId,
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        lock(&self.originals.state).being_copied.remove(&self.file);
        self.originals.copy_ended.notify_all();
    }
}

impl Originals {
    /// Opens the pack, which the keeper can do only before it confines itself.
    pub fn open(
        journal: Arc<Journal>,
        questions: Questions,
        brokering: &Brokering,
    ) -> failure::Result<Self> {
        let pack =
            Pack::create(&brokering.pack).during(Step::OpenRunFile(brokering.pack.clone()))?;
        // If this fails, so will the first entry that matters.
        let _ = journal.write(&Entry::UndoLimit(brokering.pack_limit));
        Ok(Self {
            journal,
            questions,
            pack,
            pack_limit: brokering.pack_limit,
            hasher: RandomState::new(),
            state: Mutex::default(),
            copy_ended: Condvar::new(),
        })
    }

    /// Notes that `path`, where `before` is, is about to change. If this fails, so must the call.
    pub fn note(
        &self,
        path: &Path,
        before: Option<&HeldFile>,
        intent: Intent,
        copying: Copying,
    ) -> Result<(), NoteError> {
        let noted = self.hasher.hash_one(Fact::Noted(path.as_os_str()));
        if self.knows(noted) {
            return Ok(());
        }
        let dir = path.parent().unwrap_or(path);
        let wanted = match self.questions.known(dir) {
            Some(wanted) => wanted,
            None if copying == Copying::Later => return Err(NoteError::WouldWait),
            None => self.questions.ask(dir)?,
        };
        let touched = |stamp, saved| Entry::Touched {
            path: path.to_owned(),
            before: stamp,
            saved,
            is_dir: before.map_or(intent == Intent::NameDirectory, HeldFile::is_dir),
        };
        let Some(file) = before else {
            return Ok(self.write_once(noted, &touched(None, Saved::Nothing))?);
        };
        let has_content = file.is(SFlag::S_IFREG) || file.is(SFlag::S_IFLNK);
        let stamp = Stamp::of(&file.stat);
        lock(&self.state).facts.insert(self.hasher.hash_one(Fact::Original(file.id())));

        let entry = match copying {
            _ if wanted == Wanted::Nothing => touched(Some(stamp), Saved::Unwanted),
            _ if !has_content => touched(Some(stamp), without_content(file, None)),
            Copying::Later => return Err(NoteError::WouldWait),
            Copying::Never => {
                touched(Some(stamp), without_content(file, Some(CopyFailure::Unreadable)))
            }
            Copying::Now => {
                // The entry is written under the claim too, so that whoever waited for it finds it.
                let _claim = self.claim(file.id())?;
                if !self.knows(noted) {
                    self.write_once(noted, &touched(Some(stamp), self.save(file, intent)))?;
                }
                return Ok(());
            }
        };
        Ok(self.write_once(noted, &entry)?)
    }

    /// Notes that a file could be written from now on. That is of no interest for one that the run made.
    pub fn mark_written(&self, file: &HeldFile) -> nix::Result<()> {
        let is_original = self.knows(self.hasher.hash_one(Fact::Original(file.id())));
        if is_original || lock(&self.state).has_forgotten {
            let written = self.hasher.hash_one(Fact::Written(file.id()));
            self.write_once(written, &Entry::Written(file.stat.st_ino))?;
        }
        Ok(())
    }

    /// Waits for the copies in progress, and lets no other begin: the pack is about to be sealed.
    pub fn close(&self) {
        self.questions.hang_up();
        let mut state = lock(&self.state);
        state.is_closed = true;
        drop(self.copy_ended.wait_while(state, |state| !state.being_copied.is_empty()));
    }

    fn knows(&self, fact: u64) -> bool {
        lock(&self.state).facts.contains(&fact)
    }

    fn write_once(&self, fact: u64, entry: &Entry) -> nix::Result<()> {
        let mut state = lock(&self.state);
        if state.facts.contains(&fact) {
            return Ok(());
        }
        self.journal.write(entry)?;
        if state.facts.len() >= MAX_REMEMBERED {
            state.facts.clear();
            state.has_forgotten = true;
        }
        state.facts.insert(fact);
        Ok(())
    }

    fn claim(&self, file: FileId) -> nix::Result<Claim<'_>> {
        let is_taken = |state: &mut State| state.being_copied.contains(&file);
        let waited = self.copy_ended.wait_while(lock(&self.state), is_taken);
        let mut state = waited.unwrap_or_else(PoisonError::into_inner);
        if state.is_closed {
            return Err(Errno::ESHUTDOWN);
        }
        state.being_copied.insert(file);
        Ok(Claim { originals: self, file })
    }

    /// A copy that fails does not fail the call. The journal says so, and the receipt after it.
    fn save(&self, file: &HeldFile, intent: Intent) -> Saved {
        // What was only moved can be moved back, so half of the room is kept for the rest.
        let limit = if intent == Intent::Move { self.pack_limit / 2 } else { self.pack_limit };
        match self.pack.add(file, limit) {
            Ok(span) => Saved::Original {
                version: Original { content: Some(span), ..Original::without_content(&file.stat) },
                failure: None,
            },
            Err(Errno::ENOSPC | Errno::EDQUOT) => {
                without_content(file, Some(CopyFailure::OverLimit))
            }
            Err(_) => without_content(file, Some(CopyFailure::Unreadable)),
        }
    }
}

fn without_content(file: &HeldFile, failure: Option<CopyFailure>) -> Saved {
    Saved::Original { version: Original::without_content(&file.stat), failure }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::net::UnixStream;

    use super::*;
    use crate::protocol::{self, Answer};

    /// Originals for a directory whose files `a` and `b` are wanted.
    fn set_up() -> (tempfile::TempDir, Originals, UnixStream) {
        let dir = tempfile::tempdir().unwrap();
        for name in ["a", "b"] {
            fs::write(dir.path().join(name), name).unwrap();
        }
        let (ours, supervisor) = UnixStream::pair().unwrap();
        protocol::send(&supervisor, &Answer { reply: Ok(Wanted::All), watch: Vec::new() }).unwrap();
        let journal = Arc::new(Journal::open(&dir.path().join("journal")).unwrap());
        let brokering = Brokering {
            fence: None,
            pack: dir.path().join("pack"),
            pack_limit: 100,
            traps: vec![],
        };
        let questions = Questions::new(ours, dir.path().into(), Default::default());
        let originals = Originals::open(journal, questions, &brokering);
        (dir, originals.unwrap(), supervisor)
    }

    fn held(path: &Path) -> HeldFile {
        HeldFile::at(&path.canonicalize().unwrap()).unwrap().unwrap()
    }

    fn note(originals: &Originals, path: &Path, copying: Copying) -> Result<(), NoteError> {
        originals.note(path, Some(&held(path)), Intent::Change, copying)
    }

    #[test]
    fn a_copy_is_made_only_when_asked_for_and_holds_up_no_other() {
        let (dir, originals, _supervisor) = set_up();
        let (a, b, pack) = (dir.path().join("a"), dir.path().join("b"), dir.path().join("pack"));
        let _copy_in_progress = originals.claim(held(&a).id()).unwrap();
        assert!(matches!(note(&originals, &b, Copying::Later), Err(NoteError::WouldWait)));
        assert_eq!(fs::read_to_string(&pack).unwrap(), "");
        assert!(note(&originals, &b, Copying::Now).is_ok());
        assert!(note(&originals, &b, Copying::Later).is_ok());
        assert_eq!(fs::read_to_string(&pack).unwrap(), "b");
    }

    #[test]
    fn no_copy_begins_once_it_is_closed() {
        let (dir, originals, _supervisor) = set_up();
        assert!(note(&originals, &dir.path().join("a"), Copying::Now).is_ok());
        originals.close();
        let late = note(&originals, &dir.path().join("b"), Copying::Now);
        assert!(matches!(late, Err(NoteError::Failed(Errno::ESHUTDOWN))));
    }
}
