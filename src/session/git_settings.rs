//! Puts the copies of the user's git settings in the private HOME, afresh at each launch, so that a
//! resumed session gets a hook or an ignore that the user has added since.

use std::collections::HashSet;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use crate::contract::git_config;
use crate::error::{Context, Result};
use crate::files::dir::Dir;
use crate::plan::Plan;
use crate::plan::carry::MAX_SETTINGS;
use crate::plan::git::user::{COPIES, GLOBAL};

/// Returns what was carried in, by its places in HOME.
pub fn deliver(home: &Dir, plan: &Plan) -> Result<Vec<String>> {
    let at = |path: &Path| plan.place.home.join(path);
    let given_before = GLOBAL.map(|place| text_of(home, &record_of(place)));
    home.remove_path(COPIES.as_ref()).store("remove", &at(COPIES.as_ref()))?;
    for (place, before) in GLOBAL.into_iter().zip(given_before) {
        let copy = plan.git_settings.iter().find(|copy| copy.path == Path::new(place));
        let given = copy.map(|copy| copy.content.as_slice());
        renew(home, place, &before, given).store("write", &at(place.as_ref()))?;
    }
    let mut carried = Vec::new();
    for copy in &plan.git_settings {
        if !GLOBAL.iter().any(|place| copy.path == Path::new(place)) {
            write(home, &copy.path, &copy.content).store("write", &at(&copy.path))?;
        }
        carried.push(copy.path.to_string_lossy().into_owned());
    }
    Ok(carried)
}

/// Replaces what the last launch gave, and keeps what the session set with `git config --global`.
fn renew(home: &Dir, place: &str, before: &str, given: Option<&[u8]>) -> io::Result<()> {
    if let Some(given) = given {
        write(home, &record_of(place), given)?;
    }
    let is_unchanged = given.unwrap_or_default() == before.as_bytes();
    if is_unchanged && (given.is_none() || home.contains(place.as_ref())) {
        return Ok(());
    }
    let before: HashSet<_> = git_config::parse(before).into_iter().collect();
    let present = git_config::parse(&text_of(home, place.as_ref()));
    let own = git_config::render(present.iter().filter(|setting| !before.contains(setting)));
    write(home, place.as_ref(), &[given.unwrap_or_default(), own.as_bytes()].concat())
}

/// Where a global config is kept as the last launch gave it.
fn record_of(place: &str) -> PathBuf {
    Path::new(COPIES).join("given").join(place)
}

/// Empty if there is no such file.
fn text_of(home: &Dir, path: &Path) -> String {
    let mut bytes = Vec::new();
    let _ = home.open_file(path).and_then(|file| file.take(MAX_SETTINGS).read_to_end(&mut bytes));
    String::from_utf8_lossy(&bytes).into_owned()
}

fn write(home: &Dir, path: &Path, content: &[u8]) -> io::Result<()> {
    home.create_file(path, 0o600)?.write_all(content)
}
