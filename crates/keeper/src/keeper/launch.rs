//! The launch. Each step gives something up, so their order matters.

use std::fs::File;
use std::io::BufReader;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{self, AccessFlags, Pid};

use crate::agent::Starting;
use crate::broker::{self, Broker};
use crate::confine::landlock::Layers;
use crate::confine::privileges;
use crate::failure::{During, Result, Step};
use crate::protocol::{self, Assignment, Brokering, Go, Report, Stocked};
use crate::record::journal::Journal;
use crate::record::originals::Originals;
use crate::record::questions::Questions;
use crate::rules::{Permit, Rules};
use crate::sys::{fd, signals};
use crate::tracer::Tracer;

/// A confined agent that has executed its command.
pub struct Launched<'a> {
    pub supervisor: BufReader<&'a UnixStream>,
    pub supervisor_pid: Pid,
    pub signals: SignalFd,
    pub stop_fifo: File,
    pub journal: Arc<Journal>,
    pub broker: Option<Arc<Broker>>,
    pub agent: Pid,
    pub timeout_at: Option<Instant>,
}

pub fn launch(socket: &UnixStream) -> Result<Launched<'_>> {
    // This much needs no assignment, and is done while the supervisor plans.
    let supervisor_pid = unistd::getppid();
    let signals = take_over_signals()?;
    prctl::set_name(super::NAME).during("name the keeper")?;
    prctl::set_child_subreaper(true).during("become a subreaper")?;
    privileges::drop_bounding_set()?;

    let ([question_socket, notice_socket], named) = receive_descriptors(socket)?;
    let mut supervisor = BufReader::new(socket);
    let assignment: Assignment = protocol::receive(&mut supervisor).during("receive the plan")?;

    // The run's files are opened now, since Landlock is about to put them out of reach.
    let Assignment { stop_fifo, journal, .. } = &assignment;
    let opened = File::options().read(true).write(true).open(stop_fifo);
    let stop_fifo = opened.during(Step::OpenRunFile(stop_fifo.clone()))?;
    let journal = Arc::new(Journal::open(journal).during(Step::OpenRunFile(journal.clone()))?);
    journal.set_limit(assignment.journal_limit);
    let mut originals = None;
    if assignment.brokering.is_some() {
        let (workspace, watched) = (&assignment.command.workspace, &assignment.rules.watched);
        let questions = Questions::new(question_socket.into(), workspace.clone(), watched.clone());
        originals = Some(Originals::new(Arc::clone(&journal), questions, notice_socket.into()));
    }

    // The grants are opened while root can still reach them all.
    let mut layers = None;
    if let Some(landlock) = assignment.landlock {
        let mut built = Layers::build(&assignment.rules, landlock, assignment.brokering.as_ref())?;
        // The supervisor makes the spares meanwhile.
        for dir in &assignment.rules.spares {
            let Stocked {} = protocol::receive(&mut supervisor).during("wait for the spares")?;
            built.allow_spares_in(dir)?;
        }
        layers = Some(built);
    }
    // Changing the user takes a capability. The broker must have none, or it would lend it to the agent.
    if let Some(user) = assignment.user {
        privileges::switch_to(user)?;
    }
    privileges::drop_capabilities()?;
    unistd::chdir(&assignment.command.workspace).during(Step::EnterWorkspace)?;
    check_write_permissions(&assignment, socket)?;

    // The keeper's layer comes before the fork. That puts the agent's inside it, without which the
    // broker could not read the agent's memory.
    let mut agent_layer = None;
    if let Some(Layers { keeper, agent }) = layers {
        keeper.enforce("enforce the keeper's Landlock rules")?;
        agent_layer = Some(agent);
    }
    let agent = Starting::fork(&assignment, agent_layer, named)?;
    protocol::send(socket, &Report::Forked(agent.pid.as_raw())).during("tell the supervisor")?;

    // The agent has inherited the caller's group, streams and limits. The keeper now leaves them.
    detach_from_caller()?;
    let timeout = assignment.timeout_ms.map(Duration::from_millis);
    let mut broker = None;
    if let (Some(brokering), Some(originals)) = (assignment.brokering, originals) {
        let rules = assignment.rules;
        broker = Some(start_broker(rules, brokering, &agent, &journal, originals, socket)?);
    } else {
        agent.skip_listener()?;
    }
    release_streams()?;

    let Go = protocol::receive(&mut supervisor).during("wait for the supervisor")?;
    let agent = agent.execute()?;
    let timeout_at = timeout.map(|timeout| Instant::now() + timeout);
    Ok(Launched {
        supervisor,
        supervisor_pid,
        signals,
        stop_fifo,
        journal,
        broker,
        agent,
        timeout_at,
    })
}

fn take_over_signals() -> Result<SignalFd> {
    SigSet::all().thread_block().during("block signals")?;
    signals::restore_default(Signal::SIGCHLD).during("restore SIGCHLD")?;
    let mut watched = Signal::SIGCHLD | Signal::SIGTERM;
    // The terminal's signals reach the keeper only until it has forked the agent, who would miss them.
    for typed in [Signal::SIGINT, Signal::SIGQUIT] {
        if !signals::is_ignored(typed) {
            watched.add(typed);
        }
    }
    SignalFd::with_flags(&watched, SfdFlags::SFD_CLOEXEC).during("create a signalfd")
}

/// Puts the standard streams in place. Returns the sockets for questions and notices, and the rest.
fn receive_descriptors(supervisor: &UnixStream) -> Result<([OwnedFd; 2], Vec<OwnedFd>)> {
    const STEP: &str = "receive the supervisor's descriptors";
    let mut received = fd::receive(supervisor).during(STEP)?;
    let named = received.split_off(received.len().min(5));
    // The kernel drops those that there is no room for.
    let own = received.try_into().map_err(|_| Errno::EMFILE);
    let [stdin, stdout, stderr, questions, notices] = own.during(STEP)?;
    set_streams([&stdin, &stdout, &stderr]).during(STEP)?;
    Ok(([questions, notices], named))
}

fn set_streams([stdin, stdout, stderr]: [&OwnedFd; 3]) -> nix::Result<()> {
    unistd::dup2_stdin(stdin)?;
    unistd::dup2_stdout(stdout)?;
    unistd::dup2_stderr(stderr)
}

/// With the capabilities gone, file permissions may leave less than the grants give.
fn check_write_permissions(assignment: &Assignment, supervisor: &UnixStream) -> Result<()> {
    for grant in &assignment.rules.grants {
        let is_writable = || unistd::access(&grant.path, AccessFlags::W_OK);
        match grant.permit {
            Permit::Read | Permit::Device => {}
            Permit::Own => is_writable().during(Step::WriteOwnDirectory(grant.path.clone()))?,
            Permit::Markdown | Permit::Write => match is_writable() {
                Ok(()) | Err(Errno::ENOENT) => {}
                Err(errno) => {
                    let report =
                        Report::Unwritable { path: grant.path.clone(), errno: errno as i32 };
                    protocol::send(supervisor, &report).during("warn the supervisor")?;
                }
            },
        }
    }
    Ok(())
}

fn detach_from_caller() -> Result<()> {
    // Killing the caller's process group must leave someone to clean up.
    unistd::setpgid(Pid::from_raw(0), Pid::from_raw(0)).during("leave the process group")?;
    // The agent may raise its own limits this far, and the broker has to keep up with it.
    for resource in [Resource::RLIMIT_NOFILE, Resource::RLIMIT_FSIZE] {
        let (_, hard) = getrlimit(resource).during("read the keeper's limits")?;
        // A container may refuse even this. The broker then meets the lower limit, and says so.
        let _ = setrlimit(resource, hard, hard);
    }
    Ok(())
}

fn start_broker(
    rules: Rules,
    brokering: Brokering,
    agent: &Starting,
    journal: &Arc<Journal>,
    originals: Originals,
    supervisor: &UnixStream,
) -> Result<Arc<Broker>> {
    let listener = agent.take_listener()?;
    // The broker reads its callers' arguments from their memory. Until it executes the command,
    // the agent has this program's addresses, so any of them will do for a trial.
    broker::read_memory(agent.pid, super::NAME.as_ptr() as u64, &mut [0])
        .during(Step::ReadAgentMemory)?;
    if let Err(errno) = Tracer::check_host(agent.pid) {
        let report = Report::Untraced { errno: errno as i32 };
        protocol::send(supervisor, &report).during("warn the supervisor")?;
    }
    Broker::start(listener, rules, brokering, journal, originals).during("start the broker")
}

/// The caller's pipes must close when the agent's tree and the supervisor are gone.
fn release_streams() -> Result<()> {
    const STEP: &str = "release the standard streams";
    let null = File::options().read(true).write(true).open("/dev/null").during(STEP)?.into();
    set_streams([&null; 3]).during(STEP)
}
