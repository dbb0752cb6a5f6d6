//! Asks the supervisor what takes a knowledge of git: which originals are wanted, and whether a
//! watched path may change. With no answer, the change fails.
//!
//! A directory is asked about before anything in it changes, so the supervisor reads its ignore
//! rules and its repository before the agent can write its own.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io::BufReader;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use nix::errno::Errno;
use nix::unistd::Pid;
use serde::de::DeserializeOwned;

use crate::protocol::{self, Act, Answer, Caller, Claim, Question, Verdict, Wanted};
use crate::rules::Watched;
use crate::sys::held::HeldFile;
use crate::sys::{errno_of, lock};

/// Past this many, the answers are forgotten and asked for again.
const MAX_REMEMBERED: usize = 50_000;
const MAX_REFUSED: usize = 64;

pub struct Questions {
    socket: UnixStream,
    /// Locked from a question to its answer.
    asking: Mutex<()>,
    answers: Mutex<HashMap<OsString, Wanted>>,
    watched: Mutex<Watched>,
    /// The threads that were last refused something.
    refused: Mutex<Vec<Pid>>,
    workspace: PathBuf,
}

impl Questions {
    pub fn new(socket: UnixStream, workspace: PathBuf, watched: Watched) -> Self {
        let (asking, answers, refused) = Default::default();
        Self { socket, asking, answers, watched: Mutex::new(watched), refused, workspace }
    }

    /// The answer, if that is known without asking.
    pub fn known(&self, dir: &Path) -> Option<Wanted> {
        let answers = lock(&self.answers);
        if let Some(&wanted) = answers.get(dir.as_os_str()) {
            return Some(wanted);
        }
        let above = *answers.get(dir.parent()?.as_os_str())?;
        drop(answers);
        if above != Wanted::Nothing || dir == self.workspace || self.holds_landmark(dir) {
            return None;
        }
        self.remember(dir, above);
        Some(above)
    }

    fn holds_landmark(&self, dir: &Path) -> bool {
        let landmark = lock(&self.watched).landmark.as_ref().map(|name| dir.join(name));
        landmark.is_some_and(|path| !matches!(HeldFile::at(&path), Ok(None)))
    }

    pub fn ask(&self, dir: &Path) -> nix::Result<Wanted> {
        let wanted = self.exchange(&Question::Directory(dir.to_owned()))?;
        self.remember(dir, wanted);
        Ok(wanted)
    }

    pub fn watch(&self, paths: &[PathBuf]) {
        lock(&self.watched).paths.extend_from_slice(paths);
    }

    pub fn is_watched(&self, path: &Path) -> bool {
        lock(&self.watched).includes(path, &self.workspace)
    }

    pub fn note_refused(&self, thread: Pid) {
        let mut refused = lock(&self.refused);
        refused.retain(|&other| other != thread);
        refused.insert(0, thread);
        refused.truncate(MAX_REFUSED);
    }

    pub fn check(&self, thread: Pid, path: &Path, act: Act) -> nix::Result<Verdict> {
        let caller =
            Caller { thread: thread.as_raw(), was_refused: lock(&self.refused).contains(&thread) };
        self.exchange(&Question::Check { caller, path: path.to_owned(), act })
    }

    pub fn claim(&self, path: &Path, claim: Claim) -> nix::Result<Option<u64>> {
        self.exchange(&Question::Claim(path.to_owned(), claim))
    }

    fn exchange<T: DeserializeOwned>(&self, question: &Question) -> nix::Result<T> {
        let _asking = lock(&self.asking);
        protocol::send(&self.socket, question).map_err(errno_of)?;
        let Answer { reply, watch } =
            protocol::receive(&mut BufReader::new(&self.socket)).map_err(errno_of)?;
        self.watch(&watch);
        reply.map_err(Errno::from_raw)
    }

    fn remember(&self, dir: &Path, wanted: Wanted) {
        let mut answers = lock(&self.answers);
        if answers.len() >= MAX_REMEMBERED {
            answers.clear();
        }
        answers.insert(dir.into(), wanted);
    }

    /// Fails the question that is waiting, if any is, and all later ones.
    pub fn hang_up(&self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}
