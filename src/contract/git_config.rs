//! Reads git's config files as data, for the few keys that decide grants and identity.

use std::path::Path;

pub struct Entry {
    /// In lower case, as is `key`.
    pub section: String,
    pub subsection: String,
    pub key: String,
    pub value: String,
}

/// The file's entries in order; none if it cannot be read.
pub fn read(path: &Path) -> Vec<Entry> {
    let source = crate::text::read_regular(path).unwrap_or_default().replace("\\\n", "");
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
