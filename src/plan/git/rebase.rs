//! The files of an unfinished rebase or cherry-pick from which `--continue` would run a command.

use std::path::Path;

use crate::contract::checked::is_named;
use crate::contract::git_config;

pub const DIRECTORIES: [&str; 2] = ["rebase-merge", "sequencer"];
const TODO: &str = "git-rebase-todo";

pub fn may_hold_commands(path: &Path) -> bool {
    [TODO, "strategy", "opts"].iter().any(|name| is_named(path, name))
        && path.parent().is_some_and(|dir| DIRECTORIES.iter().any(|name| is_named(dir, name)))
}

/// The content with no command in force, or `None` if the file has to go.
pub fn disarmed(path: &Path, content: &[u8]) -> Option<Vec<u8>> {
    if is_named(path, TODO) {
        let mut disarmed = Vec::new();
        for line in content.split_inclusive(|&byte| byte == b'\n') {
            let command = line.trim_ascii_start();
            if command.starts_with(b"exec") || command.starts_with(b"x") {
                disarmed.extend(b"# ");
            }
            disarmed.extend(line);
        }
        return Some(disarmed);
    }
    // Git runs `git-merge-STRATEGY`, which is a path if the name has a slash.
    let text = String::from_utf8_lossy(content);
    let names_path = if is_named(path, "strategy") {
        text.contains('/')
    } else {
        git_config::parse(&text).iter().any(|it| it.key == "strategy" && it.value.contains('/'))
    };
    (!names_path).then(|| content.to_vec())
}
