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
    let mut parts = matching(&root, &install.read, trust.workspace);
    if install.read.is_empty() {
        parts.push(root.clone());
    } else if parts.is_empty() {
        return None;
    }
    parts.extend(matching(&root, &install.also, trust.workspace));
    for part in parts {
        let mut checked = install.checked.iter().map(|name| root.join(name));
        match checked.find(|file| file.starts_with(&part) && shows_credential(file)) {
            None => _ = planner.read(&part),
            Some(file) => {
                let why = format!("{} may hold a secret", file.display());
                let remedy = format!(
                    "Add `-r {}` to let the agent read it.",
                    shell_quote(&part.to_string_lossy())
                );
                let otherwise = NotCarried::new(part.display(), why, remedy);
                planner.setup.needs.push(Need {
                    path: part,
                    otherwise,
                    warns: false,
                    in_part: false,
                });
            }
        }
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

/// `None` for a command that an agent could have put there.
fn prefix_of(planner: &Planner, tool: &Tool) -> Option<PathBuf> {
    let trust = planner.run.trust;
    let program = trust.derive(&planner.installed(tool)?)?;
    let prefix = program.parent()?.parent()?;
    (!trust.is_writable(&program)).then(|| prefix.to_owned())
}

fn shows_credential(file: &Path) -> bool {
    file.exists() && settings::read(file).is_none_or(|text| secrets::shows_credential(&text))
}

fn locate(places: &[Place], host: &Host) -> Option<PathBuf> {
    places
        .iter()
        .find_map(|place| place.locate(host).filter(|dir| place.has_variable() || dir.exists()))
}

/// The parts that exist. A glob stands for entries directly in `root`.
fn matching(root: &Path, globs: &[String], workspace: &Path) -> Vec<PathBuf> {
    let mut parts = Vec::new();
    for pattern in globs {
        if !pattern.contains(['*', '{']) {
            parts.extend(Some(root.join(pattern)).filter(|part| part.exists()));
            continue;
        }
        let digest = URL_SAFE.encode(Sha256::digest(workspace.as_os_str().as_bytes()));
        let pattern = pattern.replace("{workspace_digest}", &digest[..DIGEST_LENGTH]);
        let found =
            dir::entries(root).filter(|it| glob::matches(&pattern, it.file_name().as_ref(), None));
        parts.extend(found.map(|entry| entry.path()));
    }
    parts
}
