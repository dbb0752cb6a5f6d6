//! How a run uses the user's subscription login, and which program may refresh it outside.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use tracing::debug;

use super::base::DEFAULTS;
use super::carry::{self, Carried, How};
use super::context::Context;
use super::environment::Env;
use super::shield::Shield;
use super::sources::Sources;
use super::toolchains::find_program;
use super::trust::Trust;
use crate::contract::Contract;
use crate::contract::path::resolve;
use crate::harness::Harness;
use crate::harness::glob::matches_name;
use crate::harness::login::Login;

#[derive(Clone, Debug)]
pub struct Subscription {
    pub login: Login,
    pub in_keyring: bool,
    /// If not, its tokens are left over beside a key, and need only be kept from the run.
    pub is_used: bool,
    pub delivery: Delivery,
    /// The user's own CLI, or why none can be trusted to run unconfined.
    pub cli: Result<OutsideCli, String>,
}

/// What the run gets in place of the login. In no case is that a refresh token.
#[derive(Clone, Debug)]
pub enum Delivery {
    /// The token of the key with this index, for which the gateway puts the access token.
    StandIn { key: usize },
    /// The access token, where only the CLI can read it.
    Shielded(Shield),
    /// The access token, in the private HOME.
    Readable,
}

#[derive(Clone)]
pub struct OutsideCli {
    pub program: PathBuf,
    pub env: Env,
}

impl std::fmt::Debug for OutsideCli {
    /// The variables may hold a proxy's password.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.program.fmt(f)
    }
}

/// The first of the contract's logins that the user has. It is readable until that is settled.
pub fn find(harness: &Harness, sources: &Sources, context: &Context) -> Option<Subscription> {
    if !context.rules.uses_login() {
        return None;
    }
    harness.gateway.logins.iter().find_map(|login| {
        let in_keyring = match &login.keyring {
            Some(keyring) => keyring.when.iter().all(|it| sources.holds(it, "")),
            None => false,
        };
        let reference = format!("{}:{}", login.file, login.access_token);
        if !in_keyring && sources.all(&reference, "").is_empty() {
            return None;
        }
        Some(Subscription {
            login: login.clone(),
            in_keyring,
            is_used: in_keyring || login.used_when.iter().all(|it| sources.holds(it, "")),
            delivery: Delivery::Readable,
            cli: Err("no program was looked for".into()),
        })
    })
}

/// What a run could have written, judged once the contract is whole.
pub struct Reach<'a> {
    pub contract: &'a Contract,
    pub trust: &'a Trust<'a>,
}

impl Reach<'_> {
    /// Whether a run could change the file at `path`, or any link on the way to it.
    fn includes(&self, path: &Path) -> bool {
        let Ok(resolved) = resolve(path) else { return true };
        let is_exposed =
            |path: &PathBuf| self.trust.is_writable(path) && !self.contract.vouches_for(path);
        resolved.locations().iter().any(is_exposed)
    }

    /// The CLI runs unconfined, so neither it nor what steers it may be a run's work. It is found
    /// by the contract's names on the caller's PATH, since the run's own command can be anything.
    pub fn outside_cli(
        &self,
        harness: &Harness,
        contract_file: Option<&Path>,
        login: &Login,
        carried: &[Carried],
    ) -> Result<OutsideCli, String> {
        let host = self.trust.host;
        let copies = carried.iter().filter(|file| file.how != How::Link);
        let settings = copies.map(|file| file.path.as_path());
        let settings = settings.chain(harness.settings.file.as_deref().map(Path::new));
        let mut steering: Vec<_> =
            settings.map(|path| carry::original(harness, host, path)).collect();
        // Instructions are read only by a model, and none is asked.
        steering.retain(|file| file.extension() != Some(OsStr::new("md")));
        steering.push(match contract_file {
            Some(file) if file.is_absolute() => file.to_owned(),
            _ => host.config_dir.clone(),
        });
        if let Some(file) = steering.iter().find(|file| self.includes(file)) {
            return Err(format!("an agent could change {}", file.display()));
        }

        let search = self.trust.safe_search();
        let found = harness.commands.iter().flat_map(|name| {
            let dirs = std::env::split_paths(&search);
            dirs.filter_map(|dir| find_program(name.as_ref(), dir.as_os_str(), &dir).ok())
        });
        let is_safe = |program: &PathBuf| {
            resolve(program)
                .is_ok_and(|it| !it.locations().iter().any(|path| self.trust.is_writable(path)))
        };
        let Some(program) = found.into_iter().find(is_safe) else {
            return Err(format!("your PATH has no `{}` out of an agent's reach", harness.name));
        };
        debug!(?program, "the CLI that refreshes the login");
        let mut env = self.outside_env(harness, login);
        env.insert("PATH".into(), search);
        Ok(OutsideCli { program, env })
    }

    /// Few variables, since many make the CLI use a key and leave its login alone.
    fn outside_env(&self, harness: &Harness, login: &Login) -> Env {
        let host = self.trust.host;
        let mut env = Env::from([("HOME".into(), host.home.clone().into())]);
        for (name, value) in &host.env {
            let mut paths = DEFAULTS.path_env.iter().chain(&harness.gateway.ca_env);
            let mut plain = DEFAULTS.env.iter().chain(&login.refresh.pass);
            if paths.any(|it| it == name) || harness.carry.moved_by.as_ref() == Some(name) {
                let path = host.cwd.join(value);
                if !value.is_empty() && !self.includes(&path) {
                    env.insert(name.clone(), path.into());
                }
            } else if plain.any(|pattern| matches_name(pattern, name)) {
                env.insert(name.clone(), value.clone());
            }
        }
        env
    }
}
