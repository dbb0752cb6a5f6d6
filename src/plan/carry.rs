//! Chooses which of the user's CLI settings go into the private HOME.

use std::fs;
use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access};
use serde::Serialize;
use tracing::debug;

use super::host::Host;
use super::policy::Rules;
use super::trust::Trust;
use crate::files::dir;
use crate::harness::Harness;
use crate::harness::gateway::Login;
use crate::harness::glob::matches_name;
use crate::os_text;

/// Settings files are small; this only guards against one that is not.
pub const MAX_SETTINGS: u64 = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum How {
    Copy,
    /// A link to the original, which stays read-only. Skills and plugins can be large.
    Link,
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
}

impl Carried {
    /// The original's content, if it is JSON, TOML or YAML.
    pub fn parse(&self) -> Option<serde_json::Value> {
        let source = crate::input::decode(&fs::read(&self.from).ok()?)?;
        crate::harness::settings::parse(&self.path, &source).ok().map(Into::into)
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
            carried.push(Carried { path, from, how });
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
    let carries_settings = rules.carry_settings != Some(false);
    if carries_settings {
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
    if carries_settings || rules.login_writeback == Some(true) {
        wanted.extend(harness.carry.login.iter().map(|path| (path.into(), How::Login)));
    }
    wanted.sort_by(|a, b| a.0.cmp(&b.0));
    wanted
}

/// A key helper runs in the supervisor, and its files may hold the key.
pub fn leave_out(carried: &mut Vec<Carried>, helper_files: &[PathBuf]) {
    carried.retain(|file| !helper_files.contains(&file.from));
}

/// A refresh voids the token before it, so one that cannot go back logs the user out.
pub fn login_warnings(logins: &[Login], carried: &[Carried], writes_back: bool) -> Vec<String> {
    let mut warnings = Vec::new();
    for login in logins {
        let Some(file) = carried.iter().find(|file| file.path == Path::new(&login.file)) else {
            continue;
        };
        let is_writable =
            file.from.parent().is_some_and(|dir| access(dir, AccessFlags::W_OK).is_ok());
        if !writes_back || !is_writable {
            let (real, other) = (file.from.display(), &login.alternative);
            warnings.push(format!("a login that this run refreshes will not go back to {real}, which would log you out; a key does not rotate: {other}"));
        }
    }
    warnings
}

/// The carried-in login files whose content no `[[gateway.logins]]` entry describes.
pub fn undescribed_logins<'a>(harness: &Harness, carried: &'a [Carried]) -> Vec<&'a Carried> {
    let is_described =
        |file: &Carried| harness.gateway.logins.iter().any(|it| file.path == Path::new(&it.file));
    carried.iter().filter(|file| file.how == How::Login && !is_described(file)).collect()
}

/// Those never go back. Only a file of variables, or one that names no refresh token, cannot rotate.
pub fn rotation_warning(harness: Option<&Harness>, carried: &[Carried]) -> Option<String> {
    let mut files = Vec::new();
    for file in undescribed_logins(harness?, carried) {
        let may_rotate = !file.path.ends_with(".env")
            && file.parse().is_none_or(|it| it.to_string().to_lowercase().contains("refresh"));
        if may_rotate {
            files.push(file.from.to_string_lossy());
        }
    }
    if files.is_empty() {
        return None;
    }
    let files = files.join(" or ");
    Some(format!(
        "a login that this run refreshes will not go back to {files}, which may log you out; an API key does not rotate"
    ))
}
