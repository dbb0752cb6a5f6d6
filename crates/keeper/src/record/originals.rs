//! Journals the paths that the run changes, and has the supervisor save what they hold first.
//!
//! Every call notes a path before it changes it. So a path that has not been noted is still as the
//! run found it, and whoever is first to note it has seen the original.

use std::collections::HashSet;
use std::hash::{BuildHasher, Hash, RandomState};
use std::io::{self, BufReader};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::entry::{Entry, Stamp};
use super::journal::Journal;
use super::questions::Questions;
use crate::protocol::{self, Intent, Notice, PASSING, Standing, Wanted};
use crate::sys::held::{FileId, HeldFile};
use crate::sys::{errno_of, fd, lock, retry};

/// Past this many facts, they are forgotten. The journal's reader keeps each path's first entry.
const MAX_REMEMBERED: usize = 400_000;

pub enum NoteError {
    /// The supervisor has to be waited for, and other calls are waiting for this one.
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
    /// Takes one [`Notice`] a packet.
    notices: UnixStream,
    hasher: RandomState,
    state: Mutex<State>,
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
    /// The path at which the run last made a file. `cp` and `tar` set its attributes next.
    last_made: Option<PathBuf>,
}

/// One call's notes. Dropping it tells the supervisor that the call is over.
pub struct CallNotes<'a> {
    pub originals: &'a Originals,
    call: u64,
    /// Whether the call names its file by a descriptor that is open for writing.
    is_by_writer: bool,
    /// The hash of each path and intent that the supervisor has been told of.
    told: HashSet<u64>,
}

impl Drop for CallNotes<'_> {
    fn drop(&mut self) {
        if !self.told.is_empty() {
            // This fails only when the run is ending, and with it every call.
            let _ = self.originals.send(&Notice::Done { call: self.call }, &[]);
        }
    }
}

impl CallNotes<'_> {
    /// Notes that `path`, where `before` is, is about to change. If this fails, so must the call.
    pub fn note(
        &mut self,
        path: &Path,
        before: Option<&HeldFile>,
        intent: Intent,
        may_wait: bool,
    ) -> Result<(), NoteError> {
        let Originals { questions, hasher, state, .. } = self.originals;
        let told = hasher.hash_one((path.as_os_str(), intent));
        if self.told.contains(&told) {
            return Ok(());
        }
        let dir = path.parent().unwrap_or(path);
        let wanted = match questions.known(dir) {
            Some(wanted) => wanted,
            None if may_wait => questions.ask(dir)?,
            None => return Err(NoteError::WouldWait),
        };
        let is_dir = before.map_or(intent == Intent::NameDirectory, HeldFile::is_dir);
        let stamp = before.map(|file| Stamp::of(&file.stat));
        let touched = || Entry::Touched { path: path.to_owned(), before: stamp, is_dir };
        let notice = |standing| Notice::Before {
            call: self.call,
            path: path.to_owned(),
            intent,
            is_dir,
            standing,
        };

        let mut state = lock(state);
        let is_first =
            self.originals.write_once(&mut state, Fact::Noted(path.as_os_str()), touched)?;
        if is_first && let Some(file) = before {
            state.facts.insert(hasher.hash_one(Fact::Original(file.id())));
        }
        let is_passing = path.file_name().is_some_and(|name| name.as_bytes().starts_with(PASSING));
        if wanted == Wanted::Nothing || wanted == Wanted::Lasting && is_passing {
            return Ok(());
        }
        let is_still_being_made = self.is_by_writer && state.last_made.as_deref() == Some(path);
        let standing = match (before, intent) {
            _ if state.has_forgotten => Standing::Waits,
            (None, _) if is_first => Standing::New,
            (Some(_), Intent::Attributes) if is_still_being_made => Standing::BeingMade,
            _ => Standing::Waits,
        };
        if standing != Standing::BeingMade {
            let is_made = standing == Standing::New && intent == Intent::Write;
            state.last_made = is_made.then(|| path.to_owned());
        }
        if standing != Standing::Waits {
            // There is nothing to save. The lock keeps this ahead of any other notice of the path.
            self.told.insert(told);
            return Ok(self.originals.send(&notice(standing), &[])?);
        }
        drop(state);
        if !may_wait {
            return Err(NoteError::WouldWait);
        }
        self.told.insert(told);
        Ok(self.originals.ask(&notice(standing))?)
    }
}

impl Originals {
    pub fn new(journal: Arc<Journal>, questions: Questions, notices: UnixStream) -> Self {
        Self { journal, questions, notices, hasher: RandomState::new(), state: Mutex::default() }
    }

    pub fn of_call(&self, call: u64, is_by_writer: bool) -> CallNotes<'_> {
        CallNotes { originals: self, call, is_by_writer, told: HashSet::new() }
    }

    pub fn is_noted(&self, path: &Path) -> bool {
        lock(&self.state).facts.contains(&self.hasher.hash_one(Fact::Noted(path.as_os_str())))
    }

    /// Notes that a file could be written from now on. That is of no interest for one that the run made.
    pub fn mark_written(&self, file: &HeldFile) -> nix::Result<()> {
        let mut state = lock(&self.state);
        let is_original = state.facts.contains(&self.hasher.hash_one(Fact::Original(file.id())));
        if is_original || state.has_forgotten {
            let written = || Entry::Written(file.stat.st_ino);
            self.write_once(&mut state, Fact::Written(file.id()), written)?;
        }
        Ok(())
    }

    /// Fails the calls that wait for the supervisor, and all later ones that would.
    pub fn close(&self) {
        self.questions.hang_up();
        let _ = self.notices.shutdown(Shutdown::Both);
    }

    /// Returns whether the fact is new.
    fn write_once(
        &self,
        state: &mut State,
        fact: Fact,
        entry: impl FnOnce() -> Entry,
    ) -> nix::Result<bool> {
        let fact = self.hasher.hash_one(fact);
        if state.facts.contains(&fact) {
            return Ok(false);
        }
        self.journal.write(&entry())?;
        if state.facts.len() >= MAX_REMEMBERED {
            state.facts.clear();
            state.has_forgotten = true;
        }
        Ok(state.facts.insert(fact))
    }

    fn send(&self, notice: &Notice, fds: &[RawFd]) -> nix::Result<()> {
        let packet = serde_json::to_vec(notice).map_err(|error| errno_of(error.into()))?;
        retry(|| fd::send_with(&self.notices, &packet, fds))
    }

    /// Each answer comes through a pipe of its own, so a long copy holds up no other call.
    fn ask(&self, notice: &Notice) -> nix::Result<()> {
        let (answer, theirs) = io::pipe().map_err(errno_of)?;
        self.send(notice, &[theirs.as_raw_fd()])?;
        drop(theirs);
        // Nothing is sent back on the socket, so it becomes readable only when it is shut.
        let sources = [answer.as_fd(), self.notices.as_fd()];
        let mut sources = sources.map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        retry(|| poll(&mut sources, PollTimeout::NONE))?;
        if sources[1].any() != Some(false) {
            return Err(Errno::EPIPE);
        }
        let reply: Result<(), i32> =
            protocol::receive(&mut BufReader::new(answer)).map_err(errno_of)?;
        reply.map_err(Errno::from_raw)
    }
}
