//! Fills the private HOME with the user's settings, login and git identity.
//! On resume the HOME holds whatever the agent left there, so it is written through [`Dir`].

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use serde_json::Value;

use super::git_identity;
use crate::error::{Context, Result};
use crate::harness::settings::{self, Placeholders};
use crate::harness::{Harness, Object, Seed};
use crate::plan::Plan;
use crate::plan::carry::{Carried, How, MAX_SETTINGS};
use crate::plan::host::Host;
use crate::sys::dir::Dir;
use crate::text;

/// Returns the paths, relative to HOME, of what it holds of the user's.
pub fn fill(
    home: &Dir,
    plan: &Plan,
    harness: Option<&Harness>,
    interactive: bool,
    host: &Host,
) -> Result<Vec<String>> {
    let (workspace, at) = (&plan.launch.workspace, |path: &Path| plan.place.home.join(path));
    let mut carried = Vec::new();
    for file in &plan.carried {
        carry(home, file).store(&format!("copy {} to", file.from.display()), &at(&file.path))?;
        carried.push(file.path.to_string_lossy().into_owned());
    }
    if let Some(identity) = git_identity::config(host, workspace) {
        let path = Path::new(".gitconfig");
        if !home.contains(path) {
            write(home, path, &identity).store("write", &at(path))?;
        }
        carried.push(".gitconfig".into());
    }
    let Some(harness) = harness else { return Ok(carried) };
    let lookup = |name: &str| Some(plan.launch.env.get(name)?.to_string_lossy().into_owned());
    let placeholders = Placeholders { home: &plan.place.home, workspace, env: &lookup };
    for seed in harness.seeds.iter().filter(|seed| interactive || !seed.interactive) {
        apply(home, seed, &placeholders).store("write", &at(seed.file.as_ref()))?;
    }
    for root in harness.roots() {
        home.make_dirs(root).store("create", &at(root))?;
    }
    Ok(carried)
}

/// A session keeps its own copy of a setting, but takes a login that is newer than its own.
fn carry(home: &Dir, file: &Carried) -> io::Result<()> {
    let keeps_own = match file.how {
        How::Copy | How::Link => home.contains(&file.path),
        How::Login => {
            let own = home.open_file(&file.path).and_then(|own| own.metadata()?.modified());
            own.is_ok_and(|own| {
                file.from.metadata().and_then(|m| m.modified()).is_ok_and(|real| own >= real)
            })
        }
    };
    match file.how {
        _ if keeps_own => Ok(()),
        How::Link => home.create_link(&file.path, &file.from),
        How::Copy | How::Login => copy_in(home, &file.path, File::open(&file.from)?),
    }
}

pub fn copy_in(home: &Dir, path: &Path, mut source: File) -> io::Result<()> {
    let mode = source.metadata()?.permissions().mode() & 0o100 | 0o600;
    io::copy(&mut source, &mut home.create_file(path, mode)?).map(drop)
}

fn write(home: &Dir, path: &Path, content: &str) -> io::Result<()> {
    home.create_file(path, 0o600)?.write_all(content.as_bytes())
}

fn apply(home: &Dir, seed: &Seed, placeholders: &Placeholders) -> io::Result<()> {
    let path = Path::new(&seed.file);
    let fill = |object| placeholders.fill_object(object).unwrap_or_default();
    let before = match home.open_file(path) {
        Err(_) => Object::new(),
        Ok(file) => {
            let mut bytes = Vec::new();
            file.take(MAX_SETTINGS).read_to_end(&mut bytes)?;
            // A file that does not parse is left for the CLI to explain.
            match text::decode(&bytes).map(|source| settings::parse(path, &source)) {
                Some(Ok(settings)) => settings,
                _ => return Ok(()),
            }
        }
    };
    let mut after = fill(&seed.default);
    settings::merge(
        &mut after,
        if before.is_empty() { fill(&seed.create) } else { before.clone() },
    );
    if let Some(Value::Object(projects)) =
        seed.per_workspace.as_ref().and_then(|key| after.get_mut(key))
    {
        projects.retain(|dir, _| placeholders.workspace.starts_with(dir));
    }
    settings::merge(&mut after, fill(&seed.set));
    if after == before {
        return Ok(());
    }
    write(home, path, &settings::render(path, &after).map_err(io::Error::other)?)
}
