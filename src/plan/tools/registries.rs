//! What the user's own settings say of a tool's registries, secrets and all. It stays in the
//! supervisor, which plans from it how to use the credentials.

use std::path::PathBuf;

use super::definition::Registries;
use super::filter::is_among;
use crate::plan::keys::Secret;
use crate::plan::upstream::Url;

#[derive(Clone, Debug)]
pub struct UsersRegistries {
    pub tool: String,
    pub rules: Registries,
    /// Those of `rules.variables` that the caller has set, and has not given to the run.
    pub variables: Vec<(String, Secret)>,
    pub files: Vec<UsersFile>,
}

#[derive(Clone, Debug)]
pub struct UsersFile {
    pub from: PathBuf,
    /// As the user named it.
    pub named: PathBuf,
    pub text: Secret,
    pub values: Vec<(String, Secret)>,
    /// The globs of the keys that name registries and proxies.
    pub endpoints: Vec<String>,
    /// The keys whose values the copy lacks only because of what they look like.
    pub guessed: Vec<String>,
}

impl UsersRegistries {
    fn values(&self) -> impl DoubleEndedIterator<Item = &(String, Secret)> {
        self.files.iter().flat_map(|file| &file.values)
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.values().map(|(key, _)| key.as_str())
    }

    pub fn value(&self, key: &str) -> Option<&str> {
        self.values().rfind(|(known, _)| known == key).map(|(_, value)| value.0.as_str())
    }

    fn endpoints(&self) -> impl Iterator<Item = &(String, Secret)> {
        self.files
            .iter()
            .flat_map(|file| file.values.iter().filter(|(key, _)| is_among(&file.endpoints, key)))
    }

    /// The registries, with any credentials that their URLs hold.
    pub fn urls(&self) -> Vec<Url> {
        let settings = self.variables.iter().chain(self.endpoints().filter(|it| !is_proxy(&it.0)));
        let words = settings.flat_map(|(_, value)| value.0.split([' ', ',', '|', '"', '\'']));
        // uv takes `NAME=URL` too.
        let urls =
            words.filter_map(|word| Some(&word[word.find("http://").or(word.find("https://"))?..]));
        urls.filter_map(|url| Url::parse(url).ok()).collect()
    }

    /// The proxy that the tool's own settings name.
    pub fn proxy(&self) -> Option<Secret> {
        let proxies =
            self.endpoints().filter(|(key, value)| is_proxy(key) && value.0.contains(':'));
        let (_, value) = proxies.max_by_key(|(key, _)| key.contains("https"))?;
        Some(Secret(value.0.trim_matches(['"', '\'']).into()))
    }
}

/// `GOPROXY` names registries.
fn is_proxy(key: &str) -> bool {
    key.ends_with("proxy")
}
