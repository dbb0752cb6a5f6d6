//! Fills the private HOME with the user's settings, login and git settings.
//! On resume the HOME holds whatever the agent left there, so it is written through [`Dir`].

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;

use serde_json::Value;

use super::login::HeldLogin;
use super::{frozen, git_settings};
use crate::error::{Context, Result};
use crate::files::dir::Dir;
use crate::harness::settings::{self, Placeholders};
use crate::harness::{Harness, Object, Seed};
use crate::input;
use crate::plan::Plan;
use crate::plan::carry::{Carried, How, MAX_SETTINGS};
use crate::plan::logins::Delivery;
use crate::plan::model::Model;
use crate::plan::shield::{self, TOKEN_DIR};

/// Paths relative to HOME.
#[derive(Default)]
pub struct Filled {
    /// What it holds of the user's.
    pub carried: Vec<String>,
    /// What each run brings in and takes away: the files with a login, a key or a token, and the
    /// links to frozen settings.
    pub credentials: Vec<String>,
}

pub fn fill(
    home: &Dir,
    plan: &Plan,
    harness: Option<&Harness>,
    logins: &[Arc<HeldLogin>],
    interactive: bool,
) -> Result<Filled> {
    let (workspace, at) = (&plan.launch.workspace, |path: &Path| plan.place.home.join(path));
    let mut filled = Filled::default();
    if let Some(harness) = harness {
        frozen::clear(home, plan, harness).store("clear the settings in", &plan.place.home)?;
    }
    for file in &plan.carried {
        let (action, name) =
            (format!("copy {} to", file.from.display()), file.path.to_string_lossy());
        let has_credential = carry(home, file, &plan.model).store(&action, &at(&file.path))?;
        if has_credential {
            filled.credentials.push(name.to_string());
        }
        filled.carried.push(name.into_owned());
    }
    filled.carried.extend(super::tool_files::deliver(home, plan)?);
    filled.carried.extend(git_settings::deliver(home, plan)?);
    let Some(harness) = harness else { return Ok(filled) };
    for file in &harness.carry.login {
        // An earlier run may have left one, and under the first release it held a refresh token.
        home.remove_path(file.as_ref()).store("remove", &at(file.as_ref()))?;
        filled.credentials.push(file.clone());
    }
    for login in logins {
        deliver(login, home, plan).store("bring in", &login.real)?;
    }
    let lookup = |name: &str| Some(plan.launch.env.get(name)?.to_string_lossy().into_owned());
    let placeholders = Placeholders { home: &plan.place.home, workspace, env: &lookup };
    if plan.notes {
        for (file, content) in &harness.notes.files {
            write(home, file.as_ref(), content).store("write", &at(file.as_ref()))?;
        }
    }
    let mut notes = None;
    if let Some(file) = &harness.notes.file
        && plan.notes
    {
        notes = Some(Seed {
            file: file.clone(),
            set: harness.notes.settings.clone(),
            ..Seed::default()
        });
    }
    for seed in harness.seeds.iter().chain(&notes).filter(|seed| interactive || !seed.interactive) {
        let has_comments = harness.settings.has_comments(seed.file.as_ref());
        apply(home, seed, has_comments, &placeholders).store("write", &at(seed.file.as_ref()))?;
    }
    for root in harness.roots() {
        home.make_dirs(root).store("create", &at(root))?;
    }
    Ok(filled)
}

/// The last step, after which the HOME's settings cannot be changed if a login is shielded.
pub fn freeze(home: &Dir, plan: &Plan, filled: &mut Filled) -> Result<()> {
    for path in plan.model.shield().iter().flat_map(|shield| &shield.frozen) {
        let shield = open_shield(plan).store("open", &plan.place.shield())?;
        frozen::freeze(home, &shield, path, plan).store("freeze", &plan.place.home.join(path))?;
        filled.credentials.push(path.to_string_lossy().into_owned());
    }
    Ok(())
}

fn open_shield(plan: &Plan) -> io::Result<Dir> {
    Ok(Dir::open(&plan.place.shield())?.owned_by(plan.launch.owner()))
}

fn deliver(login: &HeldLogin, home: &Dir, plan: &Plan) -> io::Result<()> {
    let Some(Delivery::Shielded(shield)) = login.delivery() else {
        return login.deliver(home.subdir("".as_ref())?, &login.path);
    };
    let root = open_shield(plan)?;
    for (path, content) in &shield.files {
        root.create_file(path, 0o500)?.write_all(content)?;
    }
    let list = shield::readable_list(&plan.launch.contract, &plan.place);
    root.create_file(shield::LIST.as_ref(), 0o600)?.write_all(&list)?;
    let name = login.path.file_name().unwrap_or_default();
    login.deliver(root.subdir(TOKEN_DIR.as_ref())?, name.as_ref())
}

/// Returns whether the file has a credential. A session keeps its own copy of any other.
fn carry(home: &Dir, file: &Carried, model: &Model) -> io::Result<bool> {
    if file.how == How::Login {
        // It comes in by `deliver`, and every login file is counted among the credentials there.
        return Ok(false);
    } else if file.how == How::Link {
        if file.is_referred || !home.contains(&file.path) {
            home.create_link(&file.path, &file.from)?;
        }
        return Ok(false);
    }
    let (mut source, mut bytes) = (File::open(&file.from)?, Vec::new());
    source.read_to_end(&mut bytes)?;
    let has_key = model.found_keys().mask_file(&file.path, file.has_comments, &bytes)?.is_some()
        || model.unparsed.contains(&file.path);
    let account = model.subscription.as_ref().and_then(|it| it.login.account());
    let masked = model.keys.mask_file(&file.path, file.has_comments, &bytes)?;
    let has_credential =
        has_key || masked.is_some() || account.is_some_and(|(path, _)| path == file.path);
    if has_credential || !home.contains(&file.path) {
        let content = masked.unwrap_or(bytes);
        create_like(home, &file.path, &source)?.write_all(&content)?;
    }
    Ok(has_credential)
}

fn create_like(home: &Dir, path: &Path, source: &File) -> io::Result<File> {
    home.create_file(path, source.metadata()?.permissions().mode() & 0o100 | 0o600)
}

pub fn copy_in(home: &Dir, path: &Path, mut source: File) -> io::Result<()> {
    let mut copy = create_like(home, path, &source)?;
    io::copy(&mut source, &mut copy).map(drop)
}

fn write(home: &Dir, path: &Path, content: &str) -> io::Result<()> {
    home.create_file(path, 0o600)?.write_all(content.as_bytes())
}

fn apply(
    home: &Dir,
    seed: &Seed,
    has_comments: bool,
    placeholders: &Placeholders,
) -> io::Result<()> {
    let path = Path::new(&seed.file);
    let fill = |object| placeholders.fill_object(object).unwrap_or_default();
    let before = match home.open_file(path) {
        Err(_) => Object::new(),
        Ok(file) => {
            let mut bytes = Vec::new();
            file.take(MAX_SETTINGS).read_to_end(&mut bytes)?;
            // A file that does not parse is left for the CLI to explain.
            match input::decode(&bytes)
                .map(|source| settings::parse_as(path, &source, has_comments))
            {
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
