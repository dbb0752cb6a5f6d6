//! Starts the agent: a fork of the keeper that narrows itself and then becomes the command.

use std::ffi::{CString, OsStr};
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;

use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{self, Pid};

use super::landlock::Layer;
use super::{protocol, seccomp};
use crate::error::{Code, Context, Error, Result};
use crate::plan::Launch;
use crate::sys::{process, security};

/// Returns once the command is running. `layer` is `None` for an unconfined run.
pub fn start(launch: &Launch, layer: Option<Layer>) -> Result<Pid> {
    let (mut ours, theirs) = UnixStream::pair().step("create a socket pair")?;
    let child = move || {
        let Err(error) = become_command(launch, layer, &theirs);
        let _ = protocol::send(&theirs, &error);
    };
    let pid = process::fork(child).step("fork the agent")?;

    // The agent stays in the caller's process group, where the terminal's signals arrive.
    // The keeper leaves it, so that killing that group leaves someone to clean up.
    unistd::setpgid(Pid::from_raw(0), Pid::from_raw(0)).step("leave the process group")?;
    let _ = ours.write_all(&[0]);
    // The socket closes on exec, and holds an error otherwise.
    let mut failure = Vec::new();
    let _ = ours.read_to_end(&mut failure);
    if failure.is_empty() {
        return Ok(pid);
    }
    let _ = process::wait(Some(pid), 0);
    Err(serde_json::from_slice(&failure).step("read the agent's set-up error")?)
}

fn become_command(
    launch: &Launch,
    layer: Option<Layer>,
    mut keeper: &UnixStream,
) -> Result<std::convert::Infallible> {
    prctl::set_pdeathsig(Signal::SIGKILL).step("tie the agent to the keeper")?;
    if let Some(layer) = layer {
        layer.enforce().step("enforce the agent's Landlock rules")?;
        let program = seccomp::program().step("build the seccomp filter")?;
        security::install_filter(&program).step("install the seccomp filter")?;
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
