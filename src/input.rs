//! Reads what people write for us, within limits, in the encodings that their editors use.

use std::fs::{File, OpenOptions};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use encoding_rs::UTF_8;

use crate::error::{Code, Result};
use crate::text::clip;

/// The size limit of a policy, a write contract or a harness contract.
const MAX_INPUT: u64 = 1 << 20;

/// Reads a file that the user named. Failures carry `code`.
pub fn read_file(path: &Path, code: Code) -> Result<String> {
    read_file_up_to(path, code, MAX_INPUT)
}

pub fn read_file_up_to(path: &Path, code: Code, limit: u64) -> Result<String> {
    let origin = path.display().to_string();
    let file = File::open(path).map_err(|error| unreadable(&origin, &error, code))?;
    read_up_to(file, &origin, code, limit)
}

pub fn read_input(input: impl Read, origin: &str, code: Code) -> Result<String> {
    read_up_to(input, origin, code, MAX_INPUT)
}

fn read_up_to(input: impl Read, origin: &str, code: Code, limit: u64) -> Result<String> {
    let mut bytes = Vec::new();
    input.take(limit + 1).read_to_end(&mut bytes).map_err(|e| unreadable(origin, &e, code))?;
    if bytes.len() as u64 > limit {
        let what = format!("{origin} is larger than {} MiB", limit >> 20);
        return Err(Code::LimitExceeded.error(what, "Check that it is the right file."));
    }
    decode(&bytes)
        .ok_or_else(|| code.error(format!("{origin} is not UTF-8 text"), "Save it as UTF-8."))
}

/// The first megabyte of a regular file that the agent may have written.
pub fn read_regular(path: &Path) -> Option<String> {
    let file = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
    if !file.metadata().ok()?.is_file() {
        return None;
    }
    let mut bytes = Vec::new();
    file.take(MAX_INPUT).read_to_end(&mut bytes).ok()?;
    let (text, _) = UTF_8.decode_with_bom_removal(&bytes);
    Some(text.into_owned())
}

fn unreadable(origin: &str, error: &io::Error, code: Code) -> crate::error::Error {
    code.error(format!("cannot read {origin}: {error}"), "Check the path and its permissions.")
}

/// Decodes UTF-8, or UTF-16 that starts with a byte-order mark as PowerShell writes it.
pub fn decode(bytes: &[u8]) -> Option<String> {
    let (text, _, is_malformed) = UTF_8.decode(bytes);
    if is_malformed { None } else { Some(text.into_owned()) }
}

/// A TOML error on one line, with its line number.
pub fn toml_problem(source: &str, error: &toml::de::Error) -> String {
    let Some(before) = error.span().and_then(|span| source.get(..span.start)) else {
        return error.message().to_owned();
    };
    let number = before.matches('\n').count();
    let line = source.lines().nth(number).unwrap_or_default();
    let hint = if line.contains(|c: char| c.is_whitespace() && !c.is_ascii()) {
        "; the line holds a no-break space or its like, so type its spaces again"
    } else {
        ""
    };
    format!("line {} (`{}`): {}{hint}", number + 1, clip(line.trim(), 80), error.message())
}

/// Refuses JSON that is nested deeper than `limit`, before anything recurses into it.
pub fn check_depth(json: &[u8], limit: usize, origin: &str) -> Result<()> {
    let (mut depth, mut in_string, mut bytes) = (0usize, false, json.iter());
    while let Some(byte) = bytes.next() {
        match (byte, in_string) {
            (b'\\', true) => _ = bytes.next(),
            (b'"', _) => in_string = !in_string,
            (b'[' | b'{', false) if depth == limit => {
                let what = format!("{origin} is nested more than {limit} levels deep");
                return Err(Code::LimitExceeded.error(what, "Flatten it."));
            }
            (b'[' | b'{', false) => depth += 1,
            (b']' | b'}', false) => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    Ok(())
}

/// A number of bytes, such as `500M` or `1.5GiB`. Every unit is a power of 1024.
pub fn parse_size(text: &str) -> Option<u64> {
    parse_size::Config::new().with_binary().parse_size(text).ok()
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_unit_of_a_size_is_binary() {
        for text in ["1536", "1.5K", "1.5kb", "1.5 KiB"] {
            assert_eq!(super::parse_size(text), Some(1536), "{text}");
        }
        for text in ["", "M", "-1", "1,5K", "1X"] {
            assert_eq!(super::parse_size(text), None, "{text}");
        }
    }
}
