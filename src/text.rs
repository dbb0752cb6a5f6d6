//! Text on its way out: cut short, quoted, and made safe to show.

/// One line that a terminal or a CI log shows as it is.
pub fn printable(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for c in text.chars() {
        let reorders = matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if c.is_control() || reorders {
            out.extend(c.escape_default());
        } else {
            out.push(c);
        }
    }
    // CI runners obey these anywhere in a line, and `::` at its start.
    let out = out.replace("##[", "#\\#[").replace("##vso[", "#\\#vso[");
    if out.trim_start().starts_with("::") { out.replacen("::", ":\\:", 1) } else { out }
}

/// At most `limit` bytes of `text`, with a mark where it was cut.
pub fn clip(text: &str, limit: usize) -> String {
    if text.len() <= limit {
        return text.to_owned();
    }
    let end = (0..=limit).rfind(|&at| text.is_char_boundary(at)).unwrap_or(0);
    format!("{}…", &text[..end])
}

/// `bytes` with each `old` replaced, or `None` if there is none.
pub fn replace(bytes: &[u8], old: &[u8], new: &[u8]) -> Option<Vec<u8>> {
    let (mut out, mut done) = (Vec::new(), 0);
    for at in memchr::memmem::find_iter(bytes, old) {
        out.extend([&bytes[done..at], new].concat());
        done = at + old.len();
    }
    (done > 0).then(|| [&out, &bytes[done..]].concat())
}

pub fn mib(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}

pub fn hex(bytes: &[u8]) -> String {
    let digits = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    digits.filter_map(|digit| char::from_digit(digit.into(), 16)).collect()
}

/// `word` as a shell would need it typed.
pub fn shell_quote(word: &str) -> String {
    let plain = |c: char| c.is_alphanumeric() || "_-+=:,./@%".contains(c);
    if !word.is_empty() && word.chars().all(plain) {
        word.to_owned()
    } else {
        format!("'{}'", word.replace('\'', "'\\''"))
    }
}

/// The name under which a plain enum value is serialized.
pub fn name_of(value: &impl serde::Serialize) -> String {
    match serde_json::to_value(value) {
        Ok(serde_json::Value::String(name)) => name,
        _ => String::new(),
    }
}

/// The current time, in UTC with milliseconds.
pub fn now() -> String {
    format!("{:.3}", jiff::Timestamp::now())
}

pub fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex(&<sha2::Sha256 as sha2::Digest>::digest(bytes))
}

/// The length of the longest end of `bytes` that is the start of `word` and not all of it.
pub fn unfinished(bytes: &[u8], word: &[u8]) -> usize {
    (1..word.len()).rev().find(|&length| bytes.ends_with(&word[..length])).unwrap_or(0)
}

/// The argument that says best what a tool call does.
pub fn gist(arguments: &serde_json::Map<String, serde_json::Value>) -> Option<&str> {
    const TELLING: [&str; 9] = [
        "command",
        "cmd",
        "file_path",
        "path",
        "pattern",
        "url",
        "query",
        "description",
        "task_name",
    ];
    let values = TELLING.iter().filter_map(|name| arguments.get(*name)).chain(arguments.values());
    values.filter_map(serde_json::Value::as_str).next()
}
