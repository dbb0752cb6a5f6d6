//! Secrets that their place gives away: the value after a secret's name, and a URL's password.

use super::shapes::is_words;
use super::{Span, is_cut, run_of};

const LONGEST_NAME: usize = 64;
const QUOTES: &[u8] = b"\"'`";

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

#[derive(PartialEq)]
enum Kind {
    Password,
    Token,
}

pub fn find(text: &[u8], found: &mut Vec<Span>) {
    // No value is read twice, so a text full of names takes linear time.
    let mut read = 0;
    for sign in memchr::memchr2_iter(b'=', b':', text) {
        if text[sign..].starts_with(b"://") {
            found.extend(url_password(text, sign + 3));
        } else if sign >= read {
            read = assignment(text, sign, found).unwrap_or(read);
        }
    }
}

fn url_password(text: &[u8], start: usize) -> Option<Span> {
    let authority = run_of(text, start, |it| it > b' ' && !b"/?#\"'`<>".contains(&it));
    let bytes = &text[authority.clone()];
    let colon = bytes.iter().position(|&byte| byte == b':')?;
    let may_be_cut =
        is_cut(text, authority.end) && !bytes[colon + 1..].iter().all(u8::is_ascii_digit);
    let end = bytes.iter().rposition(|&byte| byte == b'@').or(may_be_cut.then_some(bytes.len()))?;
    let password = bytes.get(colon + 1..end)?;
    (!is_placeholder(password)).then_some(start + colon + 1..start + end)
}

/// Returns how far it read, if the sign follows a secret's name.
fn assignment(text: &[u8], sign: usize, found: &mut Vec<Span>) -> Option<usize> {
    let before = &text[sign.saturating_sub(LONGEST_NAME)..sign];
    let gap = before.iter().rev().take_while(|byte| b" \"']".contains(byte)).count();
    let mut words = before[..before.len() - gap]
        .rsplit(|it| !it.is_ascii_alphanumeric() && !b"_-".contains(it));
    let name = words.next()?;
    let kind = kind_of(name)?;

    let mut start = run_of(text, sign + 1, |byte| b" \t=>".contains(&byte)).end;
    let quote = text.get(start).copied().filter(|byte| QUOTES.contains(byte));
    start += usize::from(quote.is_some());
    let schemes = [&b"Basic "[..], b"Bearer ", b"Token ", b"basic ", b"token "];
    let scheme = schemes.into_iter().find(|scheme| text[start..].starts_with(scheme));
    start += scheme.map_or(0, <[u8]>::len);
    // Anything else may be code, where a name stands for the secret.
    let is_variable = is_capitals(name) && text[sign] == b'=' && start == sign + 1;
    let is_literal = quote.is_some() || is_variable;
    let ends: &[u8] = if is_literal { b"" } else { b",;&()[]{}<>" };
    let span = run_of(text, start, |it| it > b' ' && !QUOTES.contains(&it) && !ends.contains(&it));
    let (value, end) = (&text[span.clone()], span.end);

    let has = |is: fn(&u8) -> bool| value.iter().any(is);
    let is_mixed = has(u8::is_ascii_digit) && has(u8::is_ascii_alphabetic);
    let is_call = matches!(text.get(end), Some(b'(' | b'[' | b'<'));
    let is_code = is_call || ["PrivateKey", "private_key"].iter().any(|it| mentions(value, it));
    let is_secret = match kind {
        _ if is_placeholder(value) || is_code => false,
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

fn kind_of(name: &[u8]) -> Option<Kind> {
    let ends_with = |ending: &&str| {
        let mut letters = name.iter().rev().filter(|byte| byte.is_ascii_alphanumeric());
        ending
            .bytes()
            .rev()
            .all(|it| letters.next().is_some_and(|own| own.to_ascii_lowercase() == it))
    };
    // In code a bare "key" is a map's. Among variables it is a secret.
    let is_variable = |ending: &str| name.ends_with(ending.as_bytes());
    if PASSWORDS.iter().any(ends_with) || is_variable("_PASS") || is_variable("_PWD") {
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
fn is_placeholder(value: &[u8]) -> bool {
    match value {
        [] | [b'{' | b'<' | b'[', ..] | [b'$', b'{' | b'(', ..] | [b'%', b's' | b'(', ..] => true,
        [b'$' | b'%' | b'/' | b'~' | b'.' | b':', rest @ ..] => is_words(rest, true),
        [first, rest @ ..] => rest.iter().all(|byte| byte == first),
    }
}
