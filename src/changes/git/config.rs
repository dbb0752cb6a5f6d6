//! Merges two writers' changes to a git config, in which a line's meaning depends on its section.

use std::path::Path;

use crate::changes::merge;
use crate::contract::checked::View;
use crate::contract::git_config::{parse_strictly, render};

pub fn is_config(path: &Path) -> bool {
    let is_named = path.ends_with("config") || path.ends_with("config.worktree");
    path.ends_with(".gitmodules")
        || is_named && path.parent().is_some_and(|dir| View::default().is_git_dir(dir))
}

/// `None` if both changed the same setting, or if a comment would be lost.
pub fn merge(base: &str, one: &str, other: &str) -> Option<String> {
    // Git also reads a header and a setting that share a line.
    let with_headers = |text| {
        let settings = parse_strictly(text)?;
        Some(settings.iter().map(|it| render([it]).replacen('\n', "", 1)).collect::<String>())
    };
    let merged = merge::merge(&with_headers(base)?, &with_headers(one)?, &with_headers(other)?)?;
    let settings = parse_strictly(&merged)?;
    let by_lines = merge::merge(base, one, other);
    if by_lines.as_deref().and_then(parse_strictly).as_ref() == Some(&settings) {
        return by_lines;
    }
    let may_have_comments = [one, other].iter().any(|text| text.contains(['#', ';']));
    (!may_have_comments).then(|| render(&settings))
}
