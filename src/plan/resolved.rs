//! The Plan itself: a plain value that `--dry-run` prints and a run carries out.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use nix::unistd::{Gid, Uid};
use serde::{Deserialize, Serialize};

use super::agent::Native;
use super::carry::Carried;
use super::continuity::Continuity;
use super::credentials::routes::Credentials;
use super::enforcement::{Enforcement, Mode};
use super::environment::Env;
use super::local::Service;
use super::model::Model;
use super::not_carried::NotCarried;
use super::options::User;
use super::paths::RunPaths;
use super::policy::Network;
use super::{budget, hosts, tools};
use crate::contract::Contract;
use crate::{os_text, text};

/// The part of a Plan that the keeper carries out.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Launch {
    #[serde(with = "os_text")]
    pub workspace: PathBuf,
    #[serde(with = "os_text")]
    pub program: PathBuf,
    #[serde(with = "os_text")]
    pub argv: Vec<OsString>,
    /// The caller's descriptors that the arguments name, which the command gets too.
    #[serde(default)]
    pub descriptors: Vec<i32>,
    #[serde(with = "os_text")]
    pub env: Env,
    #[serde(flatten)]
    pub contract: Contract,
    pub enforcement: Enforcement,
    pub network: Network,
    pub allow_hosts: Vec<hosts::Rule>,
    pub allow_local: Vec<Service>,
    /// Those that the user's own settings name.
    pub derived_local: Vec<Service>,
    /// Of the supervisor's listener, or 0 if the run has none.
    pub port: u16,
    pub user: Option<User>,
    pub timeout_ms: Option<u64>,
    pub trace_reads: bool,
    pub journal_limit: u64,
    pub undo_limit: u64,
    pub undo_all: bool,
}

impl Launch {
    /// Who must own the files that are made for the agent, if that is not the caller.
    pub fn owner(&self) -> Option<(Uid, Gid)> {
        self.user.map(|user| (Uid::from_raw(user.uid), Gid::from_raw(user.gid)))
    }

    /// Where `stockade allow` can add writes at once: the agent can read there already, and the
    /// broker does the writing. A workspace that holds the state directory is readable only in parts.
    pub fn widenable(&self) -> Option<&Path> {
        let is_readable = self.contract.grant_for(&self.workspace).is_some();
        (is_readable && self.enforcement.mode == Mode::Full).then_some(&self.workspace)
    }

    /// Where the local services listen that are in reach, asked for or derived.
    pub fn local_addresses(&self) -> Vec<SocketAddr> {
        let services = self.allow_local.iter().chain(&self.derived_local);
        services.flat_map(|service| service.addresses()).collect()
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Plan {
    #[serde(flatten)]
    pub launch: Launch,
    pub place: RunPaths,
    pub policy: String,
    pub config_files: Vec<super::layers::ConfigFile>,
    pub settings: Vec<super::layers::Setting>,
    pub native: Native,
    pub carried: Vec<Carried>,
    pub not_carried: Vec<NotCarried>,
    pub continuity: Continuity,
    #[serde(skip)]
    pub tools: tools::Setup,
    #[serde(skip)]
    pub git_settings: Vec<super::git::user::Copy>,
    #[serde(serialize_with = "offered")]
    pub credentials: Credentials,
    pub idle_timeout_ms: Option<u64>,
    pub model_timeout_ms: Option<u64>,
    #[serde(rename = "gateway", serialize_with = "outline")]
    pub model: Model,
    pub limits: budget::Limits,
    pub login: bool,
    #[serde(with = "os_text")]
    pub receipt_dir: Option<PathBuf>,
    pub share_transcripts: bool,
    pub strict: bool,
    /// Whether the model is told of refusals.
    pub notes: bool,
    /// The CLI's own sandbox was set to read-only, which took the write grants away.
    pub read_only: bool,
    pub warnings: Vec<String>,
    #[serde(skip)]
    pub settings_file: Option<String>,
}

impl Plan {
    /// Which cache a run may share depends on the whole plan, so the plan is made with a stand-in.
    pub fn move_cache(&mut self, cache: PathBuf) {
        let stand_in = std::mem::replace(&mut self.place.cache, cache.clone());
        for grant in self.launch.contract.grants.iter_mut().filter(|it| it.path == stand_in) {
            grant.path.clone_from(&cache);
        }
        for path in self.launch.contract.screen.executable.iter_mut().filter(|it| **it == stand_in)
        {
            path.clone_from(&cache);
        }
        let (old, new) = (stand_in.as_os_str().as_bytes(), cache.as_os_str().as_bytes());
        for value in self.launch.env.values_mut() {
            if let Some(moved) = text::replace(value.as_bytes(), old, new) {
                *value = OsString::from_vec(moved);
            }
        }
    }

    pub fn needs_listener(&self) -> bool {
        !self.model.routes.is_empty() || self.has_egress_proxy() || !self.credentials.is_empty()
    }

    pub fn has_egress_proxy(&self) -> bool {
        self.launch.network.is_restricted() || !self.model.relayed.is_empty()
    }
}

fn outline<S: serde::Serializer>(model: &Model, serializer: S) -> Result<S::Ok, S::Error> {
    model.outline.serialize(serializer)
}

fn offered<S: serde::Serializer>(all: &Credentials, serializer: S) -> Result<S::Ok, S::Error> {
    all.offered().serialize(serializer)
}
