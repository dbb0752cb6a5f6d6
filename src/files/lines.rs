//! Splits JSON Lines in bounded memory. In a very long line, each long string is cut short,
//! which keeps the record's structure and numbers whole.

use std::io::{self, BufRead, BufReader, Read};

/// Lines up to this size are passed on as they are.
const VERBATIM: usize = 1 << 20;
/// How much of each string a longer line keeps. An escape counts as one byte, so that what is
/// kept is more than an event holds, and the event says that it is cut.
pub const STRING: usize = 4096;
/// A line that is still longer than this once its strings are cut is given up.
const LIMIT: usize = 8 << 20;

/// Calls `visit` with each line's offset and its text, which is `None` past the limit.
/// Reading stops early when `visit` returns false.
pub fn each(input: impl Read, mut visit: impl FnMut(u64, Option<&[u8]>) -> bool) -> io::Result<()> {
    each_noting_cuts(input, |offset, line, _| visit(offset, line))
}

/// As [`each`], and `visit` is also told whether the line's long strings were cut.
pub fn each_noting_cuts(
    input: impl Read,
    mut visit: impl FnMut(u64, Option<&[u8]>, bool) -> bool,
) -> io::Result<()> {
    let mut input = BufReader::with_capacity(64 << 10, input);
    let mut line = Line::default();
    let (mut start, mut position) = (0, 0);
    loop {
        let chunk = input.fill_buf()?;
        let newline = memchr::memchr(b'\n', chunk);
        let (part, used) = newline.map_or((chunk, chunk.len()), |at| (&chunk[..at], at + 1));
        let mut wants_more = used > 0;
        if newline.is_some() && start == position {
            wants_more = visit(start, Some(part), false);
        } else {
            line.push(part);
            if newline.is_some() || used == 0 && start < position {
                let bytes = Some(&line.bytes[..]).filter(|bytes| bytes.len() <= LIMIT);
                wants_more &= visit(start, bytes, line.shortening);
                line = Line::default();
            }
        }
        if !wants_more {
            return Ok(());
        }
        input.consume(used);
        position += used as u64;
        if newline.is_some() {
            start = position;
        }
    }
}

#[derive(Default)]
struct Line {
    bytes: Vec<u8>,
    shortening: bool,
    /// The bytes kept of the string that is being read.
    string: Option<usize>,
    cut: bool,
    escape: Escape,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Escape {
    #[default]
    None,
    Started,
    /// This many hex digits are still to come.
    Digits(u8),
}

impl Line {
    fn push(&mut self, part: &[u8]) {
        if self.shortening {
            return self.shorten(part);
        }
        self.bytes.extend_from_slice(part);
        if self.bytes.len() > VERBATIM {
            self.shortening = true;
            let whole = std::mem::take(&mut self.bytes);
            self.shorten(&whole);
        }
    }

    fn shorten(&mut self, mut rest: &[u8]) {
        while self.bytes.len() <= LIMIT {
            if self.cut && self.escape == Escape::None {
                rest = &rest[memchr::memchr2(b'"', b'\\', rest).unwrap_or(rest.len())..];
            }
            let Some((&byte, after)) = rest.split_first() else { return };
            rest = after;
            match self.string {
                None => self.string = (byte == b'"').then_some(0),
                Some(_) if byte == b'"' && self.escape == Escape::None => {
                    (self.string, self.cut) = (None, false);
                }
                Some(kept) => {
                    let starts_character = self.escape == Escape::None && byte & 0xc0 != 0x80;
                    self.cut |= kept >= STRING && starts_character;
                    self.string = Some(kept + usize::from(self.escape == Escape::None));
                    self.escape = match (self.escape, byte) {
                        (Escape::None, b'\\') => Escape::Started,
                        (Escape::Started, b'u') => Escape::Digits(4),
                        (Escape::Digits(left @ 2..), _) => Escape::Digits(left - 1),
                        _ => Escape::None,
                    };
                }
            }
            if !self.cut {
                self.bytes.push(byte);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};
    use serde_json::{Value, json};

    use super::*;

    fn split(input: &[u8]) -> Vec<(u64, Option<Vec<u8>>)> {
        let mut lines = Vec::new();
        each(input, |offset, line| {
            lines.push((offset, line.map(<[u8]>::to_vec)));
            true
        })
        .unwrap();
        lines
    }

    #[test]
    fn a_line_that_cannot_be_shortened_is_given_up_and_the_next_is_read() {
        let long = format!("[{}0]", "1,".repeat(LIMIT / 2 + 1));
        let lines = split(format!("{long}\n{{}}").as_bytes());
        assert_eq!(lines, [(0, None), (long.len() as u64 + 1, Some(b"{}".to_vec()))]);
    }

    proptest! {
        #![proptest_config(Config { cases: 24, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn a_shortened_line_keeps_its_structure(unit in "[a\"\\\\\n\u{1}é😀]{1,7}") {
            let text = unit.repeat(VERBATIM / unit.len() + 1);
            let line = json!({"a": 1, "text": text, "z": {"n": 2, "s": unit}}).to_string();
            let lines = split(format!("{line}\n7\n").as_bytes());
            prop_assert_eq!(&lines[1], &(line.len() as u64 + 1, Some(b"7".to_vec())));
            let short: Value = serde_json::from_slice(lines[0].1.as_ref().unwrap()).unwrap();
            let kept = short["text"].as_str().unwrap();
            prop_assert!(kept.len() < 2 * STRING && text.starts_with(kept));
            prop_assert_eq!(&short["z"], &json!({"n": 2, "s": unit}));
        }
    }
}
