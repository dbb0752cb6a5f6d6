//! Reads git's config files as data, for the few keys that decide grants and identity.

use std::fs::OpenOptions;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

pub struct Entry {
    /// In lower case, as is `key`.
    pub section: String,
    pub subsection: String,
    pub key: String,
    pub value: String,
}

/// The first megabyte of a regular file that the agent may have written.
pub fn read_text(path: &Path) -> Option<String> {
    let file = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
    let mut bytes = Vec::new();
    file.metadata().ok().filter(|found| found.is_file())?;
    file.take(1 << 20).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').to_owned())
}

/// The file's entries in order; none if it cannot be read.
pub fn read(path: &Path) -> Vec<Entry> {
    let source = read_text(path).unwrap_or_default().replace("\\\n", "");
    let (mut section, mut subsection) = (String::new(), String::new());
    let mut entries = Vec::new();
    for line in source.lines() {
        let mut line = line.trim();
        if let Some((header, rest)) = line.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            let (name, detail) = header.split_once(char::is_whitespace).unwrap_or((header, ""));
            (section, subsection, line) = (name.to_lowercase(), unquote(detail), rest);
        }
        if let Some((key, value)) = line.split_once('=') {
            let (section, subsection) = (section.clone(), subsection.clone());
            entries.push(Entry {
                section,
                subsection,
                key: key.trim().to_lowercase(),
                value: unquote(value),
            });
        }
    }
    entries
}

/// A value without its quotes, escapes and trailing comment.
fn unquote(raw: &str) -> String {
    let (mut value, mut quoted) = (String::new(), false);
    let mut chars = raw.chars();
    while let Some(c) = chars.next() {
        match c {
            '"' => quoted = !quoted,
            '\\' => value.extend(chars.next()),
            '#' | ';' if !quoted => break,
            _ => value.push(c),
        }
    }
    value.trim().to_owned()
}
