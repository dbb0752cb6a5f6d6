//! The keys of a tool's file. Their comments become the descriptions in its JSON Schema.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use schemars::JsonSchema;
use serde::Deserialize;

use crate::plan::host::Host;

/// The variables that belong to the session, which no tool may pass or set.
const SESSIONS_OWN: &[&str] = &["HOME", "PATH", "PWD", "TMPDIR"];

/// What stockade knows of one tool.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Tool {
    #[serde(skip)]
    pub name: String,
    /// The SHA-256 of the file's text, unless it is built in.
    #[serde(skip)]
    pub digest: Option<String>,
    #[schemars(range(min = 1, max = 1))]
    pub version: Option<u32>,
    /// Its programs. `ancestors`, `wrapper`, `warnings` and `each` apply only if one is on PATH.
    pub commands: Vec<String>,
    pub variables: Variables,
    pub installs: Vec<Install>,
    pub settings: Vec<Settings>,
    pub registries: Option<Registries>,
    pub unread: Vec<Unread>,
    pub warnings: Vec<Warning>,
    pub ancestors: Ancestors,
    pub wrapper: Option<Wrapper>,
    /// Names of directories that it writes only to be faster next time.
    pub harmless_writes: Vec<String>,
}

/// A name in a list may hold one `*`. A value may hold `{home}`, `{tmp}`, `{cache}` and `{user_home}`.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Variables {
    /// The caller's variables that come in, unless one may hold a secret.
    pub pass: Vec<String>,
    /// The same, and the paths that they list become readable.
    pub paths: Vec<String>,
    /// Exceptions to those: variables that name the user's own places.
    pub drop: Vec<String>,
    pub set: BTreeMap<String, String>,
    /// Added to the variable's value, after a blank.
    pub append: BTreeMap<String, String>,
    /// What to tell the user of a variable that stays out on purpose.
    pub withheld: BTreeMap<String, Advice>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Advice {
    pub why: String,
    pub remedy: String,
}

/// A directory of the user's in which the tool finds programs or libraries.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Install {
    /// Where it may be. The first place whose variable is set counts, or else the first that exists.
    #[serde(default)]
    pub from: Vec<Place>,
    /// It is instead the directory above the one that holds the tool's command.
    #[serde(default)]
    pub of_command: bool,
    /// Tells the tool where it is.
    pub variable: Option<String>,
    /// A path in the private HOME that leads to it, for a tool that has no such variable.
    pub link: Option<PathBuf>,
    /// A glob for the directories in it that are each an install, as environments are. `read` and
    /// `checked` apply to each, and one that shows a credential stays unreadable as a whole.
    pub each: Option<String>,
    /// The parts that become readable, as globs. By default, all of it.
    #[serde(default)]
    pub read: Vec<String>,
    /// Parts that become readable only if one of those exists.
    #[serde(default)]
    pub also: Vec<String>,
    /// Files in those parts, as globs. If one of them shows a credential, its part stays unreadable.
    #[serde(default)]
    pub checked: Vec<String>,
    /// Globs for the directories in it that are each a prefix, as one version of Node is. The files
    /// that any tool lists under `in_prefix` are looked for there.
    #[serde(default)]
    pub prefixes: Vec<String>,
    /// Variables to set if none of `read` exists, unless the caller has set them.
    #[serde(default)]
    pub otherwise: BTreeMap<String, String>,
}

/// A settings file, of which the run gets a copy without secrets. Lists of keys hold globs, and
/// the key of a nested setting has dots between its parts.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// Relative to HOME, the user's and the private one alike.
    pub file: PathBuf,
    /// Where the user's file is instead, if one of these variables is set.
    #[serde(default)]
    pub moved_to: Vec<Place>,
    /// Where the copy goes in the cache, if the tool does not look in HOME.
    pub in_cache: Option<PathBuf>,
    /// The host's own files of this kind, whose endpoints stay in reach too.
    #[serde(default)]
    pub system_files: Vec<PathBuf>,
    /// Where an install has its own files of this kind, relative to its prefix. The run reads them
    /// in place, without their secrets.
    #[serde(default)]
    pub in_prefix: Vec<PathBuf>,
    pub format: Format,
    /// Keys that hold no secret, whatever their names and values look like. A URL there still loses
    /// its credentials.
    #[serde(default)]
    pub harmless: Vec<String>,
    /// Keys that hold a secret, besides those whose names or values show it.
    #[serde(default)]
    pub secrets: Vec<String>,
    /// If there are any, every other key is taken for a secret.
    #[serde(default)]
    pub only: Vec<String>,
    /// Keys that name the user's own places.
    #[serde(default)]
    pub omit: Vec<String>,
    /// Keys that name registries and proxies, which stay in reach if they are on this host.
    #[serde(default)]
    pub endpoints: Vec<String>,
    /// Keys that name a file of certificates, which becomes readable.
    #[serde(default)]
    pub certificates: Vec<String>,
}

impl Settings {
    /// The rules for a file that the run reads where it is, and which loses only its secrets.
    pub fn in_place(&self) -> Self {
        Self { omit: Vec::new(), ..self.clone() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    /// A key and a value on each line, as in INI and properties files.
    Lines,
    Json,
    Toml,
    Xml,
    Yaml,
}

/// How the supervisor reads from the tool's private registries for the run. The registries are those
/// that `endpoints` name. A value or a line may hold `{proxy}` and `{certificates}`.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Registries {
    /// Where the credentials are. For each registry, the first that has one counts.
    pub credentials: Vec<Reader>,
    /// The caller's variables that name more registries.
    pub variables: Vec<String>,
    /// If a registry's path ends in one of these, its files lie beside that.
    pub index_names: Vec<String>,
    /// Globs for the paths, beneath a registry, that may be read with the credential.
    pub reads: Vec<String>,
    /// The same for POST requests that change nothing.
    pub queries: Vec<String>,
    /// Globs for whole paths elsewhere on the registry's host, where some servers keep its files.
    pub files: Vec<String>,
    /// Globs for whole paths that never get the credential.
    pub never: Vec<String>,
    pub downloads: Option<Downloads>,
    /// Variables that lead the tool to the supervisor.
    pub set: BTreeMap<String, String>,
    /// Lines that do so, by the settings file at whose end they go, if the user has that file.
    pub lines: BTreeMap<PathBuf, Vec<String>>,
    /// Commands that get the usual variables for a proxy.
    pub wrap: Vec<String>,
    /// The same, only if `NO_PROXY` covers a registry.
    pub wrap_if_exempt: Vec<String>,
    /// A variable in which the supervisor's addresses replace the registries' URLs.
    pub addresses_in: Option<String>,
    /// They replace them in the settings instead, which refer to a `{variable}` in this way.
    pub reference: Option<String>,
}

/// A form in which credentials are kept.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Reader {
    Url,
    Netrc,
    Npmrc,
    Cargo,
    Maven,
}

/// The registry's JSON `file` has, under `key`, another place on its host that may be read.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Downloads {
    pub file: String,
    pub key: String,
}

/// Settings that cannot be carried in. The launch says so if one of them exists.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Unread {
    pub files: Vec<Place>,
    pub why: String,
    pub remedy: String,
}

/// What the launch says where the tool cannot work as it does bare. In its texts, `{path}` is the
/// path that the first sign of `when` found.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Warning {
    /// One of these must hold.
    pub when: Vec<Sign>,
    /// So must one of these, if there are any.
    #[serde(default)]
    pub project: Vec<Sign>,
    /// None of these may hold.
    #[serde(default)]
    pub unless: Vec<Sign>,
    /// Nothing is said if the run can write `{path}`.
    #[serde(default)]
    pub unless_writable: bool,
    pub what: String,
    pub why: String,
    pub remedy: String,
}

/// A fact about the project or the user's set-up.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(tag = "sign", rename_all = "snake_case", deny_unknown_fields)]
pub enum Sign {
    /// The workspace has this file, with this text in it. The name may also start with `~/`.
    File { name: PathBuf, holds: Option<String> },
    /// A directory above the workspace has it.
    Above { name: PathBuf, holds: Option<String> },
    /// The caller has set this variable.
    Variable { name: String },
    /// One of the tool's `installs` was found.
    Install {},
}

/// What the tool looks for in the directories above the project.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Ancestors {
    /// Each becomes readable if it holds no secret.
    pub files: BTreeMap<PathBuf, Format>,
    /// If the workspace has one of these, the tool gets a copy of a file that stays unreadable.
    pub project_files: Vec<PathBuf>,
    /// Names the last directory that the tool searches. It keeps the tool from the user's HOME.
    pub stop_variable: Option<String>,
}

/// A shell script that stands in for the first of `commands`, and finds it in `$program`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Wrapper {
    /// More of the script's variables. Each holds the first of its places that is defined.
    #[serde(default)]
    pub places: BTreeMap<String, Vec<Place>>,
    pub script: String,
}

/// `~/PATH`, `$VARIABLE`, `$VARIABLE/PATH` or an absolute path, on the user's side.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
pub struct Place(String);

impl Place {
    /// `None` if its variable holds no absolute path.
    pub fn locate(&self, host: &Host) -> Option<PathBuf> {
        let Some(rest) = self.0.strip_prefix('$') else {
            return Some(host.base(&host.home).absolute(self.0.as_ref()));
        };
        match rest.split_once('/') {
            Some((variable, inner)) => Some(host.dir(variable)?.join(inner)),
            None => host.dir(rest),
        }
    }

    pub fn has_variable(&self) -> bool {
        self.0.starts_with('$')
    }
}

pub fn is_sessions_own(name: &str) -> bool {
    SESSIONS_OWN.contains(&name) || name.starts_with("STOCKADE_")
}

impl Tool {
    /// What is wrong with values that are well-formed.
    pub fn check(&self) -> Result<(), String> {
        if let Some(version) = self.version.filter(|version| *version != 1) {
            return Err(format!("version {version} is not known; this stockade reads version 1"));
        }
        self.check_variables()?;
        self.check_paths()?;
        let needs_commands = self.wrapper.is_some()
            || !self.ancestors.files.is_empty()
            || !self.warnings.is_empty()
            || self.installs.iter().any(|install| install.each.is_some());
        if needs_commands && self.commands.is_empty() {
            return Err("`ancestors`, `wrapper`, `warnings` and `each` need `commands`".into());
        }
        let wrapped =
            self.registries.iter().flat_map(|it| it.wrap.iter().chain(&it.wrap_if_exempt));
        let mut commands = self.commands.iter().chain(wrapped);
        if let Some(command) = commands.find(|it| it.contains('/') || !is_inner(it)) {
            return Err(format!("the command `{command}` is not a file's name"));
        }
        if self.installs.iter().any(|install| install.from.is_empty() != install.of_command) {
            return Err("an install needs either `from` or `of_command`".into());
        }
        for settings in self.settings.iter().filter(|settings| settings.in_cache.is_some()) {
            if matches!(settings.format, Format::Json | Format::Xml) {
                return Err("`in_cache` needs a format that has `#` comments".into());
            }
        }
        Ok(())
    }

    fn check_variables(&self) -> Result<(), String> {
        let Variables { pass, paths, drop, set, append, .. } = &self.variables;
        for pattern in pass.iter().chain(paths).chain(drop) {
            if !is_variable(&pattern.replacen('*', "_", 1)) {
                return Err(format!(
                    "`{pattern}` is not a variable's name, which may hold one `*`"
                ));
            }
        }
        let otherwise = self.installs.iter().flat_map(|install| &install.otherwise);
        let for_registries = self.registries.iter().flat_map(|registries| &registries.set);
        let values = set.iter().chain(append).chain(otherwise).chain(for_registries);
        if let Some((name, _)) = values.clone().find(|(_, value)| value.contains('\0')) {
            return Err(format!("the value of `{name}` holds a zero byte"));
        }
        let named = self.installs.iter().filter_map(|install| install.variable.as_ref());
        let in_script = self.wrapper.iter().flat_map(|wrapper| wrapper.places.keys());
        let names = values.map(|(name, _)| name).chain(named).chain(in_script);
        let with_addresses = self.registries.iter().flat_map(|it| &it.addresses_in);
        for name in names.chain(&self.ancestors.stop_variable).chain(with_addresses) {
            if !is_variable(name) || is_sessions_own(name) {
                return Err(format!("`{name}` is not a variable that a tool can set"));
            }
        }
        Ok(())
    }

    fn check_paths(&self) -> Result<(), String> {
        let mut places: Vec<&Place> = Vec::new();
        let mut inner: Vec<&Path> = self.ancestors.files.keys().map(PathBuf::as_path).collect();
        for install in &self.installs {
            places.extend(&install.from);
            inner.extend(install.link.as_deref());
            inner.extend(install.checked.iter().chain(&install.each).map(Path::new));
            inner.extend(install.prefixes.iter().map(Path::new));
            inner.extend(install.read.iter().chain(&install.also).map(Path::new));
        }
        for settings in &self.settings {
            places.extend(&settings.moved_to);
            inner.push(&settings.file);
            inner.extend(settings.in_prefix.iter().map(PathBuf::as_path));
            inner.extend(settings.in_cache.as_deref());
        }
        places.extend(self.unread.iter().flat_map(|unread| &unread.files));
        places.extend(self.wrapper.iter().flat_map(|wrapper| wrapper.places.values().flatten()));
        for Place(place) in places {
            let variable = place.strip_prefix('$').and_then(|rest| rest.split('/').next());
            if !variable.is_some_and(is_variable)
                && !place.starts_with("~/")
                && !place.starts_with('/')
            {
                return Err(format!(
                    "the place `{place}` must start with `~/`, `$VARIABLE` or `/`"
                ));
            }
        }
        match inner.into_iter().find(|path| !is_inner(path)) {
            Some(path) => {
                Err(format!("`{}` must be a relative path, with no `~` or `..`", path.display()))
            }
            None => Ok(()),
        }
    }
}

pub fn is_variable(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

fn is_inner(path: impl AsRef<Path>) -> bool {
    let path = path.as_ref();
    let is_plain = path.components().all(|part| matches!(part, Component::Normal(_)));
    is_plain && !path.as_os_str().is_empty() && !path.starts_with("~")
}
