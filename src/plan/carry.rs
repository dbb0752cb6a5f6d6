//! Chooses which of the user's CLI settings go into the private HOME.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::host::Host;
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
        if source.trim().is_empty() {
            return Some(serde_json::json!({}));
        }
        crate::harness::settings::parse(&self.path, &source).ok().map(Into::into)
    }
}

/// Where the user's own copy of `path`, which is relative to HOME, really is.
pub fn original(harness: &Harness, host: &Host, path: &Path) -> PathBuf {
    let moved = harness.carry.moved_by.as_ref().and_then(|name| {
        let (dir, declared) = (host.cwd.join(host.var(name)?), harness.store_env.get(name)?);
        let top_level = (path.components().count() == 1).then_some(path);
        Some(dir.join(path.strip_prefix(declared).ok().or(top_level)?))
    });
    moved.unwrap_or_else(|| host.home.join(path))
}

pub fn find(
    harness: &Harness,
    trust: &Trust,
    carries: impl Fn(How) -> bool,
    warnings: &mut Vec<String>,
) -> Vec<Carried> {
    let carry = &harness.carry;
    let mut wanted: Vec<(PathBuf, How)> = Vec::new();
    let mut add = |dir: &Path, pattern: &str, how| {
        let entries = dir::entries(&original(harness, trust.host, dir));
        let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
        // Hidden entries are the CLI's own, and it wants to write them.
        let names = names.filter(|name| !name.starts_with('.') && matches_name(pattern, name));
        wanted.extend(names.map(|name| (dir.join(name), how)));
    };
    carry.link.iter().for_each(|dir| add(dir.as_ref(), "*", How::Link));
    let (globs, files): (Vec<_>, Vec<_>) = carry.copy.iter().partition(|path| path.contains('*'));
    for (dir, pattern) in globs.iter().filter_map(|glob| glob.rsplit_once('/')) {
        add(dir.as_ref(), pattern, How::Copy);
    }
    wanted.extend(files.iter().map(|path| (path.into(), How::Copy)));
    wanted.extend(carry.login.iter().map(|path| (path.into(), How::Login)));
    wanted.retain(|(_, how)| carries(*how));
    wanted.sort_by(|a, b| a.0.cmp(&b.0));

    let found = wanted.into_iter().filter_map(|(path, how)| {
        let source = original(harness, trust.host, &path);
        let metadata = source.metadata().ok()?;
        let fits = how == How::Link || metadata.is_file() && metadata.len() <= MAX_SETTINGS;
        let from = trust.derive(&source).filter(|_| fits);
        if from.is_none() {
            let why =
                if fits { "where it leads cannot be trusted" } else { "it is not a small file" };
            warnings.push(format!("{} is not carried in: {why}", source.display()));
        }
        Some(Carried { path, from: from?, how })
    });
    found.collect()
}

/// A refresh voids the token before it, so one that cannot go back logs the user out.
pub fn login_warnings(logins: &[Login], carried: &[Carried], writes_back: bool) -> Vec<String> {
    let warning = |login: &Login| {
        let real = &carried.iter().find(|file| file.path == Path::new(&login.file))?.from;
        let is_writable =
            nix::unistd::access(real.parent()?, nix::unistd::AccessFlags::W_OK).is_ok();
        (!writes_back || !is_writable).then(|| {
            let (real, other) = (real.display(), &login.alternative);
            format!("a login that this run refreshes will not go back to {real}, which would log you out; a key does not rotate: {other}")
        })
    };
    logins.iter().filter_map(warning).collect()
}

/// The carried-in login files whose content no `[[gateway.logins]]` entry describes.
pub fn undescribed_logins<'a>(harness: &Harness, carried: &'a [Carried]) -> Vec<&'a Carried> {
    let is_described =
        |file: &Carried| harness.gateway.logins.iter().any(|it| file.path == Path::new(&it.file));
    carried.iter().filter(|file| file.how == How::Login && !is_described(file)).collect()
}

/// Those never go back. Only a file of variables, or one that names no refresh token, cannot rotate.
pub fn rotation_warning(undescribed: &[&Carried]) -> Option<String> {
    let may_rotate = |file: &&&Carried| {
        !file.path.ends_with(".env")
            && file.parse().is_none_or(|it| it.to_string().to_lowercase().contains("refresh"))
    };
    let files: Vec<_> =
        undescribed.iter().filter(may_rotate).map(|it| it.from.to_string_lossy()).collect();
    (!files.is_empty()).then(|| {
        format!("a login that this run refreshes will not go back to {}, which may log you out; an API key does not rotate", files.join(" or "))
    })
}
