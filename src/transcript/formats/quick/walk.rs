//! Steps through a line's values and checks their syntax, without looking into its strings again.
//! It takes only JSON with no space between its parts, which is how the CLIs write it.

use super::strings::Scanned;

const MAX_DEPTH: u8 = 64;

pub struct Walk<'a> {
    line: &'a Scanned<'a>,
    at: usize,
}

impl<'a> Walk<'a> {
    pub fn new(line: &'a Scanned<'a>) -> Self {
        Self { line, at: 0 }
    }

    pub fn is_at_end(&self) -> bool {
        self.at == self.line.text.len()
    }

    /// Calls `member` with each key of an object, as it is written. That must then take the value.
    #[inline(always)]
    pub fn object(
        &mut self,
        mut member: impl FnMut(&mut Self, &'a [u8]) -> Option<()>,
    ) -> Option<()> {
        self.expect(b'{')?;
        if self.takes(b'}') {
            return Some(());
        }
        loop {
            let key = self.string()?;
            self.expect(b':')?;
            member(self, key)?;
            if !self.takes(b',') {
                return self.expect(b'}');
            }
        }
    }

    /// Takes a value of any kind, and returns its JSON.
    pub fn value(&mut self) -> Option<&'a str> {
        let start = self.at;
        self.skip(MAX_DEPTH)?;
        self.line.text.get(start..self.at)
    }

    fn skip(&mut self, depth: u8) -> Option<()> {
        match self.peek()? {
            b'"' => self.string().map(drop),
            b'{' => self.object(|walk, _| walk.skip(depth.checked_sub(1)?)),
            b'[' => self.array(depth.checked_sub(1)?),
            b't' => self.word(b"true"),
            b'f' => self.word(b"false"),
            b'n' => self.word(b"null"),
            _ => self.number(),
        }
    }

    fn array(&mut self, depth: u8) -> Option<()> {
        self.expect(b'[')?;
        if self.takes(b']') {
            return Some(());
        }
        loop {
            self.skip(depth)?;
            if !self.takes(b',') {
                return self.expect(b']');
            }
        }
    }

    #[inline(always)]
    fn string(&mut self) -> Option<&'a [u8]> {
        self.expect(b'"')?;
        let (start, end) = (self.at, self.line.string_end(self.at - 1)?);
        self.at = end + 1;
        self.line.text.as_bytes().get(start..end)
    }

    /// One with an exponent ends before the `e`, at which the walk then stops.
    fn number(&mut self) -> Option<()> {
        self.takes(b'-');
        if !self.takes(b'0') {
            self.digits()?;
        }
        if self.takes(b'.') { self.digits() } else { Some(()) }
    }

    #[inline(always)]
    fn digits(&mut self) -> Option<()> {
        let start = self.at;
        while let Some(b'0'..=b'9') = self.peek() {
            self.at += 1;
        }
        (self.at > start).then_some(())
    }

    fn word(&mut self, word: &[u8]) -> Option<()> {
        word.iter().try_for_each(|&byte| self.expect(byte))
    }

    #[inline(always)]
    fn expect(&mut self, byte: u8) -> Option<()> {
        self.takes(byte).then_some(())
    }

    #[inline(always)]
    fn takes(&mut self, byte: u8) -> bool {
        let is_next = self.peek() == Some(byte);
        if is_next {
            self.at += 1;
        }
        is_next
    }

    #[inline(always)]
    fn peek(&self) -> Option<u8> {
        self.line.text.as_bytes().get(self.at).copied()
    }
}
