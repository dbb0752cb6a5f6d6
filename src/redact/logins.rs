//! Passwords that stand beside a user's name: in a URL, after curl's `-u`, and in a `.netrc`.

use memchr::memmem;

use super::assignments::{QUOTES, is_placeholder};
use super::shapes::is_words;
use super::{Span, is_cut, run_of};

/// How far a login is followed where nothing but a space ends it. This keeps the search linear.
const LONGEST_LOGIN: usize = 512;
/// How far after the word `curl` an option is taken to be curl's.
const LONGEST_COMMAND: usize = 2000;

pub fn find(text: &[u8], found: &mut Vec<Span>) {
    for sign in memmem::find_iter(text, b"://") {
        if let Some(login) = in_url(text, sign + 3) {
            secret_parts(text, login, found);
        }
    }
    let mut read = 0;
    for command in memmem::find_iter(text, b"curl") {
        let (start, end) = (command.max(read), text.len().min(command + LONGEST_COMMAND));
        for dash in memchr::memchr_iter(b'-', &text[start..end]) {
            if let Some(login) = after_option(text, start + dash) {
                secret_parts(text, login, found);
            }
        }
        read = end;
    }
    for word in memmem::find_iter(text, b"password") {
        found.extend(in_netrc(text, word));
    }
}

/// Takes the password of `user:password`, and a user that is itself a token.
fn secret_parts(text: &[u8], login: Span, found: &mut Vec<Span>) {
    let colon = memchr::memchr(b':', &text[login.clone()]).map(|at| login.start + at);
    let user = login.start..colon.unwrap_or(login.end);
    let name = &text[user.clone()];
    if name.len() >= 16 && !is_words(name, true) && !is_placeholder(name) {
        found.push(user);
    }
    let password = colon.map(|colon| colon + 1..login.end);
    found.extend(password.filter(|it| !is_placeholder(&text[it.clone()])));
}

/// What stands before the `@` in the URL whose host would start at `start`.
fn in_url(text: &[u8], start: usize) -> Option<Span> {
    let is_in_url = |byte: u8| byte > b' ' && !b"\"'`<>".contains(&byte);
    let authority = run_of(text, start, |byte| is_in_url(byte) && !b"/?#".contains(&byte));
    let bytes = &text[authority.clone()];
    if let Some(at) = memchr::memrchr(b'@', bytes) {
        return Some(start..start + at);
    }
    let port = &bytes[memchr::memchr(b':', bytes)? + 1..];
    let is_number = (1..=5).contains(&port.len()) && port.iter().all(u8::is_ascii_digit);
    let is_named = port.eq_ignore_ascii_case(b"port") || port.len() > 1 && is_placeholder(port);
    if is_number || is_named || bytes.starts_with(b"[") {
        return None;
    }
    // What is no port is a password, which may have a `/`, `?` or `#` that nobody escaped.
    let rest = run_of(near(text, authority.end), authority.end, |it| is_in_url(it) && it != b'@');
    let is_login = text.get(rest.end) == Some(&b'@') || is_cut(text, rest.end);
    is_login.then_some(start..rest.end)
}

/// The login after the option at `dash`, if that is `-u`, `--user` or the same for a proxy.
fn after_option(text: &[u8], dash: usize) -> Option<Span> {
    let before = *text[..dash].last()?;
    if !before.is_ascii_whitespace() && !QUOTES.contains(&before) {
        return None;
    }
    let option = &text[dash..];
    let long = [&b"--user"[..], b"--proxy-user"].into_iter().find(|it| option.starts_with(it));
    // Options that take no value may come first, as in `-sSu`.
    let switches = option[1..].iter().take(8).take_while(|it| b"sSfLkiIv".contains(it)).count();
    let short = matches!(option.get(1 + switches), Some(b'u' | b'U')).then_some(2 + switches);
    let end = dash + long.map(<[u8]>::len).or(short)?;
    let gap = run_of(near(text, end), end, |it| b" =,".contains(&it) || QUOTES.contains(&it));
    if long.is_some() && gap.is_empty() {
        return None;
    }
    let quote = text[gap.clone()].last().filter(|byte| QUOTES.contains(byte));
    let login = run_of(near(text, gap.end), gap.end, |byte| match quote {
        Some(&quote) => byte >= b' ' && byte != quote && byte != b'"',
        None => byte > b' ' && !QUOTES.contains(&byte),
    });
    // A later command's `-u` may take a time's format, or a user and a group.
    let mut parts = text[login.clone()].splitn(2, |&byte| byte == b':');
    let (user, password) = (parts.next()?, parts.next().unwrap_or_default());
    let group = password.strip_suffix(b";").unwrap_or(password);
    let is_ids = [user, group].iter().all(|id| id.len() <= 5 && id.iter().all(u8::is_ascii_digit));
    let is_other = user.starts_with(b"+") || user.contains(&b' ') || is_ids;
    (!is_other && !password.starts_with(b"//")).then_some(login)
}

/// The word after `password`, if `login NAME` comes just before, as only in a `.netrc`.
fn in_netrc(text: &[u8], word: usize) -> Option<Span> {
    let before = &text[word.saturating_sub(LONGEST_LOGIN / 2)..word];
    let after = word + b"password".len();
    let gap = run_of(near(text, after), after, |byte| b" \t".contains(&byte));
    let mut words = before.rsplit(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    if gap.is_empty() || words.nth(1)? != b"login" || !words.nth(1)?.ends_with(b"machine") {
        return None;
    }
    let value = run_of(near(text, gap.end), gap.end, |byte| byte > b' ' && byte != b'"');
    (!is_placeholder(&text[value.clone()])).then_some(value)
}

/// `text`, as far as a login that starts at `start` can reach.
fn near(text: &[u8], start: usize) -> &[u8] {
    let mut end = text.len().min(start + LONGEST_LOGIN);
    // A secret never ends inside a character.
    end += text[end..].iter().take(3).take_while(|byte| super::is_continuation(**byte)).count();
    &text[..end]
}
