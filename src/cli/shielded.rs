//! The hidden command that stands between a CLI and each program that it starts. It gives up
//! reading the CLI's login, and then becomes the program. See `plan::shield`.

use std::convert::Infallible;
use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use crate::error::{Code, Context, Result};
use stockade_keeper::sys::shield::limit_reads_to;

/// If any step fails, the program is not run.
pub fn execute(arguments: &[OsString]) -> Result<Infallible> {
    let [list, program, arguments @ ..] = arguments else {
        let remedy = "This command is for stockade's own use.";
        return Err(Code::InvalidArguments.error("a list and a program are needed", remedy));
    };
    let list = std::fs::read(list).step("read what this command may read")?;
    let paths = list.split(|&byte| byte == 0).map(|path| Path::new(OsStr::from_bytes(path)));
    limit_reads_to(paths).step("put the login out of this command's reach")?;

    let error = Command::new(program).args(arguments).exec();
    let code = match error.kind() {
        ErrorKind::NotFound => Code::CommandNotFound,
        _ => Code::CommandNotExecutable,
    };
    let what = format!("cannot execute {}: {error}", program.display());
    Err(code.error(what, "Check the shell and the command prefix in the CLI's settings."))
}
