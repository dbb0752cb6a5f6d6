//! The lines of private keys, also where a search, a diff or `tail` shows them with no heading.
//! Each line goes by itself, since line numbers, a diff's signs or JSON's quotes may stand between.

use memchr::memmem;

use super::shapes::is_words;
use super::{Span, is_cut, run_of};

/// Room for an encrypted key's headers, or for a path before each line.
const GAP: usize = 160;
/// Under a heading, the shortest run that is a line whatever follows it.
const LINE: usize = 40;
/// The widths of a full line: in PEM and OpenPGP, and in OpenSSH's own form.
const WIDTHS: [usize; 2] = [64, 70];
const DASHES: &[u8] = b"-----";
/// How the headings of blocks that hold no secret end.
const PUBLIC: &[&str] = &["CERTIFICATE", "PUBLIC KEY", "PUBLIC KEY BLOCK", "REQUEST", "SIGNATURE"];

pub fn find(text: &[u8], found: &mut Vec<Span>) {
    by_heading(text, found);
    by_width(text, found);
}

fn by_heading(text: &[u8], found: &mut Vec<Span>) {
    let mut read = 0;
    for start in memmem::find_iter(text, b"PRIVATE KEY") {
        let mut endings = [&b"PRIVATE KEY-----"[..], b"PRIVATE KEY BLOCK-----"].into_iter();
        let Some(ending) = endings.find(|it| text[start..].starts_with(it)) else { continue };
        let before = &text[start.saturating_sub(20)..start];
        if memmem::find(before, b"BEGIN ").is_some() && start >= read {
            read = lines(text, start + ending.len(), false, found);
        } else if memmem::find(before, b"END ").is_some() {
            found.extend(last_line(text, start));
        }
    }
}

/// The line before the footer at `end`, which may be of any length.
fn last_line(text: &[u8], end: usize) -> Option<Span> {
    let floor = end.saturating_sub(GAP);
    let line_end = floor + memchr::memrchr(b'\n', &text[floor..end])?;
    let line = text[floor..line_end].trim_ascii_end();
    let length = line.iter().rev().take_while(|byte| is_base64(**byte)).count();
    let run = line_at(text, floor + line.len() - length);
    (run.len() >= 16 && !is_words(&text[run.clone()], true)).then_some(run)
}

fn by_width(text: &[u8], found: &mut Vec<Span>) {
    let mut at = 0;
    while at < text.len() {
        if !is_base64(text[at]) {
            at += 1;
            continue;
        }
        // The line itself may start with a `+`.
        let whole = run_of(text, at, is_base64);
        let run = if WIDTHS.contains(&whole.len()) { whole } else { line_at(text, at) };
        at = run.end.max(at + 1);
        if !is_key_line(text, &run) {
            continue;
        }
        let mut block = vec![run.clone()];
        at = lines(text, run.end, true, &mut block);
        // Alone between quotes, it is as likely an id or a digest.
        let is_value = block.len() == 1 && text.get(run.end) == Some(&b'"');
        if !is_value && !is_public(&text[run.start.saturating_sub(GAP)..run.start]) {
            found.extend(block);
        }
    }
}

fn is_key_line(text: &[u8], run: &Span) -> bool {
    WIDTHS.contains(&run.len())
        && ends_line(text, run)
        && !text[..run.start].ends_with(b"sha384-")
        && is_random(&text[run.clone()])
}

/// Whether Base64 is neither a path, nor a name, nor a hexadecimal digest.
fn is_random(run: &[u8]) -> bool {
    has_both_cases(run) && !is_words(run, true)
}

fn has_both_cases(run: &[u8]) -> bool {
    run.iter().any(u8::is_ascii_uppercase) && run.iter().any(u8::is_ascii_lowercase)
}

/// Whether `before` has the heading of a certificate or the like, and no later heading or footer.
fn is_public(before: &[u8]) -> bool {
    let Some(at) = memmem::rfind(before, b"-----BEGIN ") else { return false };
    let heading = &before[at + DASHES.len()..];
    let Some(end) = memmem::find(heading, DASHES) else { return false };
    PUBLIC.iter().any(|name| heading[..end].ends_with(name.as_bytes()))
        && memmem::find(&heading[end..], b"-----END").is_none()
}

/// Takes the lines that follow a heading, or that follow one of them. Returns how far it read.
fn lines(text: &[u8], start: usize, follows_line: bool, found: &mut Vec<Span>) -> usize {
    let (mut at, mut last) = (start, start);
    // The last line may be short. It shows itself by its looks, or by the footer after it.
    let mut short: Option<Span> = None;
    while at < text.len().min(last + GAP) && !text[at..].starts_with(DASHES) {
        let run = line_at(text, at);
        at = run.end.max(at + 1);
        let is_long = run.len() >= LINE && (!follows_line || is_random(&text[run.clone()]));
        if is_long || !run.is_empty() && is_cut(text, run.end) {
            (last, short) = (run.end, None);
            found.push(run);
        } else if run.len() >= 4 && (follows_line || last > start) {
            let is_next_line = memchr::memchr_iter(b'\n', &text[last..run.start]).count() <= 1;
            let (line, is_field) = (&text[run.clone()], text[run.end..].starts_with(b"\":"));
            let looks_last = line.ends_with(b"=") || line.len() >= 8 && has_both_cases(line);
            if is_next_line && ends_line(text, &run) && looks_last && !is_field {
                found.push(run.clone());
            }
            short = short.into_iter().chain([run]).max_by_key(|it| (ends_line(text, it), it.len()));
        }
    }
    if text[at.min(text.len())..].starts_with(DASHES) {
        found.extend(short);
    }
    at
}

fn ends_line(text: &[u8], run: &Span) -> bool {
    matches!(text.get(run.end), None | Some(b'\n' | b'\r' | b'"'))
}

/// The Base64 at `at`. A `+` that starts a line is as likely a diff's.
fn line_at(text: &[u8], at: usize) -> Span {
    run_of(text, at + usize::from(text.get(at) == Some(&b'+')), is_base64)
}

fn is_base64(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'+' | b'/' | b'=')
}
