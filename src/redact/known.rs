//! The secret values that a session has had, as salted fingerprints: enough to recognise one in a
//! text, long after the launch, and not enough to work it out.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::view::View;
use super::{CUT, Span, is_continuation, run_of};
use crate::error::{Context, Result};
use crate::{random, text};

/// The shortest value that can be told from other text, and the part by which a search finds one.
const HEAD: usize = 8;
/// A value that is shorter still is found only as a word by itself.
const MIN_WITHIN_WORD: usize = 4;
/// Of a value with several lines, how many are also known singly, and the shortest that is.
const MAX_LINES: usize = 256;
const MIN_LINE: usize = 16;
const BACKSPACE: u8 = 8;
const FORM_FEED: u8 = 12;

/// Fingerprints by their salt.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Known {
    fingerprints: BTreeMap<String, BTreeSet<Fingerprint>>,
}

/// The two short hashes only spare the search most digests. They are kept to 16 bits, since a
/// full hash of a part would let a value be guessed part by part.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Fingerprint {
    head: u16,
    whole: u16,
    length: u16,
    #[serde(default)]
    has_spaces: bool,
    digest: String,
    /// Where the value came from, in words for an error.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    source: Option<String>,
}

/// How sure it is that a value is a secret.
#[derive(Clone, Copy, PartialEq)]
pub enum Proof {
    /// A value such as `1` or `production` is passed over, since it is all over any text.
    Likely,
    Certain,
}

/// A known value in a text.
pub(super) struct Match<'a> {
    pub span: Span,
    /// It is only the start of one, before a cut.
    pub is_cut: bool,
    pub source: Option<&'a str>,
}

impl Known {
    pub(super) fn is_empty(&self) -> bool {
        self.fingerprints.is_empty()
    }

    pub fn extend(&mut self, more: Self) {
        for (salt, more) in more.fingerprints {
            self.fingerprints.entry(salt).or_default().extend(more);
        }
    }

    pub(super) fn without(&self, other: &Self) -> Self {
        let mut fingerprints = self.fingerprints.clone();
        fingerprints.retain(|salt, set| {
            if let Some(theirs) = other.fingerprints.get(salt) {
                set.retain(|print| !theirs.contains(print));
            }
            !set.is_empty()
        });
        Self { fingerprints }
    }

    pub fn add(&mut self, value: &[u8]) -> Result<()> {
        self.add_from(value, None, Proof::Likely)
    }

    pub fn add_from(&mut self, value: &[u8], source: Option<&str>, proof: Proof) -> Result<()> {
        let plain = View::unescaped(value.trim_ascii()).text;
        // JSON has these as `\b` and `\f`, which are read as the letters.
        if plain.iter().any(|byte| matches!(*byte, BACKSPACE | FORM_FEED)) {
            let letter = |&byte| match byte {
                BACKSPACE => b'b',
                FORM_FEED => b'f',
                other => other,
            };
            self.add_from(&plain.iter().map(letter).collect::<Vec<_>>(), source, proof)?;
        }
        // A diff or a listing puts something before each line. Short lines are too common.
        if plain.contains(&b'\n') {
            let lines = plain
                .split(|&byte| byte == b'\n')
                .filter(|line| line.trim_ascii().len() >= MIN_LINE);
            for line in lines.take(MAX_LINES) {
                self.add_from(line, source, proof)?;
            }
        }
        let value = &plain[run_of(&plain, 0, |_| true)];
        if value.is_empty() || proof == Proof::Likely && !could_be_known(value) {
            return Ok(());
        }
        // A session keeps its salt, since each salt costs a pass over the text.
        let salt = match self.fingerprints.keys().next() {
            Some(salt) => salt.clone(),
            None => text::hex(&random::bytes::<16>().step("get random bytes")?),
        };
        let hashes = Hashes::new(&salt, value);
        let head = HEAD.min(value.len());
        let fingerprint = Fingerprint {
            head: hashes.of(0..head, hashes.shift(head)),
            whole: hashes.of(0..value.len(), hashes.shift(value.len())),
            length: value.len() as u16,
            has_spaces: value.iter().any(u8::is_ascii_whitespace),
            digest: digest(&salt, value),
            source: source.map(Into::into),
        };
        // A value has one fingerprint, with the first source that is known.
        let prints = self.fingerprints.entry(salt).or_default();
        prints.retain(|it| it.digest != fingerprint.digest || it.source.is_some());
        if prints.iter().all(|it| it.digest != fingerprint.digest) {
            prints.insert(fingerprint);
        }
        Ok(())
    }

    pub(super) fn find(&self, text: &[u8]) -> Vec<Match<'_>> {
        let mut found = Vec::new();
        for (salt, set) in &self.fingerprints {
            search(salt, set, text, &mut found);
        }
        found
    }

    /// Finds the values as a URL or a form spells them.
    pub(super) fn find_in_urls(&self, text: &[u8]) -> Vec<Match<'_>> {
        let mut found = Vec::new();
        let mut search_with = |plus| {
            let Some(decoded) = View::url_decoded(text, plus) else { return };
            // Fingerprints are of values without their backslashes.
            let plain = View::unescaped(&decoded.text);
            for it in self.find(&plain.text) {
                let spans = decoded.sources(plain.sources([it.span.clone()]));
                found.extend(spans.map(|span| Match { span, ..it }));
            }
        };
        if !self.is_empty() {
            search_with(b'+');
        }
        if self.fingerprints.values().flatten().any(|print| print.has_spaces) {
            search_with(b' ');
        }
        found
    }
}

/// Whether `value`, or a part of it, is such as gets a fingerprint.
pub(super) fn could_be_known(value: &[u8]) -> bool {
    // A password such as `postgres` is also an ordinary word, and its fingerprint no secret.
    let is_a_word = value.len() < 12 && value.iter().all(u8::is_ascii_lowercase);
    value.len() >= HEAD && !is_a_word
}

fn search<'a>(salt: &str, set: &'a BTreeSet<Fingerprint>, text: &[u8], found: &mut Vec<Match<'a>>) {
    let (hashes, mut heads) = (Hashes::new(salt, text), [false; 1 << 12]);
    let slot = |head: u16| usize::from(head >> 4);
    let (short, long): (Vec<_>, Vec<_>) = set.iter().partition(|it| usize::from(it.length) < HEAD);
    for print in short {
        search_short(salt, print, &hashes, text, found);
    }
    for print in &long {
        heads[slot(print.head)] = true;
    }
    // With each, where its last match ended.
    let mut prints: Vec<_> =
        long.iter().map(|&it| (it, hashes.shift(it.length.into()), 0)).collect();
    let mut cuts = cut_words(text).peekable();
    let head_shift = hashes.shift(HEAD);
    for start in 0..text.len().saturating_sub(HEAD - 1) {
        let head = hashes.of(start..start + HEAD, head_shift);
        if !heads[slot(head)] || is_continuation(text[start]) {
            continue;
        }
        while cuts.next_if(|word| word.end < start).is_some() {}
        for (print, shift, done) in
            prints.iter_mut().filter(|it| it.0.head == head && it.2 <= start)
        {
            let end = start + usize::from(print.length);
            let is_whole = end <= text.len()
                && hashes.of(start..end, *shift) == print.whole
                && digest(salt, &text[start..end]) == print.digest;
            // Nothing can confirm a value that was cut short, so its beginning is taken as enough.
            let cut = cuts.peek().filter(|word| print.has_spaces || word.start <= start);
            let cut = cut.map(|word| word.end).filter(|cut| (start + HEAD..end).contains(cut));
            if let Some(end) = is_whole.then_some(end).or(cut).filter(|&end| end > start) {
                let source = print.source.as_deref();
                found.push(Match { span: start..end, is_cut: !is_whole, source });
                *done = end;
            }
        }
    }
}

fn search_short<'a>(
    salt: &str,
    print: &'a Fingerprint,
    hashes: &Hashes,
    text: &[u8],
    found: &mut Vec<Match<'a>>,
) {
    let length = usize::from(print.length).max(1);
    let shift = hashes.shift(length);
    let is_letter = |byte: Option<&u8>| byte.is_some_and(u8::is_ascii_alphanumeric);
    for start in 0..text.len().saturating_sub(length - 1) {
        let span = start..start + length;
        if hashes.of(span.clone(), shift) != print.whole {
            continue;
        }
        let is_within_word = is_letter(text[..start].last()) || is_letter(text.get(span.end));
        if (length >= MIN_WITHIN_WORD || !is_within_word)
            && digest(salt, &text[span.clone()]) == print.digest
        {
            found.push(Match { span, is_cut: false, source: print.source.as_deref() });
        }
    }
}

/// The word before each cut.
fn cut_words(text: &[u8]) -> impl Iterator<Item = Span> {
    memchr::memmem::find_iter(text, CUT).scan(0, |previous, cut| {
        let before = &text[std::mem::replace(previous, cut)..cut];
        Some(cut - before.iter().rev().take_while(|byte| !byte.is_ascii_whitespace()).count()..cut)
    })
}

fn digest(salt: &str, value: &[u8]) -> String {
    text::hex(&Sha256::new().chain_update(salt).chain_update(value).finalize())
}

/// A polynomial hash of every prefix of a text, from which any part's follows in constant time.
struct Hashes {
    base: u64,
    prefixes: Vec<u64>,
}

impl Hashes {
    fn new(salt: &str, text: &[u8]) -> Self {
        let base =
            Sha256::digest(salt).iter().fold(0, |base, &byte| base << 8 | u64::from(byte)) | 1;
        let (mut prefixes, mut hash) = (vec![0; text.len() + 1], 0u64);
        for (prefix, &byte) in prefixes[1..].iter_mut().zip(text) {
            hash = hash.wrapping_add(byte.into()).wrapping_mul(base);
            *prefix = hash;
        }
        Self { base, prefixes }
    }

    fn shift(&self, length: usize) -> u64 {
        self.base.wrapping_pow(length as u32)
    }

    /// `shift` is that of the part's length.
    fn of(&self, part: Span, shift: u64) -> u16 {
        let before = self.prefixes[part.start].wrapping_mul(shift);
        (self.prefixes[part.end].wrapping_sub(before) >> 48) as u16
    }
}
