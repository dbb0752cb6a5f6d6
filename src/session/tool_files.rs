//! Puts the tools' settings, links and wrappers in place before a run.
//! The HOME and the cache hold whatever an agent left there, so they are written through [`Dir`].

use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::error::{Context, Result};
use crate::files::dir::Dir;
use crate::plan::Plan;
use crate::plan::carry::MAX_SETTINGS;
use crate::plan::environment::PROFILE;

/// Tells a copy in the cache from a file that an agent made there.
const COPY_MARK: &str = "# A copy of your settings, which stockade renews at each launch.\n";
/// The directory in the private HOME that has the lines which the last launch added to each copy.
const LINES_GIVEN: &str = ".cache/stockade/lines";
/// Runs that start together write the same copy, and can get in each other's way.
const ATTEMPTS: usize = 5;

/// Returns the settings that were carried in, by their usual places in HOME.
pub fn deliver(home: &Dir, plan: &Plan) -> Result<Vec<String>> {
    let (tools, place) = (&plan.tools, &plan.place);
    let owner = plan.launch.owner();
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
        if copy.in_cache.is_none() {
            let renewed = renew_lines(home, &copy.path, &copy.lines_for_run);
            renewed.store("write", &place.home.join(&copy.path))?;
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
    let profile = Path::new(".profile");
    if !home.contains(profile) {
        let written = home
            .create_file(profile, 0o600)
            .and_then(|mut file| file.write_all(PROFILE.as_bytes()));
        written.store("write", &place.home.join(profile))?;
    }
    for script in &tools.scripts {
        let file = open(&place.wrappers())?.create_file(script.command.as_ref(), 0o500);
        let written = file.and_then(|mut file| file.write_all(script.content.as_bytes()));
        written.store("write", &place.wrappers().join(&script.command))?;
    }
    Ok(carried)
}

/// Puts this run's lines at the end of a session's copy, in place of the last run's.
fn renew_lines(home: &Dir, path: &Path, lines: &[String]) -> io::Result<()> {
    let record = Path::new(LINES_GIVEN).join(path);
    let text_of = |path: &Path| String::from_utf8_lossy(&content_of(home, path)).into_owned();
    let given = text_of(&record);
    if given.is_empty() && lines.is_empty() {
        return Ok(());
    }
    // A tool that saves its settings may quote the values, so the lines are known by their keys.
    let key = |line: &str| line.trim().split(['=', ' ']).next().unwrap_or_default().to_owned();
    let earlier: Vec<_> = given.lines().map(key).collect();
    let present = text_of(path);
    let kept = present.lines().filter(|line| !earlier.contains(&key(line)));
    let all: Vec<_> = kept.chain(lines.iter().map(String::as_str)).collect();
    home.replace_file(&record, lines.join("\n").as_bytes())?;
    home.replace_file(path, format!("{}\n", all.join("\n")).as_bytes())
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
