//! Secrets that their place gives away: the value after a secret's name.

use super::shapes::is_words;
use super::{Span, is_cut, run_of};

const LONGEST_NAME: usize = 64;
/// The longest value with spaces in it.
const LONGEST_PHRASE: usize = 256;
/// How many words may follow the secret's in a name, as `PROD` does in `API_KEY_PROD`.
const MAX_QUALIFIERS: usize = 3;
pub const QUOTES: &[u8] = b"\"'`";

/// Names are compared by how they end, in small letters and without `_` or `-`.
const PASSWORDS: &[&str] = &["password", "passwd", "passphrase"];
const TOKENS: &[&str] = &[
    "token",
    "secret",
    "credential",
    "credentials",
    "auth",
    "authorization",
    "cookie",
    "apikey",
    "accesskey",
    "accountkey",
    "authkey",
    "encryptionkey",
    "licensekey",
    "masterkey",
    "privatekey",
    "secretkey",
    "secretkeybase",
    "signingkey",
];
const HARMLESS: &[&str] =
    &["pagetoken", "nexttoken", "progresstoken", "publickey", "cachekey", "idempotencykey"];
/// A name that goes on with one of these says something about a secret, and does not hold it.
const DESCRIPTIONS: &[&str] = &[
    "algorithm",
    "arn",
    "at",
    "command",
    "count",
    "digest",
    "dir",
    "domain",
    "endpoint",
    "env",
    "expiry",
    "field",
    "file",
    "fingerprint",
    "hash",
    "header",
    "helper",
    "host",
    "id",
    "ids",
    "kind",
    "label",
    "length",
    "method",
    "mode",
    "name",
    "path",
    "policy",
    "prefix",
    "provider",
    "public",
    "ref",
    "scope",
    "sha256",
    "source",
    "time",
    "type",
    "uri",
    "url",
    "user",
    "username",
    "version",
];

#[derive(PartialEq)]
enum Kind {
    Password,
    Token,
}

pub fn find(text: &[u8], found: &mut Vec<Span>) {
    // No value is read twice, so a text full of names takes linear time.
    let mut read = 0;
    for sign in memchr::memchr2_iter(b'=', b':', text) {
        if sign >= read && !text[sign..].starts_with(b"://") {
            read = assignment(text, sign, found).unwrap_or(read);
        }
    }
    // As in `--password VALUE`.
    read = 0;
    for dashes in memchr::memmem::find_iter(text, b" --") {
        let name = text[dashes + 1..].iter().take(LONGEST_NAME).take_while(|it| is_in_name(**it));
        let gap = dashes + 1 + name.count();
        if gap >= read && matches!(text[gap..], [b' ', next, ..] if next != b'-') {
            read = assignment(text, gap, found).unwrap_or(read);
        }
    }
}

fn is_in_name(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"_-".contains(&byte)
}

/// Returns how far it read, if the sign follows a secret's name.
fn assignment(text: &[u8], sign: usize, found: &mut Vec<Span>) -> Option<usize> {
    let before = &text[sign.saturating_sub(LONGEST_NAME)..sign];
    let gap = before.iter().rev().take_while(|byte| b" \"']".contains(byte)).count();
    let name = before[..before.len() - gap].rsplit(|it| !is_in_name(*it)).next()?;
    let (kind, stem) = secret_part(name)?;

    let mut start = run_of(text, sign + 1, |byte| b" \t=>".contains(&byte)).end;
    let quote = text.get(start).copied().filter(|byte| QUOTES.contains(byte));
    start += usize::from(quote.is_some());
    let schemes = [&b"Basic "[..], b"Bearer ", b"Token ", b"basic ", b"token "];
    let scheme = schemes.into_iter().find(|scheme| text[start..].starts_with(scheme));
    start += scheme.map_or(0, <[u8]>::len);
    // Anything else may be code, where a name stands for the secret.
    let is_variable = is_capitals(name) && text[sign] == b'=' && start == sign + 1;
    let is_literal = quote.is_some() || is_variable;
    let takes_phrases = kind == Kind::Password || ends_with(stem, "secret");
    if takes_phrases
        && (stem == name || is_capitals(name))
        && let Some(span) = quote.and_then(|quote| phrase(text, start, quote))
    {
        found.push(span.clone());
        return Some(span.end);
    }
    let ends: &[u8] = if is_literal { b"" } else { b",;&()[]{}<>" };
    let span = run_of(text, start, |it| it > b' ' && !QUOTES.contains(&it) && !ends.contains(&it));
    let (value, end) = (&text[span.clone()], span.end);

    let has = |is: fn(&u8) -> bool| value.iter().any(is);
    let is_mixed = has(u8::is_ascii_digit) && has(u8::is_ascii_alphabetic);
    let is_call = matches!(text.get(end), Some(b'(' | b'[' | b'<'));
    let is_code = is_call || ["PrivateKey", "private_key"].iter().any(|it| mentions(value, it));
    let is_secret = match kind {
        _ if is_placeholder(value) || is_code => false,
        // In code, many names only start with a word such as "token".
        _ if stem != name && !is_variable => {
            let least = if kind == Kind::Password { 8 } else { 16 };
            let is_random = kind == Kind::Password && is_literal || !is_words(value, true);
            value.len() >= least && is_mixed && is_random && !mentions(value, "://")
        }
        _ if is_cut(text, end) => value.len() >= 4 && (is_literal || is_mixed),
        Kind::Password if is_literal => {
            value.len() >= 6 && (is_mixed || value.len() >= 12 && !mentions(value, "password"))
        }
        Kind::Password if is_mixed && !value.iter().any(|byte| b"._:".contains(byte)) => {
            value.len() >= 6
        }
        _ if is_variable && (is_mixed || has(u8::is_ascii_lowercase)) => value.len() >= 12,
        _ => value.len() >= 12 && has(u8::is_ascii_alphabetic) && !is_words(value, !is_literal),
    };
    found.extend(is_secret.then_some(span));
    Some(end)
}

/// The value between quotes that starts at `start`, if it is a secret of several words.
fn phrase(text: &[u8], start: usize, quote: u8) -> Option<Span> {
    let near = &text[..text.len().min(start + LONGEST_PHRASE)];
    let span = run_of(near, start, |byte| byte >= b' ' && byte != quote);
    let value = &text[span.clone()];
    let is_closed = text.get(span.end) == Some(&quote) || is_cut(text, span.end);
    // The quote may have closed a string, as in `ask("Password: ") + "..."`.
    let is_code = value.first().is_none_or(|first| b" ,;)]}+".contains(first));
    // A quote that is never closed must not take the JSON that follows its string.
    let is_code = is_code || ["\",", "\"}", "\"]"].iter().any(|end| mentions(value, end));
    let is_label = ["your password", "the password", "a password"];
    let is_label = is_label.iter().any(|words| mentions(value, words));
    let has_words = value.len() >= 8 && value.iter().any(|it| *it == b' ' || QUOTES.contains(it));
    (is_closed && has_words && !is_code && !is_label && !is_placeholder(value)).then_some(span)
}

/// The kind of secret that `name` holds, and the start of it that says so.
fn secret_part(name: &[u8]) -> Option<(Kind, &[u8])> {
    let mut stem = name;
    for _ in 0..=MAX_QUALIFIERS {
        if let Some(kind) = kind_of(stem) {
            return Some((kind, stem));
        }
        let starts_word = |pair: &[u8]| {
            !pair[1].is_ascii_alphanumeric()
                || pair[0].is_ascii_lowercase() && pair[1].is_ascii_uppercase()
                || pair[0].is_ascii_alphabetic() && pair[1].is_ascii_digit()
        };
        if DESCRIPTIONS.iter().any(|word| is_last_word(stem, word)) {
            return None;
        }
        stem = &stem[..=stem.windows(2).rposition(starts_word)?];
    }
    None
}

fn is_last_word(name: &[u8], word: &str) -> bool {
    let Some(at) = name.len().checked_sub(word.len()).filter(|at| *at > 0) else { return false };
    let (before, first) = (name[at - 1], name[at]);
    name[at..].eq_ignore_ascii_case(word.as_bytes())
        && (!before.is_ascii_alphanumeric()
            || before.is_ascii_lowercase() && first.is_ascii_uppercase())
}

fn ends_with(name: &[u8], ending: &str) -> bool {
    let mut letters = name.iter().rev().filter(|byte| byte.is_ascii_alphanumeric());
    ending.bytes().rev().all(|it| letters.next().is_some_and(|own| own.to_ascii_lowercase() == it))
}

fn kind_of(name: &[u8]) -> Option<Kind> {
    let ends_with = |ending: &&str| ends_with(name, ending);
    // In code a bare "key" is a map's. Among variables it is a secret.
    let is_variable = |ending: &str| name.ends_with(ending.as_bytes());
    // ODBC's connection strings have `Pwd`.
    if PASSWORDS.iter().any(ends_with) || ["_PASS", "_PWD", "Pwd"].into_iter().any(is_variable) {
        return Some(Kind::Password);
    }
    let is_token = TOKENS.iter().any(ends_with) || is_variable("_KEY") || is_variable("_PAT");
    (is_token && !HARMLESS.iter().any(ends_with)).then_some(Kind::Token)
}

fn is_capitals(name: &[u8]) -> bool {
    !name.iter().any(u8::is_ascii_lowercase)
}

fn mentions(value: &[u8], word: &str) -> bool {
    value.windows(word.len()).any(|part| part.eq_ignore_ascii_case(word.as_bytes()))
}

/// A reference to a secret, the path of one, or a blank to fill in.
pub fn is_placeholder(value: &[u8]) -> bool {
    match value {
        [] | [b'{' | b'<' | b'[', ..] | [b'$', b'{' | b'(', ..] | [b'%', b's' | b'(', ..] => true,
        [b'$' | b'%' | b'/' | b'~' | b'.' | b':', rest @ ..] => is_words(rest, true),
        [first, rest @ ..] => rest.iter().all(|byte| byte == first),
    }
}
