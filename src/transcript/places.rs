//! Finds every place in a user's own HOME where a CLI may have kept sessions, for `read`.
//! What is found and cannot be read is reported, so that no total passes for the whole.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use super::scan::{Scan, Stores};
use crate::files::dir::Dir;
use crate::harness::{Harness, Store, glob};
use crate::receipt::{Problem, ProblemCode};

/// Where a path that is relative to HOME really is.
type Locate<'a> = &'a dyn Fn(&Path) -> PathBuf;
/// The directory that a variable names.
type Variable<'a> = &'a dyn Fn(&str) -> Option<PathBuf>;

pub fn scan(contract: &Harness, locate: Locate, variable: Variable) -> Scan {
    let mut harness = contract.clone();
    let real = |root: &Path| locate(root).canonicalize().ok();
    let mut known: HashSet<_> = contract.roots().into_iter().filter_map(real).collect();
    for (root, like) in further_roots(contract, variable) {
        let globs = globs_of(contract, like);
        // One place may be a link to another.
        if !folders_with(&globs, &locate(&root)).is_empty()
            && real(&root).is_some_and(|place| known.insert(place))
        {
            let root = root.to_string_lossy();
            let stores = contract.stores.iter().filter(|store| Path::new(&store.root) == like);
            harness.stores.extend(stores.map(|it| Store { root: root.to_string(), ..it.clone() }));
        }
    }
    let mut stores = Stores::new(&harness, |root| Dir::open(&locate(root)));
    for root in harness.roots() {
        for link in links_out(&globs_of(&harness, root), &locate(root), &known) {
            let why = "a link to a directory outside the store is not followed";
            stores.report(ProblemCode::FileUnreadable.in_file(&root.join(link)).because(why));
        }
    }
    for problem in moved_parts(contract, variable, &known) {
        stores.report(problem);
    }
    for other in contract.other_stores.iter().filter(|other| other.like.is_none()) {
        let Some(root) = expand(&other.root, variable) else { continue };
        for folder in folders_with(&other.files, &locate(&root)) {
            stores.report_unreadable(root.join(folder));
        }
    }
    stores.scan()
}

fn globs_of(harness: &Harness, root: &Path) -> Vec<String> {
    let stores = harness.stores.iter().filter(|store| Path::new(&store.root) == root);
    stores.flat_map(|store| store.files.clone()).collect()
}

fn expand(root: &str, variable: Variable) -> Option<PathBuf> {
    let Some(named) = root.strip_prefix('$') else { return Some(root.into()) };
    let (name, rest) = named.split_once('/').unwrap_or((named, ""));
    Some(variable(name)?.join(rest))
}

/// Other roots, each with the root of the contract's stores that have its layout.
fn further_roots<'a>(contract: &'a Harness, variable: Variable) -> Vec<(PathBuf, &'a Path)> {
    let mut roots = Vec::new();
    for other in &contract.other_stores {
        roots.extend(expand(&other.root, variable).zip(other.like.as_deref().map(Path::new)));
    }
    for (name, usual) in &contract.store_env {
        let Some(moved) = variable(name) else { continue };
        for root in contract.roots() {
            if let Ok(inner) = root.strip_prefix(usual) {
                roots.push((moved.join(inner), root));
            }
        }
    }
    roots
}

/// Directories inside a store's root that a variable has moved out of every root.
fn moved_parts(contract: &Harness, variable: Variable, known: &HashSet<PathBuf>) -> Vec<Problem> {
    let mut problems = Vec::new();
    for (name, usual) in &contract.store_env {
        let usual = Path::new(usual);
        if contract.roots().into_iter().any(|root| usual != root && usual.starts_with(root))
            && let Some(moved) = variable(name).and_then(|moved| moved.canonicalize().ok())
            && !known.iter().any(|root| moved.starts_with(root))
        {
            let why = format!("the sessions that {name} has moved are not read");
            problems.push(ProblemCode::FileUnreadable.in_file(&moved).because(why));
        }
    }
    problems
}

/// Links that stand where a directory of sessions could, and lead out of every root.
fn links_out(globs: &[String], place: &Path, known: &HashSet<PathBuf>) -> Vec<PathBuf> {
    let leads_out = |link: &Path| {
        let target = link.canonicalize();
        target.is_ok_and(|it| it.is_dir() && !known.iter().any(|root| it.starts_with(root)))
    };
    let is_such_a_link = |inner: &PathBuf| {
        let path = place.join(inner);
        may_hold(globs, inner) && path.is_symlink() && leads_out(&path)
    };
    entries(globs, place).filter(is_such_a_link).collect()
}

/// The directories under `place` that hold a file which one of `globs` matches.
fn folders_with(globs: &[String], place: &Path) -> BTreeSet<PathBuf> {
    let matches = |inner: &PathBuf| globs.iter().any(|it| glob::matches(it, inner, None));
    entries(globs, place).filter(matches).filter_map(|it| Some(it.parent()?.to_owned())).collect()
}

/// What lies under `place`, leaving out the directories in which `globs` can match nothing.
fn entries(globs: &[String], place: &Path) -> impl Iterator<Item = PathBuf> {
    let inner = move |path: &Path| path.strip_prefix(place).unwrap_or(path).to_owned();
    WalkDir::new(place)
        .min_depth(1)
        .into_iter()
        .filter_entry(move |it| !it.file_type().is_dir() || may_hold(globs, &inner(it.path())))
        .flatten()
        .map(move |entry| inner(entry.path()))
}

/// Whether one of `globs` could match a path beneath the directory `dir`.
fn may_hold(globs: &[String], dir: &Path) -> bool {
    globs.iter().any(|pattern| {
        let mut starts = pattern.match_indices('/').map(|(at, _)| &pattern[..at]);
        starts.any(|start| glob::matches(start, dir, None))
    })
}
