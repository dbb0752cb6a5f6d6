//! The broker: threads in the keeper that answer the agent's write-intent calls.
//!
//! Each call takes the same steps. `decode` copies its arguments once. `judge` decides from the
//! rules, and changes nothing. `note` journals what is about to change. `check` asks the supervisor,
//! if the path is a watched one. `act` performs the call on the very files that were judged, and
//! decides nothing.

mod act;
mod action;
mod blocking;
mod call;
mod caller;
mod check;
mod claim;
mod connecting;
mod decode;
mod gate;
mod inspection;
mod inventory;
mod judge;
mod note;
mod pool;
mod resolve;

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::epoll::{Epoll, EpollCreateFlags};
use nix::sys::stat::{Mode, umask};
use nix::unistd::Pid;

use crate::confine::trapped::STAGED_DESCRIPTOR;
use crate::protocol::{Brokering, Intent, Refusal, Terms, Trap};
use crate::record::denials::Denials;
use crate::record::entry::Operation;
use crate::record::journal::Journal;
use crate::record::originals::{NoteError, Originals};
use crate::record::scratch::Scratch;
use crate::rules::Rules;
use crate::sys::lock;
use crate::sys::notify::{Listener, Notification};
use crate::sys::ptrace::{ERESTARTSYS, SystemCall};
use crate::tracer::{BlockedCall, Request, Tracer, is_among};
use act::Actor;
use action::{Action, Rejection, Reply};
use blocking::Blocked;
use call::{At, Call};
pub use caller::read_memory;
use caller::{Caller, Callers};
use check::Checks;
use connecting::Attempt;
use gate::Gate;
use inventory::Inventory;
use judge::Judge;
use note::Notes;
use resolve::ResolvedPath;

pub struct Broker {
    /// Each call is judged by one version of these.
    terms: Mutex<Arc<Terms>>,
    judged: Option<Vec<Trap>>,
    inventory: Inventory,
    record: Record,
    callers: Callers,
    gate: Gate,
    blocked: Blocked,
    /// The blocking connections that are under way, and an epoll set of their sockets.
    attempts: Mutex<Vec<Attempt>>,
    answers: Epoll,
    pub tracer: Tracer,
}

struct Record {
    originals: Originals,
    scratch: Scratch,
    denials: Denials,
}

impl Broker {
    pub fn start(
        listener: Listener,
        rules: Rules,
        Brokering { fence, traps, judged }: Brokering,
        journal: &Arc<Journal>,
        originals: Originals,
    ) -> io::Result<Arc<Self>> {
        // The threads share one umask, so each call applies its caller's by hand.
        umask(Mode::empty());
        let listener = Arc::new(listener);
        let (scratch, denials) = (Scratch::new(journal.clone()), Denials::new(journal.clone()));
        let broker = Arc::new(Self {
            tracer: Tracer::new(listener.clone(), traps),
            inventory: Inventory::new(&rules.hidden_links)?,
            terms: Mutex::new(Arc::new(Terms { rules, fence })),
            judged,
            record: Record { originals, scratch, denials },
            callers: Callers::new(listener.clone()),
            gate: Gate::default(),
            blocked: Blocked::new()?,
            attempts: Mutex::default(),
            answers: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
        });
        let serving = broker.clone();
        pool::start(listener, move |call, is_ready| serving.answer(call, is_ready))?;
        Ok(broker)
    }

    /// Landlock's layers stay as they are, so this allows nothing that the keeper's own refuses.
    pub fn widen(&self, mut wider: Terms) {
        let mut terms = lock(&self.terms);
        wider.rules.claimed = terms.rules.claimed.clone();
        self.record.originals.questions.watch(&wider.rules.watched.paths);
        self.record.scratch.keep(|path| wider.rules.keeps_file(path));
        *terms = Arc::new(wider);
    }

    pub fn take_refusals(&self) -> Vec<Refusal> {
        self.record.denials.take_recent()
    }

    /// Ends the waits whose callers have died or have a signal. Returns when to do so again.
    pub fn check_blocked_calls(&self) -> Option<Instant> {
        self.blocked.check(&self.callers, &self.tracer).or(self.end_attempts(true))
    }

    /// Waits for the changes in progress and lets no other begin. Then it completes the record.
    pub fn stop(&self) {
        // This comes first, since a call may be waiting in the gate for the supervisor's answer.
        self.record.originals.close();
        self.gate.close();
        self.record.scratch.sweep();
        for object in lock(&self.inventory.ipc).drain() {
            // Most are gone already.
            let _ = object.remove();
        }
        self.record.denials.write_final_counts();
    }

    fn answer(&self, notification: &Notification, is_ready: &mut dyn FnMut()) {
        let (id, thread) = (notification.id, Pid::from_raw(notification.pid as i32));
        let call =
            SystemCall { number: notification.data.nr.into(), arguments: notification.data.args };
        let (caller, listener) = (self.callers.get(id, thread), &self.callers.listener);
        self.tracer.note_new_call(thread);
        // A fault in the broker fails the call rather than leaving the caller to wait.
        let handled = catch_unwind(AssertUnwindSafe(|| self.handle(id, &caller, &call)));
        let handled = handled.unwrap_or(Err(Errno::EIO.into()));
        if let Err(Rejection::Refused(operation, target)) = &handled {
            self.record.denials.add(*operation, target);
            self.record.originals.questions.note_refused(thread);
        }
        is_ready();
        match handled {
            Ok(Reply::Return(value)) => listener.succeed(id, value),
            Ok(Reply::Proceed) => listener.proceed(id),
            Ok(Reply::ProceedAndBlock { socket }) => {
                self.tracer.note_blocked(thread, BlockedCall { call, socket });
                listener.proceed(id);
            }
            Ok(Reply::Interrupted) => {
                self.tracer.note_blocked(thread, BlockedCall { call, socket: None });
                listener.fail(id, ERESTARTSYS);
            }
            Ok(Reply::Connecting(socket)) => {
                self.wait_for_host(Attempt { id, thread, call, socket, since: Instant::now() });
            }
            Ok(Reply::ProceedAfter(task)) => {
                self.tracer.request(Request { id, caller: thread, task })
            }
            Err(Rejection::Fails(errno)) => listener.fail(id, errno as i32),
            // Each is the errno that the kernel has for someone else's process, or file.
            Err(Rejection::Refused(Operation::Process, _)) => listener.fail(id, libc::EPERM),
            Err(Rejection::Refused(..)) => listener.fail(id, libc::EACCES),
        }
    }

    fn handle(&self, id: u64, caller: &Caller, call: &SystemCall) -> Result<Reply, Rejection> {
        let terms = lock(&self.terms).clone();
        if let Some(judged) = &self.judged {
            let Self { inventory, record: Record { scratch, denials, .. }, .. } = self;
            let judge = Judge { rules: &terms.rules, fence: None, inventory, scratch, caller };
            let read = decode::decode_read(caller, call);
            let executes = matches!(call.number, libc::SYS_execve | libc::SYS_execveat);
            let reply = read.and_then(|it| judge::trace_read(&judge, &it, executes, denials));
            if !is_among(judged, call) {
                return Ok(reply.unwrap_or(Reply::Proceed));
            }
        }
        let call = match decode::decode(caller, call) {
            // A process that has made itself non-dumpable hides its arguments.
            Err(Errno::EPERM) => {
                return Err(Rejection::Refused(Operation::Unknown, caller::UNINSPECTABLE.into()));
            }
            decoded => decoded?,
        };
        let is_by_writer =
            matches!(call, Call::Change { at: At::Descriptor(fd), .. } if caller.writes_to(fd));
        let of_call = self.record.originals.of_call(id, is_by_writer);
        let mut notes = Notes { rules: &terms.rules, call: of_call, may_wait: true };
        loop {
            let mut progress = self.attempt(&terms, caller, &call, &mut notes)?;
            if let act::Progress::Blocks(wait) = progress {
                progress = self.blocked.wait(caller, wait)?;
            }
            match progress {
                act::Progress::Done(reply) => return Ok(reply),
                act::Progress::NeedsCopy { target, operation } => {
                    match self.unshare(caller, &target) {
                        // The file cannot be read, its directory cannot be written, or its file system
                        // has no `O_TMPFILE`.
                        Err(Errno::EACCES | Errno::EOPNOTSUPP) => {
                            return Err(Rejection::Refused(operation, target.path));
                        }
                        unshared => unshared?,
                    }
                }
                act::Progress::Again | act::Progress::Blocks(_) => {}
            }
        }
    }

    fn unshare(&self, caller: &Caller, target: &ResolvedPath) -> nix::Result<()> {
        let copy = act::unshare::copy(target)?;
        let _alone = self.gate.enter(true)?;
        let actor = Actor { inventory: &self.inventory, scratch: &self.record.scratch, caller };
        act::unshare::install(&actor, target, &copy)
    }

    fn attempt(
        &self,
        Terms { rules, fence }: &Terms,
        caller: &Caller,
        call: &Call,
        notes: &mut Notes,
    ) -> Result<act::Progress, Rejection> {
        let Self { inventory, record: Record { originals, scratch, .. }, .. } = self;
        let judge = Judge { rules, fence: fence.as_ref(), inventory, scratch, caller };
        let actor = Actor { inventory, scratch, caller };
        let checks = Checks { rules, questions: &originals.questions, caller };
        // If the descriptor is open for writing, the program has its own use for that number.
        if let Call::Write { address, length } = *call
            && caller.flags_of(STAGED_DESCRIPTOR).is_ok_and(|it| !it.intersects(OFlag::O_ACCMODE))
        {
            let _alone = self.gate.enter(true)?;
            let target = ResolvedPath::of_descriptor(caller.file(STAGED_DESCRIPTOR)?)?;
            if let Err(NoteError::Failed(errno)) = notes.alteration(&target, Intent::Write) {
                return Err(errno.into());
            }
            return checks.write(&target, address, length).map(act::Progress::Done);
        }
        // These name no file, so they need no turn at the gate and leave no note.
        if let Some(action) = judge.decide_unless_on_files(call)? {
            return Ok(actor.perform(action)?);
        }

        let mut alone = call.moves_names();
        let mut saved_move = None;
        loop {
            let mut turn = self.gate.enter(alone)?;
            let mut action = judge.decide(call)?;
            if action.must_run_alone() && !alone {
                alone = true;
                continue;
            }
            if let Action::Claim(action) = action {
                return claim::perform(rules, &originals.questions, &actor, *action);
            }
            // A rename is judged again after its originals are saved. It then keeps its turn, or a
            // tree that goes on growing would never move.
            notes.may_wait = saved_move.is_some() && saved_move == action.moved_paths();
            match notes.write(&action) {
                Ok(()) => {}
                Err(NoteError::Failed(errno)) => return Err(errno.into()),
                Err(NoteError::WouldWait) => {
                    let left_turn = turn.leave();
                    notes.may_wait = true;
                    if let Err(NoteError::Failed(errno)) = notes.write(&action) {
                        return Err(errno.into());
                    }
                    saved_move = action.moved_paths();
                    match self.gate.reenter(left_turn)? {
                        Some(same_turn) => turn = same_turn,
                        None => continue,
                    }
                }
            }
            // This follows the notes, since the answer about a directory can add to what is watched.
            if !checks.needed_for(&action).is_empty() {
                if !alone {
                    alone = true;
                    continue;
                }
                action = checks.apply(action)?;
            }
            let progress = actor.perform(action);
            drop(turn);
            return Ok(progress?);
        }
    }
}
