//! The agent's environment: an allowlist of the caller's, plus what the session sets.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::base::DEFAULTS;
use super::host::Host;
use super::paths::RunPaths;
use crate::error::{Code, Result};
use crate::harness::glob::matches_name;
use crate::harness::{Harness, invocation};

pub type Env = BTreeMap<String, OsString>;

/// `NAME` or `NAME=VALUE`.
pub fn split(rule: &OsStr) -> Option<(&str, Option<&OsStr>)> {
    let mut parts = rule.as_bytes().splitn(2, |&byte| byte == b'=');
    let name = std::str::from_utf8(parts.next()?).ok()?;
    let valid = !name.is_empty()
        && name.matches('*').count() < 2
        && !name.contains(char::is_whitespace)
        && !rule.as_bytes().contains(&0);
    if !valid {
        return None;
    }
    Some((name, parts.next().map(OsStr::from_bytes)))
}

fn any_matches(patterns: &[String], name: &str) -> bool {
    patterns.iter().any(|pattern| matches_name(pattern, name))
}

fn own_where(
    host: &Host,
    is_wanted: impl Fn(&str) -> bool,
) -> impl Iterator<Item = (String, OsString)> {
    let wanted = host.env.iter().filter(move |(name, _)| is_wanted(name));
    wanted.map(|(name, value)| (name.clone(), value.clone()))
}

/// What the agent gets of the caller's environment without anyone asking.
pub fn inherited(
    host: &Host,
    harness: Option<&Harness>,
    paths: &RunPaths,
    workspace: &Path,
) -> Env {
    let passes = |name: &str| {
        let harness_own =
            harness.is_some_and(|Harness { environment, forbidden_env, store_env, .. }| {
                let barred =
                    any_matches(&environment.drop, name) || any_matches(forbidden_env, name);
                let value = host.var(name).and_then(OsStr::to_str).unwrap_or_default();
                environment.pass_with_value.get(name).is_some_and(|it| matches_name(it, value))
                    || any_matches(&environment.pass, name)
                        && !barred
                        && !store_env.contains_key(name)
            });
        harness_own || any_matches(&DEFAULTS.env, name) || any_matches(&DEFAULTS.path_env, name)
    };
    let mut env: Env = own_where(host, passes).collect();
    env.entry("PATH".into()).or_insert(super::toolchains::DEFAULT_PATH.into());
    env.insert("HOME".into(), paths.home.clone().into());
    env.insert("TMPDIR".into(), paths.tmp.clone().into());
    env.insert("PWD".into(), workspace.into());
    env.insert("STOCKADE_SESSION".into(), paths.session.clone().into());
    env.insert("STOCKADE_SOCKET".into(), paths.socket().into());
    if let Ok(own) = std::env::current_exe() {
        env.insert("STOCKADE_BIN".into(), own.into());
    }
    if let Some(harness) = harness {
        // A variable that also moves a file from the top of HOME is better left unset.
        let top_level = harness.carry.copy.iter().any(|path| !path.contains('/'));
        let moves_more = |name| top_level && harness.carry.moved_by.as_ref() == Some(name);
        for (name, path) in &harness.store_env {
            if host.var(name).is_some() && !moves_more(name) {
                env.insert(name.clone(), paths.home.join(path).into());
            }
        }
    }
    env
}

/// The variables that `--env` and the policy ask for.
pub fn asked_for(rules: &[OsString], host: &Host) -> Env {
    let mut env = Env::new();
    for (pattern, value) in rules.iter().filter_map(|rule| split(rule)) {
        if let Some(value) = value {
            env.insert(pattern.to_owned(), value.to_owned());
        } else {
            env.extend(own_where(host, |name| matches_name(pattern, name)));
        }
    }
    env
}

/// As [`asked_for`], unless one of them would undo the session's own arrangements.
pub fn requested(
    rules: &[OsString],
    host: &Host,
    harness: Option<&Harness>,
    paths: &RunPaths,
    workspace: &Path,
) -> Result<Env> {
    let mut env = asked_for(rules, host);
    if let Some(name) = ["HOME", "STOCKADE_SESSION", "STOCKADE_SOCKET", "STOCKADE_TOKEN"]
        .into_iter()
        .find(|name| env.contains_key(*name))
    {
        let moves_store = name == "HOME" && harness.is_some();
        let code = if moves_store {
            Code::HarnessSessionPersistenceDisabled
        } else {
            Code::InvalidArguments
        };
        let what = format!("`{name}` in --env or the policy's env would replace the session's own");
        return Err(
            code.error(what, "Remove it. To share a file from your HOME, grant it with -r.")
        );
    }
    if let Some(harness) = harness {
        for (name, value) in &env {
            invocation::check_variable(harness, name, value, &paths.home, workspace)?;
        }
        env.retain(|name, value| !(value.is_empty() && harness.store_env.contains_key(name)));
    }
    Ok(env)
}

/// Whether a variable's value is safe to print: stockade's own, or passed to every command.
pub fn is_public(name: &str, value: &OsStr) -> bool {
    let own = ["HOME", "TMPDIR", "PWD", "STOCKADE_SESSION", "STOCKADE_SOCKET", "STOCKADE_BIN"]
        .contains(&name);
    let common = any_matches(&DEFAULTS.env, name) || any_matches(&DEFAULTS.path_env, name);
    own || common && !has_proxy_password(name, value)
}

pub fn has_proxy_password(name: &str, value: &OsStr) -> bool {
    value.as_bytes().contains(&b'@') && name.to_uppercase().ends_with("_PROXY")
}

/// Whether the programs or files that a variable names are made readable.
pub fn grants_reads(name: &str) -> bool {
    name == "PATH" || any_matches(&DEFAULTS.path_env, name)
}

pub fn looks_secret(name: &str) -> bool {
    let name = name.to_lowercase();
    let words = ["key", "apikey", "token", "secret", "password", "passphrase", "pat", "cookie"];
    let last = name.rsplit(['_', '-']).next().unwrap_or_default();
    words.contains(&last) || ["auth", "authorization", "credentials"].contains(&last)
}

/// Whether a variable is likely to hold a secret itself, and not the name or the place of one.
pub fn holds_secret(name: &str, value: &OsStr) -> bool {
    let name = name.to_lowercase();
    let words: Vec<_> = name.split('_').collect();
    let says_so = |word: &&str| {
        ["password", "passwd", "secret", "token", "apikey"].iter().any(|it| word.ends_with(it))
    };
    let pointers = ["file", "path", "dir", "url", "name", "id", "arn", "type", "source", "limit"];
    let last = words.last().unwrap_or(&"");
    let is_named = looks_secret(&name)
        || words.iter().any(says_so) && !pointers.contains(last)
        || words.len() > 1 && ["pass", "pwd"].contains(last);
    is_named && !(Path::new(value).is_absolute() && Path::new(value).exists())
}

/// Debian's `/etc/profile` resets PATH, and Codex runs each command in a login shell. The user's
/// own profile would put their tools back, so the private HOME gets this one.
pub const PROFILE: &str = "# Puts back the tools that /etc/profile took off PATH.\n\
    case $PATH in *\"${STOCKADE_PATH-}\"*) ;; *) PATH=$STOCKADE_PATH:$PATH ;; esac\n";

/// For [`PROFILE`], once PATH is complete.
pub fn remember_path(env: &mut Env) {
    if let Some(search) = env.get("PATH").cloned() {
        env.insert("STOCKADE_PATH".into(), search);
    }
}
