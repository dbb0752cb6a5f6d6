//! Whether one path lies within another, by whole names.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// Whether `path` is `prefix` or lies beneath it.
pub fn covers(prefix: &Path, path: &Path) -> bool {
    leading_part(prefix, path) == Some(prefix.as_os_str().as_bytes())
}

/// As [`covers`], ignoring ASCII case: on some file systems `.GIT` is `.git`.
#[inline]
pub fn covers_in_any_case(prefix: &Path, path: &Path) -> bool {
    let Some(head) = leading_part(prefix, path) else { return false };
    // Paths in one workspace differ at their ends, so the comparison starts there.
    head.iter().zip(prefix.as_os_str().as_bytes()).rev().all(|(a, b)| a.eq_ignore_ascii_case(b))
}

/// The start of `path` that is as long as `prefix`, if a name ends there.
#[inline]
fn leading_part<'a>(prefix: &Path, path: &'a Path) -> Option<&'a [u8]> {
    let prefix = prefix.as_os_str().as_bytes();
    let (head, rest) = path.as_os_str().as_bytes().split_at_checked(prefix.len())?;
    (rest.is_empty() || rest[0] == b'/' || prefix == b"/").then_some(head)
}
