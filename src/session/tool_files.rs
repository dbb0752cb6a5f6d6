//! Puts the tools' settings, links and wrappers in place before a run.
//! The HOME and the cache hold whatever an agent left there, so they are written through [`Dir`].

use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use nix::unistd::{Gid, Uid};

use crate::error::{Context, Result};
use crate::files::dir::Dir;
use crate::plan::Plan;
use crate::plan::carry::MAX_SETTINGS;

/// Tells a copy in the cache from a file that an agent made there.
const COPY_MARK: &str = "# A copy of your settings, which stockade renews at each launch.\n";
/// Runs that start together write the same copy, and can get in each other's way.
const ATTEMPTS: usize = 5;

/// Returns the settings that were carried in, by their usual places in HOME.
pub fn deliver(home: &Dir, plan: &Plan) -> Result<Vec<String>> {
    let (tools, place) = (&plan.tools, &plan.place);
    let owner = plan.launch.user.map(|user| (Uid::from_raw(user.uid), Gid::from_raw(user.gid)));
    let open = |path: &Path| Ok(Dir::open(path).store("open", path)?.owned_by(owner));
    let cache: Dir = open(&place.cache)?;
    let mut carried = Vec::new();
    for copy in &tools.copies {
        if let Some(path) = &copy.in_cache {
            let content = format!("{COPY_MARK}{}", copy.content);
            renew(&cache, path, content.as_bytes()).store("write", &place.cache.join(path))?;
        } else if !home.contains(&copy.path) {
            // A session keeps its own copy, as it does of the CLI's settings.
            let file = home.create_file(&copy.path, 0o600);
            let written = file.and_then(|mut file| file.write_all(copy.content.as_bytes()));
            written.store("write", &place.home.join(&copy.path))?;
        }
        carried.push(copy.path.to_string_lossy().into_owned());
    }
    for path in &tools.without_copy {
        if content_of(&cache, path).starts_with(COPY_MARK.as_bytes()) {
            cache.remove_path(path).store("remove", &place.cache.join(path))?;
        }
    }
    // Making a link beneath another would put a directory in that one's place.
    let is_taken = |path: &Path| {
        home.contains(path) || path.ancestors().any(|dir| home.read_link(dir).is_ok())
    };
    for link in tools.links.iter().filter(|link| !is_taken(&link.path)) {
        home.create_link(&link.path, &link.target).store("create", &place.home.join(&link.path))?;
    }
    for script in &tools.scripts {
        let file = open(&place.wrappers())?.create_file(script.command.as_ref(), 0o500);
        let written = file.and_then(|mut file| file.write_all(script.content.as_bytes()));
        written.store("write", &place.wrappers().join(&script.command))?;
    }
    Ok(carried)
}

fn renew(cache: &Dir, path: &Path, content: &[u8]) -> io::Result<()> {
    let mut result = Ok(());
    for _ in 0..ATTEMPTS {
        if content_of(cache, path) == content {
            return Ok(());
        }
        result = cache.replace_file(path, content);
    }
    result
}

/// Empty if there is no such file.
fn content_of(dir: &Dir, path: &Path) -> Vec<u8> {
    let mut bytes = Vec::new();
    let _ = dir.open_file(path).and_then(|file| file.take(MAX_SETTINGS).read_to_end(&mut bytes));
    bytes
}
