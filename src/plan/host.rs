//! The caller's side of a launch: its environment and directories.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use nix::unistd::{Uid, User};
use sha2::{Digest, Sha256};

use crate::contract::path::{self, Base};
use crate::error::{Code, Context, Result};
use crate::harness::load::Catalog;
use crate::text;

#[derive(Clone)]
pub struct Host {
    pub env: BTreeMap<String, OsString>,
    pub cwd: PathBuf,
    /// The real HOME.
    pub home: PathBuf,
    pub state_dir: PathBuf,
    pub config_dir: PathBuf,
}

impl Host {
    pub fn current() -> Result<Self> {
        let env =
            env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
        let cwd = env::current_dir().map_err(|error| {
            let what = format!("cannot find the current directory: {error}");
            Code::InvalidArguments.error(what, "Change to a directory that exists.")
        })?;
        let empty = PathBuf::new;
        let mut host = Self {
            env: env.collect(),
            cwd,
            home: empty(),
            state_dir: empty(),
            config_dir: empty(),
        };
        let real = |dir: PathBuf| path::resolve(&dir).map(|found| found.real).store("reach", &dir);
        let account = || Some(User::from_uid(Uid::current()).ok()??.dir);
        let home = host.dir("HOME").or_else(account).unwrap_or("/nonexistent".into());
        host.home = real(home.clone()).unwrap_or(home);
        let xdg =
            |name, default| host.dir(name).unwrap_or(host.home.join(default)).join("stockade");
        let chosen = host.var("STOCKADE_HOME").map(|dir| host.cwd.join(dir));
        let state_dir = real(chosen.unwrap_or(xdg("XDG_STATE_HOME", ".local/state")))?;
        let config_dir =
            host.dir("STOCKADE_CONFIG_DIR").unwrap_or(xdg("XDG_CONFIG_HOME", ".config"));
        Ok(Self { state_dir, config_dir, ..host })
    }

    /// A variable's value; an empty one counts as unset.
    pub fn var(&self, name: &str) -> Option<&OsStr> {
        self.env.get(name).map(OsString::as_os_str).filter(|value| !value.is_empty())
    }

    /// A variable that holds an absolute path.
    pub fn dir(&self, name: &str) -> Option<PathBuf> {
        self.var(name).map(PathBuf::from).filter(|dir| dir.is_absolute())
    }

    pub fn base<'a>(&'a self, workspace: &'a Path) -> Base<'a> {
        Base { workspace, home: &self.home }
    }

    /// Where the user's other programs keep their settings.
    pub fn config_home(&self) -> PathBuf {
        self.dir("XDG_CONFIG_HOME").unwrap_or(self.home.join(".config"))
    }

    /// The user's git config files that apply now, in the order that git reads them.
    pub fn git_configs(&self) -> Vec<PathBuf> {
        let xdg = self.config_home().join("git/config");
        self.dir("GIT_CONFIG_GLOBAL")
            .map_or(vec![xdg, self.home.join(".gitconfig")], |file| vec![file])
    }

    /// The user's defaults.
    pub fn config_file(&self) -> PathBuf {
        self.config_dir.join("config.toml")
    }

    pub fn catalog(&self) -> Catalog {
        Catalog::new(&self.config_dir)
    }

    /// The real location of `dir`, or of the current directory.
    pub fn workspace(&self, dir: Option<&Path>) -> Result<PathBuf> {
        let dir = self.base(&self.cwd).absolute(dir.unwrap_or(Path::new(".")));
        dir.join(".").canonicalize().map_err(|error| {
            let what = format!("cannot use {} as the workspace: {error}", dir.display());
            Code::InvalidArguments.error(what, "Create it, or name another directory with -C.")
        })
    }
}

/// An empty file that shows that a run could once write `dir`, which was not its workspace.
pub fn grant_record(state_dir: &Path, dir: &Path) -> PathBuf {
    state_dir.join("granted").join(workspace_name(dir))
}

/// The folder in which the state directory keeps what belongs to one workspace.
pub fn workspace_record(state_dir: &Path, workspace: &Path) -> PathBuf {
    state_dir.join("workspaces").join(workspace_name(workspace))
}

/// What stands for a workspace in the state directory.
pub fn workspace_name(workspace: &Path) -> String {
    text::hex(&Sha256::digest(workspace.as_os_str().as_encoded_bytes())[..16])
}
