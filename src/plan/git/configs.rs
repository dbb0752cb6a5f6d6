//! Finds every config that git reads, and gathers what those would have it run.
//!
//! The git that matters is the one that the user runs later, perhaps from an editor with other
//! variables. So a config counts even where a variable or an `includeIf` would pass it over now.

use std::collections::{BTreeSet, VecDeque};
use std::path::{Path, PathBuf};

use nix::unistd::User;

use super::programs::{self, Runnable};
use super::shell::{self, Scope};
use crate::contract::git_config::{self, Setting};
use crate::plan::host::Host;

/// Of files, for one set of configs. An agent can make configs that include one another without end.
const MAX_INCLUDED: usize = 256;
/// Of values that run something, for the same reason.
const MAX_RUNNABLE: usize = 4096;

/// Expands the paths in a config as git does.
pub struct Paths<'a> {
    host: &'a Host,
    /// Where git is installed. Each install has a system config of its own.
    prefixes: BTreeSet<PathBuf>,
}

impl<'a> Paths<'a> {
    pub fn new(host: &'a Host) -> Self {
        let mut prefixes = BTreeSet::from(["/usr".into(), "/usr/local".into()]);
        for dir in std::env::split_paths(host.var("PATH").unwrap_or_default()) {
            let git = dir.join("git");
            if dir.is_absolute() && git.is_file() {
                // Homebrew's git takes the prefix of its link, and others that of the link's target.
                let real = git.canonicalize().unwrap_or_else(|_| git.clone());
                for program in [git, real] {
                    prefixes.extend(program.ancestors().nth(2).map(Path::to_owned));
                }
            }
        }
        Self { host, prefixes }
    }

    /// What `value` may stand for. A relative path is taken from `dir`.
    pub fn expand(&self, value: &str, dir: &Path) -> Vec<PathBuf> {
        if let Some(rest) = value.strip_prefix("%(prefix)/") {
            return self.prefixes.iter().map(|prefix| prefix.join(rest)).collect();
        }
        if let Some((name, rest)) = value.strip_prefix('~').and_then(|it| it.split_once('/'))
            && !name.is_empty()
            && let Ok(Some(user)) = User::from_name(name)
        {
            return vec![user.dir.join(rest)];
        }
        vec![self.host.base(dir).absolute(value.as_ref())]
    }

    /// The system's and the user's config files, whether or not they exist.
    pub fn shared_files(&self, workspace: &Path) -> BTreeSet<PathBuf> {
        let host = self.host;
        let mut files = BTreeSet::from([
            "/etc/gitconfig".into(),
            host.home.join(".gitconfig"),
            host.home.join(".config/git/config"),
        ]);
        files.extend(self.prefixes.iter().map(|prefix| prefix.join("etc/gitconfig")));
        files.extend(host.dir("XDG_CONFIG_HOME").map(|dir| dir.join("git/config")));
        for variable in ["GIT_CONFIG_SYSTEM", "GIT_CONFIG_GLOBAL"] {
            if let Some(file) = host.var(variable) {
                files.extend([host.cwd.join(file), workspace.join(file)]);
            }
        }
        files
    }
}

#[derive(Default)]
pub struct Configs {
    pub included: BTreeSet<PathBuf>,
    pub runnable: Vec<Runnable>,
    unread: VecDeque<PathBuf>,
}

impl Configs {
    /// Reads `files` and those that they include.
    pub fn of_files(files: impl IntoIterator<Item = PathBuf>, paths: &Paths) -> Self {
        let mut configs = Self { unread: files.into_iter().collect(), ..Self::default() };
        configs.read_rest(paths);
        configs
    }

    /// As [`Self::of_files`], for a file in `dir` that is not written yet.
    pub fn of_text(text: &str, dir: &Path, paths: &Paths) -> Self {
        let mut configs = Self::default();
        for setting in git_config::parse(text) {
            configs.add(&setting, dir, paths);
        }
        configs.read_rest(paths);
        configs
    }

    /// As [`Self::of_files`], with what the caller's variables set.
    pub fn with_variables(files: impl IntoIterator<Item = PathBuf>, paths: &Paths) -> Self {
        let host = paths.host;
        let mut configs = Self { unread: files.into_iter().collect(), ..Self::default() };
        configs.runnable.extend(programs::in_variables(host));
        for setting in counted_settings(host).into_iter().chain(parameters(host)) {
            configs.add(&setting, &host.cwd, paths);
        }
        configs.read_rest(paths);
        configs
    }

    fn read_rest(&mut self, paths: &Paths) {
        while let Some(file) = self.unread.pop_front() {
            for setting in git_config::read(&file) {
                self.add(&setting, file.parent().unwrap_or(&file), paths);
            }
        }
    }

    fn add(&mut self, setting: &Setting, dir: &Path, paths: &Paths) {
        if matches!(setting.section.as_str(), "include" | "includeif") && setting.key == "path" {
            for file in paths.expand(&setting.value, dir) {
                let is_new = self.included.len() < MAX_INCLUDED && !self.included.contains(&file);
                if is_new && !file.is_dir() && file != Path::new("/dev/null") {
                    self.included.insert(file.clone());
                    self.unread.push_back(file);
                }
            }
        } else if self.runnable.len() < MAX_RUNNABLE {
            self.runnable.extend(programs::in_setting(setting));
        }
    }
}

/// The settings in `GIT_CONFIG_KEY_n` and `GIT_CONFIG_VALUE_n`.
fn counted_settings(host: &Host) -> Vec<Setting> {
    let text = |name: &str| host.var(name).and_then(|value| value.to_str());
    let count = text("GIT_CONFIG_COUNT").and_then(|count| count.trim().parse().ok());
    let mut settings = Vec::new();
    for index in 0..count.unwrap_or(0usize) {
        let Some(name) = text(&format!("GIT_CONFIG_KEY_{index}")) else { break };
        let value = text(&format!("GIT_CONFIG_VALUE_{index}")).unwrap_or_default();
        settings.extend(Setting::named(name, value));
    }
    settings
}

/// The settings that `git -c` hands to its children, each as `'name'='value'` or `'name=value'`.
fn parameters(host: &Host) -> Vec<Setting> {
    let text = host.var("GIT_CONFIG_PARAMETERS").unwrap_or_default().to_string_lossy();
    let words = shell::commands(&text, &Scope { top: "", variable: &|_| None }).concat();
    let mut settings = Vec::new();
    for word in &words {
        // A subsection may hold `=` too, so the name could end at any of them.
        for (at, _) in word.match_indices('=') {
            settings.extend(Setting::named(&word[..at], &word[at + 1..]));
        }
    }
    settings
}
