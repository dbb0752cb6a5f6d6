//! The user's own installs, which a tool would look for in HOME. Only the parts that a tool's file
//! names become readable, which leaves out the credentials beside them.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE;
use sha2::{Digest, Sha256};

use super::definition::{Install, Place, Tool};
use super::planner::{Link, Need, Planner};
use super::{secrets, settings, variables};
use crate::contract::path::covers;
use crate::files::dir;
use crate::harness::glob;
use crate::plan::host::Host;
use crate::plan::not_carried::NotCarried;
use crate::text::shell_quote;

const DIGEST_LENGTH: usize = 8;

pub fn find(planner: &mut Planner, tool: &Tool) {
    for install in &tool.installs {
        if open(planner, tool, install).is_none()
            && !install.otherwise.is_empty()
            && planner.installed(tool).is_some()
        {
            for (name, template) in &install.otherwise {
                if !planner.env.contains_key(name) {
                    planner.set(name, variables::fill(planner, template));
                }
            }
        }
    }
}

/// `None` if the user has no such install.
fn open(planner: &mut Planner, tool: &Tool, install: &Install) -> Option<()> {
    let trust = planner.run.trust;
    let place = if install.of_command {
        prefix_of(planner, tool)
    } else {
        locate(&install.from, trust.host)
    };
    let root = trust.derive(&place?)?;
    match &install.each {
        Some(pattern) => open_each(planner, tool, install, &root, pattern)?,
        None => open_parts(planner, tool, install, &root)?,
    }
    if let Some(name) = &install.variable
        && !planner.env.contains_key(name)
    {
        planner.set(name, &root);
    }
    if let Some(path) = &install.link {
        planner.setup.links.push(Link { path: path.clone(), target: root });
    }
    Some(())
}

fn open_parts(planner: &mut Planner, tool: &Tool, install: &Install, root: &Path) -> Option<()> {
    let workspace = planner.run.trust.workspace;
    let parts = parts_of(install, root, workspace);
    planner.first_installs.entry(tool.name.clone()).or_insert(parts.first()?.clone());
    planner.setup.prefixes.extend(matching(root, &install.prefixes, workspace));
    if install.of_command {
        planner.setup.prefixes.insert(root.to_owned());
    }
    let checked = matching(root, &install.checked, workspace);
    for part in parts {
        match checked.iter().find(|file| file.starts_with(&part) && shows_credential(file)) {
            None => _ = planner.read(&part),
            Some(file) => planner.setup.needs.push(withheld(part, file)),
        }
    }
    Some(())
}

/// An earlier run may have been let write one of these installs, so no link in them is followed.
fn open_each(
    planner: &mut Planner,
    tool: &Tool,
    install: &Install,
    root: &Path,
    pattern: &str,
) -> Option<()> {
    planner.installed(tool)?;
    let trust = planner.run.trust;
    let is_real = |path: &Path| path.canonicalize().is_ok_and(|real| real == path);
    let parent = root.join(pattern).parent().filter(|dir| is_real(dir))?.to_owned();
    if !trust.is_writable(&parent) && !covers(&parent, &trust.host.state_dir) {
        planner.setup.listable.push(parent);
    }
    for dir in matching(root, &[pattern.into()], trust.workspace) {
        // Without one part, such as its activation scripts, it would work differently and not fail.
        let checked = matching(&dir, &install.checked, trust.workspace);
        if let Some(file) = checked.iter().find(|file| shows_credential(file)) {
            // conda would go on with the programs of the same name on PATH.
            planner.setup.needs.push(Need { warns: true, ..withheld(dir, file) });
            continue;
        }
        for part in parts_of(install, &dir, trust.workspace).iter().filter(|part| is_real(part)) {
            planner.read(part);
        }
        if is_real(&dir) {
            planner.setup.prefixes.extend(matching(&dir, &install.prefixes, trust.workspace));
            planner.setup.prefixes.insert(dir);
        }
    }
    Some(())
}

fn parts_of(install: &Install, root: &Path, workspace: &Path) -> Vec<PathBuf> {
    if install.read.is_empty() {
        return vec![root.to_owned()];
    }
    let mut parts = matching(root, &install.read, workspace);
    if !parts.is_empty() {
        parts.extend(matching(root, &install.also, workspace));
    }
    parts
}

fn withheld(path: PathBuf, secret_file: &Path) -> Need {
    let why = format!("{} may hold a secret", secret_file.display());
    let remedy =
        format!("Add `-r {}` to let the agent read it.", shell_quote(&path.to_string_lossy()));
    let otherwise = NotCarried::new(path.display(), why, remedy);
    Need { path, otherwise, warns: false, in_part: false }
}

/// `None` for a command that an agent could have put there.
fn prefix_of(planner: &Planner, tool: &Tool) -> Option<PathBuf> {
    let trust = planner.run.trust;
    let program = trust.derive(&planner.installed(tool)?)?;
    let prefix = program.parent()?.parent()?;
    (!trust.is_writable(&program)).then(|| prefix.to_owned())
}

fn shows_credential(file: &Path) -> bool {
    settings::read(file).is_none_or(|text| secrets::shows_credential(&text))
}

fn locate(places: &[Place], host: &Host) -> Option<PathBuf> {
    places
        .iter()
        .find_map(|place| place.locate(host).filter(|dir| place.has_variable() || dir.exists()))
}

/// The paths beneath `root` that exist and match. A `*` stays within one name.
fn matching(root: &Path, globs: &[String], workspace: &Path) -> Vec<PathBuf> {
    let mut all = Vec::new();
    for pattern in globs {
        let mut found = vec![root.to_owned()];
        for name in pattern.split('/') {
            found = found.iter().flat_map(|dir| matching_in(dir, name, workspace)).collect();
        }
        found.sort();
        all.extend(found);
    }
    all
}

fn matching_in(parent: &Path, pattern: &str, workspace: &Path) -> Vec<PathBuf> {
    if !pattern.contains(['*', '{']) {
        let path = parent.join(pattern);
        return if path.exists() { vec![path] } else { Vec::new() };
    }
    let digest = URL_SAFE.encode(Sha256::digest(workspace.as_os_str().as_bytes()));
    let pattern = pattern.replace("{workspace_digest}", &digest[..DIGEST_LENGTH]);
    let found =
        dir::entries(parent).filter(|it| glob::matches(&pattern, it.file_name().as_ref(), None));
    found.map(|entry| entry.path()).collect()
}
