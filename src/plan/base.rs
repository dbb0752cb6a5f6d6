//! The grants, variables and protections that every run gets, from `policies/base.toml`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::LazyLock;

use serde::Deserialize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Defaults {
    pub read: Vec<PathBuf>,
    pub devices: Vec<PathBuf>,
    pub sockets: Vec<PathBuf>,
    pub env: Vec<String>,
    pub path_env: Vec<String>,
    pub protect: Vec<String>,
    pub caches: BTreeMap<String, String>,
    pub managers: BTreeMap<String, Manager>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Manager {
    pub default: PathBuf,
    pub read: Vec<PathBuf>,
}

pub static DEFAULTS: LazyLock<Defaults> = LazyLock::new(|| {
    toml::from_str(include_str!("../../policies/base.toml")).expect("the embedded file is valid")
});
