//! The event log's hash chain. Each line opens with `prev`, the SHA-256 of every byte before that
//! line, so a line that a crash tore is bound like any other.

use std::io::{self, BufRead, BufReader, Read};

use sha2::{Digest, Sha256};

use crate::text;

const OPENING: &str = r#"{"prev":""#;
const DIGITS: usize = 64;

#[derive(Default)]
pub struct Chain(Sha256);

impl Chain {
    pub fn head(&self) -> String {
        text::hex(&self.0.clone().finalize())
    }

    fn extend(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    /// Makes a line that holds a JSON object the next link.
    pub fn link(&mut self, line: &str) -> String {
        let linked = format!("{OPENING}{}\",{}", self.head(), line.trim_start_matches('{'));
        self.extend(linked.as_bytes());
        linked
    }

    /// Follows a log to its end. Also returns the first line whose `prev` is wrong, counted from 1.
    pub fn follow(log: impl Read) -> io::Result<(Self, Option<u64>)> {
        let (mut log, mut chain, mut broken) = (BufReader::new(log), Self::default(), None);
        let mut part = Vec::new();
        for number in 1.. {
            let mut read = |part: &mut Vec<u8>| {
                part.clear();
                (&mut log).take(64 << 10).read_until(b'\n', part)
            };
            if read(&mut part)? == 0 {
                break;
            }
            let stated = part.strip_prefix(OPENING.as_bytes()).and_then(|rest| rest.get(..DIGITS));
            // A tear may fall on the last digit, whose place the line's end then has.
            let stated = stated.filter(|digits| !digits.ends_with(b"\n"));
            if broken.is_none() && stated.is_some_and(|it| it != chain.head().as_bytes()) {
                broken = Some(number);
            }
            chain.extend(&part);
            while !part.ends_with(b"\n") && read(&mut part)? > 0 {
                chain.extend(&part);
            }
        }
        Ok((chain, broken))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_may_be_torn_anywhere() {
        let mut chain = Chain::default();
        let (first, second) = (chain.link("{\"n\":1}\n"), chain.link("{\"n\":2}\n"));
        for cut in 1..second.len() {
            let torn = format!("{first}{}\n", &second[..cut]);
            let log = torn.clone() + &Chain::follow(torn.as_bytes()).unwrap().0.link("{\"n\":3}\n");
            assert_eq!(Chain::follow(log.as_bytes()).unwrap().1, None, "{log}");
            let changed = log.replacen("\"n\":1", "\"n\":7", 1);
            assert!(Chain::follow(changed.as_bytes()).unwrap().1.is_some(), "{changed}");
        }
    }
}
