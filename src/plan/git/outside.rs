//! What a repository needs from outside the grants. An earlier run may have written what names it, so
//! none of it is granted.

use std::fmt::Write;
use std::path::{Path, PathBuf};

use stockade_keeper::rules::Substitute;

use super::configs::{Configs, Paths};
use super::{real, repository_of};
use crate::contract::Contract;
use crate::contract::git_config::{self, Setting};
use crate::input::read_regular;
use crate::plan::host::Host;

/// The sections of a config that hold no credentials. CI systems put their token in `http`,
/// `credential` and `url`.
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
    let (mut text, mut left_out) = (String::new(), Vec::new());
    let quote = |text: &str| text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
    for setting in git_config::read(&path) {
        let Setting { section, subsection, key, value } = &setting;
        let is_include = section.starts_with("include");
        let may_hold_secret = super::programs::in_setting(&setting).is_some() && key != "hookspath";
        if !is_include && (!HARMLESS.contains(&section.as_str()) || may_hold_secret) {
            left_out.push(format!("{section}.{key}"));
            continue;
        }
        let subsection = if subsection.is_empty() {
            String::new()
        } else {
            format!(" \"{}\"", quote(subsection))
        };
        let _ = writeln!(text, "[{section}{subsection}]\n\t{key} = \"{}\"", quote(value));
    }
    left_out.sort();
    left_out.dedup();
    Included { substitute: Substitute { path, text }, left_out }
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
