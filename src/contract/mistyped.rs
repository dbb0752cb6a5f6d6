//! Refuses a protection that was plainly meant for another path. A mistyped grant shows itself,
//! since a write fails. A mistyped protection would protect nothing, and nothing would show it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use unicode_normalization::UnicodeNormalization;

use super::path::{Base, NamedPath, covers, resolve};
use super::{Contract, Grant};
use crate::error::{Code, Result};
use crate::files::dir;

/// A path that ends so is taken as it stands.
const AS_WRITTEN: &str = "/.";

/// In a shorter name, one other letter makes another word.
const MIN_LENGTH_FOR_ONE_SLIP: usize = 4;
const MIN_LENGTH_FOR_TWO_SLIPS: usize = 9;

/// Characters that belong to a shell, a list or a pattern, with what they show.
const SYNTAX: &[(&[char], &str)] = &[
    (&[',', ';', '|', '\n'], "looks like a list; give each path by itself"),
    (&['"', '\'', '`', '‘', '’', '“', '”'], "holds a quote"),
    (&['$', '%'], "looks like a variable, and none is expanded"),
    (&['?', '[', ']', '{', '}'], "looks like a pattern, and there are no wildcards"),
];

pub struct Surroundings<'a> {
    pub base: Base<'a>,
    pub cwd: &'a Path,
    pub grants: &'a [Grant],
    /// Where the paths that the same option names lead. None of them has been overlooked.
    pub named: Vec<PathBuf>,
}

/// Checks the protections that were written for this launch. A stored one was checked in its time.
pub fn check_protections(contract: &Contract, base: Base, cwd: &Path) -> Result<()> {
    let explicit = contract.protected.iter().filter(|rule| rule.source.is_explicit());
    let named = explicit.map(|rule| rule.path.clone()).collect();
    let around = Surroundings { base, cwd, grants: &contract.grants, named };
    contract.named_protections.iter().try_for_each(|path| check(path, &around))
}

/// Refuses only what no project has, such as a list, a quote or a variable in one path.
pub fn check_spelling(contract: &Contract, base: Base) -> Result<()> {
    let around = Surroundings { base, cwd: base.workspace, grants: &[], named: Vec::new() };
    let is_misspelt = |named: &&NamedPath| {
        !exists(&base.absolute(&named.path))
            && around.stray_syntax(&named.path, base.workspace, &named.path).is_some()
    };
    contract.named_protections.iter().filter(is_misspelt).try_for_each(|it| check(it, &around))
}

/// Refuses a path that is to be kept from the agent, if it was plainly meant to be another.
pub fn check(named: &NamedPath, around: &Surroundings) -> Result<()> {
    let NamedPath { path, option, .. } = named;
    if path.as_os_str().as_bytes().ends_with(AS_WRITTEN.as_bytes()) {
        return Ok(());
    }
    let Some(fault) = around.fault_of(named) else { return Ok(()) };
    let written = path.to_string_lossy();
    // Written out, a line break or an invisible character can be seen.
    let shown = written.replace(is_invisible, "\u{fffd}");
    let as_written = format!("{}{AS_WRITTEN}", shown.trim_end_matches('/'));
    Err(Code::InvalidWriteContract.error(
        format!("{option}: `{shown}` {fault}"),
        format!(
            "Correct it; a relative path starts at the workspace, {}. If you do mean this path, \
             write `{as_written}`.",
            around.base.workspace.display()
        ),
    ))
}

impl Surroundings<'_> {
    fn fault_of(&self, named: &NamedPath) -> Option<String> {
        let absolute = self.base.absolute(&named.path);
        let real = resolve(&absolute).ok()?.real;
        if exists(&real) || exists(&absolute) {
            let meant = self.same_path_in_workspace(&real)?;
            return Some(format!("lies outside every grant; did you mean {}?", meant.display()));
        }
        let first_missing = real.ancestors().take_while(|part| !exists(part)).last()?;
        let parent = first_missing.parent()?;
        if !parent.is_dir() {
            return Some(format!("cannot exist, since {} is a file", parent.display()));
        }
        let missing = real.strip_prefix(parent).ok()?;
        if let Some(fault) = self.stray_syntax(&named.path, parent, missing) {
            return Some(format!("does not exist, and {fault}"));
        }
        let meant = self
            .relative_to_another_directory(named)
            .or_else(|| self.same_path_in_workspace(&real))
            .or_else(|| self.near_miss(parent, missing))
            .or_else(|| self.one_level_down(&real));
        if let Some(meant) = meant {
            return Some(format!("does not exist; did you mean {}?", meant.display()));
        }
        if !self.is_reached(&real) && !self.is_home_setting(&real) {
            return Some(format!(
                "is {}, which does not exist and no grant covers",
                real.display()
            ));
        }
        None
    }

    /// The workspace counts even where a contract grants only parts of it.
    fn is_reached(&self, path: &Path) -> bool {
        covers(self.base.workspace, path) || self.grants.iter().any(|grant| grant.overlaps(path))
    }

    /// A policy for many machines and runs may name `~/.aws`, whether or not this one reaches it.
    fn is_home_setting(&self, path: &Path) -> bool {
        path.strip_prefix(self.base.home)
            .is_ok_and(|inner| inner.as_os_str().as_bytes().starts_with(b"."))
    }

    /// The real location of `path`, if it is there for the agent and the option does not name it.
    fn overlooked(&self, path: &Path) -> Option<PathBuf> {
        let real = path.canonicalize().ok()?;
        let is_named = self.named.iter().any(|named| covers(named, &real));
        let is_inner = !covers(&real, self.base.workspace);
        (is_inner && self.is_reached(&real) && !is_named).then_some(real)
    }

    fn stray_syntax(&self, written: &Path, parent: &Path, missing: &Path) -> Option<&'static str> {
        let text = missing.to_string_lossy();
        if let Some((_, fault)) = SYNTAX.iter().find(|(marks, _)| text.contains(*marks)) {
            return Some(fault);
        }
        if text.split('/').any(|name| name != name.trim()) || text.contains(is_invisible) {
            return Some("holds a stray blank or an invisible character");
        }
        let written = written.to_string_lossy();
        if written.contains("://") {
            return Some("looks like a URL");
        }
        if written.starts_with('~') && !written.starts_with("~/") {
            return Some("starts with `~`, which stands for your HOME only as `~/`");
        }
        if written.starts_with(['!', '#', '-', '=']) {
            return Some("starts with a mark that has no meaning in a path");
        }
        // Names do hold these, so it takes a part that exists by itself to show a list.
        let is_path = |part: &str| {
            !part.is_empty()
                && (exists(&parent.join(part)) || exists(&self.base.absolute(part.as_ref())))
        };
        if text.contains([' ', ':']) && text.split([' ', ':']).any(is_path) {
            return Some("looks like a list; give each path by itself");
        }
        None
    }

    /// A relative path that exists from the current directory, from its file's, or from above.
    fn relative_to_another_directory(&self, named: &NamedPath) -> Option<PathBuf> {
        if named.path.is_absolute() {
            return None;
        }
        let above = self.base.workspace.ancestors().skip(1);
        let mut dirs = named.beside.as_deref().into_iter().chain([self.cwd]).chain(above);
        dirs.find_map(|dir| self.overlooked(&dir.join(&named.path)))
    }

    /// `/secrets`, `../secrets` or another checkout's `secrets`, where the workspace has its own.
    fn same_path_in_workspace(&self, real: &Path) -> Option<PathBuf> {
        let is_there = exists(real);
        if self.is_reached(real) || is_there && self.is_home_setting(real) {
            return None;
        }
        // What exists may well be meant, unless it is named from a place that is easily confused
        // with the workspace.
        let is_confusable = |dir: &&Path| {
            !is_there
                || covers(dir, self.base.workspace)
                || *dir == self.cwd
                || exists(&dir.join(".git"))
        };
        let starts: Vec<_> = real.ancestors().skip(1).filter(is_confusable).collect();
        let inner_paths = starts.into_iter().rev().filter_map(|dir| real.strip_prefix(dir).ok());
        inner_paths.map(|inner| self.base.workspace.join(inner)).find_map(|it| self.overlooked(&it))
    }

    /// A name in `parent` that differs from the first in `missing` by a slip of the hand.
    fn near_miss(&self, parent: &Path, missing: &Path) -> Option<PathBuf> {
        let mut names = missing.iter();
        let written = folded(names.next()?);
        let similar = dir::entries(parent).filter(|it| is_slip(&written, &folded(&it.file_name())));
        let candidates = similar.filter_map(|entry| {
            let mut meant = self.overlooked(&entry.path())?;
            meant.extend(names.clone());
            let is_possible = entry.path().is_dir() || names.clone().next().is_none();
            (is_possible && !self.named.contains(&meant)).then_some(meant)
        });
        candidates.min()
    }

    /// In `.gitignore`, `.env` also means `server/.env`. The workspace is never searched further.
    fn one_level_down(&self, real: &Path) -> Option<PathBuf> {
        let inner = real.strip_prefix(self.base.workspace).ok()?;
        let is_projects_own =
            |name: &OsStr| !name.as_bytes().starts_with(b".") && name != "node_modules";
        let dirs = dir::entries(self.base.workspace).filter(|it| is_projects_own(&it.file_name()));
        dirs.filter_map(|entry| self.overlooked(&entry.path().join(inner))).min()
    }
}

fn exists(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// Control characters, and the zero-width ones that come with text from a web page.
fn is_invisible(c: char) -> bool {
    c.is_control() || matches!(c, '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{2060}' | '\u{feff}')
}

fn folded(name: &OsStr) -> String {
    name.to_string_lossy().nfkc().collect::<String>().to_lowercase()
}

fn is_slip(written: &str, existing: &str) -> bool {
    if written.trim_start_matches('.') == existing.trim_start_matches('.') {
        return true;
    }
    // `v2` beside `v1` is the next of a series.
    let without_digits = |name: &str| name.replace(|c: char| c.is_ascii_digit(), "");
    if without_digits(written) == without_digits(existing) {
        return false;
    }
    // Only the part that differs is weighed, so that `a.md` is no slip for `b.md`, nor `main.h`
    // for `main.c`.
    let (written, existing) = match (written.rsplit_once('.'), existing.rsplit_once('.')) {
        (Some((stem, ours)), Some((same, theirs))) if stem == same && !stem.is_empty() => {
            (ours, theirs)
        }
        (Some((ours, ending)), Some((theirs, same))) if ending == same => (ours, theirs),
        _ => (written, existing),
    };
    let length = written.chars().count().max(existing.chars().count());
    match strsim::osa_distance(written, existing) {
        // Two letters that changed places are a slip in a name of any length.
        1 => length >= MIN_LENGTH_FOR_ONE_SLIP || strsim::levenshtein(written, existing) == 2,
        2 => length >= MIN_LENGTH_FOR_TWO_SLIPS,
        _ => false,
    }
}
