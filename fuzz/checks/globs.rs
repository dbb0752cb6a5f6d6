//! A store glob agrees with a matcher that backtracks. Input: `PATTERN [ID]`, then a path.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use crate::harness::glob;

pub fn check(data: &[u8]) {
    let Some((heading, path)) = super::heading(data) else { return };
    let (pattern, id) = heading.split_once(' ').map_or((heading, None), |(a, b)| (a, Some(b)));
    let found = glob::matches(pattern, OsStr::from_bytes(path).as_ref(), id);
    // Backtracking takes exponential time.
    if pattern.matches(['*', '{']).count() <= 5 && path.len() <= 48 {
        assert_eq!(found, naive(pattern.as_bytes(), path, id));
    }
}

fn naive(pattern: &[u8], path: &[u8], id: Option<&str>) -> bool {
    let skipping = |rest, may_skip: &dyn Fn(&[u8]) -> bool| {
        (0..=path.len()).any(|at| may_skip(&path[..at]) && naive(rest, &path[at..], id))
    };
    match (pattern, id) {
        ([], _) => path.is_empty(),
        ([b'*', b'*', b'/', rest @ ..], _) => {
            skipping(rest, &|part| part.is_empty() || part.ends_with(b"/"))
        }
        ([b'*', b'*', rest @ ..], _) => skipping(rest, &|_| true),
        ([b'*', rest @ ..], _) => skipping(rest, &|part| !part.contains(&b'/')),
        ([b'{', b'i', b'd', b'}', rest @ ..], Some(id)) => {
            skipping(rest, &|part| part == id.as_bytes())
        }
        ([b'{', b'i', b'd', b'}', rest @ ..], None) => {
            skipping(rest, &|part| !part.is_empty() && !part.contains(&b'/'))
        }
        ([byte, rest @ ..], _) => skipping(rest, &|part| part == [*byte]),
    }
}
