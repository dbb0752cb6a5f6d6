//! An unfinished rebase or cherry-pick holds commands, which the user's `--continue` would run
//! unconfined. They work while the run lasts, and are taken out when it ends.

use std::io;
use std::path::Path;

use super::files::{self, Kind};
use crate::changes::journal;
use crate::contract::Contract;
use crate::contract::checked::is_named;
use crate::contract::git_config;

/// Returns a warning for each file that had to be changed, or could not be.
pub fn disarm(journal: &Path, contract: &Contract) -> io::Result<Vec<String>> {
    let mut warnings = Vec::new();
    journal::each_touched_in(journal, &["rebase-merge", "sequencer"], |path| {
        if contract.checks.lifts(path) {
            return;
        }
        match disarm_file(path) {
            Ok(None) => {}
            Ok(Some(done)) => warnings.push(format!(
                "{} {done}, since `--continue` would have run a command outside the sandbox",
                path.display()
            )),
            Err(error) => warnings.push(format!(
                "cannot check {}: {error}. Read it before you continue that rebase",
                path.display()
            )),
        }
    })?;
    Ok(warnings)
}

fn disarm_file(path: &Path) -> io::Result<Option<&'static str>> {
    let names = ["git-rebase-todo", "strategy", "opts"];
    if !names.iter().any(|name| is_named(path, name)) || files::kind(path)? != Some(Kind::File) {
        return Ok(None);
    }
    let content = match files::read(path) {
        Ok(content) if is_named(path, "git-rebase-todo") => return disarm_todo(path, &content),
        Ok(content) => String::from_utf8_lossy(&content).into_owned(),
        Err(_) => return files::remove(path).map(|()| Some("could not be read and was removed")),
    };
    // Git runs `git-merge-STRATEGY`, which is a path if the name has a slash.
    let strategies = if is_named(path, "strategy") {
        vec![content]
    } else {
        let settings = git_config::parse(&content).into_iter();
        settings.filter(|it| it.key == "strategy").map(|it| it.value).collect()
    };
    if strategies.iter().any(|name| name.contains('/')) {
        return files::remove(path).map(|()| Some("was removed"));
    }
    Ok(None)
}

fn disarm_todo(path: &Path, content: &[u8]) -> io::Result<Option<&'static str>> {
    let mut disarmed = Vec::new();
    for line in content.split_inclusive(|&byte| byte == b'\n') {
        let command = line.trim_ascii_start();
        if command.starts_with(b"exec") || command.starts_with(b"x") {
            disarmed.extend(b"# ");
        }
        disarmed.extend(line);
    }
    if disarmed == content {
        return Ok(None);
    }
    files::replace(path, &disarmed)?;
    Ok(Some("had its `exec` lines made into comments"))
}
