//! Reads a request's path so that no server can take it for another.

use percent_encoding::percent_decode_str;

const MAX_PATH: usize = 4096;

/// The path without its escapes, unless servers could differ on where it leads.
pub fn plain_path(path: &str) -> Option<String> {
    let decoded = percent_decode_str(path).decode_utf8().ok()?;
    let is_odd = |letter: char| letter.is_control() || "\\;%?#".contains(letter);
    let climbs = decoded.split('/').any(|name| [".", ".."].contains(&name.trim()));
    let is_plain =
        path.len() <= MAX_PATH && !climbs && !decoded.contains(is_odd) && !decoded.contains("//");
    is_plain.then(|| decoded.into_owned())
}
