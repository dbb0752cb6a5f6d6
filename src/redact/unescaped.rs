//! Text with its JSON escapes undone, however many times it was escaped, and the way back to the
//! original's offsets.

pub struct Unescaped {
    pub text: Vec<u8>,
    /// Where each escape ends, in `text` and in the original.
    ends: Vec<(usize, usize)>,
}

impl Unescaped {
    /// Any number of backslashes counts as one escape, and none is kept. That loses a little, but
    /// a value and all its escaped forms come out the same.
    pub fn new(raw: &[u8]) -> Self {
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
        Self { text, ends }
    }

    /// The original's offset for one in `text`. It is never inside an escape.
    pub fn source(&self, at: usize) -> usize {
        let before = self.ends.partition_point(|&(end, _)| end <= at);
        self.ends[..before].last().map_or(at, |(end, source)| source + (at - end))
    }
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
