//! The settings that a CLI reads, one layer a file, strongest first.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::cannot_carry;
use crate::contract::path::covers;
use crate::error::Result;
use crate::files::dir;
use crate::harness::glob::matches_name;
use crate::harness::inner_sandbox::Limits;
use crate::harness::invocation::Invocation;
use crate::harness::settings;
use crate::input::read_regular;
use crate::plan::carry::{self, Carried};
use crate::plan::git;
use crate::plan::pins::{Given, profile_file};
use crate::plan::sources::Sources;
use crate::plan::trust::Trust;

pub struct Layer {
    pub settings: Value,
    /// Where the CLI starts a relative path in these settings.
    pub anchor: PathBuf,
    pub is_project: bool,
    pub is_managed: bool,
    /// It comes from the arguments.
    pub is_given: bool,
}

pub fn read(
    call: &Invocation,
    keys: &Limits,
    given: &Given,
    sources: &Sources,
    carried: &[Carried],
    trust: &Trust,
) -> Result<Vec<Layer>> {
    let (channel, workspace) = (&call.harness.settings, trust.workspace);
    let beside = |file: &Path| file.parent().unwrap_or(workspace).to_owned();
    let layer = |settings, anchor| Layer {
        settings,
        anchor,
        is_project: false,
        is_managed: false,
        is_given: false,
    };
    let mut layers = Vec::new();

    for file in keys.managed_files.iter().flat_map(|pattern| matching(pattern)) {
        let settings = parse(&file, &file, call, keys)?;
        layers.push(Layer { is_managed: true, ..layer(settings, beside(&file)) });
    }
    let anchor = given.file.as_deref().map_or(workspace.to_owned(), beside);
    layers.push(Layer { is_given: true, ..layer(given.settings.clone().into(), anchor) });
    for project in project_dirs(trust) {
        for file in keys.project_files.iter().map(|name| project.join(name)) {
            let settings = parse(&file, &file, call, keys)?;
            layers.push(Layer { is_project: true, ..layer(settings, project.clone()) });
        }
    }
    if sources.reads_user_file() {
        for name in profile_file(call).iter().chain(&channel.file).map(Path::new) {
            if let Some(file) = carried.iter().find(|file| file.path == name) {
                let anchor = beside(&carry::original(call.harness, trust.host, name));
                layers.push(layer(parse(name, &file.from, call, keys)?, anchor));
            }
        }
    }
    if let Some(file) = channel.system_file.as_ref().map(Path::new) {
        layers.push(layer(parse(file, file, call, keys)?, beside(file)));
    }
    if let Some(file) = keys.requirements_file.as_ref().map(Path::new) {
        let settings = parse(file, file, call, keys)?;
        layers.push(Layer { is_managed: true, ..layer(settings, beside(file)) });
    }
    Ok(layers)
}

/// The workspace, and the root of the repository that it lies in, and that repository's main checkout.
fn project_dirs(trust: &Trust) -> Vec<PathBuf> {
    // In HOME, these names are the user's own files.
    let mut dirs = trust.workspace.ancestors().take_while(|dir| !covers(dir, &trust.host.home));
    let mut found: Vec<_> = dirs.clone().take(1).collect();
    found.extend(dirs.find(|dir| dir.join(".git").exists()));
    let main = git::main_checkout(trust);
    found.extend(Some(main.as_path()).filter(|dir| !covers(dir, &trust.host.home)));
    found.dedup();
    found.into_iter().map(Into::into).collect()
}

/// The files that a pattern names. A later name overrides an earlier one, so it comes first.
fn matching(pattern: &str) -> Vec<PathBuf> {
    let (dir, name) = pattern.rsplit_once('/').unwrap_or_default();
    let entries = dir::entries(dir.as_ref());
    let entries = entries.filter(|it| matches_name(name, &it.file_name().to_string_lossy()));
    let mut files: Vec<_> = entries.map(|entry| entry.path()).collect();
    files.sort_by(|a, b| b.cmp(a));
    files
}

/// A CLI may be able to read a file that does not parse here, so one that mentions its sandbox
/// cannot be passed over.
fn parse(name: &Path, file: &Path, call: &Invocation, keys: &Limits) -> Result<Value> {
    let Some(source) = read_regular(file) else { return Ok(Value::Null) };
    if let Ok(settings) = settings::parse(name, &source) {
        return Ok(settings.into());
    }
    let switches = call.harness.inner_sandbox.keys.iter().chain(&keys.enabled_by);
    if switches.filter_map(|key| key.split('.').next()).any(|word| source.contains(word)) {
        let what = format!("are not known, since {} does not parse", file.display());
        return Err(cannot_carry(what, "Correct that file."));
    }
    Ok(Value::Null)
}
