//! What a repository needs from outside the grants. An earlier run may have written what names it, so
//! none of it is granted.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use stockade_keeper::rules::Substitute;

use super::configs::{Configs, Paths};
use super::screen::{self, Screened};
use super::{real, repository_of};
use crate::contract::Contract;
use crate::contract::git_config;
use crate::input::read_regular;
use crate::plan::host::Host;

/// An earlier run may have chosen the file, which need not be git's at all. So only these sections
/// come in, and of them only what passes the screen.
const HARMLESS: [&str; 19] = [
    "advice", "apply", "blame", "color", "commit", "core", "diff", "fetch", "gc", "index", "init",
    "log", "merge", "pull", "push", "rebase", "rerere", "tag", "user",
];
const MAX_BORROWED: usize = 8;

/// A file that git includes, and what was left out of the text that the run gets for it.
pub struct Included {
    pub substitute: Substitute,
    pub left_out: Vec<String>,
}

fn is_readable(contract: &Contract, path: &Path) -> bool {
    contract.grant_for(path).is_some() && contract.hiding_of(path).is_none()
}

/// Git gives up on a config that it finds and cannot read, so each of these needs a substitute.
pub fn unreadable_includes(checkout: &Path, contract: &Contract, host: &Host) -> Vec<Included> {
    let mut configs = vec![PathBuf::from("/etc/gitconfig")];
    configs.extend(repository_of(checkout).map(|repository| repository.join("config")));
    configs.retain(|config| is_readable(contract, config));
    let included = Configs::of_files(configs, &Paths::new(host)).included;
    let files = included.iter().filter_map(|file| real(file));
    files
        .filter(|file| file.is_file() && !is_readable(contract, file))
        .map(without_secrets)
        .collect()
}

fn without_secrets(path: PathBuf) -> Included {
    let (mut kept, mut left_out) = (Vec::new(), BTreeSet::new());
    for setting in git_config::read(&path) {
        let is_command =
            super::programs::in_setting(&setting).is_some() && setting.key != "hookspath";
        let is_listed = HARMLESS.contains(&setting.section.as_str()) && !is_command;
        match screen::screen(&setting) {
            Screened::Harmless(it) if is_listed || screen::is_include(&it) => kept.push(it),
            _ => _ = left_out.insert(screen::name(&setting)),
        }
    }
    let substitute = Substitute { path, text: git_config::render(&kept) };
    Included { substitute, left_out: left_out.into_iter().collect() }
}

/// The directories that a clone made with `--shared` or `--reference` takes objects from, and that the
/// run cannot read.
pub fn unreadable_objects(checkout: &Path, contract: &Contract) -> Vec<PathBuf> {
    let mut known = Vec::from_iter(repository_of(checkout).map(|it| it.join("objects")));
    let mut position = 0;
    while let Some(objects) = known.get(position).cloned()
        && position < MAX_BORROWED
    {
        let alternates = read_regular(&objects.join("info/alternates")).unwrap_or_default();
        for line in alternates.lines().take(MAX_BORROWED) {
            let borrowed =
                real(&objects.join(line)).filter(|dir| dir.is_dir() && !known.contains(dir));
            known.extend(borrowed);
        }
        position += 1;
    }
    known.into_iter().skip(1).filter(|dir| !is_readable(contract, dir)).collect()
}
