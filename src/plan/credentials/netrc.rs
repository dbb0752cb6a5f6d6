//! Finds a host's login in the user's `.netrc`.

use super::planner::Surroundings;

/// The user's name and the password. The `default` entry is not used, since it names no host.
pub fn login(run: &Surroundings, host: &str) -> Option<(String, String)> {
    let caller = run.trust.host;
    let file = caller.dir("NETRC").unwrap_or(caller.home.join(".netrc"));
    find(&run.read_users_file(&file)?, host)
}

fn find(text: &str, host: &str) -> Option<(String, String)> {
    let lines = text.lines().filter(|line| !line.trim_start().starts_with('#'));
    let mut words = lines.flat_map(words_of);
    let (mut is_wanted, mut user, mut password) = (false, String::new(), None);
    while let Some(word) = words.next() {
        match word.as_str() {
            "machine" | "default" if is_wanted => break,
            "machine" => is_wanted = words.next()?.eq_ignore_ascii_case(host),
            "login" if is_wanted => user = words.next()?,
            "password" if is_wanted => password = words.next(),
            "login" | "password" | "account" => _ = words.next(),
            _ => {}
        }
    }
    Some((user, password?))
}

/// A word in double quotes may hold blanks, and `\` escapes a letter there.
fn words_of(line: &str) -> Vec<String> {
    let (mut words, mut letters) = (Vec::new(), line.chars());
    while let Some(first) = letters.find(|letter| !letter.is_whitespace()) {
        let mut word = String::new();
        if first == '"' {
            while let Some(letter) = letters.next().filter(|&letter| letter != '"') {
                word.extend(if letter == '\\' { letters.next() } else { Some(letter) });
            }
        } else {
            word.push(first);
            word.extend(letters.by_ref().take_while(|letter| !letter.is_whitespace()));
        }
        words.push(word);
    }
    words
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_hosts_own_entry_counts() {
        let text = "# machine a.test login old password old\r\nmachine b.test login machine password b\n\
                    machine A.test\n  login me\n  password \"p \\\"w\"\ndefault login all password all";
        assert_eq!(super::find(text, "a.test"), Some(("me".into(), "p \"w".into())));
        assert_eq!(super::find(text, "b.test"), Some(("machine".into(), "b".into())));
        assert_eq!(super::find(text, "c.test"), None);
    }
}
