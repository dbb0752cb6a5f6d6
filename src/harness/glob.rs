//! Store globs. `*` stays within a segment, `**/` spans any number of segments or none,
//! a bare `**` matches anything, and `{id}` is the native session id taken literally.
//!
//! The `globset` crate has another language: there `a**` stops at a slash, and `?`, `[` and `{` are
//! special. It also compiles a regex for each pattern, where a launch uses most patterns once.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// With no `id`, `{id}` stands for any text within one segment.
pub fn matches(pattern: &str, path: &Path, id: Option<&str>) -> bool {
    let text = path.as_os_str().as_bytes();
    // The agent chooses the names, so this tracks the set of reachable offsets and never backtracks.
    let mut reached = vec![false; text.len() + 1];
    reached[0] = true;
    let mut rest = pattern.as_bytes();
    while !rest.is_empty() {
        let token = [&b"**/"[..], b"**", b"*", b"{id}"].into_iter().find(|t| rest.starts_with(t));
        let token = token.unwrap_or(&rest[..1]);
        rest = &rest[token.len()..];
        match (token, id) {
            (b"**/", _) => {
                let mut any = false;
                for at in 0..=text.len() {
                    any |= reached[at];
                    reached[at] |= any && at > 0 && text[at - 1] == b'/';
                }
            }
            (b"**", _) => repeat(&mut reached, text, |_| true),
            (b"*", _) => repeat(&mut reached, text, |byte| byte != b'/'),
            (b"{id}", Some(id)) => {
                id.bytes().for_each(|b| step(&mut reached, text, |byte| byte == b))
            }
            (b"{id}", None) => {
                step(&mut reached, text, |byte| byte != b'/');
                repeat(&mut reached, text, |byte| byte != b'/');
            }
            _ => step(&mut reached, text, |byte| byte == token[0]),
        }
    }
    reached[text.len()]
}

/// Whether a plain name matches a pattern such as `LC_*`.
pub fn matches_name(pattern: &str, name: &str) -> bool {
    match pattern.split_once('*') {
        Some((head, tail)) => name.strip_prefix(head).is_some_and(|rest| rest.ends_with(tail)),
        None => pattern == name,
    }
}

fn step(reached: &mut [bool], text: &[u8], accepts: impl Fn(u8) -> bool) {
    for at in (0..text.len()).rev() {
        reached[at + 1] = reached[at] && accepts(text[at]);
    }
    reached[0] = false;
}

fn repeat(reached: &mut [bool], text: &[u8], accepts: impl Fn(u8) -> bool) {
    for at in 0..text.len() {
        reached[at + 1] |= reached[at] && accepts(text[at]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_token_matches_what_the_manual_says() {
        for (pattern, path, id, expected) in [
            ("*/{id}.jsonl", "a/x.jsonl", Some("x"), true),
            ("*/{id}.jsonl", "a/b/x.jsonl", Some("x"), false),
            ("*/{id}.jsonl", "a/y.jsonl", Some("x"), false),
            ("*/{id}.jsonl", "a/y.jsonl", None, true),
            ("*/{id}.jsonl", "a/.jsonl", None, false),
            ("{id}.json", "a/b.json", None, false),
            ("{id}.json", "ab.json", Some("a*"), false),
            ("{id}.json", "a*.json", Some("a*"), true),
            ("**/x", "x", None, true),
            ("**/x", "a/b/c/x", None, true),
            ("**/x", "ax", None, false),
            ("a/**/x", "a/x", None, true),
            ("a/**", "a/b/c", None, true),
            ("a/**", "b/c", None, false),
        ] {
            assert_eq!(matches(pattern, Path::new(path), id), expected, "{pattern} on {path}");
        }
    }
}
