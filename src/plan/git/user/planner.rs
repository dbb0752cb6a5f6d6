//! What the steps that plan the user's git settings are given, and what they build up.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use super::conditions::Applies;
use crate::contract::Contract;
use crate::contract::git_config::Setting;
use crate::contract::path::resolve;
use crate::plan::git::configs::Paths;
use crate::plan::not_carried::NotCarried;
use crate::plan::options::User;
use crate::plan::policy::Rules;
use crate::plan::tools::Setup;
use crate::plan::trust::Trust;
use crate::text::{self, shell_quote};

/// Git's own places in a HOME, the stronger first.
pub const GLOBAL: [&str; 2] = [".gitconfig", ".config/git/config"];
/// The directory in the private HOME for the copies of what those include and name.
pub const COPIES: &str = ".gitconfig.d";

/// Of a file that is copied, in bytes. It is as much as is searched for secrets.
pub const MAX_SIZE: u64 = 1 << 20;

pub struct Surroundings<'a> {
    pub trust: &'a Trust<'a>,
    /// With its grants and its hidden paths.
    pub contract: &'a Contract,
    pub carries_settings: bool,
    /// A JSON write contract means what it says, so nothing adds to its grants.
    pub has_json_contract: bool,
    pub restricts_network: bool,
    pub user: Option<User>,
}

impl<'a> Surroundings<'a> {
    pub fn new(
        trust: &'a Trust,
        contract: &'a Contract,
        rules: &Rules,
        user: Option<User>,
    ) -> Self {
        Self {
            trust,
            contract,
            carries_settings: rules.carry_settings != Some(false),
            has_json_contract: rules.has_json_contract(),
            restricts_network: rules.restricts_network(),
            user,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Copy {
    pub from: PathBuf,
    /// Relative to the private HOME.
    pub path: PathBuf,
    pub content: Vec<u8>,
}

/// Where a setting was written.
#[derive(Clone, Copy)]
pub struct Origin<'a> {
    pub file: &'a Path,
    pub applies: Applies,
    /// No agent could have written it, so what it names may be brought in.
    pub is_trusted: bool,
    pub depth: usize,
}

impl<'a> Origin<'a> {
    pub fn top(file: &'a Path) -> Self {
        Self { file, applies: Applies::Yes, is_trusted: true, depth: 0 }
    }
}

pub struct Planner<'a> {
    pub run: &'a Surroundings<'a>,
    pub tools: &'a mut Setup,
    pub copies: Vec<Copy>,
    pub reads: BTreeSet<PathBuf>,
    /// All that came in, in the order in which git reads them.
    pub settings: Vec<(Applies, Setting)>,
    /// Those that no agent could have written, secrets and all.
    pub originals: Vec<(Applies, Setting)>,
    pub configs_read: usize,
}

impl<'a> Planner<'a> {
    pub fn new(run: &'a Surroundings, tools: &'a mut Setup) -> Self {
        let (copies, reads, settings, originals) = Default::default();
        Self { run, tools, copies, reads, settings, originals, configs_read: 0 }
    }

    /// The place that git takes `value` for, outside a run. A relative one is taken from `dir`.
    pub fn expand(&self, value: &str, dir: &Path) -> PathBuf {
        let host = self.run.trust.host;
        if value.starts_with("~/") || !value.starts_with(['~', '%']) {
            return host.base(dir).absolute(value.as_ref());
        }
        let places = Paths::new(host).expand(value, dir);
        places.iter().find(|place| place.exists()).or(places.first()).cloned().unwrap_or_default()
    }

    pub fn is_hidden(&self, path: &Path) -> bool {
        resolve(path).is_ok_and(|found| self.run.contract.hiding_of(&found.real).is_some())
    }

    pub fn is_readable(&self, path: &Path) -> bool {
        let is_granted =
            resolve(path).is_ok_and(|found| self.run.contract.grant_for(&found.real).is_some());
        is_granted && !self.is_hidden(path)
    }

    pub fn add_copy(&mut self, from: &Path, path: &Path, content: Vec<u8>) {
        if !self.copies.iter().any(|copy| copy.path == path) {
            self.copies.push(Copy { from: from.into(), path: path.into(), content });
        }
    }

    /// The launch says so too, if it `matters` in this workspace.
    pub fn omit(&mut self, origin: Origin, matters: bool, omitted: NotCarried) {
        if !self.run.carries_settings {
            // The user asked for all of it to be left out.
        } else if matters && origin.applies != Applies::No {
            self.tools.omissions.announce(omitted);
        } else {
            self.tools.omissions.record(omitted);
        }
    }
}

/// The same at each launch, since a session's own config may go on naming it.
pub fn place_of_copy(file: &Path) -> PathBuf {
    let digest = text::hex(&Sha256::digest(file.as_os_str().as_bytes())[..4]);
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    Path::new(COPIES).join(format!("{digest}-{}", text::clip(&name, 40)))
}

pub fn unreadable(path: &Path, why: impl Display) -> NotCarried {
    let real = path.canonicalize().unwrap_or(path.into());
    let remedy =
        format!("Add `-r {}` if the agent may read it.", shell_quote(&real.to_string_lossy()));
    NotCarried::new(path.display(), why, remedy)
}
