//! Answers the keeper's questions, which take more knowledge than the keeper is trusted to hold.

use std::io::{self, BufReader};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use serde::Serialize;
use stockade_keeper::protocol::{self, Answer, Question, Wanted};
use stockade_keeper::sys::{errno_of, lock};

use super::shared_tmp::{self, Claims};
use crate::changes::ignored::Ignored;
use crate::checked::Checker;

pub struct Answers {
    pub socket: UnixStream,
    /// `None` if every original is wanted.
    pub ignored: Option<Arc<Mutex<Ignored>>>,
    pub checker: Checker,
    pub claims: Claims,
}

impl Answers {
    /// Returns when the keeper hangs up. An answer may take a search of git's history, so this needs
    /// a thread of its own.
    pub fn serve(mut self) -> io::Result<()> {
        let mut questions = BufReader::new(self.socket.try_clone()?);
        loop {
            match protocol::receive(&mut questions)? {
                Question::Directory(dir) => {
                    let wanted = self.checker.visit(&dir).and_then(|()| match &self.ignored {
                        Some(ignored) => lock(ignored).wanted_in(&dir),
                        None => Ok(Wanted::All),
                    });
                    tracing::trace!(?dir, ?wanted, "the keeper asked which originals are wanted");
                    self.answer(wanted)?;
                }
                Question::Check { caller, path, act } => {
                    let verdict = self.checker.check(caller, &path, act);
                    tracing::trace!(?path, ?verdict, "the keeper asked about a watched path");
                    self.answer(verdict)?;
                }
                Question::Claim(path, claim) => {
                    let answer = self.claims.answer(self.checker.contract(), &path, claim);
                    let inode = answer.map(|answer| match answer {
                        shared_tmp::Answer::Granted(inode) => Some(inode),
                        shared_tmp::Answer::Refused(why) => {
                            self.checker.note_refusal(&path, why);
                            None
                        }
                    });
                    tracing::trace!(
                        ?path,
                        ?inode,
                        "the keeper asked for a name in a shared directory"
                    );
                    self.answer(inode)?;
                }
            }
        }
    }

    fn answer(&mut self, reply: io::Result<impl Serialize>) -> io::Result<()> {
        let reply = reply.map_err(|error| errno_of(error) as i32);
        protocol::send(&self.socket, &Answer { reply, watch: self.checker.newly_listed() })
    }
}
