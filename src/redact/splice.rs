//! Writes text with a mark in place of each secret, without harm to the JSON around it.

use super::{MARK, Span};

pub struct Splice {
    pub is_json: bool,
    in_string: bool,
    escaped: bool,
    pub count: u64,
}

/// Whether a file starts as JSON or JSON Lines do, and not as `[section]` does.
pub fn is_json(start: &[u8]) -> bool {
    match start.trim_ascii_start() {
        [b'{', ..] => true,
        [b'[', rest @ ..] => {
            is_syntax(rest.split(|byte| b"\",]".contains(byte)).next().unwrap_or(rest))
        }
        _ => false,
    }
}

/// Whether JSON could hold this between its strings.
fn is_syntax(piece: &[u8]) -> bool {
    piece.split(|byte| b"{}[],: \t\r\n".contains(byte)).all(|word| {
        matches!(word, b"true" | b"false" | b"null")
            || word.iter().all(|byte| b"0123456789+-.eE".contains(byte))
    })
}

impl Splice {
    pub fn new(is_json: bool) -> Self {
        Self { is_json, in_string: false, escaped: false, count: 0 }
    }

    /// Writes `part` of `raw`, and on to the end of a secret that starts in it. Returns how far.
    pub fn write(&mut self, raw: &[u8], part: Span, secrets: &[Span], out: &mut Vec<u8>) -> usize {
        let mut done = part.start;
        for secret in secrets.iter().filter(|it| it.end > part.start && it.start < part.end) {
            self.keep(&raw[done..secret.start.max(done)], out);
            done = secret.start.max(done);
            if self.escaped {
                self.keep(&raw[done..=done], out);
                done += 1;
            }
            self.replace(&raw[done..secret.end], out);
            done = secret.end;
        }
        self.keep(&raw[done..part.end.max(done)], out);
        part.end.max(done)
    }

    /// Returns whether `byte` opens or closes a string.
    fn follow(&mut self, byte: u8) -> bool {
        let is_quote = byte == b'"' && !self.escaped;
        self.escaped = byte == b'\\' && !self.escaped;
        // A torn line must not turn the next one inside out.
        self.in_string = self.in_string != is_quote && byte != b'\n';
        is_quote
    }

    fn keep(&mut self, bytes: &[u8], out: &mut Vec<u8>) {
        if self.is_json {
            for &byte in bytes {
                self.follow(byte);
            }
        }
        out.extend(bytes);
    }

    fn replace(&mut self, mut secret: &[u8], out: &mut Vec<u8>) {
        let mut is_changed = false;
        while !secret.is_empty() {
            let is_outside = self.is_json && !self.in_string;
            let quote = secret.iter().position(|&byte| self.is_json && self.follow(byte));
            let (piece, rest) = secret.split_at(quote.unwrap_or(secret.len()));
            let stays = piece.is_empty() || is_outside && is_syntax(piece);
            out.extend(if stays { piece } else { MARK.as_bytes() });
            out.extend(rest.first());
            is_changed |= !stays;
            secret = rest.get(1..).unwrap_or_default();
        }
        self.count += u64::from(is_changed);
    }
}
