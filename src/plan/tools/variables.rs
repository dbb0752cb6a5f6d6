//! The variables that steer a tool: those of the caller's that come in, and those that point the
//! tool at the run's own directories.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use super::definition::{Tool, is_sessions_own};
use super::planner::{Need, Planner};
use super::secrets::{self, Verdict};
use crate::harness::glob::matches_name;
use crate::plan::environment::holds_secret;
use crate::plan::not_carried::NotCarried;
use crate::text::{self, shell_quote};

pub fn pass(planner: &mut Planner, tools: &[Tool]) {
    let run = planner.run;
    for (name, value) in &run.trust.host.env {
        let lists = |names: &[String]| names.iter().any(|pattern| is_match(pattern, name));
        let has_paths = tools.iter().any(|tool| lists(&tool.variables.paths));
        let mut advice = tools.iter().filter_map(|tool| tool.variables.withheld.get(name));
        if run.requested.contains_key(name)
            || planner.env.contains_key(name)
            || is_sessions_own(name)
        {
            // Something else has decided on it.
        } else if run.denied.contains(name) {
            let why = "the CLI's sandbox settings keep it from commands";
            planner.setup.omissions.record(NotCarried::new(
                name,
                why,
                format!("Add `--env {name}`."),
            ));
        } else if let Some(advice) = advice.next_back() {
            planner.setup.omissions.record(NotCarried::new(name, &advice.why, &advice.remedy));
        } else if !has_paths && !tools.iter().any(|tool| lists(&tool.variables.pass)) {
            continue;
        } else if tools.iter().any(|tool| lists(&tool.variables.drop)) {
            let why = "it names a place of yours, and the run has its own";
            let remedy = format!("Add `--env {name}`, and grant the place with -r or -w.");
            planner.setup.omissions.record(NotCarried::new(name, why, remedy));
        } else {
            pass_one(planner, name, value);
            if !has_paths && planner.env.contains_key(name) {
                for path in mentioned(value) {
                    need(planner, name, path, true);
                }
            }
        }
        if has_paths && run.requested.get(name).or(planner.env.get(name)) == Some(value) {
            open_paths(planner, name, value);
        }
    }
}

/// Each of the caller's variables meets each pattern, and most differ in their first letter.
fn is_match(pattern: &str, name: &str) -> bool {
    let may_match = pattern.starts_with('*') || pattern.bytes().next() == name.bytes().next();
    may_match && matches_name(pattern, name)
}

fn pass_one(planner: &mut Planner, name: &str, value: &OsStr) {
    let omitted =
        |why| NotCarried::new(name, why, format!("Add `--env {name}` to pass it as it is."));
    // A tool that lacks its token says so. One that lacks its options gives another result.
    if holds_secret(name, value) {
        return planner.setup.omissions.record(omitted("it may hold a secret"));
    }
    match secrets::judge(name, &value.to_string_lossy()) {
        Verdict::Harmless => planner.set(name, value),
        Verdict::Stripped(value) => {
            planner.set(name, value);
            planner.setup.omissions.announce(omitted("its URL came in without its credentials"));
        }
        Verdict::Secret => planner.setup.omissions.announce(omitted("it may hold a secret")),
    }
}

/// Interpreters and linkers pass over an entry that they cannot read, and say nothing.
fn open_paths(planner: &mut Planner, name: &str, value: &OsStr) {
    let trust = planner.run.trust;
    for path in entries(value).into_iter().map(|entry| trust.workspace.join(entry)) {
        if !path.exists() {
            continue;
        }
        let may_grant = !planner.run.has_json_contract
            && !trust.is_writable(&path)
            && trust.derive(&path).is_some_and(|real| !trust.is_private(&real));
        if may_grant && let Some(real) = planner.read(&path) {
            planner.setup.abilities.push(format!("reading {}", real.display()));
        }
        need(planner, name, path, false);
    }
}

/// The existing paths in a value such as `--require /a.js` or `-I/include`. They get no grant.
fn mentioned(value: &OsStr) -> Vec<PathBuf> {
    let text = value.to_string_lossy();
    let words = text.split([' ', '=', ',', '"', '\'']);
    let paths =
        words.map(|word| word.strip_prefix("-I").or(word.strip_prefix("-L")).unwrap_or(word));
    paths.map(PathBuf::from).filter(|path| path.is_absolute() && path.exists()).collect()
}

/// Has the launch warn if the run turns out not to be able to read `path`.
fn need(planner: &mut Planner, name: &str, path: PathBuf, in_part: bool) {
    let real = path.canonicalize().unwrap_or(path.clone());
    let otherwise = NotCarried::new(
        format!("{} in {name}", path.display()),
        "the run cannot read it",
        format!("Add `-r {}` if you mean it to.", shell_quote(&real.to_string_lossy())),
    );
    planner.setup.needs.push(Need { path, otherwise, warns: true, in_part });
}

/// `LD_PRELOAD` may have blanks between its entries, and `CLASSPATH` has `DIR/*` for the jars in DIR.
fn entries(value: &OsStr) -> Vec<PathBuf> {
    let mut entries = Vec::new();
    for entry in std::env::split_paths(value) {
        if entry.ends_with("*") {
            entries.extend(entry.parent().map(Path::to_owned));
        } else if entry.exists() {
            entries.push(entry);
        } else {
            let words = entry.as_os_str().as_bytes().split(|&byte| byte == b' ');
            entries.extend(words.map(|word| PathBuf::from(OsStr::from_bytes(word))));
        }
    }
    entries.retain(|entry| !entry.as_os_str().is_empty());
    entries
}

pub fn set(planner: &mut Planner, tool: &Tool) {
    let run = planner.run;
    for (name, template) in &tool.variables.set {
        let value = fill(planner, template);
        if run.trust.host.var(name).is_some_and(|own| own != value)
            && !run.requested.contains_key(name)
        {
            let remedy = format!("To use yours, add `--env {name}`, and grant it with -r or -w.");
            planner.setup.omissions.record(NotCarried::new(name, "the run has its own", remedy));
        }
        planner.set(name, value);
    }
    for (name, template) in &tool.variables.append {
        let mut value = planner.env.get(name).cloned().unwrap_or_default();
        if !value.is_empty() {
            value.push(" ");
        }
        value.push(fill(planner, template));
        planner.set(name, value);
    }
}

pub fn fill(planner: &Planner, template: &str) -> OsString {
    let paths = planner.run.paths;
    let mut value = template.as_bytes().to_vec();
    for (mark, path) in [("{home}", &paths.home), ("{tmp}", &paths.tmp), ("{cache}", &paths.cache)]
    {
        if let Some(filled) = text::replace(&value, mark.as_bytes(), path.as_os_str().as_bytes()) {
            value = filled;
        }
    }
    OsString::from_vec(value)
}
