//! What a run may change in a git config: only listed keys, none of which runs a program or sends an
//! existing remote's traffic elsewhere.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use super::pointers;
use crate::contract::checked::{KNOWN, Roles, is_named};
use crate::contract::git_config::{self, Setting};
use crate::contract::path::resolve;
use crate::text::clip;

const MAX_CONFIG: usize = 1 << 20;
/// Of the names and URLs that are remembered for one config.
const MAX_REMEMBERED: usize = 16 << 10;
const MAX_SUBMODULES: usize = 1000;
const SCHEMES: [&str; 6] = ["file", "git", "git+ssh", "http", "https", "ssh"];
/// The ways to update a submodule that are git's own. Any other is a command.
const UPDATES: [&str; 4] = ["checkout", "merge", "none", "rebase"];

/// What is remembered of one config from one change to the next.
#[derive(Clone, Default)]
pub struct Memory {
    /// The run made this config, so nothing in it is the user's.
    pub is_new: bool,
    /// The remotes that the run added, with their URLs.
    pub remotes: BTreeMap<String, String>,
    /// The URL that each submodule had when it was first seen. Both are kept as hashes.
    submodules: BTreeMap<u64, u64>,
}

impl Memory {
    pub fn of_new_config() -> Self {
        Self { is_new: true, ..Self::default() }
    }
}

pub struct Change<'a> {
    pub roles: Roles<'a>,
    pub path: &'a Path,
    pub before: &'a [u8],
    pub after: &'a [u8],
    /// The remotes that the included and the global configs speak of.
    pub other_remotes: BTreeSet<String>,
    pub is_old_branch: &'a dyn Fn(&str) -> bool,
}

struct Judge<'a> {
    change: &'a Change<'a>,
    memory: Memory,
    users_remotes: BTreeSet<String>,
}

impl Change<'_> {
    /// Returns what to remember if the change is made, and the checkouts that it names. Or says why
    /// it may not be made.
    pub fn judge(&self, memory: &Memory) -> Result<(Memory, Vec<PathBuf>), String> {
        if self.after.len() > MAX_CONFIG {
            return Err("it is too large to be checked".into());
        }
        let old_lines: HashSet<_> = lines(self.before).collect();
        if !lines(self.after).all(|line| old_lines.contains(line) || git_config::is_plain(line)) {
            return Err("it has a line that git would not have written".into());
        }
        let [before, after] = [self.before, self.after]
            .map(|bytes| git_config::parse(&String::from_utf8_lossy(bytes)));
        let mut judge = Judge::new(self, memory.clone(), &before);

        // Order counts, since a later value beats an earlier one and an include.
        let [fixed_before, fixed_after] = [&before, &after]
            .map(|settings| settings.iter().filter(|it| !judge.may_change(it)).collect::<Vec<_>>());
        if fixed_before != fixed_after {
            let added = fixed_after.iter().find(|it| !fixed_before.contains(it));
            let removed = fixed_before.iter().find(|it| !fixed_after.contains(it));
            return Err(match added.or(removed) {
                Some(setting) => format!("a run may not change `{}`", shown(setting)),
                None => "a run may not reorder or repeat its settings".into(),
            });
        }
        let before: HashSet<_> = before.iter().collect();
        let mut checkouts = Vec::new();
        for setting in after.iter().filter(|setting| !before.contains(setting)) {
            if pattern(setting) == "core.worktree" {
                checkouts.extend(pointers::target(self.path, setting.value.as_bytes()));
            }
            judge.check_value(setting).map_err(|why| format!("`{}` {why}", shown(setting)))?;
        }
        let added = after.iter().filter(|it| judge.is_runs_remote(it) && it.key == "url");
        judge.memory.remotes = added.map(|it| (it.subsection.clone(), it.value.clone())).collect();
        let remembered = judge.memory.remotes.iter().map(|(name, url)| name.len() + url.len());
        if remembered.sum::<usize>() > MAX_REMEMBERED {
            return Err("the run has added too many remotes to it".into());
        }
        Ok((judge.memory, checkouts))
    }
}

impl<'a> Judge<'a> {
    fn new(change: &'a Change<'a>, mut memory: Memory, before: &[Setting]) -> Self {
        let mut users_remotes = BTreeSet::new();
        if !memory.is_new {
            users_remotes = remotes_in(before);
            users_remotes.retain(|name| !memory.remotes.contains_key(name));
            users_remotes.extend(change.other_remotes.iter().cloned());
            for url in before.iter().filter(|it| pattern(it) == "submodule.*.url") {
                if memory.submodules.len() < MAX_SUBMODULES {
                    memory.submodules.entry(hash(&url.subsection)).or_insert(hash(&url.value));
                }
            }
        }
        Self { change, memory, users_remotes }
    }

    fn is_runs_remote(&self, setting: &Setting) -> bool {
        setting.section == "remote" && !self.users_remotes.contains(&setting.subsection)
    }

    fn may_change(&self, setting: &Setting) -> bool {
        let (keys, pattern) = (&KNOWN.config, pattern(setting));
        // A worktree's own config lies over the repository's, whose remotes and branches it could redirect.
        if is_named(self.change.path, "config.worktree") {
            return setting.subsection.is_empty() && keys.anywhere.contains(&pattern);
        }
        match pattern.as_str() {
            "branch.*.pushremote" | "branch.*.remote" | "remote.*.fetch" => true,
            "submodule.*.update" | "submodule.*.url" => true,
            "remote.*.pushurl" | "remote.*.url" => self.is_runs_remote(setting),
            "core.worktree" => self.change.path.iter().any(|name| name == "modules"),
            _ if keys.anywhere.contains(&pattern) => true,
            _ => self.memory.is_new && keys.new_repository.contains(&pattern),
        }
    }

    fn check_value(&self, setting: &Setting) -> Result<(), &'static str> {
        let roles = self.change.roles;
        let (name, value) = (setting.subsection.as_str(), setting.value.as_str());
        match pattern(setting).as_str() {
            "branch.*.pushremote" | "branch.*.remote" => {
                if value == "." || self.users_remotes.contains(value) {
                    Ok(())
                } else if !self.memory.is_new && (self.change.is_old_branch)(name) {
                    Err("would point a branch from before the run at a remote that the run chose")
                } else {
                    self.check_url(value)
                }
            }
            // Git looks a URL up among the remotes' names first.
            "remote.*.pushurl" | "remote.*.url"
                if name.contains(':') || name.starts_with(['.', '/']) =>
            {
                Err("is named like a URL")
            }
            "remote.*.pushurl" | "remote.*.url"
                if name == "origin" && !self.users_remotes.is_empty() =>
            {
                Err("would take the place of your remote wherever git is told of none")
            }
            "remote.*.pushurl" | "remote.*.url" => self.check_url(value),
            "remote.*.fetch" if !self.memory.is_new && !self.fetches_for(name, value) => {
                Err("would fetch over refs that are not this remote's")
            }
            "submodule.*.url"
                if self
                    .memory
                    .submodules
                    .get(&hash(name))
                    .is_some_and(|&url| url != hash(value)) =>
            {
                Err("would redirect a submodule")
            }
            "submodule.*.url" => self.check_url(value),
            "submodule.*.update" if !UPDATES.contains(&value) => Err("would run a command"),
            "core.worktree" => match pointers::target(self.change.path, value.as_bytes()) {
                Some(checkout)
                    if pointers::is_writable(roles, &checkout) && !roles.is_own(&checkout) =>
                {
                    Ok(())
                }
                _ => Err("names a directory outside the grants"),
            },
            _ => Ok(()),
        }
    }

    /// While git renames a remote, its refs have the old name for a moment.
    fn fetches_for(&self, remote: &str, refspec: &str) -> bool {
        let Some((_, into)) = refspec.split_once(':') else { return true };
        match into.strip_prefix("refs/remotes/").and_then(|rest| rest.split_once('/')) {
            Some((owner, _)) if owner.contains('*') => false,
            Some((owner, _)) => owner == remote || !self.users_remotes.contains(owner),
            None => false,
        }
    }

    /// A URL that needs no helper program, or a path.
    fn check_url(&self, url: &str) -> Result<(), &'static str> {
        let (scheme, rest) = url.split_once("://").unwrap_or(("file", url));
        let names_helper = url.split_once("::").is_some_and(|(head, _)| !head.contains(['[', '/']));
        if !SCHEMES.contains(&scheme) || names_helper || rest.starts_with('-') {
            return Err("is not a plain URL");
        }
        // A push there would run hooks that nobody has checked. TMPDIR is gone when the run ends.
        let roles = self.change.roles;
        let outlasts_run = |path: &Path| {
            let tmp = roles.contract.semaphores.as_ref();
            roles.is_own(path)
                && roles.contract.shared_entry_of(path).is_none()
                && !tmp.is_some_and(|tmp| path.starts_with(tmp))
        };
        let local = resolve(&roles.workspace.join(rest));
        if !self.memory.is_new && scheme == "file" && local.is_ok_and(|it| outlasts_run(&it.real)) {
            return Err("leads to the run's private HOME or cache");
        }
        Ok(())
    }
}

pub fn remotes_in(settings: &[Setting]) -> BTreeSet<String> {
    let name = |setting: &Setting| match setting.section.split_once('.') {
        // The old form, `[remote.origin]`.
        Some(("remote", name)) => Some(name.to_owned()),
        None if setting.section == "remote" => Some(setting.subsection.clone()),
        _ => None,
    };
    settings.iter().filter_map(name).collect()
}

fn hash(text: &str) -> u64 {
    static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    HASHER.hash_one(text)
}

fn lines(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes.split(|&byte| byte == b'\n')
}

fn pattern(Setting { section, subsection, key, .. }: &Setting) -> String {
    if subsection.is_empty() { format!("{section}.{key}") } else { format!("{section}.*.{key}") }
}

/// A subsection that is a URL is left out, since it may hold a password.
fn shown(setting: &Setting) -> String {
    let Setting { section, subsection, key, .. } = setting;
    if subsection.is_empty() || subsection.contains(':') {
        return clip(&pattern(setting), 100);
    }
    clip(&format!("{section}.{subsection}.{key}"), 100)
}
