//! Finds where the strings of a line start and end, and checks what is in them, a block at a time.

use wide::u8x16;

/// Bytes are examined this many at a time, each as one bit of a `u64`. The first is the lowest bit.
pub const BLOCK: usize = u64::BITS as usize;

/// A line in UTF-8 with no control character, and no escape that JSON does not know.
pub struct Scanned<'a> {
    pub(super) text: &'a str,
    /// For each block, the quotes that are not escaped.
    pub(super) quotes: &'a [u64],
}

impl<'a> Scanned<'a> {
    /// One line after another can use the same `room`.
    pub fn new(line: &'a [u8], room: &'a mut Vec<u64>) -> Option<Self> {
        let text = simdutf8::basic::from_utf8(line).ok()?;
        let (blocks, rest) = line.as_chunks::<BLOCK>();
        let mut last = [b' '; BLOCK];
        last[..rest.len()].copy_from_slice(rest);
        if room.len() <= blocks.len() {
            room.resize(blocks.len() + 1, 0);
        }
        let quotes = &mut room[..=blocks.len()];

        let mut starts_escaped = false;
        let mut least = u8x16::splat(u8::MAX);
        for (number, found) in quotes.iter_mut().enumerate() {
            let block = Block::new(blocks.get(number).unwrap_or(&last));
            least = least.min(block.least());
            let backslashes = block.find(|part| equal(part, b'\\'));
            let all_quotes = block.find(|part| equal(part, b'"'));
            let letters =
                block.find(|part| equal(part, b'n') | equal(part, b't') | equal(part, b'r'));
            let escaped;
            (escaped, starts_escaped) = escaped_bytes(backslashes, starts_escaped);
            *found = all_quotes & !escaped;

            let mut rare = escaped & !(backslashes | all_quotes | letters);
            while rare != 0 {
                if !is_rare_escape(&line[number * BLOCK + rare.trailing_zeros() as usize..]) {
                    return None;
                }
                rare &= rare - 1;
            }
        }
        let has_control = least.min(u8x16::splat(b' ' - 1)).simd_eq(least).any();
        (!has_control).then_some(Self { text, quotes })
    }

    /// Where the string that opens at `start` has its closing quote.
    #[inline(always)]
    pub(super) fn string_end(&self, start: usize) -> Option<usize> {
        let mut number = start / BLOCK;
        let mut later = self.quotes[number] & (!1 << (start % BLOCK));
        while later == 0 {
            number += 1;
            later = *self.quotes.get(number)?;
        }
        Some(number * BLOCK + later.trailing_zeros() as usize)
    }
}

/// Its methods are spelled out and inlined, since a build for size would keep loops and calls.
struct Block([u8x16; 4]);

impl Block {
    #[inline(always)]
    fn new(bytes: &[u8; BLOCK]) -> Self {
        let (parts, _) = bytes.as_chunks();
        let part = |at: usize| u8x16::from_array(parts[at]);
        Self([part(0), part(1), part(2), part(3)])
    }

    #[inline(always)]
    fn find(&self, test: impl Fn(u8x16) -> u8x16) -> u64 {
        let bits = |at: usize| u64::from(test(self.0[at]).to_bitmask()) << (16 * at);
        bits(0) | bits(1) | bits(2) | bits(3)
    }

    #[inline(always)]
    fn least(&self) -> u8x16 {
        let [a, b, c, d] = self.0;
        a.min(b).min(c.min(d))
    }
}

#[inline(always)]
fn equal(part: u8x16, byte: u8) -> u8x16 {
    part.simd_eq(u8x16::splat(byte))
}

/// The bytes of a block that a backslash escapes, and whether the next block's first byte is one.
#[inline(always)]
fn escaped_bytes(backslashes: u64, starts_escaped: bool) -> (u64, bool) {
    const EVEN: u64 = 0x5555_5555_5555_5555;
    let first = u64::from(starts_escaped);
    let backslashes = backslashes & !first;
    // In a run of backslashes, the first, the third and so on each escape the next byte. Adding its
    // first bit to a run clears the run, which tells those that start at an even place from the others.
    let run_starts = backslashes & !(backslashes << 1);
    let odd_runs = backslashes.wrapping_add(run_starts & EVEN) & backslashes;
    let escaping = backslashes & (EVEN ^ odd_runs);
    ((escaping << 1) | first, escaping >> (BLOCK - 1) == 1)
}

fn is_rare_escape(after_backslash: &[u8]) -> bool {
    match after_backslash {
        [b'u', rest @ ..] => rest.get(..4).is_some_and(|it| it.iter().all(u8::is_ascii_hexdigit)),
        [b'/' | b'b' | b'f', ..] => true,
        _ => false,
    }
}
