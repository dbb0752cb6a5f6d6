//! Shims and receipt directories, which the user trusts outside any run. The state directory lists
//! them, so that no run can change one, whether or not it was started through it.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::host::Host;
use super::options::Options;
use super::policy::Rules;
use crate::contract::path::{Resolved, covers, resolve};
use crate::contract::{Contract, Protection, Source};
use crate::error::{Code, Context, Result};
use crate::os_text;

/// Any run can make a name in these.
const SHARED: [&str; 2] = ["/tmp", "/dev/shm"];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Guarded {
    #[serde(with = "os_text")]
    pub path: PathBuf,
    /// What a shim runs or reads unconfined: stockade itself, its config, and the files of its policy.
    #[serde(with = "os_text")]
    pub uses: Vec<PathBuf>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct List {
    pub guarded: Vec<Guarded>,
}

impl List {
    pub fn path(host: &Host) -> PathBuf {
        host.state_dir.join("guarded").join("list.json")
    }

    pub fn read(host: &Host) -> Result<Self> {
        let path = Self::path(host);
        let bytes = match std::fs::read(&path) {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                return Ok(Self::default());
            }
            bytes => bytes.store("read", &path)?,
        };
        serde_json::from_slice(&bytes).map_err(|error| {
            let what = format!("{} is damaged: {error}", path.display());
            Code::StoreFailure.error(what, "Remove it, and make your shims again.")
        })
    }
}

impl Guarded {
    pub fn directory(path: &Path) -> Self {
        Self { path: path.to_owned(), uses: Vec::new() }
    }

    pub fn shim(path: &Path, options: &Options, host: &Host) -> Self {
        let rules = options.given_rules();
        // Each file that the options were read from has been given a default protection.
        let files = rules.contract.protected.iter().filter(|rule| rule.source == Source::Default);
        let mut uses: Vec<_> = files.map(|rule| rule.path.clone()).collect();
        uses.extend(std::env::current_exe());
        uses.push(host.config_dir.clone());
        Self { path: path.to_owned(), uses }
    }

    pub fn exists(&self) -> bool {
        self.path.symlink_metadata().is_ok()
    }

    /// Its files, and the links that lead to them, as far as `contract` would let them be changed.
    fn exposed(&self, contract: &Contract) -> Vec<PathBuf> {
        let locations =
            |path: &PathBuf| resolve(path).map_or(vec![path.clone()], Resolved::locations);
        let all = [&self.path].into_iter().chain(&self.uses).flat_map(locations);
        all.filter(|path| contract.grant_for(path).is_some_and(|grant| grant.writes())).collect()
    }
}

/// The run's own shim and receipt directory get protections that cannot be lifted, and that refuse
/// a launch which cannot enforce them. Those of other runs get default ones.
pub fn protect(
    contract: &mut Contract,
    options: &Options,
    rules: &Rules,
    host: &Host,
    warnings: &mut Vec<String>,
) -> Result<()> {
    let workspace = &options.workspace;
    let mut own =
        Vec::from_iter(options.shim.as_ref().map(|path| Guarded::shim(path, options, host)));
    if let Some(dir) = &rules.receipt_dir {
        let real = resolve(dir).map_or(dir.clone(), |found| found.real);
        let is_shared = SHARED.iter().any(|shared| real == Path::new(shared));
        let guarded = Guarded::directory(dir);
        if is_shared || guarded.exposed(contract).iter().any(|path| covers(path, workspace)) {
            let what = format!("the run could write receipts of its own in {}", dir.display());
            return Err(Code::InvalidArguments.error(what, "Name a directory for receipts alone."));
        }
        own.push(guarded);
    }
    for path in own.iter().flat_map(|it| it.exposed(contract)).collect::<Vec<_>>() {
        contract.protected.push(Protection { path, source: Source::Flag });
    }
    for guarded in List::read(host)?.guarded.iter().filter(|it| it.exists()) {
        for path in guarded.exposed(contract) {
            if covers(&path, workspace) {
                warnings.push(format!("this run can change the receipts in {}", path.display()));
            } else {
                contract.protected.push(Protection { path, source: Source::Default });
            }
        }
    }
    Ok(())
}
