//! Asks a CLI for its version. The program may come from the workspace, so it runs confined.

use std::io::Read;
use std::process::{Command, Stdio};

use crate::error::{Context, Result};

const MAX_OUTPUT: u64 = 4096;

/// `run` is a `stockade run` with its environment and options, which `program` completes.
pub fn ask(mut run: Command, program: &[std::ffi::OsString]) -> Result<Option<String>> {
    let state = tempfile::tempdir().step("create a temporary directory")?;
    run.args(["-q", "--harness", "none", "--policy", "read-only", "--timeout", "60s", "--"]);
    run.args(program).arg("--version").env("STOCKADE_HOME", state.path());
    run.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = run.spawn().step("ask the CLI for its version")?;
    let mut output = Vec::new();
    // The pipe is closed before the wait, which ends a CLI that goes on printing.
    let read = match child.stdout.take() {
        Some(pipe) => pipe.take(MAX_OUTPUT).read_to_end(&mut output),
        None => Ok(0),
    };
    let status = child.wait().step("wait for the CLI's version")?;
    read.step("read the CLI's version")?;
    if !status.success() {
        return Ok(None);
    }
    Ok(find(&String::from_utf8_lossy(&output)).map(Into::into))
}

/// The first word that is a number, less its `v`.
fn find(output: &str) -> Option<&str> {
    let words = output.split_whitespace().map(|word| word.strip_prefix('v').unwrap_or(word));
    let is_plain =
        |word: &&str| word.bytes().all(|b| b.is_ascii_alphanumeric() || b".-+_".contains(&b));
    words.filter(is_plain).find(|word| word.starts_with(|c: char| c.is_ascii_digit()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_version_is_found_whole() {
        assert_eq!(super::find("Hermes Agent v0.19.0 (2026.7.20)\n"), Some("0.19.0"));
        assert_eq!(super::find("codex-cli 0.177.3-alpha.1"), Some("0.177.3-alpha.1"));
        assert_eq!(super::find("unknown option 1/../x"), None);
    }
}
