//! Takes the secrets out of a settings file's text, in each of the formats.
//! Comments go too, since people keep their old tokens in them.

use std::ops::Range;
use std::path::Path;

use serde_json::Value;

use super::definition::{Format, Settings};
use super::secrets::{self, Verdict};
use crate::harness::{glob, settings};
use crate::plan::environment::Env;
use crate::plan::keys::Secret;
use crate::text::clip;

const MAX_KEY_SHOWN: usize = 80;

pub struct Filtered {
    pub text: String,
    /// The keys that were taken out, or whose URLs lost their credentials.
    pub secrets: Vec<String>,
    /// Those of `secrets` that only the shape of a value gave away, which may be a mistake.
    pub guessed: Vec<String>,
    /// Each key that remains, with its value. A list gives one for each item.
    pub kept: Vec<(String, String)>,
    /// The same before anything was taken out, but for what the tool's own lists take out.
    pub all: Vec<(String, Secret)>,
}

enum Action {
    Keep,
    Replace(String),
    Remove,
}

struct Filter<'a> {
    rules: Option<&'a Settings>,
    /// The run's variables.
    env: &'a Env,
    secrets: Vec<String>,
    guessed: Vec<String>,
    kept: Vec<(String, String)>,
    all: Vec<(String, Secret)>,
}

/// `None` if the text does not parse. The parser's message is dropped, since it may quote a secret.
pub fn apply(text: &str, format: Format, rules: Option<&Settings>, env: &Env) -> Option<Filtered> {
    let (secrets, guessed, kept, all) = Default::default();
    let mut filter = Filter { rules, env, secrets, guessed, kept, all };
    let text = match format {
        Format::Lines => filter.lines(text),
        Format::Xml => filter.xml(text)?,
        Format::Json => filter.document(text, "settings.json".as_ref())?,
        Format::Toml => filter.document(text, "settings.toml".as_ref())?,
        Format::Yaml => filter.document(text, "settings.yaml".as_ref())?,
    };
    let Filter { secrets, guessed, kept, all, .. } = filter;
    Some(Filtered { text, secrets, guessed, kept, all })
}

/// Whether the file can be shown as it stands, comments and all.
pub fn is_harmless(text: &str, format: Format, rules: Option<&Settings>, env: &Env) -> bool {
    let marks: &[&str] = if format == Format::Xml { &["<!--"] } else { &["#", ";"] };
    let is_harmless_comment = |part: &str| {
        let start = marks.iter().filter_map(|mark| part.find(mark)).min();
        let comment = &part[start.unwrap_or(part.len())..];
        !secrets::is_secret_name(comment) && secrets::judge_text(comment) == Verdict::Harmless
    };
    let has_harmless_comments = match format {
        Format::Xml => text.split("-->").all(is_harmless_comment),
        _ => text.lines().all(is_harmless_comment),
    };
    has_harmless_comments && apply(text, format, rules, env).is_some_and(|it| it.secrets.is_empty())
}

pub fn is_among(globs: &[String], key: &str) -> bool {
    // A key may hold a URL, and a glob's `*` stops at a slash.
    let key = key.replace('/', "_");
    globs.iter().any(|pattern| glob::matches(pattern, key.as_ref(), None))
}

impl Filter<'_> {
    /// Whether the tool's own lists, or a secret in the key itself, take a key out whatever it holds.
    fn removes(&mut self, key: &str) -> bool {
        let (holds_secret, shown) = match secrets::judge_text(&as_url(key)) {
            Verdict::Harmless => (false, key),
            _ => (true, "a key that holds a credential"),
        };
        if self.rules.is_some_and(|rules| is_among(&rules.omit, key)) {
            return true;
        }
        let is_secret = holds_secret || self.rules.is_some_and(|it| is_among(&it.secrets, key));
        if holds_secret {
            self.note_guess(shown);
        } else if is_secret {
            self.note(shown);
        }
        is_secret
    }

    fn is_listed_harmless(&self, key: &str) -> bool {
        self.rules.is_some_and(|rules| is_among(&rules.harmless, key))
    }

    /// `name` is the part of `key` that says what the value is.
    fn judge(&mut self, key: &str, name: &str, value: &str) -> Action {
        self.all.push((key.into(), Secret(value.into())));
        let is_unlisted = |rules: &Settings| !rules.only.is_empty() && !is_among(&rules.only, key);
        let is_guess = secrets::reference(value).is_none()
            && !self.rules.is_some_and(is_unlisted)
            && !secrets::is_secret_name(name);
        let verdict = match secrets::reference(value) {
            // Some tools drop the whole file for a variable that is not set.
            Some(variable) if !self.env.contains_key(variable) => Verdict::Secret,
            Some(_) => Verdict::Harmless,
            // A URL loses its credentials under any key.
            None if self.is_listed_harmless(key) && value.contains("://") => {
                secrets::judge_text(value)
            }
            None if self.is_listed_harmless(key) => Verdict::Harmless,
            None if self.rules.is_some_and(is_unlisted) => Verdict::Secret,
            None => secrets::judge(name, value),
        };
        if is_guess && verdict != Verdict::Harmless {
            self.note_guess(key);
        }
        match verdict {
            Verdict::Harmless => {
                self.kept.push((key.into(), value.into()));
                Action::Keep
            }
            Verdict::Stripped(value) => {
                self.note(key);
                self.kept.push((key.into(), value.clone()));
                Action::Replace(value)
            }
            Verdict::Secret => {
                // What stands alone on a line may be the secret itself.
                self.note(if value.is_empty() { "a line with no value" } else { key });
                Action::Remove
            }
        }
    }

    fn note(&mut self, key: &str) {
        let key = clip(key, MAX_KEY_SHOWN);
        if !self.secrets.contains(&key) {
            self.secrets.push(key);
        }
    }

    fn note_guess(&mut self, key: &str) {
        self.note(key);
        let key = clip(key, MAX_KEY_SHOWN);
        if !self.guessed.contains(&key) {
            self.guessed.push(key);
        }
    }

    fn lines(&mut self, text: &str) -> String {
        let mut output = String::new();
        // The setting that a line may continue: its key, its indentation and whether it stayed.
        let mut open: Option<(&str, usize, bool)> = None;
        let mut is_escaped = false;
        for whole in text.split(['\n', '\r']) {
            let line = without_comment(whole);
            let body = line.trim_start();
            if body.is_empty() {
                continue;
            }
            let indent = line.len() - body.len();
            let continued = open.filter(|(_, above, _)| is_escaped || indent > *above);
            is_escaped = body.ends_with('\\');
            let (key, value) = split_line(body);
            let action = match continued {
                Some((_, _, false)) => Action::Remove,
                Some((above, ..)) if value.is_empty() => self.judge(above, "", body),
                _ if body.starts_with('[') && body.ends_with(']') => self.section(body),
                _ if self.removes(key) => Action::Remove,
                // In `@scope:registry` and `//host/:_auth`, only the last part is the setting's name.
                _ if key.starts_with(['@', '/']) && !value.is_empty() => {
                    self.judge(key, key.rsplit(':').next().unwrap_or(key), value)
                }
                _ => self.judge(key, key, value),
            };
            if continued.is_none() {
                open = Some((key, indent, !matches!(action, Action::Remove)));
            }
            match action {
                Action::Keep => output.push_str(line),
                Action::Replace(new) => {
                    let old = if value.is_empty() { body } else { value };
                    output.push_str(&line[..line.len() - old.len()]);
                    output.push_str(&new);
                }
                Action::Remove => continue,
            }
            output.push('\n');
        }
        output
    }

    fn section(&mut self, heading: &str) -> Action {
        if self.removes(heading) { Action::Remove } else { Action::Keep }
    }

    /// `name` gives the format.
    fn document(&mut self, text: &str, name: &Path) -> Option<String> {
        if text.lines().all(|line| without_comment(line).trim().is_empty()) {
            return Some(String::new());
        }
        let mut document = Value::Object(settings::parse(name, text).ok()?);
        self.value("", "", &mut document);
        settings::render(name, document.as_object()?).ok()
    }

    /// Returns whether the value stays.
    fn value(&mut self, key: &str, name: &str, value: &mut Value) -> bool {
        match value {
            Value::Object(_) if secrets::is_secret_name(name) && !self.is_listed_harmless(key) => {
                self.note(key);
                return false;
            }
            Value::Object(members) => members.retain(|name, member| {
                let key = if key.is_empty() { name.clone() } else { format!("{key}.{name}") };
                !self.removes(&key) && self.value(&key, name, member)
            }),
            // One word of a command may be the name of the next.
            Value::Array(items) => return items.iter_mut().all(|item| self.value(key, name, item)),
            Value::String(text) => match self.judge(key, name, text) {
                Action::Keep => {}
                Action::Replace(new) => *text = new,
                Action::Remove => return false,
            },
            other => return !matches!(self.judge(key, name, &other.to_string()), Action::Remove),
        }
        true
    }

    fn xml(&mut self, text: &str) -> Option<String> {
        let document = roxmltree::Document::parse(text).ok()?;
        let mut edits: Vec<(Range<usize>, String)> = Vec::new();
        for node in document.descendants() {
            if edits.last().is_some_and(|(range, _)| range.contains(&node.range().start)) {
                continue;
            }
            let action = match node.node_type() {
                roxmltree::NodeType::Element => self.element(node),
                roxmltree::NodeType::Comment | roxmltree::NodeType::PI => Action::Remove,
                _ => Action::Keep,
            };
            let name = node.tag_name().name();
            match action {
                Action::Keep => {}
                Action::Replace(new) => {
                    let escaped = new.replace('&', "&amp;").replace('<', "&lt;");
                    edits.push((node.range(), format!("<{name}>{escaped}</{name}>")));
                }
                Action::Remove => edits.push((node.range(), String::new())),
            }
        }
        let mut output = text.to_owned();
        for (range, new) in edits.into_iter().rev() {
            output.replace_range(range, &new);
        }
        Some(output)
    }

    fn element(&mut self, node: roxmltree::Node) -> Action {
        let elements = node.ancestors().filter(roxmltree::Node::is_element);
        let mut names: Vec<_> = elements.map(|it| it.tag_name().name()).collect();
        names.reverse();
        let (key, name) = (names.join("."), node.tag_name().name());
        // Maven is shipped with a `<servers>` that holds only comments.
        let is_empty = node.descendants().all(|it| {
            it.attributes().len() == 0
                && (!it.is_text() || it.text().is_some_and(|text| text.trim().is_empty()))
        });
        if is_empty {
            return Action::Keep;
        }
        if self.removes(&key) {
            return Action::Remove;
        }
        // NuGet writes `<add key="Password" value="..."/>`.
        let has_secret_attribute = node.attributes().any(|attribute| {
            secrets::is_secret_name(attribute.value())
                || secrets::judge_text(attribute.value()) != Verdict::Harmless
                || attribute.name() != "key" && secrets::is_secret_name(attribute.name())
        });
        if has_secret_attribute {
            self.note_guess(&key);
            return Action::Remove;
        }
        let texts = node.children().filter(roxmltree::Node::is_text).filter_map(|it| it.text());
        self.judge(&key, name, texts.collect::<String>().trim())
    }
}

/// npm's keys hold URLs without a scheme, and its setting's name after them.
fn as_url(key: &str) -> String {
    match key.split_once("//") {
        Some((_, url)) => format!("https://{url}"),
        None => key.replace([':', '='], " "),
    }
}

fn without_comment(line: &str) -> &str {
    if line.trim_start().starts_with(['#', ';']) {
        return "";
    }
    let start = [" #", "\t#", " ;", "\t;"].iter().filter_map(|mark| line.find(mark)).min();
    let before = &line[..start.unwrap_or(line.len())];
    let is_quoted = before.matches('"').count() % 2 == 1;
    if is_quoted { line.trim_end() } else { before.trim_end() }
}

/// Splits `key=value`, `key: value`, `key value` and `key:value`. A lone URL is all key.
fn split_line(line: &str) -> (&str, &str) {
    if line.split_once("://").is_some_and(|(scheme, _)| scheme.chars().all(char::is_alphabetic)) {
        return (line, "");
    }
    // The keys of npm, RubyGems and Bundler can have colons in them.
    let has_colons = line.starts_with(['@', '/', '"', ':']) || line.starts_with("BUNDLE_");
    let ends_key = |letter| "= \t".contains(letter) || letter == ':' && !has_colons;
    let pair = line.split_once(ends_key).or_else(|| line.split_once(':'));
    let (key, value) = pair.unwrap_or((line, ""));
    (key.trim_end_matches(':').trim_matches('"'), value.trim_start_matches(['=', ' ', '\t']))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::tools::catalog;

    /// With the rules that a built-in tool has for this file.
    fn filtered(file: &str, text: &str) -> String {
        let mut all = catalog::built_in().iter().flat_map(|tool| tool.settings.clone());
        let rules = all.find(|settings| settings.file == Path::new(file)).unwrap();
        let env = Env::from([("PASSED".into(), "x".into())]);
        let found = apply(text, rules.format, Some(&rules), &env).unwrap();
        assert!(!found.secrets.concat().contains("SECRET"), "{:?}", found.secrets);
        found.text
    }

    #[test]
    fn each_format_keeps_the_settings_and_loses_the_secrets() {
        for (file, text, expected) in [
            (
                ".npmrc",
                "; _auth=SECRET\r\n@auth:registry = https://a.test/ # SECRET\r\n//a.test/:_authToken=SECRET\r\ncache=/x",
                "@auth:registry = https://a.test/\n",
            ),
            (
                ".npmrc",
                "//a/:_authToken=${PASSED}\n//b/:_authToken=${OTHER}",
                "//a/:_authToken=${PASSED}\n",
            ),
            (
                ".npmrc",
                "//a.test/SECRET1a2b3c4d5e6f7g/:always-auth=true\nfund=false",
                "fund=false\n",
            ),
            (
                ".yarnrc",
                "\"//a.test/:_authToken\" \"SECRET\"\nregistry \"https://u:SECRET@a.test\"",
                "registry \"https://a.test\"\n",
            ),
            (
                ".pip/pip.conf",
                "[global]\nextra-index-url =\n  https://u:SECRET@a.test/\n  https://b.test/\npassword =\n  SECRET\ntimeout: 5",
                "[global]\nextra-index-url =\n  https://a.test/\n  https://b.test/\ntimeout: 5\n",
            ),
            (
                ".gradle/gradle.properties",
                "nexusLogin=a\\\nSECRET\nlogin:SECRET x\nSECRET\nsystemProp.http.proxyPassword:SECRET\norg.gradle.parallel=true",
                "org.gradle.parallel=true\n",
            ),
            (
                ".bundle/config",
                "---\nBUNDLE_A__TEST: \"u:SECRET\"\nBUNDLE_JOBS: \"4\"",
                "---\nBUNDLE_JOBS: \"4\"\n",
            ),
            (
                ".cargo/config.toml",
                "# SECRET\n[registries.a]\nindex = 'sparse+https://a.test/'\ntoken = 'SECRET'",
                "[registries.a]\nindex = \"sparse+https://a.test/\"\n",
            ),
            (
                ".yarnrc.yml",
                "npmScopes:\n  a:\n    npmAuthToken: SECRET",
                "{\n  \"npmScopes\": {\n    \"a\": {}\n  }\n}",
            ),
            (
                ".m2/settings.xml",
                "<settings><!-- SECRET --><servers><a>SECRET</a></servers><proxy><password>SECRET</password></proxy><url>http://u:SECRET@a.test</url></settings>",
                "<settings><proxy></proxy><url>http://a.test</url></settings>",
            ),
        ] {
            assert_eq!(filtered(file, text), expected, "{text}");
        }
    }

    #[test]
    fn a_file_is_harmless_only_if_its_comments_are() {
        for (text, expected) in [
            ("", true),
            ("# Faster.\nfund=false\n//a.test/:_authToken=${PASSED}", true),
            ("//a.test/:_authToken=${OTHER}", false),
            ("# //a.test/:_authToken=x", false),
            ("fund=false ; https://u:p@a.test", false),
            ("_auth=x", false),
        ] {
            let env = Env::from([("PASSED".into(), "x".into())]);
            assert_eq!(is_harmless(text, Format::Lines, None, &env), expected, "{text}");
        }
    }
}
