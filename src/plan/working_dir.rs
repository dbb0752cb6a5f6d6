//! Lets the CLI's own flag for its working directory, such as Codex's `--cd`, choose the workspace.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::host::Host;
use crate::contract::Contract;
use crate::error::{Code, Result};
use crate::harness::Harness;
use crate::harness::invocation::Invocation;
use crate::text::shell_quote;

/// The flag, and its value.
fn named(call: &Invocation) -> Option<(String, PathBuf)> {
    let flags = &call.harness.workspace.dir_flags;
    let item = call.args.items.iter().rfind(|item| item.is_flag(flags))?;
    Some((item.flag.clone()?, item.value.clone()?.into()))
}

/// The directory that `command` names, with its links, if it exists. The CLI will start there and not where the
/// caller is, so the relative paths that start at the caller are spelt out.
pub fn choose(harness: &Harness, command: &mut Vec<OsString>, host: &Host) -> Option<PathBuf> {
    let mut call = Invocation::new(harness, command);
    let as_named = host.cwd.join(named(&call)?.1);
    let dir = as_named.canonicalize().ok().filter(|dir| dir.is_dir())?;
    let files = &harness.files;
    for item in &mut call.args.items {
        if item.is_flag(&harness.workspace.dir_flags) {
            item.edit_values(|_| dir.clone().into());
        } else if files.start_at_caller
            && (item.is_flag(&files.read_flags) || item.is_flag(&files.write_flags))
        {
            let is_list = item.is_flag(&files.comma_flags);
            item.edit_values(|value| spell_out(value, is_list, &host.cwd));
        }
    }
    for word in call.program.iter_mut().filter(|word| word.as_bytes().contains(&b'/')) {
        if host.cwd.join(&word).is_file() {
            *word = host.cwd.join(&word).into();
        }
    }
    *command = call.argv();
    Some(as_named)
}

fn spell_out(value: &OsStr, is_list: bool, start: &Path) -> OsString {
    let parts = value.as_bytes().split(|&byte| is_list && byte == b',');
    let parts: Vec<_> =
        parts.map(|part| start.join(OsStr::from_bytes(part)).into_os_string()).collect();
    parts.join(OsStr::new(","))
}

/// Where stockade's own options chose the workspace, the call may have asked for another.
pub fn check(
    harness: Option<&Harness>,
    command: &[OsString],
    workspace: &Path,
    is_through_shim: bool,
    granted: &Contract,
    host: &Host,
    warnings: &mut Vec<String>,
) -> Result<()> {
    let Some(harness) = harness else { return Ok(()) };
    let Some((flag, path)) = named(&Invocation::new(harness, command)) else {
        if is_through_shim && host.cwd != *workspace {
            warnings.push(format!(
                "the call was made in {}, and the shim's options make the CLI work in {}",
                host.cwd.display(),
                workspace.display()
            ));
        }
        return Ok(());
    };
    // The CLI reports a missing directory.
    let Ok(dir) = workspace.join(path).canonicalize() else { return Ok(()) };
    if dir.starts_with(workspace) || granted.grant_for(&dir).is_some() {
        return Ok(());
    }
    Err(Code::InvalidArguments.error(
        format!("`{flag}` names {}, but the workspace is {}", dir.display(), workspace.display()),
        format!(
            "Start a run with no -C or contract, so that `{flag}` chooses the workspace. Or add `-w {}`.",
            shell_quote(&dir.to_string_lossy())
        ),
    ))
}
