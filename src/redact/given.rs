//! Finds the secrets among what a launch was given: the values of variables, and the credentials
//! inside those and inside arguments. Their place gives them away, whatever they are called.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::Path;

use percent_encoding::percent_decode_str;
use serde_json::Value;

use super::assignments::is_placeholder;
use super::known::{Known, Proof};
use super::shapes::is_words;
use crate::error::Result;
use crate::harness::glob::matches_name;
use crate::plan::environment::{holds_secret, is_public};
use crate::plan::keys::split_scheme;

const ARGUMENT: &str = "a credential from the command's arguments";
/// The tables in a configuration whose every value may be a credential.
const TABLES: &[&str] = &["env", "environment", "headers", "http_headers", "query_params"];
/// Parameters and headers that only ever choose a form or a feature.
const HARMLESS: &[&str] =
    &["accept", "api-version", "content-type", "features", "toolsets", "transport", "version"];
/// The shortest random word in a URL that is taken for a token with no name to say so.
const MIN_RANDOM: usize = 16;
/// JSON in a string in JSON is followed this far.
const MAX_DEPTH: usize = 4;

/// Adds what it finds to `known`.
pub struct Given<'a> {
    known: &'a mut Known,
    /// The patterns of `--not-secret`.
    exempt: &'a [String],
    /// What an error will call the secrets that are being found.
    source: String,
    depth: usize,
}

impl<'a> Given<'a> {
    pub fn new(known: &'a mut Known, exempt: &'a [String]) -> Self {
        Self { known, exempt, source: ARGUMENT.into(), depth: 0 }
    }

    fn is_exempt(&self, name: &str) -> bool {
        self.exempt.iter().any(|pattern| matches_name(pattern, name))
    }

    /// The variables that have a secret's name, whether or not the agent gets them.
    pub fn environment<'e, V: AsRef<OsStr> + 'e>(
        &mut self,
        variables: impl IntoIterator<Item = (&'e String, &'e V)>,
    ) -> Result<()> {
        for (name, value) in variables {
            let value = value.as_ref();
            if holds_secret(name, value) && !self.is_exempt(name) {
                self.source = format!("the value of {name}");
                self.add(value.as_encoded_bytes(), Proof::Likely)?;
            }
        }
        Ok(())
    }

    /// A variable that `--env` passes or sets.
    pub fn passed(&mut self, name: &str, value: &OsStr) -> Result<()> {
        self.source = format!("the value of {name}");
        match value.to_str() {
            Some(text) => self.setting(name, text),
            None => self.add(value.as_encoded_bytes(), Proof::Likely),
        }
    }

    /// A variable that `--secret` names.
    pub fn declared(&mut self, name: &str, value: &OsStr) -> Result<()> {
        self.source = format!("the value of {name}");
        self.add(value.as_encoded_bytes(), Proof::Certain)?;
        self.inside(&value.to_string_lossy())
    }

    pub fn arguments(&mut self, words: &[impl AsRef<OsStr>]) -> Result<()> {
        self.source = ARGUMENT.into();
        self.words(words.iter().map(|word| word.as_ref().to_string_lossy()))
    }

    /// A run's options as JSON.
    pub fn request(&mut self, request: &Value) -> Result<()> {
        self.source = ARGUMENT.into();
        self.tree("", request)
    }

    fn add(&mut self, value: &[u8], proof: Proof) -> Result<()> {
        self.known.add_from(value, Some(&self.source), proof)
    }

    fn words(&mut self, words: impl Iterator<Item = impl AsRef<str>>) -> Result<()> {
        let mut option = String::new();
        for word in words {
            let word = word.as_ref();
            let before = std::mem::take(&mut option);
            match word.split_once('=') {
                Some((name, value)) if is_option(name) => self.option(name, value)?,
                _ if is_option(word) => option = word.into(),
                _ => self.option(&before, word)?,
            }
        }
        Ok(())
    }

    /// An argument, and the option that it follows if there is one.
    fn option(&mut self, option: &str, value: &str) -> Result<()> {
        if ["-H", "--header"].contains(&option)
            && let Some((name, value)) = value.split_once(':')
        {
            return self.setting(name, value.trim());
        }
        // A variable is set after `env`, or docker's `-e`, but a script may start with one too.
        let is_script = value.contains(char::is_whitespace) && !["-e", "--env"].contains(&option);
        match value.split_once('=') {
            Some((name, value)) if is_variable_name(name) && !is_script => {
                self.setting(name, value)
            }
            // As after Codex's `-c`, which takes a value that is not TOML for a string.
            Some((key, bare)) if !key.contains(|c: char| c.is_whitespace() || ":{".contains(c)) => {
                let quoted = format!("{key}={}", Value::from(bare));
                let table = toml::from_str::<BTreeMap<String, Value>>(value);
                let table = table.or_else(|_| toml::from_str(&quoted)).unwrap_or_default();
                table.iter().try_for_each(|(key, value)| self.tree(key, value))?;
                self.inside(value)
            }
            _ => self.named(option.trim_start_matches('-'), value),
        }
    }

    /// A value that is a secret unless it plainly is none.
    fn setting(&mut self, name: &str, value: &str) -> Result<()> {
        if self.is_exempt(name) {
            return Ok(());
        }
        let is_harmless = HARMLESS.contains(&name.to_lowercase().as_str())
            || is_public(name, value.as_ref())
            || is_path(value)
            || is_commit(name, value)
            || value.starts_with('$') && is_placeholder(value.as_bytes());
        if !is_harmless {
            // `hunter2` is too short to be told from other text, but for its name.
            let is_mixed = value.contains(char::is_numeric) && value.contains(char::is_alphabetic);
            let is_telling = is_mixed || is_password(name, value);
            let is_certain = is_telling && value.len() >= 4 && has_secret_name(name, value);
            let proof = if is_certain { Proof::Certain } else { Proof::Likely };
            self.add(value.as_bytes(), proof)?;
            if let ("Bearer " | "Basic " | "Token ", credential) = split_scheme(value) {
                self.add(credential.as_bytes(), Proof::Likely)?;
            }
        }
        self.inside(value)
    }

    /// A value that is a secret only if its name says so.
    fn named(&mut self, name: &str, value: &str) -> Result<()> {
        // Keys such as `env_key` hold the name of a variable.
        let is_reference = is_variable_name(value) && value.contains('_');
        let is_one_word = !value.contains(char::is_whitespace);
        if has_secret_name(name, value) && is_one_word && !is_reference {
            self.setting(name, value)
        } else {
            self.inside(value)
        }
    }

    fn tree(&mut self, key: &str, value: &Value) -> Result<()> {
        match value {
            Value::String(text) => self.named(key, text),
            Value::Array(items) => {
                self.words(items.iter().filter_map(Value::as_str))?;
                items.iter().filter(|it| !it.is_string()).try_for_each(|item| self.tree(key, item))
            }
            Value::Object(members) => members.iter().try_for_each(|(name, value)| match value {
                Value::String(text) if TABLES.contains(&key) => self.setting(name, text),
                _ => self.tree(name, value),
            }),
            _ => Ok(()),
        }
    }

    /// The credentials within a longer text, which a program may print by themselves.
    fn inside(&mut self, text: &str) -> Result<()> {
        if self.depth < MAX_DEPTH
            && let Ok(tree @ (Value::Object(_) | Value::Array(_))) = serde_json::from_str(text)
        {
            self.depth += 1;
            let found = self.tree("", &tree);
            self.depth -= 1;
            return found;
        }
        for span in super::secrets(&Known::default(), text.as_bytes()) {
            self.add(&text.as_bytes()[span], Proof::Likely)?;
        }
        let is_prose = text.trim().contains(char::is_whitespace);
        let words = text.split(|c: char| c.is_whitespace() || "\"'`<>".contains(c));
        for (_, address) in words.filter_map(|word| word.split_once("://")) {
            self.url(address, is_prose)?;
        }
        Ok(())
    }

    /// A link in a prompt is mostly a page to read, so there a part has to look like a credential.
    fn url(&mut self, address: &str, is_prose: bool) -> Result<()> {
        let address = address.trim_end_matches(|c| is_prose && ".,;)]".contains(c));
        let (place, query) = address.split_once(['?', '#']).unwrap_or((address, ""));
        let is_random = |word: &str| word.len() >= MIN_RANDOM && !is_words(word.as_bytes(), true);
        let mut parts = place.split('/');
        if let Some((login, _)) = parts.next().unwrap_or_default().rsplit_once('@') {
            // With no password, the user's name is the credential.
            let secret = login.split_once(':').map_or(login, |(_, password)| password);
            self.setting("", &percent_decode_str(secret).decode_utf8_lossy())?;
        }
        for (before, part) in place.split('/').zip(parts) {
            if !is_prose && is_random(part) && !is_commit(before, part) {
                self.add(part.as_bytes(), Proof::Likely)?;
            }
        }
        for pair in query.split(['&', '#']) {
            let (name, value) = pair.split_once('=').unwrap_or(("", pair));
            let value = percent_decode_str(value).decode_utf8_lossy();
            let is_parameter = !is_prose && !name.is_empty();
            let is_suspect = is_parameter || is_random(&value) || has_secret_name(name, &value);
            if is_suspect && self.depth < MAX_DEPTH {
                self.depth += 1;
                let found = self.setting(name, &value);
                self.depth -= 1;
                found?;
            }
        }
        Ok(())
    }
}

fn has_secret_name(name: &str, value: &str) -> bool {
    holds_secret(&name.replace('-', "_"), value.as_ref())
}

fn last_word(name: &str) -> String {
    name.rsplit(['_', '-']).next().unwrap_or(name).to_lowercase()
}

/// Under these names even a plain word is the secret itself, unless it only turns something on.
fn is_password(name: &str, value: &str) -> bool {
    let names = ["pass", "passphrase", "passwd", "password", "pwd", "secret", "token"];
    names.iter().any(|it| last_word(name).ends_with(it))
        && !["false", "none", "null", "true"].contains(&value.to_lowercase().as_str())
}

/// A commit's id, as `GITHUB_SHA` or a forge's `/commit/ID` has it.
fn is_commit(name: &str, value: &str) -> bool {
    let names = ["blob", "commit", "commits", "ref", "rev", "revision", "sha", "tree"];
    names.contains(&last_word(name).as_str())
        && [40, 64].contains(&value.len())
        && value.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn is_option(word: &str) -> bool {
    word.starts_with('-') && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
}

fn is_variable_name(word: &str) -> bool {
    word.starts_with(|c: char| c.is_ascii_uppercase())
        && word.chars().all(|c| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_')
}

/// A token may start with a slash too, but its first part is no directory of this machine's.
fn is_path(value: &str) -> bool {
    let top = Path::new(value.split(':').next().unwrap_or(value)).iter().nth(1);
    value.starts_with('/') && top.is_some_and(|top| Path::new("/").join(top).is_dir())
}
