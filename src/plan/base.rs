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
    pub endpoint_files: Vec<PathBuf>,
    pub protect: Vec<String>,
    pub harness_protect: Vec<String>,
    pub harness_logins: Vec<String>,
    pub as_root: AsRoot,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AsRoot {
    pub search_whole: Vec<PathBuf>,
    pub settings: Vec<String>,
    pub programs: Vec<String>,
    pub withhold: Vec<PathBuf>,
    pub search: BTreeMap<PathBuf, usize>,
}

pub static DEFAULTS: LazyLock<Defaults> = LazyLock::new(|| {
    toml::from_str(include_str!("../../policies/base.toml")).expect("the embedded file is valid")
});

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use crate::harness::load::Catalog;

    #[test]
    fn harness_protect_lists_what_the_built_in_contracts_protect() {
        let empty = tempfile::tempdir().unwrap();
        let catalog = Catalog::new(empty.path());
        let load = |name: String| catalog.load(name.as_ref()).unwrap().workspace.protect;
        let protected: BTreeSet<_> = catalog.names().into_iter().flat_map(load).collect();
        assert_eq!(super::DEFAULTS.harness_protect, Vec::from_iter(protected));
    }

    #[test]
    fn harness_logins_lists_the_built_in_contracts_login_files() {
        let empty = tempfile::tempdir().unwrap();
        let catalog = Catalog::new(empty.path());
        let mut files = BTreeSet::new();
        for name in catalog.names() {
            let harness = catalog.load(name.as_ref()).unwrap();
            for file in &harness.carry.login {
                files.insert(format!("~/{file}"));
                if let Some(variable) = &harness.carry.moved_by {
                    let inner = file.strip_prefix(&harness.store_env[variable]).unwrap();
                    files.insert(format!("${variable}/{}", inner.trim_start_matches('/')));
                }
            }
        }
        assert_eq!(super::DEFAULTS.harness_logins, Vec::from_iter(files));
    }
}
