//! Tells a record's own structure from its content. A secret may be a date, a plain word or a few
//! digits, and a receipt must stay readable when its times, keys and digests happen to hold that.

use jiff::Timestamp;

use super::Span;
use crate::session::id::SessionId;

/// Longer than any key, time or digest.
const LONGEST_TOKEN: usize = 80;
/// A digest or a session's id has at least this many digits.
const MIN_DIGEST: usize = 32;
/// A secret of this length is in no digest by chance.
const UNLIKELY: usize = 8;

/// The keys whose values are words from a fixed list.
const KEYS_OF_WORDS: &[&str] = &[
    "access",
    "accuracy",
    "conformance",
    "cost_source",
    "exceeded",
    "inner_sandbox",
    "kind",
    "mode",
    "operation",
    "raw_captures",
    "reason",
    "role",
    "side_calls",
    "source",
    "status",
    "type",
];

/// Whether what looks like a secret at `span` is part of a digest or, in JSON, of a key or a value
/// that a program wrote.
pub fn covers(raw: &[u8], span: &Span, is_json: bool) -> bool {
    let word = &raw[widened(raw, span, |byte| byte.is_ascii_alphanumeric())];
    if span.len() < UNLIKELY && word.len() >= MIN_DIGEST && word.iter().all(u8::is_ascii_hexdigit) {
        return true;
    }
    if !is_json {
        return false;
    }
    let token = widened(raw, span, |byte| byte.is_ascii_alphanumeric() || b"_-:.".contains(&byte));
    let (Some(before), Some(after), Ok(text)) = (
        raw[..token.start].strip_suffix(b"\""),
        raw[token.end..].strip_prefix(b"\""),
        str::from_utf8(&raw[token]),
    ) else {
        return false;
    };
    if after.starts_with(b":") {
        return is_plain_word(text.trim_end_matches("256"));
    }
    let key = before.trim_ascii_end().strip_suffix(b"\":").unwrap_or_default();
    let key = key.rsplit(|&byte| byte == b'"').next().unwrap_or_default();
    is_own_value(str::from_utf8(key).unwrap_or_default(), text)
}

/// Whether `value` is a time, a session's id, or one of the words that `key` can have.
pub fn is_own_value(key: &str, value: &str) -> bool {
    let takes_words = KEYS_OF_WORDS.contains(&key) || key == "code" && value.contains('_');
    takes_words && is_plain_word(value)
        || value.parse::<Timestamp>().is_ok()
        || SessionId::try_from(value.to_owned()).is_ok()
}

fn is_plain_word(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_')
        || ["provider-response", "session-record", "turn-context", "cli-record", "price-file"]
            .contains(&text)
}

/// `span` with the bytes on both sides that `belongs` accepts.
fn widened(raw: &[u8], span: &Span, belongs: impl Fn(u8) -> bool) -> Span {
    let before = raw[..span.start].iter().rev().take(LONGEST_TOKEN);
    let after = raw[span.end..].iter().take(LONGEST_TOKEN);
    let start = span.start - before.take_while(|byte| belongs(**byte)).count();
    start..span.end + after.take_while(|byte| belongs(**byte)).count()
}
