//! Asks the supervisor which originals are wanted, since that takes git's ignore rules.
//! It is asked before anything in a directory changes, so it reads those rules before the agent
//! can write its own. With no answer, the change fails.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io::BufReader;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use nix::errno::Errno;

use crate::protocol::{self, Answer, Question, Wanted};
use crate::sys::{errno_of, lock};

/// Past this many, the answers are forgotten and asked for again.
const MAX_REMEMBERED: usize = 50_000;

pub struct Questions {
    socket: UnixStream,
    /// Locked from a question to its answer.
    asking: Mutex<()>,
    answers: Mutex<HashMap<OsString, Wanted>>,
    workspace: PathBuf,
}

impl Questions {
    pub fn new(socket: UnixStream, workspace: PathBuf) -> Self {
        Self { socket, asking: Mutex::default(), answers: Mutex::default(), workspace }
    }

    /// The answer, if that is known without asking.
    pub fn known(&self, dir: &Path) -> Option<Wanted> {
        let answers = lock(&self.answers);
        if let Some(&wanted) = answers.get(dir.as_os_str()) {
            return Some(wanted);
        }
        let above = *answers.get(dir.parent()?.as_os_str())?;
        drop(answers);
        if above == Wanted::All || dir == self.workspace {
            return None;
        }
        self.remember(dir, above);
        Some(above)
    }

    pub fn ask(&self, dir: &Path) -> nix::Result<Wanted> {
        let _asking = lock(&self.asking);
        protocol::send(&self.socket, &Question(dir.to_owned())).map_err(errno_of)?;
        let answer: Answer =
            protocol::receive(&mut BufReader::new(&self.socket)).map_err(errno_of)?;
        let wanted = answer.map_err(Errno::from_raw)?;
        self.remember(dir, wanted);
        Ok(wanted)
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
