//! Chooses which of the user's CLI settings go into the private HOME.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Serialize;
use tracing::debug;

use super::host::Host;
use super::policy::Rules;
use super::tokens;
use super::trust::Trust;
use crate::files::dir;
use crate::harness::glob::matches_name;
use crate::harness::{Harness, settings};
use crate::os_text;

/// Settings files are small; this only guards against one that is not.
pub const MAX_SETTINGS: u64 = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum How {
    Copy,
    /// A link to the original, which stays read-only. Skills and plugins can be large.
    Link,
    /// A copy without its refresh tokens, which lasts as long as the run.
    Login,
}

#[derive(Clone, Debug, Serialize)]
pub struct Carried {
    /// Relative to the private HOME.
    #[serde(with = "os_text")]
    pub path: PathBuf,
    #[serde(with = "os_text")]
    pub from: PathBuf,
    pub how: How,
    /// A link to something that the settings name. Each run gets it afresh.
    #[serde(skip)]
    pub is_referred: bool,
    #[serde(skip)]
    pub has_comments: bool,
}

impl Carried {
    pub fn referred(path: PathBuf, from: PathBuf) -> Self {
        Self { path, from, how: How::Link, is_referred: true, has_comments: false }
    }

    /// The original's content, if it is JSON, TOML or YAML.
    pub fn parse(&self) -> Option<serde_json::Value> {
        let source = crate::input::decode(&fs::read(&self.from).ok()?)?;
        settings::parse_as(&self.path, &source, self.has_comments).ok().map(Into::into)
    }

    fn without_refresh_tokens(&self) -> Option<tokens::Stripped> {
        tokens::strip(&self.path, &fs::read(&self.from).ok()?)
    }
}

/// Where the user's own copy of `path`, which is relative to HOME, really is.
pub fn original(harness: &Harness, host: &Host, path: &Path) -> PathBuf {
    if let Some(name) = &harness.carry.moved_by
        && let (Some(dir), Some(declared)) = (host.var(name), harness.store_env.get(name))
    {
        let dir = host.cwd.join(dir);
        if let Ok(inner) = path.strip_prefix(declared) {
            return dir.join(inner);
        }
        // A file at the top of HOME, such as `.claude.json`, moves into that directory too.
        if path.components().count() == 1 {
            return dir.join(path);
        }
    }
    host.home.join(path)
}

pub fn find(
    harness: Option<&Harness>,
    rules: &Rules,
    trust: &Trust,
    warnings: &mut Vec<String>,
) -> Vec<Carried> {
    let Some(harness) = harness else { return Vec::new() };
    let mut carried = Vec::new();
    for (path, how) in wanted(harness, rules, trust.host) {
        let source = original(harness, trust.host, &path);
        let Ok(metadata) = source.metadata() else { continue };
        let mut leave =
            |why| warnings.push(format!("{} is not carried in: {why}", source.display()));
        let is_small_file = metadata.is_file() && metadata.len() <= MAX_SETTINGS;
        if how != How::Link && !is_small_file {
            leave("it is not a small file");
        } else if let Some(from) = trust.derive(&source) {
            let has_comments = harness.settings.has_comments(&path);
            let file = Carried { path, from, how, is_referred: false, has_comments };
            if how == How::Login && file.without_refresh_tokens().is_none() {
                leave("its refresh token cannot be found and left out; use an API key");
            } else {
                carried.push(file);
            }
        } else {
            leave("where it leads cannot be trusted");
        }
    }
    carried
}

/// The paths under HOME that the contract and the rules ask for, whether or not they exist.
fn wanted(harness: &Harness, rules: &Rules, host: &Host) -> Vec<(PathBuf, How)> {
    let matching = |dir: &str, pattern: &str, how| -> Vec<(PathBuf, How)> {
        let entries = dir::entries(&original(harness, host, dir.as_ref()));
        let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
        // Hidden entries are the CLI's own, and it wants to write them.
        let names = names.filter(|name| !name.starts_with('.') && matches_name(pattern, name));
        names.map(|name| (Path::new(dir).join(name), how)).collect()
    };
    let mut wanted = Vec::new();
    if rules.carry_settings != Some(false) {
        for dir in &harness.carry.link {
            wanted.extend(matching(dir, "*", How::Link));
        }
        for path in &harness.carry.copy {
            if !path.contains('*') {
                wanted.push((path.into(), How::Copy));
            } else if let Some((dir, pattern)) = path.rsplit_once('/') {
                wanted.extend(matching(dir, pattern, How::Copy));
            }
        }
    } else {
        debug!("no settings are carried in: `carry_settings` is off");
    }
    if rules.uses_login() {
        wanted.extend(harness.carry.login.iter().map(|path| (path.into(), How::Login)));
    }
    wanted.sort_by(|a, b| a.0.cmp(&b.0));
    wanted
}

/// A key helper runs in the supervisor, and its files may hold the key.
pub fn leave_out(carried: &mut Vec<Carried>, helper_files: &[PathBuf]) {
    carried.retain(|file| !helper_files.contains(&file.from));
}

/// Whether a `[[gateway.logins]]` entry says what the login file at `path` holds.
pub fn is_described(harness: &Harness, path: &Path) -> bool {
    harness.gateway.logins.iter().any(|login| path == Path::new(&login.file))
}

pub fn undescribed_logins<'a>(harness: &Harness, carried: &'a [Carried]) -> Vec<&'a Carried> {
    let logins = carried.iter().filter(|file| file.how == How::Login);
    logins.filter(|file| !is_described(harness, &file.path)).collect()
}

/// stockade knows no way to have those refreshed.
pub fn expiry_warnings(harness: &Harness, carried: &[Carried]) -> Vec<String> {
    let mut warnings = Vec::new();
    for file in undescribed_logins(harness, carried) {
        if file.without_refresh_tokens().is_some_and(|it| !it.removed.is_empty()) {
            warnings.push(format!(
                "the login in {} lasts until its access token expires; to renew it, use the CLI outside stockade",
                file.from.display()
            ));
        }
    }
    warnings
}
