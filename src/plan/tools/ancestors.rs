//! The files that a tool looks for in the directories above the project. The tool sees that such a
//! file exists and fails if it cannot read it, so one that holds no secret becomes readable.
//! For any other, the broker hands out a copy without the secrets.

use std::path::{Path, PathBuf};

use stockade_keeper::rules::Substitute;

use super::definition::{Format, Settings, Tool};
use super::planner::{Need, Planner};
use super::{filter, settings};
use crate::contract::path::resolve;
use crate::plan::not_carried::NotCarried;
use crate::text::shell_quote;

struct Found<'a> {
    dir: &'a Path,
    name: &'a Path,
    format: Format,
    /// The tool's rules for a settings file of this name.
    rules: Option<Settings>,
}

pub fn open(planner: &mut Planner, tool: &Tool) {
    let (workspace, home) = (planner.run.trust.workspace, &planner.run.trust.host.home);
    let mut dirs: Vec<&Path> = workspace.ancestors().skip(1).collect();
    // A tool whose home is in the cache searches from there too, as `cargo install` does.
    let lives_in_cache = tool.settings.iter().any(|settings| settings.in_cache.is_some());
    if lives_in_cache && planner.run.paths.cache.starts_with(home) && !workspace.starts_with(home) {
        dirs.push(home);
    }
    let mut found = Vec::new();
    for dir in dirs {
        let files = tool.ancestors.files.iter().filter(|(name, _)| dir.join(name).is_file());
        for (name, &format) in files {
            let rules = tool.settings.iter().find(|it| it.file == *name).map(Settings::in_place);
            found.push(Found { dir, name, format, rules });
        }
    }
    if found.is_empty() || planner.installed(tool).is_none() {
        return;
    }
    let is_stopped = stop_below_home(planner, tool, &found);
    let is_project = tool.ancestors.project_files.iter().any(|name| workspace.join(name).exists());
    for file in found {
        let path = file.dir.join(file.name);
        let Err(why) = grant(planner, &file) else { continue };
        let is_passed_over = is_stopped && file.dir == home;
        let is_wanted = is_project && !is_passed_over;
        if is_wanted && let Some(substitute) = substitute(planner, &file) {
            planner.setup.substitutes.push(substitute);
        }
        let otherwise = NotCarried::new(
            format!("{} for {}", path.display(), tool.name),
            format!("{} looks for it above the project, and may stop at it; {why}", tool.name),
            format!(
                "Move its secrets into variables, or add `-r {}` to let the agent read it.",
                shell_quote(&path.to_string_lossy())
            ),
        );
        planner.setup.needs.push(Need { path, otherwise, warns: is_wanted, in_part: false });
    }
}

fn is_settings(tool: &Tool, name: &Path) -> bool {
    tool.settings.iter().any(|settings| settings.file == name)
}

/// Ends the tool's search before it comes to the user's settings, which it would otherwise merge
/// with their own copy. That is done only if it would miss nothing else further up.
fn stop_below_home(planner: &mut Planner, tool: &Tool, found: &[Found]) -> bool {
    let (workspace, home) = (planner.run.trust.workspace, &planner.run.trust.host.home);
    let Some(variable) = &tool.ancestors.stop_variable else { return false };
    let Some(last) = workspace.ancestors().find(|dir| dir.parent() == Some(home)) else {
        return false;
    };
    let settings = found.iter().filter(|file| is_settings(tool, file.name));
    let beyond: Vec<_> = settings.filter(|file| home.starts_with(file.dir)).collect();
    let has_copy = |file: &Found| {
        let real = home.join(file.name).canonicalize().unwrap_or_default();
        !planner.run.carries_settings || planner.setup.copies.iter().any(|copy| copy.from == real)
    };
    let stops = !beyond.is_empty() && beyond.iter().all(|file| file.dir == home && has_copy(file));
    if stops {
        planner.set(variable, last);
    }
    stops
}

/// The error says why the file stays unreadable.
fn grant(planner: &mut Planner, file: &Found) -> Result<(), &'static str> {
    let run = planner.run;
    if run.has_json_contract {
        return Err("the write contract does not grant it");
    }
    if !run.carries_settings && file.dir == run.trust.host.home {
        return Err("the policy leaves your settings out");
    }
    let real =
        real_place(planner, file).ok_or("it is behind a link that an agent could have made")?;
    let is_harmless = |text: String| {
        filter::is_harmless(&text, file.format, file.rules.as_ref(), &planner.variables())
    };
    if !settings::read(&real).is_some_and(is_harmless) {
        return Err("it may hold a secret");
    }
    planner.read(&real);
    Ok(())
}

/// The file without its secrets. `None` if the run may have none of it, and would miss it.
fn substitute(planner: &mut Planner, file: &Found) -> Option<Substitute> {
    let (run, path) = (planner.run, real_place(planner, file)?);
    let is_users = file.dir == run.trust.host.home;
    let text = if let Some(copy) = planner.setup.copies.iter().find(|copy| copy.from == path) {
        copy.content.clone()
    } else if is_users && !run.carries_settings {
        String::new()
    } else if run.has_json_contract {
        return None;
    } else {
        let text = settings::read(&path)?;
        let filtered =
            filter::apply(&text, file.format, file.rules.as_ref(), &planner.variables())?;
        settings::report(&mut planner.setup.omissions, &filtered, &path);
        filtered.text
    };
    Some(Substitute { path, text })
}

/// People link their dot files. Any other ancestor may have been an earlier run's workspace.
fn real_place(planner: &Planner, file: &Found) -> Option<PathBuf> {
    let (trust, path) = (planner.run.trust, file.dir.join(file.name));
    if file.dir != trust.host.home && !resolve(&path).ok()?.links.is_empty() {
        return None;
    }
    trust.derive(&path)
}
