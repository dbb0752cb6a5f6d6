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
/// Words make up at least this share of a name in CamelCase, in percent.
const MIN_SHARE_OF_WORDS: usize = 60;
const MIN_WORD_LENGTH: usize = 3;
const MAX_CONSONANTS_IN_A_ROW: usize = 4;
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
    match judge_once(text) {
        // If what is left is still in doubt, a URL was not taken apart at the right place.
        Verdict::Stripped(rest) if judge_once(&rest) != Verdict::Harmless => Verdict::Secret,
        verdict => verdict,
    }
}

fn judge_once(text: &str) -> Verdict {
    let (mut stripped, mut outside_urls) = (String::new(), String::new());
    let mut rest = text;
    while let Some(at) = rest.find("://") {
        let (before, after) = rest.split_at(at + "://".len());
        let (url, after) = after.split_at(url_length(after));
        let kept = without_credentials(url, before.ends_with("ssh://"));
        // There is no telling where a password ends in `;password=a;b`, so nothing is kept.
        if has_secret_parameter(without_query(url)) || kept != url && has_odd_port(&kept) {
            return Verdict::Secret;
        }
        stripped.push_str(before);
        stripped.push_str(&kept);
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
    urls.any(|url| judge_text(url) != Verdict::Harmless)
        || keys.any(is_secret_name)
        || text.lines().any(assigns_secret)
}

/// Whether a line of a shell script gives a variable a value that may be a secret.
fn assigns_secret(line: &str) -> bool {
    let words = line.trim_start_matches([' ', '\t', '#']);
    let words = words.strip_prefix("export ").unwrap_or(words);
    let Some((name, value)) = words.split_once('=') else { return false };
    let value = value.trim_start_matches(['"', '\'']);
    let is_name = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    is_name
        && !value.is_empty()
        && !value.starts_with('$')
        && judge(name, value) != Verdict::Harmless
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
    let url = without_query(url);
    let authority = url.split('/').next().unwrap_or_default();
    let end = if has_slash_in_password(url) { url.rfind('@') } else { authority.rfind('@') };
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

/// A `?` may also be part of a password, and then no `=` comes between it and the `@`.
fn without_query(url: &str) -> &str {
    match url.split_once('?') {
        Some((before, after)) if after.split('@').next().is_some_and(|it| it.contains('=')) => {
            before
        }
        _ => url,
    }
}

/// Whether something other than a number follows the first colon, as in `user:password`.
fn has_odd_port(url: &str) -> bool {
    let authority = url.split(['/', ';', ',']).next().unwrap_or_default();
    let host = authority.rsplit(['@', ']']).next().unwrap_or_default();
    host.split_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_err())
}

/// Tells `bob:123/x@proxy.test` from `host:8443/@scope/name@1.0`, by what follows the last `@`.
fn has_slash_in_password(url: &str) -> bool {
    let Some((authority, path)) = url.split_once('/') else { return false };
    let Some((before, after)) = path.rsplit_once('@') else { return false };
    let Some((_, after_colon)) = authority.rsplit(']').next().and_then(|it| it.split_once(':'))
    else {
        return false;
    };
    let has_user = authority.contains('@');
    if !has_user && after_colon.parse::<u16>().is_err() {
        return true;
    }
    let host = after.split('/').next().unwrap_or_default();
    if host.contains(':') || host.parse::<std::net::Ipv4Addr>().is_ok() {
        return true;
    }
    let is_version = host.trim_start_matches('v').starts_with(|it: char| it.is_ascii_digit());
    let is_scope = before.is_empty() || before.ends_with('/');
    !is_version && (host.contains('.') || !is_scope && !has_user)
}

/// For the parameters of a connection string, as in `db:1433;user=sa;password=x`.
fn has_secret_parameter(text: &str) -> bool {
    let parts = text.split([';', ',', ':', '&', '#', '(']).skip(1);
    parts.filter_map(|part| part.split_once('=')).any(|(name, value)| {
        // A token in Base64 may end in `=`, and is taken out with the user or the path.
        let is_parameter = !name.contains('/') && !value.starts_with(['=', '@']);
        is_parameter && judge(name, value) == Verdict::Secret
    })
}

/// For one word of a value, such as `-Dhttp.proxyPassword=x`, `--token` or `user:x@proxy`.
fn gives_secret_away(word: &str) -> bool {
    let word = word.trim_start_matches(['"', '\'']);
    if has_secret_parameter(word) {
        return true;
    }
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
        || text.split(|letter: char| !letter.is_ascii_alphanumeric()).any(is_jumble)
}

/// Whether a long run of small letters and capitals is not made of words, as CamelCase is.
/// This finds the tokens that have few digits or none.
fn is_jumble(run: &str) -> bool {
    let is_mixed = run.contains(char::is_lowercase) && run.contains(char::is_uppercase);
    if run.len() < MIN_TOKEN_LENGTH || !is_mixed {
        return false;
    }
    let pieces = run.as_bytes().chunk_by(|a, b| a.is_ascii_alphabetic() && b.is_ascii_lowercase());
    let in_words: usize = pieces.filter(|piece| is_word(piece)).map(<[u8]>::len).sum();
    in_words * 100 < run.len() * MIN_SHARE_OF_WORDS
}

/// Whether these letters could be spoken as an English word.
fn is_word(letters: &[u8]) -> bool {
    let letters = letters.to_ascii_lowercase();
    let is_vowel = |letter: &u8| b"aeiouy".contains(letter);
    let is_rare = |pair: &[u8]| {
        pair[0] == b'q' && !b"ul".contains(&pair[1]) || pair[0] == b'j' && !is_vowel(&pair[1])
    };
    letters.len() >= MIN_WORD_LENGTH
        && letters.iter().any(is_vowel)
        && letters.split(is_vowel).all(|consonants| consonants.len() <= MAX_CONSONANTS_IN_A_ROW)
        && !letters.windows(2).any(is_rare)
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
    fn a_password_after_the_host_gives_a_secret_away() {
        for value in [
            "-Dspring.datasource.url=jdbc:sqlserver://db:1433;user=sa;password=X",
            "jdbc:sqlserver://db;password=p@X;user=sa",
            "jdbc:db2://db:50000/main:password=X;",
            "jdbc:mysql://(host=db,password=X)/main",
            "redis://cache:6379,password=X",
            "https://a.test/x#access_token=X",
            "-Durl=jdbc:h2:/data/main;PASSWORD=X",
            "sb://bus.test;sig=9f86d081884c7d659a2feaa0c55ad015",
            "http://bob:X?a=b@p.test",
        ] {
            assert_eq!(judge_text(value), Verdict::Secret, "{value}");
        }
    }

    #[test]
    fn a_password_may_hold_what_ends_a_host() {
        for (value, expected) in [
            ("http://bob:12345/X@p.test", "http://p.test"),
            ("http://bob:12345/X@proxy", "http://proxy"),
            ("http://bob:12345/@10.0.0.1:3128", "http://10.0.0.1:3128"),
            ("http://bob:1/X?Y@p.test", "http://p.test"),
            ("http://bob:p@X/Y@p.test", "http://p.test"),
            ("https://bob:dG9rZW4xMjM0NTY3OA==@a.test/x", "https://a.test/x"),
            ("https://u:p@a.test/x.git@main", "https://a.test/x.git@main"),
            ("postgres://db:5432?password=p@X", "postgres://db:5432"),
        ] {
            assert_eq!(judge_text(value), Verdict::Stripped(expected.into()), "{value}");
        }
    }

    #[test]
    fn camel_case_and_the_paths_of_registries_are_harmless() {
        for value in [
            "-XX:+UseConcMarkSweepGC -XX:+PrintGCDateStamps -XX:SoftRefLRUPolicyMSPerMB=50",
            "-XX:MaxRAMPercentage=75 -XX:+UseJVMCICompiler -XX:+CMSClassUnloadingEnabled",
            "-XX:-OmitStackTraceInFastThrow -Djava.net.preferIPv4Stack=true",
            "-Wl,-rpath=/nix/store/9v3k2m1x8q7w6e5r4t3y2u1i0o9p8a7s-zlib/lib",
            "jdbc:sqlserver://db:1433;databaseName=main;trustServerCertificate=true",
            "https://pkgs.dev.azure.com/Contoso/_packaging/MyCompanyPyPIMirror/pypi/simple/",
            "https://a.test/artifactory/api/npm/AzureDevOpsNuGetFeed/",
            "https://a.test:8081/repository/maven-releases/",
        ] {
            assert_eq!(judge_text(value), Verdict::Harmless, "{value}");
        }
    }

    #[test]
    fn few_random_tokens_in_a_path_get_through() {
        let alphabet: Vec<char> = ('a'..='z').chain('A'..='Z').chain('0'..='9').collect();
        // Knuth's linear congruential generator, so that each run has the same tokens.
        let mut state: u64 = 1;
        let mut letter = || {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            alphabet[(state >> 33) as usize % alphabet.len()]
        };
        for (length, most_missed) in [(16, 80), (24, 10), (32, 3)] {
            let tokens = (0..10_000).map(|_| (0..length).map(|_| letter()).collect::<String>());
            let urls = tokens.map(|token| format!("https://a.test/{token}/me/simple/"));
            let missed = urls.filter(|url| judge_text(url) == Verdict::Harmless).count();
            println!("{length} characters: {missed} of 10,000 get through");
            assert!(missed <= most_missed, "{missed} tokens of {length} characters");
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
