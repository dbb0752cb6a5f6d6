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
    pub checker: Arc<Mutex<Checker>>,
    pub claims: Claims,
}

impl Answers {
    /// Returns when the keeper hangs up. An answer may take a search of git's history, so this needs
    /// a thread of its own.
    pub fn serve(mut self) -> io::Result<()> {
        let mut questions = BufReader::new(self.socket.try_clone()?);
        loop {
            let question = protocol::receive(&mut questions)?;
            let mut checker = lock(&self.checker);
            match question {
                Question::Directory(dir) => {
                    let wanted = checker.visit(&dir).and_then(|()| match &self.ignored {
                        Some(ignored) => lock(ignored).wanted_in(&dir),
                        None => Ok(Wanted::All),
                    });
                    tracing::trace!(?dir, ?wanted, "the keeper asked which originals are wanted");
                    self.answer(&mut checker, wanted)?;
                }
                Question::Check { caller, path, act } => {
                    let verdict = checker.check(caller, &path, act);
                    tracing::trace!(?path, ?verdict, "the keeper asked about a watched path");
                    self.answer(&mut checker, verdict)?;
                }
                Question::Claim(path, claim) => {
                    let answer = self.claims.answer(checker.contract(), &path, claim);
                    let inode = answer.map(|answer| match answer {
                        shared_tmp::Answer::Granted(inode) => Some(inode),
                        shared_tmp::Answer::Refused(why) => {
                            checker.note_refusal(&path, why);
                            None
                        }
                    });
                    tracing::trace!(
                        ?path,
                        ?inode,
                        "the keeper asked for a name in a shared directory"
                    );
                    self.answer(&mut checker, inode)?;
                }
            }
        }
    }

    fn answer(&self, checker: &mut Checker, reply: io::Result<impl Serialize>) -> io::Result<()> {
        let reply = reply.map_err(|error| errno_of(error) as i32);
        protocol::send(&self.socket, &Answer { reply, watch: checker.newly_listed() })
    }
}
