//! Starts the agent: a fork of the keeper that narrows itself and then becomes the command.

use std::ffi::{CString, OsStr};
use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{self, Pid};

use super::broker::{Broker, caller};
use super::journal::Journal;
use super::landlock::Layer;
use super::{protocol, seccomp};
use crate::error::{Code, Context, Error, Result};
use crate::plan::Launch;
use crate::plan::enforcement::{Mode, no_broker};
use stockade_keeper::sys::notify::Listener;
use stockade_keeper::sys::{fd, process, security};

/// Returns once the command is running, with its broker if it has one.
/// `layer` is `None` for an unconfined run. The command waits until `go` returns.
pub fn start(
    launch: &Launch,
    layer: Option<Layer>,
    journal: &Arc<Journal>,
    go: impl FnOnce() -> Result<()>,
) -> Result<(Pid, Option<Arc<Broker>>)> {
    let (mut ours, theirs) = UnixStream::pair().step("create a socket pair")?;
    let child = move || {
        let Err(error) = become_command(launch, layer, &theirs);
        let _ = protocol::send(&theirs, &error);
    };
    let pid = process::fork(child).step("fork the agent")?;

    // The agent stays in the caller's process group, where the terminal's signals arrive.
    // The keeper leaves it, so that killing that group leaves someone to clean up.
    unistd::setpgid(Pid::from_raw(0), Pid::from_raw(0)).step("leave the process group")?;
    let (mut broker, mut failure) = (None, Vec::new());
    if launch.enforcement.mode == Mode::Full {
        match fd::receive(&ours).step("receive the seccomp listener")? {
            Ok(listener) => {
                check_inspectable(pid)?;
                let started = Broker::start(Listener::adopt(listener), launch, Arc::clone(journal));
                broker = Some(started.step("start the broker")?);
            }
            Err(start_of_error) => failure = start_of_error,
        }
    }
    go()?;
    let _ = ours.write_all(&[0]);
    // The socket closes on exec, and holds an error otherwise.
    let _ = ours.read_to_end(&mut failure);
    if failure.is_empty() {
        return Ok((pid, broker));
    }
    Err(serde_json::from_slice(&failure).step("read the agent's set-up error")?)
}

/// The broker reads its callers' arguments from their memory, which takes the right to trace them.
/// Until it executes the command, the child has this program's addresses.
fn check_inspectable(child: Pid) -> Result<()> {
    caller::read_memory(child, protocol::KEEPER.as_ptr() as u64, &mut [0]).map_err(|errno| {
        no_broker(format!("this host does not let a process read its child's memory ({errno}); see kernel.yama.ptrace_scope"))
    })
}

/// Installs the filter, and sends the keeper its listener if it has one.
fn install_filter(launch: &Launch, keeper: &UnixStream) -> Result<()> {
    let abi = launch.enforcement.landlock_abi.filter(|_| launch.enforcement.mode == Mode::Full);
    let program =
        seccomp::program(abi.map(|abi| (launch, abi))).step("build the seccomp filter")?;
    if abi.is_none() {
        return security::install_filter(&program, 0).map(drop).step("install the seccomp filter");
    }
    let listener = Listener::install(&program).map_err(|errno| match errno {
        Errno::EBUSY => no_broker(
            "a seccomp listener is already installed on this process, and there can be only one",
        ),
        errno => no_broker(format!(
            "a seccomp listener cannot be installed ({errno}); it needs Linux 5.19"
        )),
    })?;
    fd::send(keeper, &[listener.as_fd().as_raw_fd()]).step("hand over the seccomp listener")
}

fn become_command(
    launch: &Launch,
    layer: Option<Layer>,
    mut keeper: &UnixStream,
) -> Result<std::convert::Infallible> {
    prctl::set_pdeathsig(Signal::SIGKILL).step("tie the agent to the keeper")?;
    if let Some(layer) = layer {
        layer.enforce().step("enforce the agent's Landlock rules")?;
        install_filter(launch, keeper)?;
    }
    keeper.read_exact(&mut [0]).step("wait for the keeper")?;
    process::restore_default(Signal::SIGPIPE).step("restore SIGPIPE")?;
    SigSet::empty().thread_set_mask().step("unblock signals")?;
    Err(execute(launch))
}

fn execute(launch: &Launch) -> Error {
    let c = |text: &OsStr| CString::new(text.as_bytes());
    let variables = launch
        .env
        .iter()
        .map(|(name, value)| CString::new([name.as_bytes(), b"=", value.as_bytes()].concat()));
    let argv: Result<Vec<_>, _> = launch.argv.iter().map(|arg| c(arg)).collect();
    let (Ok(program), Ok(argv), Ok(env)) =
        (c(launch.program.as_os_str()), argv, variables.collect::<Result<Vec<_>, _>>())
    else {
        return Code::InvalidArguments.error("an argument holds a NUL byte", "Remove it.");
    };
    let Err(mut errno) = unistd::execve(&program, &argv, &env);
    if errno == Errno::ENOEXEC {
        // As shells do, take a file with no `#!` line for a script.
        let shell = [&[c"sh".to_owned(), program], &argv[1..]].concat();
        Err(errno) = unistd::execve(c"/bin/sh", &shell, &env);
    }
    let what = format!("cannot execute {}: {errno}", launch.program.display());
    match errno {
        Errno::ENOENT => Code::CommandNotFound.error(what, "Check the interpreter that its first line names."),
        _ => Code::CommandNotExecutable.error(
            what,
            "Check its permissions. If it or its interpreter lies outside the grants, add -r for its directory.",
        ),
    }
}
