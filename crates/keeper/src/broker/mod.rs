//! The broker: threads in the keeper that answer the agent's write-intent calls.
//! It copies a call's arguments once, decides from the contract, and performs the call itself.
//! A call is left to the kernel only where Landlock would refuse the worst that a race could make of it.

pub mod call;
pub mod caller;
mod judge;
mod locate;
mod metadata;
mod names;
mod network;
mod open;
mod rename;
mod sockets;
mod terminals;

use std::collections::HashSet;
use std::os::fd::{OwnedFd, RawFd};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock, RwLock};
use std::time::Duration;
use std::{io, thread};

use nix::errno::Errno;
use nix::unistd::Pid;

use super::journal::Journal;
use crate::contract::Contract;
use crate::plan::Launch;
use crate::plan::policy::Network;
use crate::receipt::Operation;
use call::Call;
use caller::Caller;
use stockade_keeper::sys::lock;
use stockade_keeper::sys::notify::{Listener, Notification};

/// A call that blocks keeps its thread, and another thread is started for the rest.
const MAX_THREADS: usize = 256;
const MAX_WAITING: usize = 192;
const SPARE_THREADS: usize = 4;
/// The first and the longest pause before a call that would block is tried again.
const RETRY: std::ops::Range<Duration> = Duration::from_micros(500)..Duration::from_millis(50);

enum Reply {
    Done,
    /// Let the kernel perform the call.
    Proceed,
    /// The call would block. Nothing is held while it waits.
    Wait,
    /// Give up waiting, so that the caller can take a signal.
    Interrupt,
    /// Give the caller a descriptor: as the result, or in place of one that it has.
    Give {
        fd: OwnedFd,
        replaced: Option<RawFd>,
        cloexec: bool,
    },
    /// As `Give`, and quicker, for a new file that cannot be executed yet.
    GiveNew {
        fd: OwnedFd,
        cloexec: bool,
    },
}

type Outcome = nix::Result<Reply>;

pub struct Broker {
    listener: Listener,
    contract: Contract,
    journal: Arc<Journal>,
    /// Held from a look-up to the act: alone by what moves a name, shared by all else.
    names: RwLock<()>,
    /// Shared while the broker may still have open a new file that its caller has too.
    giving: RwLock<()>,
    /// The files that the caller's output goes to, which it may open again.
    outputs: Vec<(u64, u64)>,
    shared_protected: OnceLock<HashSet<(u64, u64)>>,
    /// The directories made in Markdown-only regions, which unlike the others may be altered.
    made_directories: Mutex<HashSet<(u64, u64)>>,
    terminals: Mutex<locate::Held>,
    sockets: Mutex<sockets::Sockets>,
    /// Present if the network is restricted.
    fence: Option<network::Fence>,
    callers: caller::Recent,
    threads: AtomicUsize,
    idle: AtomicUsize,
    waiting: AtomicUsize,
}

impl Broker {
    pub fn start(
        listener: Listener,
        launch: &Launch,
        journal: Arc<Journal>,
    ) -> io::Result<Arc<Self>> {
        // The threads share one umask, so each call applies its caller's by hand.
        nix::sys::stat::umask(nix::sys::stat::Mode::empty());
        let broker = Arc::new(Self {
            listener,
            contract: launch.contract.clone(),
            fence: (launch.network != Network::Open)
                .then(|| network::Fence::new(launch.allow_hosts.clone(), launch.port)),
            journal,
            names: RwLock::new(()),
            giving: RwLock::new(()),
            outputs: open::outputs(),
            shared_protected: OnceLock::new(),
            made_directories: Mutex::default(),
            terminals: Mutex::default(),
            sockets: Mutex::default(),
            callers: caller::Recent::default(),
            threads: AtomicUsize::new(0),
            idle: AtomicUsize::new(0),
            waiting: AtomicUsize::new(0),
        });
        broker.add_thread().map(|()| broker)
    }

    /// Waits for the calls in progress, and lets no other begin.
    pub fn halt(&self) {
        std::mem::forget(self.names.write());
    }

    fn add_thread(self: &Arc<Self>) -> io::Result<()> {
        let broker = Arc::clone(self);
        self.idle.fetch_add(1, Ordering::SeqCst);
        let started = thread::Builder::new().stack_size(512 << 10).spawn(move || broker.serve());
        match started {
            Ok(_) => self.threads.fetch_add(1, Ordering::SeqCst),
            Err(_) => self.idle.fetch_sub(1, Ordering::SeqCst),
        };
        started.map(drop)
    }

    fn serve(self: Arc<Self>) {
        while let Some(notification) = self.listener.receive() {
            let was_last = self.idle.fetch_sub(1, Ordering::SeqCst) == 1;
            if was_last && self.threads.load(Ordering::SeqCst) < MAX_THREADS {
                // Without another thread, calls only queue for longer.
                let _ = self.add_thread();
            }
            self.answer(&notification);
            let rejoin = |idle| (idle < SPARE_THREADS).then_some(idle + 1);
            if self.idle.fetch_update(Ordering::SeqCst, Ordering::SeqCst, rejoin).is_err() {
                break;
            }
        }
        self.threads.fetch_sub(1, Ordering::SeqCst);
    }

    fn answer(&self, notification: &Notification) {
        let (id, listener) = (notification.id, &self.listener);
        let caller = Caller {
            tid: Pid::from_raw(notification.pid as i32),
            id,
            listener,
            recent: &self.callers,
        };
        let handle = || match call::decode(&caller, &notification.data) {
            Ok(call) => self.perform_patiently(&caller, &call),
            Err(Errno::EPERM) => self.uninspectable(),
            Err(errno) => Err(errno),
        };
        // A fault in the broker fails the call rather than leaving the caller to wait.
        match std::panic::catch_unwind(std::panic::AssertUnwindSafe(handle))
            .unwrap_or(Err(Errno::EIO))
        {
            Ok(Reply::Done) => listener.answer(id, Ok(0)),
            Ok(Reply::Proceed) => listener.proceed(id),
            Ok(Reply::Interrupt) => listener.interrupt(id),
            Ok(Reply::Wait) => listener.answer(id, Err(Errno::EAGAIN)),
            Ok(Reply::Give { fd, replaced, cloexec }) => {
                let given = listener.give(id, fd, replaced, cloexec);
                listener
                    .answer(id, given.map(|number| if replaced.is_some() { 0 } else { number }));
            }
            Ok(Reply::GiveNew { fd, cloexec }) => {
                let _giving = self.giving.read();
                listener.answer_with(id, fd, cloexec);
            }
            Err(errno) => listener.answer(id, Err(errno)),
        }
    }

    /// A process that has made itself non-dumpable hides its arguments.
    fn uninspectable(&self) -> Outcome {
        self.journal.deny(Operation::Unknown, "(a process that cannot be inspected)".as_ref());
        Err(Errno::EACCES)
    }

    fn perform_patiently(&self, caller: &Caller, call: &Call) -> Outcome {
        let mut outcome = self.perform(caller, call);
        if matches!(outcome, Ok(Reply::Wait)) {
            let has_room = self.waiting.fetch_add(1, Ordering::SeqCst) < MAX_WAITING;
            let mut pause = RETRY.start;
            while has_room && matches!(outcome, Ok(Reply::Wait)) {
                thread::sleep(pause);
                pause = RETRY.end.min(2 * pause);
                outcome = match caller.check() {
                    Ok(()) if caller.is_signalled() => Ok(Reply::Interrupt),
                    waiting => waiting.and_then(|()| self.perform(caller, call)),
                };
            }
            self.waiting.fetch_sub(1, Ordering::SeqCst);
        }
        outcome
    }

    fn perform(&self, caller: &Caller, call: &Call) -> Outcome {
        // This may block, and touches no name.
        if let Some(outcome) = self.fenced(caller, call) {
            return outcome;
        }
        let moves = matches!(call, Call::Rename { .. } | Call::Bind { .. });
        let _alone = moves.then(|| self.names.write());
        let _shared = (!moves).then(|| self.names.read());
        match call {
            Call::Open { at, flags, mode } => self.open(caller, at, *flags, *mode),
            Call::MakeDirectory { at, mode } => self.make_directory(caller, at, *mode),
            Call::MakeNode { at, mode } => self.make_node(caller, at, *mode),
            Call::Symlink { at, target } => self.symlink(caller, at, target),
            Call::Remove { at, directory } => self.remove(caller, at, *directory),
            Call::Rename { from, to, flags } => self.rename(caller, from, to, *flags),
            Call::Link { from, to, follow } => self.link(caller, from, to, *follow),
            Call::Change { at, follow, change } => self.change(caller, at, *follow, change),
            Call::Socket { kind, protocol, .. } => self.socket(*kind, *protocol),
            Call::Listen(_) => Ok(Reply::Proceed),
            Call::Bind { fd, address, length } => self.bind(caller, *fd, *address, *length),
            Call::Connect { fd, address, length } => self.connect(caller, *fd, *address, *length),
        }
    }
}
