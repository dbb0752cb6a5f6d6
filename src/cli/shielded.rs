//! The hidden command that stands between a CLI and each program that it starts. It gives up
//! reading the CLI's login, and then becomes the program. See `plan::shield`.

use std::convert::Infallible;
use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;
use stockade_keeper::sys::fd::proc_path;
use stockade_keeper::sys::shield::limit_reads_to;

use crate::error::{Code, Context, Result};

/// If any step fails, the program is not run.
pub fn execute(arguments: &[OsString]) -> Result<Infallible> {
    let [list, program, arguments @ ..] = arguments else {
        let remedy = "This command is for stockade's own use.";
        return Err(Code::InvalidArguments.error("a list and a program are needed", remedy));
    };
    let list = std::fs::read(list).step("read what this command may read")?;
    let paths = list.split(|&byte| byte == 0).map(|path| Path::new(OsStr::from_bytes(path)));
    limit_reads_to(paths.filter_map(hold)).step("put the login out of this command's reach")?;

    let error = Command::new(program).args(arguments).exec();
    let code = match error.kind() {
        ErrorKind::NotFound => Code::CommandNotFound,
        _ => Code::CommandNotExecutable,
    };
    let what = format!("cannot execute {}: {error}", program.display());
    Err(code.error(what, "Check the shell and the command prefix in the CLI's settings."))
}

/// What is missing, or has been replaced with a link, stays unreadable.
fn hold(path: &Path) -> Option<OwnedFd> {
    // Some runs have no `openat2`, so where the path led is looked at afterwards.
    let fd = open(path, OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty()).ok()?;
    (std::fs::read_link(proc_path(&fd)).ok()? == path).then_some(fd)
}
