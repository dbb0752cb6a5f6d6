//! The user's git settings: a copy of each config without its secrets, and what the settings name.
//! The includes keep their conditions, so git itself decides which settings hold where.

mod conditions;
mod configs;
mod named;
mod planner;
mod programs;

use std::path::{Path, PathBuf};

use self::conditions::Applies;
pub use self::planner::{COPIES, Copy, GLOBAL, Surroundings};
use self::planner::{Origin, Planner};
use super::{repository_of, screen};
use crate::contract::git_config::{self, Setting};
use crate::plan::environment::Env;
use crate::plan::host::Host;
use crate::plan::not_carried::NotCarried;
use crate::plan::tools::Setup;

/// Each gives git settings that the run does not get.
const VARIABLES: [&str; 4] =
    ["GIT_CONFIG_COUNT", "GIT_CONFIG_PARAMETERS", "GIT_CONFIG_SYSTEM", "GIT_TEMPLATE_DIR"];

#[derive(Default)]
pub struct GitSettings {
    pub copies: Vec<Copy>,
    /// What has to become readable.
    pub reads: Vec<PathBuf>,
    originals: Vec<(Applies, Setting)>,
}

impl GitSettings {
    /// The user's own settings that hold in the workspace, secrets and all.
    pub fn in_force(&self) -> Vec<Setting> {
        self.at_least(Applies::Yes)
    }

    /// With those that may come to hold during the run.
    pub fn possible(&self) -> Vec<Setting> {
        self.at_least(Applies::Maybe)
    }

    fn at_least(&self, least: Applies) -> Vec<Setting> {
        let chosen = self.originals.iter().filter(|(applies, _)| *applies >= least);
        chosen.map(|(_, setting)| setting.clone()).collect()
    }

    /// Has the run's git read `file` after all of the user's settings.
    pub fn include(&mut self, file: &Path, host: &Host) {
        let setting = Setting::named("include.path", &file.to_string_lossy());
        let text = git_config::render(&setting);
        match self.copies.iter_mut().find(|copy| copy.path == Path::new(GLOBAL[0])) {
            Some(copy) => copy.content.extend(text.bytes()),
            None => {
                let (from, path) = (host.home.join(GLOBAL[0]), GLOBAL[0].into());
                self.copies.push(Copy { from, path, content: text.into() });
            }
        }
    }
}

/// Adds links and omissions to `tools`.
pub fn prepare(run: &Surroundings, env: &Env, tools: &mut Setup) -> GitSettings {
    let host = run.trust.host;
    let mut planner = Planner::new(run, tools);
    let files = host.git_configs();
    // The last file is the one that `git config --global` writes.
    for (file, place) in files.iter().rev().zip(GLOBAL).rev() {
        configs::copy(&mut planner, file, place.as_ref(), Origin::top(file));
    }
    if !run.carries_settings {
        let copies = identity(&planner, files.last().map_or(&host.home, |file| file));
        return GitSettings { copies, ..GitSettings::default() };
    }
    for name in ["ignore", "attributes"] {
        named::copy_default(&mut planner, name);
    }
    // A link to a directory has to come before one to a file in it.
    planner.tools.links.sort_by(|one, other| one.path.cmp(&other.path));
    warn_of_repository(&mut planner);
    for name in VARIABLES.iter().filter(|&&it| host.var(it).is_some() && !env.contains_key(it)) {
        let remedy = "Put the settings in `~/.gitconfig`, or pass the variables with --env.";
        planner.tools.omissions.announce(NotCarried::new(name, "it gives git settings", remedy));
    }
    let Planner { copies, reads, originals, .. } = planner;
    GitSettings { copies, reads: reads.into_iter().collect(), originals }
}

/// Only the name and the address that the user has in the workspace.
fn identity(planner: &Planner, from: &Path) -> Vec<Copy> {
    let mut content = String::new();
    for key in ["email", "name"] {
        let mut in_force = planner.settings.iter().filter(|(applies, _)| *applies == Applies::Yes);
        if let Some((_, setting)) = in_force.rfind(|(_, it)| it.section == "user" && it.key == key)
        {
            content.push_str(&git_config::render([setting]));
        }
    }
    if content.is_empty() {
        return Vec::new();
    }
    vec![Copy { from: from.into(), path: GLOBAL[0].into(), content: content.into() }]
}

/// Git reads the repository's config as it is, so `~` in it is the private HOME, and git passes
/// over hooks and files that it does not find.
fn warn_of_repository(planner: &mut Planner) {
    let trust = planner.run.trust;
    let Some(repository) = trust.workspace.ancestors().find_map(repository_of) else { return };
    let config = repository.join("config");
    for setting in git_config::read(&config) {
        let name = screen::name(&setting);
        let is_passed_over = screen::is_include(&setting)
            || ["core.attributesfile", "core.excludesfile", "core.hookspath"].contains(&&*name);
        let Some(inner) = setting.value.strip_prefix("~/") else { continue };
        let is_linked = planner.tools.links.iter().any(|link| link.path == Path::new(inner));
        if is_passed_over && !is_linked && trust.host.home.join(inner).exists() {
            planner.tools.omissions.announce(NotCarried::new(
                format!("{name} in {}", config.display()),
                "`~` in a repository's config is the run's own HOME",
                "Write the whole path there, and grant it with -r.",
            ));
        }
    }
}
