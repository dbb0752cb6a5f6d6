//! Judges whether a setting or a variable may hold a secret, by its name and by its value.
//! In doubt it says yes: what is left out is reported, and what leaks is not.

/// How a word in a secret's name may end.
const ENDINGS: &[&str] = &[
    "token",
    "tokens",
    "secret",
    "secrets",
    "password",
    "passwd",
    "passphrase",
    "apikey",
    "credential",
    "credentials",
    "authorization",
];
/// These count only as whole words, since `author` and `monkey` are harmless.
const WORDS: &[&str] = &[
    "auth", "bearer", "cookie", "creds", "header", "headers", "key", "keys", "otp", "pass", "pat",
    "pw", "pwd",
];

const MIN_TOKEN_LENGTH: usize = 16;
/// A token changes between digits, small letters and capitals at least once in this many characters.
const MAX_TOKEN_RUN: usize = 5;
/// Takes the place of a token in a URL's path.
const STAND_IN: &str = "left-out";

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Harmless,
    /// The value without the credentials in its URLs. Dropping the whole of it would send the tool
    /// to the public registry, where a private package's name may be anyone's.
    Stripped(String),
    Secret,
}

pub fn judge(name: &str, value: &str) -> Verdict {
    let is_switch = ["true", "false"].contains(&value.trim_matches(['"', '\'']));
    if is_secret_name(name) && !is_switch {
        return Verdict::Secret;
    }
    judge_text(value)
}

pub fn judge_text(text: &str) -> Verdict {
    let (mut stripped, mut outside_urls) = (String::new(), String::new());
    let mut rest = text;
    while let Some(at) = rest.find("://") {
        let (before, after) = rest.split_at(at + "://".len());
        let (url, after) = after.split_at(url_length(after));
        stripped.push_str(before);
        stripped.push_str(&without_credentials(url, before.ends_with("ssh://")));
        outside_urls.push_str(&before[..at]);
        outside_urls.push(' ');
        rest = after;
    }
    stripped.push_str(rest);
    outside_urls.push_str(rest);
    if text.contains("PRIVATE KEY") || outside_urls.split_whitespace().any(gives_secret_away) {
        Verdict::Secret
    } else if stripped == text {
        Verdict::Harmless
    } else {
        Verdict::Stripped(stripped)
    }
}

/// For a record such as a history, in which hashes and the names of packages are no secrets.
pub fn shows_credential(text: &str) -> bool {
    let words = text.split_whitespace();
    // conda writes a package as `CHANNEL::NAME`.
    let mut urls =
        words.clone().filter(|word| word.contains("://")).filter_map(|url| url.split("::").next());
    let mut keys = words.filter(|word| word.ends_with(':'));
    urls.any(|url| judge_text(url) != Verdict::Harmless) || keys.any(is_secret_name)
}

/// For a script or a list of patterns, which may well speak of keys and tokens without holding one.
pub fn is_in_file(text: &str) -> bool {
    let is_lone_token = text.split_whitespace().count() == 1 && holds_token(text);
    is_lone_token || text.lines().map(str::trim).any(is_in_line)
}

fn is_in_line(line: &str) -> bool {
    let is_in_url = |rest: &str| {
        let url = &rest[..url_length(rest)];
        let user = url.split('/').next().and_then(|authority| authority.rsplit_once('@'));
        let has_password = user.is_some_and(|(user, _)| user.contains(':') && !user.contains('$'));
        // A comment may link to a commit or a gist.
        has_password || !line.starts_with('#') && holds_token(url)
    };
    let words = line.split(|letter: char| letter.is_whitespace() || "=:\"'".contains(letter));
    let mut after_name = words.skip_while(|word| !is_secret_name(word)).skip(1);
    line.starts_with("-----BEGIN") && line.contains("PRIVATE KEY")
        || line.split("://").skip(1).any(is_in_url)
        || after_name.any(|word| !word.starts_with('/') && holds_token(word))
}

pub fn is_secret_name(name: &str) -> bool {
    let mut spaced = String::new();
    let mut previous = ' ';
    for letter in name.chars() {
        if letter.is_ascii_uppercase() && previous.is_ascii_lowercase() {
            spaced.push(' ');
        }
        spaced.push(letter.to_ascii_lowercase());
        previous = letter;
    }
    let mut words = spaced.split(|letter: char| !letter.is_ascii_alphabetic());
    words.any(|word| WORDS.contains(&word) || ENDINGS.iter().any(|ending| word.ends_with(ending)))
}

/// The variable that a value such as `${NPM_TOKEN}` stands for.
pub fn reference(value: &str) -> Option<&str> {
    let name = value.trim_matches(['"', '\'']).strip_prefix("${")?.strip_suffix('}')?;
    name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_').then_some(name)
}

/// `text` follows a `://`. The URL ends at a blank or a quote, or where the next one in a list starts.
fn url_length(text: &str) -> usize {
    let word = text.split(char::is_whitespace).next().unwrap_or_default();
    let word = match word.split_once("://") {
        Some((first, _)) => &first[..first.rfind([',', '|', ';']).unwrap_or(first.len())],
        None => word,
    };
    word.trim_end_matches(['"', '\'', ',', ']']).len()
}

/// `url` lacks its scheme. A user's name may be a token, except over SSH.
fn without_credentials(url: &str, is_ssh: bool) -> String {
    let authority = url.split('/').next().unwrap_or_default();
    // A password that holds a slash makes the authority end in something other than a port.
    let after_host = authority.rsplit(']').next().unwrap_or_default().split_once(':');
    let is_cut =
        !authority.contains('@') && after_host.is_some_and(|it| it.1.parse::<u16>().is_err());
    let end = if is_cut { url.rfind('@') } else { authority.rfind('@') };
    let url = match end {
        Some(at) if !is_ssh || url[..at].contains(':') => &url[at + 1..],
        _ => url,
    };
    let mut segments = url.split('?').next().unwrap_or_default().split('/');
    let mut kept = segments.next().unwrap_or_default().to_owned();
    for segment in segments {
        kept.push('/');
        kept.push_str(if holds_token(segment) { STAND_IN } else { segment });
    }
    kept
}

/// For one word of a value, such as `-Dhttp.proxyPassword=x`, `--token` or `user:x@proxy`.
fn gives_secret_away(word: &str) -> bool {
    let word = word.trim_start_matches(['"', '\'']);
    // The hash in a path, as Nix has them, is no token.
    let starts_path = |&at: &usize| {
        at == 0
            || word[..at].ends_with(['=', ',', ':'])
            || at == "-I".len() && word.starts_with('-')
    };
    let path = word.match_indices('/').map(|(at, _)| at).find(starts_path);
    let word = &word[..path.unwrap_or(word.len())];
    let names = match word.rsplit_once(['=', ':']) {
        Some((names, _)) => names,
        None if word.starts_with("--") || ENDINGS.contains(&word) => word,
        None => "",
    };
    let has_password = word.split_once('@').is_some_and(|(user, _)| user.contains(':'));
    is_secret_name(names) || has_password || holds_token(word)
}

fn holds_token(text: &str) -> bool {
    let is_part = |letter: char| letter.is_ascii_alphanumeric() || "-_+/".contains(letter);
    text.split(|letter| !is_part(letter)).any(|run| looks_random(run.as_bytes()))
}

fn looks_random(run: &[u8]) -> bool {
    let is_change = |pair: &&[u8]| {
        let is_joined = pair.iter().all(u8::is_ascii_alphanumeric);
        is_joined && pair[0].is_ascii_digit() != pair[1].is_ascii_digit()
            || pair[0].is_ascii_lowercase() && pair[1].is_ascii_uppercase()
    };
    run.len() >= MIN_TOKEN_LENGTH
        && run.iter().any(u8::is_ascii_digit)
        && run.windows(2).filter(is_change).count() * MAX_TOKEN_RUN >= run.len()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ordinary_values_are_harmless() {
        for (name, value) in [
            ("always-auth", "true"),
            ("init-author-name", "A. Monkey"),
            ("init-author-email", "a@example.test"),
            ("CC", "x86_64-conda-linux-gnu-cc"),
            (
                "CFLAGS",
                "-O2 -march=x86-64-v3 -I/nix/store/9v3k2m1x8q7w6e5r4t3y2u1i0o9p8a7s-zlib/include",
            ),
            ("JAVA_OPTS", "-XX:+HeapDumpOnOutOfMemoryError -XX:MaxMetaspaceSize=512m -XX:+UseG1GC"),
            ("GOPROXY", "https://a.test/go,https://[::1]:8080/@v|direct"),
            ("registry", "\"https://a.test:8443/api/npm/@scope/pkg@1.0/\""),
            ("index", "ssh://git@a.test/index.git"),
        ] {
            assert_eq!(judge(name, value), Verdict::Harmless, "{name}");
        }
    }

    #[test]
    fn a_name_or_a_value_gives_a_secret_away() {
        for (name, value) in [
            ("_authToken", "x"),
            ("npmAuthIdent", "a:b"),
            ("UV_INDEX_CORP_PASSWORD", "x"),
            ("MAVEN_OPTS", "-Xmx1g -Dhttp.proxyPassword=x"),
            ("ARGS", "--token x"),
            ("machine", "a.test login u password x"),
            ("proxy", "user:x@proxy.test:3128"),
            ("OTHER", "9f86d081884c7d659a2feaa0c55ad015"),
            ("OTHER", "-Dx=wJalrXUtnFEMI/K7MDENG/bPxRfiCY3a9Zq1"),
            ("ca", "-----BEGIN PRIVATE KEY-----"),
        ] {
            assert_eq!(judge(name, value), Verdict::Secret, "{name}={value}");
        }
    }

    #[test]
    fn a_url_keeps_its_host_and_loses_its_credentials() {
        for (value, expected) in [
            ("https://u:p@a.test/simple", "https://a.test/simple"),
            ("https://token@a.test", "https://a.test"),
            ("https://u:p/q,'r@s@a.test/x", "https://a.test/x"),
            ("\"https://a.test/x?sig=1\"", "\"https://a.test/x\""),
            (
                "https://u:p@a.test,https://v:q@b.test direct",
                "https://a.test,https://b.test direct",
            ),
            ("https://a.test/t/tk-3f9a1c7e-52b8-4d06/main", "https://a.test/t/left-out/main"),
        ] {
            assert_eq!(judge("url", value), Verdict::Stripped(expected.into()));
        }
    }
}
