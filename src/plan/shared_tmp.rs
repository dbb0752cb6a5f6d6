//! Decides in which shared directories a run may make names, and how many.
//!
//! Landlock takes no rule after the launch. So each file, directory or FIFO that the run may come to
//! make there exists from the start as a *spare*, which has a rule of its own.

use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access};

use super::host::Host;
use super::options::Options;
use super::paths::RunPaths;
use crate::contract::path::{covers, resolve};
use crate::contract::shared_tmp::SharedDir;
use crate::contract::{Contract, Source};
use crate::error::{Code, Result};

/// Anyone may make names in it, and remove only their own.
const SHARED_MODE: u32 = 0o1777;
/// A *shelf* is a directory with this many spares of each kind, at most. The keeper adds the rules
/// for one shelf while the next is filled, and ext4 makes and removes names faster in small ones.
const SHELF_SIZE: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    File,
    Directory,
    Fifo,
}

impl Kind {
    pub const ALL: [Self; 3] = [Self::File, Self::Directory, Self::Fifo];

    /// How many a run may make in `dir`. Each adds to the time that a launch takes.
    pub fn limit(self, dir: &SharedDir) -> usize {
        match (self, dir.is_memory) {
            (Self::File, false) => 256,
            (Self::Directory, false) => 32,
            (Self::Fifo, false) => 8,
            (Self::File, true) => 32,
            (Self::Directory, true) => 8,
            (Self::Fifo, true) => 2,
        }
    }

    pub fn plural(self) -> &'static str {
        match self {
            Self::File => "files",
            Self::Directory => "directories",
            Self::Fifo => "FIFOs",
        }
    }

    pub fn spare_name(self, number: usize) -> String {
        format!("{}-{number}", self.plural())
    }

    pub fn spare_path(self, pool: &Path, number: usize) -> PathBuf {
        shelf_path(pool, number / SHELF_SIZE).join(self.spare_name(number))
    }

    /// The numbers of this kind's spares on one shelf.
    pub fn on_shelf(self, shelf: usize, dir: &SharedDir) -> Range<usize> {
        shelf * SHELF_SIZE..self.limit(dir).min((shelf + 1) * SHELF_SIZE)
    }
}

/// The numbers of the shelves for `dir`.
pub fn shelves(dir: &SharedDir) -> Range<usize> {
    let most = Kind::ALL.into_iter().map(|kind| kind.limit(dir)).max();
    0..most.unwrap_or(0).div_ceil(SHELF_SIZE)
}

pub fn shelf_path(pool: &Path, shelf: usize) -> PathBuf {
    pool.join(shelf.to_string())
}

/// Holds the run's spares for `dir`. It lies inside, since a file cannot move to another mount.
pub fn pool(dir: &SharedDir, paths: &RunPaths) -> PathBuf {
    dir.path.join(paths.tmp.file_name().unwrap_or_default()).with_extension("spares")
}

/// Where each spare lies until it is used.
pub fn spares(dir: &SharedDir, paths: &RunPaths) -> Vec<PathBuf> {
    let pool = &pool(dir, paths);
    let of_kind = |kind: Kind| (0..kind.limit(dir)).map(move |it| kind.spare_path(pool, it));
    Kind::ALL.into_iter().flat_map(of_kind).collect()
}

/// A JSON write contract means exactly what it says, so it turns this off.
pub fn is_wanted(options: &Options) -> Result<bool> {
    let grants = &options.policy_rules.contract.grants;
    let has_contract = grants.is_empty() || grants.iter().any(|it| it.source == Source::Contract);
    if has_contract && options.flag_rules.shared_tmp == Some(true) {
        return Err(Code::InvalidArguments.error(
            "`--shared-tmp on` would add to a JSON write contract",
            "Use `--shared-tmp off`, and name the paths in the contract.",
        ));
    }
    Ok(!has_contract && options.rules().shared_tmp != Some(false))
}

/// The shared directories that this host has, less those that the rest of the contract decides.
pub fn dirs(contract: &Contract, options: &Options, host: &Host) -> Vec<SharedDir> {
    let search = std::env::split_paths(host.var("PATH").unwrap_or_default());
    let callers = search.chain([&host.home, &host.config_dir, &host.state_dir].map(Clone::clone));
    let callers: Vec<_> = callers.filter_map(|path| Some(resolve(&path).ok()?.real)).collect();

    let mut dirs: Vec<SharedDir> = Vec::new();
    for (path, is_memory) in [("/tmp", false), ("/dev/shm", true)] {
        let Ok(path) = Path::new(path).canonicalize() else { continue };
        let mut closed = contract.protected.iter().chain(&contract.hidden);
        let is_decided = closed.any(|rule| covers(&rule.path, &path))
            || contract.grant_for(&path).is_some_and(|grant| grant.writes())
            || [&options.workspace, &host.home, &host.state_dir]
                .iter()
                .any(|it| covers(it, &path) && it.parent().is_some())
            || dirs.iter().any(|earlier| earlier.path == path);
        if !is_decided && path.to_str().is_some() && is_usable(&path, options.uid()) {
            let mut dir = SharedDir { path, is_memory, uid: options.uid(), reserved: Vec::new() };
            dir.reserved =
                callers.iter().filter_map(|it| dir.entry_of(it)).map(Into::into).collect();
            dir.reserved.sort();
            dir.reserved.dedup();
            dirs.push(dir);
        }
    }
    dirs
}

fn is_usable(dir: &Path, uid: u32) -> bool {
    let Ok(found) = dir.metadata() else { return false };
    let is_private = found.uid() == uid && found.mode() & 0o022 == 0;
    (is_private || found.mode() & SHARED_MODE == SHARED_MODE)
        && access(dir, AccessFlags::W_OK).is_ok()
}
