//! Drops the long strings from a line, so that serde has little left to parse.
//!
//! What is left of such a string ends in half a surrogate pair. serde passes over that in a field that
//! is ignored or kept raw, and refuses it in one that is decoded. So no part passes for the whole.

use super::strings::{BLOCK, Scanned};

/// Strings up to this length are kept. It is at least a block, so a longer one ends at a block's first quote.
pub(super) const LONG: usize = 2 * BLOCK;
/// How much is left of a longer string, unless an escape or a letter beyond ASCII comes sooner.
const OPENING: usize = 32;
const CUT: &str = r"\ud800";
/// Enough for most lines once they are abridged.
const USUAL_LENGTH: usize = 2048;

impl Scanned<'_> {
    /// The result is JSON if the line is, and only then.
    pub fn abridged(&self) -> String {
        let (mut abridged, bytes) = (String::with_capacity(USUAL_LENGTH), self.text.as_bytes());
        let (mut copied_to, mut start, mut in_string) = (0, 0, false);
        for (number, &quotes) in self.quotes.iter().enumerate() {
            if quotes == 0 {
                continue;
            }
            let end = number * BLOCK + quotes.trailing_zeros() as usize;
            // A key is followed by a colon, and is kept.
            if in_string
                && end - start > LONG
                && matches!(bytes.get(end + 1), Some(b',' | b'}' | b']'))
            {
                let opening = &bytes[start..start + OPENING];
                let kept = opening.iter().take_while(|&&it| it.is_ascii() && it != b'\\').count();
                abridged.push_str(&self.text[copied_to..start + kept]);
                abridged.push_str(CUT);
                copied_to = end;
            }
            // The block's last quote, which may open the next long string.
            start = number * BLOCK + quotes.ilog2() as usize + 1;
            in_string ^= quotes.count_ones() % 2 == 1;
        }
        abridged + &self.text[copied_to..]
    }
}
