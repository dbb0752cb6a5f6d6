//! Between a plan and the keeper's crate: what the keeper is told, and its failures in the user's words.

use std::ffi::{CString, NulError};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use nix::errno::Errno;
use stockade_keeper::failure::{Failure, Step};
use stockade_keeper::protocol::{Assignment, Brokering, Command, Landlock, User};
use stockade_keeper::rules::Rules;

use super::filter;
use crate::error::{Code, Context, Error, Result};
use crate::plan::enforcement::{Kernel, Mode, no_broker};
use crate::plan::{Launch, fence, private_files};
use crate::session::RunDir;

const AS_OWNER: &str = "As root, add --user with its owner's id: the agent has no capabilities.";

pub fn assignment(launch: &Launch, run: &RunDir) -> Result<Assignment> {
    let has_scopes = Kernel::probe().scopes;
    let landlock = launch.enforcement.landlock_abi.map(|abi| Landlock { abi, has_scopes });
    let mut rules = private_files::rules_of(&launch.contract);
    rules.widenable = launch.widenable().map(Into::into);
    let brokering = match launch.enforcement.mode {
        Mode::Full => Some(brokering(launch, &rules)),
        Mode::Landlock | Mode::None => None,
    };
    let filter = match landlock {
        Some(landlock) => filter::program(&rules, landlock, brokering.as_ref())
            .map_err(io::Error::other)
            .step("build the seccomp filter")?,
        None => Vec::new(),
    };
    Ok(Assignment {
        command: command(launch).map_err(|_| {
            Code::InvalidArguments.error("an argument holds a NUL byte", "Remove it.")
        })?,
        user: launch.user.map(|user| User { uid: user.uid, gid: user.gid }),
        rules,
        landlock,
        filter,
        brokering,
        timeout_ms: launch.timeout_ms,
        stop_fifo: run.keeper(),
        journal: run.journal(),
        journal_limit: launch.journal_limit,
    })
}

fn brokering(launch: &Launch, rules: &Rules) -> Brokering {
    let (fence, traps) = (fence::of(launch), filter::traps(rules));
    if launch.trace_reads {
        Brokering { fence, traps: filter::with_reads(filter::traps(rules)), judged: Some(traps) }
    } else {
        Brokering { fence, traps, judged: None }
    }
}

fn command(launch: &Launch) -> std::result::Result<Command, NulError> {
    let (mut argv, mut env) = (Vec::new(), Vec::new());
    for argument in &launch.argv {
        argv.push(CString::new(argument.as_bytes())?);
    }
    for (name, value) in &launch.env {
        env.push(CString::new([name.as_bytes(), b"=", value.as_bytes()].concat())?);
    }
    let program = CString::new(launch.program.as_os_str().as_bytes())?;
    let descriptors = launch.descriptors.clone();
    Ok(Command { workspace: launch.workspace.clone(), program, argv, env, descriptors })
}

fn agent_uid(launch: &Launch) -> u32 {
    launch.user.map_or(nix::unistd::geteuid().as_raw(), |user| user.uid)
}

/// `None` for a grant that the user did not ask for.
pub fn unwritable_warning(launch: &Launch, path: &Path, errno: Errno) -> Option<String> {
    let mut grants = launch.contract.grants.iter();
    if !grants.any(|grant| grant.path == path && grant.source.is_explicit()) {
        return None;
    }
    Some(format!("uid {} cannot write {}: {errno}. {AS_OWNER}", agent_uid(launch), path.display()))
}

pub fn untraced_warning(errno: Errno) -> String {
    format!(
        "the agent cannot be traced ({errno}), so a signal can make one of its writes fail with EINTR. \
         Allow `ptrace` in the container's seccomp profile."
    )
}

pub fn launch_error(launch: &Launch, Failure { step, errno }: Failure) -> Error {
    let (uid, cause) = (agent_uid(launch), io::Error::from_raw_os_error(errno));
    match (step, Errno::from_raw(errno)) {
        (Step::OpenRunFile(path), _) => Error::in_store("open", &path, cause),
        (Step::EnterWorkspace, errno) => Code::InvalidArguments.error(
            format!("uid {uid} cannot enter the workspace {}: {errno}", launch.workspace.display()),
            format!("Check its permissions. {AS_OWNER}"),
        ),
        (Step::WriteOwnDirectory(path), errno) => Code::StoreFailure.error(
            format!("uid {uid} cannot write {}: {errno}", path.display()),
            "Set STOCKADE_HOME to a directory that this user can reach.",
        ),
        (Step::InstallListener, Errno::EBUSY) => no_broker(
            "a seccomp listener is already installed on this process, and there can be only one",
        ),
        (Step::InstallListener, errno) => no_broker(format!(
            "a seccomp listener cannot be installed ({errno}); it needs Linux 5.19"
        )),
        (Step::ReadAgentMemory, errno) => no_broker(format!(
            "this host does not let a process read its child's memory ({errno}); see kernel.yama.ptrace_scope"
        )),
        (Step::Execute, errno) => execution_error(&launch.program, errno),
        (Step::Other(step), _) => Error::in_step(&step, cause),
    }
}

fn execution_error(program: &Path, errno: Errno) -> Error {
    let what = format!("cannot execute {}: {errno}", program.display());
    if errno == Errno::ENOENT {
        return Code::CommandNotFound
            .error(what, "Check the interpreter that its first line names.");
    }
    Code::CommandNotExecutable.error(
        what,
        "Check its permissions. If it or its interpreter lies outside the grants, add -r for its directory.",
    )
}
