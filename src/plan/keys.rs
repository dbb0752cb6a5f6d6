//! The user's model keys: finding them, and putting a per-run token wherever the agent would
//! have seen one.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use serde_json::{Value, json};

use super::environment::{self, Env, looks_secret};
use super::sources::{EVERY, Field, Found, Origin, Sources};
use crate::harness::gateway::{Gateway, Route};
use crate::harness::settings;
use crate::input;
use crate::text;

/// A shorter key is a placeholder such as `ollama`, which may also be the name of something.
const DISTINCTIVE: usize = 16;
const TOKEN_BYTES: usize = 24;

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Secret(pub String);

impl std::fmt::Debug for Secret {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("<hidden>")
    }
}

#[derive(Clone, Debug)]
pub struct Key {
    pub token: Secret,
    /// Empty until its helper has run, or its login has been read.
    pub value: Secret,
    /// The command that prints the key.
    pub helper: Option<Vec<Secret>>,
}

/// A key that a route may send: in one named header, or else in the usual ones.
#[derive(Clone, Debug)]
pub struct Binding {
    pub key: usize,
    pub header: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Keys {
    pub keys: Vec<Key>,
    /// What the agent gets in place of each field's value.
    edits: Vec<(Field, Value)>,
    /// The URLs of the user's proxies that hold a password.
    proxies: Vec<Secret>,
    /// What the agent gets in place of those. It is good for one run, so it is not stored.
    relay: Option<String>,
    seed: [u8; 32],
    /// How much of a key's end the CLI stores, in order to recognise it.
    tail: usize,
    /// How the vendor's keys start.
    prefix: String,
    /// Only the edited fields get a token, since a provider with no route may need the same key.
    edits_only: bool,
}

fn is_secret_header(name: &str, value: &str) -> bool {
    let is_opaque = value.len() >= DISTINCTIVE
        && value.contains(|c: char| c.is_ascii_digit())
        && !value.contains([' ', '/', ',', '.']);
    !value.is_empty()
        && (looks_secret(name) || is_opaque && !name.to_lowercase().starts_with("anthropic-"))
}

/// Splits `Bearer abc` into its scheme, with the space, and the credential.
pub fn split_scheme(value: &str) -> (&str, &str) {
    let scheme = value.split_once(' ').map(|(scheme, _)| scheme);
    let scheme = scheme.filter(|word| word.bytes().all(|byte| byte.is_ascii_alphabetic()));
    value.split_at(scheme.map_or(0, |word| word.len() + 1))
}

impl Keys {
    pub fn new(seed: [u8; 32], gateway: &Gateway) -> Self {
        let (tail, prefix) = (gateway.key_tail, gateway.key_prefix.clone());
        Self { seed, tail, prefix, edits_only: gateway.partial, ..Self::default() }
    }

    fn add(&mut self, value: &str, helper: Option<Vec<Secret>>) -> usize {
        use sha2::Digest;
        let known = self.keys.iter().position(|key| key.value.0 == value && key.helper == helper);
        if let Some(index) = known {
            return index;
        }
        let index = self.keys.len();
        let digest = sha2::Sha256::digest([&self.seed[..], &index.to_be_bytes()].concat());
        let prefix = if value.starts_with(&self.prefix) { &self.prefix } else { "" };
        let token = Secret(format!("{prefix}stockade-{}", text::hex(&digest[..TOKEN_BYTES])));
        self.keys.push(Key { token, value: Secret(value.into()), helper });
        index
    }

    /// Adds the key of a login's access token, whose value the gateway asks for at each request.
    pub fn add_for_login(&mut self) -> usize {
        self.add("", None)
    }

    /// The same keys, for finding every copy of them.
    pub fn everywhere(&self) -> Self {
        Self { edits_only: false, relay: None, ..self.clone() }
    }

    pub fn edit(&mut self, field: Field, value: Value) {
        self.edits.retain(|(known, _)| *known != field);
        self.edits.push((field, value));
    }

    pub fn fields(&self) -> impl Iterator<Item = &Field> {
        self.edits.iter().map(|(field, _)| field)
    }

    fn disguise(&mut self, value: &str) -> (usize, String) {
        let (scheme, credential) = split_scheme(value.trim());
        let key = self.add(credential, None);
        (key, format!("{scheme}{}", self.keys[key].token.0))
    }

    /// Gives a field a token in place of its key.
    pub fn hide(&mut self, found: Found) -> Option<usize> {
        let (key, disguised) = self.disguise(found.text()?);
        self.edit(found.field, disguised.into());
        Some(key)
    }

    /// As [`Self::hide`], for a secret whose token the CLI would take for a real one and try to use.
    pub fn blank(&mut self, found: Found) {
        let field = found.field.clone();
        self.hide(found);
        self.edit(field, "".into());
    }

    /// Gives a field the address `relay` in place of a proxy's URL that holds a password.
    pub fn hide_proxy(&mut self, found: Found, relay: String) {
        self.proxies.extend(found.text().map(|url| Secret(url.into())));
        self.edit(found.field, relay.clone().into());
        self.relay = Some(relay);
    }

    /// Each proxy's `USER:PASSWORD@HOST`, also as JSON spells it. The host is there because a short
    /// user's name alone could be part of anything.
    pub fn proxy_logins(&self) -> Vec<String> {
        let mut logins = Vec::new();
        for Secret(url) in &self.proxies {
            let login =
                url.split_once("://").map_or(&**url, |(_, rest)| rest).trim_end_matches('/');
            let quoted = Value::from(login).to_string();
            logins.extend([login.to_owned(), quoted[1..quoted.len() - 1].to_owned()]);
        }
        logins
    }

    /// Hides every value of a reference, and returns the key that the CLI would use.
    fn hide_all(&mut self, found: Vec<Found>, header: Option<&str>) -> Option<Binding> {
        let keys: Vec<_> = found.into_iter().filter_map(|found| self.hide(found)).collect();
        Some(Binding { key: *keys.first()?, header: header.map(str::to_lowercase) })
    }

    /// Hides the keys of one route. With [`EVERY`] for `provider`, those of all providers.
    /// A variable for which `spares` holds is left as it is.
    pub fn take(
        &mut self,
        route: &Route,
        sources: &Sources,
        provider: &str,
        spares: &dyn Fn(&Field) -> bool,
    ) -> Vec<Binding> {
        let all = |reference: &str| {
            let mut found = sources.all(reference, provider);
            found.retain(|found| !spares(&found.field));
            found
        };
        let variable = |named: &Found| all(&format!("env:{}", named.text().unwrap_or_default()));
        let mut bindings = Vec::new();
        for reference in &route.keys {
            bindings.extend(self.hide_all(all(reference), None));
        }
        for reference in &route.key_variables {
            let found = all(reference).iter().flat_map(variable).collect();
            bindings.extend(self.hide_all(found, None));
        }
        for named in route.header_variables.iter().flat_map(|table| all(&format!("{table}.*"))) {
            if looks_secret(named.field.name()) || named.text().is_some_and(looks_secret) {
                bindings.extend(self.hide_all(variable(&named), Some(named.field.name())));
            }
        }
        for found in route.headers.iter().flat_map(|reference| all(reference)) {
            self.hide_headers(found, &mut bindings);
        }
        for reference in &route.helpers {
            let chosen = if provider == EVERY { None } else { sources.decide(reference, provider) };
            for found in all(reference) {
                // Each is hidden, and only the one that the CLI would use is ever run.
                let is_chosen = chosen.as_ref().is_some_and(|chosen| chosen.field == found.field);
                if let Some(key) = self.hide_helper(found)
                    && is_chosen
                {
                    bindings.push(Binding { key, header: None });
                }
            }
        }
        bindings
    }

    fn hide_headers(&mut self, Found { field, value }: Found, bindings: &mut Vec<Binding>) {
        let mut disguise = |name: &str, value: &str| {
            if !is_secret_header(name.trim(), value.trim()) {
                return None;
            }
            let (key, disguised) = self.disguise(value);
            bindings.push(Binding { key, header: Some(name.trim().to_lowercase()) });
            Some(disguised)
        };
        let mut edited = value.clone();
        if let Value::String(lines) = &mut edited {
            let line = |line: &str| {
                let hidden = line
                    .split_once(':')
                    .and_then(|(name, value)| Some(format!("{name}: {}", disguise(name, value)?)));
                hidden.unwrap_or(line.into())
            };
            *lines = lines.split('\n').map(line).collect::<Vec<_>>().join("\n");
        } else {
            for (name, value) in edited.as_object_mut().into_iter().flatten() {
                if let Some(disguised) = value.as_str().and_then(|text| disguise(name, text)) {
                    *value = disguised.into();
                }
            }
        }
        if edited != value {
            self.edit(field, edited);
        }
    }

    /// The agent's copy of a helper prints the token.
    fn hide_helper(&mut self, found: Found) -> Option<usize> {
        let words = match found.text() {
            Some(line) => vec!["/bin/sh", "-c", line],
            None => {
                let args = found.value["args"].as_array().into_iter().flatten();
                let words = [&found.value["command"]].into_iter().chain(args);
                words.map(Value::as_str).collect::<Option<_>>()?
            }
        };
        let key = self.add("", Some(words.into_iter().map(|word| Secret(word.into())).collect()));
        let token = &self.keys[key].token.0;
        let replacement = match found.value {
            Value::String(_) => json!(format!("echo {token}")),
            _ => json!({"command": "echo", "args": [token]}),
        };
        self.edit(found.field, replacement);
        Some(key)
    }

    /// Each secret that is long enough to be told from other text, with what takes its place.
    fn replacements(&self) -> Vec<(Vec<u8>, Vec<u8>)> {
        let distinctive = self.keys.iter().filter(|key| key.value.0.len() >= DISTINCTIVE);
        let mut pairs: Vec<_> =
            distinctive.map(|key| (key.value.0.as_bytes(), key.token.0.as_bytes())).collect();
        // Tails come after every whole key, which replacing its tail would break up.
        if self.tail >= DISTINCTIVE {
            for (value, token) in pairs.clone() {
                if value.len().min(token.len()) >= self.tail {
                    pairs.push((
                        &value[value.len() - self.tail..],
                        &token[token.len() - self.tail..],
                    ));
                }
            }
        }
        if let Some(relay) = &self.relay {
            pairs.extend(self.proxies.iter().map(|url| (url.0.as_bytes(), relay.as_bytes())));
        }
        let logins = self.proxy_logins();
        for login in &logins {
            let host = login.rsplit('@').next().unwrap_or_default();
            pairs.push((login.as_bytes(), host.as_bytes()));
        }
        pairs.into_iter().map(|(value, token)| (value.into(), token.into())).collect()
    }

    /// How many bytes at the end of `bytes` could be the start of a secret.
    pub fn unfinished(&self, bytes: &[u8]) -> usize {
        let secrets = self.replacements().into_iter();
        secrets.map(|(secret, _)| text::unfinished(bytes, &secret)).max().unwrap_or(0)
    }

    /// `bytes` with each key replaced by its token, and with no proxy's password.
    pub fn scrub(&self, bytes: &[u8]) -> Option<Vec<u8>> {
        let mut scrubbed: Option<Vec<u8>> = None;
        for (value, token) in &self.replacements() {
            if let Some(replaced) =
                text::replace(scrubbed.as_deref().unwrap_or(bytes), value, token)
            {
                scrubbed = Some(replaced);
            }
        }
        scrubbed
    }

    pub fn scrub_os(&self, text: &mut OsString) {
        if let Some(scrubbed) = self.scrub(text.as_encoded_bytes()) {
            *text = std::os::unix::ffi::OsStringExt::from_vec(scrubbed);
        }
    }

    /// Whether `text` holds a key, or is a `NAME=VALUE` that sets one.
    pub fn are_in(&self, text: &OsStr) -> bool {
        let name = environment::split(text).and_then(|(name, value)| value.and(Some(name)));
        let is_named =
            |field: &Field| field.origin == Origin::Environment && Some(field.name()) == name;
        self.scrub(text.as_encoded_bytes()).is_some() || self.fields().any(is_named)
    }

    pub fn scrub_text(&self, text: &mut String) {
        if let Some(scrubbed) = self.scrub(text.as_bytes()) {
            *text = String::from_utf8_lossy(&scrubbed).into_owned();
        }
    }

    fn scrub_value(&self, value: &mut Value) {
        match value {
            Value::String(text) => self.scrub_text(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.scrub_value(item)),
            Value::Object(members) => members.values_mut().for_each(|item| self.scrub_value(item)),
            _ => {}
        }
    }

    /// Applies the edits to a whole document, and returns whether that changed it.
    pub fn mask(&self, origin: &Origin, document: &mut Value) -> bool {
        let before = document.clone();
        for (field, value) in self.edits.iter().filter(|(field, _)| field.origin == *origin) {
            let path: Vec<_> = field.path.iter().map(String::as_str).collect();
            settings::set(document, &path, value.clone());
        }
        if !self.edits_only {
            self.scrub_value(document);
        }
        *document != before
    }

    pub fn mask_env(&self, env: &mut Env) {
        for (field, value) in self.edits.iter().filter(|it| it.0.origin == Origin::Environment) {
            env.insert(field.name().into(), value.as_str().unwrap_or_default().into());
        }
        if !self.edits_only {
            for value in env.values_mut() {
                self.scrub_os(value);
            }
        }
    }

    /// The agent's copy of a file under HOME, if that differs from the original.
    pub fn mask_file(
        &self,
        path: &Path,
        has_comments: bool,
        bytes: &[u8],
    ) -> std::io::Result<Option<Vec<u8>>> {
        if self.keys.is_empty() && self.edits.is_empty() {
            return Ok(None);
        }
        let parsed = input::decode(bytes)
            .and_then(|source| settings::parse_as(path, &source, has_comments).ok());
        let mut document = Value::from(parsed.unwrap_or_default());
        match (self.mask(&Origin::Home(path.into()), &mut document), document) {
            (true, Value::Object(masked)) => settings::render(path, &masked)
                .map(|text| Some(text.into()))
                .map_err(std::io::Error::other),
            _ if self.edits_only => Ok(None),
            _ => Ok(self.scrub(bytes)),
        }
    }
}
