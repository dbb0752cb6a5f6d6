//! What the steps that plan for the tools are given, and what they build up.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use stockade_keeper::rules::Substitute;

use super::definition::{Settings, Tool};
use super::filter::is_among;
use super::registries::UsersRegistries;
use crate::contract::path::{covers, resolve};
use crate::contract::{Contract, Grant, Source};
use crate::plan::enforcement::Mode;
use crate::plan::environment::Env;
use crate::plan::not_carried::{NotCarried, Omissions};
use crate::plan::paths::RunPaths;
use crate::plan::toolchains::{self, Toolchains};
use crate::plan::trust::Trust;

pub struct Surroundings<'a> {
    pub trust: &'a Trust<'a>,
    pub paths: &'a RunPaths,
    /// What `--env` and the policy ask for, which overrides all else.
    pub requested: &'a Env,
    /// The variables that the CLI's own sandbox would keep from commands.
    pub denied: &'a [String],
    pub carries_settings: bool,
    /// A JSON write contract means what it says, so only installs add to its grants.
    pub has_json_contract: bool,
}

/// A settings file without its secrets.
#[derive(Clone, Debug)]
pub struct Copy {
    pub from: PathBuf,
    /// Its usual place, relative to HOME.
    pub path: PathBuf,
    /// Where it goes instead, relative to the cache.
    pub in_cache: Option<PathBuf>,
    pub content: String,
    /// What leads the tool to this run's supervisor, and is no use to a later run.
    pub lines_for_run: Vec<String>,
}

/// A link in the private HOME to one of the user's installs.
#[derive(Clone, Debug)]
pub struct Link {
    pub path: PathBuf,
    pub target: PathBuf,
}

/// A wrapper, which comes before its command on PATH.
#[derive(Clone, Debug)]
pub struct Script {
    pub command: String,
    pub content: OsString,
}

/// A path that a tool will want to read, and what to say if the finished contract forbids that.
#[derive(Clone, Debug)]
pub struct Need {
    pub path: PathBuf,
    pub otherwise: NotCarried,
    pub warns: bool,
    /// It is enough that something beneath the path can be read, as in an install.
    pub in_part: bool,
}

/// A warning that the finished contract may make needless.
#[derive(Clone, Debug)]
pub struct Pending {
    pub omitted: NotCarried,
    pub unless_writable: Option<PathBuf>,
}

#[derive(Clone, Debug, Default)]
pub struct Setup {
    pub reads: BTreeSet<PathBuf>,
    pub copies: Vec<Copy>,
    /// The places in the cache for which the user has no settings, where a copy may be left over.
    pub without_copy: Vec<PathBuf>,
    pub links: Vec<Link>,
    pub scripts: Vec<Script>,
    /// The user's settings that name registries and proxies, with their values.
    pub endpoints: Vec<(String, String)>,
    pub system_files: Vec<PathBuf>,
    pub registries: Vec<UsersRegistries>,
    /// The files of authorities that the user's settings name.
    pub certificates: Vec<PathBuf>,
    /// The variables whose values hold no secret.
    pub public: BTreeSet<String>,
    /// What this run can do and another with the same options may not, so that they share no cache.
    pub abilities: Vec<String>,
    pub omissions: Omissions,
    pub(super) needs: Vec<Need>,
    pub(super) pending: Vec<Pending>,
    /// The directories that a tool lists to find its installs.
    pub(super) listable: Vec<PathBuf>,
    /// What the broker can give a tool in place of a file that it needs and may not read.
    pub(super) substitutes: Vec<Substitute>,
    /// The prefixes in the user's installs.
    pub(super) prefixes: BTreeSet<PathBuf>,
    /// The rules for the settings files that a prefix may have.
    pub(super) prefix_settings: Vec<Settings>,
    /// The files in prefixes that may hold a secret, each with its text without the secret.
    pub(super) prefix_secrets: Vec<Substitute>,
}

pub struct Planner<'a> {
    pub run: &'a Surroundings<'a>,
    pub env: &'a mut Env,
    pub setup: Setup,
    /// For each tool's name, the first part of an install that was found.
    pub first_installs: BTreeMap<String, PathBuf>,
}

impl Planner<'_> {
    pub fn set(&mut self, name: &str, value: impl Into<OsString>) {
        self.env.insert(name.into(), value.into());
        if !self.run.requested.contains_key(name) {
            self.setup.public.insert(name.into());
        }
    }

    /// Makes `path` readable if it can be trusted. Returns its real place, if that needed a grant.
    pub fn read(&mut self, path: &Path) -> Option<PathBuf> {
        let mut found = Toolchains::none(self.run.trust);
        found.read(path);
        let real = found.reads.pop_first()?;
        self.setup.reads.insert(real.clone());
        Some(real)
    }

    /// The first of the tool's commands that is on the run's PATH.
    pub fn installed(&self, tool: &Tool) -> Option<PathBuf> {
        tool.commands.iter().find_map(|command| self.program(command.as_ref()))
    }

    pub fn program(&self, name: &OsStr) -> Option<PathBuf> {
        let search = self.run.requested.get("PATH").or(self.env.get("PATH"))?;
        toolchains::find_program(name, search, self.run.trust.workspace).ok()
    }

    /// The run's variables, as far as they are known.
    pub fn variables(&self) -> Env {
        self.env.clone().into_iter().chain(self.run.requested.clone()).collect()
    }
}

impl Setup {
    /// `None` if the run has no wrappers.
    pub fn wrapper_dir(&self, paths: &RunPaths) -> Option<PathBuf> {
        (!self.scripts.is_empty()).then(|| paths.wrappers())
    }

    /// Puts the wrappers on PATH. Returns what to run in place of `program`, which `name` led to.
    pub fn wrap(&self, name: &OsStr, program: PathBuf, paths: &RunPaths, env: &mut Env) -> PathBuf {
        if self.scripts.is_empty() {
            return program;
        }
        let mut search = paths.wrappers().into_os_string();
        search.push(":");
        search.push(env.get("PATH").cloned().unwrap_or_default());
        env.insert("PATH".into(), search);
        let is_wrapped = self.scripts.iter().any(|script| name == script.command.as_str());
        if is_wrapped { paths.wrappers().join(name) } else { program }
    }

    /// Takes back the warnings that URLs lost their credentials, which the supervisor now adds.
    pub fn withdraw_registries(&mut self, found: &UsersRegistries) {
        for (name, _) in &found.variables {
            self.omissions.withdraw(name);
        }
        for file in found.files.iter().filter(|file| !file.guessed.is_empty()) {
            if file.guessed.iter().all(|key| is_among(&file.endpoints, key)) {
                let keys = file.guessed.join(", ");
                self.omissions.withdraw(&format!("{keys} in {}", file.named.display()));
            }
        }
    }

    fn warn(&mut self, contract: &Contract, workspace: &Path, mode: Mode) {
        let is_writable =
            |path: &Path| mode == Mode::None || contract.grant_for(path).is_some_and(Grant::writes);
        // A run that cannot change the project is not there to install anything.
        if !is_writable(workspace) {
            return;
        }
        for Pending { omitted, unless_writable } in std::mem::take(&mut self.pending) {
            if !unless_writable.is_some_and(|path| is_writable(&path)) {
                self.omissions.announce(omitted);
            }
        }
    }

    /// Settles what depends on the whole contract.
    pub fn complete(&mut self, contract: &mut Contract, workspace: &Path, mode: Mode) {
        self.warn(contract, workspace, mode);
        // Listing reaches every name beneath, so it would show those of a hidden directory.
        // An install's settings file is hidden only for what it holds.
        let hidden = contract.hidden.iter().filter(|rule| rule.source != Source::Toolchain);
        let hidden = hidden.map(|rule| &rule.path);
        let overlaps = |a: &Path, b: &Path| covers(a, b) || covers(b, a);
        self.listable.retain(|dir| !hidden.clone().any(|path| overlaps(path, dir)));
        contract.listable.append(&mut self.listable);

        let is_hidden = |path: &Path| contract.hidden.iter().any(|rule| covers(&rule.path, path));
        for copy in self.copies.extract_if(.., |copy| is_hidden(&copy.from)) {
            self.without_copy.extend(copy.in_cache);
        }
        if mode == Mode::Full {
            self.substitutes
                .retain(|it| contract.grant_for(&it.path).is_none() && !is_hidden(&it.path));
        } else {
            self.substitutes.clear();
        }
        // The broker would not otherwise see a file being opened for reading.
        contract.traps_reads |= !self.substitutes.is_empty();
        contract.substitutes.extend(self.substitutes.iter().cloned());

        for Need { path, otherwise, warns, in_part } in std::mem::take(&mut self.needs) {
            let is_readable = resolve(&path).is_ok_and(|found| {
                let has_part = || contract.grants.iter().any(|grant| grant.overlaps(&found.real));
                contract.grant_for(&found.real).is_some() || in_part && has_part()
            });
            let real = path.canonicalize().unwrap_or_default();
            if is_readable || mode == Mode::None {
                continue;
            } else if self.substitutes.iter().any(|substitute| substitute.path == real) {
                let why = "the run gets a copy without secrets in its place, which makes opening files slower";
                self.omissions.record(NotCarried { why: why.into(), ..otherwise });
            } else if warns {
                self.omissions.announce(otherwise);
            } else {
                self.omissions.record(otherwise);
            }
        }
    }
}
