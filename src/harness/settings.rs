//! A CLI's settings as JSON values: reading the user's, filling in placeholders,
//! and merging stockade's pins over them.

use std::path::Path;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::glob::matches_name;

pub type Object = Map<String, Value>;

/// How settings reach the CLI on its command line.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Channel {
    pub flags: Vec<String>,
    pub style: Style,
    /// The user's settings file, relative to HOME.
    pub file: Option<String>,
    /// Conditions, as a route has them, under which the CLI passes that file over.
    pub file_unread_when: Vec<String>,
    /// The host's settings file, which the user's overrides.
    pub system_file: Option<String>,
    /// The flags that choose a profile, and its file with `{profile}` for the name.
    pub profile_flags: Vec<String>,
    pub profile_file: Option<String>,
    /// The project's settings file, relative to the workspace.
    pub project_file: Option<String>,
    /// The JSON files in which the CLI accepts comments, relative to HOME or to the workspace.
    pub comments_in: Vec<String>,
}

impl Channel {
    pub fn has_comments(&self, name: &Path) -> bool {
        self.comments_in.iter().any(|pattern| matches_name(pattern, &name.to_string_lossy()))
    }

    /// As [`read`], in the way that this CLI reads the file.
    pub fn read(&self, name: impl AsRef<Path>, from: &Path) -> Object {
        let (name, source) = (name.as_ref(), crate::input::read_regular(from));
        let parsed = source.and_then(|it| parse_as(name, &it, self.has_comments(name)).ok());
        parsed.unwrap_or_default()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Style {
    /// One flag with a JSON object or the name of a file; a later flag replaces it whole.
    #[default]
    Json,
    /// One flag for each `dotted.key=TOML`; the last one for a key wins.
    KeyValue,
}

fn is_toml(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "toml")
}

/// Parses a settings file, as TOML, YAML or JSON according to its name.
pub fn parse(path: &Path, source: &str) -> Result<Object, String> {
    if is_toml(path) {
        toml::from_str(source).map_err(|error| crate::input::toml_problem(source, &error))
    } else if path.extension().is_some_and(|extension| extension == "yaml") {
        serde_saphyr::from_str(source).map_err(|error| error.to_string())
    } else {
        serde_json::from_str(source).map_err(|error| error.to_string())
    }
}

/// As [`parse`]. With `has_comments`, the file is JSON with comments, or JSON5.
pub fn parse_as(path: &Path, source: &str, has_comments: bool) -> Result<Object, String> {
    if !has_comments {
        return parse(path, source);
    }
    let options = jsonc_parser::ParseOptions { allow_missing_commas: false, ..Default::default() };
    jsonc_parser::parse_to_serde_value(source, &options).map_err(|error| error.to_string())
}

/// A settings file, or nothing if it is malformed, which the CLI will report.
pub fn read(name: impl AsRef<Path>, from: &Path) -> Object {
    crate::input::read_regular(from)
        .and_then(|source| parse(name.as_ref(), &source).ok())
        .unwrap_or_default()
}

/// JSON serves as YAML too.
pub fn render(path: &Path, settings: &Object) -> Result<String, String> {
    if is_toml(path) {
        toml::to_string(settings).map_err(|error| error.to_string())
    } else {
        serde_json::to_string_pretty(settings).map_err(|error| error.to_string())
    }
}

/// `a.b=1` as `{"a": {"b": 1}}`. A value that is not TOML is a string.
pub fn parse_key_value(text: &str) -> Option<Object> {
    let (key, value) = text.split_once('=')?;
    let parsed = toml::from_str::<Object>(&format!("v = {}", value.trim())).ok();
    let value = parsed.and_then(|mut table| table.remove("v")).unwrap_or(value.trim().into());
    let nest = |inner, key: &str| Value::Object(Object::from_iter([(key.to_owned(), inner)]));
    match key.trim().rsplit('.').fold(value, nest) {
        Value::Object(object) => Some(object),
        _ => None,
    }
}

pub fn render_key_value(key: &str, value: &Value) -> Option<String> {
    Some(format!("{key}={}", toml::Value::try_from(value).ok()?))
}

/// Merges `over` into `base`, joining lists. Returns the keys whose values were replaced.
pub fn merge(base: &mut Object, over: Object) -> Vec<String> {
    let mut replaced = Vec::new();
    for (key, value) in over {
        match (base.get_mut(&key), value) {
            (Some(Value::Object(inner)), Value::Object(value)) => {
                replaced.extend(merge(inner, value).iter().map(|inner| format!("{key}.{inner}")));
            }
            (Some(Value::Array(list)), Value::Array(mut more)) => {
                more.retain(|value| !list.contains(value));
                list.extend(more);
            }
            (old, value) => {
                if old.is_some_and(|old| *old != value) {
                    replaced.push(key.clone());
                }
                base.insert(key, value);
            }
        }
    }
    replaced
}

/// The value at a dotted path, unless it is null.
pub fn get<'a>(document: &'a Value, path: &str) -> Option<&'a Value> {
    path.split('.').try_fold(document, |value, key| value.get(key)).filter(|found| !found.is_null())
}

/// Sets the value at a path, making tables of whatever is in the way.
pub fn set(document: &mut Value, path: &[&str], value: Value) {
    let Some((first, rest)) = path.split_first() else {
        *document = value;
        return;
    };
    if let Some(item) = first.parse::<usize>().ok().and_then(|at| document.get_mut(at)) {
        return set(item, rest, value);
    } else if !document.is_object() {
        *document = Object::new().into();
    }
    set(&mut document[*first], rest, value);
}

/// Removes the value that `keys` lead to, and each table that this leaves empty.
pub fn remove(document: &mut Value, keys: &[String]) {
    let (Some((first, rest)), Value::Object(table)) = (keys.split_first(), document) else {
        return;
    };
    let Some(inner) = table.get_mut(first) else { return };
    remove(inner, rest);
    if rest.is_empty() || inner.as_object().is_some_and(Object::is_empty) {
        table.retain(|key, _| key != first);
    }
}

/// The strings at a dotted path, in which `*` stands for every key.
pub fn strings_at<'a>(settings: &'a Object, path: &str) -> Vec<&'a str> {
    let (first, rest) = path.split_once('.').map_or((path, None), |(a, b)| (a, Some(b)));
    let values = settings.iter().filter(|(key, _)| first == "*" || *key == first);
    let found = values.flat_map(|(_, value)| match (value, rest) {
        (Value::String(text), None) => vec![text.as_str()],
        (Value::Object(inner), Some(rest)) => strings_at(inner, rest),
        _ => Vec::new(),
    });
    found.collect()
}

/// What `{home}`, `{workspace}`, `{env:NAME}` and `{env:NAME:N}` (the last N characters) stand for.
pub struct Placeholders<'a> {
    pub home: &'a Path,
    pub workspace: &'a Path,
    pub env: &'a dyn Fn(&str) -> Option<String>,
}

impl Placeholders<'_> {
    /// `None` if the text needs a variable that is not set.
    pub fn fill(&self, text: &str) -> Option<String> {
        if let Some(spec) = text.strip_prefix("{env:").and_then(|rest| rest.strip_suffix('}')) {
            let (name, keep) = spec.split_once(':').unwrap_or((spec, ""));
            let value = (self.env)(name)?;
            let skip = value.chars().count().saturating_sub(keep.parse().unwrap_or(usize::MAX));
            return Some(value.chars().skip(skip).collect());
        }
        let home = self.home.to_string_lossy();
        let parts: Vec<_> = text.split("{workspace}").map(|p| p.replace("{home}", &home)).collect();
        Some(parts.join(&self.workspace.to_string_lossy()))
    }

    pub fn fill_object(&self, object: &Object) -> Option<Object> {
        object.iter().map(|(key, value)| Some((self.fill(key)?, self.fill_value(value)?))).collect()
    }

    fn fill_value(&self, value: &Value) -> Option<Value> {
        match value {
            Value::String(text) => self.fill(text).map(Value::String),
            Value::Array(list) => list.iter().map(|value| self.fill_value(value)).collect(),
            Value::Object(object) => self.fill_object(object).map(Value::Object),
            other => Some(other.clone()),
        }
    }
}
