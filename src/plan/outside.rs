//! What the user's own programs may meet when the supervisor runs them outside the sandbox: key
//! helpers, credential helpers, ssh and gpg. They must load nothing that the agent can write.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::Command;

use super::git::scripts::Scripts;
use super::trust::Trust;
use crate::contract::path::resolve;
use crate::files::dir;
use crate::input;

/// How many files of settings are read, with those that they include.
const MAX_SETTINGS: usize = 200;

/// Where such a program runs, and how its environment differs from the caller's.
#[derive(Clone, Debug, Default)]
pub struct Outside {
    dir: PathBuf,
    /// `None` for a variable that it does not get.
    variables: Vec<(String, Option<OsString>)>,
}

impl Outside {
    /// A variable such as `PYTHONPATH` or `NODE_OPTIONS` may lead into the workspace.
    pub fn of(trust: &Trust) -> Self {
        let home = &trust.host.home;
        let dir = if trust.is_writable(home) { "/".into() } else { home.clone() };
        let mut variables = Vec::new();
        for (name, value) in
            trust.host.env.iter().filter(|(name, _)| !["HOME", "PATH"].contains(&name.as_str()))
        {
            let value = value.to_string_lossy();
            let is_safe =
                |entry: &&str| !paths_in(entry, home).any(|path| is_exposed(trust, &path));
            let safe: Vec<_> = value.split(':').filter(is_safe).collect();
            if safe.len() < value.split(':').count() {
                let is_list = !safe.is_empty() && name.ends_with("PATH");
                variables.push((name.clone(), is_list.then(|| safe.join(":").into())));
            }
        }
        variables.push(("PATH".into(), Some(trust.safe_search())));
        variables.push(("PWD".into(), Some(dir.clone().into())));
        Self { dir, variables }
    }

    pub fn command(&self, words: &[impl AsRef<OsStr>]) -> Command {
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).current_dir(&self.dir);
        for (name, value) in &self.variables {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        command
    }
}

/// Whether an agent could change what `path` leads to. People link their dot files into a repository.
fn is_exposed(trust: &Trust, path: &Path) -> bool {
    let locations = resolve(path).map_or(vec![path.to_owned()], |found| found.locations());
    locations.iter().any(|location| trust.is_writable(location) || is_free_shared_name(location))
}

/// A run may make new names at the top of these directories.
fn is_free_shared_name(path: &Path) -> bool {
    ["/tmp", "/dev/shm"].iter().any(|shared| {
        let Ok(inner) = path.strip_prefix(shared) else { return false };
        inner
            .iter()
            .next()
            .is_none_or(|top| Path::new(shared).join(top).symlink_metadata().is_err())
    })
}

/// The words of `text` that look like paths.
fn paths_in<'a>(text: &'a str, home: &'a Path) -> impl Iterator<Item = PathBuf> + 'a {
    let words = text.split(|letter: char| letter.is_whitespace() || "\"'`;|&()=,".contains(letter));
    // A path may hold blanks.
    words.chain([text]).filter_map(move |word| {
        let word = word.strip_prefix("file://").or(word.strip_prefix("-I")).unwrap_or(word);
        match ["~/", "$HOME/", "${HOME}/", "%d/"].iter().find_map(|start| word.strip_prefix(start))
        {
            Some(rest) => Some(home.join(rest)),
            None => word.starts_with('/').then(|| word.into()),
        }
    })
}

/// The files that a line of shell would run.
pub fn programs_of(trust: &Trust, line: &str) -> Vec<PathBuf> {
    let search: Vec<_> = std::env::split_paths(&trust.safe_search()).collect();
    Scripts::new(trust.host, &trust.host.home, &search).of_line(line)
}

/// Whether a line of shell would run a file that an agent can write.
pub fn runs_writable(trust: &Trust, line: &str) -> bool {
    programs_of(trust, line).iter().any(|file| is_exposed(trust, file))
}

/// Whether an agent can write these settings of ssh or gpg, those that they include, or a file
/// or a program that they name. A relative include is taken from `dir`, as ssh has it.
pub fn has_writable_settings(trust: &Trust, dir: &Path, mut files: Vec<PathBuf>) -> bool {
    let home = &trust.host.home;
    for _ in 0..MAX_SETTINGS {
        let Some(file) = files.pop() else { return is_exposed(trust, dir) };
        if is_exposed(trust, &file) {
            return true;
        }
        let text = input::read_regular(&file).unwrap_or_default();
        for line in text.lines().map(str::trim).filter(|line| !line.starts_with('#')) {
            let Some((key, rest)) = line.split_once([' ', '\t', '=']) else { continue };
            let key = key.to_lowercase();
            // A socket for sharing connections gets no key.
            if key == "controlpath" {
                continue;
            }
            let runs = key.ends_with("command") || key.ends_with("program");
            if paths_in(rest, home).any(|path| is_exposed(trust, &path))
                || runs && runs_writable(trust, rest.trim_start_matches([' ', '=']))
            {
                return true;
            }
            if key == "include" {
                for word in rest.split_whitespace().map(|word| word.trim_matches('"')) {
                    files.extend(included(&paths_in(word, home).next().unwrap_or(dir.join(word))));
                }
            }
        }
    }
    true
}

/// For a pattern: all that lies in the directory in which it begins, and that directory.
fn included(pattern: &Path) -> Vec<PathBuf> {
    let is_plain = |path: &&Path| !path.to_string_lossy().contains(['*', '?', '[']);
    match pattern.ancestors().find(is_plain) {
        Some(start) if start != pattern => {
            let inside =
                dir::walk(start).flatten().take(MAX_SETTINGS).map(|inner| start.join(inner));
            inside.chain([start.to_owned()]).collect()
        }
        _ => vec![pattern.to_owned()],
    }
}
