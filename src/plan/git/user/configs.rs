//! Copies one of the user's configs without its secrets, and those that it includes.

use std::char::REPLACEMENT_CHARACTER;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::conditions;
use super::named;
use super::planner::{MAX_SIZE, Origin, Planner, place_of_copy};
use crate::contract::git_config::{self, Setting};
use crate::input;
use crate::plan::git::screen::{self, Screened};
use crate::plan::not_carried::NotCarried;

/// Git gives up beyond this depth.
const MAX_DEPTH: usize = 10;
const MAX_CONFIGS: usize = 256;

/// Plans a copy of `file` at `place`, and returns whether there is one. `by` is what names the file.
pub fn copy(planner: &mut Planner, file: &Path, place: &Path, by: Origin) -> bool {
    if !file.is_file() || planner.is_hidden(file) {
        return false;
    }
    let (real, settings) = match read(planner, file, by) {
        Ok(found) => found,
        Err((why, remedy)) => {
            planner.omit(by, true, NotCarried::new(file.display(), why, remedy));
            return false;
        }
    };
    let is_trusted = by.is_trusted && !planner.run.trust.is_writable(&real);
    let origin = Origin { file, is_trusted, ..by };
    let mut kept = Vec::new();
    // The names of what git will miss aloud, and of what could change a result unnoticed.
    let (mut credentials, mut suspects) = (BTreeSet::new(), BTreeSet::new());
    for setting in settings {
        if is_trusted {
            planner.originals.push((origin.applies, setting.clone()));
        }
        let name = screen::name(&setting);
        if [&setting.subsection, &setting.value].iter().any(|it| it.contains(REPLACEMENT_CHARACTER))
        {
            let what = format!("some letters of {name} in {}", file.display());
            planner.omit(
                origin,
                true,
                NotCarried::new(what, "they are not UTF-8", "Save the file as UTF-8."),
            );
        }
        let screened = match screen::screen(&setting) {
            Screened::Harmless(screened) => screened,
            Screened::Stripped(screened) => {
                credentials.insert(name);
                screened
            }
            Screened::Suspect if setting.section != "alias" => {
                suspects.insert(name);
                kept.extend(named::require_filter(&setting));
                continue;
            }
            // The supervisor uses these for the run.
            Screened::Credential if setting.section == "credential" => continue,
            Screened::Credential | Screened::Suspect => {
                credentials.insert(name);
                continue;
            }
        };
        if screen::is_include(&screened) {
            kept.extend(include(planner, screened, &real, origin));
            continue;
        }
        planner.settings.push((origin.applies, screened.clone()));
        if planner.run.carries_settings {
            kept.extend(named::bring_in(planner, screened, origin));
        }
    }
    for (names, matters) in [(credentials, false), (suspects, true)] {
        if !names.is_empty() {
            let what = format!("{} in {}", Vec::from_iter(names).join(", "), file.display());
            let why =
                "a setting that may hold a secret is left out, and a URL loses its credentials";
            planner.omit(origin, matters, NotCarried::new(what, why, "Run what needs it outside."));
        }
    }
    planner.add_copy(&real, place, git_config::render(&kept).into());
    true
}

type Refusal = (&'static str, &'static str);

/// The file's real place, and its settings.
fn read(
    planner: &mut Planner,
    file: &Path,
    by: Origin,
) -> Result<(PathBuf, Vec<Setting>), Refusal> {
    planner.configs_read += 1;
    if by.depth > MAX_DEPTH || planner.configs_read > MAX_CONFIGS {
        return Err(("git's configs include too many files", "Look for one that includes itself."));
    }
    let real = planner.run.trust.derive(file).ok_or((
        "it leads through a link that an agent could have made",
        "Replace the link with a copy.",
    ))?;
    if !by.is_trusted && !planner.is_readable(&real) {
        return Err((
            "an agent could have written the config that includes it",
            "Grant it with -r.",
        ));
    }
    let is_small = real.metadata().is_ok_and(|found| found.len() <= MAX_SIZE);
    let text = if is_small { input::read_regular(&real) } else { None };
    let settings = text.as_deref().and_then(git_config::parse_strictly).ok_or((
        "it cannot be read or parsed, so its secrets cannot be taken out",
        "Correct the file, and save it as UTF-8.",
    ))?;
    Ok((real, settings))
}

/// The setting that includes the copy. `real` is the real place of the file that it is in.
fn include(
    planner: &mut Planner,
    setting: Setting,
    real: &Path,
    origin: Origin,
) -> Option<Setting> {
    let trust = planner.run.trust;
    let subsection = conditions::anchored(&setting.subsection, real, &trust.host.home);
    let mut by = Origin { depth: origin.depth + 1, ..origin };
    if !subsection.is_empty() {
        by.applies = by.applies.min(conditions::applies(
            &subsection,
            trust.workspace,
            &trust.host.state_dir,
        ));
    }
    let file = planner.expand(&setting.value, origin.file.parent()?);
    let place = place_of_copy(&file);
    let value = format!("~/{}", place.display());
    copy(planner, &file, &place, by).then_some(Setting { subsection, value, ..setting })
}
