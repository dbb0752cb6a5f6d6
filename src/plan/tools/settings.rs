//! Plans the copies of the user's settings files, which hold no secrets.

use std::path::Path;

use super::definition::{Settings, Tool};
use super::filter::{self, Filtered};
use super::planner::{Copy, Planner};
use super::registries::{UsersFile, UsersRegistries};
use crate::error::Code;
use crate::input;
use crate::plan::keys::Secret;
use crate::plan::not_carried::{NotCarried, Omissions};

pub fn copy(planner: &mut Planner, tool: &Tool) {
    let mut files = Vec::new();
    for settings in &tool.settings {
        planner.setup.system_files.extend(settings.system_files.iter().cloned());
        if !settings.in_prefix.is_empty() {
            planner.setup.prefix_settings.push(settings.in_place());
        }
        match copy_of(planner, settings, &mut files) {
            Some(copy) => planner.setup.copies.push(copy),
            None => planner.setup.without_copy.extend(settings.in_cache.clone()),
        }
    }
    if !planner.run.carries_settings {
        return;
    }
    if let Some(rules) = tool.registries.clone() {
        let mut variables = Vec::new();
        for name in rules.variables.iter().filter(|it| !planner.run.requested.contains_key(*it)) {
            if let Some(value) = planner.run.trust.host.var(name) {
                variables.push((name.clone(), Secret(value.to_string_lossy().into_owned())));
            }
        }
        let tool = tool.name.clone();
        planner.setup.registries.push(UsersRegistries { tool, rules, variables, files });
    }
    for unread in &tool.unread {
        let files = unread.files.iter().filter_map(|place| place.locate(planner.run.trust.host));
        for file in files.filter(|file| file.exists()) {
            planner.setup.omissions.announce(NotCarried::new(
                file.display(),
                &unread.why,
                &unread.remedy,
            ));
        }
    }
}

/// The whole text of a regular file that is not too large.
pub fn read(path: &Path) -> Option<String> {
    if !path.is_file() {
        return None;
    }
    input::read_file(path, Code::InvalidPolicy).ok().filter(|text| !text.contains('\0'))
}

/// Adds the original to `files`.
fn copy_of(planner: &mut Planner, settings: &Settings, files: &mut Vec<UsersFile>) -> Option<Copy> {
    let trust = planner.run.trust;
    let moved = settings.moved_to.iter().find_map(|place| place.locate(trust.host));
    let source = moved.unwrap_or_else(|| trust.host.home.join(&settings.file));
    if !planner.run.carries_settings || !source.is_file() {
        return None;
    }
    let omitted = |why: &str, remedy: &str| NotCarried::new(source.display(), why, remedy);
    let Some(from) = trust.derive(&source) else {
        let why = "it leads through a link that an agent could have made";
        planner.setup.omissions.announce(omitted(why, "Replace the link with a copy."));
        return None;
    };
    let variables = planner.variables();
    let parse = |text: String| {
        Some((filter::apply(&text, settings.format, Some(settings), &variables)?, text))
    };
    let Some((filtered, text)) = read(&from).and_then(parse) else {
        let why = "it cannot be read or parsed, so its secrets cannot be taken out";
        planner.setup.omissions.announce(omitted(why, "Correct the file."));
        return None;
    };
    report(&mut planner.setup.omissions, &filtered, &source);
    // One run must not widen the next.
    if !trust.is_writable(&from) {
        follow(planner, settings, &filtered);
    }
    let (path, in_cache) = (settings.file.clone(), settings.in_cache.clone());
    files.push(UsersFile {
        from: from.clone(),
        named: source,
        text: Secret(text),
        values: filtered.all,
        endpoints: settings.endpoints.clone(),
        guessed: filtered.guessed,
    });
    Some(Copy { from, path, in_cache, content: filtered.text, lines_for_run: Vec::new() })
}

/// Names what was taken out of `file`. A guess may be wrong and change a result, so the launch says it.
pub fn report(omissions: &mut Omissions, filtered: &Filtered, file: &Path) {
    let mut named = filtered.secrets.clone();
    named.retain(|key| !filtered.guessed.contains(key));
    if !named.is_empty() {
        omissions.record(NotCarried::new(
            format!("{} in {}", named.join(", "), file.display()),
            "a setting that may hold a secret is left out",
            "Pass the tool's own variable for it with --env.",
        ));
    }
    if !filtered.guessed.is_empty() {
        omissions.announce(NotCarried::new(
            format!("{} in {}", filtered.guessed.join(", "), file.display()),
            "a value that looks like a secret is left out, and a URL loses its credentials",
            "Pass the tool's own variable for it with --env, or list the key under `harmless` in the tool's file.",
        ));
    }
}

/// Lets the run reach the registries and read the certificates that the settings name.
pub fn follow(planner: &mut Planner, settings: &Settings, filtered: &Filtered) {
    for (key, value) in &filtered.kept {
        if filter::is_among(&settings.endpoints, key) {
            planner.setup.endpoints.push((key.clone(), value.clone()));
        }
        let path = Path::new(value.trim_matches(['"', '\'']));
        if filter::is_among(&settings.certificates, key)
            && path.is_absolute()
            && !planner.run.has_json_contract
        {
            let is_public =
                |text: String| text.contains("BEGIN CERTIFICATE") && !text.contains("PRIVATE KEY");
            if read(path).is_some_and(is_public) {
                planner.read(path);
                planner.setup.certificates.push(path.into());
            }
        }
    }
}
