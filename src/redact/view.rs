//! A text with one kind of encoding undone, and the way back to the original's offsets.

use super::Span;

const ESCAPE: u8 = 0x1b;
/// The longest run of parameters that is taken for part of a colour code.
const MAX_PARAMETERS: usize = 64;

pub struct View {
    pub text: Vec<u8>,
    /// Where each encoded piece ends, in `text` and in the original.
    ends: Vec<(usize, usize)>,
    /// The pieces stand for nothing in `text`.
    drops_pieces: bool,
}

impl View {
    /// Undoes JSON's escapes, however many times they were applied.
    ///
    /// Any number of backslashes counts as one escape, and none is kept. That loses a little, but
    /// a value and all its escaped forms come out the same.
    pub fn unescaped(raw: &[u8]) -> Self {
        let (mut text, mut ends, mut done) = (Vec::with_capacity(raw.len()), Vec::new(), 0);
        while let Some(plain) = memchr::memchr(b'\\', &raw[done..]) {
            text.extend(&raw[done..done + plain]);
            done = past_backslashes(raw, done + plain);
            if let Some((character, end)) = character(raw, done) {
                text.extend(character.encode_utf8(&mut [0; 4]).as_bytes());
                done = end;
            } else if let Some(&byte) = raw.get(done) {
                text.push(match byte {
                    b'n' => b'\n',
                    b'r' => b'\r',
                    b't' => b'\t',
                    other => other,
                });
                done += 1;
            } else {
                break;
            }
            ends.push((text.len(), done));
        }
        text.extend(&raw[done..]);
        Self { text, ends, drops_pieces: false }
    }

    /// Leaves out a terminal's colour codes. `None` if there are none.
    pub fn uncoloured(raw: &[u8]) -> Option<Self> {
        let codes = memchr::memchr_iter(ESCAPE, raw);
        let codes = codes.filter_map(|at| Some((at..at + code_length(&raw[at..])?, None)));
        Some(Self { drops_pieces: true, ..Self::replacing(raw, codes)? })
    }

    /// Undoes `%XX`, and reads `+` as `plus`. `None` if that changes nothing.
    pub fn url_decoded(raw: &[u8], plus: u8) -> Option<Self> {
        let digit = |at: usize| char::from(*raw.get(at)?).to_digit(16);
        let pieces = memchr::memchr2_iter(b'%', b'+', raw).filter_map(|at| match raw[at] {
            b'+' => (plus != b'+').then_some((at..at + 1, Some(plus))),
            _ => Some((at..at + 3, Some((digit(at + 1)? << 4 | digit(at + 2)?) as u8))),
        });
        Self::replacing(raw, pieces)
    }

    /// `pieces` are in order and apart, each with the byte that it stands for.
    fn replacing(raw: &[u8], pieces: impl Iterator<Item = (Span, Option<u8>)>) -> Option<Self> {
        let (mut text, mut ends, mut done) = (Vec::new(), Vec::new(), 0);
        for (piece, byte) in pieces {
            text.extend(&raw[done..piece.start]);
            text.extend(byte);
            done = piece.end;
            ends.push((text.len(), done));
        }
        if ends.is_empty() {
            return None;
        }
        text.extend(&raw[done..]);
        Some(Self { text, ends, drops_pieces: false })
    }

    /// The original's parts for those of `text`. None starts or ends inside an encoded piece.
    pub fn sources(&self, spans: impl IntoIterator<Item = Span>) -> impl Iterator<Item = Span> {
        spans.into_iter().map(|span| {
            // A colour code that follows a secret is no part of it.
            let end = match self.drops_pieces && !span.is_empty() {
                true => self.source(span.end - 1) + 1,
                false => self.source(span.end),
            };
            self.source(span.start)..end
        })
    }

    fn source(&self, at: usize) -> usize {
        let before = self.ends.partition_point(|&(end, _)| end <= at);
        self.ends[..before].last().map_or(at, |(end, source)| source + (at - end))
    }
}

/// The length of the code that starts `text`: one that sets a style or clears the rest of a line.
fn code_length(text: &[u8]) -> Option<usize> {
    if text.starts_with(b"\x1b(B") {
        return Some(3);
    }
    let rest = text.strip_prefix(b"\x1b[")?;
    let is_parameter = |byte: &&u8| matches!(byte, b'0'..=b'9' | b';' | b':');
    let parameters = rest.iter().take(MAX_PARAMETERS).take_while(is_parameter).count();
    matches!(rest.get(parameters)?, b'm' | b'K').then_some(parameters + 3)
}

fn past_backslashes(raw: &[u8], start: usize) -> usize {
    start + raw[start..].iter().take_while(|&&byte| byte == b'\\').count()
}

/// Reads `u0041`, or a surrogate pair, and returns where it ends.
fn character(raw: &[u8], at: usize) -> Option<(char, usize)> {
    let unit = |at: usize| {
        let mut digits = raw.get(at..at + 5)?.strip_prefix(b"u")?.iter();
        digits
            .try_fold(0, |unit: u16, &digit| Some(unit << 4 | (digit as char).to_digit(16)? as u16))
    };
    let first = unit(at)?;
    if let Some(single) = char::from_u32(first.into()) {
        return Some((single, at + 5));
    }
    let next = past_backslashes(raw, at + 5);
    let pair = unit(next).and_then(|second| char::decode_utf16([first, second]).next()?.ok());
    Some(pair.map_or((char::REPLACEMENT_CHARACTER, at + 5), |pair| (pair, next + 5)))
}
